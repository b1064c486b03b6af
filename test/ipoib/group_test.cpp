// Broadcast and multicast.
#include "fixture.hpp"

namespace ibpmd::ipoib::test {
namespace {

struct Multicast : TwoHosts {
  bool hears(Host& listener, const IpAddress& address) {
    listener.frames.clear();
    const Bytes packet = udp(address.is_ipv4() ? peer4 : peer6, address);
    peer.multicast(address, type_of(packet), packet);
    subnet.run(1ms);
    return listener.frames.size() == 1 && destination_of(listener.frames[0]) == group_mac(address);
  }

  void report(Host& on, Mac station, const Bytes& packet) {
    on.transmit(ethernet(Mac{0x0100'5e00'0016}, station, packet));
    subnet.run(10ms);
  }

  Bytes igmp(std::uint8_t type, const IpAddress& address) {
    return ip_packet(own4, ip("224.0.0.2"), 2, cat({{type, 0, 0, 0}, bytes_of(address)}));
  }

  std::size_t joins_of(const IpAddress& address) {
    return std::ranges::count(host.joins, mgid_of(address, subnet.pkey), &JoinRequest::mgid);
  }

  const IpAddress group = ip("239.129.2.3");
  const IpAddress group6 = ip("ff05::1:2:3:4");
};

TEST_F(Multicast, BroadcastAndAllNodesWorkFromTheStartWithoutTheService) {
  for (const IpAddress& address : {everyone4, ip("224.0.0.1"), everyone6}) {
    EXPECT_TRUE(hears(host, address));
    EXPECT_EQ(host.transmit(group_mac(address), udp(address.is_ipv4() ? own4 : own6, address)),
              Verdict::send);
  }
  subnet.run();
  EXPECT_TRUE(reaches(peer, udp(own4, ip("10.0.255.255"))));
  EXPECT_TRUE(reaches(peer, udp(own4, ip("10.9.9.255")), kBroadcastMac));
  EXPECT_EQ(host.notices_with("joined the broadcast group ff12:401b:ffff::ffff:ffff"), 1);
}

TEST_F(Multicast, LinkIsDownUntilAnSmAppearsAndFollowsTheBroadcastGroup) {
  subnet.sa_up = false;
  Host& early = subnet.add_host();
  subnet.run(1min);
  EXPECT_FALSE(early.interface.broadcast_group());
  EXPECT_EQ(early.transmit(kAnyMac, udp(own4, peer4)), Verdict::drop);
  EXPECT_EQ(early.tx_drops[Drop::link_down], 1);
  EXPECT_EQ(early.notices.size(), 1);
  EXPECT_LT(early.joins.size(), 40);
  subnet.sa_up = true;
  subnet.run(2500ms);
  EXPECT_EQ(early.interface.broadcast_group().value().qkey, QKey{0xb1b});
  EXPECT_TRUE(hears(early, everyone6));

  ASSERT_TRUE(reaches(peer, udp(own4, peer4)));
  subnet.groups.erase(broadcast_mgid(subnet.pkey));
  subnet.run(16s);
  EXPECT_FALSE(host.interface.broadcast_group());
  EXPECT_FALSE(reaches(peer, udp(own4, peer4), mac_of("10.0.0.2")));
  subnet.restart_sm();
  subnet.run(2s);
  EXPECT_TRUE(reaches(peer, udp(own4, peer4), mac_of("10.0.0.2")));
  EXPECT_TRUE(hears(host, everyone6));
}

TEST_F(Multicast, ReportsOfEveryVersionJoinAndLeave) {
  const auto records = [](std::uint8_t type, std::uint8_t record, const IpAddress& address) {
    return cat({{type, 0, 0, 0, 0, 0, 0, 1, record, 0, 0, 0}, bytes_of(address)});
  };
  const auto mld = [&](const Bytes& message) {
    return ip_packet(ip("fe80::1"), ip("ff02::16"), 0, cat({hex("3a00 0502 0000 0100"), message}));
  };
  const auto mld1 = [&](std::uint8_t type) {
    return mld(cat({{type}, Bytes(7), bytes_of(group6)}));
  };
  const auto igmp3 = [&](std::uint8_t record) {
    return ip_packet(own4, ip("224.0.0.22"), 2, records(0x22, record, group));
  };
  const std::vector<std::tuple<IpAddress, Bytes, Bytes>> versions{
      {group, igmp(0x12, group), igmp(0x17, group)},
      {group, igmp(0x16, group), igmp(0x17, group)},
      {group, igmp3(4), igmp3(3)},
      {group6, mld1(131), mld1(132)},
      {group6, mld(records(143, 4, group6)), mld(records(143, 3, group6))}};
  for (const auto& [address, join, leave] : versions) {
    report(host, kStation, join);
    report(host, kOtherStation, join);
    report(host, kStation, leave);
    EXPECT_TRUE(hears(host, address));
    report(host, kOtherStation, leave);
    EXPECT_FALSE(hears(host, address));
  }
}

TEST_F(Multicast, MacListJoinsItsGuesses) {
  const std::array macs{Mac{0x0100'5e01'0203}, Mac{0x3333'ff00'0042}, Mac{0x0180'c200'0002}};
  host.interface.set_multicast_macs(macs, subnet.now);
  subnet.run();
  for (const char* guess : {"224.1.2.3", "239.1.2.3", "239.129.2.3", "ff02::1:ff00:42"}) {
    EXPECT_TRUE(hears(host, ip(guess))) << guess;
  }
  host.interface.set_multicast_macs(std::span{macs}.first(1), subnet.now);
  EXPECT_TRUE(hears(host, group));
  EXPECT_FALSE(hears(host, ip("ff02::1:ff00:42")));
}

TEST_F(Multicast, GroupThatOnlySharesAnMlidIsFilteredUnlessAllAreWanted) {
  const auto arrives = [&] {
    host.frames.clear();
    host.receive({peer.lid,
                  peer.address,
                  Lid{0xc001},
                  {kMulticastQpn, mgid_of(group, subnet.pkey)},
                  kIp4,
                  udp(peer4, group)});
    return !host.frames.empty();
  };
  EXPECT_FALSE(arrives());
  EXPECT_EQ(host.rx_drops[Drop::not_subscribed], 1);
  host.interface.set_all_multicast(true);
  EXPECT_TRUE(arrives());
}

TEST_F(Multicast, GroupWithoutListenersIsQuietUntilOneComes) {
  const std::size_t notices = host.notices.size();
  for (int count = 0; count < 6000; ++count) {
    host.transmit(group_mac(group), udp(own4, group));
    subnet.run(10ms);
  }
  EXPECT_EQ(host.tx_drops[Drop::no_listeners], 6000);
  EXPECT_EQ(host.transmit(group_mac(group), udp(own4, group)), Verdict::drop);
  EXPECT_EQ(host.notices.size(), notices);
  EXPECT_LT(joins_of(group), 45);
  peer.join(group);
  subnet.run(2600ms);
  EXPECT_TRUE(reaches(peer, udp(own4, group), group_mac(group)));
  EXPECT_EQ(subnet.groups[mgid_of(group, subnet.pkey)].members[host.address.gid], 4);
  EXPECT_FALSE(hears(host, group));
  subnet.run(1min);
  EXPECT_EQ(host.group_state(group), "none");
}

TEST_F(Multicast, OnlyListenerThatComesBackAndAnnouncesItselfGetsTrafficAgain) {
  Host& listener = subnet.add_host({"10.0.0.3/16"}, {.groups = {group}});
  const auto arrives = [&] {
    host.transmit(group_mac(group), udp(own4, group));
    subnet.run();
    return std::ranges::count(
               listener.take_frames(),
               ethernet(group_mac(group), Mac{0x0e7f'ff01'0001}, udp(own4, group))) == 1;
  };
  ASSERT_TRUE(arrives());
  subnet.remove_member(mgid_of(group, subnet.pkey), listener.address.gid, JoinState::full);
  listener.attach();
  subnet.run(1400ms);
  EXPECT_TRUE(arrives());
}

TEST_F(Multicast, ListenerThatLeavesAndJoinsInSilenceGetsTrafficWithinTwoSeconds) {
  peer.join(group);
  for (int round = 0; round < 20; ++round) {
    ASSERT_TRUE(reaches(peer, udp(own4, group))) << round;
    subnet.remove_member(mgid_of(group, subnet.pkey), peer.address.gid, JoinState::full);
    peer.join(group);
    ASSERT_FALSE(reaches(peer, udp(own4, group)) && round == 0);
    subnet.run(1850ms);
  }
}

struct SenderToManyGroups : Multicast {
  static constexpr std::uint32_t kGroups = 200;

  SenderToManyGroups() {
    for (std::uint32_t number = 0; number < kGroups; ++number) peer.join(nth(number));
    peer.broadcast_arp(1, peer4, peer4);
    joins_in(20s, false);
  }

  static IpAddress nth(std::uint32_t number) { return IpAddress::ipv4(0xef050000 + number); }

  std::size_t joins_in(Duration time, bool announcing) {
    host.joins.clear();
    for (auto left = time / 500ms; left > 0; --left) {
      peer.packets.clear();
      for (std::uint32_t number = 0; number < kGroups; ++number) {
        host.transmit(kBroadcastMac, udp(own4, nth(number)));
      }
      if (announcing) peer.broadcast_arp(1, peer4, peer4);
      subnet.run(500ms);
    }
    return host.joins.size();
  }
};

TEST_F(SenderToManyGroups, EndlessAnnouncementsDoNotDoubleItsRequests) {
  const std::size_t quiet = joins_in(60s, false);
  EXPECT_LT(quiet, 60 * 20);
  EXPECT_LT(joins_in(10s, true), 2 * quiet / 6);
  EXPECT_LT(joins_in(60s, true), quiet * 3 / 2);
}

TEST_F(SenderToManyGroups, ListenerThatHasRestartedGetsThemAllWithinASecond) {
  for (std::uint32_t number = 0; number < kGroups; ++number) {
    subnet.remove_member(mgid_of(nth(number), subnet.pkey), peer.address.gid, JoinState::full);
    peer.join(nth(number));
  }
  peer.address.qpn = Qpn{0x4242};
  joins_in(2s, true);
  EXPECT_EQ(peer.packets.size(), kGroups);
}

TEST_F(Multicast, TrapBringsALateListenerTrafficAtOnce) {
  for (int count = 0; count < 100; ++count) ASSERT_FALSE(reaches(peer, udp(own4, group)));
  peer.join(group);
  host.interface.on_trap(Trap::group_created, mgid_of(group, subnet.pkey), subnet.now);
  subnet.run(300ms);
  EXPECT_TRUE(reaches(peer, udp(own4, group)));
}

TEST_F(Multicast, RunningOutOfGroupsIsNamedAndRetriedWhileTheRestGoesOn) {
  const auto nth = [](std::uint32_t number) { return IpAddress::ipv4(0xef010000 + number); };
  for (std::uint32_t number = 0; number < 1100; ++number) {
    report(host, kStation, igmp(0x16, nth(number)));
    if (number != 0) report(host, kStation, igmp(0x17, nth(number)));
  }
  EXPECT_GE(host.notices_with("out of multicast groups"), 1);
  EXPECT_LE(host.notices.size(), 12);
  EXPECT_LE(host.interface.groups().size(), 6);
  report(host, kStation, igmp(0x16, group));
  EXPECT_EQ(host.group_state(group), "exhausted");
  EXPECT_FALSE(reaches(peer, udp(own4, group)));
  EXPECT_EQ(host.tx_drops[Drop::no_group], 1);
  EXPECT_TRUE(hears(host, nth(0)));
  EXPECT_TRUE(reaches(peer, udp(own4, peer4)));
  ++subnet.max_groups;
  subnet.run(10s);
  EXPECT_TRUE(hears(host, group));
}

TEST_F(Multicast, RealLeavesPinNoGroup) {
  Host& alone = subnet.add_host();
  alone.has_port_alone = true;
  const std::size_t before = subnet.groups.size();
  for (std::uint32_t number = 0; number < 1100; ++number) {
    const IpAddress address = IpAddress::ipv4(0xef010000 + number);
    ASSERT_TRUE(alone.interface.join_group(address, subnet.now));
    // Every other one is dropped while its join is under way.
    subnet.run(number % 2 == 0 ? 10ms : 0ms);
    ASSERT_TRUE(alone.interface.leave_group(address, subnet.now));
    subnet.run(10ms);
  }
  EXPECT_EQ(subnet.groups.size(), before);
  EXPECT_EQ(alone.attached.size(), 3);
}

TEST_F(Multicast, FiveHundredIpv6NeighboursResolveWithOrWithoutSharedMlids) {
  for (const bool folded : {false, true}) {
    subnet.fold_solicited_groups = folded;
    peer.packets.clear();
    host.most_outstanding = 0;
    for (unsigned number = 0; number < 500; ++number) {
      IpAddress address = ip(folded ? "fd00::1:0" : "fd00::2:0");
      store_be<std::uint16_t>(&address.bytes[14], number);
      peer.add_address(address);
      host.transmit(kAnyMac, udp(own6, address));
    }
    subnet.run(1s);
    EXPECT_EQ(peer.packets.size(), 500);
    EXPECT_LE(host.most_outstanding, 18);
    subnet.run(31s);
    EXPECT_EQ(host.interface.groups().size(), 4);
  }
}

TEST_F(Multicast, Ipv6NeighbourIsFoundAlthoughItsGroupCouldNotBeMade) {
  subnet.max_groups = subnet.groups.size();
  peer.add_address(ip("fd00::42"));
  host.transmit(kAnyMac, udp(own6, ip("fd00::42")));
  subnet.run(2s);
  EXPECT_EQ(peer.packets.size(), 1);
}

TEST_F(Multicast, AbsentGroupsTakeNoRoomFromALiveOneAndStateStaysBounded) {
  peer.join(group);
  for (std::uint32_t number = 0; number < 3000; ++number) {
    host.transmit(kBroadcastMac, udp(own4, IpAddress::ipv4(0xef010000 + number)));
  }
  host.transmit(kBroadcastMac, udp(own4, group));
  for (int step = 0; step < 20; ++step) {
    subnet.run(100ms);
    ASSERT_LE(host.interface.groups().size(), 2048 + 4);
  }
  EXPECT_EQ(peer.packets, Packets{udp(own4, group)});
  EXPECT_EQ(host.tx_drops, (std::map<Drop, std::size_t>{{Drop::no_listeners, 3000}}));
  subnet.run(20s);
  EXPECT_EQ(host.interface.groups().size(), 4);
}

TEST_F(Multicast, OneLiveGroupTooManyIsRefused) {
  subnet.max_groups = 4000;
  for (std::uint32_t number = 0; number <= 2048; ++number) {
    peer.join(IpAddress::ipv4(0xef010000 + number));
    host.transmit(kBroadcastMac, udp(own4, IpAddress::ipv4(0xef010000 + number)));
  }
  subnet.run(900ms);
  EXPECT_EQ(peer.packets.size(), 2048);
  EXPECT_EQ(host.tx_drops[Drop::no_group], 1);
}

TEST_F(Multicast, NewSmIsFollowedWithItsNewMlidsAndALateDeleteIsRepaired) {
  ASSERT_TRUE(host.interface.join_group(group, subnet.now));
  peer.join(group6);
  ASSERT_TRUE(reaches(peer, udp(own6, group6)));
  subnet.restart_sm();
  host.interface.on_subnet_change(host.lid, subnet.now);
  subnet.run(300ms);
  EXPECT_TRUE(hears(host, group));
  // The kernel's IPoIB on this port leaves and so takes our membership along.
  subnet.remove_member(broadcast_mgid(subnet.pkey), host.address.gid, JoinState::full);
  EXPECT_TRUE(reaches(peer, udp(own6, group6)));
  subnet.run(1s);
  EXPECT_TRUE(hears(host, everyone4));
}

TEST_F(Multicast, MembershipThatAnotherUserDeletesIsBackWithinFifteenSeconds) {
  subnet.run(1min);
  for (int round = 0; round < 10; ++round) {
    subnet.remove_member(broadcast_mgid(subnet.pkey), host.address.gid, JoinState::full);
    ASSERT_FALSE(hears(host, everyone4));
    subnet.run(15s);
    EXPECT_TRUE(hears(host, everyone4));
  }
}

TEST_F(Multicast, TwoProcessesShareAPortAndOneLeavesTheOtherItsGroups) {
  Host& second = subnet.add_host({"10.0.0.3/16"}, {.id = 1, .groups = {group}}, &host);
  ASSERT_TRUE(host.interface.join_group(group, subnet.now));
  EXPECT_NE(second.mac(), host.mac());
  const Packets packets{udp(own4, group), udp(own4, ip("10.0.0.3"))};
  for (const Bytes& packet : packets) {
    host.transmit(kAnyMac, packet);
    subnet.run();
    EXPECT_EQ(slice(second.frames.back(), 14), packet);
  }
  second.interface.detach(subnet.now);
  EXPECT_TRUE(hears(host, group));
  EXPECT_TRUE(hears(host, everyone4));
}

TEST_F(Multicast, DetachWithRequestsUnderWayCountsWhatWaited) {
  subnet.sa_up = false;
  host.transmit(kAnyMac, udp(own4, group));
  host.transmit(kAnyMac, udp(own4, peer4));
  subnet.run();
  host.interface.detach(subnet.now);
  host.serve();
  EXPECT_EQ(host.tx_drops[Drop::link_down], 2);
  EXPECT_TRUE(host.handles.empty());
  EXPECT_EQ(host.interface.poll(subnet.now), kNever);
}

}  // namespace
}  // namespace ibpmd::ipoib::test
