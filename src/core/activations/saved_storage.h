#pragma once

#include <c10/util/SmallVector.h>

#include <optional>
#include <utility>

#include "core/activations/pool.h"

namespace ferry::core {

// The bytes of one storage that autograd has saved: on the device, on the host, or both. Its copies run on the lane's
// activation stream, and the host waits for none of them. The caller holds a guard for the lane.
//
// Note [Freeing behind a copy]
// `record_stream` would make it safe to free memory that a copy still uses, but the allocator could reuse it only once
// the device had got that far:
//   host:   save 1, free 1, save 2, free 2, ... save 100, each in new memory
//   device: layer 1 is still running
// So the compute stream waits for the copy instead, on the device, and the memory is free for that stream at once.
// Memory for an upload comes from the compute stream's pool too, and the upload waits for that stream.
class SavedStorage {
 public:
  SavedStorage(Lane& lane, ActivationPool& pool, c10::Storage storage);
  SavedStorage(const SavedStorage&) = delete;
  SavedStorage& operator=(const SavedStorage&) = delete;
  ~SavedStorage() { pool_.give_back(host_); }

  size_t bytes() const { return bytes_; }
  // Null while the bytes are only on the host.
  const c10::Storage& on_device() const { return device_; }
  bool is_on_host() const { return !host_.empty(); }
  // False while the program has resized the storage, as sharded training does.
  bool is_intact() const { return device_.nbytes() == bytes_; }
  // Whether the device's memory is the forward's own, and not that of an upload.
  bool is_original() const { return is_original_; }

  // Makes the device's memory safe to use on the current stream.
  void use();
  // Has the next download, and the freeing of the memory, come after the work of `stream` too.
  void add_user(c10::Stream stream);
  void forget_host_copy() { pool_.give_back(std::exchange(host_, {})); }
  // Queues a copy to the host, after the work of the streams that have used the memory.
  void download();
  // Queues a copy into new device memory.
  void upload();
  // Gives up the device's memory. The caller may free it at once.
  c10::Storage drop();

 private:
  void copy_after_users(const std::vector<ActivationPool::Range>& ranges, bool to_host);

  Lane& lane_;
  ActivationPool& pool_;
  const size_t bytes_;
  c10::Storage device_;
  bool is_original_ = true;
  std::vector<ActivationPool::Range> host_;
  c10::SmallVector<c10::Stream, 1> users_;  // the first saved it, and so will run its backward
  Event copied_;                            // follows the latest copy from or to `device_`
  std::optional<c10::Stream> has_waited_;   // for `copied_`
};

}  // namespace ferry::core
