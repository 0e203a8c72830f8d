// Coalescing on the device: copies a group's tensors into one buffer, or out of it, in a few kernels on the current
// stream. The caller holds a guard for the lane's device.
#pragma once

#include "core/memory/tensors.h"
#include "core/transfer/results.h"

namespace ferry::core {

struct DeviceCopy {
  Place to;
  Place from;
  size_t bytes;
};

// Queues copies within the lane's device.
void copy_on_device(const Lane& lane, std::span<const DeviceCopy> copies);

// Copies the sources of `group` into a new buffer, at their offsets.
c10::Storage gather(const Lane& lane, const Group& group);

// Makes the results of `group` as slices of `buffer`. After this the sources are no longer needed.
void slice(const Lane& lane, const Group& group, const c10::Storage& buffer, const Results& results);

// Gives each of those slices storage of its own, with a copy of its part of `buffer`.
void scatter(const Lane& lane, const Group& group, const c10::Storage& buffer, const Results& results);

// Makes results that have no elements.
void make_empty(const Lane& lane, std::span<const Item> items, const Results& results);

}  // namespace ferry::core
