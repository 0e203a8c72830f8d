// Casts of streamed weights that autograd has saved.
//
// Note [Saved casts]
// Autocast, and any layer that calls `weight.to(dtype)`, gives autograd a copy of the weight to keep, so a forward
// would end with the whole model on the device. So each such cast gets a window of its own, with the recipe for its
// values. At the end of the call the window is closed, and the backward's loan makes the cast again.
#pragma once

#include "core/weights/window_table.h"

namespace ferry::core {

struct CastRecipe {
  // One cast of a view of the result so far.
  struct Step {
    at::Tensor view;    // on meta, with its offset
    at::Tensor result;  // on meta
  };

  at::ScalarType stored;
  Casts casts;  // the store's, which come first
  std::vector<Step> steps{};
};

// The casts that one call has made. Their windows own it.
class SavedCasts : public std::enable_shared_from_this<SavedCasts> {
 public:
  // Returns `values`, which nothing else holds, over a new window.
  at::Tensor add(const at::Tensor& values, size_t weight, CastRecipe recipe, uint32_t version = 0);
  bool has(const Window& window) const;

  // Closes the windows that only autograd holds, and whose recipes are still true. `revision_of` gives that of a
  // weight, or nothing if the call has changed it. The other windows keep their memory.
  void close(c10::function_ref<std::optional<uint64_t>(size_t)> revision_of, std::shared_ptr<const void> owner);

  // Makes the closed casts again on the current stream, until `hide` has been called as often. `stored` gives a weight
  // as it lies in its slot, and its revision. The cast of a weight that has changed stays closed.
  // Returns false, and does nothing, while the call is still running.
  bool show(Lane* lane, c10::function_ref<std::pair<at::Tensor, uint64_t>(size_t)> stored);
  void hide();
  void explain(const std::string& reason);

 private:
  struct Cast {
    Window::WeakPointer window;
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor;
    uint64_t revision = 0;
  };

  void close_all(const std::string& reason);

  std::vector<Cast> casts_;
  std::shared_ptr<const void> owner_;
  std::mutex mutex_;
  bool is_closed_ = false;
  size_t viewers_ = 0;
  std::optional<c10::Stream> made_on_;
};

}  // namespace ferry::core
