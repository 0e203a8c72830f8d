#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/python_variable.h>

#include <unordered_map>

#include "core/runtime/profiler_scope.h"
#include "python/walk/children.h"
#include "python/walk/left_behind.h"
#include "python/walk/tree.h"

namespace ferry::python {
namespace {

// Some containers hold the same object as an item and as an attribute: a ModelOutput does, and so does a custom mapping
// in the dict that stores its items. Both must become the same moved object. So while the walk visits a container's
// attributes, it keeps the container's items here, as the siblings of those attributes.
struct Siblings {
  // The items that hold one object.
  struct Holders {
    c10::SmallVector<uint32_t, 1> edges;
    size_t passed = 0;    // so many at the front have been reached
    py::object by_key{};  // a dict from key to edge, made on first use
  };

  std::unordered_map<PyObject*, Holders> holders;
  ska::flat_hash_set<uint32_t> reached;
  Siblings* outer;
};

class Walker {
 public:
  Walker(const Request& request, Tree& tree) : request_(request), policy_(request.policy), tree_(tree) {}

  // `is_unique` says that no other edge can lead to the same object, which spares a look-up.
  void visit(uint32_t edge, at::ScalarType dtype, bool is_unique, int depth) {
    PyObject* object = tree_.edges[edge].value.ptr();
    current = edge;
    const ClassInfo& info = class_of(Py_TYPE(object));
    const Kind kind = kind_of(object, info);
    if (!request_.runs_user_code && kind == info.kind && is_opened_by_user_code(info)) return;
    if (kind == Kind::Leaf) return visit_leaf(edge, info, dtype, is_unique, depth);
    if (kind == Kind::OwnTo && request_.preserve && !request_.for_sink)
      warn_if_not_preserved(tree_, edge, /*registering_helps=*/true);
    add(edge, info, kind, dtype, is_unique, depth);
  }

  uint32_t current = Tree::kNoEdge;

 private:
  void add(uint32_t edge, const ClassInfo& info, Kind kind, at::ScalarType dtype, bool is_unique, int depth) {
    PyObject* object = tree_.edges[edge].value.ptr();
    if (staying_ && depth >= policy_.max_depth) return warn_if_not_preserved(tree_, edge, /*registering_helps=*/false);
    const bool is_tensor = kind == Kind::Tensor || kind == Kind::TensorSubclass || kind == Kind::ForeignTensor;
    if (is_tensor) dtype = core::moved_dtype({&THPVariable_Unpack(object), dtype});
    if (kind == Kind::OwnTo) dtype = at::ScalarType::Undefined;
    const bool is_slot = is_tensor && kind != Kind::TensorSubclass;
    const Target::Is is = is_slot ? Target::Is::Tensor : Target::Is::Node;
    const auto index = static_cast<uint32_t>(is_slot ? tree_.tensors.size() : tree_.nodes.size());
    if (!is_unique && (policy_.keeps_identity || staying_)) {
      const auto [seen, is_new] = seen_.emplace(identity(object, dtype), Target{is, index});
      if (!is_new) return revisit(edge, seen->second, depth);
    }
    tree_.edges[edge].target = {is, index};
    if (is_slot) {
      add_tensor(edge, info, dtype, kind == Kind::ForeignTensor);
    } else {
      add_node(edge, info, kind, dtype, depth);
    }
  }

  void visit_leaf(uint32_t edge, const ClassInfo& info, at::ScalarType dtype, bool is_unique, int depth) {
    if (in_mapping_storage_ || !request_.runs_user_code) return;
    const py::object answer = request_.preserve ? request_.preserve(tree_.edges[edge].value) : py::object();
    if (answer && PyTuple_Check(answer.ptr())) {
      opened_ = answer;
      const bool was_staying = std::exchange(staying_, staying_ || !request_.for_sink);
      add(edge, info, Kind::Opened, dtype, is_unique, depth);
      staying_ = was_staying;
      return;
    }
    if (info.may_hide_tensors && request_.moves && !staying_) warn_if_tensors_stay_behind(tree_, edge, request_.device);
    const bool registering_helps = info.may_hide_tensors || info.kind == Kind::OwnTo;
    if (answer && !answer.is_none()) warn_if_not_preserved(tree_, edge, registering_helps);
  }

  // Has a value that does not move copied where it is, if the request asks for that.
  void keep_as_it_is(uint32_t edge, int depth) {
    if (!request_.preserve || is_scalar(Py_TYPE(tree_.edges[edge].value.ptr()))) return;
    const bool was_staying = std::exchange(staying_, true);
    visit(edge, at::ScalarType::Undefined, /*is_unique=*/false, depth);
    staying_ = was_staying;
  }

  void keep_attributes(uint32_t node, int depth) {
    for (uint32_t edge = tree_.nodes[node].first_attribute; edge < tree_.nodes[node].end; ++edge)
      keep_as_it_is(edge, depth);
  }

  // An object that is cast in one place and not in another must move twice, so the dtype is part of its identity. It
  // goes in the top byte, which addresses do not use. Whether the object stays goes in the lowest bit.
  uint64_t identity(PyObject* object, at::ScalarType dtype) const {
    return reinterpret_cast<uintptr_t>(object) ^ (static_cast<uint64_t>(dtype) << 56U) ^ (staying_ ? 1U : 0U);
  }

  const ClassInfo& class_of(PyTypeObject* type) {
    if (const ClassInfo* builtin = builtin_class(type)) return *builtin;
    if (const auto found = classes_.find(type); found != classes_.end()) return *found->second;
    tree_.classes.push_back(std::make_unique<ClassInfo>(classify(type, policy_)));
    return *(classes_[type] = tree_.classes.back().get());
  }

  Kind kind_of(PyObject* object, const ClassInfo& info) {
    const Kind kind = info.opener ? open(object, info) : info.kind;
    if (kind == Kind::Tensor || kind == Kind::TensorSubclass) {
      if (!request_.use_engine || (!policy_.native && has_patched_to(object))) return Kind::ForeignTensor;
      return kind == Kind::Tensor || core::is_plain_data(THPVariable_Unpack(object)) ? kind : Kind::ForeignTensor;
    }
    return staying_ && kind == Kind::OwnTo ? Kind::Leaf : kind;
  }

  Kind open(py::handle object, const ClassInfo& info) {
    if (info.opener_runs_user_code && !request_.runs_user_code) return info.kind;
    const py::object target = request_.moves && !staying_ ? request_.device_object() : py::none();
    py::object answer = info.opener(object, target, request_.options.snapshot);
    if (answer.is_none()) return info.kind;
    if (!PyTuple_Check(answer.ptr())) return Kind::OwnTo;
    opened_ = std::move(answer);
    return Kind::Opened;
  }

  static bool is_opened_by_user_code(const ClassInfo& info) {
    const bool is_copied = (info.kind == Kind::Dataclass || info.kind == Kind::UserDict) && info.native == nullptr;
    return is_copied || info.kind == Kind::Mapping;
  }

  static bool has_patched_to(PyObject* tensor) {
    PyObject* dict = instance_dict(tensor);
    return dict != nullptr && PyDict_GetItemString(dict, "to") != nullptr;
  }

  void check_depth(int depth) const {
    TORCH_CHECK_VALUE(depth <= policy_.max_depth, "The batch is nested more than ", policy_.max_depth, " levels deep",
                      policy_.keeps_identity ? "" : ", or contains a cycle");
  }

  void revisit(uint32_t edge, Target target, int depth) {
    if (target.is == Target::Is::Node) {
      const int height = tree_.nodes[target.index].height;
      if (staying_ && height == 0)
        return warn_if_not_preserved(tree_, edge, /*registering_helps=*/false);  // skip_keys is how one passes a cycle
      TORCH_CHECK_VALUE(height > 0, "The batch contains a cycle: an object holds itself");
      if (!staying_) check_depth(depth + height - 1);
    }
    tree_.edges[edge].target = target;
  }

  void add_tensor(uint32_t edge, const ClassInfo& info, at::ScalarType dtype, bool foreign) {
    tree_.leaves.emplace_back(&THPVariable_Unpack(tree_.edges[edge].value.ptr()), dtype);
    tree_.tensors.emplace_back(edge, &info, foreign || staying_, staying_);
  }

  void add_node(uint32_t edge, const ClassInfo& info, Kind kind, at::ScalarType dtype, int depth) {
    const auto index = static_cast<uint32_t>(tree_.nodes.size());
    tree_.nodes.push_back({&info, kind, edge});
    if (kind == Kind::Opened) tree_.nodes.back().context = std::move(opened_);
    const bool is_container = kind != Kind::OwnTo && kind != Kind::TensorSubclass;
    if (is_container) check_depth(depth + 1);
    add_children(tree_, tree_.nodes.back());

    const uint32_t first = tree_.nodes[index].first_item;
    if (kind == Kind::TensorSubclass) {
      tree_.edges[first].target = {Target::Is::Tensor, static_cast<uint32_t>(tree_.tensors.size())};
      add_tensor(first, info, dtype, /*foreign=*/false);
      keep_attributes(index, depth + 1);
    } else if (is_container) {
      const uint32_t end = tree_.nodes[index].first_attribute;
      const bool is_builtin = &info == builtin_class(info.python_type());
      const bool keyed = kind != Kind::Tuple || policy_.names_are_keys;
      for (uint32_t item = first; item < end; ++item) follow(item, dtype, keyed, is_builtin, depth + 1);
      if (kind == Kind::Opened) {
        keep_attributes(index, depth + 1);
      } else if (end < tree_.nodes[index].end || kind == Kind::Mapping) {
        visit_attributes(index, dtype, depth + 1);
      }
    }
    close(tree_.nodes[index], is_container);
    tree_.bottom_up.push_back(index);
    if (request_.preserve && tree_.nodes[index].cannot_be_copied())
      warn_if_not_preserved(tree_, edge, /*registering_helps=*/false);
  }

  void close(Node& node, bool is_container) const {
    int below = 1;
    node.has_movables = !is_container || leads_to_movables(node.first_item, node.end);
    for (uint32_t edge = node.first_item; edge < node.end; ++edge) {
      const Target target = tree_.edges[edge].target;
      if (target.is == Target::Is::Node) below = std::max(below, tree_.nodes[target.index].height);
    }
    node.height = !is_container ? 1 : node.kind == Kind::UserDict ? std::max(below, 2) : below + 1;
  }

  bool leads_to_movables(uint32_t first, uint32_t end) const {
    return std::any_of(tree_.edges.begin() + first, tree_.edges.begin() + end,
                       [this](const Edge& edge) { return tree_.leads_to_movables(edge); });
  }

  // Visits the value of an item or attribute, as its key allows.
  void follow(uint32_t index, at::ScalarType dtype, bool keyed, bool in_builtin, int depth) {
    const Edge& edge = tree_.edges[index];
    PyObject* value = edge.value.ptr();
    if (is_scalar(Py_TYPE(value))) return;
    if (keyed && edge.key && !staying_ && (request_.skip_keys || request_.dtype_by_key)) {
      current = index;
      const py::handle key = attribute_name(edge.key);
      if (request_.skip_keys && request_.skip_keys.contains(key)) return keep_as_it_is(index, depth);
      if (request_.dtype_by_key && request_.dtype_by_key.contains(key)) {
        dtype = scalar_type_of(request_.dtype_by_key[key]);
      }
    }
    if (siblings_ != nullptr && take_from_sibling(index)) return;
    // A count of two, the container's reference and the edge's, shows that nothing else holds the value. That does not
    // make it unique with casts by key, under which the container itself may be entered twice.
    visit(index, dtype, in_builtin && Py_REFCNT(value) == 2 && !request_.dtype_by_key, depth);
  }

  void visit_attributes(uint32_t index, at::ScalarType dtype, int depth) {
    const Node node = tree_.nodes[index];
    const bool is_configuration = is_mapping(node.kind) && node.kind != Kind::UserDict &&
                                  !leads_to_movables(node.first_item, node.first_attribute);
    Siblings siblings{{}, {}, siblings_};
    for (uint32_t item = node.first_item; item < node.first_attribute; ++item) {
      siblings.holders[tree_.edges[item].value.ptr()].edges.push_back(item);
    }
    if (!siblings.holders.empty()) siblings_ = &siblings;
    const bool was_in_mapping_storage = in_mapping_storage_;
    in_mapping_storage_ |= node.kind == Kind::Mapping;
    for (uint32_t edge = node.first_attribute; edge < node.end; ++edge) {
      const Edge& attribute = tree_.edges[edge];
      if (is_configuration && may_be_parent(attribute.value) && !siblings.holders.contains(attribute.value.ptr()))
        continue;
      // The attributes in which a mapping stores its items are not subject to `skip_keys` or casts by key. A UserDict
      // and its `data` count as one level.
      const bool is_data = node.kind == Kind::UserDict && attribute_name(attribute.key).equal(py::str("data"));
      const bool keyed = policy_.names_are_keys && !is_data &&
                         (node.kind != Kind::Mapping || THPVariable_Check(attribute.value.ptr()));
      follow(edge, dtype, keyed, false, is_data ? depth - 1 : depth);
    }
    siblings_ = siblings.outer;
    in_mapping_storage_ = was_in_mapping_storage;

    if (node.kind != Kind::Mapping) return;
    bool hides_items = false;
    for (uint32_t item = node.first_item; item < node.first_attribute; ++item) {
      hides_items |= leads_to_movables(item, item + 1) && siblings.reached.count(item) == 0;
    }
    tree_.nodes[index].hides_items = hides_items;
  }

  // A mapping without movables is often a node of a configuration, and has an attribute that leads to its parent node.
  // Following it would report a cycle, though there is nothing to move.
  bool may_be_parent(py::handle value) {
    return !PyDict_CheckExact(value.ptr()) && is_mapping(class_of(Py_TYPE(value.ptr())).kind);
  }

  // If the edge's value is a sibling item, gives the edge that item's target. Of several such items, the one under the
  // same key wins, and otherwise the first that has not been met yet.
  bool take_from_sibling(uint32_t index) {
    for (Siblings* siblings = siblings_; siblings != nullptr; siblings = siblings->outer) {
      const auto found = siblings->holders.find(tree_.edges[index].value.ptr());
      if (found == siblings->holders.end()) continue;
      const uint32_t item = best_sibling(tree_.edges[index].key, *siblings, found->second);
      tree_.edges[index].target = tree_.edges[item].target;
      siblings->reached.insert(item);
      return true;
    }
    return false;
  }

  uint32_t best_sibling(py::handle key, const Siblings& siblings, Siblings::Holders& holders) const {
    const auto& edges = holders.edges;
    if (edges.size() == 1) return edges[0];
    if (key && !holders.by_key) {
      holders.by_key = py::dict();
      for (const uint32_t edge : edges) {
        const py::object& its_key = tree_.edges[edge].key;
        // A custom mapping may have keys that cannot be hashed. Those are matched by position.
        if (its_key && PyDict_SetItem(holders.by_key.ptr(), its_key.ptr(), py::int_(edge).ptr()) < 0) PyErr_Clear();
      }
    }
    if (const py::handle same = key ? PyDict_GetItem(holders.by_key.ptr(), attribute_name(key).ptr()) : nullptr) {
      return same.cast<uint32_t>();
    }
    while (holders.passed < edges.size() && siblings.reached.count(edges[holders.passed]) > 0) ++holders.passed;
    return edges[holders.passed < edges.size() ? holders.passed : 0];
  }

  const Request& request_;
  const Policy& policy_;
  Tree& tree_;
  ska::flat_hash_map<uint64_t, Target> seen_;
  ska::flat_hash_map<PyTypeObject*, const ClassInfo*> classes_;
  Siblings* siblings_ = nullptr;
  bool in_mapping_storage_ = false;  // below a custom mapping's attributes, whose tensors are moved as its items
  bool staying_ = false;             // below a value that is only preserved
  py::object opened_;                // an opener's answer, for the node that comes next
};

}  // namespace

void flatten(py::handle root, const Request& request, Tree& tree) {
  const core::ProfilerScope scope("ferry::flatten");
  tree.edges.push_back({{}, py::reinterpret_borrow<py::object>(root)});
  if (is_scalar(Py_TYPE(root.ptr()))) return;
  Walker walker(request, tree);
  try {
    // Calling the root unique spares most calls a hash table. A cycle through it is still found, one lap later.
    walker.visit(0, request.dtype, /*is_unique=*/true, 0);
  } catch (const std::exception&) {
    rethrow_with_path(tree, walker.current);
  }
}

}  // namespace ferry::python
