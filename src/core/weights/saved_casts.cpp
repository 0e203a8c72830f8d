#include "core/weights/saved_casts.h"

#include <ATen/ops/empty_strided.h>

#include <algorithm>

#include "core/device/record_stream.h"

namespace ferry::core {
namespace {

constexpr const char* kClosedCast =
    "This views a cast of an offloaded weight, and was kept from a call that recorded gradients. It has memory only in "
    "that call and its backward. Clone it inside the call.";

// Undefined if the store has turned the weight into a dtype that the recipe does not pass through.
at::Tensor make_again(const CastRecipe& recipe, const at::Tensor& stored) {
  const bool is_cast_already = !recipe.casts.empty() && stored.scalar_type() == recipe.casts.back();
  if (stored.scalar_type() != recipe.stored && !is_cast_already) return {};
  at::Tensor values = stored.scalar_type() == recipe.stored ? apply_casts(stored, recipe.casts) : stored;
  for (const auto& [view, result] : recipe.steps) {
    const at::Tensor source = at::empty_strided({0}, {1}, values.options().dtype(view.scalar_type()))
                                  .set_(values.storage(), view.storage_offset(), view.sizes(), view.strides());
    values = at::empty_strided(result.sizes(), result.strides(), values.options().dtype(result.scalar_type()));
    values.copy_(source);
  }
  return values.is_same(stored) ? stored.clone() : values;
}

}  // namespace

at::Tensor SavedCasts::add(const at::Tensor& values, size_t weight, CastRecipe recipe, uint32_t version) {
  const auto window = c10::make_intrusive<Window>(weight, values.storage().nbytes(), values.device(), version);
  window->own(values.storage());
  window->recipe = std::make_shared<CastRecipe>(std::move(recipe));
  at::Tensor tensor = window->tensor(values, values.scalar_type(), values.key_set());
  if (!casts_.empty() && casts_.back().window.expired()) casts_.pop_back();
  casts_.push_back({Window::WeakPointer(window), decltype(Cast::tensor)(tensor.getIntrusivePtr())});
  return tensor;
}

bool SavedCasts::has(const Window& window) const {
  return std::ranges::any_of(casts_, [&](const Cast& cast) { return cast.window.lock().get() == &window; });
}

void SavedCasts::close(c10::function_ref<std::optional<uint64_t>(size_t)> revision_of,
                       std::shared_ptr<const void> owner) {
  const std::scoped_lock lock(mutex_);
  is_closed_ = true;
  std::erase_if(casts_, [&](Cast& cast) {
    const Window::Pointer window = cast.window.lock();
    if (!window) return true;
    const auto tensor = cast.tensor.lock();
    cast.tensor.reset();
    const std::optional<uint64_t> revision = revision_of(window->weight);
    window->may_close = revision && !window->is_written() && !(tensor && is_held_by_python(*tensor));
    if (!window->may_close) return true;
    cast.revision = *revision;
    window->close(kClosedCast, shared_from_this());
    return false;
  });
  owner_ = std::move(owner);
}

bool SavedCasts::show(Lane* lane, c10::function_ref<std::pair<at::Tensor, uint64_t>(size_t)> stored) {
  const std::scoped_lock lock(mutex_);
  if (!is_closed_) return false;
  const auto stream = lane == nullptr ? std::nullopt : std::optional(lane->current_stream());
  if (viewers_ > 0 && made_on_ && made_on_ != stream) made_on_->synchronize();
  for (const Cast& cast : casts_) {
    const Window::Pointer window = cast.window.lock();
    if (!window) continue;
    if (viewers_ > 0) {
      const c10::Storage storage{c10::intrusive_ptr<c10::StorageImpl>(window)};
      if (made_on_ != stream && window->is_open()) record_stream(*lane, storage, *stream);
      continue;
    }
    const auto [weight, revision] = stored(window->weight);
    const at::Tensor values = revision == cast.revision ? make_again(*window->recipe, weight) : at::Tensor();
    if (values.defined()) {
      window->own(values.storage());
    } else {
      window->close("An offloaded weight was modified by an inplace operation while a backward needed a cast of it.");
    }
  }
  if (viewers_++ == 0) made_on_ = stream;
  return true;
}

void SavedCasts::hide() {
  const std::scoped_lock lock(mutex_);
  if (--viewers_ == 0) close_all(kClosedCast);
}

void SavedCasts::explain(const std::string& reason) {
  const std::scoped_lock lock(mutex_);
  if (is_closed_ && viewers_ == 0) close_all(reason);
}

void SavedCasts::close_all(const std::string& reason) {
  for (const Cast& cast : casts_) {
    if (const Window::Pointer window = cast.window.lock()) window->close(reason);
  }
}

}  // namespace ferry::core
