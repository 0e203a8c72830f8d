#include <torch/csrc/autograd/python_variable.h>

#include "core/handoff/inbox.h"
#include "core/handoff/loader_watch.h"
#include "core/handoff/segment_cache.h"
#include "python/bindings.h"

namespace ferry::python {
namespace {

using core::BatchWriter;

// Below this, copying takes less time than letting go of the GIL and getting it back may.
constexpr size_t kBytesWorthTheGil = size_t{1} << 20;

// From this size on, a copy takes about as long as torch needs to pass a descriptor.
constexpr size_t kBytesWorthADescriptor = size_t{1} << 20;

// Raises RecursionError where Python's own recursion would.
struct RecursionGuard {
  RecursionGuard() {
    if (Py_EnterRecursiveCall(" while collating a batch") != 0) throw py::error_already_set();
  }
  RecursionGuard(const RecursionGuard&) = delete;
  RecursionGuard& operator=(const RecursionGuard&) = delete;
  ~RecursionGuard() { Py_LeaveRecursiveCall(); }
};

// None unless `samples` is a list or a tuple of plain tensors that are alike.
py::object stack(BatchWriter& writer, py::handle samples) {
  if (!PyList_CheckExact(samples.ptr()) && !PyTuple_CheckExact(samples.ptr())) return py::none();
  c10::SmallVector<at::Tensor, 8> tensors;
  for (PyObject* sample : std::span(PySequence_Fast_ITEMS(samples.ptr()), PySequence_Fast_GET_SIZE(samples.ptr()))) {
    if (!is_exactly_tensor(sample)) return py::none();
    tensors.push_back(THPVariable_Unpack(sample));
  }
  if (tensors.empty() || !core::can_hand_off(tensors[0])) return py::none();
  std::optional<WithoutGil> released;
  if (tensors[0].nbytes() >= kBytesWorthTheGil / tensors.size()) released.emplace();
  at::Tensor stacked = writer.stack(tensors);
  released.reset();
  return checked(THPVariable_Wrap(std::move(stacked)));
}

// What `default_collate` returns. It spends a few microseconds on each key of a dict, so plain dicts are taken apart
// here, and it gets only the columns that `stack` cannot serve.
py::object collate(BatchWriter& writer, py::handle samples, py::handle default_collate) {
  const RecursionGuard depth;
  if (py::object stacked = stack(writer, samples); !stacked.is_none()) return stacked;
  const auto is_dict = [](py::handle sample) { return PyDict_CheckExact(sample.ptr()) != 0; };
  if (!PyList_CheckExact(samples.ptr()) || py::len(samples) == 0 ||
      !std::all_of(samples.begin(), samples.end(), is_dict)) {
    return default_collate(samples);
  }
  const py::tuple dicts = checked(PyList_AsTuple(samples.ptr()));
  py::dict batch;
  for (const py::handle key : checked(PyDict_Keys(dicts[0].ptr()))) {
    const py::list column(dicts.size());
    for (size_t index = 0; index < dicts.size(); ++index) {
      PyList_SET_ITEM(column.ptr(), index, checked(PyObject_GetItem(dicts[index].ptr(), key.ptr())).release().ptr());
    }
    batch[key] = collate(writer, column, default_collate);
  }
  return batch;
}

// Torch passes a tensor that is shared already without a copy, and both processes then see each other's writes. That is
// slow for a small one, so it is kept for those that the program itself has shared with its workers. Spawning shares
// all of a dataset's tensors, and many a collate function stacks into shared memory.
bool stays_shared(py::handle object) {
  const at::Tensor& tensor = THPVariable_Unpack(object.ptr());
  if (tensor.nbytes() >= kBytesWorthADescriptor) return object.attr("is_shared")().cast<bool>();
  return core::was_shared_before_fork(tensor.storage());
}

// A pickler's `persistent_id`: the index of a tensor that the writer takes, and None for any other object. The pickler
// calls it for every object, so it does without pybind11's dispatch. `self` is a capsule with the writer.
PyObject* persistent_id(PyObject* self, PyObject* object) {
  try {
    if (!is_exactly_tensor(object) || !core::can_hand_off(THPVariable_Unpack(object))) Py_RETURN_NONE;
    if (stays_shared(object)) Py_RETURN_NONE;
    auto& writer = **static_cast<std::shared_ptr<BatchWriter>*>(PyCapsule_GetPointer(self, nullptr));
    return PyLong_FromSize_t(writer.add(THPVariable_Unpack(object)));
  } catch (const std::exception&) {
    set_python_error(std::current_exception());
    return nullptr;
  }
}

py::object persistent_id_of(const std::shared_ptr<BatchWriter>& writer) {
  static PyMethodDef method{"persistent_id", persistent_id, METH_O, nullptr};
  const py::capsule self(new std::shared_ptr(writer),
                         [](void* owned) { delete static_cast<std::shared_ptr<BatchWriter>*>(owned); });
  return checked(PyCFunction_New(&method, self.ptr()));
}

py::bytes finish(BatchWriter& writer, std::string_view structure, uint64_t loader, int worker, int workers,
                 int receiver) {
  std::string ticket;
  {
    const WithoutGil released;
    ticket = core::announce(writer.finish(structure), {loader, worker, workers}, receiver);
  }
  return ticket;
}

// (tensors, structure, batch)
py::tuple deliver(std::string_view ticket) {
  core::Delivery batch;
  {
    const WithoutGil released;
    batch = core::deliver(ticket);
  }
  const CollectorPause pause(true);
  py::list tensors(batch.tensors.size());
  for (size_t index = 0; index < batch.tensors.size(); ++index) {
    PyList_SET_ITEM(tensors.ptr(), index, checked(THPVariable_Wrap(std::move(batch.tensors[index]))).release().ptr());
  }
  return py::make_tuple(std::move(tensors), py::bytes(batch.structure), batch.batch);
}

// (next(iterator), whether a DataLoader with workers has taken a step meanwhile)
py::tuple next_watching_loaders(const py::iterator& iterator) {
  core::LoaderWatch watch;
  PyObject* batch = unkillable([&iterator] { return PyIter_Next(iterator.ptr()); });
  if (batch == nullptr && PyErr_Occurred() == nullptr) throw py::stop_iteration();
  return py::make_tuple(checked(batch), watch.saw_step());
}

}  // namespace

void bind_handoff(py::module_& module) {
  py::class_<BatchWriter, std::shared_ptr<BatchWriter>>(module, "BatchWriter")
      .def(py::init())
      .def("empty", &BatchWriter::empty)
      .def("stack", stack)
      .def("collate",
           [](BatchWriter& writer, py::handle samples, py::handle default_collate) {
             writer.expect_no_temporaries();
             return collate(writer, samples, default_collate);
           })
      .def("persistent_id", persistent_id_of)
      .def("finish", finish);
  module.def("deliver", deliver);
  module.def("mark_exposed", core::mark_exposed, py::call_guard<WithoutGil>());
  module.def("next_watching_loaders", next_watching_loaders);
  module.def("can_hand_off", core::can_hand_off);
  module.def("can_share_segments", core::can_share_segments);
  module.def("release_closed_segments", core::release_closed_segments, py::call_guard<WithoutGil>());
}

}  // namespace ferry::python
