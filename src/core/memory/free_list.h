// Reuse of the small objects that make up a tensor. A batch makes and frees them by the thousand, which is far more
// than malloc's own cache for a thread holds.
#pragma once

#include <array>
#include <memory>
#include <new>
#include <utility>

namespace ferry::core {

inline constexpr size_t kMostSpares = 4096;  // per list; of tensors, about 1 MB

// A stack of spare `T`s for each thread and each `Tag`. A default-constructed or moved-from `T` must own nothing.
template <class T, class Tag = void>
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
  struct Stack {
    size_t size = 0;
    std::array<T, kMostSpares> items;
  };

  struct Sweeper {
    ~Sweeper() { delete std::exchange(stack, nullptr); }
  };

  // Makes the thread's stack. Null if it has been destroyed: a tensor may be freed after the thread's variables.
  static Stack* open() {
    thread_local bool opened = false;
    if (std::exchange(opened, true)) return nullptr;
    thread_local const Sweeper sweeper;
    return stack = new (std::nothrow) Stack;
  }

  static inline thread_local Stack* stack = nullptr;
};

// A base for a final class `Self` whose objects come from a free list. Torch deletes them through their virtual
// destructor, which returns them there. Without it, a packed upload of hundreds of tensors takes 14 to 16% more host
// time.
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
