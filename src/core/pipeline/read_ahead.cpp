// The scheduler that runs a source ahead of its loop.
#include <c10/util/ScopeExit.h>
#include <ferry/detail/pipeline.h>

#include <thread>

#include "core/device/thread_context.h"
#include "core/pipeline/copy_wait.h"
#include "core/runtime/profile_relay.h"

namespace ferry::core {
namespace {

using detail::PendingBatch;

// A source that is stuck, on an empty queue for one, must not keep the process from exiting.
constexpr std::chrono::seconds kPatienceAtExit{5};

double in_seconds(Clock::duration duration) { return std::chrono::duration<double>(duration).count(); }

// Batches, sources and errors may take the language's lock when they die, so none of them dies under `mutex_`.
class ReadAhead final : public detail::Epoch, public Task, public std::enable_shared_from_this<ReadAhead> {
 public:
  ReadAhead(detail::Source source, size_t depth, std::shared_ptr<detail::PrefetchTotals> totals)
      : source_(std::move(source)), depth_(depth), totals_(std::move(totals)) {}

  // Call it before this epoch runs.
  void continue_from(ReadAhead& previous) {
    if (!previous.fork_guard.in_own_process()) return;
    const std::scoped_lock lock(previous.mutex_);
    batches_.swap(previous.batches_);
    std::swap(error_, previous.error_);
    exhausted_ = error_ != nullptr;
  }

  void start_thread(c10::Device target) {
    worker_ = std::make_shared<Worker>(Worker::Settings{.name = "ferry-prefetch", .runs_user_code = true});
    const auto stop_afterwards = c10::make_scope_exit([this] { worker_->stop(); });
    worker_->submit(
        [self = shared_from_this(), context = ThreadContext(target)] { context.run([&] { self->serve(); }); });
    finish_at_exit(Stage::Readers, weak_from_this());
  }

  std::unique_ptr<PendingBatch> take() override {
    fork_guard.require_own_process("This prefetch");
    std::unique_ptr<PendingBatch> batch;
    std::exception_ptr error;
    wait_interruptibly([&](Clock::time_point soon) {
      std::unique_lock lock(mutex_);
      if (!wait_for_answer(lock, soon)) return false;
      if (paused_) return true;
      if (batches_.empty()) {
        error = std::exchange(error_, nullptr);
      } else {
        batch = std::move(batches_.front());
        batches_.pop_front();
        changed_.notify_all();
      }
      return true;
    });
    profile_.deliver();
    if (error) std::rethrow_exception(error);
    return batch;
  }

  void finish(PendingBatch& batch) override {
    const CopyWait wait(*totals_);
    batch.finish();
    ++totals_->batches;
  }

  void stop() override {
    if (!fork_guard.in_own_process()) return;
    std::unique_lock lock(mutex_);
    stopped_ = true;
    const auto batches = std::exchange(batches_, {});
    const auto error = std::exchange(error_, nullptr);
    announce_end_and_unlock(lock);
  }

  void pause() override {
    if (!fork_guard.in_own_process()) return;
    std::unique_lock lock(mutex_);
    paused_ = true;
    announce_end_and_unlock(lock);
  }

  void join(Clock::time_point deadline) override {
    if (worker_ && fork_guard.in_own_process() && !worker_->is_current_thread())
      worker_->wait_for(/*jobs=*/1, deadline);
  }

  void finish_work() override {
    stop();
    join(Clock::now() + kPatienceAtExit);
  }

  const ForkGuard fork_guard;

 private:
  bool has_ended() const { return stopped_ || paused_ || exhausted_; }

  // Also drops the source, unless a thread may be using it.
  void announce_end_and_unlock(std::unique_lock<std::mutex>& lock) {
    const detail::Source source = worker_ || fetching_thread_ ? nullptr : std::exchange(source_, nullptr);
    changed_.notify_all();
    lock.unlock();
  }

  void serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [this] { return has_ended() || batches_.size() < depth_; });
      if (has_ended()) break;
      fetch(lock);
    }
    const detail::Source source = std::exchange(source_, nullptr);
    lock.unlock();
  }

  // Waits until there is a batch or the epoch has ended, and charges the wait to the source or to the copies. Without
  // a thread, the caller fetches the batches here.
  bool wait_for_answer(std::unique_lock<std::mutex>& lock, Clock::time_point deadline) {
    const auto has_answer = [this] { return has_ended() || !batches_.empty(); };
    if (worker_ && has_answer()) return true;
    TORCH_CHECK(has_answer() || fetching_thread_ != std::this_thread::get_id(),
                "A prefetcher was asked for a batch while this thread was fetching it, by the source, a signal handler "
                "or a __del__.");
    const Clock::time_point begin = Clock::now();
    const Clock::duration in_source_before = time_in_source(begin);
    while (!worker_ && !fetching_thread_ && !has_ended() && batches_.size() <= depth_) fetch(lock);
    const bool answered = changed_.wait_until(lock, deadline, has_answer);
    const Clock::time_point end = Clock::now();
    const Clock::duration in_source = time_in_source(end) - in_source_before;
    totals_->source_wait += in_seconds(in_source);
    totals_->copy_wait += in_seconds(end - begin - in_source);
    return answered;
  }

  // Gets one batch from the source, starts its copy and queues it. `lock` is released meanwhile.
  void fetch(std::unique_lock<std::mutex>& lock) {
    fetching_thread_ = std::this_thread::get_id();
    in_source_since_ = Clock::now();
    std::unique_ptr<PendingBatch> batch;
    std::exception_ptr error;
    bool interrupted = false;
    const auto pull_and_start = [&] {
      std::unique_ptr<PendingBatch> pulled = source_();
      lock.lock();
      leave_source();
      const bool wanted = !stopped_;
      lock.unlock();
      if (pulled && wanted) pulled->start();
      batch = std::move(pulled);
    };
    lock.unlock();
    try {
      worker_ ? profile_.observe(pull_and_start) : pull_and_start();
    } catch (const detail::Interrupt& interrupt) {
      error = interrupt.cause;
      interrupted = !worker_;
    } catch (...) {
      error = std::current_exception();
    }
    lock.lock();
    leave_source();
    fetching_thread_.reset();
    exhausted_ = !batch;
    changed_.notify_all();
    if (interrupted || stopped_) {
      lock.unlock();
      if (interrupted) std::rethrow_exception(error);
      batch.reset();
      error = nullptr;
      lock.lock();
    } else if (batch) {
      batches_.push_back(std::move(batch));
    } else {
      error_ = std::move(error);
    }
  }

  // How long the source has been running, up to `now`.
  Clock::duration time_in_source(Clock::time_point now) const {
    return in_source_ + (in_source_since_ ? now - *in_source_since_ : Clock::duration{});
  }

  void leave_source() {
    in_source_ = time_in_source(Clock::now());
    in_source_since_.reset();
  }

  detail::Source source_;
  const size_t depth_;
  const std::shared_ptr<detail::PrefetchTotals> totals_;
  std::shared_ptr<Worker> worker_;  // null without a thread
  ProfileRelay profile_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::unique_ptr<PendingBatch>> batches_;
  std::exception_ptr error_;  // is thrown after the last batch
  std::optional<std::thread::id> fetching_thread_;
  bool exhausted_ = false;
  bool stopped_ = false;
  bool paused_ = false;
  Clock::duration in_source_{};
  std::optional<Clock::time_point> in_source_since_;
};

}  // namespace
}  // namespace ferry::core

std::shared_ptr<ferry::detail::Epoch> ferry::detail::Epoch::start(Source source, c10::Device target, size_t depth,
                                                                  bool threaded, std::shared_ptr<PrefetchTotals> totals,
                                                                  Epoch* previous) {
  const auto reader = std::make_shared<core::ReadAhead>(std::move(source), depth, std::move(totals));
  auto owner = core::owner_of(reader, &core::ReadAhead::stop);
  if (previous != nullptr) reader->continue_from(static_cast<core::ReadAhead&>(*previous));
  if (threaded && !core::is_exiting()) reader->start_thread(target);
  return owner;
}
