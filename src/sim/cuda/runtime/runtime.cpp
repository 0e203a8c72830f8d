// Starting the runtime, its shared state, and errors.
#include "sim/cuda/runtime/runtime.h"

#include <dlfcn.h>

namespace ferry::sim::cuda {
namespace {

constexpr uintptr_t kLastDefaultHandle = 2;

// A plain array, because errors are also set while a thread's destructors run.
struct LastError {
  Status pending;
  Status described;
  std::array<char, 512> message;
};
thread_local LastError last_error;

Stream& default_stream(Machine& machine, c10::DeviceIndex device) {
  Stream*& stream = machine.devices[device].streams[0];
  if (stream == nullptr) stream = &machine.add_stream(device, 0);
  return *stream;
}

// Only c10_cuda knows a stream's handle, and its header needs a toolkit. A CUDAStream consists of one c10::Stream.
Stream& find_cuda_stream(c10::Stream stream) {
  static const auto handle_of = [] {
    void* library = dlopen("libc10_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    void* method = library != nullptr ? dlsym(library, "_ZNK3c104cuda10CUDAStream6streamEv") : nullptr;
    TORCH_CHECK(method != nullptr, "--cuda does not know this build of torch: it has no CUDAStream::stream()");
    return reinterpret_cast<StreamHandle* (*)(const c10::Stream*)>(method);
  }();
  StreamHandle* handle = handle_of(&stream);
  const Locked machine;
  const bool is_default = reinterpret_cast<uintptr_t>(handle) <= kLastDefaultHandle;
  return is_default ? default_stream(*machine, stream.device_index()) : use_stream(*machine, handle);
}

}  // namespace

// Makes cuda the model's front end. It is called once, before torch is loaded.
FERRY_CUDA_API void ferry_start_cuda(int devices) {
  front_end() = {c10::DeviceType::CUDA, "cuda", find_cuda_stream};
  device_count() = devices;
}

Runtime& runtime() {
  static auto* const state = new Runtime;  // Never destroyed: torch calls in from its own static destructors.
  return *state;
}

c10::DeviceIndex use_current_device(Machine& machine) {
  machine.create_context(this_thread().device);
  return this_thread().device;
}

Stream& use_stream(Machine& machine, StreamHandle* handle) {
  if (reinterpret_cast<uintptr_t>(handle) <= kLastDefaultHandle)
    return default_stream(machine, use_current_device(machine));
  if (handle->stream == nullptr)
    handle->stream = &machine.add_stream(handle->device, ++runtime().side_streams[handle->device]);
  return *handle->stream;
}

Status fail(Status status, const std::string& message) {
  last_error = {status, message.empty() ? kSuccess : status, {}};
  message.copy(last_error.message.data(), last_error.message.size() - 1);
  return status;
}

Status refuse(const std::string& what) {
  return fail(kNotSupported, what + " cannot run under --cuda, which has no GPU and computes with the CPU's operators");
}

FERRY_CUDA_API Status cudaGetLastError() { return std::exchange(last_error.pending, kSuccess); }

FERRY_CUDA_API Status cudaPeekAtLastError() { return last_error.pending; }

FERRY_CUDA_API const char* cudaGetErrorString(Status status) {
  if (status != kSuccess && status == last_error.described) return last_error.message.data();
  switch (status) {
    case kSuccess:
      return "no error";
    case kInvalidValue:
      return "invalid argument";
    case kOutOfMemory:
      return "out of memory";
    case kInitializationError:
      return "initialization error: CUDA was used before this process was forked";
    case kNoDevice:
      return "no CUDA-capable device is detected";
    case kInvalidDevice:
      return "invalid device ordinal; --devices sets how many are simulated";
    case kIllegalState:
      return "the stream is in the wrong state of capture";
    case kNotReady:
      return "device not ready";
    case kAlreadyRegistered:
      return "the host memory is registered already";
    case kNotRegistered:
      return "the host memory is not registered";
    case kCaptureUnsupported:
      return "operation not permitted when stream is capturing";
    case kCaptureInvalidated:
      return "operation failed due to a previous error during capture";
    case kCapturedEvent:
      return "operation not permitted on an event last recorded in a capturing stream";
    default:
      return "the call needs a GPU, and cannot run under --cuda";
  }
}

FERRY_CUDA_API const char* cudaGetErrorName(Status status) { return cudaGetErrorString(status); }

FERRY_CUDA_API Status cuGetErrorString(Status status, const char** text) {
  *text = cudaGetErrorString(status);
  return kSuccess;
}

}  // namespace ferry::sim::cuda
