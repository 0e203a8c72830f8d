// Moves nested batches of tensors between the host and accelerators. A result is always safe to use at once.
#pragma once

#include <ferry/prefetch.h>
#include <ferry/sim.h>
#include <ferry/sink.h>
#include <ferry/stats.h>
#include <ferry/to.h>
