#pragma once

#include <cstddef>
#include <iterator>
#include <list>

namespace ferry::core {

// Calls `check` with the position of some items, oldest first, and it may erase that item. Most things that a program
// lets go of are new, so a long list has its newest checked each time, and the others in turns, unless `thoroughly`.
template <class Item, class Check>
void poll(std::list<Item>& items, bool thoroughly, Check check) {
  constexpr std::ptrdiff_t kNewest = 32;
  auto next = items.begin();
  if (!thoroughly && std::ssize(items) > 2 * kNewest) {
    const auto newest = std::prev(items.end(), kNewest);
    for (std::ptrdiff_t turn = 0; turn < kNewest; ++turn) {
      items.splice(newest, items, items.begin());
    }
    next = std::prev(newest, kNewest);
  }
  while (next != items.end()) check(next++);
}

}  // namespace ferry::core
