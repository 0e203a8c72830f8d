#pragma once

#include <c10/core/ScalarType.h>
#include <c10/util/ArrayRef.h>

#include <cstddef>
#include <span>
#include <string_view>

#include "sim/model/memory_block.h"
#include "sim/model/vector_clock.h"

namespace ferry::sim {

// The memory that an operation reads or writes. It borrows `sizes` and `strides`.
struct Use {
  std::byte* data;
  c10::IntArrayRef sizes;
  c10::IntArrayRef strides;
  c10::ScalarType dtype;
  bool writes;
};

// Describes plain bytes as a Use.
class ByteRange {
 public:
  ByteRange(const void* data, size_t size) : data_(backing_address(data)), size_(static_cast<int64_t>(size)) {}
  Use use(bool writes) const { return {data_, {&size_, 1}, {&kStride, 1}, c10::kByte, writes}; }

 private:
  static constexpr int64_t kStride = 1;
  std::byte* data_;
  int64_t size_;
};

enum class Kind { kKernel, kUpload, kDownload, kPeer };

// Something queued on a stream.
struct Operation {
  Kind kind = Kind::kKernel;
  std::string_view name;  // Lives as long as the operator is registered.
  std::span<const Use> uses;
  const Stream* stream = nullptr;
  c10::DeviceIndex receiver = kHost;  // The device that a copy writes to.
  Point point;
  double start = 0;
  double end = 0;
  size_t bytes = 0;
  bool pageable = false;
  bool blocking = false;
  bool continues = false;  // True if it only stores the previous kernel's results, and so is not counted.
};

// Watches the machine. Every call is made under the machine's lock.
class Observer {
 public:
  virtual ~Observer() = default;
  virtual void queued(const Operation& operation) = 0;
  // The calling thread has waited from `start` to `end`.
  virtual void waited(double start, double end) = 0;
  // `Machine::known` has grown.
  virtual void learned() = 0;
  // The allocator has seen `block.busy` finish.
  virtual void reclaimed(const MemoryBlock& block) = 0;
  virtual void released(const MemoryBlock& block) = 0;
  virtual void context_created(c10::DeviceIndex device) = 0;
  // Called before and after the simulator itself touches pinned memory.
  virtual void expose(const MemoryBlock& block, std::span<const std::byte> range, bool writes) = 0;
  virtual void conceal(const MemoryBlock& block, std::span<const std::byte> range) = 0;
};

}  // namespace ferry::sim
