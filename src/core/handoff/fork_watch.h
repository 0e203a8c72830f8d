// Tells whether this process has forked during some time, and whether those children may still read what they
// inherited.
#pragma once

#include <compare>

namespace ferry::core {

// The forks of this process with the numbers [first, end).
struct Forks {
  unsigned first;
  unsigned end;

  bool empty() const { return first == end; }
  auto operator<=>(const Forks&) const = default;
};

// Watches the forks that happen during its life.
class ForkWatch {
 public:
  ForkWatch();
  ForkWatch(const ForkWatch&) = delete;
  ForkWatch& operator=(const ForkWatch&) = delete;
  ~ForkWatch();

  Forks forks() const;

 private:
  unsigned first_;
};

// Whether the children of watched `forks`, and their own children, have all ended or called exec. False if the system
// does not say.
bool children_have_ended(Forks forks);

}  // namespace ferry::core
