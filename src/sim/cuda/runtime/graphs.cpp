// Entry points for graph capture and replay.
#include "sim/cuda/runtime/runtime.h"

namespace ferry::sim::cuda {
namespace {

enum CaptureMode : int { kGlobal = 0, kThreadLocal = 1, kRelaxed = 2 };
enum CaptureStatus : int { kNotCapturing = 0, kCapturing = 1, kInvalidated = 2 };

// What both a cudaGraph_t and a cudaGraphExec_t point to.
using GraphHandle = std::shared_ptr<Graph>;

thread_local int thread_mode = kGlobal;

Status capture_info(StreamHandle* handle, int* status, uint64_t* id, GraphHandle** graph, size_t* dependencies) {
  return locked([&](Locked& machine) {
    // Asking about the default stream, which cannot capture, must not create a context.
    Capture* capture = handle == nullptr ? nullptr : use_stream(*machine, handle).capture.get();
    *status = capture == nullptr ? kNotCapturing : capture->invalidated ? kInvalidated : kCapturing;
    if (id != nullptr) *id = capture != nullptr ? capture->id : 0;
    if (graph != nullptr) *graph = capture != nullptr ? &capture->graph : nullptr;
    if (dependencies != nullptr) *dependencies = 0;
    return kSuccess;
  });
}

}  // namespace

Status check_may_wait(const Stream* stream) {
  for (const std::shared_ptr<Capture>& capture : runtime().captures) {
    const bool own = capture->thread == std::this_thread::get_id();
    const bool unsafe =
        own ? capture->mode != kRelaxed && thread_mode != kRelaxed : capture->mode == kGlobal && thread_mode == kGlobal;
    if (unsafe || (stream != nullptr && stream->capture == capture)) {
      capture->invalidated = true;
      return fail(kCaptureUnsupported);
    }
  }
  return kSuccess;
}

FERRY_CUDA_API Status cudaThreadExchangeStreamCaptureMode(int* mode) {
  std::swap(*mode, thread_mode);
  return kSuccess;
}

FERRY_CUDA_API Status cudaStreamBeginCapture(StreamHandle* handle, int mode) {
  return locked([&](Locked& machine) {
    static uint64_t captures_begun = 0;
    Stream& stream = use_stream(*machine, handle);
    if (stream.id == 0) return fail(kCaptureUnsupported);
    if (stream.capture) return fail(kIllegalState);
    stream.capture = runtime().captures.emplace_back(std::make_shared<Capture>());
    stream.capture->id = ++captures_begun;
    stream.capture->mode = mode;
    return kSuccess;
  });
}

FERRY_CUDA_API Status cudaStreamEndCapture(StreamHandle* handle, GraphHandle** graph) {
  std::shared_ptr<Capture> capture;  // Outlives the lock.
  *graph = nullptr;
  return locked([&](Locked& machine) {
    capture = use_stream(*machine, handle).capture;
    if (!capture) return fail(kIllegalState);
    for (Stream& stream : machine->streams) {
      if (stream.capture == capture) stream.capture = nullptr;
    }
    std::erase(runtime().captures, capture);
    capture->undo();
    if (capture->invalidated) return fail(kCaptureInvalidated);
    *graph = new GraphHandle(capture->graph);
    return kSuccess;
  });
}

FERRY_CUDA_API Status cudaStreamIsCapturing(StreamHandle* handle, int* status) {
  return capture_info(handle, status, nullptr, nullptr, nullptr);
}

// CUDA 13's signature.
FERRY_CUDA_API Status cudaStreamGetCaptureInfo(StreamHandle* handle, int* status, uint64_t* id, GraphHandle** graph,
                                               void* /*nodes*/, void* /*edges*/, size_t* dependencies) {
  return capture_info(handle, status, id, graph, dependencies);
}

// CUDA 12's.
FERRY_CUDA_API Status cudaStreamGetCaptureInfo_v2(StreamHandle* handle, int* status, uint64_t* id, GraphHandle** graph,
                                                  void* /*nodes*/, size_t* dependencies) {
  return capture_info(handle, status, id, graph, dependencies);
}

// Torch asks only for the number, to warn of an empty graph.
FERRY_CUDA_API Status cudaGraphGetNodes(const GraphHandle* graph, void* nodes, size_t* count) {
  *count = (*graph)->steps.size();
  return nodes == nullptr ? kSuccess : refuse("Listing the nodes of a graph");
}

FERRY_CUDA_API Status cudaGraphInstantiateWithFlags(GraphHandle** executable, const GraphHandle* graph,
                                                    uint64_t /*flags*/) {
  *executable = new GraphHandle(*graph);
  return kSuccess;
}

FERRY_CUDA_API Status cudaGraphInstantiate(GraphHandle** executable, const GraphHandle* graph, uint64_t flags) {
  return cudaGraphInstantiateWithFlags(executable, graph, flags);
}

FERRY_CUDA_API Status cudaGraphLaunch(const GraphHandle* executable, StreamHandle* handle) {
  return guarded([&] {
    Stream& stream = use_stream(*Locked(), handle);
    if (is_capturing(stream)) return fail(kCaptureUnsupported);
    for (const auto& step : (*executable)->steps) step(stream);
    return kSuccess;
  });
}

FERRY_CUDA_API Status cudaGraphDestroy(const GraphHandle* graph) {
  if (!in_bad_fork()) delete graph;
  return kSuccess;
}

FERRY_CUDA_API Status cudaGraphExecDestroy(const GraphHandle* executable) { return cudaGraphDestroy(executable); }

}  // namespace ferry::sim::cuda
