// Trains a small classifier from a torch::data loader, on the GPU if there is one and else on the simulator.
#include <ferry/ferry.h>
#include <torch/cuda.h>
#include <torch/data/dataloader.h>
#include <torch/data/datasets.h>
#include <torch/data/transforms/stack.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/sgd.h>

#include <iostream>

namespace {

constexpr int64_t kSamples = 1024;
constexpr int64_t kFeatures = 16;
constexpr int64_t kClasses = 4;

// Points around one centre for each class.
class Blobs : public torch::data::datasets::Dataset<Blobs> {
 public:
  torch::data::Example<> get(size_t index) override {
    const auto row = static_cast<int64_t>(index);
    return {points_[row], labels_[row]};
  }
  std::optional<size_t> size() const override { return kSamples; }

 private:
  torch::Tensor labels_ = torch::randint(kClasses, {kSamples}, torch::kLong);
  torch::Tensor points_ =
      torch::randn({kClasses, kFeatures}).index_select(0, labels_) + torch::randn({kSamples, kFeatures});
};

torch::Device pick_device() {
  if (torch::cuda::is_available()) return torch::kCUDA;
  ferry::sim::enable();
  return {"sim:1"};
}

}  // namespace

int main() {
  const torch::Device device = pick_device();
  torch::manual_seed(0);
  const auto loader = torch::data::make_data_loader(Blobs().map(torch::data::transforms::Stack<>()), /*batch_size=*/64);
  torch::nn::Linear model(kFeatures, kClasses);
  model->to(device);
  torch::optim::SGD optimizer(model->parameters(), /*lr=*/0.1);

  auto batches = ferry::prefetch(*loader, device);
  for (int epoch = 1; epoch <= 3; ++epoch) {
    torch::Tensor loss;
    for (const auto& batch : batches) {
      optimizer.zero_grad();
      loss = torch::cross_entropy_loss(model(batch.data), batch.target);
      loss.backward();
      optimizer.step();
    }
    std::cout << "epoch " << epoch << ": loss " << ferry::to(loss.detach(), torch::kCPU).item<float>() << '\n';
  }

  int64_t correct = 0;
  ferry::Sink<torch::data::Example<>> sink([&correct](const torch::data::Example<>& guess) {
    correct += guess.data.eq(guess.target).sum().item<int64_t>();
  });
  const torch::NoGradGuard no_grad;
  for (const auto& batch : batches) sink.put({model(batch.data).argmax(1), batch.target});
  sink.close();

  const double accuracy = static_cast<double>(correct) / kSamples;
  std::cout << "accuracy " << accuracy << " on " << device << ", with " << ferry::stats().copies << " copies\n";
  return accuracy > 0.9 ? 0 : 1;
}
