// What a batch is in C++: a copyable value in which tensors can be found.
#pragma once

#include <ferry/detail/inspect.h>

#include <string_view>
#include <variant>

namespace ferry {

// Visits the tensors of a batch. To have it enter a type of your own, define in that type's namespace
//   void ferry_parts(MyBatch& batch, ferry::Parts& parts) { parts("image", batch.image); parts(batch.boxes); }
// A type whose tensors it cannot reach does not compile, and one that it cannot see into gets a warning.
class Parts {
 public:
  template <class T>
  void operator()(T& part) {
    using enum detail::Flaw;
    constexpr detail::Flaw flaw = detail::flaw<T>();
    static_assert(flaw != Const, "A const tensor cannot be replaced. Drop the const, or use a vector for a set.");
    static_assert(flaw != Shared,
                  "A copy of this type shares its tensors with the original. Use a std::vector for a view, "
                  "std::make_tuple for references, an IValue for a c10::List or c10::Dict, and a module's own `to`.");
    static_assert(flaw != Unlisted,
                  "ferry cannot reach every tensor in this type. Define ferry_parts for it, and hold tensors by "
                  "value and not through a pointer. Move a module with its own `to`.");
    if constexpr (flaw == Opaque) {
      TORCH_WARN_ONCE("ferry cannot see into ", c10::demangle_type<T>(), ", so a tensor there may not be moved. ",
                      "Define ferry_parts for this type, with an empty body if it holds no tensors.");
    }
    if constexpr (detail::Described<T>) {
      ferry_parts(part, *this);
    } else if constexpr (detail::holds<T>() != detail::Holds::Nothing && (flaw == None || flaw == Opaque)) {
      add_items(part);
    }
  }

  // Visits a part under a key, which `skip_keys` and `dtype_by_key` can name.
  template <class T>
  void operator()(std::string_view key, T& part) {
    if (!enter(key)) return;
    (*this)(part);
    leave();
  }

 protected:
  ~Parts() = default;

 private:
  virtual void add(at::Tensor& tensor) = 0;
  virtual void add(c10::IValue& value) = 0;
  virtual bool enter(std::string_view key) = 0;
  virtual void enter(int64_t index) = 0;
  virtual void leave() = 0;

  template <class T>
  void add_items(T& part) {
    [[maybe_unused]] int64_t index = 0;
    if constexpr (detail::Value<T>) {
      add(part);
    } else if constexpr (detail::Optional<T>) {
      if (part.has_value()) (*this)(part.value());
    } else if constexpr (detail::Variant<T>) {
      std::visit([this](auto& item) { (*this)(item); }, part);
    } else if constexpr (detail::Example<T>) {
      (*this)("data", part.data);
      if constexpr (requires { sizeof(part.target); }) (*this)("target", part.target);
    } else if constexpr (detail::Map<T>) {
      for (auto& [key, value] : part) add_entry(key, value);
    } else if constexpr (requires { part.begin()->key(), part.begin()->pair(); }) {  // torch::OrderedDict
      for (auto& entry : part) add_entry(entry.key(), entry.value());
    } else if constexpr (std::ranges::forward_range<T>) {
      for (auto&& element : part) add_element(index++, element);
    } else if constexpr (detail::Tuple<T>) {
      std::apply([&](auto&... items) { (add_element(index++, items), ...); }, part);
    }
  }

  template <class T>
  void add_element(int64_t index, T& part) {
    enter(index);
    (*this)(part);
    leave();
  }

  template <class Key, class T>
  void add_entry(const Key& key, T& part) {
    if constexpr (std::is_convertible_v<const Key&, std::string_view>) {
      (*this)(key, part);
    } else if constexpr (std::is_integral_v<Key>) {
      add_element(static_cast<int64_t>(key), part);
    } else {
      (*this)(part);
    }
  }
};

}  // namespace ferry
