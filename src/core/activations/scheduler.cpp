#include "core/activations/scheduler.h"

#include <ATen/SequenceNumber.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/engine.h>

#include <algorithm>

#include "core/activations/polling.h"

namespace ferry::core {
namespace {

// A longer pattern of saves is likelier to be a whole forward than a layer.
constexpr size_t kMostStoragesPerLayer = 12;
// A backward reads ahead no further, so that the cost of a load does not grow with the graph.
constexpr size_t kMostSavesAhead = 256;

struct ActivationSchedulers {
  std::mutex mutex;
  std::map<const Lane*, ActivationScheduler> of_lane;
};

}  // namespace

// A storage that Python has seen may run Python code as it dies, which may release a save. So it dies after the unlock.
class ActivationScheduler::Lock {
 public:
  explicit Lock(ActivationScheduler& scheduler)
      : scheduler_(scheduler), device_(scheduler.lane), lock_(scheduler.mutex_) {
    scheduler_.locked_by_ = std::this_thread::get_id();
  }
  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;
  ~Lock() {
    to_free_.swap(scheduler_.to_free_);
    scheduler_.locked_by_ = std::thread::id();
  }

 private:
  ActivationScheduler& scheduler_;
  LaneGuard device_;
  std::vector<c10::Storage> to_free_;
  NoDispatchModesGuard no_modes_;
  std::scoped_lock<std::mutex> lock_;
};

ActivationScheduler& ActivationScheduler::of(Lane& lane) {
  auto& schedulers = per_process<ActivationSchedulers>();
  const std::scoped_lock lock(schedulers.mutex);
  return schedulers.of_lane.try_emplace(&lane, lane).first->second;
}

std::vector<ActivationScheduler*> ActivationScheduler::all() {
  auto& schedulers = per_process<ActivationSchedulers>();
  const std::scoped_lock lock(schedulers.mutex);
  std::vector<ActivationScheduler*> all;
  all.reserve(schedulers.of_lane.size());
  for (auto& [lane, scheduler] : schedulers.of_lane) all.push_back(&scheduler);
  return all;
}

// The bytes that must be under way for copies to overlap compute: one layer's, since its compute may all lie at one
// point. The largest storage gets room of its own, since it is often the logits and unlike any other.
size_t ActivationScheduler::estimate_window() const {
  if (sizes_.size() < 2) return sizes_.empty() ? 0 : *sizes_.begin();
  const size_t usual = *std::next(sizes_.begin());
  return *sizes_.begin() - usual + std::clamp(layers_.layer_bytes(), usual, kMostStoragesPerLayer * usual);
}

// The part of the limit that is kept for copies under way. The rest holds the newest storages, which never travel.
size_t ActivationScheduler::bytes_for_copies() const { return std::min(limit(), std::max(2 * window_, limit() / 4)); }

// Whether the running backward has yet to read the save.
bool ActivationScheduler::is_ahead(const Save& save) const {
  if (!running_node_) return false;
  return save.node < *running_node_ || (save.node == *running_node_ && save.read_in != visit_);
}

bool ActivationScheduler::has_reads_ahead(const Entry& entry) const {
  for (const auto& [id, save] : entry.saves) {
    if (!running_node_ || save->node > *running_node_) break;
    if (is_ahead(*save)) return true;
  }
  return false;
}

void ActivationScheduler::move_to(Entries* list, Entry& entry) {
  const size_t unsent = entry.is_on_host() ? 0 : entry.bytes();
  if (entry.list == &idle_) {
    idle_bytes_ -= entry.bytes();
    unsent_bytes_ -= unsent;
  }
  if (entry.list != nullptr) entry.list->erase(entry.position);
  entry.list = list;
  if (list != nullptr) entry.position = list->insert(list->end(), &entry);
  if (list != &idle_) return;
  idle_bytes_ += entry.bytes();
  unsent_bytes_ += unsent;
  entry.was_read = false;
  if (std::exchange(entry.was_idle, true)) return;
  sizes_.insert(entry.bytes());
  layers_.add(entry.bytes());
}

// Note [Leaving once unshared]. In a backward, a storage stays in use from its first read to its last, so that it
// travels once.
void ActivationScheduler::collect_idle(bool in_backward, bool thoroughly) {
  poll(in_use_, thoroughly, [&](Entries::iterator position) {
    Entry& entry = **position;
    if (in_backward && entry.was_read && has_reads_ahead(entry)) return;
    if (entry.is_intact() && is_sole_owner(entry.on_device())) move_to(&idle_, entry);
  });
}

void ActivationScheduler::download(Entry& entry) {
  if (entry.is_on_host()) return;
  {
    const std::scoped_lock lock(streams_mutex_);
    for (const c10::Stream stream : streams_) entry.add_user(stream);
  }
  entry.download();
  unsent_.erase(entry.on_device().unsafeGetStorageImpl());
  if (entry.list == &idle_) unsent_bytes_ -= entry.bytes();
}

void ActivationScheduler::drop(Entry& entry) {
  c10::Storage memory = entry.drop();
  move_to(nullptr, entry);
  if (memory.use_count() > 1) to_free_.push_back(std::move(memory));
}

void ActivationScheduler::evict(Entry& entry) {
  download(entry);
  drop(entry);
}

void ActivationScheduler::evict_oldest_beyond(size_t bytes) {
  while (idle_bytes_ > bytes) evict(*idle_.front());
}

ActivationScheduler::SaveId ActivationScheduler::save(const c10::Storage& storage) {
  const Lock lock(*this);
  if (std::exchange(starts_step_, false)) pool_.begin_step();
  std::weak_ptr<Entry>& known = unsent_[storage.unsafeGetStorageImpl()];
  std::shared_ptr<Entry> entry = known.lock();
  if (!entry) {
    known = entry = std::make_shared<Entry>(lane, pool_, storage);
    ++entry_count_;
  }
  entry->use();
  move_to(&in_use_, *entry);
  entry->saves.emplace(next_id_, &saves_.emplace(next_id_, Save{entry, newest_node_}).first->second);
  return next_id_++;
}

void ActivationScheduler::advance_forward(ActivationBudget budget, size_t saved_bytes) {
  const Lock lock(*this);
  const bool in_backward = is_in_backward();  // one that creates a graph saves too, and that is no new step
  if (!in_backward && (std::exchange(running_node_, std::nullopt) || saves_.empty())) {
    starts_step_ = true;
    layers_ = {};
    const std::scoped_lock streams_lock(streams_mutex_);
    if (saves_.empty()) streams_.clear();
  }
  const uint64_t sequence_number = at::sequence_number::peek();
  const uint64_t new_nodes = sequence_number - std::exchange(newest_sequence_number_, sequence_number);
  if (new_nodes > 0) ++newest_node_;

  budget_ = budget;
  collect_idle(in_backward);
  layers_.note_save(new_nodes, saved_bytes);
  window_ = estimate_window();
  for (auto oldest = idle_.begin(); unsent_bytes_ > limit() - bytes_for_copies(); ++oldest) download(**oldest);
  evict_oldest_beyond(limit());
}

// No download starts ahead of need here. The backward begins with these storages, and could not free them meanwhile.
void ActivationScheduler::end_forward() {
  const Lock lock(*this);
  collect_idle(/*in_backward=*/false, /*thoroughly=*/true);
  layers_.end_forward();
  window_ = estimate_window();
  // Without a budget the newest does not count, since the backward will read it first.
  evict_oldest_beyond(limit() + (budget_ || idle_.empty() ? 0 : idle_.back()->bytes()));
}

// The storages that a retained graph's backward reads last can leave only once it has ended.
void ActivationScheduler::trim_after_backward() {
  const int backward = torch::autograd::get_current_graph_task_id();
  if (backward < 0 || std::exchange(trimmed_after_, backward) == backward) return;
  torch::autograd::Engine::get_default_engine().queue_callback([this] {
    const Lock lock(*this);
    collect_idle(/*in_backward=*/false, /*thoroughly=*/true);
    evict_oldest_beyond(limit());
  });
}

c10::Storage ActivationScheduler::load(SaveId id) {
  // A graph would keep the address even of a storage that is on the device now, and a later forward may evict it.
  TORCH_CHECK(!lane.is_capturing(),
              "A graph cannot capture a backward whose activations were offloaded. Capture the forward too, or run it "
              "outside of offload_activations.");
  const Lock lock(*this);
  Save& save = saves_.at(id);
  Entry& entry = *save.entry;
  if (std::exchange(running_node_, save.node) != save.node) ++visit_;
  if (!entry.on_device()) entry.upload();
  move_to(&in_use_, entry);
  entry.use();
  entry.was_read = true;
  save.read_in = visit_;
  c10::Storage storage = entry.on_device();
  if (!is_in_final_backward()) {
    entry.forget_host_copy();  // this backward may write to it, and the next must see that
    trim_after_backward();
  } else if (!entry.is_original() && !has_reads_ahead(entry)) {
    drop(entry);
  }
  look_ahead(id);
  return storage;
}

// Frees idle storages that are not wanted until `bytes` more fit. Those that are on the host already go first.
bool ActivationScheduler::make_room(size_t bytes, bool may_download) {
  const auto fits = [&] { return idle_bytes_ + bytes <= limit(); };
  const auto evict_unwanted = [&](bool on_host) {
    for (auto next = idle_.begin(); next != idle_.end() && !fits();) {
      Entry& entry = **next++;
      if (!entry.is_wanted && entry.is_on_host() == on_host) evict(entry);
    }
  };
  if (idle_bytes_ > unsent_bytes_) evict_unwanted(/*on_host=*/true);
  if (may_download) evict_unwanted(/*on_host=*/false);
  return fits();
}

// The storages that the backward reads next are wanted on the device, as many as fit the limit.
void ActivationScheduler::look_ahead(SaveId from) {
  collect_idle(/*in_backward=*/true);
  window_ = std::max(window_, estimate_window());  // the estimate falls as the backward releases storages
  if (in_use_.size() + idle_.size() == entry_count_ && idle_bytes_ <= limit()) return;  // nothing has to travel

  std::vector<Entry*> wanted;
  const auto unmark = c10::make_scope_exit([&] {
    for (Entry* entry : wanted) entry->is_wanted = false;
  });
  auto save = saves_.find(from);
  while (save != saves_.end() && save->second.node == running_node_) ++save;
  for (size_t room = limit(), passed = 0; save != saves_.begin() && passed < kMostSavesAhead; ++passed) {
    Entry& entry = *(--save)->second.entry;
    if (!is_ahead(save->second) || entry.is_wanted || entry.list == &in_use_) continue;
    if (entry.bytes() > room) break;
    room -= entry.bytes();
    wanted.emplace_back(&entry)->is_wanted = true;
  }

  make_room(0, /*may_download=*/true);
  size_t distance = 0;
  for (Entry* entry : wanted) {
    distance += entry->bytes();
    if (entry->on_device()) continue;
    if (!make_room(entry->bytes(), /*may_download=*/distance <= bytes_for_copies())) return;
    try {
      entry->upload();
    } catch (const std::exception& error) {
      if (is_out_of_memory(error)) return;  // it may fit by the time that it is needed
      throw;
    }
    move_to(&idle_, *entry);
  }
}

void ActivationScheduler::release(SaveId id) {
  // An allocation that fails calls Python's out-of-memory observers, and a garbage collection there may free a graph.
  if (locked_by_ == std::this_thread::get_id()) return to_forget_.push_back(id);
  const bool is_capturing = lane.is_capturing();
  const Lock lock(*this);
  forget(id);
  for (const SaveId earlier : std::exchange(to_forget_, {})) forget(earlier);
  for (; !is_capturing && !parked_.empty(); parked_.pop_back()) drop(*parked_.back());
}

void ActivationScheduler::note_stream(c10::Stream stream) {
  if (stream == lane.activation_stream || stream == lane.weight_stream || Lane::is_transfer_stream(stream)) return;
  {
    const std::scoped_lock lock(streams_mutex_);
    if (std::ranges::count(streams_, stream) > 0) return;
  }
  if (lane.is_capturing()) return;
  const std::scoped_lock lock(streams_mutex_);
  streams_.push_back(stream);
}

void ActivationScheduler::forget(SaveId id) {
  const auto save = saves_.find(id);
  Entry& entry = *save->second.entry;
  if (entry.saves.size() == 1) {
    if (!entry.is_on_host()) unsent_.erase(entry.on_device().unsafeGetStorageImpl());
    if (entry.on_device()) parked_.push_back(save->second.entry);
    move_to(nullptr, entry);
    if (entry.was_idle) sizes_.erase(sizes_.find(entry.bytes()));
    --entry_count_;
  }
  entry.saves.erase(id);
  saves_.erase(save);
}

}  // namespace ferry::core
