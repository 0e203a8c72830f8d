// Queueing on streams, and the ways to wait for them.
#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "sim/model/machine.h"

namespace ferry::sim {

// Adds an operation to `stream`, ordered after everything that the host has seen finish.
Point next_point(Machine& machine, Stream& stream);

// Accounts for a kernel on the current stream of `device` and runs the copies before it. The caller then does the
// kernel's work itself, which does not count as the host having waited.
void launch(c10::DeviceIndex device, std::string_view name, std::span<const Use> uses,
            std::optional<double> ms = std::nullopt);
// Adds `uses` to the kernel just launched, for results whose memory was allocated only after it ran.
void continue_launch(c10::DeviceIndex device, std::string_view name, std::span<const Use> uses);

// Queues a copy of bytes between two tensors of one dense layout, of which one or both are on sim. As in CUDA, the
// host waits if `blocking` and for a pageable destination, but never between devices. A pageable source is read at
// the call, and a pinned one when the copy runs.
void transfer(const at::Tensor& to, const at::Tensor& from, bool blocking);

// The stamp of all that has been queued on `stream`.
Stamp stamp_of(Machine& machine, Stream& stream);
// Whether `clock` includes a kernel that a test is holding.
bool is_held(const Machine& machine, const VectorClock& clock);
// Whether `event` has been reached. The first polls say no, so that no program can rely on being lucky.
bool poll(Machine& machine, Event& event);
// Makes the calling thread wait. The lock is dropped meanwhile if a test holds the stream.
void wait(Locked& machine, const Stamp& stamp);
// Waits for the current stream of `device`.
void synchronize_current_stream(c10::DeviceIndex device);

}  // namespace ferry::sim
