// The batches that loaders' workers have finished, from then until a loop takes them.
//
// A worker announces each batch through a socket of the loader's process, and then puts the ticket in the loader's own
// queue. So the batch can be uploaded while its ticket waits there, with no part of the loader and no code of the
// user's running early. An announcement may be lost, and the batch then crosses when it is taken.
#pragma once

#include "core/handoff/arrival.h"

namespace ferry::core {

// In a worker: announces a written batch to the process `receiver`, and returns the ticket for `deliver`.
std::string announce(std::string_view ticket, Sender sender, int receiver);

// From now on, this process takes announcements.
void listen_for_announcements();

// The batch that a ticket stands for. Its tensors are ordinary, and valid for as long as they are kept.
Delivery deliver(std::string_view ticket);

// Notes that the user's code has had a delivered batch's tensors: Note [Changed after its copy].
void mark_exposed(uint64_t batch);

// How the later batches of a loader are copied ahead. It is what a loop has done with the last one that it took.
struct Forecast {
  const void* loop;
  Lane* lane;
  size_t depth;
  bool snapshots;
  std::shared_ptr<const std::vector<std::optional<at::ScalarType>>> casts;
};

// The batch of whose tensors a loader's pin thread has made this copy, or 0.
uint64_t batch_of_pinned(const at::Tensor& tensor);

// Takes a delivered batch out of the inbox. Null if it is not there.
std::shared_ptr<Arrival> take_arrival(uint64_t batch);

// Has up to `forecast.depth` batches that follow `taken` under way, in the order in which the loader will yield them.
void copy_ahead_after(const Arrival& taken, Forecast forecast);

// Drops the forecasts of `loop`, and their early copies.
void stop_copying_ahead(const void* loop);

}  // namespace ferry::core
