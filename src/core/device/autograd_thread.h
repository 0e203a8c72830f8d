// Autograd's thread for a device lets go of a task only after it has woken the caller of `backward`. If that frees a
// Python object, such as one of our hooks, while the interpreter shuts down, the process aborts.
#pragma once

#include <c10/core/Device.h>

namespace ferry::core {

// Call it from code that a backward may run.
void note_backward(c10::Device device);

// Returns once autograd's thread for each noted device has let go of all earlier tasks, or after a few seconds.
void wait_for_autograd_threads();

}  // namespace ferry::core
