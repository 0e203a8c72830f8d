// Entry points through which code from nvcc registers and launches its kernels. No GPU code can run here, so a launch
// is refused with the kernel's name. Operators never get this far: see sim/cuda/operators.h.
// NOLINTBEGIN(bugprone-reserved-identifier): nvcc chose the names
#include <c10/util/Type.h>

#include <unordered_map>

#include "sim/cuda/runtime/runtime.h"
#include "sim/model/streams.h"

namespace ferry::sim::cuda {
namespace {

constexpr size_t kLongestName = 200;
constexpr double kCyclesPerMs = 1e6;

struct Dim3 {
  unsigned x, y, z;
};

// The leading members of cudaLaunchConfig_t.
struct LaunchConfig {
  Dim3 grid;
  Dim3 block;
  size_t shared_bytes;
  StreamHandle* stream;
};

// The <<<...>>> whose arguments are being evaluated, the innermost last.
thread_local std::vector<LaunchConfig> open_launches;

// Mangled names, by the address of each kernel's host stub. Libraries register theirs while they load, which may be in
// a forked child, so this has a lock of its own.
struct KernelNames {
  std::mutex mutex;
  std::unordered_map<const void*, const char*> by_stub;
};

KernelNames& kernel_names() {
  static auto* const names = new KernelNames;
  return *names;
}

std::string name_of(const void* stub) {
  const std::lock_guard lock(kernel_names().mutex);
  const auto found = kernel_names().by_stub.find(stub);
  return found == kernel_names().by_stub.end() ? "without a name"
                                               : c10::demangle(found->second).substr(0, kLongestName);
}

Status refuse_kernel(const void* stub) { return refuse("The CUDA kernel " + name_of(stub)); }

}  // namespace

FERRY_CUDA_API void* __cudaRegisterFatBinary(void* binary) { return binary; }
FERRY_CUDA_API void __cudaRegisterFatBinaryEnd() {}
FERRY_CUDA_API void __cudaUnregisterFatBinary() {}
FERRY_CUDA_API void __cudaRegisterVar() {}
FERRY_CUDA_API void __cudaRegisterManagedVar() {}
FERRY_CUDA_API bool __cudaInitModule() { return true; }

FERRY_CUDA_API void __cudaRegisterFunction(void* /*binary*/, const void* stub, char* /*symbol*/, const char* name) {
  const std::lock_guard lock(kernel_names().mutex);
  kernel_names().by_stub[stub] = name;
}

FERRY_CUDA_API Status __cudaGetKernel(const void** kernel, const void* stub) {
  *kernel = stub;
  return kSuccess;
}

FERRY_CUDA_API Status __cudaPushCallConfiguration(Dim3 grid, Dim3 block, size_t shared_bytes, StreamHandle* stream) {
  open_launches.push_back({grid, block, shared_bytes, stream});
  return kSuccess;
}

FERRY_CUDA_API Status __cudaPopCallConfiguration(Dim3* grid, Dim3* block, size_t* shared_bytes, StreamHandle** stream) {
  const LaunchConfig config = open_launches.back();
  open_launches.pop_back();
  std::tie(*grid, *block, *shared_bytes, *stream) =
      std::tie(config.grid, config.block, config.shared_bytes, config.stream);
  return kSuccess;
}

FERRY_CUDA_API Status cudaLaunchKernelExC(const LaunchConfig* config, const void* stub, void** arguments) {
  return guarded([&] {
    if (host_only()) {
      ++Locked()->counters.kernels;
      return kSuccess;
    }
    // torch.cuda._sleep is no operator. Its kernel takes a number of cycles.
    if (name_of(stub).find("::spin_kernel(") == std::string::npos) return refuse_kernel(stub);
    Stream& stream = use_stream(*Locked(), config->stream);
    launch(stream, "sleep", {}, static_cast<double>(*static_cast<const int64_t*>(arguments[0])) / kCyclesPerMs);
    return kSuccess;
  });
}

FERRY_CUDA_API Status cudaLaunchKernel(const void* stub, Dim3 grid, Dim3 block, void** arguments, size_t shared_bytes,
                                       StreamHandle* stream) {
  const LaunchConfig config{grid, block, shared_bytes, stream};
  return cudaLaunchKernelExC(&config, stub, arguments);
}

FERRY_CUDA_API Status __cudaLaunchKernel(const void* stub, Dim3 grid, Dim3 block, void** arguments, size_t shared_bytes,
                                         StreamHandle* stream) {
  return cudaLaunchKernel(stub, grid, block, arguments, shared_bytes, stream);
}

// These precede a launch, and so are refused with the kernel's name too.
FERRY_CUDA_API Status cudaLaunchCooperativeKernel(const void* stub) { return refuse_kernel(stub); }
FERRY_CUDA_API Status cudaFuncSetAttribute(const void* stub) { return refuse_kernel(stub); }
FERRY_CUDA_API Status cudaFuncGetAttributes(void* /*attributes*/, const void* stub) { return refuse_kernel(stub); }
FERRY_CUDA_API Status cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* /*blocks*/, const void* stub) {
  return refuse_kernel(stub);
}

}  // namespace ferry::sim::cuda
// NOLINTEND(bugprone-reserved-identifier)
