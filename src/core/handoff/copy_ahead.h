#pragma once

#include <c10/util/flat_hash_map.h>

#include <deque>

#include "core/pipeline/early_copy.h"

namespace ferry::core {

// The early copies of one loop. They are guesses about tensors: the loop still takes each batch apart when it gets it,
// and uses only those copies that equal what it would make then. So no guess can change a result.
//
// A batch is copied early if the loop offers it, or if it comes from the same loader's workers as one that the loop has
// taken. One thread at a time may use this class.
class CopyAhead {
 public:
  struct Settings {
    c10::Device target;
    at::ScalarType dtype;  // as in Leaf, for tensors with no cast of their own
    size_t depth;          // for the batches of each loader's workers
    bool packed;
  };

  explicit CopyAhead(Settings settings);
  CopyAhead(const CopyAhead&) = delete;
  CopyAhead& operator=(const CopyAhead&) = delete;
  ~CopyAhead();

  // Snapshots the leaves of a batch and starts their copy. Each `take` ends the oldest offer.
  void offer(std::span<const Leaf> leaves);

  // The results of the leaves whose early copies are good, ordered on the caller's stream. The others are undefined,
  // and the list may be empty. The host waits for staging, and as Note [The host's lead] says. `exposed` says that the
  // user's code may have had the batch since its loader received it: Note [Changed after its copy].
  std::vector<at::Tensor> take(std::span<const Leaf> leaves, bool exposed);

  // Drops all early copies, and waits until their memory is free.
  void clear();

 private:
  struct Offer {
    std::shared_ptr<EarlyCopy> copy;
    ska::flat_hash_map<const c10::TensorImpl*, size_t> part_of;  // only a hint: the tensors may have died
  };

  bool can_copy() const;
  void claim_offer(const Offer& offer, std::span<const Leaf> leaves, std::span<at::Tensor> results) const;
  void claim_arrivals(std::span<const Leaf> leaves, bool exposed, std::span<at::Tensor> results) const;

  const Settings settings_;
  Lane* const lane_;
  const ForkGuard fork_guard_;
  std::deque<Offer> offers_;
};

}  // namespace ferry::core
