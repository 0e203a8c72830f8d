// The entry points of libcuda that torch calls directly. run.py points the others at `standin_unsupported`.
#include <dlfcn.h>

#include "runtime.h"

namespace standin {

STANDIN_API Status standin_unsupported() { return kNotSupported; }

STANDIN_API Status cuInit(unsigned /*flags*/) { return kSuccess; }

STANDIN_API Status cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return kSuccess;
}

STANDIN_API Status cuDeviceGetAttribute(int* value, int /*attribute*/, int /*device*/) {
  *value = 0;
  return kSuccess;
}

STANDIN_API Status cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* is_active) {
  if (device < 0 || device >= kDeviceCount) return kInvalidDevice;
  *flags = 0;
  *is_active = Call()->contexts.test(device) ? 1 : 0;
  return kSuccess;
}

// Torch only asks whether there is one, so any address of the device's own will do.
STANDIN_API Status cuCtxGetCurrent(const void** context) {
  const Call call;
  const int device = this_thread().device;
  *context = call->contexts.test(device) ? call->default_streams[device] : nullptr;
  return kSuccess;
}

STANDIN_API Status cuGetErrorString(Status /*error*/, const char** text) {
  *text = "the stand-in driver does not support this";
  return kSuccess;
}

STANDIN_API Status cudaGetDriverEntryPoint(const char* symbol, void** function, uint64_t /*flags*/, int* outcome) {
  *function = dlsym(RTLD_DEFAULT, symbol);
  if (*function == nullptr) *function = reinterpret_cast<void*>(&standin_unsupported);
  if (outcome != nullptr) *outcome = 0;
  return kSuccess;
}

STANDIN_API Status cudaGetDriverEntryPointByVersion(const char* symbol, void** function, unsigned /*version*/,
                                                    uint64_t flags, int* outcome) {
  return cudaGetDriverEntryPoint(symbol, function, flags, outcome);
}

}  // namespace standin
