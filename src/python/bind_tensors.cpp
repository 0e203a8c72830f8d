// What the package does to single tensors, and Python cannot.
#include <torch/csrc/utils/pybind.h>

#include "core/runtime/private_torch.h"
#include "core/transfer/plan.h"
#include "python/bindings.h"

namespace ferry::python {
namespace {

// Exchanges the contents and the classes of two tensors, with no line of Python in between for Ctrl-C to stop at.
void swap_tensors(const py::object& swap_contents, py::handle first, py::handle second) {
  const py::type first_class = py::type::of(first);
  const py::type second_class = py::type::of(second);
  const auto set_classes = [&](const py::type& of_first, const py::type& of_second) {
    first.attr("__class__") = of_first;
    second.attr("__class__") = of_second;
  };
  set_classes(second_class, first_class);
  try {
    swap_contents(first, second);
  } catch (...) {
    set_classes(first_class, second_class);
    throw;
  }
}

// Makes reading a wrapper subclass's null data pointer an error. `tensor.data = wrapper` copies that pointer, and no
// Python hook sees it.
void forbid_memory(const at::Tensor& wrapper, std::string reason) {
  core::forbid_data_access(*wrapper.storage().unsafeGetStorageImpl(), std::move(reason));
}

void share_version(const at::Tensor& tensor, const at::Tensor& other) {
  tensor.unsafeGetTensorImpl()->set_version_counter(other.unsafeGetTensorImpl()->version_counter());
}

}  // namespace

void bind_tensors(py::module_& module) {
  module.def("is_plain_data", core::is_plain_data);
  module.def("swap_tensors", swap_tensors);
  module.def("share_version", share_version);
  module.def("forbid_memory", forbid_memory);
}

}  // namespace ferry::python
