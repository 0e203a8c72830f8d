// Finds out at compile time where a type keeps tensors, and whether ferry::Parts reaches them all.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <algorithm>
#include <ranges>
#include <tuple>

namespace ferry {
class Parts;
}

namespace ferry::detail {

// The kinds of type that Parts enters.
template <class T>
concept Described = requires(T& part, Parts& parts) { ferry_parts(part, parts); };
template <class T>
concept Value = std::derived_from<T, at::Tensor> || std::derived_from<T, c10::IValue>;
template <class T>
concept Optional = requires(T& part) { part.has_value(), part.value(), part.reset(); };
template <class T>
concept Variant = requires(T& part) { part.valueless_by_exception(); };
template <class T>
concept Example =
    requires(T& part) { part.data.defined(); } || requires(T& part) { sizeof(part.data) + sizeof(part.target); };
template <class T>
concept Map = requires { typename T::mapped_type; };
template <class T>
concept Tuple = requires { std::tuple_size<T>::value; };
template <class T>  // such as a struct that derives from a vector, and may have further members
concept RangeStruct = std::ranges::forward_range<T> && std::is_aggregate_v<T> && !Tuple<T>;

// The kinds of type whose copy shares its items with the original.
template <class T>
concept Module = requires(T& part) { part.named_parameters(); };
template <class T>
concept SharedContainer = requires(T& part) { part.elementType(); } || requires(T& part) { part.keyType(); };
template <class T>
concept View = std::ranges::view<T> || std::derived_from<T, c10::ArrayRef<typename T::value_type>>;
template <class T>
concept Tied = Tuple<T> && []<size_t... Index>(std::index_sequence<Index...>) {
  return (std::is_reference_v<std::tuple_element_t<Index, T>> || ...);
}(std::make_index_sequence<std::tuple_size_v<T>>());

enum class Holds { Nothing, Unknown, Tensors };

// `Outer` lists the types around T, so that the search ends in a type that contains itself.
template <class T, class... Outer>
constexpr Holds holds();
template <class T, class... Outer>
constexpr Holds holds_unlisted();

// C++20 cannot list a struct's members, but it can try to initialize them. A Probe initializes only a member of T that
// holds at least `Least`, or a base that is an Example. With `InBases`, it looks only for unlisted members of that
// base.
template <Holds Least, bool InBases, class T, class... Outer>
struct Probe {
  template <class Member>
  static constexpr bool matches() {
    if constexpr (Least == Holds::Nothing) {
      return true;
    } else if constexpr (Example<Member> && std::derived_from<T, Member>) {
      return !InBases || holds_unlisted<Member, T, Outer...>() >= Least;
    } else {
      return !InBases && holds<Member, T, Outer...>() >= Least;
    }
  }
  Probe(const Probe&) = delete;  // or a std::any would store it
  template <class Member>
    requires(matches<Member>())
  operator Member&() const;
};

// How many members of the aggregate T `Wanted` initializes, or -1 if the members cannot be counted. Each call tries one
// more initializer, until T takes them all and has no room for another.
template <class T, class Wanted, size_t... Index>
constexpr int count_members() {
  using Any = Probe<Holds::Nothing, false, T>;
  if constexpr (!std::is_aggregate_v<T> || sizeof...(Index) > 64) {
    return -1;
  } else if constexpr (
      !requires { T{(void(Index), std::declval<Any>())...}; } ||
      requires { T{(void(Index), std::declval<Any>())..., {}}; } ||
      requires { T{(void(Index), std::declval<Any>())..., std::declval<Any>()}; }) {
    return count_members<T, Wanted, Index..., sizeof...(Index)>();
  } else {
    constexpr auto fits_at = []<size_t At>(std::index_sequence<At>) {
      return requires { T{std::declval<std::conditional_t<Index == At, Wanted, Any>>()...}; };
    };
    return (0 + ... + fits_at(std::index_sequence<Index>()));
  }
}

// What the arguments of a class template hold, as in std::shared_ptr<at::Tensor>.
template <class... Outer, template <class...> class Template, class... Arguments>
constexpr Holds arguments_hold(const Template<Arguments...>* /*type*/) {
  return std::max({Holds::Nothing, holds<Arguments, Outer...>()...});
}
template <class... Outer>
constexpr Holds arguments_hold(const void* /*type*/) {
  return Holds::Nothing;
}

// What the class T holds in unlisted members: any but the `data` and `target` of an Example.
template <class T, class... Outer>
constexpr Holds holds_unlisted() {
  int tensors = count_members<T, Probe<Holds::Tensors, false, T, Outer...>>();
  int unknown = count_members<T, Probe<Holds::Unknown, false, T, Outer...>>();
  const bool is_counted = tensors >= 0;
  int listed_bases = 0;
  size_t other_bytes = sizeof(T);
  const auto leave_out = [&]<class Member, class Owner>(Member Owner::* /*member*/)
    requires std::is_object_v<Member>
  {
    other_bytes -= sizeof(Member);
    if (!std::is_same_v<T, Owner> && Example<Owner>) listed_bases = 1;
    tensors -= std::is_same_v<T, Owner> && holds<Member, T, Outer...>() == Holds::Tensors;
    unknown -= std::is_same_v<T, Owner> && holds<Member, T, Outer...>() != Holds::Nothing;
  };
  if constexpr (Example<T> && requires { leave_out(&T::data); }) leave_out(&T::data);
  if constexpr (Example<T> && requires { leave_out(&T::target); }) leave_out(&T::target);
  if (!is_counted) {
    return !std::is_trivially_destructible_v<T> && other_bytes >= sizeof(at::Tensor) ? Holds::Unknown : Holds::Nothing;
  }
  if (tensors + count_members<T, Probe<Holds::Tensors, true, T, Outer...>>() > listed_bases) return Holds::Tensors;
  if (unknown + count_members<T, Probe<Holds::Unknown, true, T, Outer...>>() > listed_bases) return Holds::Unknown;
  return Holds::Nothing;
}

// NOLINTBEGIN(bugprone-branch-clone): the order of the tests matters, so equal branches cannot be merged
template <class Qualified, class... Outer>
constexpr Holds holds() {
  using T = std::remove_cv_t<std::remove_all_extents_t<std::remove_reference_t<Qualified>>>;
  if constexpr (std::is_pointer_v<T>) {
    return holds<std::remove_pointer_t<T>, Outer...>();
  } else if constexpr (!std::is_class_v<T> && !std::is_union_v<T>) {
    return Holds::Nothing;
  } else if constexpr (!requires { sizeof(T); } || (0 + ... + std::is_same_v<T, Outer>) > 1) {
    return Holds::Nothing;
  } else if constexpr (Described<T> || std::derived_from<T, at::TensorBase> || Value<T> || Module<T>) {
    return Holds::Tensors;
  } else if constexpr (std::is_empty_v<T> || std::is_same_v<T, c10::Scalar>) {
    return Holds::Nothing;
  } else if constexpr (Optional<T>) {
    return holds<decltype(std::declval<T&>().value()), T, Outer...>();
  } else if constexpr (Example<T>) {
    Holds listed = holds<decltype(T::data), T, Outer...>();
    if constexpr (requires { sizeof(T::target); }) listed = std::max(listed, holds<decltype(T::target), T, Outer...>());
    return std::max(listed, holds_unlisted<T, Outer...>());
  } else if constexpr (RangeStruct<T>) {
    return std::max(holds<std::ranges::range_value_t<T>, T, Outer...>(), holds_unlisted<T, Outer...>());
  } else if constexpr (Map<T> && !SharedContainer<T>) {
    return holds<typename T::mapped_type, T, Outer...>();
  } else if constexpr (std::ranges::forward_range<T> && !SharedContainer<T>) {
    return holds<std::ranges::range_value_t<T>, T, Outer...>();
  } else if constexpr (Tuple<T> || Variant<T> || SharedContainer<T> || requires { typename T::element_type; }) {
    return arguments_hold<T, Outer...>(static_cast<T*>(nullptr));
  } else if constexpr (std::is_aggregate_v<T>) {
    return holds_unlisted<T, Outer...>();
  } else {
    return std::max(arguments_hold<T, Outer...>(static_cast<T*>(nullptr)), holds_unlisted<T, Outer...>());
  }
}

// Why Parts would leave a tensor in a T behind. It checks the items of a container when it enters them.
enum class Flaw { None, Const, Shared, Unlisted, Opaque };

template <class T>
constexpr Flaw flaw() {
  constexpr auto flaw_for = [](Holds left) {
    return left == Holds::Tensors ? Flaw::Unlisted : left == Holds::Unknown ? Flaw::Opaque : Flaw::None;
  };
  if constexpr (Described<T> || holds<T>() == Holds::Nothing) {
    return Flaw::None;
  } else if constexpr (holds<T>() == Holds::Tensors && std::is_const_v<T>) {
    return Flaw::Const;
  } else if constexpr (holds<T>() == Holds::Tensors && (View<T> || Tied<T> || SharedContainer<T> || Module<T>)) {
    return Flaw::Shared;
  } else if constexpr (Example<T> && !Value<T>) {
    return flaw_for(holds_unlisted<T>());
  } else if constexpr (RangeStruct<T>) {
    const int iterated = holds<std::ranges::range_value_t<T>>() == Holds::Tensors ? 1 : 0;
    return count_members<T, Probe<Holds::Tensors, false, T>>() > iterated ? Flaw::Opaque : Flaw::None;
  } else if constexpr (Value<T> || Optional<T> || Variant<T> || Map<T> || std::ranges::forward_range<T> || Tuple<T>) {
    return Flaw::None;
  } else {
    return flaw_for(holds<T>());
  }
}
// NOLINTEND(bugprone-branch-clone)

}  // namespace ferry::detail
