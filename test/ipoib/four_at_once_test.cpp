// Four packets at once come out as they do one by one.
#include "ibpmd/ipoib/fast/four_at_once.hpp"

#include <random>

#include "fixture.hpp"

namespace ibpmd::ipoib::test {
namespace {

struct FourPackets : TwoHosts {
  void SetUp() override {
    for (const IpAddress& address : {peer4, several[0], several[1]}) {
      ASSERT_TRUE(reaches(address == peer4 ? peer : crowd, udp(own4, address)));
    }
  }

  // Mostly plain IPv4. Some are too short or long, DHCP, IPv6, or have a bit flipped.
  Bytes packet_between(const IpAddress& from, const IpAddress& to) {
    switch (random() % 32) {
      case 0:
        return udp(own6, peer6);
      case 1:
        return udp(from, to, Bytes(18), 67 + random() % 2);
      case 2:
        return ip_packet(from, to, 253, Bytes(6 + random() % 4));
      case 3:
        return udp(from, to, Bytes(2014 + random() % 4));
      case 4:
        return udp(from, to, Bytes(4062 + random() % 4));
      default:
        return udp(from, to, Bytes(random() % 60));
    }
  }

  // Returns its length. After it there is room, as in an mbuf.
  std::uint32_t damage_and_pad(Bytes& bytes, std::size_t first, std::size_t count) {
    const std::uint32_t length = bytes.size() + (random() % 32 == 0 ? random() % 3 - 1 : 0);
    bytes.resize(bytes.size() + 64);
    if (random() % 8 == 0) bytes[first + random() % count] ^= 1 << random() % 8;
    return length;
  }

  const std::array<IpAddress, 3> several{ip("10.0.0.3"), ip("10.0.0.4"), ip("10.0.0.99")};
  LinuxPeer& crowd = subnet.add_linux({"10.0.0.3", "10.0.0.4"});
  const FastPath& fast = host.interface.fast_path();
  std::mt19937 random{1};
};

TEST_F(FourPackets, InboundDoesAllOrNothing) {
  unsigned taken = 0;
  for (unsigned round = 0; round < 6000; ++round) {
    constexpr unsigned kLastRoundBeforeBridging = 5500;
    if (round == kLastRoundBeforeBridging + 1) {
      host.interface.set_promiscuous(true);
      const Mac station{0x0200'0000'0077};
      host.transmit(ethernet(kBroadcastMac, station, kArp,
                             arp(1, bytes_of(station), ip("10.0.0.77"), peer4)));
      subnet.run();
    }
    Four<Bytes> buffers;
    U32x4 lengths{}, slids{}, grh_flags{};
    for (int lane = 0; lane < 4; ++lane) {
      const bool crowded = random() % 4 == 0;
      const Bytes packet = packet_between(crowded ? several[random() % 9 / 4] : peer4, own4);
      buffers[lane] = cat({Bytes(40), be16(type_of(packet)), be16(random() % 2), packet});
      buffers[lane][24] = random() % 8 == 0 ? 0xff : 0xfe;  // The GRH's destination, or stale.
      lengths[lane] = damage_and_pad(buffers[lane], 40, 30) - 40;
      slids[lane] = random() % 32 == 0 ? 999 : raw(crowded ? crowd.lid : peer.lid);
      grh_flags[lane] = random() % 4 == 0 ? 1 << random() % 32 : 0;
    }
    const Four<Bytes> before = buffers;
    Four<Bytes> singly = buffers;
    bool all_plain = true;
    for (int lane = 0; lane < 4; ++lane) {
      all_plain = all_plain && holds_be16(&singly[lane][40], kIp4) &&
                  fast.inbound_at_once(&singly[lane][40], lengths[lane],
                                       static_cast<Lid>(slids[lane]), grh_flags[lane] != 0);
    }
    const auto datagrams = four_of([&](int lane) { return &buffers[lane][40]; });
    ASSERT_FALSE(FourAtOnce::inbound<Family::ipv4>(fast, datagrams, lengths - 4, slids, grh_flags,
                                                   U32x4{0, 0, 1, 0}));
    ASSERT_EQ(
        FourAtOnce::inbound<Family::ipv4>(fast, datagrams, lengths - 4, slids, grh_flags, U32x4{}),
        all_plain)
        << "round " << round;
    ASSERT_EQ(buffers, all_plain ? singly : before) << "round " << round;
    ASSERT_FALSE(all_plain && round > kLastRoundBeforeBridging);
    taken += all_plain ? 1 : 0;
  }
  EXPECT_GT(taken, 1000);
  EXPECT_LT(taken, 4000);
}

TEST_F(FourPackets, OutboundFindsTheSameRoutes) {
  const std::array macs{ipv4_neighbour_mac(peer4.low32()),
                        ipv4_neighbour_mac(several[0].low32()),
                        ipv4_neighbour_mac(several[2].low32()),
                        kAnyMac,
                        host.mac(),
                        kBroadcastMac};
  // A route that has been idle takes the long way once.
  for (const Mac mac : {macs[0], macs[1]}) host.transmit(mac, udp(own4, peer4));
  std::map<Mac, unsigned> routed;
  for (unsigned round = 0; round < 6000; ++round) {
    Four<Bytes> frames;
    U32x4 lengths{};
    for (int lane = 0; lane < 4; ++lane) {
      frames[lane] =
          ethernet(macs[random() % macs.size()], host.mac(), packet_between(own4, peer4));
      lengths[lane] = random() % 64 == 0 ? random() % 15 : damage_and_pad(frames[lane], 0, 40);
    }
    const U32x4 faults = FourAtOnce::check_outbound<Family::ipv4>(
        four_of([&](int lane) -> const std::uint8_t* { return frames[lane].data(); }),
        lengths - 14);
    for (int lane = 0; lane < 4; ++lane) {
      const std::uint8_t* const frame = frames[lane].data();
      const std::size_t payload = std::size_t{lengths[lane]} - 14;
      Route route{};
      if (holds_be16(frame + 12, kIp4) && fast.outbound_at_once(frame, payload, route)) {
        ASSERT_EQ(faults[lane], 0) << "round " << round;
      }
      if (faults[lane] != 0 || !fast.route_plain_ipv4(frame, payload, route)) continue;
      ++routed[load_mac(frame)];
      const Outbound in_full = fast.outbound_in_full(frame, lengths[lane]);
      ASSERT_EQ(std::tuple(in_full.verdict, in_full.route, in_full.length, in_full.type),
                std::tuple(Verdict::send, route, payload, EtherType::ipv4))
          << "round " << round;
    }
  }
  for (const std::size_t index : {0, 1, 3}) EXPECT_GT(routed[macs[index]], 2000) << index;
  for (const std::size_t index : {2, 4, 5}) EXPECT_EQ(routed[macs[index]], 0) << index;
}

}  // namespace
}  // namespace ibpmd::ipoib::test
