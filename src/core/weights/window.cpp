#include "core/weights/window.h"

#include <c10/core/InferenceMode.h>

#include <algorithm>

namespace ferry::core {
namespace {

// `Tensor.data` is a shallow copy with a new version counter, so a write through it would go unseen.
class WindowTensor final : public c10::TensorImpl {
 public:
  using TensorImpl::TensorImpl;
  using Copy = c10::intrusive_ptr<c10::TensorImpl>;

  static Copy copy_of(const TensorImpl& other, const c10::VariableVersion& counter, bool allow_metadata_change) {
    auto copy = c10::make_intrusive<WindowTensor>(VIEW, c10::Storage(other.storage()), other.key_set(), other.dtype());
    copy_tensor_metadata(&other, copy.get(), counter, allow_metadata_change);
    copy->refresh_numel();
    return copy;
  }

  Copy shallow_copy_and_detach(const c10::VariableVersion& counter, bool allow_metadata_change) const override {
    auto* window = dynamic_cast<Window*>(storage_.unsafeGetStorageImpl());
    if (window != nullptr && counter.unique()) window->watch(counter);  // it is a new one
    if (is_python_dispatch() || has_dispatch_modes()) {
      return TensorImpl::shallow_copy_and_detach(counter, allow_metadata_change);
    }
    return copy_of(*this, counter, allow_metadata_change);
  }

  Copy shallow_copy_and_detach(c10::VariableVersion&& counter, bool allow_metadata_change) const override {
    const c10::VariableVersion held = std::move(counter);
    return shallow_copy_and_detach(held, allow_metadata_change);
  }
};

}  // namespace

Window::Window(size_t weight, size_t bytes, c10::Device device, uint32_t version)
    : StorageImpl(use_byte_size_t(), static_cast<int64_t>(bytes), c10::DataPtr(nullptr, device), /*allocator=*/nullptr,
                  /*resizable=*/false),
      weight(weight),
      version_(version),
      clean_version_(version) {}

Window* Window::of(const at::Tensor& tensor) {
  if (!tensor.defined()) return nullptr;
  c10::StorageImpl* storage = tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
  return storage == nullptr || storage->resizable() ? nullptr : dynamic_cast<Window*>(storage);  // most are resizable
}

at::Tensor Window::watched_view(at::Tensor view) {
  Window* window = of(view);
  if (window == nullptr) return view;
  if (view.is_inference()) {  // as a view in another dtype is in inference mode, and then it would count no writes
    at::Tensor counting = window->tensor(view, view.scalar_type(), view.key_set());
    counting.unsafeGetTensorImpl()->set_storage_offset(view.storage_offset());
    return counting;
  }
  const c10::TensorImpl& plain = *view.unsafeGetTensorImpl();
  return at::Tensor(WindowTensor::copy_of(plain, plain.version_counter(), /*allow_metadata_change=*/true));
}

void Window::point_at(c10::DataPtr memory) {
  allow_data_access(*this);
  is_open_ = true;
  set_data_ptr_noswap(std::move(memory));
}

void Window::show(c10::Storage memory, size_t offset) {
  point_at({static_cast<std::byte*>(memory.mutable_data()) + offset, memory.device()});
  shown_ = std::move(memory);
}

void Window::own(const c10::Storage& memory) {
  point_at(memory.set_data_ptr(c10::DataPtr(nullptr, memory.device())));
  shown_ = {};
  if (!may_close) keeps_.reset();
}

void Window::close(std::string reason, std::shared_ptr<const void> keeps) {
  forbid_data_access(*this, std::move(reason));
  is_open_ = false;
  shown_ = {};
  if (keeps) keeps_ = std::move(keeps);
}

at::Tensor Window::tensor(const at::Tensor& like, at::ScalarType dtype, c10::DispatchKeySet keys) {
  const c10::InferenceMode versioned(false);
  c10::Storage storage(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(this));
  at::Tensor made = at::detail::make_tensor<WindowTensor>(std::move(storage), keys, c10::scalarTypeToTypeMeta(dtype));
  made.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides());
  made.unsafeGetTensorImpl()->set_version_counter(version_);
  return made;
}

void Window::watch(const c10::VariableVersion& counter) {
  if (!counter.enabled()) return;
  const std::scoped_lock lock(mutex_);
  // A counter that only this list holds can no longer move.
  std::erase_if(watched_, [this](const auto& one) {
    if (one.first.current_version() != one.second) has_noted_write_ = true;
    return one.first.unique();
  });
  watched_.emplace_back(counter, counter.current_version());
}

bool Window::is_written() const {
  if (has_noted_write_ || versioned_writes() > 0) return true;
  const std::scoped_lock lock(mutex_);
  return std::ranges::any_of(watched_, [](const auto& one) { return one.first.current_version() != one.second; });
}

void Window::forget_writes() {
  has_noted_write_ = false;
  clean_version_ = version_.current_version();
  const std::scoped_lock lock(mutex_);
  watched_.clear();
}

void Window::set_version(uint32_t version) {
  version_.set_version(version);
  forget_writes();
}

void Window::release_resources() {
  StorageImpl::release_resources();
  shown_ = {};
  keeps_.reset();
  recipe.reset();
}

}  // namespace ferry::core
