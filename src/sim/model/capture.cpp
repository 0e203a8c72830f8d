#include "sim/model/capture.h"

#include <cstring>

#include "sim/model/streams.h"

namespace ferry::sim {

void Capture::note(Machine& machine, const Use& use) {
  const std::shared_ptr<MemoryBlock> block = machine.find(use.data);
  if (!block || std::ranges::find(use.sizes, 0) != use.sizes.end()) return;
  graph->memory.insert(block);
  if (!use.writes || block->pinned()) return;
  size_t elements = 1;
  for (size_t i = 0; i < use.sizes.size(); ++i) elements += (use.sizes[i] - 1) * use.strides[i];
  overwritten.emplace_back(use.data, std::vector(use.data, use.data + elements * c10::elementSize(use.dtype)));
}

void Capture::undo() {
  for (; !overwritten.empty(); overwritten.pop_back()) {
    std::ranges::copy(overwritten.back().second, overwritten.back().first);
  }
}

void capture_kernel(Machine& machine, Capture& capture, const Operation& kernel, double ms) {
  std::vector<SavedUse> saved;
  saved.reserve(kernel.uses.size());
  for (const Use& use : kernel.uses) {
    capture.note(machine, use);
    saved.emplace_back(use);
  }
  capture.graph->steps.emplace_back([saved, name = kernel.name, continues = kernel.continues, ms](Stream& stream) {
    std::vector<Use> uses;
    uses.reserve(saved.size());
    for (const SavedUse& one : saved) uses.push_back(one.use());
    continues ? continue_launch(stream, name, uses) : launch(stream, name, uses, ms);
  });
}

bool is_capturing(const Stream& stream) {
  const Locked machine;
  return stream.capture != nullptr;
}

void capture_work(Stream& stream, std::function<void()> work) {
  const Locked machine;
  if (stream.capture) stream.capture->graph->steps.emplace_back([work = std::move(work)](Stream&) { work(); });
}

void copy_within_device(Stream& stream, std::string_view name, void* to, const void* from, size_t size) {
  if (size == 0) return;
  const ByteRange source(from, size), target(to, size);
  launch(stream, name, std::array{source.use(false), target.use(true)});
  do_work(stream, [=] { std::memmove(backing_address(to), backing_address(from), size); });
}

}  // namespace ferry::sim
