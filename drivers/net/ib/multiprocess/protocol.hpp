// What a secondary process asks of the primary, over EAL's channel.
#pragma once

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>

#include <array>

#include "compat/dpdk.hpp"
#include "failure.hpp"
#include "ibpmd/base/bytes.hpp"
#include "ibpmd/base/fd.hpp"
#include "multiprocess/process.hpp"

namespace ibpmd::driver::multiprocess {

inline constexpr auto kAction = std::to_array("net_ib");

struct Message {
  enum class Kind : std::uint8_t {
    // With one end of a Tether. The secondary keeps the other for as long as it lives.
    kIntroduce,
    // The reply carries the Descriptors.
    kAttach,
  };
  enum Descriptors : std::uint8_t {
    kAlarm,
    kDevice,  // The uverbs file, for its doorbell pages.
    kLease,   // One end of a Tether, which is cut when the data path ends.
    kDescriptors
  };

  [[nodiscard]] static Message in(const rte_mp_msg& packet) noexcept {
    return load<Message>(packet.param);
  }
  [[nodiscard]] rte_mp_msg with(std::initializer_list<int> fds) const noexcept {
    rte_mp_msg packet{};
    store(packet.name, kAction);
    store(packet.param, *this);
    packet.len_param = sizeof *this;
    for (const int fd : fds) packet.fds[packet.num_fds++] = fd;
    return packet;
  }

  Kind kind{};
  std::uint16_t port_id = 0;
  std::uint32_t serial = 0;  // EAL would take a late reply for that to the next request.
  // These are for replies.
  int error = 0;
  Process process = Process::kNobody;
};

// A pair of sockets that carry nothing. Each end learns when the other is shut down, or closed in
// every process.
struct Tether {
  Tether() {
    std::array<int, 2> ends{};
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
      fail(errno, "cannot make a pair of sockets: {}", errno_text(errno));
    }
    own = Fd{ends[0]};
    other = Fd{ends[1]};
  }

  Fd own;
  Fd other;
};

[[nodiscard]] inline bool is_cut(const Fd& end) noexcept {
  pollfd watched{end.get(), POLLRDHUP, 0};
  return poll(&watched, 1, 0) == 1;
}

// EAL receives descriptors without FD_CLOEXEC.
[[nodiscard]] inline Fd adopt(int fd) noexcept {
  fcntl(fd, F_SETFD, FD_CLOEXEC);
  return Fd{fd};
}

}  // namespace ibpmd::driver::multiprocess
