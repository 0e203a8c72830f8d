#include <torch/csrc/autograd/engine.h>

#include "sim/backend/backend.h"

namespace ferry::sim {
namespace {

// The engine has no query for this. It makes its thread pool in the step that counts the devices.
struct EngineState : torch::autograd::Engine {
  static bool started() { return get_default_engine().*&EngineState::thread_pool_shared_ != nullptr; }
};

}  // namespace

bool autograd_has_started() { return EngineState::started(); }

}  // namespace ferry::sim
