#pragma once

#include <map>
#include <memory>

#include "core/memory/tensors.h"

namespace ferry::core {

// The copies in memory that state dicts hold of weights on disk. A holder may write to one at any time, in ways that
// no version counter sees, so each has a digest of its bytes. A copy that is dropped unchanged is freed at once, and a
// changed one is kept until `update`. The caller holds the scheduler's lock.
class SharedCopies {
 public:
  bool empty() const { return copies_.empty(); }
  // Takes over `values`, a dense CPU tensor, and returns the memory for its holder.
  c10::Storage add(size_t weight, const at::Tensor& values);
  // The same memory again, or null if nothing holds it.
  c10::Storage held(size_t weight) const;
  // The copy's values if they have changed since `add` or `update`. Otherwise the result is undefined.
  at::Tensor changes(size_t weight);
  // Call it once the weight has these values. Its copy gets them too.
  void update(size_t weight, const at::Tensor& values);
  // Leaves the copy to its holder.
  void forget(size_t weight) { copies_.erase(weight); }

 private:
  struct Copy;
  struct Holder;

  std::map<size_t, std::shared_ptr<Copy>> copies_;
};

}  // namespace ferry::core
