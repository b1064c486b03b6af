// Bursts read the tables while the service writes them. ThreadSanitizer runs these too.
#include <atomic>
#include <thread>

#include "bare_link.hpp"
#include "ibpmd/ipoib/fast/four_at_once.hpp"

namespace ibpmd::ipoib::test {
namespace {

// Addresses that differ only in their high bits all want the same slot, and take turns in it.
TEST(Threads, ReaderNeverGetsAnotherNeighboursRoute) {
  BareLink link;
  const auto address = [](std::uint32_t lid) { return lid << 20 | 1; };
  std::atomic<bool> stop{false};
  std::atomic<std::size_t> sends{0};
  std::size_t wrong = 0;
  std::thread reader{[&, frame = link.frame]() mutable {
    const FastPath& fast = link.interface.fast_path();
    const Bytes datagram = cat({Bytes(40), be16(kIp4), be16(0), slice(frame, 14)});
    for (std::uint16_t lid = 2; !stop; lid = lid == 9 ? 2 : lid + 1) {
      store_be<std::uint32_t>(&frame[2], address(lid));
      const Outbound out = fast.outbound(frame.data(), frame.size());
      if (out.verdict == Verdict::send) {
        ++sends;
        wrong += raw(out.route) >> 24 == lid ? 0 : 1;
      }
      Bytes buffer = datagram;
      const Inbound in =
          fast.inbound(&buffer[40], buffer.size() - 40, buffer.size() - 40, {Lid{lid}});
      const Mac source = load_mac(&buffer[36]);
      wrong += in.length != 0 &&
                       (source == destination_of(frame) || raw(source) == 0x0e7f'ff01'0000U + lid)
                   ? 0
                   : 1;
    }
  }};
  for (std::uint32_t round = 0; round < 3000 || sends < 1000; ++round) {
    const auto lid = static_cast<std::uint16_t>(2 + round * 5 % 8);
    link.meet(address(lid), lid, 0x100 + round % 3);
    // Claiming a neighbour's address removes the neighbour.
    const IpPrefix victim{IpAddress::ipv4(address(2 + round % 7)), 8};
    EXPECT_TRUE(link.interface.add_address(victim, link.now));
    EXPECT_TRUE(link.interface.remove_address(victim, link.now));
  }
  stop = true;
  reader.join();
  EXPECT_EQ(wrong, 0);
}

TEST(Threads, PortsOnTheirOwnThreadsPassAMacAndItsClaimsBetweenThem) {
  BareLink link;
  const Config config{.port_guid = Guid{7}, .addresses = {parse_prefix("10.0.0.1/8").value()}};
  Interface first{config, link, link.process};
  const Mac bond = first.mac();
  std::thread other{[&] {
    for (int round = 1; round <= 1000; ++round)
      link.interface.set_mac(round % 2 == 0 ? bond : kStation, link.now);
  }};
  for (int round = 0; round < 1000; ++round) EXPECT_EQ(first.poll(link.now), kNever);
  other.join();
  link.interface.detach(link.now);
  EXPECT_EQ(first.poll(link.now), kNever);
  EXPECT_TRUE(first.claims().empty());
  EXPECT_EQ(link.interface.claims().size(), 1);
}

// Calls `read` on two threads, and `write` on this one until both have had many turns.
void race(const std::function<void()>& read, const std::function<void(std::uint32_t)>& write) {
  std::atomic<std::size_t> reads{0};
  const auto keep_reading = [&](const std::stop_token& stop) {
    for (; !stop.stop_requested(); reads.fetch_add(1, std::memory_order_relaxed)) read();
  };
  const std::array readers{std::jthread{keep_reading}, std::jthread{keep_reading}};
  for (std::uint32_t round = 0; round < 500 || reads.load(std::memory_order_relaxed) < 2000;) {
    write(round++);
  }
}

TEST(Threads, GroupsSubnetsAndTheLinkChangeUnderSenders) {
  BareLink link;
  const IpAddress group = ip("239.1.1.1");
  const IpPrefix subnet = parse_prefix("10.5.0.1/24").value();
  const Packets frames{ethernet(kBroadcastMac, kStation, udp(ip("1.1.1.1"), group)),
                       ethernet(kAnyMac, kStation, udp(ip("1.1.1.1"), ip("10.5.0.255"))),
                       ethernet(kAnyMac, kStation, udp(ip("fd00::1"), ip("fd00::2")))};
  const FastPath& fast = link.interface.fast_path();
  const Route to_groups = link.route(AddressHandle{}, kMulticastQpn);
  race(
      [&] {
        for (const Bytes& frame : frames) {
          const Outbound out = fast.outbound(frame.data(), frame.size());
          ASSERT_TRUE(out.verdict != Verdict::send || out.route == to_groups);
          ASSERT_TRUE(out.verdict != Verdict::drop || out.reason == Drop::link_down);
          ASSERT_NE(fast.destination_of(frame.data(), frame.size()), 0);
        }
      },
      [&](std::uint32_t round) {
        EXPECT_TRUE(link.interface.join_group(group, link.now));
        EXPECT_TRUE(link.interface.add_address(subnet, link.now));
        link.serve();
        link.now += 100ms;
        link.interface.on_outbound(frames[2], link.now);
        link.serve();
        EXPECT_TRUE(link.interface.leave_group(group, link.now));
        EXPECT_TRUE(link.interface.remove_address(subnet, link.now));
        if (round % 8 == 0) link.attach(Qpn{2 + round});
      });
}

TEST(Threads, SendersClaimsAndTheOwnMacChangeUnderReceivers) {
  BareLink link;
  const IpAddress claimed = ip("10.0.0.7");
  const Mac first_mac = link.interface.mac();
  const Bytes datagram = cat({Bytes(40), be16(kIp4), be16(0), udp(ip("10.0.0.2"), claimed)});
  const FastPath& fast = link.interface.fast_path();
  const std::set receivers{first_mac, kAnyMac, kStation, kOtherStation};
  const std::set senders{mac_of("10.0.0.2"), mac_of("10.0.0.3"), Mac{0x0e7f'ff01'0002}};
  race(
      [&] {
        Packets buffers(4, datagram);
        const std::uint32_t length = datagram.size() - 40;
        const Four<std::uint8_t*> starts = four_of([&](int lane) { return &buffers[lane][40]; });
        const bool at_once = FourAtOnce::inbound<Family::ipv4>(fast, starts, U32x4{} + (length - 4),
                                                               kEach<2>, U32x4{}, U32x4{});
        for (Bytes& buffer : buffers) {
          if (!at_once) {
            ASSERT_EQ(fast.inbound(&buffer[40], length, length, {Lid{2}}).length, length + 10);
          }
          ASSERT_TRUE(receivers.contains(load_mac(&buffer[30])));
          ASSERT_TRUE(senders.contains(load_mac(&buffer[36])));
        }
      },
      [&](std::uint32_t round) {
        link.meet(0x0a000002 + round % 2, 2 + round % 3, 0x100);
        link.interface.set_promiscuous(round % 5 < 3);
        link.interface.set_mac(round % 7 < 3 ? first_mac : kAnyMac, link.now);
        const Mac station = round % 2 == 0 ? kStation : kOtherStation;
        link.interface.on_outbound(
            ethernet(kBroadcastMac, station, kArp, arp(1, bytes_of(station), claimed, claimed)),
            link.now);
      });
}

}  // namespace
}  // namespace ibpmd::ipoib::test
