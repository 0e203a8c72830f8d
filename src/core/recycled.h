#pragma once

#include <cstddef>
#include <new>
#include <utility>

namespace ferry::core {

// A `Base` whose memory each thread reuses. A batch makes and frees tensors by the thousand, far more than malloc's own
// cache for a thread holds. `Base` has a virtual destructor, so torch frees one of these like any other.
template <class Base>
class Recycled final : public Base {
 public:
  using Base::Base;

  static void* operator new(size_t bytes) {
    Spares& mine = spares;
    if (mine.first == nullptr) return ::operator new(bytes);
    ++mine.room;
    return std::exchange(mine.first, mine.first->next);
  }

  static void operator delete(void* memory) {
    Spares& mine = spares;
    if (mine.room == 0) return ::operator delete(memory);
    if (mine.first == nullptr) {
      thread_local const Sweeper sweeper;
    }
    --mine.room;
    mine.first = ::new (memory) Spare{mine.first};
  }

 private:
#ifdef __SANITIZE_ADDRESS__
  static constexpr size_t kMostSpares = 0;  // reuse would hide a use after free
#else
  static constexpr size_t kMostSpares = 4096;  // about 1 MB
#endif

  struct Spare {
    Spare* next;
  };

  // It has no destructor, so a tensor that outlives the thread's other variables still finds it.
  struct Spares {
    Spare* first = nullptr;
    size_t room = kMostSpares;
  };

  struct Sweeper {
    ~Sweeper() {
      while (spares.first != nullptr) ::operator delete(std::exchange(spares.first, spares.first->next));
      spares.room = 0;
    }
  };

  static inline thread_local Spares spares;
};

}  // namespace ferry::core
