// Entry points for devices and their contexts.
#include <dlfcn.h>

#include <cstdlib>
#include <cstring>
#include <string_view>

#include "sim/cuda/runtime/runtime.h"
#include "sim/model/heap.h"
#include "sim/model/streams.h"

namespace ferry::sim::cuda {
namespace {

constexpr std::string_view kDeviceName = "torchferry (no GPU)";
constexpr int kComputeCapability = 9;
constexpr int kMultiprocessors = 128;

// What differs in cudaDeviceProp between major versions.
struct PropertyLayout {
  size_t size;
  size_t multiprocessors;
  size_t threads_per_multiprocessor;
};
constexpr PropertyLayout kCuda12Layout{1032, 388, 624};
constexpr PropertyLayout kCuda13Layout{1008, 384, 604};

// Only the number of entries in CUDA_VISIBLE_DEVICES matters, since the devices are alike.
int visible_devices() {
  const char* setting = std::getenv("CUDA_VISIBLE_DEVICES");
  if (setting == nullptr) return device_count();
  const std::string_view list = setting;
  if (list.empty() || list.starts_with('-')) return 0;
  return std::min(device_count().load(), 1 + static_cast<int>(std::ranges::count(list, ',')));
}

bool exists(int device) { return device >= 0 && device < device_count(); }

Status write_properties(std::byte* properties, int device, const PropertyLayout& layout) {
  return locked([&](Locked& machine) {
    if (!exists(device)) return fail(kInvalidDevice);
    const auto set = [&](size_t offset, const auto& value) { std::memcpy(properties + offset, &value, sizeof(value)); };
    std::memset(properties, 0, layout.size);
    std::memcpy(properties, kDeviceName.data(), kDeviceName.size());
    set(256, device + 1);                             // uuid
    set(288, machine->devices[device].heap.limit);    // totalGlobalMem
    set(296, size_t{48} << 10U);                      // sharedMemPerBlock
    set(308, 32);                                     // warpSize
    set(320, 1024);                                   // maxThreadsPerBlock
    set(324, std::array{1024, 1024, 64});             // maxThreadsDim
    set(336, std::array{INT32_MAX, 0xffff, 0xffff});  // maxGridSize
    set(360, kComputeCapability);                     // major
    set(layout.multiprocessors, kMultiprocessors);
    set(layout.threads_per_multiprocessor, 2048);
    return kSuccess;
  });
}

// Torch tries some of the driver's functions and ignores the result, so this must not become the thread's last error.
Status refuse_driver_function() { return kNotSupported; }

}  // namespace

FERRY_CUDA_API Status cudaGetDeviceCount(int* count) {
  *count = visible_devices();
  return *count > 0 ? kSuccess : fail(kNoDevice);
}

FERRY_CUDA_API Status cudaGetDevice(int* device) {
  *device = static_cast<unsigned char>(this_thread().device);
  return kSuccess;
}

FERRY_CUDA_API Status cudaSetDevice(int device) {
  return locked([&](Locked& machine) {
    if (!exists(device)) return fail(kInvalidDevice);
    const auto index = static_cast<c10::DeviceIndex>(device);
    machine->counters.set_device += std::exchange(this_thread().device, index) != index;
    use_current_device(*machine);
    return kSuccess;
  });
}

FERRY_CUDA_API Status cudaDeviceSynchronize() {
  return locked([](Locked& machine) {
    for (const Stream& stream : machine->streams) {
      if (stream.capture && stream.device == this_thread().device) return check_may_wait(&stream);
    }
    synchronize_device(machine, use_current_device(*machine));
    return kSuccess;
  });
}

FERRY_CUDA_API Status cudaMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
  return locked([&](Locked& machine) {
    const Heap& heap = machine->heap(use_current_device(*machine));
    *total_bytes = heap.limit;
    *free_bytes = heap.limit - std::min(heap.limit, reserved_bytes(heap));
    return kSuccess;
  });
}

FERRY_CUDA_API Status cudaGetDeviceProperties_v2(std::byte* properties, int device) {
  return write_properties(properties, device, kCuda12Layout);
}

FERRY_CUDA_API Status cudaGetDeviceProperties(std::byte* properties, int device) {
  return write_properties(properties, device, kCuda13Layout);
}

// Every optional feature is reported as absent.
FERRY_CUDA_API Status cudaDeviceGetAttribute(int* value, int attribute, int /*device*/) {
  constexpr int kMultiprocessorCount = 16, kCapabilityMajor = 75;
  *value = attribute == kMultiprocessorCount ? kMultiprocessors
           : attribute == kCapabilityMajor   ? kComputeCapability
                                             : 0;
  return kSuccess;
}

FERRY_CUDA_API Status cudaDeviceCanAccessPeer(int* answer, int /*device*/, int /*peer*/) {
  *answer = 0;
  return kSuccess;
}

FERRY_CUDA_API Status cudaDriverGetVersion(int* version) {
  *version = 13000;
  return kSuccess;
}

FERRY_CUDA_API Status cudaProfilerStart() { return kSuccess; }
FERRY_CUDA_API Status cudaProfilerStop() { return kSuccess; }

// The functions of the driver that torch calls directly.

FERRY_CUDA_API Status cuInit(unsigned /*flags*/) { return kSuccess; }

FERRY_CUDA_API Status cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return exists(ordinal) ? kSuccess : kInvalidDevice;
}

FERRY_CUDA_API Status cuDeviceGetAttribute(int* value, int attribute, int device) {
  return cudaDeviceGetAttribute(value, attribute, device);
}

FERRY_CUDA_API Status cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* is_active) {
  *flags = 0;
  *is_active = exists(device) && !in_bad_fork() && Locked()->devices[device].has_context;
  return exists(device) ? kSuccess : kInvalidDevice;
}

// Torch only asks whether there is a context, so any address will do for one.
FERRY_CUDA_API Status cuCtxGetCurrent(const void** context) {
  return locked([&](Locked& machine) {
    const Device& device = machine->devices[this_thread().device];
    *context = device.has_context ? &device : nullptr;
    return kSuccess;
  });
}

FERRY_CUDA_API Status cudaGetDriverEntryPoint(const char* name, void** function, uint64_t /*flags*/, int* outcome) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (*function == nullptr) *function = reinterpret_cast<void*>(&refuse_driver_function);
  if (outcome != nullptr) *outcome = 0;
  return kSuccess;
}

FERRY_CUDA_API Status cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned /*version*/,
                                                       uint64_t flags, int* outcome) {
  return cudaGetDriverEntryPoint(name, function, flags, outcome);
}

}  // namespace ferry::sim::cuda
