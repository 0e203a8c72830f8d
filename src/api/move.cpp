#include <ferry/detail/move.h>

#include "api/outline.h"
#include "core/transfer/flight.h"

namespace ferry::detail {
namespace {

void require_floating(c10::ScalarType dtype) {
  TORCH_CHECK_VALUE(c10::isFloatingType(dtype), "dtype must be a floating-point type, but is ", dtype,
                    ". Only floating-point tensors are cast.");
}

bool takes_snapshot(Timing timing) { return timing >= Timing::LaterFromSnapshot; }

core::Options engine_options(const Options& options, Timing timing) {
  if (timing == Timing::Now) return core::Options::immediate(options.packed, options.non_blocking);
  if (timing == Timing::Overlapped) return core::Options::overlapped(options.packed);
  if (timing == Timing::Later) return core::Options::asynchronous(options.packed);
  if (timing == Timing::Saving) return core::Options::saving();
  return core::Options::snapshotting(options.packed, timing == Timing::InBackground);
}

// Runs `step`, and adds the path of the current leaf to an error.
void naming_leaves(c10::function_ref<std::string(size_t)> path_of, c10::function_ref<void(size_t&)> step) {
  size_t current_leaf = core::kNoLeaf;
  try {
    step(current_leaf);
  } catch (c10::Error& failure) {
    if (current_leaf != core::kNoLeaf) failure.add_context("at " + path_of(current_leaf));
    throw;
  }
}

}  // namespace

void fill(c10::function_ref<void(Parts&)> source, c10::function_ref<void(Parts&)> out, c10::Device device,
          const Options& options) {
  api::Outline sources(options);
  api::Outline outs(options);
  source(sources);
  out(outs);
  auto unmatched = outs.leaves_by_path();
  std::vector<core::Leaf> leaves;
  std::vector<std::string> paths;
  for (const auto& [path, leaf] : sources.leaves_by_path()) {
    const auto partner = unmatched.lower_bound(path);
    TORCH_CHECK_VALUE(partner != unmatched.end() && partner->first == path, "out has no place for ", path);
    leaves.emplace_back(sources.leaves()[leaf]).out = outs.leaves()[partner->second].tensor;
    paths.push_back(path);
    unmatched.erase(partner);
  }
  TORCH_CHECK_VALUE(unmatched.empty(), "out has tensors at ", unmatched.begin()->first, ", where the batch has none");
  naming_leaves([&](size_t leaf) { return paths[leaf]; },
                [&](size_t& current_leaf) {
                  core::Flight(leaves, device, core::Options::immediate(/*packed=*/true, options.non_blocking),
                               current_leaf)
                      .land(current_leaf);
                });
}

c10::Device prepare(c10::Device device, const Options& options) {
  if (options.dtype) require_floating(*options.dtype);
  for (const auto& [key, dtype] : options.dtype_by_key) require_floating(dtype);
  TORCH_CHECK_VALUE(!options.pin_memory || device.is_cpu(), "pin_memory is for moves to the CPU, and not to ", device,
                    ".");
  core::require_device(device);
  return core::resolve(device);
}

struct Move::State {
  State(const Options& options, Timing timing) : outline(options), timing(timing) {}

  void naming_leaves(c10::function_ref<void(size_t&)> step) const {
    detail::naming_leaves([this](size_t leaf) { return outline.path_of(leaf); }, step);
  }

  api::Outline outline;
  Timing timing;
  std::optional<core::Flight> flight;
  std::optional<std::vector<at::Tensor>> results;
};

Move::Move() = default;
Move::~Move() = default;

void Move::start(c10::Device device, const Options& options, Timing timing) {
  State& state = *(state_ = std::make_unique<State>(options, timing));
  show(state.outline);
  state.naming_leaves([&](size_t& current_leaf) {
    state.flight.emplace(state.outline.leaves(), device,
                         engine_options(options, timing).pinning_results(options.pin_memory), current_leaf);
  });
  state.outline.release([&state](size_t leaf) { return state.flight->replaces(leaf); });
}

bool Move::is_done() { return state_->flight->is_done(); }

bool Move::wait_until(std::chrono::steady_clock::time_point deadline) { return state_->flight->wait_until(deadline); }

void Move::finish() {
  State& state = *state_;
  if (state.results) return state.flight->order_on_current_stream(*state.results);
  state.naming_leaves([&state](size_t& current_leaf) { state.results = state.flight->land(current_leaf); });
  state.outline.fill(*state.results, takes_snapshot(state.timing));
  if (state.timing != Timing::Later)
    state_.reset();  // only a Transfer finishes twice; otherwise the batch alone must hold the results
}

}  // namespace ferry::detail
