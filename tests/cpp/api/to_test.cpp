#include <ATen/core/jit_type.h>

#include <thread>

#include "helpers.h"
#include "sim/model/testing.h"

namespace {

struct Detection {
  at::Tensor image;
  std::vector<at::Tensor> boxes;
  std::string name;
};

void ferry_parts(Detection& batch, ferry::Parts& parts) {
  parts("image", batch.image);
  parts("boxes", batch.boxes);
}

c10::impl::GenericDict any_dict() { return c10::impl::GenericDict(c10::StringType::get(), c10::AnyType::get()); }

TEST(To, MovesATensorAndKeepsOneThatIsInPlace) {
  const at::Tensor moved = ferry::to(numbers(3, 10), sim_device());
  EXPECT_EQ(moved.device(), sim_device());
  EXPECT_TRUE(ferry::to(moved, sim_device()).is_same(moved));
  EXPECT_TRUE(at::equal(ferry::to(moved, c10::kCPU), numbers(3, 10)));
  EXPECT_FALSE(ferry::to(at::Tensor(), sim_device()).defined());
}

TEST(To, LeavesWhatItsArgumentRefersToAlone) {
  at::Tensor first = numbers(0, 3);
  const at::Tensor second = numbers(3, 3);
  const auto [one, two] = ferry::to(std::tie(first, second), sim_device());
  ferry::to_async(std::tie(first), sim_device());
  const std::vector<c10::IValue> values{second};
  const std::vector<c10::IValue> moved = ferry::to(c10::ArrayRef<c10::IValue>(values), sim_device());
  EXPECT_TRUE(first.is_cpu() && at::equal(first, numbers(0, 3)));
  for (const at::Tensor& result : {one, two, moved[0].toTensor()}) EXPECT_EQ(result.device(), sim_device());
}

TEST(To, WorksInADestructorThatRunsAfterTheThreadsOwnVariables) {
  struct LastWords {
    ~LastWords() { *result = ferry::to(batch, c10::kCPU); }

    std::vector<at::Tensor> batch;
    std::vector<at::Tensor>* result = nullptr;
  };
  std::vector<at::Tensor> result;
  std::thread([&result, device = sim_device()] {
    thread_local LastWords last;
    last.result = &result;
    last.batch = ferry::to(mixed_batch(4), device);
  }).join();
  EXPECT_TRUE(holds(result, 4));
}

TEST(To, CoalescesASpanInEachDirection) {
  std::vector<at::Tensor> sources(100);
  for (int64_t index = 0; index < 100; ++index) sources[index] = numbers(index, index + 1);
  const ferry::Stats before = ferry::stats();
  const std::vector<at::Tensor> there = ferry::to(std::span(sources), sim_device());
  const std::vector<at::Tensor> back = ferry::to(ferry::to(at::TensorList(there), sim_device(2)), c10::kCPU);
  EXPECT_EQ(ferry::stats().copies - before.copies, 3);
  EXPECT_EQ(ferry::stats().host_waits - before.host_waits, 1);
  for (size_t index = 0; index < sources.size(); ++index) {
    EXPECT_TRUE(sources[index].is_cpu());
    EXPECT_TRUE(at::equal(back[index], sources[index]));
  }
}

TEST(To, EntersStandardContainersAndUserTypes) {
  using Batch = std::tuple<std::map<std::string, Detection>, std::optional<at::Tensor>, int>;
  const Batch batch{
      {{"a", {numbers(0, 4), {numbers(1, 4)}, "cat"}}, {"raw", {numbers(2, 4), {}, ""}}}, numbers(5, 2), 7};
  const auto [detections, extra, number] =
      ferry::to(batch, sim_device(), {.dtype_by_key = {{"image", at::kBFloat16}}, .skip_keys = {"raw"}});
  EXPECT_EQ(detections.at("a").image.scalar_type(), at::kBFloat16);
  EXPECT_EQ(detections.at("a").boxes[0].scalar_type(), at::kFloat);
  EXPECT_EQ(detections.at("a").boxes[0].device(), sim_device());
  EXPECT_EQ(detections.at("a").name, "cat");
  EXPECT_TRUE(detections.at("raw").image.is_cpu());
  EXPECT_EQ(extra->device(), sim_device());
  EXPECT_EQ(number, 7);
}

TEST(To, RebuildsOnlyTheIValuesThatChange) {
  const c10::List<at::Tensor> tensors({numbers(0, 3)});
  const c10::List<int64_t> sizes({1, 2});
  const auto type = c10::TupleType::createNamed(c10::QualifiedName("Pair"), std::vector<std::string>{"left", "right"},
                                                {c10::TensorType::get(), c10::TensorType::get()});
  const c10::impl::GenericDict batch = any_dict();
  batch.insert("first", tensors);
  batch.insert("again", tensors);
  batch.insert("sizes", sizes);
  batch.insert("pair", c10::ivalue::Tuple::createNamed({numbers(1, 2), numbers(2, 2)}, type));

  const auto moved = ferry::to(c10::IValue(batch), sim_device(), {.skip_keys = {"right"}}).toGenericDict();
  EXPECT_TRUE(tensors.get(0).is_cpu());
  EXPECT_TRUE(moved.at("first").isTensorList());
  EXPECT_TRUE(at::equal(moved.at("first").toTensorList().get(0).cpu(), numbers(0, 3)));
  EXPECT_TRUE(moved.at("first").isSameIdentity(moved.at("again")));
  EXPECT_TRUE(moved.at("sizes").isSameIdentity(sizes));
  const auto pair = moved.at("pair").toTuple();
  EXPECT_EQ(pair->type()->name()->name(), "Pair");
  EXPECT_EQ(pair->elements()[0].toTensor().device(), sim_device());
  EXPECT_TRUE(pair->elements()[1].toTensor().is_cpu());
}

TEST(To, RejectsBadInput) {
  const c10::impl::GenericDict cycle = any_dict();
  cycle.insert("self", cycle);
  EXPECT_THROW(ferry::to(cycle, sim_device()), c10::ValueError);
  cycle.clear();

  c10::IValue deep = numbers(0, 1);
  for (int level = 0; level < 201; ++level) deep = c10::ivalue::Tuple::create(deep);
  EXPECT_THROW(ferry::to(deep, sim_device()), c10::ValueError);
  EXPECT_THROW(ferry::to(numbers(0, 1), sim_device(), {.dtype = at::kInt}), c10::ValueError);
  EXPECT_THROW(ferry::to(numbers(0, 1), sim_device(9)), c10::Error);
  EXPECT_THROW(ferry::set_staging_limit(1), c10::ValueError);
}

TEST(To, NamesTheLeafThatDidNotFit) {
  const std::map<std::string, std::vector<at::Tensor>> batch{{"images", {numbers(0, 400'000), numbers(0, 400'000)}}};
  ferry::to(batch, sim_device());
  ferry::sim::inject_fault(ferry::sim::Fault::kDeviceAllocation, 2);
  try {
    ferry::to(batch, sim_device());
    FAIL() << "nothing was thrown";
  } catch (const c10::OutOfMemoryError& error) {
    EXPECT_NE(std::string(error.what()).find("batch['images'][1]"), std::string::npos) << error.what();
  }
}

TEST(ToAsync, KeepsTheValuesOfItsCall) {
  const std::vector<at::Tensor> sources = mixed_batch(1);
  auto upload = ferry::to_async(sources, sim_device());
  for (const at::Tensor& source : sources) source.zero_();
  const std::vector<at::Tensor> resident = upload.result();

  const int64_t hold = ferry::sim::hold(c10::impl::getDeviceGuardImpl(c10::kPrivateUse1)->getStream(sim_device()));
  auto download = ferry::to_async(resident, c10::kCPU);
  for (const at::Tensor& tensor : resident) tensor.zero_();
  EXPECT_FALSE(download.done());
  EXPECT_THROW(download.result(std::chrono::milliseconds(5)), ferry::TimeoutError);
  EXPECT_TRUE(ferry::sim::release(hold));
  EXPECT_TRUE(holds(download.result(), 1));
  EXPECT_TRUE(download.done());
  EXPECT_TRUE(download.result()[0].is_same(download.result()[0]));
}

}  // namespace
