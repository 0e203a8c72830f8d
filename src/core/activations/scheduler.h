#pragma once

#include <algorithm>
#include <atomic>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <thread>
#include <unordered_map>
#include <utility>

#include "core/activations/saved_storage.h"

namespace ferry::core {

// The most bytes of activations that stay on a device. Without one, as many stay as the copies need to overlap.
using ActivationBudget = std::optional<size_t>;

// Estimates how much one layer saves, without knowing the model. A save looks the same in each layer: it has the same
// size, and comes as many autograd nodes after the save before it. So a layer is the longest gap between two alike.
class LayerMeter {
 public:
  void add(size_t bytes) { total_ += bytes; }
  void note_save(uint64_t new_nodes, size_t bytes) {
    size_t& previous = total_at_.try_emplace({new_nodes, bytes}, total_).first->second;
    layer_bytes_ = std::max(layer_bytes_, total_ - std::exchange(previous, total_));
  }
  void end_forward() { total_at_.clear(); }
  size_t layer_bytes() const { return layer_bytes_; }

 private:
  size_t total_ = 0;
  std::map<std::pair<uint64_t, size_t>, size_t> total_at_;
  size_t layer_bytes_ = 0;
};

// Decides when the storages that autograd has saved on one device leave it and come back. There is one per device, so
// that several forwards share a budget and a backward reads ahead from one into the next. Its methods may take the GIL
// under their mutex, so the caller must not hold it.
//
// Note [Leaving once unshared]
// A storage that the program still holds may be written without autograd's knowledge: through `data`, through
// `unsafe_chunk`, or by a kernel that fills a buffer after it was saved. A copy that began at the save would miss that
// write, and would free nothing yet. So a storage is *in use* until no tensor is left on it, and only then *idle*. Only
// idle storages count against the budget, and leave. That also keeps weights on the device under any disguise.
//
// Note [Streams of the forward]
// Another stream than the one that saved a storage may still be writing or reading it when it becomes idle. A plain run
// allows that, since its graph keeps the memory. So a download counts each stream that has run an operator in the
// forward as a user of the storage.
class ActivationScheduler {
 public:
  using SaveId = uint64_t;

  static ActivationScheduler& of(Lane& lane);
  // Those that `of` has made.
  static std::vector<ActivationScheduler*> all();

  explicit ActivationScheduler(Lane& lane) : lane(lane), pool_(lane) {}

  // Comes before each save, also of a tensor that stays, for which `saved_bytes` is 0. Starts the downloads of storages
  // that have become idle, and frees the oldest until the rest fit `budget`.
  void advance_forward(ActivationBudget budget, size_t saved_bytes);
  // Takes a share in `storage` until `release`.
  SaveId save(const c10::Storage& storage);
  // Frees idle storages until the rest fit the budget.
  void end_forward();
  // Returns the saved bytes, ready on the current stream, and starts the uploads of those that were saved before them.
  c10::Storage load(SaveId id);
  void release(SaveId id);
  // Says that the program has run an operator on `stream`: Note [Streams of the forward].
  void note_stream(c10::Stream stream);

  Lane& lane;

 private:
  class Lock;
  struct Entry;
  using Entries = std::list<Entry*>;

  // One tensor that autograd has saved.
  struct Save {
    std::shared_ptr<Entry> entry;
    uint64_t node;         // counts the nodes that save, which the backward runs in reverse
    uint64_t read_in = 0;  // a value of `visit_`
  };

  // One storage, however often it was saved.
  struct Entry : SavedStorage {
    using SavedStorage::SavedStorage;

    std::map<SaveId, const Save*> saves;
    Entries* list = nullptr;  // `in_use_` or `idle_`, while it is on the device
    Entries::iterator position;
    bool was_idle = false;
    bool was_read = false;   // since it was last idle
    bool is_wanted = false;  // during `look_ahead`
  };

  size_t estimate_window() const;
  // The most bytes of idle storages.
  size_t limit() const { return budget_.value_or(window_); }
  size_t bytes_for_copies() const;
  bool has_reads_ahead(const Entry& entry) const;
  bool is_ahead(const Save& save) const;

  void move_to(Entries* list, Entry& entry);
  void collect_idle(bool in_backward, bool thoroughly = false);
  void download(Entry& entry);
  void drop(Entry& entry);
  void evict(Entry& entry);
  void trim_after_backward();
  void evict_oldest_beyond(size_t bytes);
  bool make_room(size_t bytes, bool may_download);
  void look_ahead(SaveId from);
  void forget(SaveId id);

  std::mutex mutex_;
  std::atomic<std::thread::id> locked_by_;
  std::vector<SaveId> to_forget_;  // released by Python code that ran under the mutex
  std::mutex streams_mutex_;
  std::vector<c10::Stream> streams_;  // of this step
  ActivationPool pool_;
  std::map<SaveId, Save> saves_;
  SaveId next_id_ = 0;

  size_t entry_count_ = 0;
  Entries in_use_;
  Entries idle_;  // in the order in which they became idle
  size_t idle_bytes_ = 0;
  size_t unsent_bytes_ = 0;  // of the idle ones, those without a copy on the host
  // The entries that a further save may join. Each holds its storage, so the address is not reused meanwhile.
  std::unordered_map<const c10::StorageImpl*, std::weak_ptr<Entry>> unsent_;
  // Released, and yet to be dropped. A graph's capture can neither wait for a copy nor keep a `record_stream`, so those
  // that are released during one stay until the next release outside it.
  std::vector<std::shared_ptr<Entry>> parked_;
  std::vector<c10::Storage> to_free_;  // once the mutex is released

  ActivationBudget budget_;                      // of the latest forward
  size_t window_ = 0;                            // from `estimate_window`
  std::multiset<size_t, std::greater<>> sizes_;  // of the entries that have been idle
  LayerMeter layers_;
  bool starts_step_ = false;  // the next save is the first of a step: a forward and its backward

  int trimmed_after_ = -1;  // the backward at whose end the budget is restored
  uint64_t newest_node_ = 0;
  uint64_t newest_sequence_number_ = 0;   // autograd's, for that node
  std::optional<uint64_t> running_node_;  // the last one that loaded, until a save outside of a backward
  uint64_t visit_ = 0;                    // counts the changes of `running_node_`
};

}  // namespace ferry::core
