// The scheduler may take the GIL while it holds its own lock, so each call into it releases the GIL first.
#include <c10/util/ScopeExit.h>
#include <pybind11/stl.h>
#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "core/weights/budget.h"
#include "core/weights/streamer.h"
#include "python/bindings.h"
#include "python/private_cpython.h"

namespace ferry::python {
namespace {

constexpr Py_ssize_t kMostItemsSearched = 256;  // in one container, so that a growing log does not slow each call

using core::WeightStreamer;
using Indices = std::vector<size_t>;
using WeightArguments = std::tuple<std::string, at::Tensor, std::vector<core::FileRange>, at::ScalarType>;
using UnitArguments = std::pair<std::vector<WeightArguments>, core::OffloadPlan::Unit>;

std::shared_ptr<WeightStreamer> make_streamer(c10::Device device, const std::vector<UnitArguments>& units,
                                              py::object read, size_t spare_host_bytes, size_t slab_bytes) {
  const std::shared_ptr<py::object> reader(new py::object(std::move(read)), [](py::object* owned) {
    const WithGil gil;
    delete owned;
  });
  const auto read_with_gil = [reader](size_t weight) {
    const WithGil gil;
    return (*reader)(weight).cast<at::Tensor>();
  };
  core::StoreSpec spec{{}, read_with_gil, spare_host_bytes, slab_bytes};
  for (const auto& [weights, planned] : units) {
    spec.units.push_back({{}, planned.on_disk, planned.access, planned.rows, planned.cache});
    for (const auto& [name, like, ranges, dtype] : weights) {
      spec.units.back().weights.push_back({name, like, ranges, dtype});
    }
  }
  const auto destroy = [](WeightStreamer* streamer) {
    if (!streamer->scheduler.fork_guard.in_own_process()) return;  // Note [Fork]
    std::optional<WithoutGil> released;  // a graph may be the last owner, and any thread may drop that
    if (PyGILState_Check() != 0) released.emplace();
    delete streamer;
  };
  const WithoutGil released;
  return {new WeightStreamer(device, std::move(spec)), destroy};
}

py::object run_forward(WeightStreamer& streamer, bool whole, const py::object& function) {
  py::object result;
  const WithoutGil released;
  streamer.run_forward(whole, [&] {
    const WithGil gil;
    result = function();
  });
  return result;
}

// `on_replaced(weight, dtype)` is called afterwards for each weight whose data `function` has set.
py::object with_weights(WeightStreamer& streamer, const Indices& units, py::handle function, py::handle on_replaced,
                        const std::optional<core::Rows>& rows) {
  if (streamer.has_lent(units)) return function();
  py::object result;
  WeightStreamer::Replaced replaced;
  std::exception_ptr error;
  try {
    const WithoutGil released;
    const auto body = [&] {
      const WithGil gil;
      result = function();
    };
    streamer.with_weights(units, rows, body, replaced);
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  for (const auto& [weight, dtype] : replaced) {
    if (!on_replaced.is_none()) on_replaced(weight, py::handle(reinterpret_cast<PyObject*>(torch::getTHPDtype(dtype))));
  }
  if (error) std::rethrow_exception(error);
  return result;
}

py::object with_piece(WeightStreamer& streamer, const Indices& units, core::Rows rows, bool last, py::handle function) {
  py::object result;
  const WithoutGil released;
  streamer.with_piece(units, std::move(rows), last, [&](const std::vector<at::Tensor>& pieces) {
    const WithGil gil;
    result = function(pieces);
  });
  return result;
}

py::object lent(const WeightStreamer& streamer, size_t weight, py::handle type, bool for_writing) {
  return checked(THPVariable_Wrap(streamer.lent(weight, for_writing), reinterpret_cast<PyTypeObject*>(type.ptr())));
}

// For each (tensor, weight, class, value): that weight in its slot, with the tensor's attributes other than its value.
// It is the tensor itself if the weight is None, if `torch.utils.swap_tensors` has given the tensor another value, or
// if it requires grad, since the gradient must reach it.
py::list lent_forms(const WeightStreamer& streamer, const py::list& members, py::handle value_name) {
  py::list forms;
  for (const py::handle member : members) {
    const py::handle tensor = PyTuple_GET_ITEM(member.ptr(), 0);
    const py::handle weight = PyTuple_GET_ITEM(member.ptr(), 1);
    const py::object own = checked(PyObject_GenericGetDict(tensor.ptr(), nullptr));
    const py::handle value = PyDict_GetItem(own.ptr(), value_name.ptr());
    if (weight.is_none() || !value || !value.equal(py::handle(PyTuple_GET_ITEM(member.ptr(), 3))) ||
        THPVariable_Unpack(tensor.ptr()).requires_grad()) {
      forms.append(tensor);
      continue;
    }
    const py::object form = lent(streamer, weight.cast<size_t>(), PyTuple_GET_ITEM(member.ptr(), 2), false);
    const py::object attributes = checked(PyObject_GenericGetDict(form.ptr(), nullptr));
    checked(PyDict_Update(attributes.ptr(), own.ptr()));
    checked(PyDict_DelItem(attributes.ptr(), value_name.ptr()));
    forms.append(form);
  }
  return forms;
}

// Gives each member the attributes that the call has set on its form. Those that hold a member's parts are not such.
void keep_attributes(const py::list& members, const py::list& forms, const py::list& with_parts) {
  for (size_t position = 0; position < members.size(); ++position) {
    PyObject* tensor = PyTuple_GET_ITEM(PyList_GET_ITEM(members.ptr(), position), 0);
    PyObject* set = instance_dict(PyList_GET_ITEM(forms.ptr(), position));
    PyObject* own = instance_dict(tensor);
    if (set == nullptr || own == nullptr || set == own || PyDict_GET_SIZE(set) == 0) continue;
    checked(PyDict_Merge(own, set, /*override=*/static_cast<int>(!with_parts.contains(position))));
  }
}

// Null unless the tensor is a lent weight, or a view or a cast of one.
const core::Window* window_of(at::Tensor tensor) {
  if (tensor.key_set().has(c10::DispatchKey::FuncTorchGradWrapper)) {
    tensor = py::module_::import("torch.func").attr("debug_unwrap")(tensor).cast<at::Tensor>();
  }
  return core::Window::of(tensor);
}

bool is_temporary(py::handle tensor) {
  const core::Window* window = window_of(THPVariable_Unpack(tensor.ptr()));
  return window != nullptr && window->may_close && window->is_open();
}

// Replaces the views of weights in these dicts, and in the plain lists and dicts among their values, by clones.
// `usual_keys` are those that each dict is expected to begin with. Their values are not even looked at.
void clone_views_in(const py::list& dicts, const py::tuple& usual_keys) {
  std::vector<std::pair<py::object, py::object>> found;
  const auto search = [&](PyObject* container, bool may_descend, const auto& self) -> void {
    const auto meet = [&](const auto& key, PyObject* value) {
      if (is_exactly_tensor(value)) {
        if (is_temporary(value)) found.emplace_back(py::reinterpret_borrow<py::object>(container), key());
      } else if (may_descend && (PyDict_CheckExact(value) || PyList_CheckExact(value))) {
        self(value, false, self);
      }
    };
    if (PyList_Check(container)) {
      for (Py_ssize_t index = 0; index < std::min(PyList_GET_SIZE(container), kMostItemsSearched); ++index) {
        meet([index] { return py::int_(index); }, PyList_GET_ITEM(container, index));
      }
      return;
    }
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    for (Py_ssize_t position = 0;
         position < kMostItemsSearched && PyDict_Next(container, &position, &key, &value) != 0;) {
      const bool is_usual = may_descend && position <= PyTuple_GET_SIZE(usual_keys.ptr()) &&
                            key == PyTuple_GET_ITEM(usual_keys.ptr(), position - 1);
      if (!is_usual) meet([&key] { return py::reinterpret_borrow<py::object>(key); }, value);
    }
  };
  for (const py::handle dict : dicts) search(dict.ptr(), true, search);
  for (const auto& [container, key] : found) container[key] = container[key].attr("clone")();
}

// Calls `function`, which may open the scopes, and closes them again. No line of Python lies between for Ctrl-C to stop
// at. A closed scope's `tensors` is None.
py::object closing_scopes(const py::list& scopes, py::handle function) {
  const auto close = c10::make_scope_exit([&] {
    for (const py::handle scope : scopes) {
      if (PyObject_SetAttrString(scope.ptr(), "tensors", Py_None) < 0) PyErr_Clear();
    }
  });
  return function();
}

// Binds a method of the streamer's scheduler.
template <class Result, class... Arguments>
auto of_scheduler(Result (core::WeightScheduler::*method)(Arguments...)) {
  return
      [method](WeightStreamer& streamer, Arguments... arguments) { return (streamer.scheduler.*method)(arguments...); };
}

}  // namespace

void bind_streamer(py::module_& module) {
  using core::WeightScheduler;
  using KeptIn = core::WeightStore::KeptIn;
  const py::call_guard<WithoutGil> without_gil;
  py::enum_<KeptIn>(module, "KeptIn")
      .value("PINNED", KeptIn::Pinned)
      .value("PAGEABLE", KeptIn::Pageable)
      .value("DISK", KeptIn::Disk);
  using Traffic = WeightScheduler::Traffic;
  py::class_<Traffic>(module, "Traffic")
      .def_readonly("forwards", &Traffic::forwards)
      .def_readonly("bytes", &Traffic::bytes)
      .def_readonly("hits", &Traffic::hits)
      .def_readonly("misses", &Traffic::misses);
  py::class_<WeightStreamer, std::shared_ptr<WeightStreamer>>(module, "WeightStreamer")
      .def(py::init(&make_streamer))
      .def("run_forward", run_forward)
      .def("is_running", &WeightStreamer::is_running)
      .def("with_weights", with_weights)
      .def("with_piece", with_piece)
      .def("has_lent", [](const WeightStreamer& streamer, const Indices& units) { return streamer.has_lent(units); })
      .def_property_readonly("has_slots",
                             [](const WeightStreamer& streamer) { return streamer.scheduler.lane != nullptr; })
      .def(
          "rows_per_piece",
          [](WeightStreamer& streamer, const Indices& units) { return streamer.scheduler.rows_per_piece(units); },
          without_gil)
      .def("rows_of", &WeightStreamer::rows_of, without_gil)
      .def("read_rows", of_scheduler(&WeightScheduler::read_rows), without_gil)
      .def("traffic", of_scheduler(&WeightScheduler::traffic), without_gil)
      .def("lent", lent)
      .def("lent_forms", lent_forms)
      .def("read", &WeightStreamer::read, without_gil)
      .def("write", &WeightStreamer::write, py::call_guard<torch::PyWarningHandler, WithoutGil>())  // it may pin
      .def("replace", &WeightStreamer::replace, without_gil)
      .def("cast", &WeightStreamer::cast, without_gil)
      .def("open", of_scheduler(&WeightScheduler::open), without_gil)
      .def("close", of_scheduler(&WeightScheduler::close), without_gil)
      .def("share", of_scheduler(&WeightScheduler::share), without_gil)
      .def("revision", of_scheduler(&WeightScheduler::revision), py::arg(), py::arg() = py::none(), without_gil)
      .def("kept_in", of_scheduler(&WeightScheduler::kept_in), without_gil)
      .def("discard_before", of_scheduler(&WeightScheduler::discard_before), without_gil)
      .def("place_in_scratch", of_scheduler(&WeightScheduler::place_in_scratch), without_gil)
      .def("load", of_scheduler(&WeightScheduler::load), py::call_guard<torch::PyWarningHandler, WithoutGil>());
  module.def("has_lane", [](c10::Device device) { return core::Lane::find(device) != nullptr; }, without_gil);
  module.def("will_close_windows", WeightStreamer::will_close_windows);
  module.def("is_temporary", is_temporary);
  module.def("is_lent", [](py::handle tensor) { return window_of(THPVariable_Unpack(tensor.ptr())) != nullptr; });
  module.def("keep_attributes", keep_attributes);
  module.def("clone_views_in", clone_views_in);
  module.def("closing_scopes", closing_scopes);
  module.attr("LARGEST_SLAB") = core::kLargestSlab;
}

}  // namespace ferry::python
