#include "core/memory/staged_upload.h"

#include "core/memory/host_copy.h"

namespace ferry::core {

void send_staged(Lane& lane, c10::Stream stream, const at::Tensor& source, at::ScalarType wire, const Place& to,
                 size_t chunk_bytes) {
  const size_t element = c10::elementSize(wire);
  const size_t total = source.numel() * element;
  for (size_t sent = 0; sent < total;) {
    const size_t bytes = std::min({chunk_bytes, staging_block_bytes(), total - sent});
    Lease lease = Lease::take(Direction::Up, lane, stream, bytes);
    pack_on_host(lease.data(), wire, source, static_cast<int64_t>(sent / element),
                 static_cast<int64_t>(bytes / element), lease.warmth());
    lease.send(to + sent, bytes);
    sent += bytes;
  }
}

}  // namespace ferry::core
