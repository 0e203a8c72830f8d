#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <optional>
#include <vector>

#include "sim/backend/alias.h"
#include "sim/model/operation.h"

namespace ferry::sim {

// One call of an operator on device tensors, carried out by its CPU kernel.
class CpuCall {
 public:
  // Replaces the arguments on `stack` with CPU aliases. Throws if they are not on one device.
  CpuCall(const c10::OperatorHandle& op, torch::jit::Stack& stack);

  c10::Device device() const { return *device_; }
  // Runs the kernel in the order of the current stream, and leaves device tensors on the stack. The host does not
  // wait. `writes_all` is for operators whose schema does not mark the arguments that they write.
  void run(bool writes_all = false);

 private:
  struct Argument {
    at::Tensor tensor;
    at::Tensor alias;
    bool written;
    bool is_input;  // The schema calls it "input", so it is only read even under `writes_all`.
  };
  struct StoragePair {
    c10::Storage device;
    c10::Storage cpu;
  };

  void find_device(c10::ArrayRef<c10::IValue> actuals);
  void call_kernel();
  at::Tensor alias(const at::Tensor& tensor, const c10::Argument& formal);
  at::Tensor alias_sparse(const at::Tensor& tensor, const c10::Argument& formal);
  void claim_device(c10::Device device, const c10::Argument& formal);
  // The device tensor for a result: an argument, a view of one, or a new tensor.
  at::Tensor to_device(const at::Tensor& tensor);
  at::Tensor sparse_to_device(const at::Tensor& tensor);
  c10::Storage device_storage(const at::Tensor& tensor);
  void store(const c10::Storage& storage, const at::Tensor& tensor);
  void write_back(const Argument& argument);

  const InsideKernel inside_;
  const c10::OperatorHandle& op_;
  torch::jit::Stack& stack_;
  std::optional<c10::Device> device_;
  Stream* stream_ = nullptr;
  bool capturing_ = false;
  std::vector<Argument> arguments_;
  std::vector<Argument> sparse_arguments_;  // Their dense parts are in `arguments_`.
  std::vector<StoragePair> storages_;
  c10::DispatchKeySet cpu_keys_{c10::DispatchKey::CPU};
};

}  // namespace ferry::sim
