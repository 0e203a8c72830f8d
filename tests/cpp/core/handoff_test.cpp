// One process plays both the worker and the loader, so that the sanitizers see both sides.
#include <ATen/ops/arange.h>
#include <ATen/ops/stack.h>
#include <ferry/sim.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include "core/handoff/copy_ahead.h"
#include "core/handoff/inbox.h"

namespace ferry::core {
namespace {

at::Tensor sample_for(int64_t batch) { return at::arange(batch, batch + 3000 * (1 + batch % 7)); }

std::string write_batch(int64_t batch) {
  const at::Tensor sample = sample_for(batch);
  BatchWriter writer;
  writer.add(writer.stack({sample, sample.flip(0)}));
  writer.add(sample.slice(0, 1, 9, 4));
  return writer.finish(std::to_string(batch));
}

TEST(Handoff, KeptBatchesStayWholeWhileOthersReuseTheMemory) {
  std::vector<Delivery> kept;
  for (int64_t batch = 0; batch < 90; ++batch) {
    Delivery received = deliver(announce(write_batch(batch), {1, 0, 1}, getpid()));
    if (batch % 3 == 0) kept.push_back(std::move(received));
  }
  for (const Delivery& batch : kept) {
    const at::Tensor sample = sample_for(std::stoi(batch.structure));
    EXPECT_TRUE(batch.tensors.at(0).equal(at::stack({sample, sample.flip(0)})));
    EXPECT_TRUE(batch.tensors.at(1).equal(sample.slice(0, 1, 9, 4)));
  }
}

std::vector<Leaf> leaves_of(const std::vector<at::Tensor>& tensors) {
  std::vector<Leaf> leaves;
  leaves.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) leaves.push_back({&tensor});
  return leaves;
}

CopyAhead::Settings on_sim(size_t depth) {
  sim::enable(4);
  return {{c10::kPrivateUse1, 1}, at::ScalarType::Undefined, depth, /*packed=*/false};
}

// The worker is four batches ahead. Every third batch is delivered early, as one that comes out of turn is.
void take_announced_batches(uint64_t loader, bool exposed) {
  listen_for_announcements();
  CopyAhead loop(on_sim(2));
  std::deque<std::string> tickets;
  std::deque<Delivery> delivered;
  for (int64_t written = 0, batch = 0; batch < 30; ++batch) {
    while (written < batch + 4) tickets.push_back(announce(write_batch(written++), {loader, 0, 1}, getpid()));
    for (; delivered.size() < (batch % 3 == 0 ? 4U : 1U); tickets.pop_front())
      delivered.push_back(deliver(tickets.front()));
    const std::vector<at::Tensor> tensors = std::move(delivered.front().tensors);
    delivered.pop_front();
    const std::vector<at::Tensor> results = loop.take(leaves_of(tensors), exposed);
    for (size_t leaf = 0; leaf < tensors.size(); ++leaf) {
      ASSERT_EQ(results.at(leaf).defined(), batch > 0);
      EXPECT_TRUE(batch == 0 || results[leaf].cpu().equal(tensors[leaf]));
    }
  }
  loop.clear();
  for (const std::string& ticket : tickets) deliver(ticket);
}

TEST(CopyAhead, CopiesEachAnnouncedBatchAfterTheFirst) {
  take_announced_batches(2, /*exposed=*/false);
  take_announced_batches(3, /*exposed=*/true);
}

TEST(CopyAhead, GivesNoResultForAnOfferedTensorThatHasChanged) {
  CopyAhead loop(on_sim(1));
  const std::vector<at::Tensor> tensors{sample_for(1), sample_for(2)};
  loop.offer(leaves_of(tensors));
  tensors[0].mutable_data_ptr<int64_t>()[5] = -1;
  const std::vector<at::Tensor> results = loop.take(leaves_of(tensors), /*exposed=*/true);
  EXPECT_FALSE(results.at(0).defined());
  EXPECT_TRUE(results.at(1).cpu().equal(sample_for(2)));
}

TEST(Handoff, RefusesATicketThatWasReadOrIsCutShort) {
  const std::string ticket = write_batch(0);
  EXPECT_THROW(read_batch(ticket.substr(0, 5)), c10::Error);
  EXPECT_EQ(read_batch(ticket).structure, "0");
  EXPECT_THROW(read_batch(ticket), c10::Error);
}

}  // namespace
}  // namespace ferry::core
