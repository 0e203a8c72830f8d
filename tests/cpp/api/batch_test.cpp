// Which types are entered, which are refused at compile time, and which get a warning.
#include <torch/data/example.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>

#include <any>
#include <filesystem>
#include <queue>
#include <set>

#include "helpers.h"

namespace {

using at::Tensor;
using enum ferry::detail::Flaw;

template <ferry::detail::Flaw Expected, class... Types>
constexpr bool kAll = ((ferry::detail::flaw<Types>() == Expected) && ...);

template <class First, class Second = int>
struct Members {
  First first;
  Second second;
};

template <class Extra>
struct DataAnd {
  Tensor data;
  Extra extra;
};

template <class Extra>
struct ExampleAnd : torch::data::Example<> {
  Extra extra;
};

template <class Extra>
struct DerivedAnd : DataAnd<Extra> {
  int id;
};

struct Grandchild : ExampleAnd<Tensor> {};

template <class Item, class Extra>
struct VectorAnd : std::vector<Item> {
  Extra extra;
};

template <class Value>
struct Tree {
  Value data;
  std::vector<Tree> children;
};

struct Notes {
  std::string name;
  std::optional<std::string> comment;
  std::map<std::string, std::vector<int>> tags;
  std::shared_ptr<const std::string> source;
  std::filesystem::path file;
  std::variant<int, std::string> label;
  c10::Device device = c10::kCPU;
  c10::Scalar weight;
  Tree<int> tree;
  float box[4];
};

struct LongName {
  char text[256];
};

struct Listed {
  Tensor image, on_host;
};

[[maybe_unused]] void ferry_parts(Listed& batch, ferry::Parts& parts) { parts(batch.image); }

class Private {
  Tensor tensor_;
};

struct Constructed : torch::data::Example<> {
  explicit Constructed(Tensor mask) : mask(std::move(mask)) {}
  Tensor mask;
};

struct Incomplete;

static_assert(
    kAll<None, Notes, const Notes, LongName, DataAnd<Notes>, ExampleAnd<std::string>, DerivedAnd<int>, Listed,
         torch::data::Example<Tensor, int>, torch::data::TensorExample, Members<int&>, Incomplete*,
         std::unique_ptr<Notes>, std::set<std::string>, std::string_view, c10::IntArrayRef, VectorAnd<Tensor, int>>);
static_assert(kAll<Unlisted, DataAnd<Tensor>, ExampleAnd<Tensor>, DerivedAnd<Tensor>, Grandchild, Tree<Tensor>,
                   Members<Tensor>, Members<Notes, Members<int, std::vector<Tensor>>>, Members<int, Tensor[2]>,
                   Members<Tensor&>, Members<std::optional<Tensor>>, Members<std::any, c10::IValue>, Members<Listed>>);
static_assert(kAll<Unlisted, Tensor*, const Listed*, std::shared_ptr<Tensor>, std::unique_ptr<Members<Tensor>>,
                   std::reference_wrapper<Tensor>, std::queue<Tensor>, torch::nn::Linear, torch::nn::Sequential>);
static_assert(kAll<Shared, std::span<Tensor>, at::TensorList, std::tuple<int, Tensor&>, c10::List<Tensor>,
                   c10::Dict<std::string, Tensor>, torch::nn::LinearImpl, torch::nn::SequentialImpl>);
// The elements of a set are const.
static_assert(kAll<Const, const Tensor, const c10::IValue, const Listed, const std::vector<Tensor>>);
static_assert(kAll<Opaque, Private, Constructed, std::any, DataAnd<Private>, std::shared_ptr<Private>,
                   VectorAnd<Tensor, Tensor>, VectorAnd<int, Tensor>>);

class Warnings : public c10::WarningHandler {
 public:
  void process(const c10::Warning& warning) override { text += warning.msg(); }

  std::string text;

 private:
  c10::WarningUtils::WarningHandlerGuard guard_{this};
  c10::WarningUtils::WarnAlways always_;
};

TEST(Batch, MovesAStateDictByItsKeys) {
  const torch::nn::Linear layer(2, 3);
  const auto moved = ferry::to(layer->named_parameters(), sim_device(), {.skip_keys = {"bias"}});
  EXPECT_EQ(moved["weight"].device(), sim_device());
  EXPECT_TRUE(at::equal(moved["weight"].cpu(), layer->weight));
  EXPECT_TRUE(layer->weight.is_cpu() && moved["bias"].is_cpu());
}

TEST(Batch, MovesEveryTensorOfWhatItAcceptsWithoutAWarning) {
  const Warnings warnings;
  const Tensor tensor = numbers(0, 3);
  const std::tuple batch{std::variant<int, Tensor>(tensor), std::array{tensor}, DataAnd<Notes>{tensor, {}},
                         ExampleAnd<std::string>{{tensor, tensor}, "cat"}};
  const auto [variant, array, noted, example] = ferry::to(batch, sim_device());
  for (const Tensor& moved : {std::get<Tensor>(variant), array[0], noted.data, example.data, example.target}) {
    EXPECT_EQ(moved.device(), sim_device());
  }
  EXPECT_EQ(example.extra, "cat");
  EXPECT_EQ(warnings.text, "");
}

TEST(Batch, WarnsOfAClassThatItCannotSeeInto) {
  const Warnings warnings;
  EXPECT_EQ(ferry::to(std::pair(numbers(0, 3), std::vector<Private>(1)), sim_device()).first.device(), sim_device());
  EXPECT_NE(warnings.text.find("Private, so a tensor there may not be moved. Define ferry_parts"), std::string::npos);
}

TEST(Batch, WarnsOfAnIValueThatItDoesNotEnter) {
  const Warnings warnings;
  const auto type = c10::ClassType::create("Net", {}, /*is_module=*/true);
  const std::map<std::string, c10::IValue> batch{
      {"net", c10::ivalue::Object::create(c10::StrongTypePtr(nullptr, type), 0)}};
  ferry::to(batch, sim_device(), {.skip_keys = {"net"}});
  EXPECT_EQ(warnings.text, "");
  ferry::to(batch, sim_device());
  EXPECT_NE(warnings.text.find("at batch['net']"), std::string::npos);
}

}  // namespace
