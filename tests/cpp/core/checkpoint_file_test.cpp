#include "core/weights/checkpoint_file.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/zeros.h>
#include <c10/core/StreamGuard.h>
#include <ferry/sim.h>
#include <ferry/stats.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <array>
#include <filesystem>
#include <fstream>
#include <system_error>

#include "core/memory/staging.h"

namespace ferry::core {
namespace {

class FileReader : public testing::Test {
 protected:
  static constexpr int64_t kFileBytes = 3'000'001;

  void SetUp() override {
    sim::enable(2);
    std::ofstream(path, std::ios::binary).write(static_cast<const char*>(contents.const_data_ptr()), kFileBytes);
    file = std::make_shared<CheckpointFile>(path);
  }

  void TearDown() override {
    std::filesystem::remove(path);
    set_staging_limit(kDefaultStagingLimit);
  }

  // Sends `weights` to the start of zeroed device memory, and returns that memory.
  at::Tensor sent(const std::vector<PlacedRanges>& weights, int64_t bytes) {
    const at::Tensor memory = at::zeros({bytes}, at::kByte).to(device);
    Lane& lane = *Lane::find(device);
    const c10::StreamGuard guard(lane.current_stream());
    copies = stats().copies;
    send_from_files(lane, lane.current_stream(), weights, place_of(memory, lane), kAlignment - 1, cancelled);
    copies = stats().copies - copies;
    return memory.cpu();
  }
  at::Tensor sent(const std::vector<FileRange>& ranges, int64_t bytes) {
    return sent({PlacedRanges{ranges, 0}}, bytes);
  }

  const c10::Device device{c10::kPrivateUse1, 1};
  const std::string path = testing::TempDir() + "ferry-reader-" + std::to_string(getpid());
  const at::Tensor contents = at::randint(1, 256, {kFileBytes}, at::kByte);
  std::shared_ptr<const CheckpointFile> file;
  std::atomic<bool> cancelled = false;
  int64_t copies = 0;
};

TEST_F(FileReader, RangesArriveEndToEndUnderAnyStagingLimit) {
  const std::vector<FileRange> ranges{{file, 2'999'990, 11}, {file, 5, 0}, {file, 3, 2'500'000}, {file, 0, 7}};
  const at::Tensor expected =
      at::cat({contents.narrow(0, 2'999'990, 11), contents.narrow(0, 3, 2'500'000), contents.narrow(0, 0, 7)});
  EXPECT_TRUE(sent(ranges, expected.numel()).equal(expected));
  EXPECT_EQ(copies, 1);
  set_staging_limit(1 << 20);
  EXPECT_TRUE(sent(ranges, expected.numel()).equal(expected));
  EXPECT_GT(copies, 1);

  const at::Tensor on_host = at::zeros({expected.numel()}, at::kByte);
  read_from_files(ranges, {static_cast<std::byte*>(on_host.mutable_data_ptr()), on_host.nbytes()});
  EXPECT_TRUE(on_host.equal(expected));
}

TEST_F(FileReader, NeighboursShareACopyAndOtherWeightsAreLeftAlone) {
  const std::array<FileRange, 3> ranges{{{file, 0, 100}, {file, 1000, 256}, {file, 2000, 10}}};
  const std::span<const FileRange> all(ranges);
  const std::vector<PlacedRanges> weights{{all.subspan(0, 1), 0}, {all.subspan(1, 1), 256}, {all.subspan(2, 1), 768}};
  const at::Tensor memory = sent(weights, 778);
  EXPECT_EQ(copies, 2);
  EXPECT_TRUE(memory.narrow(0, 0, 100).equal(contents.narrow(0, 0, 100)));
  EXPECT_TRUE(memory.narrow(0, 256, 256).equal(contents.narrow(0, 1000, 256)));
  EXPECT_TRUE(memory.narrow(0, 512, 256).equal(at::zeros({256}, at::kByte)));
  EXPECT_TRUE(memory.narrow(0, 768, 10).equal(contents.narrow(0, 2000, 10)));
}

TEST_F(FileReader, ACancelledLoadSendsNothing) {
  cancelled = true;
  sent(std::vector<FileRange>{{file, 0, kFileBytes}}, kFileBytes);
  EXPECT_EQ(copies, 0);
}

TEST_F(FileReader, AFileThatShrankIsNamedAndOneThatWasDeletedIsStillRead) {
  std::filesystem::resize_file(path, 1'000'000);
  for (const size_t bytes : {size_t{10}, size_t{kFileBytes}}) {
    try {
      sent(std::vector<FileRange>{{file, 0, bytes}}, kFileBytes);
      ADD_FAILURE() << "no error";
    } catch (const c10::ValueError& error) {
      EXPECT_NE(error.msg().find(path + " has changed"), std::string::npos);
    }
  }
  file = std::make_shared<CheckpointFile>(path);
  std::filesystem::remove(path);
  EXPECT_TRUE(sent(std::vector<FileRange>{{file, 0, 10}}, 10).equal(contents.narrow(0, 0, 10)));
  EXPECT_THROW(CheckpointFile{path}, std::system_error);
}

}  // namespace
}  // namespace ferry::core
