#include "core/weights/call_order.h"

#include <gtest/gtest.h>

namespace ferry::core {
namespace {

// How many calls of the forward were not expected.
int surprises_in(CallOrder& order, const std::vector<size_t>& forward) {
  int surprises = 0;
  for (const size_t unit : forward) {
    surprises += order.upcoming().front() != unit ? 1 : 0;
    order.observe(unit);
  }
  order.end_forward(/*whole=*/true);
  return surprises;
}

TEST(OffloadOrder, LearnsRepeatsAndLoopsInOnePassAndKeepsThem) {
  CallOrder order(6);
  const std::vector<size_t> forward{3, 1, 2, 1, 2, 1, 2, 0, 0, 3};
  EXPECT_GT(surprises_in(order, forward), 0);
  for (int round = 0; round < 5000; ++round) ASSERT_EQ(surprises_in(order, forward), 0) << round;
}

TEST(OffloadOrder, ExpectsADecoderToRepeatAfterItsEncoder) {
  CallOrder order(6);
  for (int round = 0; round < 3; ++round) {
    surprises_in(order, {0, 1, 2});
    EXPECT_LE(surprises_in(order, {3, 4, 5}), 1);
    for (int step = 0; step < 4; ++step) EXPECT_EQ(surprises_in(order, {3, 4, 5}), 0);
  }
}

}  // namespace
}  // namespace ferry::core
