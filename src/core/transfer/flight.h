#pragma once

#include "core/transfer/download.h"
#include "core/transfer/upload.h"

namespace ferry::core {

// Whether a single `Tensor.to(target, non_blocking)` of a tensor on `source` is safe and asked for.
bool plain_copy_may_not_block(c10::Device source, c10::Device target, const Options& options);

// Adds a single `Tensor.to` that has made `result` to the counters.
void count_plain_copy(c10::Device source, const at::Tensor& result, bool non_blocking);

// A flight is one transfer of a list of tensors. Constructing it queues the copies, and landing it hands over the
// results. After an error, `current_leaf` is the index of the leaf at fault, or kNoLeaf. A flight may be dropped at any
// time.
class Flight {
 public:
  // Plans the transfer and queues it. `target` has been through `resolve`. The sources are not needed afterwards, but
  // see PinnedRead::InStreamOrder. Unless `options.deferred`, the same thread calls `land` next, on the same stream.
  Flight(std::span<const Leaf> leaves, c10::Device target, const Options& options, size_t& current_leaf);
  Flight(const Flight&) = delete;
  Flight& operator=(const Flight&) = delete;

  // Whether `land` will give the leaf a new tensor.
  bool replaces(size_t leaf) const { return results_[leaf].defined(); }

  bool has_landed() const { return landed_; }

  // Whether every copy has ended.
  bool is_done();

  bool has_downloads() const { return !downloads_.empty(); }

  // Waits until the downloads have ended; false at `deadline`. Ctrl-C interrupts it.
  bool wait_until(Clock::time_point deadline);

  // Waits for downloads, and orders the caller's stream after all else. A leaf that stays as it is, or has
  // an `out`, has an undefined result. Call it once, or again after an error.
  std::vector<at::Tensor> land(size_t& current_leaf);

  // After a deferred flight has landed, makes `results` safe on the caller's stream too, if that is another one.
  void order_on_current_stream(std::span<const at::Tensor> results);

 private:
  void land_upload(const Results& results);
  bool downloads_end_by(Clock::time_point deadline);
  void start_source(const SourcePlan& source_plan, const Results& results);
  void copy_plainly(const Item& item, bool non_blocking, const Results& results) const;
  void claim_outs(const Results& results);
  void pin_host_results(std::span<const Leaf> leaves, const Results& results) const;
  void keep_results_on_home_stream(std::span<const Leaf> leaves);
  void record_home_stream();

  const c10::Device target_;
  const Options options_;
  const std::span<const Leaf> filled_;  // the leaves, if they have an `out`; such a flight is never deferred
  const bool inference_mode_;
  Plan plan_;
  Lane* lane_ = nullptr;  // the target's, if the flight has needed it
  ForkGuard fork_guard_;
  std::vector<at::Tensor> results_;
  std::optional<Upload> upload_;
  std::vector<std::shared_ptr<AsyncDownload>> downloads_;

  // Deferred flights only: device tensors that are ordered on `home_`, and on no other stream, as of `ready_`.
  std::vector<at::Tensor> on_home_stream_;
  std::optional<c10::Stream> home_;
  Event ready_;
  bool landed_ = false;
};

}  // namespace ferry::core
