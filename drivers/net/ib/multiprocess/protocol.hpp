// What a secondary process asks of the primary, over EAL's channel.
#pragma once

#include <fcntl.h>
#include <poll.h>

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
    // With the reading end of a pipe, which the secondary keeps open for as long as it lives.
    kIntroduce,
    // The reply carries the Descriptors.
    kAttach,
  };
  enum Descriptors : std::uint8_t {
    kAlarm,
    kDevice,  // The uverbs file, for its doorbell pages.
    kLease,   // A pipe that hangs up when the data path ends.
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
  // These are for replies.
  int error = 0;
  Process process = Process::kNobody;
};

struct Pipe {
  Pipe() {
    std::array<int, 2> ends{};
    if (pipe2(ends.data(), O_CLOEXEC) != 0)
      fail(errno, "cannot make a pipe: {}", errno_text(errno));
    reader = Fd{ends[0]};
    writer = Fd{ends[1]};
  }

  Fd reader;
  Fd writer;
};

[[nodiscard]] inline bool has_hung_up(const Fd& reader) noexcept {
  pollfd watched{reader.get(), 0, 0};
  return poll(&watched, 1, 0) == 1;
}

}  // namespace ibpmd::driver::multiprocess
