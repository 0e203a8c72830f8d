#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_variable.h>

#include "core/offload/residency.h"
#include "core/offload/scheduler.h"
#include "core/runtime/private_torch.h"
#include "python/bindings.h"
#include "python/move.h"

namespace ferry::python {
namespace {

using core::WeightScheduler;
using UnitArguments = std::vector<std::pair<std::vector<py::object>, bool>>;

at::Tensor tensor_in(py::handle object) {
  TORCH_CHECK_TYPE(THPVariable_Check(object.ptr()), "Expected a tensor, but got a ", Py_TYPE(object.ptr())->tp_name);
  return THPVariable_Unpack(object.ptr());
}

core::WeightReader python_reader(py::object read) {
  const std::shared_ptr<py::object> shared(new py::object(std::move(read)), [](py::object* owned) {
    const WithGil gil;
    delete owned;
  });
  return [shared](size_t unit, size_t weight) {
    const WithGil gil;
    return tensor_in((*shared)(unit, weight));
  };
}

// The scheduler may take the GIL while it holds its own lock, so each call into it releases the GIL first.
std::shared_ptr<WeightScheduler> make_scheduler(py::handle device, const UnitArguments& units, py::object read,
                                                size_t slab_bytes) {
  std::vector<core::UnitSpec> specs;
  for (const auto& [weights, on_disk] : units) {
    core::UnitSpec& spec = specs.emplace_back();
    for (const py::object& weight : weights) spec.weights.push_back(tensor_in(weight));
    spec.on_disk = on_disk;
  }
  const c10::Device target = Request(device, {}, {}, core::Options()).device;
  core::WeightReader reader = python_reader(std::move(read));
  const auto destroy = [](WeightScheduler* scheduler) {
    if (!scheduler->fork_guard.in_own_process()) return;  // Note [Fork]
    const WithoutGil released;
    delete scheduler;
  };
  const WithoutGil released;
  return {new WeightScheduler(target, specs, std::move(reader), slab_bytes), destroy};
}

// Construction and `borrow` are two steps, so that Python can enter a `try` between them and survive Ctrl-C.
class PythonLoan {
 public:
  explicit PythonLoan(std::shared_ptr<WeightScheduler> scheduler) : scheduler_(std::move(scheduler)) {}
  PythonLoan(const PythonLoan&) = delete;
  PythonLoan& operator=(const PythonLoan&) = delete;
  ~PythonLoan() {
    if (!loan_.slots.empty() && scheduler_->fork_guard.in_own_process()) give_back(/*run_ahead=*/false);
  }

  py::list borrow(const std::vector<size_t>& units, bool in_forward, const py::type& type) {
    std::vector<at::Tensor> tensors;
    {
      const WithoutGil released;
      tensors = scheduler_->lend(units, in_forward, loan_);
    }
    py::list wrapped;
    for (const at::Tensor& tensor : tensors) {
      wrapped.append(checked(THPVariable_Wrap(tensor, reinterpret_cast<PyTypeObject*>(type.ptr()))));
    }
    return wrapped;
  }

  bool holds(py::handle object) const {
    return THPVariable_Check(object.ptr()) && loan_.holds(THPVariable_Unpack(object.ptr()));
  }

  void give_back(bool run_ahead) {
    const WithoutGil released;
    scheduler_->give_back(std::exchange(loan_, {}), run_ahead);
  }

 private:
  std::shared_ptr<WeightScheduler> scheduler_;
  core::WeightLoan loan_;
};

py::object read_weight(WeightScheduler& scheduler, size_t unit, size_t weight) {
  at::Tensor values;
  {
    const WithoutGil released;
    values = scheduler.read(unit, weight);
  }
  return checked(THPVariable_Wrap(std::move(values)));
}

void write_weight(WeightScheduler& scheduler, size_t unit, size_t weight, py::handle values) {
  const at::Tensor tensor = tensor_in(values);
  const WithoutGil released;
  scheduler.write(unit, weight, tensor);
}

// Makes reading a wrapper subclass's null data pointer an error. `tensor.data = wrapper` copies that pointer, and no
// Python hook sees it.
void forbid_memory(py::handle wrapper, std::string reason) {
  core::forbid_data_access(tensor_in(wrapper).storage(), std::move(reason));
}

// Walks `object` as `torchferry.to` does, but replaces each leaf with `function(leaf)` and moves nothing.
py::object map_leaves(py::handle object, py::object function, py::handle skip_keys) {
  Request request(py::str("cpu"), {}, skip_keys, core::Options());
  request.use_engine = false;
  request.call_to = std::move(function);
  return move_now(object, request);
}

}  // namespace

void bind_offload(py::module_& module) {
  const py::call_guard<WithoutGil> without_gil;
  py::class_<WeightScheduler, std::shared_ptr<WeightScheduler>>(module, "WeightScheduler")
      .def(py::init(&make_scheduler))
      .def("open", &WeightScheduler::open, without_gil)
      .def("close", &WeightScheduler::close, without_gil)
      .def("end_forward", &WeightScheduler::end_forward, without_gil)
      .def("wait_for_loads", &WeightScheduler::wait_for_loads, without_gil)
      .def("invalidate", &WeightScheduler::invalidate, without_gil)
      .def("discard_before", &WeightScheduler::discard_before, without_gil)
      .def("read", read_weight)
      .def("write", write_weight);
  py::class_<PythonLoan>(module, "WeightLoan")
      .def(py::init<std::shared_ptr<WeightScheduler>>())
      .def("borrow", &PythonLoan::borrow)
      .def("holds", &PythonLoan::holds)
      .def("give_back", &PythonLoan::give_back);
  module.def("plan_residency",
             [](const std::vector<size_t>& unit_bytes, const std::vector<std::vector<size_t>>& blocks, size_t budget) {
               const core::Residency plan = core::plan_residency(unit_bytes, blocks, budget);
               return std::pair(plan.resident, plan.slot_bytes);
             });
  module.def("forbid_memory", forbid_memory);
  module.def("map_leaves", map_leaves);
  module.attr("WEIGHT_ALIGNMENT") = core::kAlignment;
  module.attr("LARGEST_SLAB") = core::kLargestSlab;
}

}  // namespace ferry::python
