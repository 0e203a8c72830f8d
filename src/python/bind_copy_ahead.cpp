// `prefetch` with a source that stays in step with the loop.
#include "core/handoff/copy_ahead.h"
#include "core/handoff/inbox.h"
#include "core/pipeline/copy_wait.h"
#include "python/bindings.h"
#include "python/snapshot.h"

namespace ferry::python {
namespace {

using core::CopyWait;
using detail::PrefetchTotals;

// Whoever finds the turn taken, such as a second thread of the loop or a signal handler, does without early copies.
class Turn {
 public:
  bool try_lock() { return !taken_.test_and_set(); }
  void unlock() { taken_.clear(); }

 private:
  std::atomic_flag taken_;
};

// Moves the batches of one loop, and uses the copies that have been made early. Its methods are called with the GIL.
class Mover {
 public:
  Mover(const Request& request, size_t depth, std::shared_ptr<PrefetchTotals> totals)
      : request_(request),
        totals_(std::move(totals)),
        ahead_(std::make_shared<core::CopyAhead>(core::CopyAhead::Settings{
            request.device_is_real ? request.device : c10::kCPU, request.dtype, depth, request.options.packed})) {}

  py::object move(py::handle batch, bool exposed) {
    const CopyWait wait(*totals_);
    request_.use_engine = request_.device_is_real && !core::has_dispatch_modes();
    const auto find_results = [&](std::span<const core::Leaf> leaves) {
      const std::unique_lock turn(turn_, std::try_to_lock);
      return turn ? ahead_.scheduler->take(leaves, exposed) : std::vector<at::Tensor>();
    };
    py::object moved = Move(batch, request_, find_results).finish();
    ++totals_->batches;
    return moved;
  }

  // An error here would come too soon. `move` will meet it again.
  void offer(py::handle batch) {
    const CopyWait wait(*totals_);
    Request request = request_;
    request.runs_user_code = false;
    Tree tree;
    std::vector<core::Leaf> leaves;
    try {
      flatten(batch, request, tree);
      for (size_t index = 0; index < tree.leaves.size(); ++index) {
        if (!tree.tensors[index].foreign) leaves.push_back(tree.leaves[index]);
      }
    } catch (const py::error_already_set& error) {
      if (!error.matches(PyExc_Exception)) throw;
    }
    const WithoutGil released;
    if (const std::unique_lock turn(turn_, std::try_to_lock); turn) ahead_.scheduler->offer(leaves);
  }

  void clear() {
    const WithoutGil released;
    if (const std::unique_lock turn(turn_, std::try_to_lock); turn) ahead_.scheduler->clear();
  }

 private:
  Request request_;
  const std::shared_ptr<PrefetchTotals> totals_;
  Turn turn_;
  Handle<core::CopyAhead> ahead_;
};

// The same request under the rules of a drop-in.
Request with_policy(Request request, const Policy& policy, py::object call_to) {
  request.policy = policy;
  if (!call_to.is_none()) request.call_to = std::move(call_to);
  return request;
}

// The same request, but an object that appears twice moves twice, as in a loop of `Tensor.to` to an accelerator.
Request without_identity(Request request) {
  request.policy.keeps_identity = request.device.is_cpu();
  return request;
}

}  // namespace

void bind_copy_ahead(py::module_& module) {
  py::class_<Request>(module, "Request")
      .def(py::init([](py::handle device, py::handle dtype, py::handle skip_keys, bool packed) {
        return Request(device, dtype, skip_keys, core::Options::overlapped(packed));
      }))
      .def("with_policy", with_policy)
      .def("without_identity", without_identity);
  py::class_<PrefetchTotals, std::shared_ptr<PrefetchTotals>>(module, "PrefetchTotals")
      .def(py::init())
      .def("add_source_wait", [](PrefetchTotals& totals, double seconds) { totals.source_wait += seconds; })
      .def("note_hand_off", [](PrefetchTotals& totals) { totals.has_hand_off = true; })
      .def("read", [](const PrefetchTotals& totals) {
        const WithoutGil released;
        return std::tuple(totals.batches.load(), totals.source_wait.load(), totals.all_copy_waits(),
                          totals.has_hand_off.load());
      });
  py::class_<Mover>(module, "Mover")
      .def(py::init<const Request&, size_t, std::shared_ptr<PrefetchTotals>>())
      .def("move", &Mover::move, py::arg("batch"), py::arg("exposed"))
      .def("offer", &Mover::offer)
      .def("clear", &Mover::clear);
  module.def("listen_for_announcements", core::listen_for_announcements, py::call_guard<WithoutGil>());
}

}  // namespace ferry::python
