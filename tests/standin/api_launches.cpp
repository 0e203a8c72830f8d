// Entry points by which code from nvcc registers and launches its kernels. Their names are nvcc's choice.
// NOLINTBEGIN(bugprone-reserved-identifier)
#include <cstdio>
#include <vector>

#include "kernels.h"
#include "runtime.h"

namespace standin {
namespace {

// The <<<...>>> whose arguments are being evaluated, the innermost last.
thread_local std::vector<Launch> open_launches;

}  // namespace

STANDIN_API void* __cudaRegisterFatBinary(void* binary) { return binary; }
STANDIN_API void __cudaRegisterFatBinaryEnd() {}
STANDIN_API void __cudaUnregisterFatBinary() {}
STANDIN_API void __cudaRegisterVar() {}
STANDIN_API bool __cudaInitModule() { return true; }

STANDIN_API void __cudaRegisterFunction(void* /*binary*/, const void* stub, char* /*symbol*/, const char* name) {
  Call()->kernel_names[stub] = name;
}

STANDIN_API Status __cudaGetKernel(const void** kernel, const void* stub) {
  *kernel = stub;
  return kSuccess;
}

STANDIN_API Status __cudaPushCallConfiguration(Extent grid, Extent block, size_t shared_bytes, void* stream) {
  open_launches.push_back({grid, block, shared_bytes, stream});
  return kSuccess;
}

STANDIN_API Status __cudaPopCallConfiguration(Extent* grid, Extent* block, size_t* shared_bytes, void** stream) {
  const Launch& launch = open_launches.back();
  *grid = launch.grid;
  *block = launch.block;
  *shared_bytes = launch.shared_bytes;
  *stream = launch.stream;
  open_launches.pop_back();
  return kSuccess;
}

STANDIN_API Status cudaLaunchKernelExC(const Launch* launch, const void* stub, void** arguments) {
  const Call call;
  Stream& stream = call->use_stream(launch->stream);
  ++call->counters.kernels;
  if (call->drops_device_work()) return kSuccess;

  const auto registered = call->kernel_names.find(stub);
  const char* name = registered == call->kernel_names.end() ? "without a name" : registered->second;
  std::optional<Step> step = emulate({name, launch->grid, arguments}, call->memory);
  if (!step) {
    std::fprintf(stderr, "standin: there is no host version of the kernel %.200s\n", name);
    return refuse(kNotSupported);
  }
  call->timeline.queue(stream, std::move(*step));
  return kSuccess;
}

STANDIN_API Status cudaLaunchKernel(const void* stub, Extent grid, Extent block, void** arguments, size_t shared_bytes,
                                    void* stream) {
  const Launch launch{grid, block, shared_bytes, stream};
  return cudaLaunchKernelExC(&launch, stub, arguments);
}

STANDIN_API Status __cudaLaunchKernel(const void* kernel, Extent grid, Extent block, void** arguments,
                                      size_t shared_bytes, void* stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}

}  // namespace standin
// NOLINTEND(bugprone-reserved-identifier)
