// Short messages from a loader's workers to the loader's process, over a local socket that is named after that process.
#pragma once

#include <c10/util/FunctionRef.h>

#include <chrono>
#include <optional>
#include <string_view>

#include "core/handoff/segment.h"

namespace ferry::core {

// Never waits. The message is lost if `receiver` has no socket, or is behind.
void send_announcement(std::string_view message, int receiver);

// This process's socket. Where the system refuses one, it is not open and receives nothing.
class AnnouncementSocket {
 public:
  AnnouncementSocket();

  bool is_open() const { return is_open_; }
  // Returns once there is a message, or after `timeout`.
  void wait(std::optional<std::chrono::milliseconds> timeout) const;
  // Calls `receive` with each message that processes of this user have sent by now, and the id of its sender.
  void drain(c10::function_ref<void(std::string_view, int)> receive) const;

 private:
  const Descriptor socket_;
  bool is_open_;
};

}  // namespace ferry::core
