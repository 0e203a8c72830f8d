#include <ferry/detail/move.h>

#include "core/pipeline/write_behind.h"

namespace ferry::detail {
namespace {

using core::WriteBehind;

constexpr WriteBehind::Clock::time_point kNever = WriteBehind::Clock::time_point::max();

class MoveWrite final : public WriteBehind::Job {
 public:
  MoveWrite(std::unique_ptr<Move> move, std::function<void(Move&)> write)
      : move_(std::move(move)), write_(std::move(write)) {}

  void write() override {
    move_->finish();
    write_(*move_);
  }

 private:
  std::unique_ptr<Move> move_;
  std::function<void(Move&)> write_;
};

void throw_failure(WriteBehind& writer) {
  if (const WriteBehind::Failure failure = writer.take_failure(); failure.error) std::rethrow_exception(failure.error);
}

}  // namespace

struct Writer::State {
  std::shared_ptr<WriteBehind> writer;
  Options options;
};

Writer::Writer(size_t depth, Options options) {
  TORCH_CHECK_VALUE(depth > 0, "depth must be at least 1.");
  prepare(c10::kCPU, options);
  state_ = std::make_unique<State>(State{std::make_shared<WriteBehind>(depth), std::move(options)});
}

Writer::~Writer() {
  if (!state_->writer->fork_guard.in_own_process()) {
    core::leak(std::move(state_->writer));
    return;
  }
  state_->writer->abandon();
  state_->writer->finish_work();
}

void Writer::put(std::unique_ptr<Move> move, std::function<void(Move&)> write) {
  throw_failure(*state_->writer);
  state_->writer->put_until(kNever, [&] {
    throw_failure(*state_->writer);
    move->start(c10::kCPU, state_->options, Timing::LaterFromSnapshot);
    return std::make_unique<MoveWrite>(std::move(move), std::move(write));
  });
}

void Writer::flush() {
  state_->writer->flush_until(kNever, state_->writer->accepted());
  throw_failure(*state_->writer);
}

void Writer::close() {
  state_->writer->close();
  flush();
}

}  // namespace ferry::detail
