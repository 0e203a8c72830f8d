// The hand-off of a batch from a loader's worker to the loader's process, through reused shared memory.
//
// The worker writes the tensors, a table of their shapes and the structure around them into segments (segment.h). What
// crosses the loader's pipe is a ticket of a few dozen bytes that says where they are.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <string>

#include "core/handoff/segment_pool.h"

namespace ferry::core {

// Whether the tensor is only strided host memory, and so can travel in a segment.
bool can_hand_off(const at::Tensor& tensor);

// One batch being written, in a worker. A process writes one batch at a time.
class BatchWriter {
 public:
  // A contiguous tensor in the batch's shared memory. If it becomes part of the batch, it is not copied again.
  at::Tensor empty(at::IntArrayRef sizes, at::ScalarType dtype);
  // What `torch.stack` gives, in the batch's shared memory. Undefined unless the samples are alike and can be handed
  // off.
  at::Tensor stack(at::TensorList samples);

  // Adds a tensor that can be handed off, and returns its index among those that `read_batch` will give.
  size_t add(const at::Tensor& tensor);
  // Copies the added tensors and `structure` into shared memory, and returns the ticket. It must be read exactly once.
  std::string finish(std::string_view structure);

  // Bytes in one of the batch's segments.
  struct Range {
    size_t segment;
    size_t offset;
    size_t bytes;
  };

 private:
  struct Entry;

  Range allocate(size_t bytes);
  std::byte* address_of(const Range& range) const { return segments_[range.segment]->mapping.data() + range.offset; }
  std::vector<Range> write_tensors(std::vector<Entry>& entries);

  std::vector<std::shared_ptr<Segment>> segments_;
  size_t written_ = 0;
  std::vector<at::Tensor> tensors_;
  ska::flat_hash_map<const c10::TensorImpl*, size_t> indices_;
};

struct ReceivedBatch {
  std::vector<at::Tensor> tensors;
  std::string structure;
};

// The batch that a ticket stands for. Its tensors are ordinary, and valid for as long as they are kept.
ReceivedBatch read_batch(std::string_view ticket);

}  // namespace ferry::core
