// What a batch is in C++: a copyable value in which tensors can be found.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <ranges>
#include <string_view>
#include <tuple>
#include <type_traits>

namespace ferry {

namespace detail {

template <class T>
inline constexpr bool kIsView = std::ranges::view<T>;
template <class T>
inline constexpr bool kIsView<c10::ArrayRef<T>> = true;

template <class T>
inline constexpr bool kHoldsReferences = false;
template <class... Items>
inline constexpr bool kHoldsReferences<std::tuple<Items...>> = (std::is_reference_v<Items> || ...);
template <class First, class Second>
inline constexpr bool kHoldsReferences<std::pair<First, Second>> = kHoldsReferences<std::tuple<First, Second>>;

}  // namespace detail

// Is shown the parts of a batch. It enters tensors, c10::IValues, optionals, pairs, tuples, standard containers,
// anything with members `data` and `target` like torch::data::Example, and any type for which there is a function
//   void ferry_parts(MyBatch& batch, ferry::Parts& parts) { parts("image", batch.image); parts(batch.boxes); }
// in its namespace. All else stays as it is.
class Parts {
 public:
  template <class T>
  void operator()(T& part) {
    static_assert(!std::is_same_v<T, const at::Tensor> && !std::is_same_v<T, const c10::IValue>,
                  "A const tensor cannot be replaced by its moved one. Drop the const.");
    static_assert(!detail::kHoldsReferences<T>, "A copy of references is no new batch. Use std::make_tuple.");
    if constexpr (requires { ferry_parts(part, *this); }) {
      ferry_parts(part, *this);
    } else if constexpr (std::is_same_v<T, at::Tensor> || std::is_same_v<T, c10::IValue>) {
      add(part);
    } else if constexpr (
        requires {
          c10::IValue(part).toList();
          typename T::iterator;
          part.elementType();
        } ||
        requires {
          part.keyType();
          part.valueType();
        }) {
      static_assert(!sizeof(T), "Copies of a c10::List or c10::Dict share their items. Wrap it in a c10::IValue.");
    } else if constexpr (requires {
                           part.has_value();
                           part.value();
                           part.reset();
                         }) {
      if (part.has_value()) (*this)(part.value());
    } else if constexpr (requires { part.data.defined(); } || requires { part.target; }) {
      (*this)("data", part.data);
      if constexpr (requires { part.target; }) (*this)("target", part.target);
    } else if constexpr (requires { typename T::mapped_type; }) {
      for (auto& [key, value] : part) add_entry(key, value);
    } else if constexpr (std::ranges::forward_range<T>) {
      add_elements(part);
    } else if constexpr (requires { std::tuple_size<T>::value; }) {
      int64_t index = 0;
      std::apply([&](auto&... items) { (add_element(index++, items), ...); }, part);
    }
  }

  // A part under a key, which `skip_keys` and `dtype_by_key` can name.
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

  template <class Range>
  void add_elements(Range& range) {
    using Element = std::ranges::range_value_t<Range>;
    if constexpr (std::is_class_v<Element> && !std::is_same_v<Element, Range>) {
      static_assert(!detail::kIsView<Range>,
                    "A view does not own its items, so its copy is no new batch. Use a std::vector.");
      int64_t index = 0;
      for (auto& element : range) add_element(index++, element);
    }
  }
};

}  // namespace ferry
