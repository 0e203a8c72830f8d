// The hand-off of a batch from a loader's worker to the loader's process, through reused shared memory.
//
// The worker writes the tensors, a table of their shapes and the structure around them into segments (segment.h). What
// crosses the loader's pipe is a ticket of a few dozen bytes that says where they are.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <string>

#include "core/handoff/segment_cache.h"
#include "core/handoff/segment_pool.h"

namespace ferry::core {

// Whether the tensor is only strided host memory, and so can travel in a segment.
bool can_hand_off(const at::Tensor& tensor);

// One batch being written, in a worker. A process writes one batch at a time.
class BatchWriter {
 public:
  // A contiguous tensor. It lies in the batch's shared memory, and so is not copied again, if it is expected to become
  // part of the batch: if the one that was made in the same turn did for the last batch, or after
  // `expect_no_temporaries`.
  at::Tensor empty(at::IntArrayRef sizes, at::ScalarType dtype);
  void expect_no_temporaries() { makes_temporaries_ = false; }
  // What `torch.stack` gives, in memory from `empty`. Undefined unless the samples are alike and can be handed off.
  at::Tensor stack(at::TensorList samples);

  // Adds a tensor that can be handed off, and returns its index among those of the received batch.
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
  void note_what_was_kept(const std::vector<Entry>& entries) const;

  std::vector<std::shared_ptr<Segment>> segments_;
  size_t written_ = 0;
  bool makes_temporaries_ = true;
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> made_;  // by `empty`, if it may make temporaries
  std::vector<at::Tensor> tensors_;
  ska::flat_hash_map<const c10::TensorImpl*, size_t> indices_;
};

// A batch in the loader's process. Its segments go back to the worker when `segments` and all storage are gone.
struct ReceivedBatch {
  struct Layout {
    size_t range;
    size_t offset;  // in that range, in bytes
    at::ScalarType dtype;
    size_t first_size;  // in `shapes`, where the strides follow the sizes
    size_t dims;
  };

  at::IntArrayRef sizes(const Layout& layout) const { return {shapes.data() + layout.first_size, layout.dims}; }
  at::IntArrayRef strides(const Layout& layout) const { return {sizes(layout).end(), layout.dims}; }
  const std::byte* address_of(const BatchWriter::Range& range) const {
    return segments->at(range.segment).data() + range.offset;
  }

  // Both take the offset in bytes apart, since a copy of a tensor begins at 0.
  bool has_layout(const Layout& layout, const at::Tensor& tensor, size_t offset) const {
    return offset == tensor.storage_offset() * static_cast<size_t>(tensor.itemsize()) &&
           layout.dtype == tensor.scalar_type() && sizes(layout) == tensor.sizes() &&
           strides(layout) == tensor.strides();
  }
  at::Tensor tensor_over(const Layout& layout, c10::Storage storage, size_t offset) const {
    return host_tensor(std::move(storage), layout.dtype, offset, sizes(layout), strides(layout));
  }

  // A BatchStorage for each range, which is valid for as long as it is kept. Call it once. With
  // `short_lived`, the small ranges share one allocation, which is much faster, and which any one of them keeps alive.
  std::vector<c10::Storage> take_storages(bool short_lived = false) const;
  std::vector<at::Tensor> tensors_over(std::span<const c10::Storage> storages) const;

  std::shared_ptr<std::vector<SegmentReader>> segments;
  std::vector<BatchWriter::Range> ranges;
  std::vector<Layout> layouts;
  std::vector<int64_t> shapes;
  std::string structure;
};

// The batch that a ticket stands for.
ReceivedBatch read_batch(std::string_view ticket);

}  // namespace ferry::core
