#pragma once

#include "core/weights/scheduler.h"

namespace ferry::core {

// A model's streamed weights as the calling thread sees them. It knows the thread's open loans, and writes what a
// borrower has changed back to the store. A loan opens and closes within one call, so no error can leave it open.
// It must be owned by a shared pointer, since a graph keeps it alive.
class WeightStreamer : public std::enable_shared_from_this<WeightStreamer> {
 public:
  // The weights whose data a call has set, each with its new dtype.
  using Replaced = std::vector<std::pair<size_t, at::ScalarType>>;

  WeightStreamer(c10::Device device, StoreSpec spec);

  // Runs `body` as an outermost call of the model. A `whole` forward shows the scheduler the order of the blocks.
  void run_forward(bool whole, c10::function_ref<void()> body);
  // Whether this thread is inside `run_forward`.
  bool is_running() const;

  // Runs `body` with the weights of `units` lent to this thread. The backward of the nodes that it makes gets them too.
  // `replaced` is filled even if this throws. Of experts, only `rows` need be there: Note [Routed experts].
  void with_weights(std::span<const size_t> units, const std::optional<Rows>& rows, c10::function_ref<void()> body,
                    Replaced& replaced);
  // Runs `body` on these rows of each weight of `units`, laid end to end. It must not keep them, nor let autograd.
  // After the `last` piece, the next blocks are loaded.
  void with_piece(std::span<const size_t> units, Rows rows, bool last,
                  c10::function_ref<void(const std::vector<at::Tensor>&)> body);
  // The distinct values of `ids`, for which the host waits. Nothing if they cannot be read, or one is negative.
  std::optional<Rows> rows_of(const at::Tensor& ids) const;
  bool has_lent(std::span<const size_t> units) const;
  // The weight as a tensor in its slot. It must be lent to this thread.
  at::Tensor lent(size_t weight, bool for_writing = false) const;
  // Whether views of this thread's innermost loan would be left without memory if it ended now: Note [Windows].
  static bool will_close_windows();
  // Gets each copy that `Tensor.to` makes, and returns what is to take its place: Note [Saved casts].
  static at::Tensor note_cast(const at::Tensor& source, at::Tensor result);

  // As the scheduler's, but right for a weight that is lent to this thread too.
  at::Tensor read(size_t weight);
  void write(size_t weight, const at::Tensor& values);
  void replace(size_t weight, const at::Tensor& values);
  void cast(size_t weight, at::ScalarType dtype);

  WeightScheduler scheduler;

 private:
  friend class BackwardLoan;
  Pass current_pass() const;
  void write_back(WeightLoan& loan, Replaced& replaced);
  std::vector<std::shared_ptr<SavedCasts>> recomputed_casts(std::span<const size_t> units);

  // Checkpointing repeats a call, and gives what that saves to the nodes of the first. So these are found by units.
  std::mutex recomputed_mutex_;
  std::vector<std::pair<std::vector<size_t>, std::weak_ptr<SavedCasts>>> recomputed_;
};

// A loan for the backward of one call. It opens that call's windows, on the current stream, and any thread may close
// it.
class BackwardLoan {
 public:
  BackwardLoan(std::shared_ptr<WeightStreamer> streamer, std::span<const size_t> units, const std::optional<Rows>& rows,
               std::shared_ptr<SavedCasts> casts);
  BackwardLoan(const BackwardLoan&) = delete;
  BackwardLoan& operator=(const BackwardLoan&) = delete;
  ~BackwardLoan();

  // False if the current stream is another, or a weight has been changed meanwhile.
  bool is_usable() const;
  void close();

 private:
  std::shared_ptr<WeightStreamer> streamer_;  // null once it is closed
  std::vector<std::shared_ptr<SavedCasts>> casts_;
  WeightLoan loan_;
};

}  // namespace ferry::core
