// One process plays both the worker and the loader, so that the sanitizers see both sides.
#include <ATen/ops/arange.h>
#include <ATen/ops/stack.h>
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

TEST(Handoff, RefusesATicketThatWasReadOrIsCutShort) {
  const std::string ticket = write_batch(0);
  EXPECT_THROW(read_batch(ticket.substr(0, 5)), c10::Error);
  EXPECT_EQ(read_batch(ticket).structure, "0");
  EXPECT_THROW(read_batch(ticket), c10::Error);
}

}  // namespace
}  // namespace ferry::core
