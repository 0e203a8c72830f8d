#include "python/walk/match.h"

#include <torch/csrc/autograd/python_variable.h>

#include <cmath>

namespace ferry::python {
namespace {

bool is_nan(py::handle value) { return PyFloat_Check(value.ptr()) && std::isnan(PyFloat_AS_DOUBLE(value.ptr())); }

py::dict attributes_of(py::handle object) {
  return checked(PyObject_GenericGetDict(object.ptr(), nullptr)).attr("copy")();
}

// Its attributes are left to its own `copy_`.
bool is_wrapper(py::handle tensor) { return THPVariable_Unpack(tensor.ptr()).key_set().has(c10::DispatchKey::Python); }

// False also where that cannot be told.
bool is_same_value(py::handle first, py::handle second, int depth = 0) {
  if (first.is(second)) return true;
  if (!first || !second || Py_TYPE(first.ptr()) != Py_TYPE(second.ptr()) || depth > core::kMaxDepth) return false;
  const auto same_result = [&](const char* method) {
    return is_same_value(py::list(first.attr(method)()), py::list(second.attr(method)()), depth + 1);
  };
  try {
    if (PyDict_Check(first.ptr())) return same_result("items");
    if (PyList_Check(first.ptr()) || PyTuple_Check(first.ptr())) {
      const py::tuple ours(py::reinterpret_borrow<py::object>(first));
      const py::tuple theirs(py::reinterpret_borrow<py::object>(second));
      return std::equal(ours.begin(), ours.end(), theirs.begin(), theirs.end(),
                        [depth](py::handle one, py::handle other) { return is_same_value(one, other, depth + 1); });
    }
    if (!py::hasattr(first, "dtype")) return first.equal(second) || (is_nan(first) && is_nan(second));
    return first.attr("dtype").equal(second.attr("dtype")) &&
           is_same_value(first.attr("tolist")(), second.attr("tolist")(), depth + 1);
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) throw;
    return false;
  }
}

class Matcher {
 public:
  Matcher(const Tree& source, const Tree& out, MoveTensor move) : source_(source), out_(out), move_(move) {}

  void match_roots() {
    if (!match_movables(0, 0)) require_same_value(0, 0);
  }

  Matches matches;

 private:
  // The items or the attributes of a node.
  struct Edges {
    const Tree& tree;
    const Node& node;
    bool are_attributes;

    uint32_t first() const { return are_attributes ? node.first_attribute : node.first_item; }
    uint32_t end() const { return are_attributes ? node.end : node.first_attribute; }
    py::object key_or_position(uint32_t edge) const {
      const py::object& key = tree.edges[edge].key;
      return key ? py::reinterpret_borrow<py::object>(attribute_name(key)) : py::int_(edge - first());
    }
  };

  // False if neither edge leads to any.
  bool match_movables(uint32_t edge, uint32_t out_edge) {
    const Target ours = source_.edges[edge].target;
    const Target theirs = out_.edges[out_edge].target;
    if (!source_.leads_to_movables(source_.edges[edge]) && !out_.leads_to_movables(out_.edges[out_edge])) return false;
    const auto describe = [](const Edge& at) { return Py_TYPE(at.value.ptr())->tp_name; };
    TORCH_CHECK_VALUE(ours.is == theirs.is, "out has a ", describe(out_.edges[out_edge]), " in place of a ",
                      describe(source_.edges[edge]), " (at ", path_to(source_, edge), ")");
    if (ours.is == Target::Is::Tensor) {
      matches.leaves.push_back(source_.leaves[ours.index]);
      matches.leaves.back().out = out_.leaves[theirs.index].tensor;
      matches.edges.push_back(edge);
      if (source_.tensors[ours.index].info->kind == Kind::ForeignTensor) match_attributes(edge, out_edge);
      return true;
    }
    const Node& node = source_.nodes[ours.index];
    const Node& out_node = out_.nodes[theirs.index];
    TORCH_CHECK_VALUE(node.kind != Kind::OwnTo && out_node.kind != Kind::OwnTo,
                      "out cannot be used with an object that its own `to` moves. Describe its class with "
                      "torchferry.register (at ",
                      path_to(source_, edge), ")");
    TORCH_CHECK_VALUE(is_same_value(node.constants, out_node.constants), "The ", describe(out_.edges[out_edge]),
                      " in out differs from the batch's in more than its tensors, and cannot be changed (at ",
                      path_to(source_, edge), ")");
    match_edges({source_, node, false}, {out_, out_node, false});
    if (node.kind != Kind::Opened) match_edges({source_, node, true}, {out_, out_node, true});
    return true;
  }

  // Only a tensor's class knows which attributes its result has. So the tensor is moved, and `out` is made like that.
  void match_attributes(uint32_t edge, uint32_t out_edge) {
    const py::handle tensor = source_.edges[edge].value;
    const py::handle out = out_.edges[out_edge].value;
    const py::dict given = attributes_of(tensor);
    const py::dict earlier = attributes_of(out);
    if (is_wrapper(tensor) || Py_TYPE(tensor.ptr()) != Py_TYPE(out.ptr()) || (given.empty() && earlier.empty())) return;
    const py::object moved = matches.moved.emplace_back(move_(tensor, matches.leaves.back().dtype));
    if (!THPVariable_Check(moved.ptr())) return;
    matches.leaves.back().tensor = &THPVariable_Unpack(moved.ptr());
    const py::dict attributes = attributes_of(moved);
    for (const auto& [name, value] : earlier) {
      TORCH_CHECK_VALUE(attributes.contains(name), "out has a value at ", path_to(out_, out_edge), ".",
                        std::string(py::str(name)), ", where the batch has none");
    }
    for (const auto& [name, value] : attributes) {
      PyObject* place = PyDict_GetItem(earlier.ptr(), name.ptr());
      const auto has_moved_with_it = [&](PyObject* attribute) {
        return attribute != nullptr && THPVariable_Check(attribute) &&
               THPVariable_Unpack(attribute).device() == THPVariable_Unpack(out.ptr()).device();
      };
      const bool is_passed_on = value.ptr() == PyDict_GetItem(given.ptr(), name.ptr());
      if (!is_passed_on && has_moved_with_it(value.ptr()) && has_moved_with_it(place)) {
        matches.leaves.push_back({.tensor = &THPVariable_Unpack(value.ptr()), .out = &THPVariable_Unpack(place)});
        matches.edges.push_back(edge);
      } else {
        matches.assignments.push_back(
            {out, py::reinterpret_borrow<py::object>(name), attributes[name], /*is_attribute=*/true});
      }
    }
    matches.moved.insert(matches.moved.end(), {attributes, earlier});
  }

  void match_edges(Edges edges, Edges out_edges) {
    py::dict unmatched;
    for (uint32_t edge = out_edges.first(); edge < out_edges.end(); ++edge)
      unmatched[out_edges.key_or_position(edge)] = edge;
    const py::object pop = unmatched.attr("pop");
    for (uint32_t edge = edges.first(); edge < edges.end(); ++edge) {
      const py::object partner = pop(edges.key_or_position(edge), py::none());
      if (partner.is_none()) {
        TORCH_CHECK_VALUE(!source_.leads_to_movables(source_.edges[edge]) && takes_new_keys(out_edges),
                          "out has no place for ", path_to(source_, edge));
        assign(edges, edge, out_edges, Tree::kNoEdge);
      } else if (const auto out_edge = partner.cast<uint32_t>(); !match_movables(edge, out_edge)) {
        assign(edges, edge, out_edges, out_edge);
      }
    }
    for (const auto& [key, position] : unmatched) {
      const auto extra = position.cast<uint32_t>();
      TORCH_CHECK_VALUE(false, "out has ", out_.leads_to_movables(out_.edges[extra]) ? "tensors" : "a value", " at ",
                        path_to(out_, extra), ", where the batch has none");
    }
  }

  static bool takes_new_keys(Edges edges) {
    const Kind kind = edges.node.kind;
    if (!edges.are_attributes) return kind == Kind::Dict || kind == Kind::OrderedDict;
    return Py_TYPE(edges.tree.edges[edges.node.edge].value.ptr())->tp_dictoffset != 0;
  }

  // The value is put in its container, and is never written into the one that it replaces: that may be an earlier
  // batch's.
  void assign(Edges edges, uint32_t edge, Edges out_edges, uint32_t out_edge) {
    const Node& holder = out_edges.node;
    const py::object& value = source_.edges[edge].value;
    const bool exists = out_edge != Tree::kNoEdge;
    if (exists && value.is(out_.edges[out_edge].value)) return;
    const py::handle container = out_.edges[holder.edge].value;
    if (out_edges.are_attributes) {
      const py::object key = exists ? out_.edges[out_edge].key : edges.key_or_position(edge);
      matches.assignments.push_back({container, key, value, /*is_attribute=*/true});
    } else if (holder.kind == Kind::List || takes_new_keys(out_edges)) {
      matches.assignments.push_back({container, edges.key_or_position(edge), value, /*is_attribute=*/false});
    } else if (holder.kind != Kind::Mapping || holder.hides_items) {  // otherwise its attributes hold the item
      require_same_value(edge, out_edge);
    }
  }

  void require_same_value(uint32_t edge, uint32_t out_edge) const {
    TORCH_CHECK_VALUE(is_same_value(source_.edges[edge].value, out_.edges[out_edge].value), "out has another value at ",
                      path_to(source_, edge),
                      ", in a container whose values torchferry cannot replace. Use a list, a dict or a dataclass, or "
                      "pass only the tensors");
  }

  const Tree& source_;
  const Tree& out_;
  MoveTensor move_;
};

}  // namespace

void Matches::assign() const {
  for (const auto& [container, key, value, is_attribute] : assignments) {
    if (is_attribute) {
      set_attribute(container, key, value);
    } else if (PyList_Check(container.ptr())) {
      checked(PyList_SetItem(container.ptr(), key.cast<Py_ssize_t>(), value.inc_ref().ptr()));
    } else {
      checked(
          (PyODict_Check(container.ptr()) ? PyODict_SetItem : PyDict_SetItem)(container.ptr(), key.ptr(), value.ptr()));
    }
  }
}

Matches match_trees(const Tree& source, const Tree& out, MoveTensor move) {
  Matcher matcher(source, out, move);
  matcher.match_roots();
  return std::move(matcher.matches);
}

}  // namespace ferry::python
