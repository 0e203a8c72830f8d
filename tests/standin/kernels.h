// Host versions of the few ATen kernels that a transfer uses.
#pragma once

#include <string_view>

#include "abi.h"
#include "address_space.h"
#include "timeline.h"

namespace standin {

struct Kernel {
  std::string_view mangled_name;
  Extent grid;
  void** arguments;  // valid during the launch only
};

// What the kernel does to its stream, or nothing if the stand-in does not know it.
std::optional<Step> emulate(const Kernel& kernel, const AddressSpace& memory);

}  // namespace standin
