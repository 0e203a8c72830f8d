// The untyped halves of the templates. Nothing in ferry::detail is part of the interface.
#pragma once

#include <c10/util/FunctionRef.h>
#include <ferry/batch.h>
#include <ferry/options.h>

#include <chrono>
#include <memory>

namespace ferry::detail {

enum class Timing {
  Now,
  Overlapped,  // the same, and even a small upload crosses on a side stream
  Later,
  LaterFromSnapshot,  // tensors that are on the target already, and the containers in IValues, are copied too
  Saving,             // the same, and tied weights stay tied
  InBackground,       // as LaterFromSnapshot, on a thread that may wait for the link
};

// Checks the arguments, and fills in the device's index.
c10::Device prepare(c10::Device device, const Options& options);

// Copies the tensors that `source` visits to those at the same paths of `out`.
void fill(c10::function_ref<void(Parts&)> source, c10::function_ref<void(Parts&)> out, c10::Device device,
          const Options& options);

// Replaces the tensors in a batch that it owns.
class Move {
 public:
  Move();
  Move(const Move&) = delete;
  Move& operator=(const Move&) = delete;
  virtual ~Move();

  // `device` comes from `prepare`.
  void start(c10::Device device, const Options& options, Timing timing);
  bool is_done();
  bool wait_until(std::chrono::steady_clock::time_point deadline);
  // Puts the results in place and orders the caller's stream after them. It may be repeated.
  void finish();

 private:
  virtual void show(Parts& parts) = 0;

  struct State;
  std::unique_ptr<State> state_;
};

template <class Batch>
class MoveOf final : public Move {
 public:
  explicit MoveOf(Batch value) : batch(std::move(value)) {}

  Batch batch;

 private:
  void show(Parts& parts) override { parts(batch); }
};

}  // namespace ferry::detail
