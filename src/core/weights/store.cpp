#include "core/weights/store.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "core/memory/host_copy.h"
#include "core/memory/pinned_source.h"
#include "core/memory/staged_upload.h"

namespace ferry::core {
namespace {

constexpr size_t kBytesPerCast = size_t{4} << 20U;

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

// Whether `wide` can hold every value of `narrow`.
bool holds_exactly(at::ScalarType wide, at::ScalarType narrow) {
  if (!at::isFloatingType(wide) || !at::isFloatingType(narrow)) return wide == narrow;
  const bool overflows = wide == at::kHalf && narrow == at::kFloat8_e8m0fnu;
  return wide == narrow || (c10::elementSize(wide) > c10::elementSize(narrow) && !overflows);
}

bool is_alive(const WeightStore::WeakStorage& storage) { return storage && !storage->expired(); }

at::Tensor with_version_of(const at::Tensor& other, at::Tensor tensor) {
  tensor.unsafeGetTensorImpl()->set_version_counter(other.unsafeGetTensorImpl()->version_counter());
  return tensor;
}

}  // namespace

at::Tensor apply_casts(at::Tensor values, const Casts& casts) {
  for (const at::ScalarType dtype : casts) values = values.to(dtype);
  return values;
}

WeightStore::WeightStore(Lane* lane, StoreSpec spec)
    : lane_(lane),
      read_from_disk_(std::move(spec.read)),
      slab_bytes_(spec.slab_bytes),
      spare_host_bytes_(spec.spare_host_bytes),
      pinning_(lane != nullptr) {
  TORCH_CHECK_VALUE(std::has_single_bit(slab_bytes_) && slab_bytes_ >= kAlignment, "Bad slab size: ", slab_bytes_);
  for (UnitSpec& unit : spec.units) {
    const size_t first = weights_.size();
    for (WeightSpec& weight : unit.weights) {
      const size_t room = unit.on_disk ? 0 : align_up(weight.like.nbytes());
      weights_.push_back({std::move(weight), weights_.size(), units_.size(), /*offset=*/0, host_bytes_, room});
      host_bytes_ += room;
    }
    units_.push_back({first, unit.weights.size(), unit.access, unit.rows, unit.cache});
    lay_out(units_.back());
    has_disk_ |= unit.on_disk;
  }
}

void WeightStore::lay_out(Unit& unit) {
  unit.bytes = 0;
  for (Weight& weight : std::span(weights_).subspan(unit.first, unit.count)) {
    weight.offset = unit.bytes;
    unit.bytes += align_up(weight.like.nbytes());
  }
}

size_t WeightStore::bytes_of(size_t unit, size_t rows) const {
  size_t bytes = 0;
  for (const Weight& one : weights_of(unit)) bytes += align_up(rows * row_bytes(one));
  return bytes;
}

std::span<const WeightStore::Weight> WeightStore::weights_of(size_t unit) const {
  TORCH_CHECK(unit >= discarded_units_,
              "This views a weight whose model has been restored. Take it from the model again.");
  return all_weights_of(unit);
}

std::span<const WeightStore::Weight> WeightStore::all_weights_of(size_t unit) const {
  return std::span(weights_).subspan(units_.at(unit).first, units_.at(unit).count);
}

const WeightStore::Weight& WeightStore::weight(size_t index) const {
  const size_t unit = weights_.at(index).unit;
  return weights_of(unit)[index - units_[unit].first];
}

WeightStore::KeptIn WeightStore::kept_in(size_t index) const {
  const Weight& found = weight(index);
  if (found.is_on_disk()) return KeptIn::Disk;
  return found.fits_room(found.like.scalar_type()) && slabs_.at(found.start / slab_bytes_).pinned ? KeptIn::Pinned
                                                                                                  : KeptIn::Pageable;
}

template <class Visit>
void WeightStore::for_each_piece(size_t start, size_t bytes, Visit visit) const {
  for (size_t done = 0; done < bytes;) {
    const size_t index = (start + done) / slab_bytes_;
    const size_t offset = (start + done) % slab_bytes_;
    const size_t piece = std::min(bytes - done, slab_bytes_ - offset);
    visit(slabs_.at(index), offset, done, piece);
    done += piece;
  }
}

void WeightStore::add_slab() {
  const size_t bytes = std::min(slab_bytes_, host_bytes_ - slabs_.size() * slab_bytes_);
  if (pinning_) {
    if (c10::Storage memory = try_pin(*lane_, std::bit_ceil(bytes)))
      return slabs_.push_back({make_arena(lane_, std::move(memory)), true});
    stop_pinning();
  }
  slabs_.push_back({make_arena(nullptr, allocate_host(bytes, /*aligned=*/true)), false});
}

// Pinned memory has run out. Staging needs some too, so the last slab moves to pageable memory.
void WeightStore::stop_pinning() {
  pinning_ = false;
  report_pinned_shortage();
  if (slabs_.empty()) return;
  c10::Storage pageable = allocate_host(slab_bytes_, /*aligned=*/true);
  const HostCopy copy{pageable.mutable_data(), slabs_.back().memory->data(), slab_bytes_};
  copy_on_host({&copy, 1});
  slabs_.back() = {make_arena(nullptr, std::move(pageable)), false};
  release_idle_pinned_memory(*lane_);
}

// The holder of a shared tensor may have queued a copy of it, which must get the values of that moment.
void WeightStore::wait_for_users_copies(const Slab& slab) const {
  if (!has_shared_ || !slab.pinned) return;
  for (const c10::Stream stream :
       streams_that_copied(slab.memory->data_ptr()).value_or(c10::SmallVector<c10::Stream, 2>())) {
    if (stream != lane_->weight_stream) stream.synchronize();
  }
}

at::Tensor WeightStore::read(size_t index) const {
  const Weight& found = weight(index);
  const at::Tensor& like = found.like;
  if (found.is_on_disk() && found.is_in_scratch) {
    const WeightPart all{index, 0, like.nbytes(), 0};
    return host_tensor_like(like, read_elements(found, {&all, 1}).storage());
  }
  if (found.is_on_disk()) return in_layout_of(like, read_from_disk_(index)).to(like.scalar_type());
  if (found.own) return host_tensor_like(like, range_of(found.own, 0, like.nbytes()));

  c10::Storage storage;
  const auto gather_piece = [&](const Slab& slab, size_t offset, size_t done, size_t bytes) {
    if (bytes == like.nbytes()) {
      storage = range_of(slab.memory, offset, bytes);
      return;
    }
    if (done == 0) storage = allocate_host(like.nbytes(), /*aligned=*/false);
    const HostCopy copy{bytes_in(storage) + done, bytes_in(*slab.memory) + offset, bytes};
    copy_on_host({&copy, 1});
  };
  for_each_piece(found.start, like.nbytes(), gather_piece);
  return host_tensor_like(like, std::move(storage));
}

at::Tensor WeightStore::like_rows(size_t index, size_t rows) const {
  const at::Tensor& like = weight(index).like;
  std::vector<int64_t> sizes = like.sizes().vec();
  sizes.at(0) = static_cast<int64_t>(rows);
  return at::detail::empty_strided_meta(sizes, like.strides(), like.scalar_type());
}

// The elements of these parts of a weight that lies in files, end to end and in the files' dtype.
at::Tensor WeightStore::read_elements(const Weight& weight, std::span<const WeightPart> parts) const {
  const auto in_file = [&](size_t bytes) {
    return bytes / weight.like.itemsize() * c10::elementSize(weight.dtype_in_file);
  };
  std::vector<FileRange> ranges;
  size_t bytes = 0;
  for (const WeightPart& part : parts) {
    std::ranges::move(cut(weight.ranges, in_file(part.from), in_file(part.bytes)), std::back_inserter(ranges));
    bytes += part.bytes;
  }
  c10::Storage storage = allocate_host(in_file(bytes), /*aligned=*/false);
  read_from_files(ranges, {bytes_in(storage), in_file(bytes)});
  const auto count = static_cast<int64_t>(bytes / weight.like.itemsize());
  return host_tensor(std::move(storage), weight.dtype_in_file, 0, {count}, {1});
}

at::Tensor WeightStore::read_rows(size_t index, const Rows& rows) const {
  const Weight& found = weight(index);
  const size_t bytes = row_bytes(found);
  std::vector<WeightPart> parts;
  for (const size_t row : rows) {
    TORCH_CHECK_INDEX(row < units_[found.unit].rows, "'", found.name, "' has no row ", row, ".");
    parts.push_back({index, row * bytes, bytes, parts.size() * bytes});
  }
  const at::Tensor like = like_rows(index, rows.size());
  const auto shaped = [&](c10::Storage storage) {
    return host_tensor(std::move(storage), like.scalar_type(), 0, like.sizes(), like.strides());
  };
  if (found.is_on_disk() && !found.ranges.empty()) {
    return shaped(read_elements(found, parts).to(like.scalar_type()).storage());
  }
  c10::Storage result = allocate_host(like.nbytes(), /*aligned=*/false);
  const at::Tensor whole = found.room > 0 && !found.own ? at::Tensor() : read(index);
  std::vector<HostCopy> copies;
  for (const WeightPart& part : parts) {
    std::byte* to = bytes_in(result) + part.to;
    if (whole.defined()) {
      copies.push_back({to, static_cast<const std::byte*>(whole.const_data_ptr()) + part.from, bytes});
      continue;
    }
    for_each_piece(found.start + part.from, bytes, [&](const Slab& slab, size_t offset, size_t done, size_t piece) {
      copies.push_back({to + done, bytes_in(*slab.memory) + offset, piece});
    });
  }
  copy_on_host(copies);
  return shaped(std::move(result));
}

void WeightStore::load(size_t index) {
  const Weight& target = weight(index);
  TORCH_INTERNAL_ASSERT(target.room > 0 && target.dtype_in_file == target.like.scalar_type());
  while (slabs_.size() * slab_bytes_ < target.start + target.room) add_slab();
  for_each_piece(target.start, target.like.nbytes(), [&](const Slab& slab, size_t offset, size_t done, size_t bytes) {
    read_from_files(cut(target.ranges, done, bytes), {bytes_in(*slab.memory) + offset, bytes});
  });
}

// A weight that is there already keeps its place, so that merging and unmerging do not fill the disk.
void WeightStore::write_to_scratch(Weight& target, const at::Tensor& values) {
  if (!scratch_) scratch_ = std::make_shared<CheckpointFile>(CheckpointFile::Scratch());
  const bool has_place = target.is_in_scratch && target.ranges.at(0).bytes == values.nbytes();
  const size_t offset = has_place ? target.ranges[0].offset : scratch_bytes_;
  scratch_->write(offset, {static_cast<const std::byte*>(values.const_data_ptr()), values.nbytes()});
  scratch_bytes_ = std::max(scratch_bytes_, offset + values.nbytes());
  target.ranges = {{scratch_, offset, values.nbytes()}};
  target.dtype_in_file = values.scalar_type();
  target.is_in_scratch = true;
}

void WeightStore::write(size_t index, const at::Tensor& values, at::ScalarType dtype) {
  Weight& target = weights_[weight(index).index];
  const c10::InferenceMode versioned(false);
  const at::Tensor like =
      with_version_of(target.like, at::detail::empty_strided_meta(target.like.sizes(), target.like.strides(), dtype));
  const at::Tensor source = in_layout_of(like, values);
  const bool was_on_disk = target.is_on_disk();
  // DDP's broadcast and a resumed run write the values that the file has already.
  if (was_on_disk && dtype == target.dtype()) {
    const at::Tensor old = apply_casts(read(index), target.casts);
    if (std::memcmp(old.const_data_ptr(), source.to(dtype).const_data_ptr(), like.nbytes()) == 0) return;
  }
  if (was_on_disk && like.nbytes() > spare_host_bytes_) {
    write_to_scratch(target, source.to(dtype));
    target.like = like;
    target.casts.clear();
    return lay_out(units_[target.unit]);
  }

  // Everything that can fail comes before the weight is changed.
  const bool moves = was_on_disk || dtype != target.like.scalar_type();
  if (moves) unshare(index);
  Arena own = moves ? nullptr : target.own;
  if (!own && (!target.fits_room(dtype) || is_alive(target.holder_of_room))) {
    own = make_arena(nullptr, allocate_host(like.nbytes(), /*aligned=*/true));
  }
  while (!own && slabs_.size() * slab_bytes_ < target.start + target.room) add_slab();

  const auto pack = [&](std::byte* to, size_t done, size_t bytes) {
    if (to == source.const_data_ptr()) return;  // the values are the weight's own memory
    pack_on_host(to, dtype, source, static_cast<int64_t>(done / like.itemsize()),
                 static_cast<int64_t>(bytes / like.itemsize()));
  };
  if (own) {
    pack(bytes_in(*own), 0, like.nbytes());
  } else {
    for_each_piece(target.start, like.nbytes(), [&](const Slab& slab, size_t offset, size_t done, size_t bytes) {
      wait_for_users_copies(slab);
      pack(bytes_in(*slab.memory) + offset, done, bytes);
    });
  }
  if (was_on_disk) spare_host_bytes_ -= like.nbytes();
  target.own = std::move(own);
  target.like = like;
  target.casts.clear();
  lay_out(units_[target.unit]);
}

// A cast that lost nothing is dropped at the next, so that casting up and down again costs nothing afterwards.
void WeightStore::cast(size_t index, at::ScalarType dtype) {
  Weight& target = weights_[weight(index).index];
  if (!target.casts.empty()) {
    const at::ScalarType last = target.casts.back();
    target.casts.pop_back();
    if (!holds_exactly(last, target.dtype())) target.casts.push_back(last);
  }
  if (dtype != target.dtype()) target.casts.push_back(dtype);
}

c10::Storage WeightStore::share(size_t index) {
  Weight& target = weights_[weight(index).index];
  if (c10::Storage storage(target.shared ? target.shared->lock() : nullptr); storage) return storage;
  if (!target.casts.empty()) write(index, apply_casts(read(index), target.casts), target.dtype());
  const bool spans_slabs = target.start % slab_bytes_ + target.like.nbytes() > slab_bytes_;
  if (!target.own && spans_slabs) target.own = make_arena(nullptr, read(index).storage());
  has_shared_ = true;
  c10::Storage storage = read(index).storage();
  target.shared = storage.getWeakStorageImpl();
  return storage;
}

void WeightStore::unshare(size_t index) {
  Weight& target = weights_[weight(index).index];
  if (is_alive(target.shared)) {
    Arena own = make_arena(nullptr, read(index).clone().storage());
    if (!target.own) target.holder_of_room = target.shared;
    target.own = std::move(own);
  }
  target.shared.reset();
}

bool WeightStore::is_shared(size_t unit) const {
  return std::ranges::any_of(weights_of(unit),
                             [](const Weight& one) { return is_alive(one.shared) || is_alive(one.holder_of_room); });
}

void WeightStore::fold(size_t unit) {
  for (const Weight& one : weights_of(unit)) {
    if (!one.own || !one.fits_room(one.like.scalar_type())) continue;
    for_each_piece(one.start, one.like.nbytes(), [&](const Slab& slab, size_t offset, size_t done, size_t bytes) {
      wait_for_users_copies(slab);
      const HostCopy copy{bytes_in(*slab.memory) + offset, bytes_in(*one.own) + done, bytes};
      copy_on_host({&copy, 1});
    });
    weights_[one.index].own = nullptr;
  }
}

void WeightStore::discard_before(size_t unit) {
  for (; discarded_units_ < std::min(unit, units_.size()); ++discarded_units_) {
    for (const Weight& one : weights_of(discarded_units_)) {
      weights_[one.index].own = nullptr;
      weights_[one.index].ranges.clear();
    }
  }
  const size_t count = unit < units_.size() ? weights_[units_[unit].first].start / slab_bytes_ : slabs_.size();
  bool unpinned = false;
  for (size_t index = 0; index < std::min(count, slabs_.size()); ++index) {
    unpinned |= std::exchange(slabs_[index], {nullptr, false}).pinned;
  }
  if (unpinned)
    release_idle_pinned_memory(*lane_);  // or torch would cache the slab, and the host hold the weights twice
}

void WeightStore::send_bytes(const Place& from, size_t bytes, const Place& to, bool direct) const {
  if (direct) return queue_copy(to, from, bytes);
  const c10::InferenceMode raw;
  send_staged(*lane_, lane_->weight_stream, flat_alias(from, bytes), at::kByte, to);
}

void WeightStore::send_from_slabs(size_t start, size_t bytes, const Place& to, bool through_staging) const {
  for_each_piece(start, bytes, [&](const Slab& slab, size_t offset, size_t done, size_t piece) {
    send_bytes({*slab.memory, kHostKeys, offset}, piece, to + done, slab.pinned && !through_staging);
  });
}

void WeightStore::send(size_t unit, const Place& to, bool through_staging, const std::atomic<bool>& cancelled) const {
  const std::span<const Weight> weights = weights_of(unit);
  const size_t start = weights.front().start;
  const auto lies_as_in_slot = [&](const Weight& one) {
    return one.room > 0 && !one.own && one.start == start + one.offset;
  };
  if (std::ranges::all_of(weights, lies_as_in_slot)) return send_from_slabs(start, bytes_of(unit), to, through_staging);
  std::vector<WeightPart> parts;
  for (const Weight& one : weights) parts.push_back({one.index, 0, one.like.nbytes(), one.offset});
  // So small a gap between two weights is only padding.
  send_parts(parts, to, through_staging, cancelled, /*largest_gap=*/kAlignment - 1);
}

void WeightStore::send_parts(std::span<const WeightPart> parts, const Place& to, bool through_staging,
                             const std::atomic<bool>& cancelled, size_t largest_gap) const {
  std::vector<std::vector<FileRange>> ranges;
  ranges.reserve(parts.size());
  std::vector<PlacedRanges> in_files;
  std::pair<const Weight*, at::Tensor> converted;  // the latest
  for (const WeightPart& part : parts) {
    if (cancelled) return;
    const Weight& one = weight(part.weight);
    const at::ScalarType dtype = one.like.scalar_type();
    if (one.own) {
      send_bytes({*one.own, kHostKeys, part.from}, part.bytes, to + part.to, /*direct=*/false);
    } else if (one.room > 0) {
      send_from_slabs(one.start + part.from, part.bytes, to + part.to, through_staging);
    } else if (one.ranges.empty()) {
      if (converted.first != &one) converted = {&one, read(one.index)};
      const at::Tensor& values = converted.second;
      const size_t start = values.storage_offset() * values.itemsize() + part.from;
      send_bytes({values.storage(), kHostKeys, start}, part.bytes, to + part.to, /*direct=*/false);
    } else if (one.dtype_in_file == dtype) {
      in_files.push_back({ranges.emplace_back(cut(one.ranges, part.from, part.bytes)), part.to});
    } else {
      for (size_t done = 0; done < part.bytes && !cancelled; done += kBytesPerCast) {
        const WeightPart chunk{one.index, part.from + done, std::min(kBytesPerCast, part.bytes - done), 0};
        send_staged(*lane_, lane_->weight_stream, read_elements(one, {&chunk, 1}), dtype, to + part.to + done);
      }
    }
  }
  send_from_files(*lane_, lane_->weight_stream, in_files, to, largest_gap, cancelled);
}

}  // namespace ferry::core
