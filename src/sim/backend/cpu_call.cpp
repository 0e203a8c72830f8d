#include "sim/backend/cpu_call.h"

#include <c10/core/DeviceGuard.h>

#include <array>
#include <cstring>

#include "sim/backend/backend.h"
#include "sim/backend/map_tensors.h"
#include "sim/model/streams.h"

namespace ferry::sim {
namespace {

bool is_written(const c10::Argument& formal) { return formal.alias_info() && formal.alias_info()->isWrite(); }

// What CUDA's kernels take from the host: scalars, indices and the lengths of sequences.
bool may_be_on_cpu(const at::Tensor& tensor, const c10::Argument& formal) {
  if (is_written(formal)) return false;
  return tensor.dim() == 0 || (formal.name() == "indices" && formal.type()->kind() == c10::TypeKind::ListType) ||
         formal.name().ends_with("_lengths");
}

bool is_generator(const c10::Argument& formal) {
  const auto* optional = formal.type()->castRaw<c10::OptionalType>();
  return (optional ? optional->getElementType() : formal.type())->kind() == c10::TypeKind::GeneratorType;
}

}  // namespace

CpuCall::CpuCall(const c10::OperatorHandle& op, torch::jit::Stack& stack) : op_(op), stack_(stack) {
  const auto& formals = op.schema().arguments();
  c10::IValue* actuals = stack.data() + stack.size() - formals.size();
  for (size_t i = 0; i < formals.size(); ++i) {
    if (actuals[i].isDevice() && actuals[i].toDevice().type() == kSim) {
      claim_device({kSim, checked_index(actuals[i].toDevice().index())}, formals[i]);
      actuals[i] = c10::Device(at::kCPU);
    } else {
      actuals[i] = map_tensors(actuals[i], [&](const at::Tensor& tensor) { return alias(tensor, formals[i]); });
    }
  }
  if (!device_) device_ = c10::Device(kSim, checked_index(-1));
  for (size_t i = 0; i < formals.size(); ++i) {
    if (!is_generator(formals[i])) continue;
    TORCH_CHECK(!arguments_.empty() || actuals[i].isNone(),
                "Expected a 'cpu' device type for generator but found 'sim'");
    actuals[i] = cpu_generator(actuals[i].isNone() ? default_generator(device()) : actuals[i].toGenerator());
  }
}

void CpuCall::claim_device(c10::Device device, const c10::Argument& formal) {
  TORCH_CHECK(device.type() == kSim && device == device_.value_or(device),
              "Expected all tensors to be on the same device, but ", op_.schema().name(), " got '", formal.name(),
              "' on ", device, " and another argument on ", device_.value_or(c10::Device(kSim)));
  device_ = device;
}

at::Tensor CpuCall::alias(const at::Tensor& tensor, const c10::Argument& formal) {
  if (tensor.is_cpu() && may_be_on_cpu(tensor, formal)) return tensor;
  claim_device(tensor.device(), formal);
  // Kernels compare tensors and storages by identity, so a tensor or storage that is passed twice gets one alias.
  for (Argument& argument : arguments_) {
    if (!argument.tensor.is_same(tensor)) continue;
    argument.written |= is_written(formal);
    return argument.alias;
  }
  auto pair = std::find_if(storages_.begin(), storages_.end(),
                           [&](const StoragePair& seen) { return seen.device.is_alias_of(tensor.storage()); });
  if (pair == storages_.end()) pair = storages_.insert(pair, {tensor.storage(), alias_storage(tensor.storage())});
  return arguments_.emplace_back(Argument{tensor, tensor_over(pair->cpu, tensor), is_written(formal)}).alias;
}

void CpuCall::run(bool writes_all) {
  TORCH_CHECK_NOT_IMPLEMENTED(op_.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU), "sim cannot run ",
                              op_.operator_name(), ", because the operator has no CPU kernel");
  std::vector<Use> uses;
  uses.reserve(arguments_.size());
  for (const Argument& argument : arguments_) uses.push_back(Use::of(argument.tensor, argument.written || writes_all));
  launch(device(), op_.schema().name(), uses);
  op_.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack_);
  for (const Argument& argument : arguments_) {
    if (argument.written) write_back(argument);
  }
  for (size_t i = stack_.size() - op_.schema().returns().size(); i < stack_.size(); ++i) {
    stack_[i] = map_tensors(stack_[i], [&](const at::Tensor& tensor) { return to_device(tensor); });
  }
}

// If the kernel resized an output's alias, resizes the device tensor to match.
void CpuCall::write_back(const Argument& argument) {
  const auto& [tensor, alias, written] = argument;
  const bool moved = alias.storage().data() != tensor.storage().data();
  if (!moved && alias.sizes() == tensor.sizes() && alias.strides() == tensor.strides()) return;
  if (moved) resize_storage(tensor.storage(), alias.storage().nbytes());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(alias.sizes(), alias.strides(), alias.storage_offset());
  if (moved) {
    store(tensor.storage(), alias);
  } else {
    continue_launch(device(), op_.schema().name(), std::array{Use::write(tensor)});
  }
}

at::Tensor CpuCall::to_device(const at::Tensor& tensor) {
  for (const Argument& argument : arguments_) {
    if (argument.alias.is_same(tensor)) return argument.tensor;
  }
  TORCH_CHECK_NOT_IMPLEMENTED(!tensor.is_quantized() && !tensor.is_nested() && !tensor.is_mkldnn(), "sim cannot run ",
                              op_.operator_name(), ", because it has no quantized, nested or MKL-DNN tensors");
  if (tensor.layout() != at::kStrided) return tensor.to(*device_, tensor.scalar_type(), /*non_blocking=*/true);
  at::Tensor result = tensor_over(device_storage(tensor), tensor);
  if (tensor._is_zerotensor()) result._set_zero(true);
  return result;
}

c10::Storage CpuCall::device_storage(const at::Tensor& tensor) {
  for (const StoragePair& pair : storages_) {
    if (pair.cpu.is_alias_of(tensor.storage())) return pair.device;
  }
  const c10::DeviceGuard guard(*device_);
  const c10::SymInt nbytes = tensor._is_zerotensor() ? 0 : tensor.storage().sym_nbytes();
  c10::Storage storage(c10::Storage::use_byte_size_t(), nbytes, device_allocator(), true);
  store(storage, tensor);
  return storages_.emplace_back(StoragePair{storage, tensor.storage()}).device;
}

// Fills `storage` from that of the CPU tensor.
void CpuCall::store(const c10::Storage& storage, const at::Tensor& tensor) {
  if (storage.nbytes() == 0) return;
  auto* data = static_cast<std::byte*>(storage.mutable_data());
  const Use use{data + tensor.storage_offset() * tensor.element_size(), tensor.sizes(), tensor.strides(),
                tensor.scalar_type(), true};
  continue_launch(device(), op_.schema().name(), {&use, 1});
  std::memcpy(data, tensor.storage().data(), storage.nbytes());
}

}  // namespace ferry::sim
