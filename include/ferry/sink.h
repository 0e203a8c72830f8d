#pragma once

#include <ferry/detail/move.h>

namespace ferry {

// Downloads batches in the background and passes each to `write`, in order, on a thread of its own. An error in `write`
// is thrown by the next `put`, `flush` or `close`, and later writes still run. The destructor waits for all that was
// accepted, and prints an error that nobody has taken.
template <class Batch>
class Sink {
 public:
  explicit Sink(std::function<void(Batch)> write, size_t depth = 4, Options options = {})
      : write_(std::move(write)), writer_(depth, std::move(options)) {
    TORCH_CHECK_VALUE(write_ != nullptr, "A sink needs a function to write with.");
  }

  // Snapshots the batch on the caller's stream, CPU tensors included. The host waits only if `depth` are pending.
  void put(Batch batch) {
    writer_.put(std::make_unique<detail::MoveOf<Batch>>(std::move(batch)),
                [this](detail::Move& move) { write_(std::move(static_cast<detail::MoveOf<Batch>&>(move).batch)); });
  }

  // Waits until all that was accepted is written.
  void flush() { writer_.flush(); }
  // Flushes, and accepts no more.
  void close() { writer_.close(); }

 private:
  std::function<void(Batch)> write_;
  detail::Writer writer_;
};

}  // namespace ferry
