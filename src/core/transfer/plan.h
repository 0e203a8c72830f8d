// Decides the route of each leaf, which is one tensor of a batch. Nothing here touches a device.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>
#include <c10/util/SmallVector.h>

#include <optional>
#include <span>
#include <vector>

namespace ferry::core {

// How many levels of containers a batch may have. It keeps the walks within the stack.
inline constexpr int kMaxDepth = 200;

struct Leaf {
  const at::Tensor* tensor;                          // borrowed until the flight has started
  at::ScalarType dtype = at::ScalarType::Undefined;  // what a floating-point tensor is cast to
  bool already_moved = false;                        // the caller has moved it already
  const at::Tensor* out = nullptr;                   // an existing tensor to fill; either all leaves have one, or none
};

// When the device reads a source that is in pinned memory.
enum class PinnedRead {
  BeforeReturn,     // the device reads a large one directly, and the call waits for that copy
  Staged,           // like a pageable one
  InStreamOrder,    // after the caller's queued work, and the host does not wait
  AfterQueuedWork,  // the host waits for the caller's queued work, then as BeforeReturn
};

struct Options {
  PinnedRead pinned = PinnedRead::BeforeReturn;
  bool packed = false;
  bool complete = false;          // an upload has arrived when the call returns
  bool side_stream = false;       // even a small upload overlaps the caller's queued work
  bool deferred = false;          // results are taken later, maybe on another stream, and a download does not wait
  bool snapshot = false;          // a leaf that is on the target already is copied too
  bool reads_ahead = false;       // the host's lead is limited only on landing, so that further uploads may start
  bool pin_results = false;       // results on the host are in pinned memory
  bool keep_ties = false;         // leaves over the same memory, such as tied weights, get results that share memory
  bool bounded_snapshot = false;  // a download whose snapshot would take much of the free memory happens at once
  bool private_sources = false;   // no copy of the caller's can be queued on the sources

  // For `to`.
  static Options immediate(bool packed, std::optional<bool> non_blocking) {
    if (!non_blocking) return {.packed = packed};
    if (*non_blocking) return {.pinned = PinnedRead::InStreamOrder, .packed = packed};
    return {.pinned = PinnedRead::AfterQueuedWork, .packed = packed, .complete = true};
  }

  // For the drop-ins, which read pinned memory and choose a stream as the movers they replace do.
  static Options drop_in(PinnedRead pinned, bool side_stream) { return {.pinned = pinned, .side_stream = side_stream}; }

  // For `to_async`.
  static Options asynchronous(bool packed) {
    return {.pinned = PinnedRead::Staged, .packed = packed, .deferred = true};
  }

  // For `place_inputs`, and for a batch that crosses when a loop takes it.
  static Options overlapped(bool packed) { return {.packed = packed, .side_stream = true}; }

  // For a batch that is copied ahead of a loop.
  static Options early() { return {.packed = true, .deferred = true, .reads_ahead = true, .private_sources = true}; }

  // For a source that `prefetch` runs ahead. Only a background thread may wait for the link to read a pinned source.
  static Options snapshotting(bool packed, bool in_background) {
    const PinnedRead pinned = in_background ? PinnedRead::BeforeReturn : PinnedRead::Staged;
    return {.pinned = pinned, .packed = packed, .deferred = true, .snapshot = true, .reads_ahead = true};
  }

  // For `Sink`.
  static Options saving() {
    return {
        .pinned = PinnedRead::Staged, .deferred = true, .snapshot = true, .keep_ties = true, .bounded_snapshot = true};
  }

  Options pinning_results(bool pin) const {
    Options options = *this;
    options.pin_results = pin;
    return options;
  }
};

// A leaf with its route's details.
struct Item {
  const at::Tensor* source;
  size_t bytes;   // on the link
  size_t offset;  // in its group
  uint32_t leaf;
  at::ScalarType dtype;  // of the result
  at::ScalarType wire;   // on the link
};

// Small leaves that cross in one copy, each at a multiple of kAlignment.
struct Group {
  c10::SmallVector<Item, 4> items;
  size_t bytes = 0;
};

// The fast-path leaves that come from one device.
struct SourcePlan {
  explicit SourcePlan(c10::Device source) : source(source) {}

  c10::Device source;
  c10::SmallVector<Group, 1> groups;
  std::vector<Item> empty;          // nothing to copy
  std::vector<Item> large;          // streamed through staging, or between devices copied one by one
  std::vector<Item> pinned_direct;  // large and pinned, so copied without staging
  bool has_pinned = false;          // known only for PinnedRead::AfterQueuedWork
};

struct Plan {
  c10::SmallVector<SourcePlan, 1> sources;
  std::vector<Item> plain;                          // one Tensor.to, safe for its direction
  std::vector<Item> non_blocking;                   // one Tensor.to that does not wait
  std::vector<std::pair<uint32_t, uint32_t>> tied;  // a leaf, and the earlier one whose result it shares
  std::vector<uint32_t> kept;                       // leaves that stay as they are
};

// What a plan needs to know of the machine.
struct DeviceCaps {
  enum class Access { Fast, Plain, Capturing };

  c10::function_ref<Access(c10::Device)> access;
  c10::function_ref<bool(const at::Tensor&)> is_pinned;
  size_t block_bytes;
};

Plan make_plan(std::span<const Leaf> leaves, c10::Device target, const Options& options, const DeviceCaps& caps);

// The dtype that `leaf` has once it is moved.
inline at::ScalarType moved_dtype(const Leaf& leaf) {
  const at::ScalarType own = leaf.tensor->scalar_type();
  return leaf.dtype != at::ScalarType::Undefined && c10::isFloatingType(own) ? leaf.dtype : own;
}

// Whether the tensor is strided memory and nothing more, with no part in autograd.
bool is_plain_data(const at::Tensor& tensor);

}  // namespace ferry::core
