// Each test fails without one wait in src/core/weights. The simulator runs kernels at the call, so where a missing wait
// would give no wrong value, a test holds one stream and looks at what is stuck behind it.
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/ones.h>
#include <c10/core/StreamGuard.h>
#include <ferry/sim.h>
#include <ferry/stats.h>
#include <gtest/gtest.h>

#include <future>

#include "core/memory/pinned_source.h"
#include "core/weights/streamer.h"
#include "sim/model/testing.h"

namespace ferry::core {
namespace {

// Nothing that is queued on the stream from now on finishes, until `release` or until this thread waits for it.
class HeldStream {
 public:
  explicit HeldStream(c10::Stream stream) : hold_(sim::hold(stream)) {}
  HeldStream(const HeldStream&) = delete;
  HeldStream& operator=(const HeldStream&) = delete;
  ~HeldStream() { release(); }

  // False if a wait has ended the hold already.
  bool release() const { return sim::release(hold_); }

 private:
  int64_t hold_;
};

// The simulator finishes a stream's work at the third query, unless that work waits for a held stream.
bool is_behind_a_hold(c10::Stream stream) {
  for (int query = 0; query < 3; ++query) {
    if (stream.query()) return false;
  }
  return true;
}

class WeightOrdering : public testing::Test {
 protected:
  static constexpr size_t kOnly = 0;  // the unit, and its weight
  static constexpr int64_t kRows = 4;

  static at::Tensor values() { return at::arange(1, 1 + kRows * 256, at::kFloat).view({kRows, -1}); }

  static Lane& open_lane() {
    sim::enable(2);
    return *Lane::find({c10::kPrivateUse1, 1});
  }

  c10::Stream new_stream() const { return backend_of(lane.device.type()).getNewStream(lane.device, 0); }

  void offload(Access access = Access::Whole) {
    const size_t rows = access == Access::Experts ? kRows : 1;
    open({.units = {{{{"weight", values()}}, /*on_disk=*/false, access, rows}}, .read = {}});
  }

  // The first weight is in the slabs, and each table has room for two such.
  void open(StoreSpec spec) {
    streamer = std::make_shared<WeightStreamer>(lane.device, std::move(spec));
    streamer->scheduler.write(kOnly, values());
    streamer->scheduler.open({2 * values().nbytes(), 2 * values().nbytes(), {0}});
  }

  WeightLoan lend(c10::Stream stream, std::optional<Rows> rows = {},
                  std::thread::id borrower = std::this_thread::get_id()) {
    const c10::StreamGuard guard(stream);
    WeightLoan loan;
    loan.wanted = {std::move(rows)};
    loan.borrower = borrower;
    streamer->scheduler.lend({&kOnly, 1}, Pass::None, loan);
    return loan;
  }

  void give_back(WeightLoan loan) { streamer->scheduler.give_back(std::move(loan), {}); }

  static at::Tensor read_on(c10::Stream stream, const at::Tensor& tensor) {
    const c10::StreamGuard guard(stream);
    return tensor.cpu();
  }

  // Whether the stream's pool hands out `address` again.
  bool is_reused(c10::Stream stream, const void* address, size_t bytes) const {
    const c10::StreamGuard guard(stream);
    return allocate_device(lane, bytes).data() == address;
  }

  // The pinned bytes of the process, once torch has given back those that are idle.
  int64_t pinned_in_use() const {
    backend_of(lane.device.type()).synchronizeDevice(lane.device.index());
    lane.reclaimer->finish_work();
    release_idle_pinned_memory(lane);
    return sim::counters().pinned_bytes;
  }

  Lane& lane = open_lane();
  const c10::Stream first = new_stream();
  const c10::Stream second = new_stream();
  std::shared_ptr<WeightStreamer> streamer;
};

TEST_F(WeightOrdering, ExpertsAreAddedToASlotAfterItsEarlierReads) {
  offload(Access::Experts);
  WeightLoan earlier = lend(first, Rows{0});
  const HeldStream reading(first);
  give_back(std::move(earlier));
  give_back(lend(second, Rows{1}));
  EXPECT_TRUE(is_behind_a_hold(lane.weight_stream));
}

TEST_F(WeightOrdering, ALoanWaitsForTheExpertsThatAnotherStreamHasAdded) {
  offload(Access::Experts);
  give_back(lend(first, Rows{0}));
  give_back(lend(first, Rows{1}));
  WeightLoan loan = lend(second, Rows{1});
  EXPECT_TRUE(read_on(second, loan.weights.at(0).stored()[1]).equal(values()[1]));
  give_back(std::move(loan));
}

TEST_F(WeightOrdering, ALoanWaitsForTheReaderOfTheExpertsThatItAdds) {
  std::atomic<int> reads{0};
  const auto read_slowly = [&](size_t) {
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    ++reads;
    return values();
  };
  streamer = std::make_shared<WeightStreamer>(
      lane.device, StoreSpec{{{{{"experts", values()}}, /*on_disk=*/true, Access::Experts, kRows}}, read_slowly});
  streamer->scheduler.open({0, values().nbytes(), {0}});
  give_back(lend(first, Rows{0}));
  WeightLoan loan = lend(first, Rows{1});
  EXPECT_EQ(reads, 2);
  EXPECT_TRUE(read_on(first, loan.weights.at(0).stored()[1]).equal(values()[1]));
  give_back(std::move(loan));
  streamer.reset();
}

// Note [Shared weights]
TEST_F(WeightOrdering, AWriteToSharedExpertsDoesNotReachAnEarlierLoan) {
  offload(Access::Experts);
  const at::Tensor shared = streamer->scheduler.share(kOnly);
  WeightLoan loan = lend(first, Rows{1});
  shared.zero_();
  EXPECT_TRUE(read_on(first, loan.weights.at(0).stored()[1]).equal(values()[1]));
  give_back(std::move(loan));
}

TEST_F(WeightOrdering, TheHostWaitsForALoansReadsIfNoEventCanBeRecorded) {
  offload();
  WeightLoan loan = lend(first);
  // An event that has been recorded on one device fails on any other, and the lane lends this one next.
  Event().record(lane, first);
  loan.stream = c10::Stream(c10::Stream::DEFAULT, {c10::kPrivateUse1, 0});
  const HeldStream reading(*loan.stream);
  give_back(std::move(loan));
  EXPECT_FALSE(reading.release());
}

TEST_F(WeightOrdering, AViewLeavesOnTheStreamOfItsLoan) {
  offload();
  WeightLoan loan = lend(first);
  const at::Tensor view = loan.weights.at(0).stored();
  const c10::StreamGuard guard(second);
  give_back(std::move(loan));
  EXPECT_TRUE(read_on(first, view).equal(values()));
}

TEST_F(WeightOrdering, AViewThatLeftOnAnotherThreadIsNotReusedWhileItsHolderReadsIt) {
  offload();
  WeightLoan own = lend(first);
  WeightLoan other = lend(second, {}, std::thread::id());
  at::Tensor view = own.weights.at(0).stored();
  give_back(std::move(own));
  give_back(std::move(other));
  const void* address = view.const_data_ptr();
  const HeldStream reading(first);
  view.reset();
  EXPECT_FALSE(is_reused(second, address, values().nbytes()));
}

TEST_F(WeightOrdering, AChangedWeightIsReadBackOnTheStreamOfItsLoan) {
  offload();
  const at::Tensor changed = (-values()).pin_memory();
  c10::StreamGuard guard(first);
  const auto write_and_switch_streams = [&] {
    streamer->lent(kOnly).copy_(changed, /*non_blocking=*/true);
    guard.reset_stream(second);
  };
  WeightStreamer::Replaced replaced;
  streamer->with_weights({&kOnly, 1}, {}, write_and_switch_streams, replaced);
  EXPECT_TRUE(streamer->read(kOnly).equal(changed));
}

// Two backwards, on a stream each, need the same cast at once. Note [Saved casts]
class SharedCastOrdering : public WeightOrdering {
 protected:
  void SetUp() override {
    weight = values().to(lane.device);
    saved = casts->add(weight.to(at::kDouble), kOnly, {at::kFloat, {at::kDouble}});
    casts->close([](size_t) { return std::optional<uint64_t>(0); }, nullptr);
  }

  void show_on(c10::Stream stream) {
    const c10::StreamGuard guard(stream);
    ASSERT_TRUE(casts->show(&lane, [&](size_t) { return std::pair(weight, uint64_t{0}); }));
  }

  const std::shared_ptr<SavedCasts> casts = std::make_shared<SavedCasts>();
  at::Tensor weight;
  at::Tensor saved;
};

TEST_F(SharedCastOrdering, TheSecondStreamWaitsUntilTheFirstHasMadeIt) {
  const HeldStream making(first);
  show_on(first);
  show_on(second);
  EXPECT_EQ(is_behind_a_hold(second), is_behind_a_hold(first));
}

TEST_F(SharedCastOrdering, ItsMemoryIsNotReusedWhileTheSecondStreamReadsIt) {
  show_on(first);
  show_on(second);
  const void* address = saved.const_data_ptr();
  const HeldStream reading(second);
  casts->hide();
  casts->hide();
  EXPECT_FALSE(is_reused(first, address, saved.nbytes()));
}

TEST_F(WeightOrdering, ClosingWaitsForALoanThatIsAboutToEnd) {
  offload();
  WeightLoan loan = lend(first, {}, std::thread::id());
  const auto ended = std::async(std::launch::async, [&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    give_back(std::move(loan));
  });
  EXPECT_NO_THROW(streamer->scheduler.close());
  ended.wait();
}

TEST_F(WeightOrdering, ADroppedModelUnpinsItsSlabsOnceTheirCopiesHaveEnded) {
  const int64_t before = pinned_in_use();
  offload();
  const HeldStream copying(lane.weight_stream);
  give_back(lend(first));
  streamer.reset();
  // Gives the reclaimer the chance to act too early.
  lane.reclaimer->wait_for(lane.reclaimer->submitted(), Clock::now() + std::chrono::milliseconds(50));
  copying.release();
  lane.reclaimer->finish_work();
  EXPECT_LE(sim::counters().pinned_bytes, before);
}

// Or the next model could be pinned beside it. The wait is short, and a stalled thread may miss it, hence the attempts.
TEST_F(WeightOrdering, ADroppedModelUnpinsItsSlabsItselfIfTheirCopiesEndSoon) {
  bool needed_the_reclaimer = true;
  for (int attempt = 0; attempt < 5 && needed_the_reclaimer; ++attempt) {
    offload();
    give_back(lend(first));
    const uint64_t jobs = lane.reclaimer->submitted();
    streamer.reset();
    needed_the_reclaimer = lane.reclaimer->submitted() > jobs;
  }
  EXPECT_FALSE(needed_the_reclaimer);
}

// In Python, a garbage collection inside the reader does this.
TEST_F(WeightOrdering, AModelThatItsOwnReaderDropsKeepsItsSlabsForTheLoadUnderWay) {
  std::promise<void> may_drop;
  std::optional<int64_t> freed_bytes;
  auto owned_by_store = std::make_shared<std::promise<void>>();
  const std::future<void> store_has_died = owned_by_store->get_future();
  open({.units = {{{{"in the slabs", values()}}}, {{{"on disk", values()}}, /*on_disk=*/true}},
        .read = [&, owned = std::move(owned_by_store), start = may_drop.get_future().share()](size_t) {
          start.wait();
          const int64_t before = stats().pinned_bytes;
          streamer.reset();
          freed_bytes = before - stats().pinned_bytes;
          return values();
        }});
  streamer->scheduler.end_forward(/*whole=*/true);  // loads both units ahead
  may_drop.set_value();
  store_has_died.wait();
  EXPECT_EQ(freed_bytes, 0);
}

// The exit waits for autograd's thread only on the devices that are noted.
TEST_F(WeightOrdering, EachKindOfLoanInABackwardIsNotedForTheExit) {
  offload(Access::Experts);
  const auto is_noted = [&](const std::function<void()>& borrow) {
    lane.has_run_backward = false;
    const at::Tensor x = at::ones({}, at::device(lane.device).dtype(at::kFloat)).set_requires_grad(true);
    x.register_hook([&](const at::Tensor&) { borrow(); });
    x.sin().backward();
    return lane.has_run_backward.load();
  };
  WeightStreamer::Replaced replaced;
  EXPECT_TRUE(is_noted([&] { streamer->with_weights({&kOnly, 1}, {}, [] {}, replaced); }));
  EXPECT_TRUE(is_noted([&] { streamer->with_piece({&kOnly, 1}, {0}, /*last=*/true, [](const auto&) {}); }));
  EXPECT_TRUE(is_noted([&] { BackwardLoan(streamer, {&kOnly, 1}, {}, nullptr).close(); }));
}

}  // namespace
}  // namespace ferry::core
