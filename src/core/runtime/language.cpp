#include "core/runtime/language.h"

#include <c10/util/Exception.h>

#include <cstdio>
#include <thread>

namespace ferry::core {
namespace {

constexpr std::chrono::milliseconds kInterruptInterval{50};

void start_native_thread(const char* /*name*/, std::function<void()> body) { std::thread(std::move(body)).detach(); }

// Only a c10::Error can take more text, so for any other type the remark is a warning.
void add_context_and_throw(const std::exception_ptr& error, const std::string& remark) {
  try {
    std::rethrow_exception(error);
  } catch (c10::Error& caught) {
    caught.add_context(remark);
    throw;
  } catch (...) {
    TORCH_WARN("ferry: ", remark);
    throw;
  }
}

void print_error(const std::exception_ptr& error) {
  std::fprintf(stderr, "ferry: a background write failed: %s\n", [&error] {
    try {
      std::rethrow_exception(error);
    } catch (const std::exception& caught) {
      return caught.what();
    } catch (...) {
      return "it threw something other than a std::exception";
    }
  }());
}

}  // namespace

LanguageHooks& language() {
  static LanguageHooks hooks{start_native_thread, [] {}, add_context_and_throw, print_error};
  return hooks;
}

bool wait_interruptibly(c10::function_ref<bool(Clock::time_point)> wait, Clock::time_point deadline) {
  while (!wait(std::min(deadline, Clock::now() + kInterruptInterval))) {
    language().check_interrupts();
    if (Clock::now() >= deadline) return false;
  }
  return true;
}

}  // namespace ferry::core
