// Entry points that allocate, pin and describe memory. As in CUDA, freeing waits for the device.
#include <c10/core/Allocator.h>
#include <dlfcn.h>

#include <cstring>

#include "sim/cuda/runtime/runtime.h"
#include "sim/model/heap.h"
#include "sim/model/streams.h"

namespace ferry::sim::cuda {
namespace {

// A small block still takes one of the process's limited memory mappings, so it counts as this much.
constexpr size_t kSmallestCountedBytes = size_t{256} << 10U;

// The leading members of cudaPointerAttributes.
struct PointerAttributes {
  enum Kind : int { kPageable = 0, kPinned = 1, kDevice = 2 };

  Kind kind;
  int device;
  const void* device_pointer;
  const void* host_pointer;
};

MemoryBlock& allocate(Machine& machine, c10::DeviceIndex device, size_t size) {
  machine.maybe_fail(device == kHost ? Fault::kPinnedAllocation : Fault::kDeviceAllocation);
  MemoryBlock& block = add_block(machine, device, nullptr, size);
  // Writing also makes the pages resident, as pinning does. Device memory is left untouched while the host is timed.
  if (device == kHost || !host_only()) std::memset(block.data, kPoison, size);
  runtime().allocated_ever += std::max(size, kSmallestCountedBytes);
  return block;
}

Status release(void* address, bool pinned, bool registered) {
  return locked([&](Locked& machine) {
    use_current_device(*machine);
    if (address == nullptr) return kSuccess;
    const std::shared_ptr<MemoryBlock> block = machine->find(address);
    if (!block || block->data != backing_address(address) || block->pinned() != pinned ||
        block->registered != registered) {
      return fail(registered ? kNotRegistered : kInvalidValue);
    }
    synchronize_device(machine, block->device);
    remove_block(*machine, *block);
    return kSuccess;
  });
}

// Records that torch's caching allocator has handed out part of a block, and poisons that part.
void note_allocation(void* address, size_t size, c10::DeviceIndex device) {
  if (host_only()) return;
  Stream& stream = current_stream(device);
  const Locked machine;
  const std::shared_ptr<MemoryBlock> block = machine->find(address);
  if (!block) return;
  std::byte* data = backing_address(address);
  block->parts.erase(block->parts.lower_bound(data), block->parts.lower_bound(data + size));
  block->parts[data] = {++block->generation, &stream};
  // A queued copy may still have to read what the last owner left there.
  if (!machine->copies.uses(data, size)) std::memset(data, kPoison, size);
}

}  // namespace

FERRY_CUDA_API Status cudaMalloc(void** address, size_t size) {
  return locked([&](Locked& machine) {
    const c10::DeviceIndex device = use_current_device(*machine);
    *address =
        size == 0
            ? nullptr
            : std::bit_cast<void*>(std::bit_cast<uintptr_t>(allocate(*machine, device, size).data) | kDevicePointerBit);
    return kSuccess;
  });
}

FERRY_CUDA_API Status cudaFree(void* address) { return release(address, /*pinned=*/false, /*registered=*/false); }

FERRY_CUDA_API Status cudaHostAlloc(void** address, size_t size, unsigned /*flags*/) {
  return locked([&](Locked& machine) {
    use_current_device(*machine);
    *address = size == 0 ? nullptr : allocate(*machine, kHost, size).data;
    return kSuccess;
  });
}

FERRY_CUDA_API Status cudaMallocHost(void** address, size_t size) { return cudaHostAlloc(address, size, 0); }

FERRY_CUDA_API Status cudaFreeHost(void* address) { return release(address, /*pinned=*/true, /*registered=*/false); }

FERRY_CUDA_API Status cudaHostRegister(void* address, size_t size, unsigned /*flags*/) {
  return locked([&](Locked& machine) {
    use_current_device(*machine);
    auto* data = static_cast<std::byte*>(address);
    if (data == nullptr || size == 0 || data != backing_address(data)) return fail(kInvalidValue);
    const auto next = machine->blocks.lower_bound(data);
    if (machine->find(data) || (next != machine->blocks.end() && next->first < data + size))
      return fail(kAlreadyRegistered);
    add_block(*machine, std::make_shared<MemoryBlock>(data, size), size);
    return kSuccess;
  });
}

FERRY_CUDA_API Status cudaHostUnregister(void* address) {
  return release(address, /*pinned=*/true, /*registered=*/true);
}

FERRY_CUDA_API Status cudaPointerGetAttributes(PointerAttributes* attributes, const void* address) {
  return locked([&](Locked& machine) {
    constexpr int kOnNoDevice = -2;
    const int current = static_cast<unsigned char>(use_current_device(*machine));
    const std::shared_ptr<MemoryBlock> block = machine->find(address);
    if (!block) {
      *attributes = {PointerAttributes::kPageable, kOnNoDevice, nullptr, address};
    } else if (block->pinned()) {
      *attributes = {PointerAttributes::kPinned, current, address, address};
    } else {
      *attributes = {PointerAttributes::kDevice, block->device, address, nullptr};
    }
    return kSuccess;
  });
}

}  // namespace ferry::sim::cuda

// Torch's caching allocator calls this function of c10 for each allocation, with a negative size for a release. Taking
// its place is how the checker learns that memory has a new owner, which cudaMalloc alone does not show.
void c10::reportMemoryUsageToProfiler(void* address, int64_t size, size_t allocated, size_t reserved, Device device) {
  if (device.is_cuda() && size > 0 && !ferry::sim::in_bad_fork())
    ferry::sim::cuda::note_allocation(address, size, device.index());
  static const auto original = reinterpret_cast<decltype(&reportMemoryUsageToProfiler)>(
      dlsym(RTLD_NEXT, "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE"));
  if (original != nullptr) original(address, size, allocated, reserved, device);
}
