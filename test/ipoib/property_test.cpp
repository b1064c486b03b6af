// What must hold for any input, and at full size.
#include <malloc.h>
#include <unistd.h>

#include <fstream>
#include <random>

#include "bare_link.hpp"
#include "script.hpp"

namespace ibpmd::ipoib::test {
namespace {

struct Properties : TwoHosts {
  Bytes random_bytes(std::size_t count) {
    Bytes bytes(count);
    std::ranges::generate(bytes, std::ref(random));
    return bytes;
  }

  std::mt19937 random{20260101};
};

TEST_F(Properties, AnyIpPacketCrossesBetweenTwoPortsUnchanged) {
  Host& other = subnet.add_host({"10.0.0.3/16", "fd00::3/64"});
  for (int round = 0; round < 500; ++round) {
    const bool ipv4 = random() % 2 == 0;
    const std::uint8_t protocol = std::array<std::uint8_t, 5>{1, 6, 17, 44, 132}[random() % 5];
    const Bytes packet = ip_packet(ipv4 ? own4 : own6, ip(ipv4 ? "10.0.0.3" : "fd00::3"), protocol,
                                   random_bytes(8 + random() % 1990));
    host.transmit(cat({ethernet(kAnyMac, host.mac(), packet), random_bytes(random() % 3)}));
    subnet.run(100ms);
    const Packets frames = other.take_frames();
    ASSERT_FALSE(frames.empty()) << round;
    ASSERT_EQ(slice(frames.back(), 14), packet) << round;
    ASSERT_EQ(destination_of(frames.back()), other.mac());
  }
}

TEST_F(Properties, AnyNdMessageCrossesWithOnlyItsLinkAddressChanged) {
  Host& other = subnet.add_host();
  const auto random_options = [&] {
    Bytes options;
    for (auto left = random() % 3; left > 0; --left) {
      const auto units = static_cast<std::uint8_t>(1 + random() % 4);
      options = cat({options,
                     {static_cast<std::uint8_t>(3 + random() % 250), units},
                     random_bytes(units * 8 - 2)});
    }
    return options;
  };
  for (int round = 0; round < 500; ++round) {
    const auto type = static_cast<std::uint8_t>(133 + random() % 4);
    const auto source = load<IpAddress>(cat({hex("fd00"), random_bytes(14)}).data());
    const Bytes head = cat({{type, 0, 0, 0},
                            random_bytes(4),
                            type >= kNs ? bytes_of(source) : random_bytes(type == 134 ? 8 : 0),
                            random_options()});
    const Bytes tail = random_options();
    const auto with = [&](const Bytes& hardware) {
      return ip_packet(source, everyone6, 58,
                       cat({head, nd_option(type == kNa ? 2 : 1, hardware), tail}));
    };
    host.transmit(ethernet(group_mac(everyone6), kStation, with(bytes_of(kStation))));
    subnet.run(1ms);
    ASSERT_EQ(peer.nds.back(), with(bytes_of(host.address))) << round;
    const Bytes frame = other.take_frames().at(0);
    ASSERT_EQ(slice(frame, 14), with(slice(frame, 6, 6))) << round;
  }
}

TEST_F(Properties, AnyDhcpReplyKeepsARightChecksumEvenWhenScattered) {
  for (std::uint32_t round = 0; round < 300; ++round) {
    host.transmit(kBroadcastMac,
                  udp(ip("0.0.0.0"), everyone4, bootp(1, 1, bytes_of(kStation), round, {}), 67));
    subnet.run(1ms);
    ASSERT_TRUE(checksums_hold(peer.packets.back()));
    const Bytes reply =
        udp(peer4, own4,
            bootp(2, 32, random_bytes(random() % 17), round, random_bytes(random() % 1400)), 68);
    const Bytes whole = cat({Bytes(40), be16(kIp4), be16(0), reply});
    Bytes first = slice(whole, 0, 1040 + round % 2);
    const Inbound in = host.interface.fast_path().inbound(&first[40], whole.size() - 40,
                                                          first.size() - 40, {peer.lid});
    ASSERT_EQ(in.length, 14 + reply.size());
    const Bytes translated = cat({slice(first, 44), slice(whole, first.size())});
    ASSERT_TRUE(checksums_hold(translated)) << round;
    ASSERT_EQ(slice(translated, 28 + 28, 6), bytes_of(kStation));
  }
}

// The scripts end the program, with the reason, when something does not hold.
TEST_F(Properties, DamagedPacketsBreakNoContract) {
  for (int round = 0; round < 5000; ++round) play_packet(random_bytes(random() % 200));
}

TEST_F(Properties, AfterAnyEventsEveryFrameIsAccountedForAndTheHostsRecover) {
  for (int round = 0; round < 40; ++round) play_events(random_bytes(1500));
}

std::size_t resident_bytes() {
  malloc_trim(0);
  std::size_t pages = 0;
  std::ifstream{"/proc/self/statm"} >> pages >> pages;
  return pages * sysconf(_SC_PAGESIZE);
}

TEST(FullSubnet, EveryNeighbourIsOnTheFastPathWithinSixteenMebibytes) {
  constexpr std::uint32_t kSubnet = 49151;
  const std::size_t before = resident_bytes();
  BareLink link;
  for (std::uint32_t lid = 1; lid <= kSubnet; ++lid) link.meet(0x0a000000 + lid, lid, 0x100 + lid);
  EXPECT_EQ(link.interface.neighbour_count(), kSubnet);
  const std::size_t grown = resident_bytes() - before;
  RecordProperty("resident_kib", static_cast<int>(grown >> 10));
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
  EXPECT_LT(grown, 16U << 20);
#endif
  std::size_t right = 0;
  for (std::uint32_t lid = 1; lid <= kSubnet; ++lid) {
    store_be<std::uint32_t>(&link.frame[2], 0x0a000000 + lid);
    const Outbound out = link.interface.fast_path().outbound(link.frame.data(), link.frame.size());
    right += out.route == link.route(AddressHandle{lid}, Qpn{0x100 + lid}) ? 1 : 0;
  }
  EXPECT_EQ(right, kSubnet);
}

TEST(FullSubnet, FloodOfSendersDisplacesOnlyNeighboursThatAreNotSentTo) {
  BareLink link;
  link.meet(0x0a000002, 2, 0x100);
  for (std::uint32_t number = 0; number < 70'000; ++number) {
    store_be<std::uint32_t>(&link.announcement[32], 0x0b000000 + number * 2654435761U % 0x1000000);
    link.interface.on_control(link.announcement, {Lid{2}, true, Qpn{0x100}}, link.now);
  }
  EXPECT_EQ(link.interface.neighbour_count(), 65536);
  EXPECT_EQ(link.interface.fast_path().outbound(link.frame.data(), link.frame.size()).verdict,
            Verdict::send);
}

TEST(FullSubnet, NeighbourWithoutASlotIsServedByTheServiceAndNeverWaitsInVain) {
  BareLink link;
  std::mt19937 random{1};
  std::vector<std::uint32_t> addresses(65'000);
  for (std::uint32_t& address : addresses) {
    address = 0x0b000000 + random() % 0x10000000;
    link.meet(address, 2, 0x100);
  }
  std::map<Verdict, std::size_t> verdicts;
  for (const std::uint32_t address : addresses) {
    store_be<std::uint32_t>(&link.frame[2], address);
    ++verdicts[link.interface.fast_path().outbound(link.frame.data(), link.frame.size()).verdict];
  }
  EXPECT_EQ(verdicts[Verdict::wait], 0);
  EXPECT_GT(verdicts[Verdict::exception], 0);
  EXPECT_LT(verdicts[Verdict::exception], addresses.size() / 100);
}

}  // namespace
}  // namespace ibpmd::ipoib::test
