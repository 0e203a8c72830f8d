#include "core/weights/backward.h"

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/engine.h>

#include <deque>
#include <list>
#include <map>

#include "core/weights/streamer.h"

namespace ferry::core {
namespace {

// Nothing says when a graph dies, so the oldest marks are forgotten. A call makes two.
constexpr size_t kMostMarks = size_t{1} << 17U;

// Which call each thread was in, from each node number on.
class CallHistory {
 public:
  void mark(std::shared_ptr<CallRecord> record) {
    const Key key{at::RecordFunction::currentThreadId(), at::sequence_number::peek()};
    const std::scoped_lock lock(mutex_);
    if (marks_.insert_or_assign(key, std::move(record)).second) by_age_.push_back(key);
    if (by_age_.size() <= kMostMarks) return;
    marks_.erase(by_age_.front());
    by_age_.pop_front();
  }

  std::shared_ptr<CallRecord> find(uint64_t thread, uint64_t node) {
    const std::scoped_lock lock(mutex_);
    auto after = marks_.upper_bound({thread, node});
    if (after == marks_.begin()) return nullptr;
    const auto mark = std::prev(after);
    return mark->first.first == thread ? mark->second : nullptr;
  }

 private:
  using Key = std::pair<uint64_t, uint64_t>;

  std::mutex mutex_;
  std::map<Key, std::shared_ptr<CallRecord>> marks_;
  std::deque<Key> by_age_;
};

// The loans that one thread has open for one backward. The backward owns it, so it ends also after an error.
class BackwardLoans {
 public:
  BackwardLoans() = default;
  BackwardLoans(const BackwardLoans&) = delete;
  BackwardLoans& operator=(const BackwardLoans&) = delete;
  ~BackwardLoans() {
    try {
      close();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the backward has failed already
    }
  }

  // Null if this thread has none yet, unless `make` is set.
  static std::shared_ptr<BackwardLoans> of_this_thread(bool make) {
    thread_local std::vector<std::pair<int, std::weak_ptr<BackwardLoans>>> by_backward;
    const int backward = torch::autograd::get_current_graph_task_id();
    std::erase_if(by_backward, [](const auto& entry) { return entry.second.expired(); });
    for (const auto& [id, loans] : by_backward) {
      if (id == backward) return loans.lock();
    }
    if (!make) return nullptr;
    auto loans = std::make_shared<BackwardLoans>();
    torch::autograd::Engine::get_default_engine().queue_callback([loans] { loans->finish(); });
    by_backward.emplace_back(backward, loans);
    return loans;
  }

  // Torch swallows a callback's exception. So an error is left in the windows, which raise it when the node reads them.
  void switch_to(const std::shared_ptr<CallRecord>& record) {
    if (record == record_ && std::ranges::all_of(loans_, &BackwardLoan::is_usable)) return;
    try {
      close();
      for (const CallRecord* call = record.get(); call != nullptr; call = call->outer.get()) {
        if (auto streamer = call->streamer.lock())
          loans_.emplace_back(std::move(streamer), call->units, call->rows, call->casts.lock());
      }
      record_ = record;
    } catch (const std::exception& error) {
      explain(record.get(), error);
      if (!error_) error_ = std::current_exception();
    }
  }

  void close() {
    record_ = nullptr;
    for (std::list<BackwardLoan> open = std::exchange(loans_, {}); !open.empty(); open.pop_back()) open.back().close();
  }

  bool is_in_node = false;  // one that needs the loans is running

  // At the end of the backward.
  void finish() {
    close();
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  }

 private:
  static void explain(const CallRecord* call, const std::exception& error) {
    const auto* own = dynamic_cast<const c10::Error*>(&error);
    const std::string reason = own != nullptr ? own->msg() : error.what();
    for (; call != nullptr; call = call->outer.get()) {
      if (const auto streamer = call->streamer.lock()) streamer->scheduler.explain(call->units, reason);
      if (const auto casts = call->casts.lock()) casts->explain(reason);
    }
  }

  std::shared_ptr<CallRecord> record_;
  std::list<BackwardLoan> loans_;
  std::exception_ptr error_;  // the first, in case no node reads a window afterwards
};

class RunningNode : public at::ObserverContext {
 public:
  RunningNode(std::shared_ptr<BackwardLoans> loans, std::shared_ptr<CallRecord> record) : loans_(std::move(loans)) {
    loans_->is_in_node = true;
    // The nodes that a backward makes with `create_graph` need the same weights as the node that made them.
    if (c10::GradMode::is_enabled()) scope_.emplace(std::move(record));
  }
  RunningNode(const RunningNode&) = delete;
  RunningNode& operator=(const RunningNode&) = delete;
  ~RunningNode() override { loans_->is_in_node = false; }

 private:
  std::shared_ptr<BackwardLoans> loans_;
  std::optional<NodeScope> scope_;
};

std::unique_ptr<at::ObserverContext> before_node(const at::RecordFunction& node) {
  // A node that accumulates a gradient has no number. It runs amid a block's nodes, and leaves their loan open.
  if (node.seqNr() < 0 || !is_in_backward()) return nullptr;
  auto record = per_process<CallHistory>().find(node.forwardThreadId(), static_cast<uint64_t>(node.seqNr()));
  auto loans = BackwardLoans::of_this_thread(/*make=*/record != nullptr);
  if (loans) loans->switch_to(record);
  return record ? std::make_unique<RunningNode>(std::move(loans), std::move(record)) : nullptr;
}

std::shared_ptr<CallRecord>& current_record() {
  thread_local std::shared_ptr<CallRecord> record;
  return record;
}

}  // namespace

void close_loans_between_nodes() {
  const auto loans = is_in_backward() ? BackwardLoans::of_this_thread(/*make=*/false) : nullptr;
  if (loans && !loans->is_in_node) loans->close();
}

NodeScope::NodeScope(std::shared_ptr<CallRecord> record)
    : outer_(std::exchange(current_record(), record)), first_(at::sequence_number::peek()) {
  [[maybe_unused]] static const auto callback =
      at::addGlobalCallback(at::RecordFunctionCallback(before_node).scopes({at::RecordScope::BACKWARD_FUNCTION}));
  per_process<CallHistory>().mark(std::move(record));
}

NodeScope::~NodeScope() {
  current_record() = outer_;
  per_process<CallHistory>().mark(std::move(outer_));
}

const std::shared_ptr<CallRecord>& NodeScope::current() { return current_record(); }

bool NodeScope::has_nodes() const { return at::sequence_number::peek() != first_; }

}  // namespace ferry::core
