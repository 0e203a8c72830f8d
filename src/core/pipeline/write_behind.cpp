// The scheduler behind `Sink`.
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/Exception.h>
#include <c10/util/ScopeExit.h>
#include <ferry/detail/pipeline.h>

#include "core/runtime/worker.h"

namespace ferry::core {
namespace {

// A put from within another, by a signal handler or a `__del__`, does not wait for room: the outer one may hold it all.
thread_local bool is_preparing = false;

// Writes and errors may take the language's lock when they die, so none of them dies under `mutex_`.
class WriteBehind final : public detail::Writer, public Task, public std::enable_shared_from_this<WriteBehind> {
 public:
  explicit WriteBehind(size_t depth) : depth_(depth) {}

  void put(c10::function_ref<Write()> prepare) override {
    throw_failure();
    reserve_room();
    const auto leave = c10::make_scope_exit([outer = std::exchange(is_preparing, true)] { is_preparing = outer; });
    try {
      worker_->start();
      throw_failure();  // of a write that ended during the wait for room
      std::function<void()> job = make_job([&] {
        const c10::NoGradGuard detached;  // a tensor that needs grad would take the plain path, which waits
        return prepare();
      }());
      const std::scoped_lock lock(mutex_);
      TORCH_CHECK(!closed_, "This sink is closed.");  // meanwhile, by a call that has not waited for this write
      worker_->submit(std::move(job));
    } catch (...) {
      free_room();
      throw;
    }
  }

  void flush_if_exiting() override {
    if (is_exiting()) finish_work();
  }

  void flush() override {
    fork_guard.require_own_process("This sink");
    TORCH_CHECK(!worker_->is_current_thread(), "A sink's write cannot flush or close that same sink.");
    worker_->finish_work();
    throw_failure();
  }

  void close() override {
    fork_guard.require_own_process("This sink");
    refuse_more(/*has_owner=*/true);
    flush();
  }

  void close_and_report() override {
    if (!fork_guard.in_own_process()) return;
    abandon();
    finish_work();
  }

  void abandon() {
    refuse_more(/*has_owner=*/false);
    report_failure();
  }

  void finish_work() override {
    if (worker_->is_current_thread()) return;
    worker_->finish_work();
    if (is_exiting()) report_failure();  // before that, the owner may still ask for the failure
  }

  const ForkGuard fork_guard;

 private:
  void reserve_room() {
    wait_interruptibly([this](Clock::time_point soon) {
      std::unique_lock lock(mutex_);
      TORCH_CHECK(pending_ < depth_ || !worker_->is_current_thread(),
                  "A sink's write cannot wait for room in that same sink.");
      if (!changed_.wait_until(lock, soon, [this] { return closed_ || pending_ < depth_ || is_preparing; }))
        return false;
      TORCH_CHECK(!closed_, "This sink is closed.");
      ++pending_;
      return true;
    });
  }

  void free_room() {
    const std::scoped_lock lock(mutex_);
    --pending_;
    changed_.notify_all();
  }

  void refuse_more(bool has_owner) {
    const std::scoped_lock lock(mutex_);
    closed_ = true;
    has_owner_ = has_owner;
    worker_->stop();
    changed_.notify_all();
  }

  std::function<void()> make_job(Write write) {
    return [self = shared_from_this(), write = std::move(write), grad = c10::GradMode::is_enabled(),
            inference = c10::InferenceMode::is_enabled()]() mutable {
      const size_t item = self->next_item_++;
      try {
        const c10::InferenceMode inference_mode(inference);
        const c10::AutoGradMode grad_mode(grad);
        std::exchange(write, nullptr)(item);
      } catch (...) {
        const std::scoped_lock lock(self->mutex_);
        if (self->failed_items_.empty()) self->first_error_ = std::current_exception();
        self->failed_items_.push_back(item);
      }
      if (!self->has_owner_) self->report_failure();
      self->free_room();
    };
  }

  // Throws the first error since the last one that was thrown, with the items whose writes failed after it.
  void throw_failure() {
    fork_guard.require_own_process("This sink");
    std::unique_lock lock(mutex_);
    const std::exception_ptr error = std::exchange(first_error_, nullptr);
    const std::vector<size_t> failed = std::exchange(failed_items_, {});
    lock.unlock();
    if (failed.size() > 1) {
      language().throw_with_remark(error, c10::str(failed.size() - 1, " later writes failed too: items ",
                                                   c10::Join(", ", c10::ArrayRef(failed).slice(1))));
    }
    if (error) std::rethrow_exception(error);
  }

  void report_failure() {
    try {
      throw_failure();
    } catch (...) {
      language().report(std::current_exception());
    }
  }

  const size_t depth_;
  const std::shared_ptr<Worker> worker_ =
      std::make_shared<Worker>(Worker::Settings{.name = "ferry-sink", .runs_user_code = true});
  std::atomic<bool> has_owner_{true};
  size_t next_item_ = 0;  // only the worker uses it

  std::mutex mutex_;
  std::condition_variable changed_;
  size_t pending_ = 0;  // being prepared, queued or running
  bool closed_ = false;
  std::exception_ptr first_error_;
  std::vector<size_t> failed_items_;
};

}  // namespace
}  // namespace ferry::core

std::shared_ptr<ferry::detail::Writer> ferry::detail::Writer::start(size_t depth) {
  const auto writer = std::make_shared<core::WriteBehind>(depth);
  core::finish_at_exit(core::Task::Stage::Writers, writer);
  return core::owner_of(writer, &core::WriteBehind::abandon);
}
