#include "core/offload/store.h"

#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <bit>

#include "core/memory/host_copy.h"
#include "core/memory/staged_upload.h"

namespace ferry::core {
namespace {

std::byte* bytes_in(const c10::Storage& storage) { return static_cast<std::byte*>(storage.mutable_data()); }

at::Tensor host_tensor_like(const at::Tensor& like, c10::Storage storage) {
  return shaped_like(like, like.scalar_type(), std::move(storage), kHostKeys);
}

// Returns `values` with the memory order of `like`, as a copy if the two orders differ.
at::Tensor in_layout_of(const at::Tensor& like, const at::Tensor& values) {
  TORCH_CHECK_VALUE(values.is_cpu() && values.layout() == at::kStrided && values.sizes() == like.sizes(),
                    "An offloaded weight needs a CPU tensor of shape ", like.sizes(), ", but got one of shape ",
                    values.sizes(), " on ", values.device(), ".");
  const bool same_order = values.strides() == like.strides() || (values.is_contiguous() && like.is_contiguous());
  if (same_order && !values.is_conj() && !values.is_neg()) return values;
  const c10::InferenceMode raw;
  return host_tensor_like(like, allocate_host(like.nbytes(), /*aligned=*/false)).copy_(values);
}

}  // namespace

WeightStore::WeightStore(Lane* lane, std::span<const UnitSpec> units, WeightReader reader, size_t slab_bytes)
    : lane_(lane), reader_(std::move(reader)), slab_bytes_(slab_bytes), pinning_(lane != nullptr) {
  TORCH_CHECK_VALUE(std::has_single_bit(slab_bytes) && slab_bytes >= kAlignment, "Bad slab size: ", slab_bytes);
  for (const UnitSpec& spec : units) {
    Unit& unit = units_.emplace_back();
    for (const at::Tensor& like : spec.weights) {
      unit.weights.push_back({like, unit.bytes});
      unit.bytes += align_up(like.nbytes());
    }
    unit.on_disk = spec.on_disk;
    unit.start = host_bytes_;
    has_disk_ |= spec.on_disk;
    if (!spec.on_disk) host_bytes_ += unit.bytes;
  }
}

template <class Visit>
void WeightStore::for_each_piece(size_t start, size_t bytes, Visit visit) const {
  for (size_t done = 0; done < bytes;) {
    const size_t index = (start + done) / slab_bytes_;
    const size_t offset = (start + done) % slab_bytes_;
    const size_t piece = std::min(bytes - done, slab_bytes_ - offset);
    TORCH_CHECK(index < slabs_.size() && slabs_[index].memory, "This weight is no longer offloaded.");
    visit(slabs_[index], offset, done, piece);
    done += piece;
  }
}

void WeightStore::add_slab() {
  const size_t bytes = std::min(slab_bytes_, host_bytes_ - slabs_.size() * slab_bytes_);
  if (pinning_) {
    try {
      return slabs_.push_back({make_arena(lane_, allocate_pinned(*lane_, std::bit_ceil(bytes))), true});
    } catch (const std::exception&) {
      stop_pinning();
    }
  }
  slabs_.push_back({make_arena(nullptr, allocate_host(bytes, /*aligned=*/true)), false});
}

// Pinned memory has run out. Staging needs some too, so the last slab moves to pageable memory.
void WeightStore::stop_pinning() {
  pinning_ = false;
  if (slabs_.empty()) return;
  c10::Storage pageable = allocate_host(slab_bytes_, /*aligned=*/true);
  const HostCopy copy{pageable.mutable_data(), slabs_.back().memory->data(), slab_bytes_};
  copy_on_host({&copy, 1});
  slabs_.back() = {make_arena(nullptr, std::move(pageable)), false};
  release_pinned_cache();
}

void WeightStore::release_pinned_cache() const {
  if (is_exiting()) return;
  const c10::DeviceGuard guard(lane_->device);
  at::getHostAllocator(lane_->device.type())->empty_cache();
}

void WeightStore::write(size_t unit, size_t weight, const at::Tensor& values) {
  const Unit& home = units_.at(unit);
  TORCH_CHECK(!home.on_disk, "A weight that streams from a checkpoint cannot be changed.");
  const at::Tensor& like = home.weights.at(weight).like;
  const at::Tensor source = in_layout_of(like, values);
  const size_t start = home.start + home.weights[weight].offset;
  while (slabs_.size() * slab_bytes_ < start + like.nbytes()) add_slab();
  for_each_piece(start, like.nbytes(), [&](const Slab& slab, size_t offset, size_t done, size_t bytes) {
    std::byte* to = bytes_in(*slab.memory) + offset;
    if (to == source.const_data_ptr()) return;  // the caller changed the result of `read` in place
    pack_on_host(to, like.scalar_type(), source, static_cast<int64_t>(done / like.itemsize()),
                 static_cast<int64_t>(bytes / like.itemsize()));
  });
}

at::Tensor WeightStore::read(size_t unit, size_t weight) const {
  const Unit& home = units_.at(unit);
  const at::Tensor& like = home.weights.at(weight).like;
  if (home.on_disk) return in_layout_of(like, reader_(unit, weight)).to(like.scalar_type());

  c10::Storage storage;
  const auto gather_piece = [&](const Slab& slab, size_t offset, size_t done, size_t bytes) {
    if (bytes == like.nbytes()) {
      storage = window_on(slab.memory, offset, bytes);
      return;
    }
    if (done == 0) storage = allocate_host(like.nbytes(), /*aligned=*/false);
    const HostCopy copy{bytes_in(storage) + done, bytes_in(*slab.memory) + offset, bytes};
    copy_on_host({&copy, 1});
  };
  for_each_piece(home.start + home.weights[weight].offset, like.nbytes(), gather_piece);
  return host_tensor_like(like, std::move(storage));
}

void WeightStore::discard_before(size_t unit) {
  const size_t count = unit < units_.size() ? units_[unit].start / slab_bytes_ : slabs_.size();
  bool unpinned = false;
  for (size_t index = 0; index < std::min(count, slabs_.size()); ++index) {
    unpinned |= std::exchange(slabs_[index], {nullptr, false}).pinned;
  }
  if (unpinned) release_pinned_cache();  // or torch would cache the slab, and the host hold the weights twice
}

void WeightStore::send(size_t unit, const Place& to) const {
  const Unit& home = units_.at(unit);
  if (home.on_disk) {
    for (size_t index = 0; index < home.weights.size(); ++index) {
      const Weight& weight = home.weights[index];
      send_staged(*lane_, lane_->weight_stream, in_layout_of(weight.like, reader_(unit, index)),
                  weight.like.scalar_type(), to + weight.offset);
    }
    return;
  }
  for_each_piece(home.start, home.bytes, [&](const Slab& slab, size_t offset, size_t done, size_t bytes) {
    const Place from{*slab.memory, kHostKeys, offset};
    if (slab.pinned) return queue_copy(to + done, from, bytes);
    const c10::InferenceMode raw;
    send_staged(*lane_, lane_->weight_stream, flat_alias(from, bytes), at::kByte, to + done);
  });
}

}  // namespace ferry::core
