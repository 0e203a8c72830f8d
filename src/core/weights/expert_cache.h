// Keeps a layer's most used experts on the device.
//
// Note [The cache needs no events]
// No kernel of the model reads the cache. A load copies its hits from there into the slot, and new experts from the
// slot into the cache. All of that is on the weight stream, in order.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

namespace ferry::core {

// Decides which expert lies in which entry. It ranks them by their uses, each of which fades with time. So an expert
// that one long prompt touches does not displace those that every token uses.
class ExpertCache {
 public:
  using Expert = uint64_t;

  explicit ExpertCache(size_t capacity) : entries_(capacity) {}

  size_t capacity() const { return entries_.size(); }
  // The expert's entry, unless that holds another revision of it.
  std::optional<size_t> find(Expert expert, uint64_t revision) const;
  // Counts one call's use of these experts.
  void count(std::span<const Expert> experts);
  // Empties an entry for the expert and returns it, unless all hold experts that rank as high.
  std::optional<size_t> make_room(Expert expert, bool may_displace);
  // Call it once the copy into the entry is queued.
  void enter(size_t entry, Expert expert, uint64_t revision);

 private:
  struct Entry {
    std::optional<Expert> expert;
    std::optional<uint64_t> revision;  // none until its values are there
  };
  struct Record {
    double rank = 0;
    std::optional<size_t> entry;
  };

  std::vector<Entry> entries_;
  std::unordered_map<Expert, Record> records_;
  double weight_ = 1;  // of the next use. Raising it fades all earlier ones at once.
};

}  // namespace ferry::core
