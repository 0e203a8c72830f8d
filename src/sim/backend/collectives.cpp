// torch.distributed on simulated devices, through the group's CPU back end, such as gloo.
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "sim/backend/backend.h"
#include "sim/backend/cpu_call.h"
#include "sim/backend/map_tensors.h"

namespace ferry::sim {
namespace {

// A collective that has finished. Its future holds device tensors, which DistributedDataParallel takes its gradients
// from.
class FinishedWork final : public c10d::Work {
 public:
  explicit FinishedWork(const c10::IValue& value)
      : future_(c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors())) {
    future_->markCompleted(value);
    finish();
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future_; }
  std::vector<at::Tensor> result() override { return future_->value().toTensorVector(); }

 private:
  c10::intrusive_ptr<c10::ivalue::Future> future_;
};

// Like any kernel it runs at the call, in the order of the current stream.
void run_collective(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  std::vector<at::Tensor> outputs;  // They are the first argument of every collective.
  map_tensors(torch::jit::last(*stack, op.schema().arguments().size())[0],
              [&](const at::Tensor& tensor) { return outputs.emplace_back(tensor); });
  CpuCall(op, *stack).run(/*writes_all=*/true);
  if (op.schema().returns().empty() || !stack->back().isCustomClass()) return;
  const auto work = stack->back().toCustomClass<c10d::Work>();
  if (!work) return;
  work->wait();
  stack->back() = c10::intrusive_ptr<c10d::Work>(c10::make_intrusive<FinishedWork>(outputs));
}

// These cannot finish at the call: two ranks that both start with isend would wait for each other.
template <bool kWrites>
void run_point_to_point(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  CpuCall(op, *stack).run(kWrites);
}

}  // namespace

void register_collectives(c10::DispatchKey key) {
  const ReplacingKernels quiet;  // Torch's own look for a communication back end of the device's.
  torch::Library& library = new_library("c10d", key);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    if (!name.name.starts_with("c10d::")) continue;
    const auto op = dispatcher.findSchema(name);
    if (!op || !op->hasKernelForDispatchKey(c10::DispatchKey::CPU)) continue;
    library.impl(c10::toString(name).c_str(),
                 name.name == "c10d::send" ? torch::CppFunction::makeFromBoxedFunction<run_point_to_point<false>>()
                 : name.name.starts_with("c10d::recv")
                     ? torch::CppFunction::makeFromBoxedFunction<run_point_to_point<true>>()
                     : torch::CppFunction::makeFromBoxedFunction<run_collective>());
  }
}

}  // namespace ferry::sim
