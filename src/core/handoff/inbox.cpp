#include "core/handoff/inbox.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <map>
#include <thread>

#include "core/handoff/announcements.h"
#include "core/handoff/loader_watch.h"
#include "core/handoff/owning_storage.h"
#include "core/runtime/worker.h"

namespace ferry::core {
namespace {

// Batches that are delivered but never taken, because the user keeps them on the host, are forgotten past this many.
constexpr size_t kMostArrivals = 512;
constexpr std::chrono::milliseconds kTidyInterval{200};
// A loop whose steps are shorter than this admits the announcements itself, and the listener would wake for nothing.
constexpr std::chrono::milliseconds kListenersRest{4};

// What an announcement, and a ticket in the loader's queue, begin with.
struct Envelope {
  Sender sender;
  int64_t pid;
  uint64_t number;

  // Removes it from the front of `ticket`.
  static std::optional<Envelope> take_from(std::string_view& ticket) {
    if (ticket.size() <= sizeof(Envelope)) return std::nullopt;
    Envelope envelope{};
    std::memcpy(&envelope, ticket.data(), sizeof(Envelope));
    ticket.remove_prefix(sizeof(Envelope));
    return envelope;
  }
};

bool has_ended(int pid) { return kill(pid, 0) != 0 && errno == ESRCH; }

// Freeing device memory may take the language's lock, so what the inbox drops dies after its mutex is released.
using Dropped = std::vector<std::shared_ptr<void>>;

class Inbox {
 public:
  void listen() {
    const std::scoped_lock lock(mutex_);
    if (std::exchange(is_listening_, true)) return;
    if (socket_.emplace().is_open()) listener_->submit([this] { serve(); });
  }

  Delivery deliver(const Envelope& envelope, std::string_view ticket) {
    Dropped dropped;
    std::shared_ptr<Arrival> arrival;
    std::unique_lock lock(mutex_);
    if (!is_listening_) {
      lock.unlock();
      ReceivedBatch received = read_batch(ticket);
      return {received.tensors_over(received.take_storages()), std::move(received.structure), 0};
    }
    admit_announced();  // or this batch's own announcement could come after it
    const auto known = std::ranges::find_if(arrivals_, [&envelope](const auto& arrival) {
      return arrival->pid == envelope.pid && arrival->number == envelope.number && !arrival->is_delivered &&
             arrival->sender.loader == envelope.sender.loader;
    });
    arrival = known != arrivals_.end() ? *known : admit(envelope, ticket);
    start_copies(dropped);
    const bool will_collect = arrival->copy != nullptr;
    const bool short_lived = arrival->is_short_lived;
    lock.unlock();
    Delivery delivery = arrival->deliver(will_collect, short_lived);
    lock.lock();
    arrival->is_delivered = true;
    size_t excess = arrivals_.size() - std::min(arrivals_.size(), kMostArrivals);
    const auto is_excess = [&excess](const Arrival& old) {
      if (!old.is_delivered || excess == 0) return false;
      --excess;
      return true;
    };
    if (excess > 0) drop_if(dropped, is_excess);
    return delivery;
  }

  void mark_exposed(uint64_t batch) {
    const std::scoped_lock lock(mutex_);
    if (const std::shared_ptr<Arrival> arrival = find(batch)) arrival->is_exposed = true;
  }

  void note_pinned(const at::Tensor& tensor, const at::Tensor& pinned) {
    const BatchStorage* storage = tensor.has_storage() ? BatchStorage::of(tensor) : nullptr;
    if (storage == nullptr) return;
    const std::scoped_lock lock(mutex_);
    const std::shared_ptr<Arrival> arrival = find(storage->batch);
    if (const auto index = arrival ? arrival->index_of(tensor, storage->range) : std::nullopt)
      arrival->note_pinned(*index, pinned);
  }

  uint64_t batch_of_pinned(const at::Tensor& tensor) {
    const std::scoped_lock lock(mutex_);
    const auto found = std::ranges::find_if(arrivals_, [&tensor](const auto& arrival) {
      return arrival->is_delivered && arrival->index_of_pinned(tensor).has_value();
    });
    return found == arrivals_.end() ? 0 : (*found)->batch;
  }

  std::shared_ptr<Arrival> take(uint64_t batch) {
    Dropped dropped;
    const std::scoped_lock lock(mutex_);
    std::shared_ptr<Arrival> taken = find(batch);
    // A worker's batches are yielded in order, so its earlier ones have been passed over.
    if (taken)
      drop_if(dropped, [&](const Arrival& other) { return other.pid == taken->pid && other.number <= taken->number; });
    return taken;
  }

  void follow(const Arrival& taken, Forecast forecast) {
    Dropped dropped;
    const std::scoped_lock lock(mutex_);
    followed_.insert_or_assign(taken.sender.loader, Followed{std::move(forecast), taken.pid, taken.sender.worker});
    if (is_idle_.exchange(false)) send_announcement({}, getpid());  // so that the listener begins to tidy
    start_copies(dropped);
  }

  void stop_following(const void* loop) {
    Dropped dropped;
    const std::scoped_lock lock(mutex_);
    std::erase_if(followed_, [&](const auto& entry) {
      if (entry.second.forecast.loop != loop) return false;
      for (const auto& arrival : arrivals_) {
        if (arrival->sender.loader == entry.first) dropped.push_back(std::move(arrival->copy));
      }
      return true;
    });
  }

 private:
  // A loader whose batches a loop is taking.
  struct Followed {
    Forecast forecast;
    int32_t last_pid;
    int32_t last_worker;
  };

  // Nobody says when a worker ends or a batch is dropped, so this thread also looks from time to time.
  void serve() {
    for (Clock::time_point next_tidying; !is_exiting(); std::this_thread::sleep_for(kListenersRest)) {
      socket_->wait(is_idle_ ? std::nullopt : std::optional(kTidyInterval));
      Dropped dropped;
      const std::scoped_lock lock(mutex_);
      if (is_exiting()) return;
      if (Clock::now() >= next_tidying) {
        drop_if(dropped, [](const Arrival& arrival) { return has_ended(arrival.pid) || is_gone(arrival); });
        std::erase_if(followed_, [](const auto& entry) { return has_ended(entry.second.last_pid); });
        next_tidying = Clock::now() + kTidyInterval;
      }
      admit_announced();
      start_copies(dropped);
      is_idle_ = arrivals_.empty() && followed_.empty();
    }
  }

  static bool is_gone(const Arrival& arrival) { return arrival.is_delivered && arrival.has_been_dropped(); }

  void admit_announced() {
    socket_->drain([this](std::string_view ticket, int pid) {
      const std::optional<Envelope> envelope = Envelope::take_from(ticket);
      if (envelope && envelope->pid == pid) admit(*envelope, ticket);
    });
  }

  std::shared_ptr<Arrival> admit(const Envelope& envelope, std::string_view ticket) {
    return arrivals_.emplace_back(
        std::make_shared<Arrival>(envelope.sender, envelope.pid, envelope.number, ++batches_, ticket));
  }

  std::shared_ptr<Arrival> find(uint64_t batch) const {
    const auto found =
        std::ranges::find_if(arrivals_, [batch](const auto& arrival) { return arrival->batch == batch; });
    return found != arrivals_.end() && (*found)->is_delivered ? *found : nullptr;
  }

  void drop_if(Dropped& dropped, c10::function_ref<bool(const Arrival&)> is_unwanted) {
    std::erase_if(arrivals_, [&](const auto& arrival) {
      if (!is_unwanted(*arrival)) return false;
      dropped.push_back(arrival);
      return true;
    });
  }

  void start_copies(Dropped& dropped) {
    for (const auto& [loader, followed] : followed_) {
      drop_if(dropped,
              [id = loader](const Arrival& arrival) { return arrival.sender.loader == id && is_gone(arrival); });
      const Forecast& forecast = followed.forecast;
      const auto pending = in_loaders_order(loader, followed.last_worker);
      size_t under_way =
          std::ranges::count_if(pending, [](const auto& entry) { return entry.second->copy != nullptr; });
      for (const auto& [turn, arrival] : pending) {
        if (under_way >= forecast.depth) break;
        if (arrival->copy) continue;
        arrival->copy = EarlyCopy::start(
            *forecast.lane, [weak = std::weak_ptr(arrival), casts = forecast.casts, snapshots = forecast.snapshots] {
              const std::shared_ptr<Arrival> alive = weak.lock();
              return alive ? alive->collect(*casts, snapshots) : EarlyCopy::Sources();
            });
        arrival->is_short_lived =
            !forecast.snapshots && std::ranges::all_of(*forecast.casts, [](auto cast) { return cast.has_value(); });
        ++under_way;
      }
    }
  }

  // A loader takes from its workers in turns. The key counts the turns from now.
  std::multimap<size_t, std::shared_ptr<Arrival>> in_loaders_order(uint64_t loader, int32_t last_worker) const {
    std::multimap<size_t, std::shared_ptr<Arrival>> pending;
    std::map<int32_t, size_t> rounds;
    for (const auto& arrival : arrivals_) {
      const Sender& sender = arrival->sender;
      if (sender.loader != loader) continue;
      const size_t in_round = (sender.worker - last_worker - 1 + sender.workers) % sender.workers;
      pending.emplace(rounds[sender.worker]++ * sender.workers + in_round, arrival);
    }
    return pending;
  }

  std::mutex mutex_;
  bool is_listening_ = false;
  std::atomic<bool> is_idle_{true};
  std::optional<AnnouncementSocket> socket_;
  uint64_t batches_ = 0;
  std::vector<std::shared_ptr<Arrival>> arrivals_;  // the oldest first
  std::map<uint64_t, Followed> followed_;
  const std::shared_ptr<Worker> listener_ = std::make_shared<Worker>(Worker::Settings{"ferry-inbox"});
};

}  // namespace

std::string announce(std::string_view ticket, Sender sender, int receiver) {
  static std::atomic<uint64_t> announced{0};
  const Envelope envelope{sender, getpid(), announced++};
  std::string message(reinterpret_cast<const char*>(&envelope), sizeof(envelope));
  send_announcement(message.append(ticket), receiver);
  return message;
}

void listen_for_announcements() { per_process<Inbox>().listen(); }

Delivery deliver(std::string_view ticket) {
  const std::optional<Envelope> envelope = Envelope::take_from(ticket);
  TORCH_CHECK(envelope, "The ticket of a batch from a DataLoader worker is cut short.");
  Delivery delivery = per_process<Inbox>().deliver(*envelope, ticket);
  if (delivery.batch != 0) {
    watch_pin_memory_thread(
        [](const at::Tensor& tensor, const at::Tensor& pinned) { per_process<Inbox>().note_pinned(tensor, pinned); });
  }
  return delivery;
}

void mark_exposed(uint64_t batch) { per_process<Inbox>().mark_exposed(batch); }

uint64_t batch_of_pinned(const at::Tensor& tensor) { return per_process<Inbox>().batch_of_pinned(tensor); }

std::shared_ptr<Arrival> take_arrival(uint64_t batch) { return per_process<Inbox>().take(batch); }

void copy_ahead_after(const Arrival& taken, Forecast forecast) {
  per_process<Inbox>().follow(taken, std::move(forecast));
}

void stop_copying_ahead(const void* loop) { per_process<Inbox>().stop_following(loop); }

}  // namespace ferry::core
