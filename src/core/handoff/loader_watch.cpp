#include "core/handoff/loader_watch.h"

#include "core/runtime/private_torch.h"

namespace ferry::core {
namespace {

thread_local LoaderWatch* innermost_loader_watch = nullptr;
thread_local void (*report_pinned)(const at::Tensor&, const at::Tensor&) = nullptr;

struct Pinning final : at::ObserverContext {
  explicit Pinning(at::Tensor tensor) : tensor(std::move(tensor)) {}

  const at::Tensor tensor;
};

std::unique_ptr<at::ObserverContext> begin_pinning(const at::RecordFunction& call) {
  if (report_pinned == nullptr || !is_pinning_operator(call.name())) return nullptr;
  return std::make_unique<Pinning>(call.inputs().at(0).toTensor());
}

void end_pinning(const at::RecordFunction& call, at::ObserverContext* context) {
  if (context != nullptr && !call.outputs().empty())  // there is none after an error
    report_pinned(static_cast<Pinning*>(context)->tensor, call.outputs()[0].toTensor());
}

}  // namespace

void watch_pin_memory_thread(void (*pinned)(const at::Tensor&, const at::Tensor&)) {
  if (std::exchange(report_pinned, pinned) != nullptr || !is_pin_memory_thread()) return;
  at::addThreadLocalCallback(at::RecordFunctionCallback(begin_pinning, end_pinning)
                                 .needsInputs(true)
                                 .needsOutputs(true)
                                 .scopes({at::RecordScope::FUNCTION}));
}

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
