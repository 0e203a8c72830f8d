#pragma once

#include <ATen/ops/arange.h>
#include <ATen/ops/equal.h>
#include <ferry/ferry.h>
#include <gtest/gtest.h>

inline c10::Device sim_device(c10::DeviceIndex index = 1) {
  ferry::sim::enable(4);
  return {c10::kPrivateUse1, index};
}

inline at::Tensor numbers(int64_t first, int64_t count) { return at::arange(first, first + count, at::kFloat); }

// Small tensors of two dtypes, and one that is streamed.
inline std::vector<at::Tensor> mixed_batch(int64_t seed) {
  return {numbers(seed, 7), at::arange(seed, seed + 5, at::kLong), numbers(seed, 300'000), numbers(seed + 1, 64)};
}

inline ::testing::AssertionResult holds(const std::vector<at::Tensor>& batch, int64_t seed) {
  const std::vector<at::Tensor> expected = mixed_batch(seed);
  if (batch.size() != expected.size()) return ::testing::AssertionFailure() << batch.size() << " tensors";
  for (size_t index = 0; index < batch.size(); ++index) {
    if (!at::equal(batch[index].cpu(), expected[index])) return ::testing::AssertionFailure() << "tensor " << index;
  }
  return ::testing::AssertionSuccess();
}

class StagingLimit {
 public:
  explicit StagingLimit(int64_t bytes) { ferry::set_staging_limit(bytes); }
  StagingLimit(const StagingLimit&) = delete;
  StagingLimit& operator=(const StagingLimit&) = delete;
  ~StagingLimit() { ferry::set_staging_limit(128 << 20); }
};
