// What each thread keeps of freed tensors. A batch makes and frees them by the thousand, far more than malloc's own
// cache for a thread holds.
#pragma once

#include <array>
#include <memory>
#include <new>
#include <utility>

namespace ferry::core {

// A stack of `T` for each thread. A `T` that is default-constructed or moved from owns nothing.
template <class T>
class FreeList {
 public:
  // An empty `T` if there is none.
  static T take() {
    Stack* mine = stack;
    return mine == nullptr || mine->size == 0 ? T() : std::move(mine->items[--mine->size]);
  }

  // Takes `item` over if there is room.
  static void keep(T& item) {
    Stack* mine = stack != nullptr ? stack : open();
    if (mine != nullptr && mine->size < kMostSpares) mine->items[mine->size++] = std::move(item);
  }

 private:
  static constexpr size_t kMostSpares = 4096;  // of tensors, about 1 MB

  struct Stack {
    size_t size = 0;
    std::array<T, kMostSpares> items;
  };

  struct Sweeper {
    ~Sweeper() { delete std::exchange(stack, nullptr); }
  };

  // Null once the thread is ending, since a tensor may outlive the thread's other variables.
  static Stack* open() {
    thread_local bool opened = false;
    if (std::exchange(opened, true)) return nullptr;
    thread_local const Sweeper sweeper;
    return stack = new (std::nothrow) Stack;
  }

  static inline thread_local Stack* stack = nullptr;
};

// Has each thread reuse the memory of `Self`, a final class. Torch frees one like any other, by its virtual destructor.
template <class Self>
class Recycled {
 public:
#ifndef __SANITIZE_ADDRESS__  // reuse would hide a use after free
  static void* operator new(size_t bytes) {
    Memory spare = FreeList<Memory>::take();
    return spare ? spare.release() : ::operator new(bytes);
  }

  static void operator delete(void* memory) {
    Memory freed(memory);
    FreeList<Memory>::keep(freed);
  }
#endif

 private:
  friend Self;
  Recycled() = default;

  struct Free {
    void operator()(void* memory) const { ::operator delete(memory); }
  };
  using Memory = std::unique_ptr<void, Free>;
};

}  // namespace ferry::core
