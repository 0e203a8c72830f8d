#include "core/handoff/loader_watch.h"

#include "core/runtime/private_torch.h"

namespace ferry::core {
namespace {

thread_local LoaderWatch* innermost_loader_watch = nullptr;

}  // namespace

LoaderWatch::LoaderWatch()
    : outer_(std::exchange(innermost_loader_watch, this)),
      callback_(at::addThreadLocalCallback(
          at::RecordFunctionCallback([](const at::RecordFunction& scope) -> std::unique_ptr<at::ObserverContext> {
            // Threads that the watched code starts inherit the callback, but have no watch.
            if (innermost_loader_watch != nullptr && is_step_of_worker_loader(scope.name()))
              innermost_loader_watch->saw_step_ = true;
            return nullptr;
          }).scopes({at::RecordScope::USER_SCOPE}))) {}

LoaderWatch::~LoaderWatch() {
  at::removeCallback(callback_);
  innermost_loader_watch = outer_;
}

}  // namespace ferry::core
