#include "core/memory/host_copy.h"

#include <ATen/ExpandUtils.h>
#include <ATen/Parallel.h>
#include <c10/core/InferenceMode.h>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include <algorithm>
#include <atomic>
#include <cstring>
#include <numeric>

#include "core/memory/tensors.h"
#include "core/runtime/parallel_for.h"

namespace ferry::core {
namespace {

constexpr size_t kParallelBytes = size_t{1} << 20;     // below this, waking a thread costs more than it saves
constexpr size_t kSharedCacheBytes = size_t{4} << 20;  // up to this, another process finds the bytes in the CPU's cache
[[maybe_unused]] constexpr size_t kFewestStreamedBytes = 4096;  // a streaming store to a part of a cache line is slow
constexpr size_t kTaskBytes = size_t{256} << 10;

void copy_each(std::span<const HostCopy> copies) {
  for (const HostCopy& copy : copies) {
    if (copy.bytes > 0) std::memcpy(copy.to, copy.from, copy.bytes);
  }
}

// Copies with streaming stores, which bypass the CPU's cache.
void stream_each(std::span<const HostCopy> copies) {
#ifdef __SSE2__
  for (const HostCopy& copy : copies) {
    if (copy.bytes < kFewestStreamedBytes) {
      copy_each({&copy, 1});
      continue;
    }
    auto* to = static_cast<std::byte*>(copy.to);
    const auto* from = static_cast<const std::byte*>(copy.from);
    const size_t head = -reinterpret_cast<uintptr_t>(to) % sizeof(__m128i);
    const size_t end = copy.bytes - (copy.bytes - head) % sizeof(__m128i);
#pragma GCC unroll 4
    for (size_t done = head; done < end; done += sizeof(__m128i)) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + done),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + done)));
    }
    copy_each({{{to, from, head}, {to + end, from + end, copy.bytes - end}}});
  }
  _mm_sfence();  // such stores are not ordered with the one that announces them
#else
  copy_each(copies);
#endif
}

size_t total_bytes_of(std::span<const HostCopy> copies) {
  size_t total = 0;
  for (const HostCopy& copy : copies) total += copy.bytes;
  return total;
}

at::Tensor host_elements(const void* memory, at::ScalarType dtype, int64_t count) {
  const size_t bytes = count * c10::elementSize(dtype);
  return flat_alias({borrow_host(memory, bytes), kHostKeys}, bytes, dtype);
}

// Copies the elements of `source` from `first` on, in row-major order, until the flat tensor `to` is full.
void copy_row_major(at::Tensor to, const at::Tensor& source, int64_t first) {
  const int64_t row_length = source.numel() / source.size(0);
  while (to.numel() > 0) {
    const int64_t row = first / row_length;
    const int64_t into_row = first % row_length;
    const int64_t rows = into_row == 0 ? to.numel() / row_length : 0;
    const int64_t count = rows > 0 ? rows * row_length : std::min(to.numel(), row_length - into_row);
    if (rows > 0) {
      const at::Tensor part = source.narrow(0, row, rows);
      to.narrow(0, 0, count).view(part.sizes()).copy_(part);
    } else {
      copy_row_major(to.narrow(0, 0, count), source.select(0, row), into_row);
    }
    first += count;
    to = to.narrow(0, count, to.numel() - count);
  }
}

at::Tensor in_memory_order(const at::Tensor& source) {
  const std::vector<int64_t> strides = at::infer_dense_strides(source.sizes(), source.strides());
  std::vector<int64_t> order(strides.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, [&](int64_t a, int64_t b) { return strides[a] > strides[b]; });
  return source.permute(order);
}

// Calls `copy(first, count)`, which uses ATen's kernels, for consecutive parts of `elements`. Those kernels use several
// threads by themselves, unless torch is limited to one.
void copy_in_parts(int64_t elements, at::ScalarType dtype, c10::function_ref<void(int64_t, int64_t)> copy) {
  const auto per_task = static_cast<int64_t>(kTaskBytes / c10::elementSize(dtype));
  const auto copy_raw = [copy](int64_t first, int64_t count) {
    const c10::InferenceMode raw;
    const ExcludeDispatchKeyGuard untracked_views(c10::DispatchKey::ADInplaceOrView);
    copy(first, count);
  };
  if (elements * c10::elementSize(dtype) < kParallelBytes || at::get_num_threads() > 1) return copy_raw(0, elements);
  copy_raw(0, per_task);  // on this thread, where a cast that does not exist may throw
  parallel_for((elements - 1) / per_task, [&](size_t task) {
    const int64_t first = static_cast<int64_t>(task + 1) * per_task;
    copy_raw(first, std::min(per_task, elements - first));
  });
}

void* element_at(const void* memory, at::ScalarType dtype, int64_t index) {
  return const_cast<std::byte*>(static_cast<const std::byte*>(memory)) + index * c10::elementSize(dtype);
}

}  // namespace

void copy_on_host(std::span<const HostCopy> copies, Warmth warmth) {
  if (total_bytes_of(copies) < kParallelBytes) return copy_each(copies);

  // Make tasks of about equal size, by splitting large copies and grouping small ones.
  std::vector<HostCopy> pieces;
  std::vector<size_t> starts{0};
  size_t in_task = 0;
  for (const HostCopy& copy : copies) {
    for (size_t done = 0; done < copy.bytes; done += kTaskBytes) {
      if (in_task >= kTaskBytes) {
        starts.push_back(pieces.size());
        in_task = 0;
      }
      pieces.push_back({static_cast<std::byte*>(copy.to) + done, static_cast<const std::byte*>(copy.from) + done,
                        std::min(kTaskBytes, copy.bytes - done)});
      in_task += pieces.back().bytes;
    }
  }
  starts.push_back(pieces.size());
  const auto copy = warmth == Warmth::Cold ? stream_each : copy_each;
  parallel_for(starts.size() - 1,
               [&](size_t task) { copy(std::span(pieces).subspan(starts[task], starts[task + 1] - starts[task])); });
}

void copy_for_another_process(std::span<const HostCopy> copies) {
  total_bytes_of(copies) < kSharedCacheBytes ? copy_each(copies) : stream_each(copies);
}

bool equal_on_host(const void* first, const void* second, size_t bytes) {
  if (bytes < kParallelBytes) return bytes == 0 || std::memcmp(first, second, bytes) == 0;
  std::atomic<bool> equal{true};
  parallel_for((bytes + kTaskBytes - 1) / kTaskBytes, [&](size_t task) {
    const auto at = [task](const void* range) { return static_cast<const std::byte*>(range) + task * kTaskBytes; };
    if (equal && std::memcmp(at(first), at(second), std::min(kTaskBytes, bytes - task * kTaskBytes)) != 0)
      equal = false;
  });
  return equal;
}

void convert_on_host(void* to, at::ScalarType to_dtype, const void* from, at::ScalarType from_dtype, int64_t count,
                     Warmth warmth) {
  if (to_dtype == from_dtype) {
    const HostCopy copy{to, from, count * c10::elementSize(to_dtype)};
    copy_on_host({&copy, 1}, warmth);
    return;
  }
  copy_in_parts(count, to_dtype, [&](int64_t first, int64_t part) {
    host_elements(element_at(to, to_dtype, first), to_dtype, part)
        .copy_(host_elements(element_at(from, from_dtype, first), from_dtype, part));
  });
}

void pack_on_host(void* to, at::ScalarType dtype, const at::Tensor& source, int64_t first, int64_t count,
                  Warmth warmth) {
  if (source.is_non_overlapping_and_dense()) {
    return convert_on_host(to, dtype, element_at(source.const_data_ptr(), source.scalar_type(), first),
                           source.scalar_type(), count, warmth);
  }
  copy_in_parts(count, dtype, [&](int64_t done, int64_t part) {
    copy_row_major(host_elements(element_at(to, dtype, done), dtype, part), in_memory_order(source), first + done);
  });
}

}  // namespace ferry::core
