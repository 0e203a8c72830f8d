#include "core/handoff/announcements.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cstring>

#include "core/runtime/process.h"

namespace ferry::core {
namespace {

constexpr size_t kLongestMessage = 1024;

int open_socket() { return socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); }

// An abstract name, which is no file and goes with its socket. Containers may share such names, but not process ids.
sockaddr_un address_of_process(int pid) {
  static const ino_t pid_namespace = [] {
    struct stat status{};
    return stat("/proc/self/ns/pid", &status) == 0 ? status.st_ino : 0;
  }();
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  const std::string name = "torchferry-" + std::to_string(pid_namespace) + "-" + std::to_string(pid);
  name.copy(address.sun_path + 1, sizeof(address.sun_path) - 1);
  return address;
}

struct Outgoing {
  const Descriptor socket{open_socket()};
};

}  // namespace

void send_announcement(std::string_view message, int receiver) {
  if (message.size() > kLongestMessage) return;
  const sockaddr_un address = address_of_process(receiver);
  sendto(per_process<Outgoing>().socket.number, message.data(), message.size(), MSG_NOSIGNAL,
         reinterpret_cast<const sockaddr*>(&address), sizeof(address));
}

AnnouncementSocket::AnnouncementSocket() : socket_(open_socket()) {
  const sockaddr_un address = address_of_process(getpid());
  const int on = 1;
  is_open_ = setsockopt(socket_.number, SOL_SOCKET, SO_PASSCRED, &on, sizeof(on)) == 0 &&
             bind(socket_.number, reinterpret_cast<const sockaddr*>(&address), sizeof(address)) == 0;
}

void AnnouncementSocket::wait(std::optional<std::chrono::milliseconds> timeout) const {
  pollfd readable{.fd = socket_.number, .events = POLLIN, .revents = 0};
  poll(&readable, 1, timeout ? static_cast<int>(timeout->count()) : -1);
}

void AnnouncementSocket::drain(c10::function_ref<void(std::string_view, int)> receive) const {
  std::array<char, kLongestMessage> text;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(ucred))> control;
  while (is_open_) {
    iovec part{text.data(), text.size()};
    msghdr header{};
    header.msg_iov = &part;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
    const ssize_t bytes = recvmsg(socket_.number, &header, MSG_CMSG_CLOEXEC);
    if (bytes < 0) return;
    const cmsghdr* credentials = CMSG_FIRSTHDR(&header);
    if ((static_cast<unsigned>(header.msg_flags) & (unsigned{MSG_TRUNC} | unsigned{MSG_CTRUNC})) != 0) continue;
    if (credentials == nullptr || credentials->cmsg_type != SCM_CREDENTIALS) continue;
    ucred sender{};
    std::memcpy(&sender, CMSG_DATA(credentials), sizeof(sender));
    if (sender.uid == getuid()) receive({text.data(), static_cast<size_t>(bytes)}, sender.pid);
  }
}

}  // namespace ferry::core
