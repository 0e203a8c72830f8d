#include <ferry/detail/move.h>

#include "core/pipeline/read_ahead.h"

namespace ferry::detail {
namespace {

using core::ReadAhead;

struct Destination {
  c10::Device device;
  Options options;
  Timing timing;
};

struct PulledMove final : ReadAhead::Batch {
  PulledMove(std::unique_ptr<Move> move, const Destination& destination)
      : move(std::move(move)), destination(destination) {}

  void send() override { move->start(destination.device, destination.options, destination.timing); }

  std::unique_ptr<Move> move;
  const Destination& destination;  // the source's, which lasts until the last `send`
};

class MoveSource final : public ReadAhead::Source {
 public:
  MoveSource(std::function<std::unique_ptr<Move>()> pull, Destination destination)
      : pull_(std::move(pull)), destination_(std::move(destination)) {}

  std::unique_ptr<ReadAhead::Batch> pull() override {
    std::unique_ptr<Move> move = pull_();
    return move ? std::make_unique<PulledMove>(std::move(move), destination_) : nullptr;
  }

 private:
  std::function<std::unique_ptr<Move>()> pull_;
  Destination destination_;
};

}  // namespace

struct Epoch::State {
  std::shared_ptr<ReadAhead> reader;
  ReadAhead::Clock::duration finishing{};
};

Epoch::Epoch(std::function<std::unique_ptr<Move>()> pull, c10::Device device, const Options& options, size_t depth,
             bool thread)
    : state_(std::make_unique<State>()) {
  const Timing timing = thread ? Timing::InBackground : Timing::LaterFromSnapshot;
  auto source = std::make_unique<MoveSource>(std::move(pull), Destination{device, options, timing});
  state_->reader = ReadAhead::start(std::move(source), device, depth, thread);
}

Epoch::~Epoch() {
  stop();
  if (!state_->reader->fork_guard.in_own_process()) core::leak(std::move(state_->reader));
}

std::unique_ptr<Move> Epoch::next() {
  state_->reader->wait_until(ReadAhead::Clock::time_point::max());
  const std::unique_ptr<ReadAhead::Batch> batch = state_->reader->take();
  if (!batch) return nullptr;
  const auto begin = ReadAhead::Clock::now();
  std::unique_ptr<Move> move = std::move(static_cast<PulledMove&>(*batch).move);
  move->finish();
  state_->finishing += ReadAhead::Clock::now() - begin;
  return move;
}

void Epoch::stop() {
  state_->reader->stop();
  state_->reader->wait_for_end(ReadAhead::Clock::time_point::max());
}

std::chrono::duration<double> Epoch::source_wait() const { return state_->reader->waits().source; }

std::chrono::duration<double> Epoch::copy_wait() const { return state_->reader->waits().copy + state_->finishing; }

}  // namespace ferry::detail
