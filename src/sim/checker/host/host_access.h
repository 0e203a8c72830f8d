// How the checker sees the host touch pinned memory, whether through torch, NumPy or anything else.
//
// Note [Protected pages]
// The pages of a copy in flight are protected, so an instruction that touches them faults and the handler asks the
// checker. Three things would break a program under that scheme alone:
// - A page may also hold bytes that are free to use. The handler lets such an instruction run with the page open, and
//   closes it again on the trap after it. That needs x86-64; elsewhere the page stays open until its next copy.
// - A system call on a protected page fails with EFAULT instead of faulting. So read, write and their kin are
//   redirected through the checker, which opens the pages for the call.
// - Lightning and pytest replace signal handlers. So sigaction is redirected too: theirs are chained behind ours.
// All of it stays in place after the first check, since another thread may be halfway through a fault.
#pragma once

#include <csignal>

#include "sim/checker/host/page_guard.h"

namespace ferry::sim {

// Installs the handlers, and redirects the libraries loaded since the last call. Not under the machine's lock.
void catch_host_accesses();

void install_signal_handlers();
// sigaction, but for the two signals that the checker needs it sets the handler behind the checker's.
int chain_sigaction(int signal, const struct sigaction* action, struct sigaction* previous) noexcept;

// Checks an access whose range is known, and keeps its pages open while it lives.
class OpenAccess {
 public:
  OpenAccess(const void* data, size_t size, bool writes);
  OpenAccess(const OpenAccess&) = delete;
  OpenAccess& operator=(const OpenAccess&) = delete;
  ~OpenAccess();

 private:
  Bytes opened_;
};

}  // namespace ferry::sim
