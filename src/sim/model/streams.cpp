#include "sim/model/streams.h"

#include <algorithm>
#include <array>
#include <chrono>

namespace ferry::sim {
namespace {

constexpr int kRefusedPolls = 2;
constexpr std::chrono::seconds kLongestHold{5};

// Gives `operation` its place on `stream`, and its time there and on `link`.
void schedule(Machine& machine, Stream& stream, Operation& operation, double ms, Link* link) {
  machine.create_context(stream.device);
  operation.stream = &stream;
  operation.point = next_point(machine, stream);
  operation.start = link != nullptr ? link->book(stream.tail.time, ms) : stream.tail.time;
  operation.end = stream.tail.time = operation.start + ms;
  if (machine.observer != nullptr) machine.observer->queued(operation);
}

void run_kernel(Machine& machine, c10::DeviceIndex device, Operation& operation, double ms) {
  Stream& stream = machine.current_stream(device);
  schedule(machine, stream, operation, ms, nullptr);
  machine.copies.run(stream.tail.clock);
}

void learn(Machine& machine, const VectorClock& clock) {
  if (machine.known.covers(clock)) return;
  machine.known.join(clock);
  if (machine.observer != nullptr) machine.observer->learned();
  machine.copies.land_known();
  machine.copies.run(clock);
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

void launch(c10::DeviceIndex device, std::string_view name, std::span<const Use> uses, std::optional<double> ms) {
  Operation operation;
  operation.name = name;
  operation.uses = uses;
  const Locked machine;
  run_kernel(*machine, device, operation, ms.value_or(machine->costs.operator_cost));
  ++machine->counters.kernels;
}

void continue_launch(c10::DeviceIndex device, std::string_view name, std::span<const Use> uses) {
  Operation operation;
  operation.name = name;
  operation.uses = uses;
  operation.continues = true;
  run_kernel(*Locked(), device, operation, 0);
}

void transfer(const at::Tensor& to, const at::Tensor& from, bool blocking) {
  const std::array uses{Use::read(from), Use::write(to)};
  Operation operation;
  operation.kind = from.is_cpu() ? Kind::kUpload : to.is_cpu() ? Kind::kDownload : Kind::kPeer;
  operation.name = from.is_cpu() ? "upload" : to.is_cpu() ? "download" : "copy between devices";
  operation.uses = uses;
  operation.bytes = to.nbytes();

  if (const auto hook = before_transfer().load()) hook();
  Locked machine;
  machine->maybe_fail(Fault::kCopy);
  Copy copy{{}, uses[1].data, uses[0].data, to.nbytes(), machine->find(uses[1].data), machine->find(uses[0].data), {}};
  const std::shared_ptr<Block>& host = from.is_cpu() ? copy.from_block : copy.to_block;
  operation.pageable = operation.kind != Kind::kPeer && host == nullptr;
  operation.blocking = operation.kind != Kind::kPeer && (blocking || (operation.pageable && to.is_cpu()));
  if (operation.pageable && !operation.blocking) copy.stage();

  Stream& stream = machine->current_stream((from.is_cpu() ? to : from).device().index());
  Device& device = machine->devices[stream.device];
  const double ms = machine->costs.latency + static_cast<double>(copy.size) / machine->costs.bandwidth * 1e3;
  if (operation.kind == Kind::kPeer) {
    Stream& receiver = machine->current_stream(to.device().index());
    operation.receiver = &receiver;
    machine->create_context(receiver.device);
    stream.tail.join(receiver.tail);
    schedule(*machine, stream, operation, ms, &device.peer);
    receiver.tail.join(stream.tail);
  } else {
    schedule(*machine, stream, operation, ms, from.is_cpu() ? &device.up : &device.down);
    if (host) host->busy.join(stream.tail.clock);
  }
  count_copy(machine->counters, operation);
  copy.point = operation.point;
  machine->copies.push(std::move(copy));
  if (operation.blocking) wait(machine, stamp_of(*machine, stream));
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

void synchronize_current_stream(c10::DeviceIndex device) {
  Locked machine;
  wait(machine, stamp_of(*machine, machine->current_stream(device)));
}

}  // namespace ferry::sim
