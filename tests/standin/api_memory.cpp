// Entry points that allocate, pin and describe memory. Freeing waits for the device, as it does in CUDA.
#include <cstdlib>
#include <cstring>

#include "runtime.h"

namespace standin {

STANDIN_API Status cudaMalloc(void** address, size_t bytes) {
  const Call call;
  *address = call->memory.allocate({bytes, call->use_current_device()});
  if (*address == nullptr) return refuse(kMemoryAllocation);
  ++call->counters.device_allocs;
  if (!call->drops_device_work()) std::memset(call->memory.bytes_at(*address), kPoisonByte, bytes);
  return kSuccess;
}

STANDIN_API Status cudaFree(void* address) {
  Call call;
  call->use_current_device();
  if (address == nullptr) return kSuccess;
  const Range* range = call->memory.allocations.containing(address);
  if (range == nullptr) return refuse(kInvalidValue);
  call.wait_for_device(range->device);
  call->memory.release(address);
  return kSuccess;
}

STANDIN_API Status cudaMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
  const Call call;
  call->use_current_device();
  *total_bytes = AddressSpace::kCapacity;
  *free_bytes = AddressSpace::kCapacity - call->memory.allocations.total_bytes();
  return kSuccess;
}

STANDIN_API Status cudaHostRegister(void* address, size_t bytes, unsigned /*flags*/) {
  const Call call;
  if (call->memory.pinned.containing(address) != nullptr) return refuse(kInvalidValue);
  call->memory.pinned.add(address, {bytes, call->use_current_device()});
  ++call->counters.pinned_allocs;
  return kSuccess;
}

STANDIN_API Status cudaHostUnregister(void* address) {
  Call call;
  call.wait_for_device(Timeline::kEveryDevice);
  return call->memory.pinned.remove(address) ? kSuccess : refuse(kInvalidValue);
}

STANDIN_API Status cudaHostAlloc(void** address, size_t bytes, unsigned flags) {
  constexpr size_t kPage = 4096;
  *address = std::aligned_alloc(kPage, bytes - bytes % kPage + kPage);
  if (*address == nullptr) return refuse(kMemoryAllocation);
  std::memset(*address, kPoisonByte, bytes);  // under every schedule, since pinning makes pages resident
  return cudaHostRegister(*address, bytes, flags);
}

STANDIN_API Status cudaFreeHost(void* address) {
  const Status status = cudaHostUnregister(address);
  if (status == kSuccess) std::free(address);
  return status;
}

STANDIN_API Status cudaPointerGetAttributes(PointerAttributes* attributes, const void* address) {
  constexpr int kNoDevice = -2;
  const Call call;
  call->use_current_device();
  if (const Range* allocation = call->memory.allocations.containing(address)) {
    *attributes = {PointerAttributes::kDevice, allocation->device, address, nullptr};
  } else if (const Range* pinned = call->memory.pinned.containing(address)) {
    *attributes = {PointerAttributes::kPinned, pinned->device, address, address};
  } else {
    *attributes = {PointerAttributes::kPageable, kNoDevice, nullptr, address};
  }
  return kSuccess;
}

}  // namespace standin
