// Neighbours, paths and claims over time.
#include <malloc.h>

#include "fixture.hpp"

namespace ibpmd::ipoib::test {
namespace {

struct Neighbourhood : TwoHosts {
  // A packet every 100 ms. Returns how many were lost.
  std::size_t stream(LinuxPeer& to, Duration duration) {
    to.packets.clear();
    const std::size_t count = duration / 100ms;
    for (std::size_t left = count; left > 0; --left) {
      host.transmit(mac_of("10.0.0.2"), udp(own4, peer4));
      subnet.run(100ms);
    }
    return count - to.packets.size();
  }
};
using Claiming = Neighbourhood;

TEST_F(Neighbourhood, WaitingPacketsGoInOrderBeforeTheFastPathTakesOver) {
  Packets expected;
  const auto send_next = [&] {
    expected.push_back(numbered(own4, peer4, expected.size()));
    return host.transmit(kAnyMac, expected.back());
  };
  subnet.sa_delay = 20ms;
  for (int round = 0; round < 200; ++round) {
    for (int count = 0; count < 10; ++count) send_next();
    subnet.run(1ms);
  }
  EXPECT_EQ(peer.packets, expected);
  EXPECT_EQ(send_next(), Verdict::send);
}

TEST_F(Neighbourhood, ApplicationsOwnArpWaitsInOrderForRoomInTheSendQueue) {
  ASSERT_TRUE(reaches(peer, udp(own4, peer4)));
  peer.arps.clear();
  Packets expected;
  host.send_room = 0;
  for (std::uint32_t number = 0; number < 20; ++number) {
    const IpAddress target = IpAddress::ipv4(0x0a000900 + number);
    host.transmit(
        ethernet(mac_of("10.0.0.2"), host.mac(), kArp, arp(1, bytes_of(host.mac()), own4, target)));
    expected.push_back(arp(1, bytes_of(host.address), own4, target));
    subnet.run(1ms);
    host.send_room = number % 2;
  }
  host.send_room = SIZE_MAX;
  subnet.run();
  EXPECT_EQ(peer.arps, expected);
}

TEST_F(Neighbourhood, EachWaiterGetsExactlyOneAnswer) {
  using Told = decltype(host.told);
  Told expected;
  // Two queues ask for each destination.
  const auto ask = [&](const char* to, std::optional<Drop> outcome) {
    const Bytes frame = ethernet(kAnyMac, host.mac(), udp(ip(to).is_ipv4() ? own4 : own6, ip(to)));
    for (int twice = 0; twice < 2; ++twice) {
      const auto queue = static_cast<std::uint16_t>(expected.size() + 1);
      host.interface.on_waiting({1, queue}, frame.data(), frame.size(), subnet.now);
      expected.emplace(queue, outcome);
    }
  };
  subnet.ports.erase(subnet.add_linux({"10.0.0.3"}).address.gid);
  peer.join(ip("239.1.1.1"));
  ask("10.0.0.2", std::nullopt);
  ask("fd00::2", std::nullopt);
  ask("239.1.1.1", std::nullopt);
  ask("10.0.9.9", Drop::unresolved);
  ask("10.0.0.3", Drop::no_path);
  ask("239.2.2.2", Drop::no_listeners);
  ask("10.0.0.1", Drop::reflected);
  subnet.run(20s);
  ask("10.0.0.2", std::nullopt);  // It has its route already.
  ask("10.0.9.8", std::nullopt);  // The link goes down, and then the queue keeps its packets.
  ask("239.3.3.3", std::nullopt);
  host.detach();
  ask("10.0.9.7", std::nullopt);
  host.attach();
  subnet.run(20s);
  EXPECT_EQ(host.told, expected);
}

TEST_F(Neighbourhood, DestinationOfAFrameDoesNotChangeAsItIsResolved) {
  peer.join(ip("239.1.1.1"));
  const Mac stranger{0x0e7f'ff01'0000U + raw(peer.lid)};
  const Packets frames{ethernet(mac_of("10.0.0.2"), host.mac(), udp(own4, ip("8.8.8.8"))),
                       ethernet(kAnyMac, host.mac(), udp(own4, peer4)),
                       ethernet(kAnyMac, host.mac(), udp(own6, peer6)),
                       ethernet(stranger, host.mac(), udp(own4, peer4)),
                       ethernet(kAnyMac, host.mac(), udp(own4, ip("239.1.1.1")))};
  const auto destinations = [&] {
    std::vector<std::uint64_t> all;
    for (const Bytes& frame : frames) {
      all.push_back(host.interface.fast_path().destination_of(frame.data(), frame.size()));
    }
    return all;
  };
  const std::vector<std::uint64_t> before = destinations();
  EXPECT_EQ(std::set(before.begin(), before.end()).size(), frames.size());
  for (const Bytes& frame : frames) ASSERT_EQ(host.transmit(frame), Verdict::wait);
  for (int step = 0; step < 200; ++step) {
    subnet.run(500us);
    ASSERT_EQ(destinations(), before);
  }
  EXPECT_EQ(peer.packets.size(), frames.size());
}

TEST_F(Neighbourhood, LongestSilentAddressGivesWayToALiveOne) {
  host.transmit(kAnyMac, udp(own4, ip("11.0.0.0")));
  subnet.run(10ms);
  for (std::uint32_t number = 1; number < 4096; ++number) {
    host.transmit(kAnyMac, udp(own4, IpAddress::ipv4(0x0b000000 + number)));
  }
  subnet.run(100ms);
  EXPECT_TRUE(reaches(peer, udp(own4, peer4)));
  EXPECT_EQ(host.tx_drops, (std::map<Drop, std::size_t>{{Drop::neighbours_full, 1}}));
  EXPECT_EQ(host.interface.neighbours(subnet.now).at(1).address, ip("11.0.0.1"));
}

TEST_F(Neighbourhood, ALiveAddressWaitsForRoomBehindAFastScan) {
  for (std::uint32_t number = 0; number < 4096; ++number) {
    host.transmit(kAnyMac, udp(own4, IpAddress::ipv4(0x0b000000 + number)));
  }
  subnet.run(1ms);
  host.transmit(kAnyMac, udp(own4, peer4));
  subnet.run(300ms);
  EXPECT_EQ(peer.packets, Packets{udp(own4, peer4)});
}

TEST_F(Neighbourhood, ANeighbourWithoutAPathDoesNotCountAsHeard) {
  ASSERT_TRUE(reaches(peer, udp(own4, peer4)));
  const Bytes frame = ethernet(kAnyMac, host.mac(), udp(own4, peer4));
  peer.addresses.clear();
  subnet.ports.erase(peer.address.gid);
  for (int refusal = 0; refusal < 2; ++refusal) {
    host.interface.on_trap(Trap::port_down, peer.address.gid, subnet.now);
    subnet.run(500ms);
  }
  const Outbound outbound = host.interface.fast_path().outbound(frame.data(), frame.size());
  EXPECT_EQ(outbound.verdict, Verdict::wait);
  EXPECT_FALSE(outbound.heard);
}

TEST_F(Neighbourhood, EveryPacketForASilentAddressIsCounted) {
  for (int count = 0; count < 1500; ++count) host.transmit(kAnyMac, udp(own4, ip("10.0.9.9")));
  subnet.run(4s);
  EXPECT_EQ(host.tx_drops[Drop::unresolved], 1500);
  EXPECT_EQ(peer.arps.size(), 4);
  EXPECT_EQ(host.interface.neighbour_count(), 0);
}

TEST_F(Neighbourhood, PacketsOutlastAPauseOfTheProcessWhileTheyWait) {
  subnet.sa_delay = 1min;
  host.transmit(kAnyMac, udp(own4, peer4));
  subnet.run();
  subnet.now += 1min - 1s;
  subnet.run(2s);
  EXPECT_EQ(peer.packets.size(), 1);
}

TEST_F(Neighbourhood, StatesHaveTheManualsNames) {
  const auto state = [&] { return host.interface.neighbours(subnet.now).at(0).state; };
  host.transmit(kAnyMac, udp(own4, peer4));
  host.serve();
  EXPECT_EQ(state(), "resolving");
  subnet.run(500us);
  EXPECT_EQ(state(), "known");
  subnet.run();
  EXPECT_EQ(state(), "reachable");
  peer.addresses.clear();
  host.attach();
  subnet.run(2ms);
  stream(peer, 100ms);
  EXPECT_EQ(state(), "confirming");
  subnet.run();
  EXPECT_EQ(state(), "probing");
}

TEST_F(Neighbourhood, PacketsWithoutAPathAreCountedAndQueriesPaced) {
  subnet.ports.erase(peer.address.gid);
  EXPECT_EQ(stream(peer, 10s), 100);
  subnet.run(2s);
  EXPECT_EQ(host.tx_drops[Drop::no_path], 100);
  EXPECT_LT(host.path_queries, 20);
  subnet.ports[peer.address.gid] = peer.lid;
  EXPECT_EQ(stream(peer, 3s), 0);
}

TEST_F(Neighbourhood, UsedNeighbourIsRefreshedWithoutLossAndAnIdleOneForgotten) {
  EXPECT_EQ(stream(peer, 6min), 0);
  EXPECT_GE(peer.arps.size(), 6min / 6s);
  EXPECT_LE(peer.arps.size(), 6min / 5s + 1);
  EXPECT_EQ(host.path_queries, 2);
  subnet.run(6min);
  EXPECT_EQ(host.interface.neighbour_count(), 0);
  EXPECT_TRUE(reaches(peer, udp(own4, peer4), mac_of("10.0.0.2")));
}

TEST_F(Neighbourhood, PeerThatReturnsSilentlyWithANewQpnAndLidIsFound) {
  ASSERT_EQ(stream(peer, 1s), 0);
  peer.address.qpn = Qpn{0x4242};
  subnet.set_lid(peer, Lid{77});
  stream(peer, 6s);
  EXPECT_EQ(stream(peer, 1s), 0);
}

// The peer has announced a new QPN, and we did not hear it.
struct MissedAnnouncement : Neighbourhood {
  MissedAnnouncement() {
    EXPECT_EQ(stream(peer, 1s), 0);
    peer.address.qpn = Qpn{0x4242};
  }
};

TEST_F(MissedAnnouncement, WhileTheLinkWasDownCostsNoPacket) {
  host.attach();
  subnet.run(2ms);
  EXPECT_EQ(stream(peer, 1s), 0);
}

TEST_F(MissedAnnouncement, WhileWeWereResetCostsNoPacket) {
  host.address.qpn = Qpn{0x4343};
  host.attach();
  subnet.run(2ms);
  EXPECT_EQ(stream(peer, 1s), 0);
}

TEST_F(MissedAnnouncement, AsTheSmChangedIsMadeUpForWithinASecond) {
  subnet.restart_sm();
  host.interface.on_subnet_change(host.lid, subnet.now);
  EXPECT_LT(stream(peer, 3s), 10);
}

TEST_F(MissedAnnouncement, AmongDroppedArrivalsIsMadeUpForWithinASecond) {
  host.interface.on_arrivals_lost(subnet.now);
  EXPECT_LT(stream(peer, 3s), 10);
}

TEST_F(MissedAnnouncement, DuringAPauseIsMadeUpForWithinASecond) {
  subnet.now += 1s;
  EXPECT_LT(stream(peer, 3s), 10);
}

TEST_F(Neighbourhood, PortThatLosesAllArrivalsKeepsItsRoutesAndAsksSparingly) {
  ASSERT_EQ(stream(peer, 1s), 0);
  host.deaf = true;
  peer.arps.clear();
  for (int round = 0; round < 600; ++round) {
    host.interface.on_arrivals_lost(subnet.now);
    ASSERT_EQ(stream(peer, 100ms), 0) << round;
  }
  EXPECT_LT(peer.arps.size(), 60 * 3 / 2);
}

TEST_F(Neighbourhood, PeerThatIsSilentForTwentySecondsKeepsItsRoute) {
  ASSERT_EQ(stream(peer, 1s), 0);
  peer.addresses.clear();
  EXPECT_EQ(stream(peer, 20s), 0);
}

TEST_F(Neighbourhood, TenThousandInUseCostAThousandProbesASecondAndOneThatMovesIsFound) {
  constexpr std::uint32_t kCrowd = 10'000;
  LinuxPeer& crowd = subnet.add_linux();
  Bytes frame = ethernet(mac_of("0.0.0.0"), host.mac(), udp(own4, peer4));
  for (std::uint32_t number = 0; number < kCrowd; ++number) {
    crowd.addresses.insert(IpAddress::ipv4(0x0a001000 + number));
    store_be<std::uint32_t>(&frame[2], 0x0a001000 + number);
    host.transmit(frame);
    if (number % 1000 == 999) subnet.run(10ms);
  }
  ASSERT_EQ(crowd.packets.size(), kCrowd);
  const auto probes_in_a_second = [&] {
    for (std::uint32_t number = 0; number < kCrowd; ++number) {
      store_be<std::uint32_t>(&frame[2], 0x0a001000 + number);
      EXPECT_EQ(host.interface.fast_path().outbound(frame.data(), frame.size()).verdict,
                Verdict::send);
    }
    host.own_packets = 0;
    crowd.arps.clear();
    stream(peer, 1s);
    return host.own_packets;
  };
  probes_in_a_second();
  peer.address.qpn = Qpn{0x4242};
  host.interface.on_arrivals_lost(subnet.now);
  std::size_t probes = 0;
  for (int second = 0; second < 12; ++second) {
    const std::size_t more = probes_in_a_second();
    ASSERT_LE(more, 1010);
    probes += more;
  }
  EXPECT_GE(probes, kCrowd);
  EXPECT_EQ(stream(peer, 1s), 0);
}

TEST_F(Neighbourhood, AddressWhosePortHasGoneIsFoundOnAnotherAtOnce) {
  ASSERT_EQ(stream(peer, 1s), 0);
  peer.addresses.clear();
  subnet.ports.erase(peer.address.gid);
  LinuxPeer& heir = subnet.add_linux({"10.0.0.2"});
  host.attach();
  stream(heir, 200ms);
  EXPECT_EQ(stream(heir, 1s), 0);
}

TEST_F(Neighbourhood, PeerThatOnlySendsFromItsNewLidIsFollowedWithinTwoSeconds) {
  ASSERT_EQ(stream(peer, 1s), 0);
  subnet.set_lid(peer, Lid{77});
  peer.send(host, udp(peer4, own4));
  stream(peer, 1500ms);
  EXPECT_EQ(stream(peer, 1s), 0);
  EXPECT_EQ(source_of(frame_from(peer, host, udp(peer4, own4))), mac_of("10.0.0.2"));
}

TEST_F(Neighbourhood, AnnouncedLidIsFollowedEvenIfTheSaLagsBehind) {
  ASSERT_EQ(stream(peer, 1s), 0);
  peer.lid = Lid{77};
  peer.broadcast_arp(1, peer4, peer4);
  subnet.later(500ms, [&] { subnet.set_lid(peer, Lid{77}); });
  stream(peer, 1500ms);
  EXPECT_EQ(stream(peer, 1s), 0);
}

TEST_F(Neighbourhood, OurNewLidIsAnnouncedAndTrafficResumesBothWays) {
  Host& other = subnet.add_host({"10.0.0.3/16"});
  const auto exchange = [&] {
    host.frames = other.frames = {};
    host.transmit(mac_of("10.0.0.3"), udp(own4, ip("10.0.0.3")));
    other.transmit(mac_of("10.0.0.1"), udp(ip("10.0.0.3"), own4));
    subnet.run(10ms);
    return std::ranges::count(host.frames, ethernet(host.mac(), mac_of("10.0.0.3"),
                                                    udp(ip("10.0.0.3"), own4))) == 1 &&
           std::ranges::count(other.frames, ethernet(other.mac(), mac_of("10.0.0.1"),
                                                     udp(own4, ip("10.0.0.3")))) == 1;
  };
  ASSERT_TRUE(exchange());
  subnet.set_lid(host, Lid{88});
  host.interface.on_subnet_change(host.lid, subnet.now);
  subnet.run(500ms);
  EXPECT_TRUE(exchange());
}

// Another of our hosts, which replies to every packet at once.
struct AfterAReset : Neighbourhood {
  AfterAReset() {
    other.application = [this](const Bytes& frame) {
      if (slice(frame, 14) == udp(own4, other4)) other.transmit(kAnyMac, udp(other4, own4));
      if (slice(frame, 14) == udp(own6, other6)) other.transmit(kAnyMac, udp(other6, own6));
    };
  }

  static void reset(Host& which) {
    which.address.qpn = Qpn{raw(which.address.qpn) + 0x10};
    which.attach();
  }

  bool is_answered(const IpAddress& from, const IpAddress& to) {
    host.frames.clear();
    host.transmit(kAnyMac, udp(from, to));
    subnet.run(100ms);
    return std::ranges::any_of(
        host.frames, [&](const Bytes& frame) { return slice(frame, 14) == udp(to, from); });
  }

  const IpAddress other4 = ip("10.0.0.3");
  const IpAddress other6 = ip("fd00::3");
  Host& other = subnet.add_host({"10.0.0.3/16", "fd00::3/64"});
};

TEST_F(AfterAReset, FirstReplyComesToTheNewQpThoughThePeersServiceIsSlow) {
  other.service_lag = 20ms;
  for (const auto& [from, to] : {std::pair{own4, other4}, std::pair{own6, other6}}) {
    ASSERT_TRUE(is_answered(from, to));
    reset(host);
    subnet.run(2ms);
    EXPECT_TRUE(is_answered(from, to)) << to_string(to);
    EXPECT_EQ(host.transmit(kAnyMac, udp(from, to)), Verdict::send);
    subnet.run();
  }
}

TEST_F(AfterAReset, FirstReplyToASecondAddressComesThoughTheAnnouncementsWereLost) {
  const IpAddress second = ip("10.0.0.77");
  ASSERT_TRUE(host.interface.add_address({second, 16}, subnet.now));
  other.application = [&](const Bytes& frame) {
    if (slice(frame, 14) == udp(second, other4)) other.transmit(kAnyMac, udp(other4, second));
  };
  ASSERT_TRUE(is_answered(second, other4));
  other.attached.clear();
  reset(host);
  subnet.run(2ms);
  EXPECT_TRUE(is_answered(second, other4));
}

TEST_F(AfterAReset, FirstReplyComesToANewLid) {
  ASSERT_TRUE(is_answered(own4, other4));
  other.service_lag = 20ms;
  subnet.set_lid(host, Lid{88});
  host.interface.on_subnet_change(host.lid, subnet.now);
  host.frames.clear();
  host.transmit(kAnyMac, udp(own4, other4));
  subnet.run(250ms);
  EXPECT_TRUE(std::ranges::any_of(
      host.frames, [&](const Bytes& frame) { return slice(frame, 14) == udp(other4, own4); }));
}

TEST_F(AfterAReset, FirstReplyComesToTheMemberThatABondHasFailedOverTo) {
  Registry process;
  const IpAddress bond = ip("10.0.1.1");
  Host& first = subnet.add_host({"10.0.1.1/16"}, {}, nullptr, &process);
  Host& second = subnet.add_host({}, {}, nullptr, &process);
  other.application = [&](const Bytes& frame) {
    if (slice(frame, 14) == udp(bond, other4)) other.transmit(kAnyMac, udp(other4, bond));
  };
  for (Host* member : {&second, &first}) member->transmit(kAnyMac, udp(bond, other4));
  subnet.run();
  other.service_lag = 20ms;
  first.detach();
  second.interface.set_mac(first.mac(), subnet.now);
  second.frames.clear();
  second.transmit(kAnyMac, udp(bond, other4));
  subnet.run(100ms);
  ASSERT_FALSE(second.frames.empty());
  EXPECT_EQ(slice(second.frames.back(), 14), udp(other4, bond));
}

TEST_F(AfterAReset, PeerThatIgnoresOurSubnetIsAskedWithAProbe) {
  const IpAddress far = ip("192.168.0.2");
  peer.addresses.insert(far);
  ASSERT_TRUE(reaches(peer, udp(own4, far)));
  peer.addresses.clear();
  reset(host);
  subnet.run(2ms);
  host.transmit(kAnyMac, udp(own4, far));
  subnet.run();
  EXPECT_EQ(std::ranges::count(peer.arps, arp(1, bytes_of(host.address), ip("0.0.0.0"), far)), 1);
}

TEST_F(AfterAReset, PathThatWasFoundForAnotherAddressDoesNotCutTheWaitShort) {
  ASSERT_TRUE(is_answered(own4, other4) && is_answered(own6, other6));
  other.service_lag = 20ms;
  reset(host);
  subnet.run(2ms);
  host.transmit(kAnyMac, udp(own6, other6));
  subnet.run(5ms);
  EXPECT_TRUE(is_answered(own4, other4));
}

TEST_F(AfterAReset, TwoHostsThatResetTogetherDoNotWaitForEachOther) {
  ASSERT_TRUE(is_answered(own4, other4));
  other.service_lag = host.service_lag = 5ms;
  reset(host);
  reset(other);
  subnet.run(2ms);
  other.transmit(kAnyMac, numbered(other4, own4, 1));
  EXPECT_TRUE(is_answered(own4, other4));
}

TEST_F(AfterAReset, ApplicationsOwnAdvertisementDoesNotWait) {
  ASSERT_TRUE(reaches(peer, udp(own6, peer6)));
  peer.addresses.clear();
  reset(host);
  subnet.run(2ms);
  host.transmit(kAnyMac, udp(own6, peer6));
  subnet.run(5ms);
  peer.nds.clear();
  const IpAddress claimed = ip("fd00::77");
  host.transmit(kAnyMac, nd(kNa, 0x60, claimed, peer6, claimed, nd_option(2, bytes_of(kStation))));
  subnet.run(5ms);
  EXPECT_TRUE(std::ranges::any_of(
      peer.nds, [](const Bytes& each) { return each[40] == kNa && each[44] == 0x60; }));
}

TEST_F(AfterAReset, NeighbourThatIsOverheardJustThenIsWaitedForToo) {
  const IpAddress late = ip("10.0.0.4");
  other.transmit(kAnyMac, udp(other4, own4));
  subnet.run();
  other.application = [&](const Bytes& frame) {
    if (slice(frame, 14) == udp(own4, late)) other.transmit(kAnyMac, udp(late, own4));
  };
  other.service_lag = 20ms;
  reset(host);
  subnet.run(2ms);
  ASSERT_TRUE(other.interface.add_address({late, 16}, subnet.now));
  subnet.run(1ms);
  EXPECT_TRUE(is_answered(own4, late));
}

TEST_F(AfterAReset, PeerThatDoesNotAnswerGetsItsPacketsAQuarterOfASecondLate) {
  ASSERT_TRUE(reaches(peer, udp(own4, peer4)));
  peer.addresses.clear();
  peer.packets.clear();
  reset(host);
  subnet.run(2ms);
  const Packets sent{numbered(own4, peer4, 1), numbered(own4, peer4, 2)};
  for (const Bytes& packet : sent) host.transmit(kAnyMac, packet);
  subnet.run(250ms);
  EXPECT_EQ(peer.packets, Packets{});
  subnet.run(2ms);
  EXPECT_EQ(peer.packets, sent);
  EXPECT_EQ(host.transmit(kAnyMac, udp(own4, peer4)), Verdict::send);
}

TEST_F(Neighbourhood, DeadPeerIsDroppedButNotWhileTheSaIsAway) {
  ASSERT_EQ(stream(peer, 1s), 0);
  subnet.sa_up = false;
  peer.addresses.clear();
  EXPECT_EQ(stream(peer, 7min), 0);
  subnet.sa_up = true;
  stream(peer, 20s);
  EXPECT_GT(host.tx_drops[Drop::unresolved], 0);
}

TEST_F(Neighbourhood, SmRestartLosesNothingAndNewNeighboursWorkWithinTwoSeconds) {
  ASSERT_EQ(stream(peer, 1s), 0);
  LinuxPeer& newcomer = subnet.add_linux({"10.0.0.3", "fd00::3"});
  subnet.sa_up = false;
  EXPECT_EQ(stream(peer, 30s), 0);
  subnet.restart_sm();
  host.interface.on_subnet_change(host.lid, subnet.now);
  for (const char* to : {"10.0.0.3", "fd00::3"}) {
    host.transmit(kAnyMac, udp(ip(to).is_ipv4() ? own4 : own6, ip(to)));
  }
  EXPECT_EQ(stream(peer, 2s), 0);
  EXPECT_EQ(newcomer.packets.size(), 2);
}

TEST_F(Neighbourhood, GratuitousRequestOrReplyMovesAnAddressAtOnce) {
  LinuxPeer& standby = subnet.add_linux();
  ASSERT_TRUE(reaches(peer, udp(own4, peer4)));
  standby.broadcast_arp(1, peer4, peer4);
  subnet.run(1us);
  EXPECT_TRUE(reaches(standby, udp(own4, peer4), mac_of("10.0.0.2")));
  peer.broadcast_arp(2, peer4, peer4, peer.hardware());
  subnet.run(1us);
  EXPECT_TRUE(reaches(peer, udp(own4, peer4), mac_of("10.0.0.2")));

  peer.addresses.clear();
  host.transmit(ethernet(kBroadcastMac, host.mac(), kArp,
                         arp(2, bytes_of(host.mac()), peer4, peer4, bytes_of(host.mac()))));
  subnet.run();
  EXPECT_EQ(standby.arps.back(),
            arp(2, bytes_of(host.address), peer4, peer4, bytes_of(host.address)));
  EXPECT_FALSE(reaches(peer, udp(own4, peer4)));
  EXPECT_EQ(host.tx_drops[Drop::reflected], 1);
  standby.add_address(peer4);
  standby.broadcast_arp(1, peer4, peer4);
  subnet.run(1us);
  EXPECT_TRUE(reaches(standby, udp(own4, peer4)));
}

TEST_F(Neighbourhood, AdvertisementMovesAnAddressOnlyWithTheOverrideFlag) {
  LinuxPeer& standby = subnet.add_linux();
  ASSERT_TRUE(reaches(peer, udp(own6, peer6)));
  for (const std::uint8_t flags : {0, 0x20}) {
    standby.multicast(everyone6, kIp6,
                      nd(kNa, flags, peer6, everyone6, peer6, nd_option(2, standby.hardware())));
    subnet.run(1us);
    EXPECT_TRUE(reaches(flags == 0 ? peer : standby, udp(own6, peer6)));
  }
}

TEST_F(Neighbourhood, LatePathOfAnAddressThatHasMovedBackChangesNothing) {
  LinuxPeer& port_b = subnet.add_linux();
  subnet.slow_paths[port_b.address.gid] = 2s;
  ASSERT_EQ(stream(peer, 1s), 0);
  port_b.broadcast_arp(1, peer4, peer4);
  subnet.run(1us);
  stream(peer, 500ms);
  ASSERT_EQ(host.path_queries, 2);
  peer.broadcast_arp(1, peer4, peer4);
  subnet.run();
  EXPECT_EQ(peer.packets.size(), 5);
  EXPECT_EQ(stream(peer, 5s), 0);
  EXPECT_TRUE(port_b.packets.empty());
}

TEST_F(Neighbourhood, FloodOfUnresolvableDestinationsEvictsNobodyAndTakesBoundedMemory) {
  LinuxPeer& late = subnet.add_linux({"10.0.0.3"});
  ASSERT_EQ(stream(peer, 1s), 0);
  peer.attached.clear();  // Keeps its log of broadcasts out of the measurement.
  late.attached.clear();
  Bytes frame = ethernet(kAnyMac, host.mac(), udp(own4, peer4));
  const std::size_t before = mallinfo2().uordblks;
  std::size_t most = 0;
  constexpr std::uint32_t kFlood = 30'000;
  for (std::uint32_t number = 1; number <= kFlood; ++number) {
    store_be<std::uint32_t>(&frame[30], 0x0b000000 + number);
    host.transmit(frame);
    if (number % 1000 != 0) continue;
    ASSERT_EQ(stream(peer, 100ms), 0);
    most = std::max(most, mallinfo2().uordblks);
  }
  EXPECT_LT(most, before + (6 << 20));  // Half of it is the fake send queue's.
  EXPECT_LE(host.interface.neighbour_count(), 4096 + 1);
  late.send(host, kArp, arp(1, late.hardware(), ip("10.0.0.3"), own4));
  subnet.run(1ms);
  EXPECT_TRUE(reaches(late, udp(own4, ip("10.0.0.3"))));
  subnet.run(4s);
  std::size_t dropped = 0;
  for (const auto& entry : host.tx_drops) dropped += entry.second;
  EXPECT_EQ(dropped, kFlood);
  EXPECT_LE(host.notices.size(), 20);
}

TEST_F(Claiming, ConflictWithAConfiguredAddressIsReportedAndNotBelieved) {
  for (int count = 0; count < 100; ++count) peer.broadcast_arp(1, own4, own4);
  subnet.run();
  EXPECT_EQ(host.notices_with("10.0.0.1 is also used by 80:00:02:00:fe:80"), 8);
  EXPECT_EQ(host.interface.neighbour_count(), 0);
}

TEST_F(Claiming, ForwardingClaimsNothing) {
  EXPECT_TRUE(reaches(peer, udp(ip("10.0.0.77"), peer4)));
  EXPECT_EQ(host.interface.claims().size(), 2);
}

TEST_F(Claiming, AddressesAndGroupsComeAndGoAtRunTime) {
  const IpPrefix prefix = parse_prefix("10.5.0.1/24").value();
  ASSERT_TRUE(host.interface.add_address(prefix, subnet.now));
  ASSERT_TRUE(host.interface.join_group(ip("239.1.1.1"), subnet.now));
  subnet.run(5s);
  EXPECT_EQ(peer.arps.at(0), arp(1, bytes_of(host.address), prefix.address, prefix.address));
  EXPECT_EQ(host.group_state(ip("239.1.1.1")), "joined");
  EXPECT_TRUE(reaches(peer, udp(prefix.address, ip("10.5.0.255"))));
  peer.broadcast_arp(1, peer4, prefix.address);
  subnet.run();
  EXPECT_TRUE(host.frames.empty());

  ASSERT_TRUE(host.interface.remove_address(prefix, subnet.now));
  ASSERT_TRUE(host.interface.leave_group(ip("239.1.1.1"), subnet.now));
  peer.broadcast_arp(1, peer4, prefix.address);
  subnet.run();
  EXPECT_EQ(host.frames.size(), 1);
  EXPECT_EQ(host.group_state(ip("239.1.1.1")), "none");
  EXPECT_FALSE(reaches(peer, udp(own4, ip("10.5.0.255"))));
  EXPECT_EQ(host.interface.remove_address(prefix, subnet.now).error().code, ENOENT);
  EXPECT_EQ(host.interface.leave_group(ip("239.1.1.1"), subnet.now).error().code, ENOENT);
  EXPECT_EQ(host.interface.join_group(peer4, subnet.now).error().code, EINVAL);
}

TEST_F(Claiming, FloodOfClaimsIsBoundedAndSparesConfiguredAddresses) {
  for (std::uint32_t number = 0; number < 4200; ++number) {
    host.transmit(
        ethernet(kBroadcastMac, kStation, kArp,
                 arp(1, bytes_of(kStation), IpAddress::ipv4(0x0b000001 + number), ip("10.0.9.9"))));
  }
  subnet.run();
  const auto claims = host.interface.claims();
  EXPECT_LE(claims.size(), 4096);
  EXPECT_EQ(std::ranges::count(claims, true, &ClaimInfo::answered), 2);
  EXPECT_EQ(host.sent, 4200);
}

TEST_F(Claiming, OfTwoPortsWithOneMacTheOneThatIsSentThroughTakesTheClaims) {
  Registry process;
  Host& primary = subnet.add_host({"10.0.1.1/16"}, {}, nullptr, &process);
  Host& backup = subnet.add_host({}, {}, nullptr, &process);
  primary.detach();
  backup.interface.set_mac(primary.mac(), subnet.now);
  primary.attach();
  subnet.run(5s);
  EXPECT_EQ(backup.interface.claims().size(), 1);
  primary.transmit(kAnyMac, udp(ip("10.0.1.1"), peer4));
  subnet.run();
  EXPECT_TRUE(backup.interface.claims().empty());
  EXPECT_EQ(peer.arps.back(), arp(1, bytes_of(primary.address), ip("10.0.1.1"), ip("10.0.1.1")));
}

TEST_F(Claiming, OfTwoPortsWithOneMacTheOneThatAloneIsPolledTakesTheClaims) {
  Registry process;
  Host& primary = subnet.add_host({"10.0.1.1/16"}, {}, nullptr, &process);
  Host& backup = subnet.add_host({}, {}, nullptr, &process);
  backup.interface.set_mac(primary.mac(), subnet.now);
  const auto poll = [&](std::initializer_list<Host*> members, Duration time) {
    for (auto left = time / 1ms; left > 0; --left) {
      for (Host* member : members) member->interface.on_polled(subnet.now);
      subnet.run(1ms);
      ASSERT_TRUE(members.size() == 1 || primary.interface.claims().empty());
    }
  };
  poll({&primary, &backup}, 3s);
  peer.arps.clear();
  poll({&primary}, 150ms);
  EXPECT_TRUE(backup.interface.claims().empty());
  EXPECT_EQ(peer.arps, Packets{arp(1, bytes_of(primary.address), ip("10.0.1.1"), ip("10.0.1.1"))});
}

// net_bonding gives the active member the bond's MAC, and the others their own.
TEST_F(Claiming, BondFailsOverAndBack) {
  for (const bool has_own_mac : {false, true}) {
    Registry process;
    const IpAddress by_driver = ip(has_own_mac ? "10.0.1.1" : "10.0.2.1");
    const IpAddress by_application = IpAddress::ipv4(by_driver.low32() + 1);
    std::array members{&subnet.add_host({}, {.addresses = {{by_driver, 16}}}, nullptr, &process),
                       &subnet.add_host({}, {}, nullptr, &process)};
    const std::array first_macs{members[0]->mac(), members[1]->mac()};
    const Mac bond = has_own_mac ? kStation : first_macs[0];
    members[0]->interface.set_mac(bond, subnet.now);
    members[0]->transmit(
        ethernet(kBroadcastMac, bond, kArp, arp(1, bytes_of(bond), by_application, peer4)));
    subnet.run();
    for (const unsigned active : {1, 0, 1}) {
      peer.arps.clear();
      for (const unsigned index : {0, 1}) {
        members[index]->interface.set_mac(index == active ? bond : first_macs[index], subnet.now);
      }
      subnet.run(10ms);
      peer.broadcast_arp(1, peer4, by_driver);
      subnet.run(10ms);
      const Bytes own = bytes_of(members[active]->address);
      EXPECT_EQ(peer.arps, (Packets{arp(1, own, by_driver, by_driver),
                                    arp(1, own, by_application, by_application),
                                    arp(2, own, by_driver, peer4, peer.hardware())}));
      EXPECT_TRUE(members[1 - active]->interface.claims().empty());
    }
    subnet.run(5s);
  }
}

}  // namespace
}  // namespace ibpmd::ipoib::test
