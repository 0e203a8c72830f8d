// Copies within host memory, spread over several threads when they are large.
#pragma once

#include <ATen/core/Tensor.h>

#include <span>

namespace ferry::core {

struct HostCopy {
  void* to;
  const void* from;
  size_t bytes;
};

// Whether the memory that a copy overwrites is likely to be in the CPU's cache. A large copy to cold memory uses
// streaming stores, which do not read each cache line before they overwrite it.
enum class Warmth : uint8_t { Cold, Cached };

void copy_on_host(std::span<const HostCopy> copies, Warmth warmth = Warmth::Cold);

// The same on one thread, for bytes that another process will read.
void copy_for_another_process(std::span<const HostCopy> copies);

// Whether two ranges hold the same bytes.
bool equal_on_host(const void* first, const void* second, size_t bytes);

// Copies `count` consecutive elements, casting as `Tensor.to` does.
void convert_on_host(void* to, at::ScalarType to_dtype, const void* from, at::ScalarType from_dtype, int64_t count,
                     Warmth warmth = Warmth::Cold);

// Writes the elements [first, first + count) of the dense tensor that `Tensor.to(dtype)` would make of `source`,
// counted in the order in which they would lie in memory.
void pack_on_host(void* to, at::ScalarType dtype, const at::Tensor& source, int64_t first, int64_t count,
                  Warmth warmth = Warmth::Cold);

}  // namespace ferry::core
