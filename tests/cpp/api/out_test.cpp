#include <ferry/ferry.h>
#include <gtest/gtest.h>

#include <map>

#include "helpers.h"

namespace {

TEST(ToOut, FillsExistingTensorsInBothDirections) {
  using Named = std::map<std::string, Tensors>;
  Named resident = ferry::to(Named{{"x", mixed_batch(0)}}, sim_device());
  const void* address = resident["x"][0].const_data_ptr();
  ferry::to_out(resident, Named{{"x", mixed_batch(1)}}, sim_device());
  EXPECT_EQ(resident["x"][0].const_data_ptr(), address);

  Tensors host = ferry::to(ferry::to(mixed_batch(2), sim_device()), c10::kCPU, {.pin_memory = true});
  EXPECT_TRUE(host[0].is_pinned());
  EXPECT_TRUE(holds(ferry::to_out(host, resident["x"], c10::kCPU), 1));
}

TEST(ToOut, RefusesAMismatchBeforeWriting) {
  Tensors resident = ferry::to(mixed_batch(0), sim_device());
  Tensors other = mixed_batch(1);
  other.back() = other.back().unsqueeze(0);
  EXPECT_THROW(ferry::to_out(resident, other, sim_device()), c10::ValueError);
  other.pop_back();
  EXPECT_THROW(ferry::to_out(resident, other, sim_device()), c10::ValueError);
  EXPECT_TRUE(holds(resident, 0));
}

}  // namespace
