// Queueing on streams, and the ways to wait for them.
#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "sim/model/machine.h"

namespace ferry::sim {

// Adds an operation to `stream`, ordered after everything that the host has seen finish.
Point next_point(Machine& machine, Stream& stream);

// Accounts for a kernel on `stream` and runs the copies before it. The caller then does the kernel's work itself, which
// does not count as the host having waited.
void launch(Stream& stream, std::string_view name, std::span<const Use> uses, std::optional<double> ms = std::nullopt);
// Adds `uses` to the kernel just launched, for results whose memory was allocated only after it ran.
void continue_launch(Stream& stream, std::string_view name, std::span<const Use> uses);

// A copy of `bytes` between two dense ranges, across a link.
struct Transfer {
  Kind kind;
  Use from;
  Use to;
  size_t bytes;
  bool blocking;  // The caller will wait for it.
};

// Queues the copy, and returns whether the caller must now wait for `stream`. As in CUDA that is so for a blocking copy
// and for a pageable destination, but never between devices. A pageable source is read at the call, and a pinned one
// when the copy runs.
[[nodiscard]] bool queue_transfer(Machine& machine, Stream& stream, const Transfer& transfer);

// The stamp of all that has been queued on `stream`.
Stamp stamp_of(Machine& machine, Stream& stream);
// Whether `clock` includes a kernel that a test is holding.
bool is_held(const Machine& machine, const VectorClock& clock);
// Whether `event` has been reached. The first polls say no, so that no program can rely on being lucky.
bool poll(Machine& machine, Event& event);
// Makes the calling thread wait. The lock is dropped meanwhile if a test holds the stream.
void wait(Locked& machine, const Stamp& stamp);
void synchronize_stream(Locked& machine, Stream& stream);
// Waits for every stream of `device`, or of all devices if that is kHost.
void synchronize_device(Locked& machine, c10::DeviceIndex device);
bool poll_stream(Machine& machine, Stream& stream);
// Makes the host know that `clock` has finished, without spending time on it.
void learn(Machine& machine, const VectorClock& clock);

}  // namespace ferry::sim
