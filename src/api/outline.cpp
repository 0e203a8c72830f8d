#include "api/outline.h"

#include <ATen/core/class_type.h>
#include <ATen/core/function_schema.h>
#include <ATen/core/jit_type.h>

#include <algorithm>

namespace ferry::api {

Outline::Outline(Options options) : options_(std::move(options)) {
  steps_.push_back({kNone, {}, -1, options_.dtype.value_or(at::ScalarType::Undefined), 0});
}

void Outline::descend(Step step) {
  TORCH_CHECK_VALUE(step.depth <= core::kMaxDepth, "The batch is nested more than ", core::kMaxDepth, " levels deep.");
  here_ = steps_.size();
  steps_.push_back(std::move(step));
}

bool Outline::enter(std::string_view key) {
  if (std::ranges::find(options_.skip_keys, key) != options_.skip_keys.end()) return false;
  Step step{here_, std::string(key), -1, steps_[here_].dtype, steps_[here_].depth + 1};
  if (const auto cast = options_.dtype_by_key.find(step.key); cast != options_.dtype_by_key.end()) {
    step.dtype = cast->second;
  }
  descend(std::move(step));
  return true;
}

void Outline::enter(int64_t index) { descend({here_, {}, index, steps_[here_].dtype, steps_[here_].depth + 1}); }

std::string Outline::path_to(size_t step) const {
  if (step == 0) return "batch";
  const Step& last = steps_[step];
  const bool is_key = last.index < 0 && !last.key.empty();
  return path_to(last.parent) + "[" + (is_key ? "'" + last.key + "'" : std::to_string(last.index)) + "]";
}

std::multimap<std::string, size_t> Outline::leaves_by_path() const {
  std::multimap<std::string, size_t> leaves;
  for (const auto& [step, leaf] : appearances_) leaves.emplace(path_to(step), leaf);
  return leaves;
}

size_t Outline::leaf_for(const at::Tensor& tensor) {
  const at::ScalarType dtype = core::moved_dtype({&tensor, steps_[here_].dtype});
  const auto [seen, is_new] = seen_.emplace(std::pair(tensor.unsafeGetTensorImpl(), dtype), leaves_.size());
  if (is_new) {
    leaves_.push_back({&tensors_.emplace_back(tensor), dtype});
    places_.push_back(here_);
  }
  appearances_.emplace_back(here_, seen->second);
  return seen->second;
}

void Outline::add(at::Tensor& tensor) {
  if (tensor.defined()) tensor_slots_.emplace_back(&tensor, leaf_for(tensor));
}

void Outline::add(c10::IValue& value) { value_slots_.emplace_back(&value, node_for(value)); }

size_t Outline::node_for(const c10::IValue& value) {
  const bool is_container = value.isTuple() || value.isList() || value.isGenericDict() ||
                            (value.isObject() && !value.isCustomClass() && !value.isModule());
  if (!is_container) {
    if (value.isObject() || value.isFuture()) {
      TORCH_WARN_ONCE("ferry does not enter the module, custom class or future at ", path_to(here_),
                      ". Move its tensors yourself, or name its key in skip_keys.");
    }
    const bool is_tensor = value.isTensor() && value.toTensor().defined();
    nodes_.push_back({.original = value, .leaf = is_tensor ? leaf_for(value.toTensor()) : kNone});
    return nodes_.size() - 1;
  }
  const auto [seen, is_new] = seen_.emplace(std::pair(value.internalToPointer(), steps_[here_].dtype), kNone);
  if (is_new) {
    nodes_.push_back(take_apart(value));
    seen->second = nodes_.size() - 1;
  }
  TORCH_CHECK_VALUE(seen->second != kNone, "The batch contains a cycle at ", path_to(here_), ".");
  return seen->second;
}

void Outline::add_child(Node& parent, const c10::IValue& key, const c10::IValue& value) {
  if (!key.isString()) {
    enter(key.isInt() ? key.toInt() : static_cast<int64_t>(parent.children.size()));
  } else if (!enter(key.toStringRef())) {
    parent.children.push_back(nodes_.size());
    nodes_.push_back({.original = value});
    return;
  }
  parent.children.push_back(node_for(value));
  leave();
}

Outline::Node Outline::take_apart(const c10::IValue& value) {
  Node node{.original = value};
  if (value.isTuple()) {
    const c10::ivalue::Tuple& tuple = value.toTupleRef();
    const auto type = tuple.type();
    node.blank = c10::ivalue::Tuple::createNamed(std::vector<c10::IValue>(), type);
    for (size_t index = 0; index < tuple.size(); ++index) {
      add_child(node, type->schema() ? c10::IValue(type->schema()->arguments()[index].name()) : c10::IValue(),
                tuple.elements()[index]);
    }
  } else if (value.isList()) {
    node.blank = c10::impl::GenericList(value.toList().elementType());
    for (const c10::IValue& item : value.toListRef()) add_child(node, {}, item);
  } else if (value.isGenericDict()) {
    const c10::impl::GenericDict dict = value.toGenericDict();
    node.blank = c10::impl::GenericDict(dict.keyType(), dict.valueType());
    for (const auto& entry : dict) add_child(node, node.keys.emplace_back(entry.key()), entry.value());
  } else {
    const c10::ivalue::Object& object = value.toObjectRef();
    node.blank = object.copy();
    for (size_t slot = 0; slot < object.slots().size(); ++slot) {
      node.blank.toObject()->setSlot(slot, {});
      add_child(node, object.type()->getAttributeName(slot), object.getSlot(slot));
    }
  }
  return node;
}

c10::IValue Outline::put_together(const Node& node, std::vector<c10::IValue> items) {
  if (node.blank.isTuple()) {
    const auto type = node.blank.toTupleRef().type();
    return c10::ivalue::Tuple::createNamed(std::move(items), type->schema() ? type : nullptr);
  }
  for (size_t index = 0; index < items.size(); ++index) {
    if (node.blank.isList()) {
      node.blank.toList().push_back(std::move(items[index]));
    } else if (node.blank.isGenericDict()) {
      node.blank.toGenericDict().insert(node.keys[index], std::move(items[index]));
    } else {
      node.blank.toObject()->setSlot(index, std::move(items[index]));
    }
  }
  return node.blank;
}

void Outline::release(c10::function_ref<bool(size_t)> is_replaced) {
  for (Node& node : nodes_) {
    node.replaced = node.leaf != kNone
                        ? is_replaced(node.leaf)
                        : std::ranges::any_of(node.children, [this](size_t child) { return nodes_[child].replaced; });
    if (node.replaced) node.original = {};
  }
  for (const auto& [slot, leaf] : tensor_slots_) {
    if (is_replaced(leaf)) slot->reset();
  }
  for (const auto& [slot, node] : value_slots_) *slot = {};
  tensors_.clear();
}

void Outline::fill(std::span<const at::Tensor> results, bool copy_containers) {
  for (const auto& [slot, leaf] : tensor_slots_) {
    if (results[leaf].defined()) *slot = results[leaf];
  }
  for (Node& node : nodes_) {
    if (node.leaf != kNone && node.replaced) node.original = results[node.leaf];
    if (node.blank.isNone() || !(node.replaced || copy_containers)) continue;
    std::vector<c10::IValue> items;
    items.reserve(node.children.size());
    for (const size_t child : node.children) items.push_back(nodes_[child].original);
    node.original = put_together(node, std::move(items));
  }
  for (const auto& [slot, node] : value_slots_) *slot = nodes_[node].original;
}

}  // namespace ferry::api
