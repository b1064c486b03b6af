// One of our hosts and one Linux host, each with an address of both families.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>

#include "fake_subnet.hpp"

namespace ibpmd::ipoib::test {

using Verdict = Outbound::Verdict;
using Packets = std::vector<Bytes>;

struct TwoHosts : ::testing::Test {
  // Sends through `host`, and says whether just that arrives at `to`.
  bool reaches(LinuxPeer& to, const Bytes& packet, Mac destination = kAnyMac) {
    to.packets.clear();
    host.transmit(destination, packet);
    subnet.run();
    return to.packets == Packets{packet};
  }

  // The frame that `to` makes of a packet; empty if it makes none.
  Bytes frame_from(LinuxPeer& from, Host& to, const Bytes& packet) {
    to.frames.clear();
    from.send(to, packet);
    subnet.run(1ms);
    return to.frames.empty() ? Bytes{} : to.frames.front();
  }

  const IpAddress own4 = ip("10.0.0.1");
  const IpAddress own6 = ip("fd00::1");
  const IpAddress peer4 = ip("10.0.0.2");
  const IpAddress peer6 = ip("fd00::2");
  const IpAddress everyone4 = ip("255.255.255.255");
  const IpAddress everyone6 = ip("ff02::1");
  Subnet subnet;
  Host& host = subnet.add_host({"10.0.0.1/16", "fd00::1/64"});
  LinuxPeer& peer = subnet.add_linux({"10.0.0.2", "fd00::2"});
};

inline Bytes numbered(const IpAddress& from, const IpAddress& to, std::uint32_t number) {
  return udp(from, to, cat({be32(number), Bytes(14)}));
}

}  // namespace ibpmd::ipoib::test
