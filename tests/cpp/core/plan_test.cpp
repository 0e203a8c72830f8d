#include "core/transfer/plan.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/equal.h>
#include <gtest/gtest.h>

#include "core/memory/host_copy.h"

namespace ferry::core {
namespace {

constexpr size_t kTestBlockBytes = 4096;

// A plan touches no device, so this one need not exist.
Plan plan_upload(const std::vector<at::Tensor>& tensors, bool pinned, const Options& options = {},
                 at::ScalarType dtype = at::ScalarType::Undefined) {
  std::vector<Leaf> leaves;
  leaves.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) leaves.push_back({&tensor, dtype});
  const auto fast = [](c10::Device) { return DeviceCaps::Access::Fast; };
  const auto is_pinned = [pinned](const at::Tensor&) { return pinned; };
  return make_plan(leaves, {c10::kCUDA, 0}, options, {fast, is_pinned, kTestBlockBytes});
}

TEST(Plan, AlignsSmallLeavesAndStartsAGroupWhenABlockIsFull) {
  const Plan plan = plan_upload(std::vector(9, at::empty({65})), /*pinned=*/false);
  const auto& groups = plan.sources[0].groups;
  ASSERT_EQ(groups.size(), 2U);
  EXPECT_EQ(groups[0].items.size(), 8U);
  EXPECT_EQ(groups[0].items[7].offset, 7 * 512U);
  EXPECT_EQ(groups[1].bytes, 260U);
}

TEST(Plan, RoutesLargeLeavesByTheirMemory) {
  const std::vector large{at::empty({5000})};
  EXPECT_EQ(plan_upload(large, false).sources[0].large.size(), 1U);
  EXPECT_EQ(plan_upload(large, true).sources[0].pinned_direct.size(), 1U);
  EXPECT_EQ(plan_upload(large, true, {.pinned = PinnedRead::Staged}).sources[0].large.size(), 1U);
  EXPECT_EQ(plan_upload(large, true, {.pinned = PinnedRead::InStreamOrder}).non_blocking.size(), 1U);
}

TEST(Plan, SendsTheNarrowerDtypeUnlessTheSourceIsPinned) {
  const std::vector large{at::empty({5000})};
  EXPECT_EQ(plan_upload(large, false, {}, at::kHalf).sources[0].large[0].wire, at::kHalf);
  EXPECT_EQ(plan_upload(large, false, {}, at::kDouble).sources[0].large[0].wire, at::kFloat);
  EXPECT_EQ(plan_upload(large, true, {}, at::kHalf).sources[0].pinned_direct[0].wire, at::kFloat);
}

TEST(Plan, LeavesWhatItDoesNotUnderstandToTensorTo) {
  const at::Tensor freed = at::empty({4});
  freed.storage().set_nbytes(0);
  const Plan plan = plan_upload({at::empty({4}).requires_grad_(), at::empty({4}, at::kComplexFloat).conj(),
                                 at::empty({4}).zero_().to_sparse(), freed},
                                /*pinned=*/false);
  EXPECT_EQ(plan.plain.size(), 4U);
  EXPECT_TRUE(plan.sources.empty());
}

// A graph may neither wait nor read staging, which is refilled before the graph is replayed.
TEST(Plan, LeavesEachCopyToTensorToDuringGraphCapture) {
  const auto capturing = [](c10::Device) { return DeviceCaps::Access::Capturing; };
  const auto is_pinned = [](const at::Tensor&) { return false; };
  const DeviceCaps caps{capturing, is_pinned, kTestBlockBytes};
  const at::Tensor small = at::empty({4});
  const at::Tensor large = at::empty({5000});
  const Plan upload = make_plan(std::vector<Leaf>{{&small}, {&large}}, at::kMeta, {}, caps);
  EXPECT_EQ(upload.non_blocking.size(), 2U);
  EXPECT_TRUE(upload.plain.empty() && upload.sources.empty());

  // A download must be final on return, so it stays a blocking copy, which torch refuses to capture.
  const at::Tensor resident = at::empty({4}, at::kMeta);
  const Plan download = make_plan(std::vector<Leaf>{{&resident}}, at::kCPU, {}, caps);
  EXPECT_EQ(download.plain.size(), 1U);
  EXPECT_TRUE(download.non_blocking.empty() && download.sources.empty());
}

TEST(Plan, DoesNotAskForAccessAgainAfterALeafThatIsInPlace) {
  const at::Tensor moving = at::empty({4});
  const at::Tensor in_place = at::empty({4}, at::kMeta);
  const std::vector<Leaf> leaves{{&moving}, {&in_place}, {&moving}, {&in_place}, {&moving}};
  int questions = 0;
  const auto access = [&questions](c10::Device) {
    ++questions;
    return DeviceCaps::Access::Fast;
  };
  const auto is_pinned = [](const at::Tensor&) { return false; };
  const Plan plan = make_plan(leaves, at::kMeta, {}, {access, is_pinned, kTestBlockBytes});
  EXPECT_EQ(questions, 1);
  EXPECT_EQ(plan.kept.size(), 2U);
  EXPECT_EQ(plan.sources[0].groups[0].items.size(), 3U);
}

TEST(HostCopy, PacksEveryRangeOfAStridedTensor) {
  const at::Tensor source = at::arange(120, at::kFloat).view({4, 5, 6}).slice(2, 1, 6, 2).permute({2, 0, 1});
  const at::Tensor expected = source.to(at::kDouble).as_strided({source.numel()}, {1});
  for (int64_t first = 0; first < source.numel(); first += 7) {
    for (int64_t count = 1; first + count <= source.numel(); count += 5) {
      const at::Tensor packed = at::empty({count}, at::kDouble);
      pack_on_host(packed.data_ptr(), at::kDouble, source, first, count);
      ASSERT_TRUE(at::equal(packed, expected.narrow(0, first, count))) << first << " + " << count;
    }
  }
}

}  // namespace
}  // namespace ferry::core
