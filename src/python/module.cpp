#include <ferry/stats.h>
#include <torch/csrc/utils/pybind.h>

#include "core/device/lane.h"
#include "python/bindings.h"
#include "python/walk/classes.h"

namespace ferry::python {
namespace {

bool cuda_stream_is_capturing() {
  const WithGil gil;
  return py::module_::import("torch.cuda").attr("is_current_stream_capturing")().cast<bool>();
}

void bind_stats(py::module_& module) {
  module.def("stats", [] {
    const Stats now = stats();
    return py::make_tuple(now.copies, now.bytes, now.host_waits, now.staging_bytes, now.pinned_bytes);
  });
  module.def("set_staging_limit", [](int64_t bytes) {
    const WithoutGil released;
    set_staging_limit(bytes);
  });
}

}  // namespace
}  // namespace ferry::python

PYBIND11_MODULE(_C, module) {
  using namespace ferry::python;
  init_classes();
  ferry::core::set_capture_probe(cuda_stream_is_capturing);
  bind_threads(module);
  bind_stats(module);
  bind_tensors(module);
  bind_walk(module);
  bind_to(module);
  bind_transfer(module);
  bind_copy_ahead(module);
  bind_run_ahead(module);
  bind_sink(module);
  bind_handoff(module);
  bind_checkpoint(module);
  bind_planner(module);
  bind_streamer(module);
  bind_activations(module);
  bind_profile(module);
}
