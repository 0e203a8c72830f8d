#pragma once

#include <set>

#include "core/weights/call_order.h"
#include "core/weights/loan.h"
#include "core/weights/shared_copies.h"

namespace ferry::core {

// Where a loan is made. One outside any pass is not recorded in the call order, and starts no loads ahead.
enum class Pass : uint8_t { None, Forward, Backward };

inline constexpr const char* kCapturedModel = "An offloaded model cannot be captured in a graph.";

struct LoanEnd {
  bool run_ahead = false;               // start the next loads
  bool made_nodes = false;              // a backward may need the windows
  std::shared_ptr<const void> owner{};  // of the scheduler, which a closed window keeps alive
};

// Copies units of weights into slots on one device, ahead of the calls that need them. A call borrows its units with
// `lend` and returns them with `give_back`. Any thread may do so, on any stream. On a device without a lane, each loan
// is a plain copy. Ctrl-C interrupts every wait for the disk.
//
// Note [Shared weights]
// A state dict's tensors are the store's own memory, and their holder may write to them at any time, unseen:
//   weight stream: [copy block 3 from its slab, queued behind block 1's kernels]
//   host:          the forward has returned; write to block 3's tensor
// So while a unit is shared, it is not loaded ahead. Each loan loads it anew, through staging.
// A weight on disk has no memory to share. Its holder gets a copy, whose changes are written before the weight is used.
//
// Note [Routed experts]
// A call that names its experts gets a slot of the weights' full shape, in which only those rows are filled. So the
// module keeps its ids, its kernel and its order of sums. Such a load cannot start before the call, so experts are
// loaded ahead only while calls take all of them. They have slots of their own, where they displace no dense block.
class WeightScheduler {
 public:
  // The caller must `write` every weight that is not on disk before `open`.
  WeightScheduler(c10::Device device, StoreSpec spec);
  WeightScheduler(const WeightScheduler&) = delete;
  WeightScheduler& operator=(const WeightScheduler&) = delete;
  // In a forked child, the owner must leak the scheduler instead: see Note [Fork].
  ~WeightScheduler();

  // Allocates the slots, once and before the first loan. Returns the bytes that they and the caches take.
  size_t open(const SlotSizes& sizes);
  // Frees the slots, and waits until nothing reads the store. Weights can still be read.
  void close();
  // After `close`, frees the host memory of the units before `unit`.
  void discard_before(size_t unit);

  // Puts the weights of `units` into `loan`, ordered on the caller's stream. The host waits only for staging and for
  // other threads' loans. If there is no room, the weights get extra memory: at once in a backward or inside another
  // loan, and otherwise after a few seconds.
  void lend(std::span<const size_t> units, Pass pass, WeightLoan& loan);
  // Closes the loan's windows (Note [Windows]), and lets the slots be refilled after the work that the loan's stream
  // has queued (Note [Reusing a slot]). The loan has ended even if this throws.
  void give_back(WeightLoan loan, const LoanEnd& end);
  // The most rows that a piece of these units should have. Nothing if the slots hold the units whole.
  std::optional<size_t> rows_per_piece(std::span<const size_t> units);
  bool is_current_stream(std::optional<c10::Stream> stream) const {
    return !stream || lane->current_stream() == stream;
  }
  // Reading a closed window of these units raises `reason` from now on.
  void explain(std::span<const size_t> units, const std::string& reason);

  // These two surround an outermost call. After a `whole` forward, the first units of the next pass are loaded. A load
  // that failed is reported if its unit is needed in the pass that started it, and is tried again in a later one.
  void begin_forward();
  void end_forward(bool whole);

  // The weight on the host. The caller must not change it, and must copy it to keep it.
  at::Tensor read(size_t weight);
  // A copy of some of its rows, which count as moved.
  at::Tensor read_rows(size_t weight, const Rows& rows);
  // A CPU tensor for a state dict: a write to it or to the weight reaches both. The host waits for the loads in flight.
  at::Tensor share(size_t weight);
  // Copies a CPU tensor into a weight. The host waits for the loads in flight.
  void write(size_t weight, const at::Tensor& values, bool from_its_window = false);
  // Like `write`, but the weight takes the dtype of `values`, and a shared tensor keeps the old values.
  void replace(size_t weight, const at::Tensor& values);
  // Returns all of the weight's casts. Unless it is lent, its stored dtype may change instead.
  Casts cast(size_t weight, at::ScalarType dtype);
  // A number that moves whenever the weight is cast or written to. With `rows`, a write to others may show later.
  uint64_t revision(size_t weight, const std::optional<Rows>& rows = {});
  // As WeightStore's, in place of the first `write`.
  void load(size_t weight);
  // For a weight on disk that has been changed: its bytes and their dtype, before its casts.
  std::optional<std::pair<FileRange, at::ScalarType>> place_in_scratch(size_t weight);
  WeightStore::KeptIn kept_in(size_t weight);
  // Makes the next loan of the unit load it again.
  void invalidate(size_t unit);

  struct Traffic {
    size_t forwards, bytes, hits, misses;
  };
  // Since `open`.
  Traffic traffic();

  const c10::Device device;
  Lane* const lane;
  const ForkGuard fork_guard;

 private:
  using Lock = std::unique_lock<std::mutex>;

  Lock lock();
  void wait_for_loads(Lock& lock);
  void prepare_to_change(Lock& lock, size_t weight);
  void prepare_to_write(Lock& lock, size_t weight, bool slot_has_values);
  void write_values(Lock& lock, size_t weight, const at::Tensor& values, bool from_its_window);
  void write_changed_copy(Lock& lock, size_t weight, const std::optional<Rows>& rows = {});
  void refresh_shared(Lock& lock, std::span<const size_t> units, Pass pass, const WeightLoan& loan);
  c10::Storage shared_memory(Lock& lock, size_t weight);
  void drop_slot_of(size_t unit);
  void fold_unshared(Lock& lock);
  void release_host_memory();
  bool is_routed(size_t unit) const { return store_->unit(unit).access == Access::Experts; }
  SlotTable& table_of(size_t unit) { return tables_[is_routed(unit) ? 1 : 0]; }
  RowSelection selection_of(size_t unit, const WeightLoan& loan) const;
  void wait_for_outdated(Lock& lock, std::span<const size_t> units, const WeightLoan& loan);
  void refuse_overwritten(std::span<const size_t> units) const;
  void borrow(Lock& lock, std::span<const size_t> units, Pass pass, WeightLoan& loan);
  bool try_borrow(std::span<const size_t> units, bool may_overflow, WeightLoan& loan);
  bool await_loads(Lock& lock, WeightLoan& loan);
  void add_missing_rows(Lock& lock, WeightSlot& slot, const RowSelection& wanted);
  void hand_out(const SlotTable::Slot& slot, WeightLoan& loan);
  void hand_out_piece(const WeightSlot& slot, WeightLoan& loan) const;
  void release(WeightLoan& loan, const LoanEnd& end = {});
  void mark_read(const WeightLoan& loan);
  void start_load(WeightSlot& slot, RowSelection contents = {});
  void submit(const std::shared_ptr<UnitLoad>& load);
  void observe(std::span<const size_t> units, Pass pass, const WeightLoan& loan);
  size_t mirrored(size_t call) const { return 2 * store_->unit_count() - 1 - call; }
  void load_ahead();
  Arena allocate_slots(size_t bytes, bool for_experts = false) const;

  const std::shared_ptr<WeightStore> store_;
  const std::shared_ptr<UnitUploader> uploader_;

  std::mutex mutex_;
  std::condition_variable released_;
  bool is_open_ = false;
  SlotSizes sizes_;
  std::vector<SlotTable> tables_;  // for dense blocks and for experts; none without a lane
  WindowTable windows_;
  // A unit's number stands for its call in a forward, and the mirrored number for its use in a backward. So the first
  // guess is all units in order, and then in reverse.
  CallOrder order_;
  std::vector<size_t> in_backward_;  // the units that the backward is working on
  bool has_seen_backward_ = false;
  bool has_loaded_dense_ = false;       // since the last whole forward ended
  bool expects_all_experts_ = false;    // since the latest call took them all
  std::optional<size_t> last_in_rows_;  // the latest call, if it named rows
  std::vector<bool> may_load_ahead_;    // per unit; not for a table that has only been looked up in
  std::vector<size_t> first_of_cache_;  // the unit whose call stands for any routed call of its layer
  std::vector<uint64_t> revisions_;     // per unit, for the caches
  size_t forwards_ = 0;
  size_t bytes_read_ = 0;    // that no load has moved
  uint64_t generation_ = 0;  // advances when a forward begins, and when it ends
  std::set<size_t> shared_units_;
  SharedCopies copies_;
  std::vector<std::thread::id> borrowers_;  // one for each open loan
};

}  // namespace ferry::core
