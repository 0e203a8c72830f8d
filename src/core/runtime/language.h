// What the engine needs from the language that calls it. The defaults serve C++, and the bindings install Python's.
#pragma once

#include <c10/util/FunctionRef.h>

#include <chrono>
#include <exception>
#include <functional>
#include <string>

namespace ferry::core {

using Clock = std::chrono::steady_clock;
inline constexpr Clock::time_point kNoDeadline = Clock::time_point::max();

// Each hook may take the language's lock, such as the GIL, so none is called under a mutex of the engine's.
struct LanguageHooks {
  // Runs `body` on a new, detached thread that may call the user's code.
  void (*start_thread)(const char* name, std::function<void()> body);
  // Throws if the user has pressed Ctrl-C.
  void (*check_interrupts)();
  // Throws `error`, with its type, and with `remark` added to its message.
  void (*throw_with_remark)(const std::exception_ptr& error, const std::string& remark);
  // Shows the error of a write that no caller is left to receive.
  void (*report)(const std::exception_ptr& error);
};

LanguageHooks& language();

// Calls `wait` with near deadlines until it returns true, and checks for Ctrl-C in between. False at `deadline`.
bool wait_interruptibly(c10::function_ref<bool(Clock::time_point)> wait, Clock::time_point deadline = kNoDeadline);

}  // namespace ferry::core
