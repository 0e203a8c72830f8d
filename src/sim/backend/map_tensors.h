#pragma once

#include <ATen/core/List.h>
#include <ATen/core/ivalue.h>

namespace ferry::sim {

// `value` with each defined tensor in it replaced, through lists of any depth. `value` itself is not changed.
template <typename Replace>
c10::IValue map_tensors(const c10::IValue& value, const Replace& replace) {
  if (value.isTensor()) return value.toTensor().defined() ? c10::IValue(replace(value.toTensor())) : value;
  if (!value.isList() || value.isIntList()) return value;
  c10::impl::GenericList mapped(value.toList().elementType());
  mapped.reserve(value.toListRef().size());
  for (const c10::IValue& element : value.toListRef()) mapped.push_back(map_tensors(element, replace));
  return mapped;
}

}  // namespace ferry::sim
