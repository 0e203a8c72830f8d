// How the checker sees the host touch pinned memory, whether through torch, NumPy or anything else.
//
// Note [Protected pages]
// The pages of a copy in flight are protected. An instruction that touches them faults, and the signal handler asks
// the checker whether it races. Three cases need more than that:
// - A page may also hold bytes that are free to use. The handler opens the page, single-steps the instruction, and
//   protects the page again. That needs x86-64; elsewhere the page stays open until its next copy.
// - A system call on a protected page fails with EFAULT instead of faulting. So read, write and similar functions are
//   redirected through the checker, which opens the pages for the call.
// - Lightning and pytest replace signal handlers. So sigaction is redirected too, and chains theirs behind ours.
// The handlers and redirections stay after a check has ended, since another thread may be halfway through a fault.
#pragma once

#include <csignal>

#include "sim/checker/host/page_guard.h"

namespace ferry::sim {

// Installs the handlers, and redirects the libraries loaded since the last call. Not under the machine's lock.
void catch_host_accesses();

void install_signal_handlers();
// Replaces sigaction. A handler for SIGSEGV or SIGTRAP is chained behind the checker's; other signals are unaffected.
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
