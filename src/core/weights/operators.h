#pragma once

namespace ferry::core {

// From now on, in this process, the operators that windows must know of tell them: casts (Note [Saved casts]), views,
// whose `data` may be written to, and the norms that write their running statistics without moving a version counter.
void observe_operators();

}  // namespace ferry::core
