// Chooses the units that stay in a faster memory. Nothing here touches a device.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace ferry::core {

struct Candidate {
  size_t bytes;
  double uses;  // how often a forward would move each of its bytes
  bool is_kept = false;
};

// Keeps more candidates, of at most `limit` bytes in all, and returns what is left of the limit. Those of at most
// `minor_bytes` come first, and then the most used. Those that are used less than `fewest_uses` are passed over.
//
// The order does not depend on the limit, so a larger limit never leaves more bytes to move.
size_t keep_most_used(std::span<Candidate> candidates, size_t limit, size_t minor_bytes = 0, double fewest_uses = 0);

}  // namespace ferry::core
