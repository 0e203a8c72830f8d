#pragma once

#include <c10/util/FunctionRef.h>

#include <map>
#include <memory>
#include <optional>

#include "core/memory/tensors.h"
#include "core/weights/access.h"

namespace ferry::core {

// The copies in memory that state dicts hold of weights on disk. A holder may write to one at any time, in ways that
// no version counter sees, so each row has a digest of the bytes that the store has. A copy that is dropped unchanged
// is freed at once, and a changed one is kept until `flush`. The caller holds the scheduler's lock.
class SharedCopies {
 public:
  bool empty() const { return copies_.empty(); }
  // Takes over `values`, a dense CPU tensor of so many rows, and returns the memory for its holder.
  c10::Storage add(size_t weight, const at::Tensor& values, size_t rows);
  // The same memory again, or null if nothing holds it.
  c10::Storage held(size_t weight) const;
  // Whether the copy differs from the store in these rows. None stands for all.
  bool is_changed(size_t weight, const std::optional<Rows>& rows);
  // Has `write` put the copy's values into the store. What the holder writes meanwhile counts as the next change.
  void flush(size_t weight, c10::function_ref<void(const at::Tensor&)> write);
  // Gives a copy that is held the values that the store has now.
  void update(size_t weight, const at::Tensor& values);
  // Leaves the copy to its holder.
  void forget(size_t weight) { copies_.erase(weight); }

 private:
  struct Copy;
  struct Holder;

  std::map<size_t, std::shared_ptr<Copy>> copies_;
};

}  // namespace ferry::core
