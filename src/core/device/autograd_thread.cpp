#include "core/device/autograd_thread.h"

#include <ATen/ops/empty.h>

#include <future>
#include <thread>

#include "core/device/lane.h"

namespace ferry::core {
namespace {

// A daemon thread's backward may be stuck there, and must not keep the process from exiting.
constexpr std::chrono::seconds kPatienceWithAutograd{3};

// A device's thread takes one task at a time, so an empty backward ends after the earlier ones have been dropped. A
// task keeps the settings of the thread that started it, and those of a new thread hold no Python object.
void run_empty_backward(const Lane& lane) {
  try {
    backend_of(lane.device.type()).setDevice(lane.device);
    const auto empty = [&] { return at::empty({0}, at::device(lane.device).dtype(at::kFloat)); };
    empty().set_requires_grad(true).backward(empty());
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a failed device must not disturb the exit
  }
}

}  // namespace

void note_backward(c10::Device device) {
  if (!is_in_backward() || !device.has_index()) return;
  if (Lane* lane = Lane::find(device)) lane->has_run_backward = true;
}

void wait_for_autograd_threads() {
  for (const Lane* lane : Lane::all()) {
    if (!lane->is_usable() || !lane->has_run_backward) continue;
    std::packaged_task<void()> backward([lane] { run_empty_backward(*lane); });
    const std::future<void> ended = backward.get_future();
    std::thread(std::move(backward)).detach();
    ended.wait_for(kPatienceWithAutograd);
  }
}

}  // namespace ferry::core
