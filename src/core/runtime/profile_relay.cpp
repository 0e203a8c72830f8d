#include "core/runtime/profile_relay.h"

#include <c10/util/ApproximateClock.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/profiler_kineto.h>

#include <future>

namespace ferry::core {
namespace {

thread_local ProfileRelay* observing_relay = nullptr;

int64_t profiler_microseconds() { return c10::getTime() / 1000; }

struct OpenRange final : at::ObserverContext {
  int64_t start_us = profiler_microseconds();
};

}  // namespace

bool is_being_profiled() {
  return torch::profiler::impl::profilerType() == torch::profiler::impl::ActiveProfilerType::KINETO;
}

ProfileRelay::~ProfileRelay() { reporter_->stop(); }

void ProfileRelay::observe(c10::function_ref<void()> work) {
  if (!wanted_) return work();
  const auto open = [](const at::RecordFunction&) -> std::unique_ptr<at::ObserverContext> {
    return std::make_unique<OpenRange>();
  };
  const auto close = [](const at::RecordFunction& function, at::ObserverContext* range) {
    ProfileRelay* relay = observing_relay;
    if (relay == nullptr || !relay->fork_guard_.in_own_process()) return;
    const std::scoped_lock lock(relay->mutex_);
    relay->ranges_.push_back(
        {function.name(), function.scope(), static_cast<OpenRange*>(range)->start_us, profiler_microseconds()});
  };
  const at::CallbackHandle callback = at::addThreadLocalCallback(at::RecordFunctionCallback(open, close));
  observing_relay = this;
  const auto detach = c10::make_scope_exit([callback] {
    observing_relay = nullptr;
    at::removeCallback(callback);
  });
  work();
}

void ProfileRelay::deliver() {
  wanted_ = is_being_profiled();
  std::unique_lock lock(mutex_);
  const std::vector<Range> ranges = std::exchange(ranges_, {});
  lock.unlock();
  if (ranges.empty() || !wanted_) return;

  const auto profile = c10::ThreadLocalDebugInfo::current();
  const auto report = std::make_shared<std::packaged_task<void()>>([&] {
    const c10::DebugInfoGuard joined(profile);
    for (const Range& range : ranges) {
      torch::autograd::profiler::reportBackendEventToActiveKinetoProfiler(
          range.start_us, range.end_us, /*debug_handle=*/-1, range.scope, range.name, "torchferry");
    }
  });
  std::future<void> reported = report->get_future();
  reporter_->submit([report] { (*report)(); });
  reported.get();  // Ctrl-C must not end this wait, because it would go on to stop the profiler
}

}  // namespace ferry::core
