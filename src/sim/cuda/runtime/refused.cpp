// Entry points that are not modelled. Each fails with its own name, where the real runtime would blame the driver.
#include "sim/cuda/runtime/runtime.h"

#define FERRY_REFUSE(name) \
  FERRY_CUDA_API Status name() { return refuse(#name); }

namespace ferry::sim::cuda {

// Memory shared between processes.
FERRY_REFUSE(cudaIpcCloseMemHandle)
FERRY_REFUSE(cudaIpcGetEventHandle)
FERRY_REFUSE(cudaIpcGetMemHandle)
FERRY_REFUSE(cudaIpcOpenEventHandle)
FERRY_REFUSE(cudaIpcOpenMemHandle)

// Other allocators.
FERRY_REFUSE(cudaDeviceGetDefaultMemPool)
FERRY_REFUSE(cudaFreeAsync)
FERRY_REFUSE(cudaMallocAsync)
FERRY_REFUSE(cudaMallocManaged)
FERRY_REFUSE(cuMemAddressReserve)
FERRY_REFUSE(cuMemGetAllocationGranularity)

// Callbacks, and graphs that are built by hand.
FERRY_REFUSE(cudaGraphAddNode)
FERRY_REFUSE(cudaGraphConditionalHandleCreate)
FERRY_REFUSE(cudaLaunchHostFunc)
FERRY_REFUSE(cudaStreamAddCallback)
FERRY_REFUSE(cudaStreamBeginCaptureToGraph)
FERRY_REFUSE(cudaUserObjectCreate)

// Code for the GPU that is loaded at run time. Some builds of torch link these, and do not load without them.
FERRY_REFUSE(cudaGetSymbolAddress)
FERRY_REFUSE(cudaLibraryLoadData)
FERRY_REFUSE(cudaMemcpyToSymbol)
FERRY_REFUSE(cuCtxSetCurrent)
FERRY_REFUSE(cuDevicePrimaryCtxRetain)
FERRY_REFUSE(cuFuncGetAttribute)
FERRY_REFUSE(cuFuncSetAttribute)
FERRY_REFUSE(cuFuncSetCacheConfig)
FERRY_REFUSE(cuLaunchCooperativeKernel)
FERRY_REFUSE(cuLaunchKernel)
FERRY_REFUSE(cuLinkAddData_v2)
FERRY_REFUSE(cuLinkComplete)
FERRY_REFUSE(cuLinkCreate_v2)
FERRY_REFUSE(cuModuleGetFunction)
FERRY_REFUSE(cuModuleLoad)
FERRY_REFUSE(cuModuleLoadData)
FERRY_REFUSE(cuModuleLoadDataEx)
FERRY_REFUSE(cuModuleUnload)
FERRY_REFUSE(cuOccupancyMaxActiveBlocksPerMultiprocessor)
FERRY_REFUSE(cuPointerGetAttribute)
FERRY_REFUSE(cuTensorMapEncodeTiled)

}  // namespace ferry::sim::cuda
