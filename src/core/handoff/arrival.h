#pragma once

#include <unordered_map>

#include "core/handoff/handoff.h"
#include "core/pipeline/early_copy.h"

namespace ferry::core {

// A worker. `loader` is the same for all workers that one iterator of a DataLoader has started.
struct Sender {
  uint64_t loader;
  int32_t worker;
  int32_t workers;
};

struct Delivery {
  std::vector<at::Tensor> tensors;
  std::string structure;
  uint64_t batch;  // a number for `mark_exposed`
};

// One batch of a worker, in the loader's process. The loader and the uploader both read it, and the first opens it.
class Arrival {
 public:
  Arrival(Sender sender, int32_t pid, uint64_t number, uint64_t batch, std::string_view ticket)
      : sender(sender), pid(pid), number(number), batch(batch), ticket_(ticket) {}

  // Gives the tensors away. From then on the arrival keeps none of them alive, and keeps the batch's segments only if
  // `collect` is still to come.
  Delivery deliver(bool will_collect, bool short_lived);

  // What an early copy uploads. Tensor `i` gets `casts[i % casts.size()]`, and is left out if that is empty.
  EarlyCopy::Sources collect(std::span<const std::optional<at::ScalarType>> casts, bool snapshots);

  // The rest is for delivered batches.
  size_t tensor_count() const { return contents_.layouts.size(); }
  // Which of the batch's tensors this one is, given its range. Empty for another view of the same memory, and past
  // the first few of many views.
  std::optional<size_t> index_of(const at::Tensor& tensor, size_t range) const;
  // Notes the copy of tensor `index` that a loader's pin thread has made, which takes that tensor's place.
  void note_pinned(size_t index, const at::Tensor& pinned);
  std::optional<size_t> index_of_pinned(const at::Tensor& tensor) const;
  bool has_been_dropped() const;

  const Sender sender;
  const int32_t pid;
  const uint64_t number;  // among the worker's batches
  const uint64_t batch;   // among the process's

  // The inbox's mutex guards these.
  bool is_delivered = false;
  bool is_exposed = false;
  bool is_short_lived = false;  // the loop is expected to replace all its tensors before the user sees them
  std::shared_ptr<EarlyCopy> copy;

 private:
  // A storage that the user may have, and the memory that it had at first.
  struct Delivered {
    explicit Delivered(const c10::Storage& of)
        : storage(of.getWeakStorageImpl()), memory(static_cast<const std::byte*>(of.data())) {}

    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    const std::byte* memory;
  };

  void open();
  bool can_share_a_copy(size_t index, at::ScalarType cast) const;
  at::Tensor delivered_values(size_t index, std::vector<c10::Storage>& owners) const;

  mutable std::mutex mutex_;
  std::string ticket_;  // empty once the batch is open
  std::exception_ptr error_;
  ReceivedBatch contents_;
  bool was_collected_ = false;
  std::vector<Delivered> delivered_;              // one per range
  std::unordered_map<size_t, Delivered> pinned_;  // by the tensor's index
  std::unordered_map<const c10::StorageImpl*, size_t> index_of_pinned_;
  std::vector<size_t> first_in_range_;  // with the next, a list of each range's tensors
  std::vector<size_t> next_in_range_;
};

}  // namespace ferry::core
