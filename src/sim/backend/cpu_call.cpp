#include "sim/backend/cpu_call.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/SparseCsrTensorUtils.h>
#include <ATen/ops/_sparse_compressed_tensor_unsafe.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>

#include <array>
#include <cstring>

#include "sim/backend/backend.h"
#include "sim/backend/map_tensors.h"
#include "sim/model/capture.h"
#include "sim/model/streams.h"

namespace ferry::sim {
namespace {

bool is_written(const c10::Argument& formal) { return formal.alias_info() && formal.alias_info()->isWrite(); }

// What CUDA's kernels take from the host: scalars, indices and the lengths of sequences.
bool may_be_on_cpu(const at::Tensor& tensor, const c10::Argument& formal) {
  if (is_written(formal)) return false;
  return tensor.dim() == 0 || (formal.name() == "indices" && formal.type()->kind() == c10::TypeKind::ListType) ||
         formal.name().ends_with("_lengths") || formal.name() == "scalars";
}

bool is_generator(const c10::Argument& formal) {
  const auto* optional = formal.type()->castRaw<c10::OptionalType>();
  return (optional ? optional->getElementType() : formal.type())->kind() == c10::TypeKind::GeneratorType;
}

// Replaces each generator among `actuals` with the CPU generator that `replace` gives for it.
template <typename Replace>
void map_generators(const c10::OperatorHandle& op, c10::IValue* actuals, const Replace& replace) {
  const auto& formals = op.schema().arguments();
  for (size_t i = 0; i < formals.size(); ++i) {
    if (is_generator(formals[i])) actuals[i] = replace(actuals[i].toOptional<at::Generator>());
  }
}

std::vector<at::Tensor> tensors_in(c10::ArrayRef<c10::IValue> values) {
  std::vector<at::Tensor> found;
  for (const c10::IValue& value : values)
    map_tensors(value, [&](const at::Tensor& tensor) { return found.emplace_back(tensor); });
  return found;
}

// A sparse tensor like `tensor` on `device`, made of what `replace` gives for its indices and values.
template <typename Replace>
at::Tensor map_sparse(const at::Tensor& tensor, c10::Device device, const Replace& replace) {
  const at::TensorOptions options = tensor.options().device(device);
  if (tensor.layout() == at::kSparse) {
    return at::_sparse_coo_tensor_unsafe(replace(tensor._indices()), replace(tensor._values()), tensor.sizes(), options,
                                         tensor.is_coalesced());
  }
  const auto [compressed, plain] = at::sparse_csr::getCompressedPlainIndices(tensor);
  return at::_sparse_compressed_tensor_unsafe(replace(compressed), replace(plain), replace(tensor.values()),
                                              tensor.sizes(), options);
}

// Runs a captured kernel again, and leaves its results where those of the capture are.
void replay(const c10::OperatorHandle& op, torch::jit::Stack stack, c10::Device device,
            const std::vector<at::Tensor>& captured) {
  const InsideKernel inside;
  map_generators(op, stack.data(), [&](const auto& generator) { return cpu_generator(generator, device); });
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
  const std::vector<at::Tensor> results = tensors_in(stack);
  for (size_t i = 0; i < results.size(); ++i) {
    const c10::Storage &to = captured.at(i).storage(), &from = results[i].storage();
    if (to.data() != from.data()) std::memcpy(to.mutable_data(), from.data(), std::min(to.nbytes(), from.nbytes()));
  }
}

}  // namespace

CpuCall::CpuCall(const c10::OperatorHandle& op, torch::jit::Stack& stack) : op_(op), stack_(stack) {
  const auto& formals = op.schema().arguments();
  c10::IValue* actuals = stack.data() + stack.size() - formals.size();
  find_device(torch::jit::last(stack, formals.size()));
  stream_ = &current_stream(device_->index());
  capturing_ = is_capturing(*stream_);
  for (size_t i = 0; i < formals.size(); ++i) {
    if (actuals[i].isDevice() && actuals[i].toDevice().type() == device_->type()) {
      actuals[i] = c10::Device(at::kCPU);
    } else {
      actuals[i] = map_tensors(actuals[i], [&](const at::Tensor& tensor) { return alias(tensor, formals[i]); });
    }
  }
}

void CpuCall::find_device(c10::ArrayRef<c10::IValue> actuals) {
  const auto& formals = op_.schema().arguments();
  const c10::DeviceType type = front_end().type;
  for (size_t i = 0; i < formals.size(); ++i) {
    if (actuals[i].isDevice() && actuals[i].toDevice().type() == type) {
      claim_device({type, checked_index(actuals[i].toDevice().index())}, formals[i]);
    }
    for (const at::Tensor& tensor : tensors_in(actuals[i])) {
      if (!tensor.is_cpu() || !may_be_on_cpu(tensor, formals[i])) claim_device(tensor.device(), formals[i]);
    }
  }
  // Only a generator can have brought the call here.
  TORCH_CHECK(device_ || std::ranges::none_of(actuals, &c10::IValue::isGenerator),
              "Expected a 'cpu' device type for generator but found '", type, "'");
  if (!device_) device_ = c10::Device(type, checked_index(-1));
}

void CpuCall::claim_device(c10::Device device, const c10::Argument& formal) {
  TORCH_CHECK(device.type() == front_end().type && device == device_.value_or(device),
              "Expected all tensors to be on the same device, but ", op_.schema().name(), " got '", formal.name(),
              "' on ", device, " and another argument on ", device_.value_or(c10::Device(front_end().type)));
  device_ = device;
}

at::Tensor CpuCall::alias(const at::Tensor& tensor, const c10::Argument& formal) {
  // A graph keeps the value that a host argument had at capture.
  if (tensor.is_cpu())
    return capturing_ && !tensor.unsafeGetTensorImpl()->is_wrapped_number() ? tensor.clone() : tensor;
  if (tensor.layout() != at::kStrided) return alias_sparse(tensor, formal);
  const bool is_input = formal.name().starts_with("input");
  // Kernels compare tensors and storages by identity, so a tensor or storage that is passed twice gets one alias.
  for (Argument& argument : arguments_) {
    if (!argument.tensor.is_same(tensor)) continue;
    argument.written |= is_written(formal);
    argument.is_input &= is_input;
    return argument.alias;
  }
  auto pair = std::find_if(storages_.begin(), storages_.end(),
                           [&](const StoragePair& seen) { return seen.device.is_alias_of(tensor.storage()); });
  if (pair == storages_.end())
    pair = storages_.insert(pair, {tensor.storage(), alias_storage(tensor.storage(), !capturing_)});
  return arguments_.emplace_back(Argument{tensor, tensor_over(pair->cpu, tensor), is_written(formal), is_input}).alias;
}

at::Tensor CpuCall::alias_sparse(const at::Tensor& tensor, const c10::Argument& formal) {
  TORCH_CHECK_NOT_IMPLEMENTED(!capturing_, "The simulator cannot capture ", op_.operator_name(), " on sparse tensors");
  for (Argument& argument : sparse_arguments_) {
    if (!argument.tensor.is_same(tensor)) continue;
    argument.written |= is_written(formal);
    return argument.alias;
  }
  const at::Tensor on_cpu = map_sparse(tensor, at::kCPU, [&](const at::Tensor& part) { return alias(part, formal); });
  cpu_keys_ = cpu_keys_.add(c10::computeDispatchKey(std::nullopt, tensor.layout(), at::kCPU));
  return sparse_arguments_.emplace_back(Argument{tensor, on_cpu, is_written(formal), false}).alias;
}

void CpuCall::run(bool writes_all) {
  TORCH_CHECK_NOT_IMPLEMENTED(op_.hasComputedKernelForDispatchKey(cpu_keys_.highestPriorityTypeId()),
                              "The simulator cannot run ", op_.operator_name(),
                              ", because the operator has no CPU kernel");
  std::vector<Use> uses;
  uses.reserve(arguments_.size());
  for (const Argument& argument : arguments_)
    uses.push_back(use_of(argument.tensor, argument.written || (writes_all && !argument.is_input)));
  launch(*stream_, op_.schema().name(), uses);
  call_kernel();
  for (const Argument& argument : arguments_) {
    if (argument.written) write_back(argument);
  }
  for (const Argument& argument : sparse_arguments_) {
    if (argument.written)
      argument.tensor.unsafeGetTensorImpl()->shallow_copy_from(sparse_to_device(argument.alias).getIntrusivePtr());
  }
  for (size_t i = stack_.size() - op_.schema().returns().size(); i < stack_.size(); ++i) {
    stack_[i] = map_tensors(stack_[i], [&](const at::Tensor& tensor) { return to_device(tensor); });
  }
}

void CpuCall::call_kernel() {
  const size_t count = op_.schema().arguments().size();
  torch::jit::Stack saved = capturing_ ? torch::jit::last(stack_, count).vec() : torch::jit::Stack();
  // A capture must not advance the device's generator, and its values are thrown away.
  map_generators(op_, stack_.data() + stack_.size() - count, [&](const auto& generator) {
    return capturing_ ? at::detail::createCPUGenerator() : cpu_generator(generator, *device_);
  });
  op_.redispatchBoxed(cpu_keys_, &stack_);
  if (!capturing_) return;
  capture_work(*stream_, [op = op_, saved = std::move(saved), device = *device_,
                          results = tensors_in(torch::jit::last(stack_, op_.schema().returns().size()))] {
    replay(op, saved, device, results);
  });
}

// If the kernel resized an output's alias, resizes the device tensor to match.
void CpuCall::write_back(const Argument& argument) {
  const auto& [tensor, alias, written, is_input] = argument;
  const bool moved = alias.storage().data() != backing_address(tensor.storage().data());
  if (!moved && alias.sizes() == tensor.sizes() && alias.strides() == tensor.strides()) return;
  if (moved) resize_storage(tensor.storage(), alias.storage().nbytes());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(alias.sizes(), alias.strides(), alias.storage_offset());
  if (moved) {
    store(tensor.storage(), alias);
  } else {
    continue_launch(*stream_, op_.schema().name(), std::array{use_of(tensor, true)});
  }
}

at::Tensor CpuCall::to_device(const at::Tensor& tensor) {
  for (const Argument& argument : arguments_) {
    if (argument.alias.is_same(tensor)) return argument.tensor;
  }
  for (const Argument& argument : sparse_arguments_) {
    if (argument.alias.is_same(tensor)) return argument.tensor;
  }
  TORCH_CHECK_NOT_IMPLEMENTED(!tensor.is_quantized() && !tensor.is_nested() && !tensor.is_mkldnn(),
                              "The simulator cannot run ", op_.operator_name(),
                              ", because it has no quantized, nested or MKL-DNN tensors");
  if (tensor.layout() != at::kStrided) return sparse_to_device(tensor);
  return tensor_over(device_storage(tensor), tensor);
}

at::Tensor CpuCall::sparse_to_device(const at::Tensor& tensor) {
  return map_sparse(tensor, *device_, [&](const at::Tensor& part) { return to_device(part); });
}

c10::Storage CpuCall::device_storage(const at::Tensor& tensor) {
  for (const StoragePair& pair : storages_) {
    if (pair.cpu.is_alias_of(tensor.storage())) return pair.device;
  }
  const c10::DeviceGuard guard(*device_);
  const c10::SymInt nbytes = tensor._is_zerotensor() ? 0 : tensor.storage().sym_nbytes();
  // A program may replace CUDA's allocator, and an empty tensor tells which one is in use.
  c10::Allocator* allocator = device_->is_cuda() ? at::empty({0}, *device_).storage().allocator() : device_allocator();
  c10::Storage storage(c10::Storage::use_byte_size_t(), nbytes, allocator, true);
  store(storage, tensor);
  return storages_.emplace_back(StoragePair{storage, tensor.storage()}).device;
}

// Fills `storage` from that of the CPU tensor.
void CpuCall::store(const c10::Storage& storage, const at::Tensor& tensor) {
  if (storage.nbytes() == 0) return;
  auto* data = backing_address(storage.mutable_data());
  const Use use{data + tensor.storage_offset() * tensor.element_size(), tensor.sizes(), tensor.strides(),
                tensor.scalar_type(), true};
  continue_launch(*stream_, op_.schema().name(), {&use, 1});
  do_work(*stream_, [data, from = tensor.storage(), size = storage.nbytes()] { std::memcpy(data, from.data(), size); });
}

}  // namespace ferry::sim
