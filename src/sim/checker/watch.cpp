#include "sim/checker/watch.h"

#include "sim/checker/checker.h"
#include "sim/checker/host/host_access.h"
#include "sim/checker/slow_patterns.h"

namespace ferry::sim {
namespace {

// Finds the site of each operation once, for the checker, the tallies and the timeline.
struct Watcher final : Observer {
  Watcher(Machine& machine, FindSite find_site) : machine(machine), find_site(find_site), checker(machine, find_site) {}

  void queued(const Operation& operation) override {
    const Stream& stream = *operation.stream;
    const Accessor accessor{std::string(operation.name), stream.device, stream.id, false, find_site()};
    checker.check(operation, accessor);
    if (operation.continues) return;
    ++(operation.kind == Kind::kKernel ? kernels : copies);
    slow.note(operation, accessor.site);
    if (timeline_depth > 0) {
      timeline.push_back(
          {accessor.name, stream.device, stream.id, operation.start, operation.end, operation.bytes, accessor.site});
    }
  }

  void waited(double start, double end) override {
    if (timeline_depth > 0) timeline.push_back({"wait", kHost, this_thread().number, start, end, 0, find_site()});
  }

  void learned() override { checker.forget_pinned(machine.known); }
  void reclaimed(const MemoryBlock& block) override { checker.forget(block, block.busy); }
  void released(const MemoryBlock& block) override { checker.forget_block(block); }
  void context_created(c10::DeviceIndex device) override { slow.note_context(device, find_site()); }

  void expose(const MemoryBlock& block, Bytes range, bool writes) override {
    if (PageGuard* guard = checker.guard(block)) guard->expose({range, writes});
  }

  void conceal(const MemoryBlock& block, Bytes range) override {
    if (PageGuard* guard = checker.guard(block)) guard->conceal(range);
  }

  Machine& machine;
  FindSite find_site;
  Checker checker;
  SlowPatterns slow;
  std::vector<Span> timeline;
  int64_t copies = 0;
  int64_t kernels = 0;
  int depth = 0;
  int timeline_depth = 0;  // The depth at which the timeline was asked for.
};

Watcher* watcher(Machine& machine) { return static_cast<Watcher*>(machine.observer); }

}  // namespace

Checker* active_checker(Machine& machine) { return machine.observer != nullptr ? &watcher(machine)->checker : nullptr; }

void start_watching(FindSite find_site, bool timeline) {
  checked_index(-1);
  catch_host_accesses();
  install_signal_handlers();  // In case one was replaced by other means than sigaction.
  const Locked machine;
  if (machine->observer == nullptr) machine->observer = new Watcher(*machine, find_site);
  Watcher& state = *watcher(*machine);
  ++state.depth;
  if (timeline && state.timeline_depth == 0) state.timeline_depth = state.depth;
  before_transfer() = catch_host_accesses;
}

void stop_watching() {
  const Locked machine;
  Watcher* state = watcher(*machine);
  TORCH_CHECK(state != nullptr, "The checker is not running");
  if (state->timeline_depth == state->depth) state->timeline_depth = 0;
  if (--state->depth > 0) return;
  before_transfer() = nullptr;
  delete std::exchange(machine->observer, nullptr);
}

Findings take_findings() {
  const Locked machine;
  Watcher* state = watcher(*machine);
  TORCH_CHECK(state != nullptr, "The checker is not running");
  return {state->checker.take_races(), state->slow.take(), std::exchange(state->timeline, {}),
          std::exchange(state->copies, 0), std::exchange(state->kernels, 0)};
}

}  // namespace ferry::sim
