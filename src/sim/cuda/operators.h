// Torch's side of the cuda front end. Torch keeps its own allocators, streams, events and copies across a link, which
// call the stand-in runtime in runtime/. Its compute kernels are replaced with the CPU's, by the code that sim uses.
#pragma once

namespace ferry::sim {

// Replaces the kernels. The stand-in runtime must have been started before torch was loaded.
void replace_cuda_kernels();

// For timing the host. While on, torch's own kernels are back, and the runtime only counts what they ask of it, so
// values are garbage. No other thread may be in an operator during the call.
void set_host_only(bool on);

}  // namespace ferry::sim
