#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace ferry::sim {

struct Redirection {
  std::string_view symbol;
  void* replacement;
};

// How many libraries the process has loaded so far. It never falls.
uint64_t objects_ever_loaded();

// Makes every other loaded library call the replacements instead of these symbols, by patching its global offset table.
// Returns false, and does nothing, if no library was loaded since the last call.
bool redirect_calls(std::span<const Redirection> redirections);

}  // namespace ferry::sim
