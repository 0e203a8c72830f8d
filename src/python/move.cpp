#include "python/move.h"

#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <unordered_map>

#include "core/transfer/download_watch.h"
#include "python/walk/match.h"

namespace ferry::python {

// It shows in the path of a warning.
constexpr const char* kAttributesKey = "<the attributes of its tensors>";

// A snapshot of the attributes of tensors that their own class has moved.
struct Move::Attributes {
  py::list owners;
  py::list values;  // a dict for each owner
  std::optional<Request> request;
  std::unique_ptr<Move> move;
};

Move::Move(py::handle object, const Request& request, FindResults find_results) : request_(request) {
  flatten(object, request, tree_);
  move_foreign_tensors();
  if (find_results) use_results(find_results);
  if (needs_engine()) {
    size_t current_leaf = core::kNoLeaf;
    try {
      const WithoutGil released;
      flight_.emplace(std::span(tree_.leaves.data(), tree_.leaves.size()), request.device, request.options,
                      current_leaf);
      if (!request.options.deferred) results_ = flight_->land(current_leaf);
    } catch (const std::exception&) {
      rethrow_with_path(tree_, edge_of(current_leaf));
    }
  }
  if (!request.options.deferred) return;
  if (request.preserve) hold_tensors_that_stay();
  release_sources(tree_,
                  [this](size_t leaf) { return tree_.tensors[leaf].result || (flight_ && flight_->replaces(leaf)); });
}

Move::~Move() {
  if (!flight_ || flight_->has_landed()) return;
  const WithoutGil released;  // freeing device memory may call the driver
  flight_.reset();
}

void Move::use_results(FindResults find_results) {
  std::vector<at::Tensor> found;
  {
    const WithoutGil released;
    found = find_results({tree_.leaves.data(), tree_.leaves.size()});
  }
  for (size_t index = 0; index < found.size(); ++index) tree_.leaves[index].already_moved |= found[index].defined();
  const CollectorPause pause(found.size() > 1);
  wrap(found);
}

// A clone that stays on another device than the target is ordered on this thread's stream, and may be taken on another.
void Move::hold_tensors_that_stay() {
  std::unordered_map<c10::Device, std::vector<core::Leaf>> leaves_on;
  for (size_t index = 0; index < tree_.tensors.size(); ++index) {
    if (!tree_.tensors[index].stays) continue;
    const c10::Device device = tree_.leaves[index].tensor->device();
    if (!device.is_cpu() && device != request_.device) leaves_on[device].push_back(tree_.leaves[index]);
  }
  size_t current_leaf = core::kNoLeaf;
  for (const auto& [device, leaves] : leaves_on) {
    staying_.emplace_front(leaves, device, core::Options::asynchronous(/*packed=*/false), current_leaf);
  }
}

bool Move::needs_engine() const {
  if (request_.options.deferred) return request_.device_is_real && !tree_.leaves.empty();
  return std::any_of(tree_.leaves.begin(), tree_.leaves.end(), [this](const core::Leaf& leaf) {
    return !leaf.already_moved && (request_.options.pin_results || leaf.tensor->device() != request_.device ||
                                   leaf.dtype != leaf.tensor->scalar_type());
  });
}

uint32_t Move::edge_of(size_t leaf) const {
  return leaf < tree_.tensors.size() ? tree_.tensors[leaf].edge : Tree::kNoEdge;
}

void Move::move_foreign_tensors() {
  for (size_t index = 0; index < tree_.tensors.size(); ++index) {
    TensorSlot& slot = tree_.tensors[index];
    if (!slot.foreign) continue;
    core::Leaf& leaf = tree_.leaves[index];
    py::object moved;
    try {
      moved = call_users_to([&] { return call_tensor_to(slot, leaf); });
    } catch (const std::exception&) {
      rethrow_with_path(tree_, slot.edge);
    }
    if (request_.options.pin_results && !slot.stays)
      moved = (moved.is_none() ? tree_.edges[slot.edge].value : moved).attr("pin_memory")();
    leaf.already_moved = true;
    if (moved.is_none() || moved.is(tree_.edges[slot.edge].value)) continue;
    if (THPVariable_Check(moved.ptr())) leaf.tensor = &THPVariable_Unpack(moved.ptr());
    if (request_.preserve && request_.preserves_attributes) collect_attributes(tree_.edges[slot.edge].value, moved);
    slot.result = std::move(moved);
  }
  if (attributes_) snapshot_attributes();
  if (!request_.options.deferred) return;
  for (const TensorSlot& slot : tree_.tensors) {
    if (slot.foreign) add_inner_tensors(slot.result ? slot.result : tree_.edges[slot.edge].value);
  }
  for (const at::Tensor& inner : inner_tensors_) tree_.leaves.push_back({.tensor = &inner, .already_moved = true});
}

// A subclass often gives its result the source's very attributes, or shallow copies, and the source may change them.
void Move::collect_attributes(py::handle source, const py::object& moved) {
  const py::handle ours = instance_dict(moved.ptr());
  const py::handle theirs = instance_dict(source.ptr());
  if (!ours || !theirs) return;
  const py::dict values;
  for (const auto& [name, value] : py::reinterpret_borrow<py::dict>(ours)) {
    const bool is_container = PyDict_Check(value.ptr()) || PyList_Check(value.ptr()) || PyTuple_Check(value.ptr());
    const bool is_passed_on = value.ptr() == PyDict_GetItem(theirs.ptr(), name.ptr());
    if (is_container || (is_passed_on && !is_scalar(Py_TYPE(value.ptr())))) values[name] = value;
  }
  if (values.empty()) return;
  if (ours.is(theirs)) checked(PyObject_GenericSetDict(moved.ptr(), checked(PyDict_Copy(ours.ptr())).ptr(), nullptr));
  if (!attributes_) attributes_ = std::make_unique<Attributes>();
  attributes_->owners.append(moved);
  attributes_->values.append(values);
}

// They are copied as values under `skip_keys` are.
void Move::snapshot_attributes() {
  Request& staying = attributes_->request.emplace(request_);
  staying.skip_keys = checked(PyFrozenSet_New(py::make_tuple(kAttributesKey).ptr()));
  staying.preserves_attributes = false;  // an attribute may lead back to its tensor
  attributes_->move = std::make_unique<Move>(py::dict(py::arg(kAttributesKey) = attributes_->values), staying);
}

void Move::assign_attributes() {
  const py::list copies = attributes_->move->finish()[kAttributesKey];
  for (size_t index = 0; index < copies.size(); ++index) {
    for (const auto& [name, value] : py::dict(copies[index]))
      set_attribute(py::object(attributes_->owners[index]), name, value);
  }
  attributes_.reset();
}

// A wrapper subclass has no memory of its own, so it is the tensors inside that must be handed to another stream.
void Move::add_inner_tensors(py::handle wrapper) {
  if (!THPVariable_Check(wrapper.ptr()) || !py::hasattr(wrapper, "__tensor_flatten__")) return;
  const py::object names = wrapper.attr("__tensor_flatten__")()[py::int_(0)];
  for (const py::handle name : names) {
    const py::object inner = wrapper.attr(name);
    if (THPVariable_Check(inner.ptr())) inner_tensors_.push_back(THPVariable_Unpack(inner.ptr()));
    add_inner_tensors(inner);
  }
}

// A download must be final when the user's `to` has returned, whatever that method does.
py::object Move::call_users_to(c10::function_ref<py::object()> call) const {
  if (!request_.device.is_cpu() || !request_.use_engine) return call();
  const core::DownloadWatch watch;
  py::object moved = call();
  const WithoutGil released;
  watch.synchronize();
  return moved;
}

py::object Move::call_tensor_to(const TensorSlot& slot, const core::Leaf& leaf) const {
  const py::object& tensor = tree_.edges[slot.edge].value;
  if (slot.stays) return tensor.attr("clone")();
  if (request_.call_to) return request_.call_to(tensor);

  const c10::Device source = leaf.tensor->device();
  py::dict keywords;
  if (leaf.dtype != leaf.tensor->scalar_type()) {
    keywords["dtype"] = py::handle(reinterpret_cast<PyObject*>(torch::getTHPDtype(leaf.dtype)));
  }
  const bool non_blocking =
      !slot.info->overrides_to && core::plain_copy_may_not_block(source, request_.device, request_.options);
  if (non_blocking) keywords["non_blocking"] = true;
  py::object moved = tensor.attr("to")(request_.device_object(), **keywords);
  if (moved.is(tensor)) return request_.options.snapshot ? tensor.attr("clone")() : moved;
  if (request_.use_engine && THPVariable_Check(moved.ptr())) {
    core::count_plain_copy(source, THPVariable_Unpack(moved.ptr()), non_blocking);
  }
  return moved;
}

void Move::call_own_to() {
  for (; next_own_to_ < tree_.nodes.size(); ++next_own_to_) {
    Node& node = tree_.nodes[next_own_to_];
    if (node.kind != Kind::OwnTo) continue;
    const py::object& object = tree_.edges[node.edge].value;
    try {
      py::object moved = call_users_to([&] {
        if (request_.call_to) return request_.call_to(object);
        const NativeRules& rules = native_rules();
        return (request_.for_sink ? rules.snapshot_by_own_to : rules.move_by_own_to)(object, request_.device_object());
      });
      if (!moved.is_none()) node.result = std::move(moved);
    } catch (const std::exception&) {
      rethrow_with_path(tree_, node.edge);
    }
  }
}

bool Move::is_done() {
  const WithoutGil released;
  return !flight_ || flight_->is_done();
}

bool Move::wait_until(Clock::time_point deadline) {
  if (!flight_) return true;
  if (!flight_->has_downloads()) return flight_->wait_until(deadline);
  const WithoutGil released;
  return flight_->wait_until(deadline);
}

void Move::wrap(std::vector<at::Tensor>& results) {
  for (size_t index = 0; index < results.size(); ++index) {
    if (!results[index].defined()) continue;
    TensorSlot& slot = tree_.tensors[index];
    slot.result =
        checked(slot.info->kind == Kind::TensorSubclass ? THPVariable_Wrap(results[index], slot.info->python_type())
                                                        : THPVariable_Wrap(std::move(results[index])));
  }
  results.clear();
}

py::object Move::finish(std::vector<at::Tensor>* landed) {
  call_own_to();
  if (attributes_) assign_attributes();
  for (size_t current_leaf = core::kNoLeaf; !staying_.empty(); staying_.pop_front())
    staying_.front().land(current_leaf);
  if (flight_ && !flight_->has_landed()) {
    size_t current_leaf = core::kNoLeaf;
    try {
      const WithoutGil released;
      results_ = flight_->land(current_leaf);
    } catch (const std::exception&) {
      rethrow_with_path(tree_, edge_of(current_leaf));
    }
  }
  if (landed != nullptr && !results_.empty()) {
    *landed = inner_tensors_;
    for (size_t index = 0; index < std::min(results_.size(), tree_.tensors.size()); ++index) {
      const py::object& foreign = tree_.tensors[index].result;
      const bool is_foreign = foreign && THPVariable_Check(foreign.ptr());
      landed->push_back(is_foreign ? THPVariable_Unpack(foreign.ptr()) : results_[index]);
    }
  }
  const CollectorPause pause(results_.size() > 1 && tree_.classes.empty());  // so that no user code sees it
  wrap(results_);
  py::object moved = rebuild(tree_, request_.policy);
  if (request_.options.deferred) tree_ = Tree();
  inner_tensors_.clear();
  return moved;
}

void Move::order_on_current_stream(std::span<const at::Tensor> landed) {
  if (!flight_ || !flight_->has_landed()) return;
  const WithoutGil released;
  flight_->order_on_current_stream(landed);
}

py::object move_now(py::handle object, const Request& request) { return Move(object, request).finish(); }

void move_into(py::handle object, py::handle out, const Request& request) {
  Tree sources;
  Tree outs;
  flatten(object, request, sources);
  flatten(out, request, outs);
  const Matches matches = match_trees(sources, outs, [&](py::handle tensor, at::ScalarType dtype) {
    Request alone = request;
    alone.dtype = dtype;
    return move_now(tensor, alone);
  });
  size_t current_leaf = core::kNoLeaf;
  try {
    const WithoutGil released;
    core::Flight(matches.leaves, request.device, request.options, current_leaf).land(current_leaf);
  } catch (const std::exception&) {
    rethrow_with_path(sources, current_leaf < matches.edges.size() ? matches.edges[current_leaf] : Tree::kNoEdge);
  }
  matches.assign();
}

}  // namespace ferry::python
