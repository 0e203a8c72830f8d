#include <ATen/SavedTensorHooks.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/PyInterpreter.h>
#include <torch/csrc/autograd/python_variable.h>

#include "core/activations/saved_activation.h"
#include "core/device/autograd_thread.h"
#include "python/bindings.h"

namespace ferry::python {
namespace {

struct DeleteWithoutGil {
  void operator()(core::SavedActivation* saved) const {
    const WithoutGil released;
    delete saved;
  }
};
using SavedHolder = std::unique_ptr<core::SavedActivation, DeleteWithoutGil>;

SavedHolder pack_saved(py::handle object, core::ActivationBudget budget) {
  TORCH_CHECK_TYPE(THPVariable_Check(object.ptr()), "Expected a tensor, but got a ", Py_TYPE(object.ptr())->tp_name);
  const at::Tensor& tensor = THPVariable_Unpack(object.ptr());
  const bool may_leave =
      is_exactly_tensor(object) && (!tensor.is_view() || is_exactly_tensor(checked(THPVariable_Wrap(tensor._base()))));
  const WithoutGil released;
  return SavedHolder(new core::SavedActivation(tensor, may_leave, budget));
}

py::object unpack_saved(const core::SavedActivation& saved) {
  at::Tensor tensor;
  {
    const WithoutGil released;
    tensor = saved.unpack();
    core::note_backward(tensor.device());
  }
  return checked(THPVariable_Wrap(tensor));
}

// The context manager. No Python code runs in its two methods, so Ctrl-C cannot leave the hooks behind.
class ActivationHooks {
 public:
  explicit ActivationHooks(core::ActivationBudget budget)
      : pack_(py::cpp_function([budget](py::handle tensor) { return pack_saved(tensor, budget); })),
        unpack_(py::cpp_function(unpack_saved)) {}

  void enter() const {
    const auto owned = [](py::object hook) { return c10::SafePyObject(hook.release().ptr(), getPyInterpreter()); };
    at::SavedTensorDefaultHooks::lazy_initialize();
    at::SavedTensorDefaultHooks::push_hooks(owned(pack_), owned(unpack_));
    watches().emplace_back();
  }

  static void exit(const ActivationHooks& /*self*/, py::handle error_type, const py::args& /*error*/) {
    at::SavedTensorDefaultHooks::pop_hooks();
    if (!watches().empty()) watches().pop_back();
    if (!error_type.is_none()) return;
    HANDLE_TH_ERRORS  // makes warnings Python's
        const WithoutGil released;
    core::end_offloaded_forward();
    END_HANDLE_TH_ERRORS_PYBIND
  }

 private:
  // One per context that this thread is inside of.
  static std::list<core::StreamWatch>& watches() {
    thread_local std::list<core::StreamWatch> open;
    return open;
  }

  py::object pack_, unpack_;
};

}  // namespace

void bind_activations(py::module_& module) {
  const py::class_<core::SavedActivation, SavedHolder> saved(module, "SavedActivation");
  py::class_<ActivationHooks>(module, "ActivationHooks")
      .def(py::init<core::ActivationBudget>())
      .def("__enter__", &ActivationHooks::enter)
      .def("__exit__", &ActivationHooks::exit);
}

}  // namespace ferry::python
