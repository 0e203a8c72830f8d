#include "python/walk/match.h"

namespace ferry::python {
namespace {

class Matcher {
 public:
  Matcher(const Tree& source, const Tree& out) : source_(source), out_(out) {}

  void match(uint32_t edge, uint32_t out_edge) {
    const Target ours = source_.edges[edge].target;
    const Target theirs = out_.edges[out_edge].target;
    const bool is_movable = source_.leads_to_movables(source_.edges[edge]);
    if (!is_movable && !out_.leads_to_movables(out_.edges[out_edge])) return;
    const auto describe = [](const Edge& at) { return Py_TYPE(at.value.ptr())->tp_name; };
    TORCH_CHECK_VALUE(ours.is == theirs.is, "out has a ", describe(out_.edges[out_edge]), " in place of a ",
                      describe(source_.edges[edge]), " (at ", path_to(source_, edge), ")");
    if (ours.is == Target::Is::Tensor) {
      matches.leaves.push_back(source_.leaves[ours.index]);
      matches.leaves.back().out = out_.leaves[theirs.index].tensor;
      return matches.edges.push_back(edge);
    }
    const Node& node = source_.nodes[ours.index];
    const Node& out_node = out_.nodes[theirs.index];
    TORCH_CHECK_VALUE(node.kind != Kind::OwnTo && out_node.kind != Kind::OwnTo,
                      "out cannot be used with an object that its own `to` moves. Describe its class with "
                      "torchferry.register (at ",
                      path_to(source_, edge), ")");
    match_edges({node.first_item, node.first_attribute}, {out_node.first_item, out_node.first_attribute});
    match_edges({node.first_attribute, node.end}, {out_node.first_attribute, out_node.end});
  }

  Matches matches;

 private:
  struct EdgeRange {
    uint32_t first;
    uint32_t end;
  };

  static py::object key_or_position(const Tree& tree, EdgeRange edges, uint32_t edge) {
    const py::object& key = tree.edges[edge].key;
    return key ? py::reinterpret_borrow<py::object>(attribute_name(key)) : py::int_(edge - edges.first);
  }

  void match_edges(EdgeRange edges, EdgeRange out_edges) {
    py::dict unmatched;
    for (uint32_t edge = out_edges.first; edge < out_edges.end; ++edge)
      unmatched[key_or_position(out_, out_edges, edge)] = edge;
    const py::object pop = unmatched.attr("pop");
    for (uint32_t edge = edges.first; edge < edges.end; ++edge) {
      const py::object partner = pop(key_or_position(source_, edges, edge), py::none());
      if (!partner.is_none()) match(edge, partner.cast<uint32_t>());
      TORCH_CHECK_VALUE(!partner.is_none() || !source_.leads_to_movables(source_.edges[edge]), "out has no place for ",
                        path_to(source_, edge));
    }
    for (const auto& [key, extra] : unmatched) {
      TORCH_CHECK_VALUE(!out_.leads_to_movables(out_.edges[extra.cast<uint32_t>()]), "out has tensors at ",
                        path_to(out_, extra.cast<uint32_t>()), ", where the batch has none");
    }
  }

  const Tree& source_;
  const Tree& out_;
};

}  // namespace

Matches match_tensors(const Tree& source, const Tree& out) {
  Matcher matcher(source, out);
  matcher.match(0, 0);
  return std::move(matcher.matches);
}

}  // namespace ferry::python
