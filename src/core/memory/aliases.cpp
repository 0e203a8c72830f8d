#include "core/memory/aliases.h"

#include <array>
#include <bit>

namespace ferry::core {
namespace {

thread_local bool has_dropped_aliases = false;

struct SpareAliases {
  ~SpareAliases() { has_dropped_aliases = true; }

  std::array<std::vector<at::Tensor>, 2> lists;  // they hold no storage
};

// An exit handler or a destructor may move tensors after the thread's variables have died, and gets `otherwise`.
std::vector<at::Tensor>& spare_aliases(c10::DispatchKeySet keys, std::vector<at::Tensor>& otherwise) {
  if (has_dropped_aliases) return otherwise;
  thread_local SpareAliases spares;
  return spares.lists.at(keys == kHostKeys ? 0 : 1);
}

}  // namespace

Aliases::Aliases(c10::DispatchKeySet keys, size_t expected) : spares_(spare_aliases(keys, own_spares_)) {
  if (!spares_.empty() && spares_.back().key_set() != keys) spares_.clear();
  tensors_.reserve(expected);
}

void Aliases::clear() {
  for (at::Tensor& alias : tensors_) {
    if (alias.use_count() > 1 || spares_.size() >= kMostSpares) continue;  // a back end may keep one for later
    alias.unsafeGetTensorImpl()->release_resources();
    spares_.push_back(std::move(alias));
  }
  tensors_.clear();
}

at::Tensor& Aliases::add(const Place& place, size_t bytes, caffe2::TypeMeta dtype) {
  if (spares_.empty()) return tensors_.emplace_back(flat_alias(place, bytes, dtype.toScalarType()));
  at::Tensor& alias = tensors_.emplace_back(std::move(spares_.back()));
  spares_.pop_back();
  c10::TensorImpl& impl = *alias.unsafeGetTensorImpl();
  const auto shift = static_cast<unsigned>(std::countr_zero(dtype.itemsize()));
  impl.set_storage_and_dtype(place.storage, dtype);
  impl.set_sizes_contiguous({static_cast<int64_t>(bytes >> shift)});
  impl.set_storage_offset(static_cast<int64_t>(place.offset >> shift));
  return alias;
}

}  // namespace ferry::core
