#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <system_error>

#include "core/weights/checkpoint_file.h"
#include "python/bindings.h"

namespace ferry::python {
namespace {

using core::CheckpointFile;
using core::FileRange;

// Calls `use_file` without the GIL, and turns a failed system call into the OSError for its number.
template <class Function>
auto with_os_errors(Function use_file) {
  try {
    const WithoutGil released;
    return use_file();
  } catch (const std::system_error& error) {
    PyErr_SetObject(PyExc_OSError, py::make_tuple(error.code().value(), error.what()).ptr());
    throw py::error_already_set();
  }
}

std::shared_ptr<CheckpointFile> open_file(const std::string& path) {
  return with_os_errors([&] { return std::make_shared<CheckpointFile>(path); });
}

FileRange range_of(const std::shared_ptr<CheckpointFile>& file, size_t offset, size_t bytes) {
  TORCH_CHECK_VALUE(offset <= file->size() && bytes <= file->size() - offset, file->path(), " is truncated.");
  return {file, offset, bytes};
}

FileRange part_of(const FileRange& range, size_t offset, size_t bytes) {
  TORCH_CHECK_VALUE(offset <= range.bytes && bytes <= range.bytes - offset, "This part exceeds its range.");
  return {range.file, range.offset + offset, bytes};
}

void read_ranges(const std::vector<FileRange>& ranges, const at::Tensor& to) {
  TORCH_CHECK_VALUE(to.is_cpu() && to.is_contiguous(), "Files are read into contiguous CPU tensors.");
  const std::span memory(static_cast<std::byte*>(to.mutable_data_ptr()), to.nbytes());
  with_os_errors([&] { core::read_from_files(ranges, memory); });
}

}  // namespace

void bind_checkpoint(py::module_& module) {
  py::class_<FileRange>(module, "FileRange").def_readonly("bytes", &FileRange::bytes).def("part", part_of);
  py::class_<CheckpointFile, std::shared_ptr<CheckpointFile>>(module, "CheckpointFile")
      .def(py::init(&open_file))
      .def_property_readonly("size", &CheckpointFile::size)
      .def_property_readonly("descriptor", &CheckpointFile::descriptor)
      .def("range", range_of);
  module.def("read_ranges", read_ranges);
}

}  // namespace ferry::python
