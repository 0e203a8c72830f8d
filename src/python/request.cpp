#include "python/request.h"

#include <torch/csrc/Device.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/utils/device_lazy_init.h>

#include "core/device/lane.h"

namespace ferry::python {
namespace {

bool is_given(py::handle argument) { return argument && !argument.is_none(); }

std::string repr_of(py::handle object) { return py::repr(object); }

c10::Device parse_device(py::handle device) {
  if (THPDevice_Check(device.ptr())) return reinterpret_cast<THPDevice*>(device.ptr())->device;
  try {
    return parse_device(checked(PyObject_CallOneArg(reinterpret_cast<PyObject*>(&THPDeviceType), device.ptr())));
  } catch (const py::error_already_set& error) {
    TORCH_CHECK_TYPE(!error.matches(PyExc_TypeError), "device must be a torch.device, a string or an index, but is ",
                     repr_of(device), ".");
    const bool names_sim = repr_of(device).starts_with("'sim") && !c10::is_privateuse1_backend_registered();
    TORCH_CHECK(!names_sim, "The device ", repr_of(device), " does not exist until torchferry.sim.enable() is called.");
    throw;
  }
}

at::ScalarType parse_dtype(py::handle dtype) {
  TORCH_CHECK_TYPE(THPDtype_Check(dtype.ptr()), "dtype must be a torch.dtype or a mapping from keys to them, but has ",
                   repr_of(dtype), ".");
  const at::ScalarType type = scalar_type_of(dtype);
  TORCH_CHECK_VALUE(c10::isFloatingType(type), "dtype must be a floating-point type, but is ", repr_of(dtype),
                    ". Only floating-point tensors are cast.");
  return type;
}

py::object parse_skip_keys(py::handle keys) {
  if (PyTuple_CheckExact(keys.ptr()) && PyTuple_GET_SIZE(keys.ptr()) == 0) return {};
  if (PyUnicode_Check(keys.ptr())) return parse_skip_keys(py::make_tuple(keys));
  try {
    return checked(PyFrozenSet_New(keys.ptr()));
  } catch (const py::error_already_set&) {
    throw_with_remark(std::current_exception(), "skip_keys must be a string or a collection of hashable keys");
  }
}

}  // namespace

at::ScalarType scalar_type_of(py::handle dtype) {
  return dtype.is_none() ? at::ScalarType::Undefined : reinterpret_cast<THPDtype*>(dtype.ptr())->scalar_type;
}

Request::Request(py::handle device_argument, py::handle dtype_argument, py::handle skip_keys_argument,
                 core::Options options)
    : device(parse_device(device_argument)), options(options), use_engine(!core::has_dispatch_modes()) {
  TORCH_CHECK_VALUE(!options.pin_results || device.is_cpu(), "pin_memory is for moves to the CPU, and not to ", device,
                    ".");
  if (is_given(skip_keys_argument)) skip_keys = parse_skip_keys(skip_keys_argument);
  if (is_given(dtype_argument)) {
    if (py::hasattr(dtype_argument, "keys")) {
      dtype_by_key = py::dict();
      checked(PyDict_Merge(dtype_by_key.ptr(), dtype_argument.ptr(), /*override=*/1));
      for (const auto& [key, value] : py::dict(dtype_by_key)) {
        if (!value.is_none()) parse_dtype(value);
      }
    } else {
      dtype = parse_dtype(dtype_argument);
    }
  }
  device_is_real = use_engine || core::is_present(device);
  if (!device_is_real) return;
  core::require_device(device);
  torch::utils::maybe_initialize_device(device);
  device = core::resolve(device);
}

Request::Request(py::handle skip_keys_argument) : moves(false), use_engine(false) {
  if (is_given(skip_keys_argument)) skip_keys = parse_skip_keys(skip_keys_argument);
}

py::object Request::device_object() const { return checked(THPDevice_New(device)); }

}  // namespace ferry::python
