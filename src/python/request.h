#pragma once

#include "core/transfer/plan.h"
#include "python/interpreter.h"

namespace ferry::python {

// The rules of a walk. The defaults are torchferry's own. Each drop-in has those of the function that it replaces.
struct Policy {
  enum class Copies { None, NonEmpty, All };

  py::object rule_for;         // Note [Rules]; null for torchferry's own
  bool native = true;          // call a class's own `to`, enter dataclasses, and warn of tensors that stay behind
  bool names_are_keys = true;  // those of fields and attributes
  bool deques = true;
  bool all_mappings = true;      // not only dicts
  bool keeps_identity = true;    // an object that appears twice moves once
  Copies copies = Copies::None;  // which mutable containers are rebuilt even if nothing in them moved
  int max_depth = core::kMaxDepth;
};

// The arguments of a move, checked.
struct Request {
  // Arguments as `torchferry.to` takes them. Null stands for the default.
  Request(py::handle device, py::handle dtype, py::handle skip_keys, core::Options options);
  // For a walk that moves nothing.
  explicit Request(py::handle skip_keys);

  // The device as Python's `to` methods get it.
  py::object device_object() const;

  c10::Device device = c10::kCPU;
  at::ScalarType dtype = at::ScalarType::Undefined;
  py::object dtype_by_key;  // a dict, or null
  py::object skip_keys;     // a frozenset, or null
  core::Options options;
  Policy policy;
  py::object call_to;  // if set, it moves whatever the engine does not
  // If set, values that do not move are copied too, since their source may change them. It is asked about each object
  // that the walk does not enter, and answers as an opener does, or False if it cannot make a copy.
  py::object preserve;
  bool preserves_attributes = true;  // of the tensors that their own class moves
  bool for_sink = false;  // an own `to` is called on a copy, and the tensors in what `preserve` opens move too
  // False passes over the objects that only the user's code could open, and warns of nothing.
  bool runs_user_code = true;
  bool moves = true;           // false only lists or replaces the tensors
  bool use_engine = true;      // false leaves every tensor to Python
  bool device_is_real = true;  // a fake-tensor mode may name one that is not there
};

// The dtype that a torch.dtype stands for; Undefined for None.
at::ScalarType scalar_type_of(py::handle dtype);

}  // namespace ferry::python
