// An early copy is an upload of a batch's tensors that starts before the loop has asked for the batch.
//
// Note [Changed after its copy]
// The user's code may run between the start of the copy and the loop's step, and write the tensors:
//   uploader:  read T, upload
//   the user:                 T.numpy()[0] = 1      take the batch
// No version counter sees such a write. So wherever the user's code can reach the tensors, the copy is made from a
// snapshot, and its result is used only if the tensor still has the snapshot's bytes. Otherwise it is uploaded again.
#pragma once

#include <functional>

#include "core/transfer/flight.h"

namespace ferry::core {

// A dense copy of a host tensor, with the strides that `Tensor.to` would give it.
at::Tensor snapshot_of(const at::Tensor& tensor);

// The copy moves bytes, in as few host tensors as the batch's memory allows. The results are made when the loop takes
// them, on its thread: tensors that one thread makes and another frees cost several times as much.
class EarlyCopy {
 public:
  // Where the values of one of the batch's tensors are, in the order that `Tensor.to` gives them.
  struct Part {
    size_t source = kNoLeaf;  // none for a tensor that is left out
    size_t offset = 0;        // in bytes; a source with several parts is not cast
    size_t bytes = 0;
    at::ScalarType dtype = at::ScalarType::Undefined;
    at::ScalarType moved_dtype = at::ScalarType::Undefined;
  };

  // What to upload. No other thread uses these tensors.
  struct Sources {
    // Adds a source that is one whole part.
    Part add(at::Tensor tensor, at::ScalarType cast);

    std::vector<at::Tensor> tensors;
    std::vector<at::ScalarType> casts;  // as in Leaf
    std::vector<Part> parts;
    bool are_snapshots = false;
    std::shared_ptr<void> owner;  // of the tensors' memory; it is let go once that has been read
  };

  // A leaf of the batch that the loop takes, and the part that may hold its values.
  struct Match {
    size_t leaf;
    size_t part;
  };

  // Has the lane's uploader call `collect` and start the upload. Dropping the copy before then cancels it. A copy that
  // fails has no results, and the caller's own upload will meet the error again.
  static std::shared_ptr<EarlyCopy> start(Lane& lane, std::function<Sources()> collect);
  // The same for sources that exist already. Small ones are uploaded by the calling thread.
  static std::shared_ptr<EarlyCopy> start(Lane& lane, Sources sources);

  explicit EarlyCopy(Lane& lane) : lane_(lane) {}

  // Gives each matched leaf its result, ordered on the caller's stream, if that is what moving the leaf now would give.
  // The host waits until the sources have been staged. Call it once.
  void claim(std::span<const Leaf> leaves, std::span<const Match> matches, bool may_have_changed, bool packed,
             std::span<at::Tensor> results);

 private:
  void upload(Sources sources);
  void make_results(std::span<const Leaf> leaves, std::span<const Match> matches, bool may_have_changed, bool packed,
                    std::span<at::Tensor> results);
  bool holds_values_of(const Part& part, const at::Tensor& tensor) const;

  Lane& lane_;
  uint64_t job_ = 0;
  Sources sources_;  // this and the flight belong to the uploader until its job has ended
  std::optional<Flight> flight_;
};

}  // namespace ferry::core
