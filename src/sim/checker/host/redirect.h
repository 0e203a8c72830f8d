#pragma once

#include <span>
#include <string_view>

namespace ferry::sim {

struct Redirection {
  std::string_view symbol;
  void* replacement;
};

// Points the calls that every loaded library but this one makes to these symbols at their replacements, by changing
// the libraries' offset tables. Returns false, having done nothing, if no library was loaded since the last call.
bool redirect_calls(std::span<const Redirection> redirections);

}  // namespace ferry::sim
