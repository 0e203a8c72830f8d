#include "sim/model/testing.h"

#include "sim/model/machine.h"
#include "sim/model/streams.h"

namespace ferry::sim {

void inject_fault(Fault fault, int64_t nth) {
  TORCH_CHECK_VALUE(nth >= 0, "nth must not be negative, but is ", nth);
  const Locked machine;
  machine->calls_until_fault[static_cast<size_t>(fault)] = nth;
  machine->fault_fired[static_cast<size_t>(fault)] = false;
}

bool fault_fired(Fault fault) { return Locked()->fault_fired[static_cast<size_t>(fault)]; }

int64_t hold(c10::Stream stream) {
  static int64_t holds_made = 0;
  Stream& held = front_end().find_stream(stream);
  const Locked machine;
  machine->holds[++holds_made] = {next_point(*machine, held), std::this_thread::get_id()};
  return holds_made;
}

int64_t event_records() { return Locked()->event_records; }

bool release(int64_t hold) {
  const Locked machine;
  machine->hold_ended.notify_all();
  return machine->holds.erase(hold) > 0;
}

}  // namespace ferry::sim
