// Entry points for devices, their contexts, and errors.
#include <cstring>
#include <string_view>
#include <utility>

#include "runtime.h"

namespace standin {
namespace {

// What differs in cudaDeviceProp from one major version to the next.
struct PropertyLayout {
  size_t size;
  size_t multiprocessors;
  size_t threads_per_multiprocessor;
};

constexpr PropertyLayout kCuda12Layout{1032, 388, 624};
constexpr PropertyLayout kCuda13Layout{1008, 384, 604};

// The benchmark goes by this name: its first word is the module with the controls.
constexpr std::string_view kDeviceName = "standin (no GPU)";

Status write_properties(std::byte* properties, const PropertyLayout& layout) {
  const auto set = [properties](size_t offset, const auto& value) {
    std::memcpy(properties + offset, &value, sizeof(value));
  };
  std::memset(properties, 0, layout.size);
  std::memcpy(properties, kDeviceName.data(), kDeviceName.size());
  set(288, AddressSpace::kCapacity);            // totalGlobalMem
  set(296, size_t{48} << 10U);                  // sharedMemPerBlock
  set(308, 32);                                 // warpSize
  set(320, 1024);                               // maxThreadsPerBlock
  set(324, Extent{1024, 1024, 64});             // maxThreadsDim
  set(336, Extent{INT32_MAX, 0xffff, 0xffff});  // maxGridSize
  set(360, 9);                                  // major
  set(layout.multiprocessors, 128);
  set(layout.threads_per_multiprocessor, 2048);
  return kSuccess;
}

}  // namespace

STANDIN_API Status cudaGetDeviceCount(int* count) {
  *count = kDeviceCount;
  return kSuccess;
}

STANDIN_API Status cudaGetDevice(int* device) {
  *device = this_thread().device;
  return kSuccess;
}

STANDIN_API Status cudaSetDevice(int device) {
  if (device < 0 || device >= kDeviceCount) return refuse(kInvalidDevice);
  this_thread().device = device;
  Call()->use_current_device();
  return kSuccess;
}

STANDIN_API Status cudaDeviceSynchronize() {
  Call call;
  call.wait_for_device(call->use_current_device());
  return kSuccess;
}

STANDIN_API Status cudaGetDeviceProperties_v2(std::byte* properties, int /*device*/) {
  return write_properties(properties, kCuda12Layout);
}

STANDIN_API Status cudaGetDeviceProperties(std::byte* properties, int /*device*/) {
  return write_properties(properties, kCuda13Layout);
}

STANDIN_API Status cudaDeviceGetAttribute(int* value, int /*attribute*/, int /*device*/) {
  *value = 0;
  return kSuccess;
}

STANDIN_API Status cudaDeviceCanAccessPeer(int* answer, int /*device*/, int /*peer*/) {
  *answer = 0;
  return kSuccess;
}

STANDIN_API Status cudaDriverGetVersion(int* version) {
  *version = 13000;
  return kSuccess;
}

STANDIN_API Status cudaGetLastError() { return std::exchange(this_thread().last_error, kSuccess); }

STANDIN_API Status cudaPeekAtLastError() { return this_thread().last_error; }

STANDIN_API const char* cudaGetErrorString(Status error) {
  switch (error) {
    case kSuccess:
      return "no error";
    case kInvalidValue:
      return "invalid argument";
    case kMemoryAllocation:
      return "out of memory";
    case kInvalidDevice:
      return "invalid device ordinal";
    case kNotReady:
      return "device not ready";
    default:
      return "the stand-in runtime does not support this";
  }
}

STANDIN_API const char* cudaGetErrorName(Status error) { return cudaGetErrorString(error); }

}  // namespace standin
