#include "sim/model/streams.h"

#include <algorithm>
#include <array>
#include <chrono>

#include "sim/model/capture.h"

namespace ferry::sim {
namespace {

constexpr int kRefusedPolls = 2;
constexpr std::chrono::seconds kLongestHold{5};
constexpr std::chrono::seconds kLongestPauseBetweenPolls{1};

// Gives `operation` its place on `stream`, and its time there and on `link`.
void schedule(Machine& machine, Stream& stream, Operation& operation, double ms, Link* link) {
  machine.create_context(stream.device);
  operation.stream = &stream;
  operation.point = next_point(machine, stream);
  operation.start = link != nullptr ? link->book(stream.tail.time, ms) : stream.tail.time;
  operation.end = stream.tail.time = operation.start + ms;
  if (machine.observer != nullptr) machine.observer->queued(operation);
}

void run_kernel(Machine& machine, Stream& stream, Operation& operation, double ms) {
  if (stream.capture) {
    capture_kernel(machine, *stream.capture, operation, ms);
  } else {
    schedule(machine, stream, operation, ms, nullptr);
    machine.counters.kernels += operation.continues ? 0 : 1;
  }
  machine.copies.run(stream.tail.clock);
}

void end_holds(Locked& machine, const VectorClock& clock) {
  const auto end = [&](bool only_own) {
    const auto ended = std::erase_if(machine->holds, [&](const auto& entry) {
      return clock.covers(entry.second.point) && (!only_own || entry.second.owner == std::this_thread::get_id());
    });
    if (ended > 0) machine->hold_ended.notify_all();
  };
  end(true);
  if (!machine->hold_ended.wait_for(machine.lock(), kLongestHold, [&] { return !is_held(*machine, clock); }))
    end(false);
}

// Polling without a break is a way to wait, so it too ends a hold after kLongestHold.
void end_polled_holds(Machine& machine, const VectorClock& clock) {
  if (machine.holds.empty()) return;
  const auto now = std::chrono::steady_clock::now();
  for (auto& [id, hold] : machine.holds) {
    if (clock.covers(hold.point) && now - std::exchange(hold.last_poll, now) > kLongestPauseBetweenPolls)
      hold.first_poll = now;
  }
  const auto has_expired = [](const auto& entry) {
    return entry.second.last_poll - entry.second.first_poll > kLongestHold;
  };
  if (std::erase_if(machine.holds, has_expired) > 0) machine.hold_ended.notify_all();
}

void count_copy(Counters& counters, const Operation& copy) {
  ++(copy.kind == Kind::kUpload ? counters.h2d : copy.kind == Kind::kDownload ? counters.d2h : counters.d2d);
  counters.bytes += static_cast<int64_t>(copy.bytes);
  counters.pageable += copy.pageable;
  counters.side_copies += copy.stream->id != 0;
}

}  // namespace

Point next_point(Machine& machine, Stream& stream) {
  ++this_thread().queued;
  stream.tail.clock.join(machine.known);
  stream.tail.time =
      std::max({stream.tail.time, machine.clocked_thread().time, machine.devices[stream.device].synchronized_at});
  return stream.tail.clock.advance(stream.slot);
}

void launch(Stream& stream, std::string_view name, std::span<const Use> uses, std::optional<double> ms) {
  Operation operation;
  operation.name = name;
  operation.uses = uses;
  const Locked machine;
  run_kernel(*machine, stream, operation, ms.value_or(machine->costs.operator_cost));
}

void continue_launch(Stream& stream, std::string_view name, std::span<const Use> uses) {
  Operation operation;
  operation.name = name;
  operation.uses = uses;
  operation.continues = true;
  run_kernel(*Locked(), stream, operation, 0);
}

bool queue_transfer(Machine& machine, Stream& stream, const Transfer& transfer) {
  const auto& [kind, from, to, bytes, blocking] = transfer;
  machine.maybe_fail(Fault::kCopy);
  Copy copy{{}, to.data, from.data, bytes, machine.find(to.data), machine.find(from.data), {}};
  const std::shared_ptr<MemoryBlock> host = kind == Kind::kPeer     ? nullptr
                                            : kind == Kind::kUpload ? copy.from_block
                                                                    : copy.to_block;

  const std::array uses{from, to};
  Operation operation;
  operation.kind = kind;
  operation.name = kind == Kind::kUpload ? "upload" : kind == Kind::kDownload ? "download" : "copy between devices";
  operation.uses = uses;
  operation.receiver = copy.to_block ? copy.to_block->device : kHost;
  operation.bytes = bytes;
  operation.pageable = kind != Kind::kPeer && host == nullptr;
  operation.blocking = kind != Kind::kPeer && (blocking || (operation.pageable && kind == Kind::kDownload));
  if (operation.pageable && !operation.blocking) copy.stage();

  Device& device = machine.devices[stream.device];
  Link& link = kind == Kind::kUpload ? device.up : kind == Kind::kDownload ? device.down : device.peer;
  const double ms = machine.costs.latency + static_cast<double>(bytes) / machine.costs.bandwidth * 1e3;
  schedule(machine, stream, operation, ms, &link);
  if (host) host->busy.join(stream.tail.clock);
  count_copy(machine.counters, operation);
  copy.point = operation.point;
  machine.copies.push(std::move(copy));
  return operation.blocking;
}

void learn(Machine& machine, const VectorClock& clock) {
  if (machine.known.covers(clock)) return;
  machine.known.join(clock);
  if (machine.observer != nullptr) machine.observer->learned();
  machine.copies.land_known();
  machine.copies.run(clock);
}

Stamp stamp_of(Machine& machine, Stream& stream) {
  return {stream.tail.clock, std::max(stream.tail.time, machine.clocked_thread().time)};
}

bool is_held(const Machine& machine, const VectorClock& clock) {
  return std::any_of(machine.holds.begin(), machine.holds.end(),
                     [&](const auto& entry) { return clock.covers(entry.second.point); });
}

bool poll(Machine& machine, Event& event) {
  if (machine.known.covers(event.stamp.clock)) return true;
  end_polled_holds(machine, event.stamp.clock);
  if (is_held(machine, event.stamp.clock)) return false;
  if (event.polls == 0) event.queued_at_first_poll = this_thread().queued;
  if (event.polls++ < kRefusedPolls) return false;
  // A thread that only polled was in effect waiting, so its clock advances. One that also queued work loses no time.
  if (event.queued_at_first_poll == this_thread().queued) machine.advance_host(event.stamp.time);
  learn(machine, event.stamp.clock);
  return true;
}

void wait(Locked& machine, const Stamp& stamp) {
  if (is_held(*machine, stamp.clock)) end_holds(machine, stamp.clock);
  HostThread& thread = machine->clocked_thread();
  ++thread.waits;
  const double start = thread.time;
  machine->advance_host(stamp.time);
  if (machine->observer != nullptr) machine->observer->waited(start, thread.time);
  learn(*machine, stamp.clock);
}

void synchronize_stream(Locked& machine, Stream& stream) { wait(machine, stamp_of(*machine, stream)); }

void synchronize_device(Locked& machine, c10::DeviceIndex device) {
  Stamp all;
  for (const Stream& stream : machine->streams) {
    if (device == kHost || stream.device == device) all.join(stream.tail);
  }
  wait(machine, all);
  if (device == kHost) return;
  double& synchronized_at = machine->devices[device].synchronized_at;
  synchronized_at = std::max(synchronized_at, this_thread().time);
}

bool poll_stream(Machine& machine, Stream& stream) {
  stream.polled.stamp = stamp_of(machine, stream);
  const bool finished = poll(machine, stream.polled);
  if (finished) stream.polled = {};
  return finished;
}

}  // namespace ferry::sim
