// Entry points that copy and fill. The addresses alone decide the direction of a copy.
#include <cstring>

#include "sim/cuda/runtime/runtime.h"
#include "sim/model/streams.h"

namespace ferry::sim::cuda {
namespace {

bool is_on_device(const std::shared_ptr<MemoryBlock>& block) { return block && !block->pinned(); }

// Counts the copy and does only the host's share of it: a driver passes pageable memory through a buffer of its own.
void copy_host_only(Machine& machine, const Stream& stream, const Transfer& copy, bool pageable) {
  Counters& counters = machine.counters;
  ++(copy.kind == Kind::kUpload ? counters.h2d : copy.kind == Kind::kDownload ? counters.d2h : counters.d2d);
  counters.bytes += static_cast<int64_t>(copy.bytes);
  counters.pageable += pageable;
  counters.side_copies += stream.id != 0;
  if (!pageable) return;
  static auto& buffer = *new std::vector<std::byte>(size_t{2} << 20U);
  if (copy.kind == Kind::kDownload) {
    std::memcpy(copy.to.data, copy.from.data, copy.bytes);
    return;
  }
  for (size_t done = 0; done < copy.bytes; done += buffer.size()) {
    std::memcpy(buffer.data(), copy.from.data + done, std::min(buffer.size(), copy.bytes - done));
  }
}

// The copy must not be pageable. See Note [Capture runs and undoes].
void capture_transfer(Locked& machine, Capture& capture, const Transfer& copy) {
  capture.note(*machine, copy.from);
  capture.note(*machine, copy.to);
  capture.graph->steps.emplace_back(
      [kind = copy.kind, from = SavedUse(copy.from), to = SavedUse(copy.to), bytes = copy.bytes](Stream& stream) {
        (void)queue_transfer(*Locked(), stream, {kind, from.use(), to.use(), bytes, false});
      });
  if (copy.kind == Kind::kDownload) return;
  const std::shared_ptr<MemoryBlock> source = machine->find(copy.from.data);
  const std::span<const std::byte> range(copy.from.data, copy.bytes);
  if (machine->observer != nullptr) machine->observer->expose(*source, range, false);
  std::memcpy(copy.to.data, copy.from.data, copy.bytes);
  if (machine->observer != nullptr) machine->observer->conceal(*source, range);
}

// Gives the copy the shapes of the tensors in copy_, if it is that call's.
void describe(Transfer& copy) {
  const CopyInProgress* call = this_thread().copy;
  if (call == nullptr || call->from.data != copy.from.data || call->to.data != copy.to.data) return;
  copy.from = call->from;
  copy.to = call->to;
  copy.blocking = call->blocking;
}

}  // namespace

FERRY_CUDA_API Status cudaMemcpyAsync(void* to, const void* from, size_t size, int /*kind*/, StreamHandle* handle) {
  if (size == 0) return kSuccess;
  return guarded([&] {
    if (const auto hook = before_transfer().load()) hook();
    Locked machine;
    Stream& stream = use_stream(*machine, handle);
    const std::shared_ptr<MemoryBlock> source = machine->find(from), target = machine->find(to);
    if (!is_on_device(source) && !is_on_device(target)) return refuse("A cudaMemcpy from host memory to host memory");
    const Kind kind = !is_on_device(source) ? Kind::kUpload : !is_on_device(target) ? Kind::kDownload : Kind::kPeer;
    const bool pageable = !source || !target;
    const ByteRange read(from, size), written(to, size);
    Transfer copy{kind, read.use(false), written.use(true), size, false};
    describe(copy);

    if (host_only()) {
      copy_host_only(*machine, stream, copy, pageable);
    } else if (kind == Kind::kPeer && source->device == target->device) {
      machine.lock().unlock();
      copy_within_device(stream, "cudaMemcpyAsync", to, from, size);
    } else if (stream.capture) {
      if (pageable) return check_may_wait(&stream);
      capture_transfer(machine, *stream.capture, copy);
    } else if (queue_transfer(*machine, stream, copy) && !copy.blocking) {
      synchronize_stream(machine, stream);  // After a blocking copy, torch does this itself.
    }
    return kSuccess;
  });
}

FERRY_CUDA_API Status cudaMemcpyPeerAsync(void* to, int /*to_device*/, const void* from, int /*from_device*/,
                                          size_t size, StreamHandle* handle) {
  return cudaMemcpyAsync(to, from, size, /*kind=*/0, handle);
}

FERRY_CUDA_API Status cudaMemcpy(void* to, const void* from, size_t size, int kind) {
  const Status status = cudaMemcpyAsync(to, from, size, kind, nullptr);
  if (status != kSuccess) return status;
  return locked([](Locked& machine) {
    synchronize_stream(machine, use_stream(*machine, nullptr));
    return kSuccess;
  });
}

FERRY_CUDA_API Status cudaMemsetAsync(void* address, int value, size_t size, StreamHandle* handle) {
  return guarded([&] {
    if (size == 0 || host_only()) return kSuccess;
    Stream& stream = use_stream(*Locked(), handle);
    const ByteRange written(address, size);
    launch(stream, "cudaMemsetAsync", std::array{written.use(true)});
    do_work(stream, [=] { std::memset(backing_address(address), value, size); });
    return kSuccess;
  });
}

FERRY_CUDA_API Status cudaMemset(void* address, int value, size_t size) {
  return cudaMemsetAsync(address, value, size, nullptr);
}

}  // namespace ferry::sim::cuda
