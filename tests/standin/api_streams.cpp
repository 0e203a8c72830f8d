// Entry points for streams and events. No stream ever captures a graph, and priorities have no effect.
#include "runtime.h"

namespace standin {
namespace {

Status report_no_capture(int* capture_status) {
  *capture_status = 0;
  return kSuccess;
}

}  // namespace

STANDIN_API Status cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  *lowest = 0;
  *highest = -5;
  return kSuccess;
}

STANDIN_API Status cudaStreamCreateWithFlags(Stream** stream, unsigned /*flags*/) {
  const Call call;
  *stream = &call->timeline.add_stream(call->use_current_device(), /*is_default=*/false);
  return kSuccess;
}

STANDIN_API Status cudaStreamCreateWithPriority(Stream** stream, unsigned flags, int /*priority*/) {
  return cudaStreamCreateWithFlags(stream, flags);
}

STANDIN_API Status cudaStreamGetPriority(void* /*stream*/, int* priority) {
  *priority = 0;
  return kSuccess;
}

// The stream is kept, since events may refer to it.
STANDIN_API Status cudaStreamDestroy(void* /*stream*/) { return kSuccess; }

STANDIN_API Status cudaStreamQuery(void* handle) {
  const Call call;
  Stream& stream = call->use_stream(handle);
  stream.watch.moment = stream.end();
  return call->timeline.poll(stream.watch) ? kSuccess : kNotReady;
}

STANDIN_API Status cudaStreamSynchronize(void* stream) {
  Call call;
  call.wait(call->use_stream(stream).end());
  return kSuccess;
}

STANDIN_API Status cudaStreamWaitEvent(void* stream, const Watch* event, unsigned /*flags*/) {
  const Call call;
  ++call->counters.stream_waits;
  call->timeline.queue(call->use_stream(stream), event->moment);
  return kSuccess;
}

STANDIN_API Status cudaStreamIsCapturing(void* /*stream*/, int* status) { return report_no_capture(status); }
STANDIN_API Status cudaStreamGetCaptureInfo(void* /*stream*/, int* status) { return report_no_capture(status); }
STANDIN_API Status cudaStreamGetCaptureInfo_v2(void* /*stream*/, int* status) { return report_no_capture(status); }
STANDIN_API Status cudaThreadExchangeStreamCaptureMode(int* /*mode*/) { return kSuccess; }

STANDIN_API Status cudaEventCreateWithFlags(Watch** event, unsigned /*flags*/) {
  Call()->use_current_device();
  *event = new Watch;
  return kSuccess;
}

STANDIN_API Status cudaEventDestroy(const Watch* event) {
  delete event;
  return kSuccess;
}

STANDIN_API Status cudaEventRecord(Watch* event, void* stream) {
  const Call call;
  ++call->counters.event_records;
  *event = {call->use_stream(stream).end()};
  return kSuccess;
}

STANDIN_API Status cudaEventRecordWithFlags(Watch* event, void* stream, unsigned /*flags*/) {
  return cudaEventRecord(event, stream);
}

STANDIN_API Status cudaEventQuery(Watch* event) { return Call()->timeline.poll(*event) ? kSuccess : kNotReady; }

STANDIN_API Status cudaEventSynchronize(const Watch* event) {
  Call call;
  call.wait(event->moment);
  return kSuccess;
}

// There is no device time to report.
STANDIN_API Status cudaEventElapsedTime() { return refuse(kNotSupported); }

}  // namespace standin
