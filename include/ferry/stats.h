#pragma once

#include <cstdint>

namespace ferry {

// Totals for the process.
struct Stats {
  int64_t copies = 0;         // copies from one device to another, the host included
  int64_t bytes = 0;          // what those copies carried
  int64_t host_waits = 0;     // times that a caller's thread waited for a device; background threads do not count
  int64_t staging_bytes = 0;  // pinned staging memory held now
  int64_t pinned_bytes = 0;   // all pinned memory held now, with that of offloaded weights and activations
};

Stats stats();

// Caps the pinned staging memory of the process, half for each direction. The default is 128 MiB.
void set_staging_limit(int64_t bytes);

}  // namespace ferry
