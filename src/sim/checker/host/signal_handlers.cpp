// The signal handlers of Note [Protected pages].
#include <c10/util/ScopeExit.h>
#include <ucontext.h>

#include <array>
#include <bit>
#include <cerrno>

#include "sim/checker/checker.h"
#include "sim/checker/host/host_access.h"

namespace ferry::sim {
namespace {

std::array<struct sigaction, 2> chained_actions;
struct sigaction& chained_action(int signal) { return chained_actions[signal == SIGSEGV ? 0 : 1]; }

// The addresses whose pages are open for the instruction that this thread is stepping over. A gather has up to 16.
struct Step {
  std::array<const std::byte*, 32> addresses;
  size_t count;
};
thread_local Step current_step;

auto keep_errno() {
  return c10::make_scope_exit([saved = errno] { errno = saved; });
}

PageGuard* guard_at(Machine& machine, const MemoryBlock* block) {
  Checker* checker = active_checker(machine);
  return checker != nullptr && block != nullptr ? checker->guard(*block) : nullptr;
}

void conceal_range(Bytes range) {
  const Locked machine;
  if (PageGuard* guard = guard_at(*machine, machine->find(range.data()).get())) guard->conceal(range);
}

#ifdef __x86_64__
constexpr bool kCanStep = true;
constexpr uint64_t kTrapFlag = 0x100, kDirectionFlag = 0x400, kWriteFault = 2;

uint64_t read_register(const ucontext_t& context, int name) { return context.uc_mcontext.gregs[name]; }

bool fault_is_write(const ucontext_t& context, bool /*readable*/) {
  return (read_register(context, REG_ERR) & kWriteFault) != 0;
}

void set_stepping(ucontext_t& context, bool on) {
  const uint64_t flags = read_register(context, REG_EFL);
  context.uc_mcontext.gregs[REG_EFL] = static_cast<greg_t>(on ? flags | kTrapFlag : flags & ~kTrapFlag);
}

// memcpy and memset use `rep movsb` and `rep stosb`, which would trap after every byte. This carries one out whole.
bool finish_string_instruction(ucontext_t& context) {
  greg_t* registers = context.uc_mcontext.gregs;
  const auto pointer = [&](int name) { return std::bit_cast<unsigned char*>(registers[name]); };
  const unsigned char* code = pointer(REG_RIP);
  const bool backwards = (read_register(context, REG_EFL) & kDirectionFlag) != 0;
  if (code[0] != 0xF3 || (code[1] != 0xA4 && code[1] != 0xAA) || backwards) return false;
  const bool copies = code[1] == 0xA4;
  const auto size = static_cast<size_t>(registers[REG_RCX]);
  const OpenAccess source(pointer(REG_RSI), copies ? size : 0, false), target(pointer(REG_RDI), size, true);
  asm volatile("test %[copies], %[copies]; jz 1f; rep movsb; jmp 2f; 1: rep stosb; 2:"
               : "+D"(registers[REG_RDI]), "+S"(registers[REG_RSI]), "+c"(registers[REG_RCX])
               : "a"(registers[REG_RAX]), [copies] "r"(static_cast<int>(copies))
               : "memory", "cc");
  registers[REG_RIP] += 2;
  return true;
}
#else
constexpr bool kCanStep = false;
bool fault_is_write(const ucontext_t& /*context*/, bool readable) { return readable; }
void set_stepping(ucontext_t& /*context*/, bool /*on*/) {}
bool finish_string_instruction(ucontext_t& /*context*/) { return false; }
#endif

bool is_pinned_address(const std::byte* address) {
  const Locked machine;
  const auto block = machine->find(address);
  return block && block->pinned();
}

// True if the fault was the checker's doing, and the instruction may be tried again.
bool handle_fault(std::byte* address, ucontext_t& context) {
  if (in_bad_fork() || this_thread().locks > 0 || !is_pinned_address(address)) return false;
  if (finish_string_instruction(context)) return true;

  const Locked machine;
  const auto block = machine->find(address);
  PageGuard* guard = guard_at(*machine, block.get());
  if (guard == nullptr) return true;  // Another thread has lifted the protection meanwhile.
  const ByteAccess access{{address, 1}, fault_is_write(context, guard->readable(address))};
  const Verdict verdict = active_checker(*machine)->check_host(*block, access);
  if (verdict == Verdict::kRaced) return true;
  if (verdict == Verdict::kHarmless && kCanStep && current_step.count < current_step.addresses.size() &&
      guard->tolerate(address)) {
    guard->expose(access);
    current_step.addresses[current_step.count++] = address;
    set_stepping(context, true);
  } else {
    guard->give_up(address);
  }
  return true;
}

bool handle_trap(ucontext_t& context) {
  if (current_step.count == 0) return false;
  while (current_step.count > 0) conceal_range({current_step.addresses[--current_step.count], 1});
  set_stepping(context, false);
  return true;
}

void pass_on(int signal, siginfo_t* info, void* context) {
  const struct sigaction action = chained_action(signal);
  const bool was_sent = info->si_code <= 0;
  if (action.sa_handler == SIG_IGN && was_sent) return;
  if (action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN) {
    std::signal(signal, SIG_DFL);
    if (was_sent || signal == SIGTRAP) std::raise(signal);  // A faulting instruction faults again by itself.
  } else if ((static_cast<unsigned>(action.sa_flags) & unsigned{SA_SIGINFO}) != 0) {
    action.sa_sigaction(signal, info, context);
  } else {
    action.sa_handler(signal);
  }
}

// It may allocate and lock: the signals that it handles come from accesses to pinned memory, which neither malloc nor
// a holder of the machine's lock makes.
void on_signal(int signal, siginfo_t* info, void* context) {
  const auto keep = keep_errno();
  auto& state = *static_cast<ucontext_t*>(context);
  const bool handled =
      signal == SIGTRAP ? handle_trap(state)
                        : info->si_code == SEGV_ACCERR && handle_fault(static_cast<std::byte*>(info->si_addr), state);
  if (!handled) pass_on(signal, info, context);
}

}  // namespace

void install_signal_handlers() {
  struct sigaction action = {};
  action.sa_sigaction = on_signal;
  action.sa_flags = SA_SIGINFO | SA_NODEFER;
  for (const int signal : {SIGSEGV, SIGTRAP}) {
    struct sigaction previous = {};
    sigaction(signal, &action, &previous);
    if (previous.sa_sigaction != on_signal) chained_action(signal) = previous;
  }
}

int chain_sigaction(int signal, const struct sigaction* action, struct sigaction* previous) noexcept {
  if (signal != SIGSEGV && signal != SIGTRAP) return sigaction(signal, action, previous);
  const struct sigaction old = chained_action(signal);
  if (action != nullptr && action->sa_sigaction != on_signal) chained_action(signal) = *action;
  if (previous != nullptr) *previous = old;
  return 0;
}

OpenAccess::OpenAccess(const void* data, size_t size, bool writes) {
  // A signal handler may write to a file while its thread holds the lock.
  if (size == 0 || !PageGuard::any() || in_bad_fork() || this_thread().locks > 0) return;
  const Locked machine;
  const auto block = machine->find(data);
  PageGuard* guard = guard_at(*machine, block.get());
  if (guard == nullptr) return;
  const auto* start = static_cast<const std::byte*>(data);
  opened_ = {start, std::min<size_t>(size, block->data + block->capacity - start)};
  guard->expose({opened_, writes});
  active_checker(*machine)->check_host(*block, {opened_, writes});
}

OpenAccess::~OpenAccess() {
  if (opened_.empty()) return;
  const auto keep = keep_errno();
  conceal_range(opened_);
}

}  // namespace ferry::sim
