#include "core/device/lead.h"

#include <deque>
#include <unordered_map>

namespace ferry::core {
namespace {

constexpr size_t kMarksAlwaysAllowed = 2;
constexpr size_t kBytesPerMark = size_t{2} << 20;  // smaller uploads share an event

// The uploads that one stream has not been seen to reach.
struct Lead {
  struct Mark {
    Event event;
    size_t bytes;
  };

  std::deque<Mark> marks;
  size_t marked_bytes = 0;
  size_t unmarked_bytes = 0;
};

struct Leads {
  std::mutex mutex;
  std::unordered_map<c10::Stream, Lead> of_stream;
};

thread_local Clock::duration waited_for_compute{};

}  // namespace

void extend_lead(Lane& lane, size_t bytes) {
  const c10::Stream stream = lane.current_stream();
  auto& leads = per_process<Leads>();
  const std::scoped_lock lock(leads.mutex);
  Lead& lead = leads.of_stream[stream];
  lead.unmarked_bytes += bytes;
  if (lead.unmarked_bytes < kBytesPerMark) return;
  Event event;
  event.record(lane, stream);
  lead.marked_bytes += lead.unmarked_bytes;
  lead.marks.push_back({std::move(event), std::exchange(lead.unmarked_bytes, 0)});
}

void limit_lead(Lane& lane) {
  auto& leads = per_process<Leads>();
  Event newest_to_reach;
  {
    const std::scoped_lock lock(leads.mutex);
    Lead& lead = leads.of_stream[lane.current_stream()];
    for (; lead.marks.size() > kMarksAlwaysAllowed && lead.marked_bytes > kLongestLead; lead.marks.pop_front()) {
      lead.marked_bytes -= lead.marks.front().bytes;
      newest_to_reach = std::move(lead.marks.front().event);
    }
  }
  if (newest_to_reach.query()) return;
  const Clock::time_point begin = Clock::now();
  newest_to_reach.synchronize();
  waited_for_compute += Clock::now() - begin;
}

Clock::duration time_waited_for_compute() { return waited_for_compute; }

}  // namespace ferry::core
