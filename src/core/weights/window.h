// The storage of a streamed weight, as its block sees it.
//
// Note [Windows]
// A block may leave a view of a weight behind: saved for the backward, on a `ctx`, in a cache or in an attribute. The
// slot is then refilled, and the view would show another block's weights. So all of them share one storage object, a
// *window*, that points into a slot only while the weight is lent. When the last loan ends and the window is still
// held:
//  - If the call made autograd nodes, the window is *closed*: it has no memory, and reading it raises. The next loan of
//    the weight, such as the backward's, points it at a slot again.
//  - Otherwise no backward will come for it, and it *leaves*: it gets memory of its own, for good.
#pragma once

#include <c10/core/StorageImpl.h>

#include <mutex>

#include "core/memory/tensors.h"

namespace ferry::core {

struct CastRecipe;

inline constexpr const char* kClosedWindow =
    "This views an offloaded weight, and was kept from a call that recorded gradients. It has memory only while that "
    "block runs, forward or backward. Clone it inside the call.";
inline constexpr const char* kRestoredModel =
    "This needs a weight whose model has been restored. Take it from the model again.";

class Window final : public c10::StorageImpl {
 public:
  using Pointer = c10::intrusive_ptr<Window>;
  using WeakPointer = c10::weak_intrusive_ptr<Window>;

  // Its tensors start at `version`.
  Window(size_t weight, size_t bytes, c10::Device device, uint32_t version);

  // Null unless the tensor's storage is a window.
  static Window* of(const at::Tensor& tensor);

  // Points at `memory`, whose owner keeps the bytes there until `close` or `own`.
  void show(c10::Storage memory, size_t offset);
  // Takes the memory out of a storage that nothing else uses.
  void own(const c10::Storage& memory);
  // Until the next `show` or `own`, reading raises `reason`. `keeps` lives as long as the window does.
  void close(std::string reason, std::shared_ptr<const void> keeps = nullptr);
  bool is_open() const { return is_open_; }

  // A tensor over the window, which reports its `data` aliases to it.
  at::Tensor tensor(const at::Tensor& like, at::ScalarType dtype, c10::DispatchKeySet keys);

  // Returns a new view, which nothing else holds yet, as such a tensor if its storage is a window.
  static at::Tensor watched_view(at::Tensor view);

  // For a write that no version counter sees.
  void note_write() { has_noted_write_ = true; }
  // Watches the counter of an alias that does not share the window's own.
  void watch(const c10::VariableVersion& counter);
  bool is_written() const;
  uint32_t versioned_writes() const { return version_.current_version() - clean_version_; }
  void forget_writes();
  // If it differs, autograd refuses the views that it has saved so far.
  void set_version(uint32_t version);

  void release_resources() override;

  const size_t weight;
  std::atomic<bool> may_close{true};         // false once it has memory of its own for good
  std::shared_ptr<const CastRecipe> recipe;  // if it holds a cast of the weight

 private:
  void point_at(c10::DataPtr memory);

  bool is_open_ = false;
  c10::Storage shown_;
  std::shared_ptr<const void> keeps_;
  c10::VariableVersion version_;  // of all its tensors
  std::atomic<uint32_t> clean_version_;
  std::atomic<bool> has_noted_write_{false};
  mutable std::mutex mutex_;
  std::vector<std::pair<c10::VariableVersion, uint32_t>> watched_;  // each with its value at the start
};

}  // namespace ferry::core
