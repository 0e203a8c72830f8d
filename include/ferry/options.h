#pragma once

#include <c10/core/ScalarType.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

namespace ferry {

// Keys are the string keys of maps and dicts, and the field names of named tuples and TorchScript objects.
struct Options {
  // What floating-point tensors are cast to: all of them, and those under a key.
  std::optional<c10::ScalarType> dtype{};
  std::map<std::string, c10::ScalarType> dtype_by_key{};
  // How an upload by `to` behaves. Unset, it never waits for compute and the sources may be overwritten on return.
  // With true, the device reads pinned sources after the caller's queued work, and the caller leaves them alone until
  // then. With false, it is complete on return.
  std::optional<bool> non_blocking{};
  // Values under these keys stay as they are, at any depth.
  std::vector<std::string> skip_keys{};
  // Lets small results be slices of one buffer, which is faster.
  bool packed = false;
  // Puts the results of a download in pinned memory, which the device writes directly.
  bool pin_memory = false;
};

}  // namespace ferry
