// Graph capture: a stream records its work, to be replayed later.
//
// Note [Capture runs and undoes]
// On a GPU, captured work does not run. But the CPU's kernels give the shapes of their results only by running, and
// some refuse garbage, such as an index out of range. So captured work does run here. The bytes that it overwrites are
// saved, and are put back when the capture ends.
#pragma once

#include <functional>
#include <memory>
#include <set>
#include <thread>
#include <vector>

#include "sim/model/machine.h"

namespace ferry::sim {

// Captured work. Its steps may hold CPU tensors, so it must be replayed and destroyed outside the lock.
struct Graph {
  std::vector<std::function<void(Stream&)>> steps;  // In the order of capture, whichever stream each was captured on.
  std::set<std::shared_ptr<MemoryBlock>> memory;    // Keeps the steps' addresses valid.
};

// A Use with its own copy of the shape.
class SavedUse {
 public:
  explicit SavedUse(const Use& use) : use_(use), sizes_(use.sizes.vec()), strides_(use.strides.vec()) {}
  Use use() const { return {use_.data, sizes_, strides_, use_.dtype, use_.writes}; }

 private:
  Use use_;
  std::vector<int64_t> sizes_;
  std::vector<int64_t> strides_;
};

struct Capture {
  // Keeps the memory of `use` alive, and saves its bytes if it is device memory that is about to be written.
  void note(Machine& machine, const Use& use);
  // Puts the saved bytes back.
  void undo();

  std::shared_ptr<Graph> graph = std::make_shared<Graph>();
  std::vector<std::pair<std::byte*, std::vector<std::byte>>> overwritten;
  uint64_t id = 0;
  int mode = 0;  // A cudaStreamCaptureMode.
  std::thread::id thread = std::this_thread::get_id();
  bool invalidated = false;
};

// Adds a step that launches the kernel. Its work is a step of its own, which `capture_work` adds.
void capture_kernel(Machine& machine, Capture& capture, const Operation& kernel, double ms);

bool is_capturing(const Stream& stream);
// Has each replay of the graph that `stream` is capturing call `work`.
void capture_work(Stream& stream, std::function<void()> work);

// Does a kernel's work now, and again at each replay if `stream` is capturing. `work` must own what it refers to.
template <typename Work>
void do_work(Stream& stream, Work work) {
  work();
  if (is_capturing(stream)) capture_work(stream, std::move(work));
}

// A kernel that copies bytes within a device.
void copy_within_device(Stream& stream, std::string_view name, void* to, const void* from, size_t size);

}  // namespace ferry::sim
