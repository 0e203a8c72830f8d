#pragma once

#include <forward_list>

#include "core/transfer/flight.h"
#include "python/walk/tree.h"

namespace ferry::python {

// One Python object on its way to a device. Every method, and the destructor, needs the GIL and releases it to wait.
class Move {
 public:
  // Gives the results that exist already for some leaves, or an empty list. It is called without the GIL.
  using FindResults = c10::function_ref<std::vector<at::Tensor>(std::span<const core::Leaf>)>;

  // Flattens `object` and starts its copies. `request` outlives the move.
  Move(py::handle object, const Request& request, FindResults find_results = nullptr);
  Move(const Move&) = delete;
  Move& operator=(const Move&) = delete;
  ~Move();

  // Moves the objects that have their own `to`, if that has not happened yet. Otherwise `finish` does it.
  void call_own_to();

  bool is_done();
  // False if a download is still under way at the deadline.
  bool wait_until(Clock::time_point deadline);

  // The moved object, ordered on the caller's stream. Call it once, or again after an error. The tensors go to `landed`
  // too, if it is given.
  py::object finish(std::vector<at::Tensor>* landed = nullptr);

  // Makes the tensors that `finish` gave safe on the caller's stream too.
  void order_on_current_stream(std::span<const at::Tensor> landed);

 private:
  struct Attributes;

  bool needs_engine() const;
  void move_foreign_tensors();
  void use_results(FindResults find_results);
  void hold_tensors_that_stay();
  py::object call_users_to(c10::function_ref<py::object()> call) const;
  py::object call_tensor_to(const TensorSlot& slot, const core::Leaf& leaf) const;
  void collect_attributes(py::handle source, const py::object& moved);
  void snapshot_attributes();
  void assign_attributes();
  void add_inner_tensors(py::handle wrapper);
  void wrap(std::vector<at::Tensor>& results);
  uint32_t edge_of(size_t leaf) const;

  const Request& request_;
  Tree tree_;
  std::optional<core::Flight> flight_;
  std::forward_list<core::Flight> staying_;  // one per device; they copy nothing
  std::unique_ptr<Attributes> attributes_;
  std::vector<at::Tensor> results_;
  std::vector<at::Tensor> inner_tensors_;  // leaves beyond those of the tree
  size_t next_own_to_ = 0;                 // the nodes before it have had their `to` called
};

// Moves `object` at once.
py::object move_now(py::handle object, const Request& request);

// Copies the tensors of `object` into those of `out`, which has them at the same paths, and gives `out` the other
// values.
void move_into(py::handle object, py::handle out, const Request& request);

}  // namespace ferry::python
