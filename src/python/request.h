#pragma once

#include "core/transfer/plan.h"
#include "python/interpreter.h"

namespace ferry::python {

// The rules of a walk. The defaults are torchferry's own. Each drop-in has those of the function that it replaces.
struct Policy {
  enum class OwnTo { Ignored, OfClass, OfInstance };
  enum class Copies { None, NonEmpty, All };

  OwnTo own_to = OwnTo::OfClass;  // which objects are moved by their own `to`
  bool native = true;             // enter dataclasses and other libraries' batches
  bool registered = true;         // enter registered types; the names of fields and attributes are keys
  bool deques = true;
  bool all_mappings = true;      // not only dicts
  bool keeps_identity = true;    // an object that appears twice moves once
  Copies copies = Copies::None;  // which mutable containers are rebuilt even if nothing in them moved
  int max_depth = core::kMaxDepth;
  // Asked about each object of a class that is not built in, unless its own `to` moves it. It answers None to leave the
  // object to the walk, True to have its own `to` called, or (a list or dict of children, build(list of children)). A
  // third element, if true, has the object rebuilt even if no child moves. A fourth holds the values that `build` takes
  // from the object besides its children.
  py::object adapter;
};

// The arguments of a move, checked.
struct Request {
  // Arguments as `torchferry.to` takes them. Null stands for the default.
  Request(py::handle device, py::handle dtype, py::handle skip_keys, core::Options options);

  // The device as Python's `to` methods get it.
  py::object device_object() const;

  c10::Device device = c10::kCPU;
  at::ScalarType dtype = at::ScalarType::Undefined;
  py::object dtype_by_key;  // a dict, or null
  py::object skip_keys;     // a frozenset, or null
  core::Options options;
  Policy policy;
  py::object call_to;  // if set, it moves whatever the engine does not, tensors with a patched `to` included
  // If set, values that do not move are copied too, since their source may change them. It is asked about each object
  // that the walk does not enter, and answers as `Policy::adapter` does, or False if it cannot make a copy.
  py::object preserve;
  bool for_sink = false;  // an own `to` is called on a copy, and the tensors in what `preserve` opens move too
  bool runs_user_code =
      true;                // false passes over the objects that only the user's code could open, and warns of nothing
  bool warns = true;       // of tensors that stay behind
  bool use_engine = true;  // false leaves every tensor to Python
  bool device_is_real = true;  // a fake-tensor mode may name one that is not there
};

// The dtype that a torch.dtype stands for; Undefined for None.
at::ScalarType scalar_type_of(py::handle dtype);

}  // namespace ferry::python
