// The redirected functions of Note [Protected pages].
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cstdio>

#include "sim/checker/host/host_access.h"
#include "sim/checker/host/redirect.h"

namespace ferry::sim {
namespace {

// For a function of a descriptor, a buffer and its size. It writes the buffer unless that is const.
template <auto kCall, typename Buffer, typename... Rest>
ssize_t checked_io(int descriptor, Buffer* buffer, size_t size, Rest... rest) {
  const OpenAccess access(buffer, size, !std::is_const_v<Buffer>);
  return kCall(descriptor, buffer, size, rest...);
}

template <auto kCall, typename Buffer>
size_t checked_stdio(Buffer* buffer, size_t size, size_t count, FILE* file) {
  const OpenAccess access(buffer, size * count, !std::is_const_v<Buffer>);
  return kCall(buffer, size, count, file);
}

template <typename Function>
Redirection redirection(std::string_view symbol, Function* replacement) {
  return {symbol, reinterpret_cast<void*>(replacement)};
}

}  // namespace

void catch_host_accesses() {
  static const std::array redirections{
      redirection("read", checked_io<::read, void>),
      redirection("write", checked_io<::write, const void>),
      redirection("pread", checked_io<::pread, void, off_t>),
      redirection("pread64", checked_io<::pread, void, off_t>),
      redirection("pwrite", checked_io<::pwrite, const void, off_t>),
      redirection("pwrite64", checked_io<::pwrite, const void, off_t>),
      redirection("recv", checked_io<::recv, void, int>),
      redirection("send", checked_io<::send, const void, int>),
      redirection("fread", checked_stdio<::fread, void>),
      redirection("fwrite", checked_stdio<::fwrite, const void>),
      redirection("sigaction", chain_sigaction),
  };
  // A new library may have installed handlers of its own while it loaded.
  if (redirect_calls(redirections)) install_signal_handlers();
}

}  // namespace ferry::sim
