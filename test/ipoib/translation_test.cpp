// What one frame or datagram becomes.
#include "fixture.hpp"
#include "ibpmd/ib/text.hpp"

namespace ibpmd::ipoib::test {
namespace {

using Translation = TwoHosts;

Bytes padded(Bytes frame) {
  frame.resize(60);
  return frame;
}

TEST(Addresses, MapToMulticastGidsWithTheFullMemberKey) {
  const PKey limited{0x0012};
  EXPECT_EQ(to_string(broadcast_mgid(limited)), "ff12:401b:8012::ffff:ffff");
  EXPECT_EQ(to_string(mgid_of(ip("239.129.2.3"), limited)), "ff12:401b:8012::f81:203");
  EXPECT_EQ(to_string(mgid_of(ip("ff35:1:2:3:4:5:6:7"), limited)), "ff12:601b:8012:3:4:5:6:7");
  EXPECT_EQ(solicited_node(ip("fe80::202:c903:ab12:3456")), ip("ff02::1:ff12:3456"));
}

TEST(Addresses, DefaultMacIsFixedAndDiffersByPortPartitionAndId) {
  const Guid guid{0x0002c90300001234};
  const Mac mac = default_mac(guid, kDefaultPKey, 0);
  EXPECT_EQ(to_string(mac), "02:0d:c4:30:a2:9e");
  EXPECT_EQ(default_mac(guid, PKey{0x7fff}, 0), mac);
  EXPECT_NE(default_mac(guid, kDefaultPKey, 1), mac);
  EXPECT_NE(default_mac(guid, PKey{0x8001}, 0), mac);
  EXPECT_NE(default_mac(Guid{raw(guid) + 1}, kDefaultPKey, 0), mac);
}

TEST(Addresses, PrefixesParseAndMatch) {
  for (const char* bad : {"10.0.0.1", "10.0.0.1/33", "10.0.0/8", "224.0.0.1/8", "0.0.0.0/0",
                          "fd00::1/129", "::ffff:1.2.3.4/96", "10.0.0.1/", "10.0.0.1/-1"}) {
    EXPECT_FALSE(parse_prefix(bad)) << bad;
  }
  const IpPrefix four = parse_prefix("10.0.0.1/23").value();
  EXPECT_TRUE(four.contains(ip("10.0.1.255")));
  EXPECT_FALSE(four.contains(ip("10.0.2.0")));
  EXPECT_TRUE(four.has_broadcast_address(ip("10.0.1.255")));
  EXPECT_FALSE(parse_prefix("10.0.0.0/31")->has_broadcast_address(ip("10.0.0.1")));
  EXPECT_TRUE(parse_prefix("fd00::1/127")->contains(ip("fd00::")));
  EXPECT_FALSE(parse_prefix("fd00::1/127")->contains(ip("fd00::2")));
  EXPECT_FALSE(parse_prefix("fd00::1/0")->contains(ip("10.0.0.1")));
}

TEST_F(Translation, AnyMacResolvesByDestinationAndThenNeedsNoService) {
  for (const Bytes& packet : {udp(own4, peer4), udp(own6, peer6)}) {
    EXPECT_TRUE(reaches(peer, packet));
    EXPECT_EQ(host.transmit(kAnyMac, packet), Verdict::send);
    subnet.run();
  }
  EXPECT_EQ(host.path_queries, 1);
  EXPECT_EQ(peer.arps.at(0), arp(1, bytes_of(host.address), own4, peer4));
  EXPECT_EQ(peer.nds.at(0),
            nd(kNs, 0, own6, ip("ff02::1:ff00:2"), peer6, nd_option(1, bytes_of(host.address))));
}

TEST_F(Translation, OrdinaryUnicastTakesTheInlinePathBothWays) {
  for (const auto& [own, other] : {std::pair{own4, peer4}, {own6, peer6}}) {
    ASSERT_TRUE(reaches(peer, udp(own, other)));
    Bytes buffer = cat({Bytes(40), be16(type_of(udp(own, other))), be16(0), udp(other, own)});
    const FastPath& fast = host.interface.fast_path();
    ASSERT_TRUE(fast.inbound_at_once(&buffer[40], buffer.size() - 40, peer.lid, false));
    const Bytes back = ethernet(source_of(slice(buffer, 30)), host.mac(), udp(own, other));
    EXPECT_EQ(host.transmit(back), Verdict::send);
    Route route{};
    EXPECT_TRUE(fast.outbound_at_once(back.data(), back.size() - 14, route));
    subnet.run();
  }
}

TEST_F(Translation, MacNamesTheNextHopWhateverTheDestination) {
  EXPECT_TRUE(reaches(peer, udp(own4, ip("8.8.8.8")), mac_of("10.0.0.2")));
  EXPECT_TRUE(reaches(peer, udp(own6, ip("2001:db8::1")), mac_of("10.0.0.2")));
}

TEST_F(Translation, OffLinkPacketsGoToTheGatewayOfTheirSourcesSubnet) {
  LinuxPeer& second = subnet.add_linux({"10.1.0.254"});
  Host& routed = subnet.add_host({"10.0.0.9/24", "10.1.0.9/24", "fd00::9/64"},
                                 {.gateways = {peer4, ip("10.1.0.254"), peer6}});
  const Packets first_way{udp(ip("10.0.0.9"), ip("8.8.8.8")),
                          udp(ip("fd00::9"), ip("2001:db8::1"))};
  for (const Bytes& packet : first_way) routed.transmit(kAnyMac, packet);
  routed.transmit(kAnyMac, udp(ip("10.1.0.9"), ip("8.8.8.8")));
  routed.transmit(kAnyMac, udp(ip("10.0.0.9"), own4));
  subnet.run();
  EXPECT_EQ(peer.packets, first_way);
  EXPECT_EQ(second.packets.size(), 1);
  EXPECT_EQ(slice(host.frames.back(), 14), udp(ip("10.0.0.9"), own4));
  EXPECT_EQ(routed.transmit(kAnyMac, first_way[0]), Verdict::send);
}

TEST_F(Translation, SourceMacIsTheSendersElseTheRoutersElseItsLid) {
  EXPECT_EQ(frame_from(peer, host, udp(peer4, own4)),
            ethernet(host.mac(), Mac{0x0e7f'ff01'0002}, udp(peer4, own4)));
  peer.broadcast_arp(1, peer4, own4);
  peer.broadcast_arp(1, ip("10.0.0.3"), own4);
  subnet.run();
  EXPECT_EQ(source_of(frame_from(peer, host, udp(ip("10.0.0.3"), own4))), mac_of("10.0.0.3"));
  EXPECT_EQ(source_of(frame_from(peer, host, udp(ip("8.8.8.8"), own4))), mac_of("10.0.0.2"));
  // A second process on that port: now nothing says who routed it.
  peer.address.qpn = Qpn{0x777};
  peer.broadcast_arp(1, ip("10.0.0.4"), own4);
  subnet.run();
  EXPECT_EQ(source_of(frame_from(peer, host, udp(ip("8.8.8.8"), own4))), Mac{0x0e7f'ff01'0002});
  EXPECT_EQ(source_of(frame_from(peer, host, udp(peer4, own4))), mac_of("10.0.0.2"));
}

TEST_F(Translation, ReplyReachesASenderThatHasNoAddress) {
  Host& nameless = subnet.add_host();
  host.application = [&](const Bytes& frame) { host.transmit(source_of(frame), slice(frame, 14)); };
  const Bytes packet = udp(ip("198.18.0.1"), own4);
  nameless.transmit(kAnyMac, packet);
  subnet.run();
  EXPECT_EQ(peer.arps.back(), arp(1, bytes_of(nameless.address), ip("0.0.0.0"), own4));
  EXPECT_EQ(nameless.frames.back(), ethernet(nameless.mac(), mac_of("10.0.0.1"), packet));
  EXPECT_TRUE(nameless.interface.claims().empty());

  // After a reset it has another QPN, and says so although it has nothing to announce.
  nameless.address.qpn = Qpn{0x999};
  nameless.attach();
  subnet.run();
  nameless.frames.clear();
  nameless.transmit(kAnyMac, packet);
  subnet.run(10ms);
  EXPECT_EQ(nameless.take_frames().size(), 1);
}

TEST_F(Translation, SenderIntroducesItselfToANeighbourThatItOnlyOverheard) {
  Host& nameless = subnet.add_host();
  subnet.run(2s);
  Host& reflector = subnet.add_host({"10.0.0.3/16"});
  reflector.service_lag = 20ms;
  reflector.application = [&](const Bytes& frame) {
    reflector.transmit(source_of(frame), slice(frame, 14));
  };
  const Bytes packet = udp(ip("198.18.0.1"), ip("10.0.0.3"));
  nameless.transmit(kAnyMac, packet);
  subnet.run();
  EXPECT_EQ(slice(nameless.frames.back(), 14), packet);

  // The reflector starts anew, knowing nobody.
  reflector.detach();
  Host& successor = subnet.add_host({"10.0.0.3/16"}, {}, &reflector);
  EXPECT_EQ(successor.interface.neighbour_count(), 1);
}

TEST_F(Translation, TwoNamelessSendersAtOneLidCountAsAnyOtherMac) {
  Host& first = subnet.add_host();
  Host& second = subnet.add_host({}, {.id = 1}, &first);
  first.transmit(kAnyMac, udp(ip("198.18.0.1"), own4));
  second.transmit(kAnyMac, udp(ip("198.18.0.2"), own4));
  subnet.run(2s);
  ASSERT_EQ(first.sent + second.sent, 2);
  EXPECT_TRUE(reaches(peer, udp(own4, peer4), source_of(host.frames.back())));
}

TEST_F(Translation, PromiscuousDestinationIsTheClaimantElseTheAnswererElseThePort) {
  host.interface.set_promiscuous(true);
  LinuxPeer& other = subnet.add_linux();
  host.transmit(
      ethernet(kBroadcastMac, kStation, kArp, arp(1, bytes_of(kStation), ip("10.0.0.7"), peer4)));
  subnet.run();
  EXPECT_EQ(host.frames.at(0), padded(ethernet(kStation, mac_of("10.0.0.2"), kArp,
                                               arp(2, bytes_of(mac_of("10.0.0.2")), peer4,
                                                   ip("10.0.0.7"), bytes_of(kStation)))));
  host.transmit(ethernet(mac_of("10.0.0.2"), kOtherStation, kArp,
                         arp(2, bytes_of(kOtherStation), ip("10.0.0.254"), peer4)));
  subnet.run();
  EXPECT_EQ(peer.arps.back(),
            arp(2, bytes_of(host.address), ip("10.0.0.254"), peer4, peer.hardware()));
  const auto receiver = [&](LinuxPeer& from, const char* to) {
    return destination_of(frame_from(from, host, udp(peer4, ip(to))));
  };
  EXPECT_EQ(receiver(peer, "10.0.0.7"), kStation);
  EXPECT_EQ(receiver(peer, "10.0.0.1"), host.mac());
  EXPECT_EQ(receiver(peer, "8.8.8.8"), kOtherStation);
  EXPECT_EQ(receiver(other, "8.8.8.8"), host.mac());
  host.interface.set_promiscuous(false);
  EXPECT_EQ(receiver(peer, "10.0.0.7"), host.mac());
}

TEST_F(Translation, PaddingIsLeftOutAndIpOptionsPass) {
  const Bytes tiny = udp(own4, peer4, {});
  Bytes with_options = ip_packet(own4, peer4, 6, Bytes(24, 1));
  with_options[0] = 0x46;
  for (int round = 0; round < 2; ++round) {
    host.transmit(padded(ethernet(mac_of("10.0.0.2"), host.mac(), tiny)));
    host.transmit(mac_of("10.0.0.2"), with_options);
    subnet.run();
  }
  EXPECT_EQ(peer.packets, (Packets{tiny, with_options, tiny, with_options}));
}

TEST_F(Translation, BadPacketsFromEitherSideLandInNamedCounters) {
  ASSERT_TRUE(reaches(peer, udp(own4, peer4)));
  const Bytes four = udp(own4, peer4);
  const Bytes six = udp(own6, peer6);
  const auto with = [](Bytes bytes, std::size_t at, std::uint8_t value) {
    bytes.at(at) = value;
    return bytes;
  };
  const Bytes solicitation = nd(kNs, 0, ip("fd00::5"), ip("fd00::6"), ip("fd00::6"));
  const std::vector<std::tuple<std::uint16_t, Bytes, Drop>> cases{
      {kIp4, slice(four, 0, 19), Drop::too_short},
      {kIp6, slice(six, 0, 39), Drop::too_short},
      {kArp, Bytes(27), Drop::too_short},
      {kIp4, slice(four, 0, 45), Drop::malformed},
      {kIp6, slice(six, 0, 60), Drop::malformed},
      {kIp4, six, Drop::malformed},
      {kIp6, four, Drop::malformed},
      {kIp4, with(four, 0, 0x44), Drop::malformed},
      {kArp, Bytes(56), Drop::malformed},
      {kIp6, with(solicitation, 7, 254), Drop::malformed},
      {kIp6, with(solicitation, 63, 7), Drop::malformed},
      {kIp6, nd(kNs, 0, peer6, own6, own6, hex("0500 0000 0000 0000")), Drop::malformed},
      {kIp6, nd(kNs, 0, peer6, own6, own6, cat({hex("0102"), Bytes(14)})), Drop::malformed},
      {0x8100, four, Drop::ether_type},
      {0x88cc, four, Drop::ether_type}};
  for (const auto& [type, payload, reason] : cases) {
    host.frames.clear();
    host.rx_drops = host.tx_drops = {};
    host.transmit(ethernet(mac_of("10.0.0.2"), host.mac(), type, payload));
    peer.send(host, type, payload);
    subnet.run();
    const std::map<Drop, std::size_t> expected{{reason, 1}};
    EXPECT_EQ(host.tx_drops, expected) << name_of(reason) << ", " << payload.size() << " bytes";
    EXPECT_EQ(host.rx_drops, expected) << name_of(reason) << ", " << payload.size() << " bytes";
    EXPECT_TRUE(host.frames.empty());
  }
  host.transmit(Bytes(13));
  EXPECT_EQ(host.tx_drops[Drop::too_short], 1);
}

TEST_F(Translation, ConnectedModePeerIsServedOverUdUpToTheGroupsMtu) {
  peer.broadcast_arp(1, peer4, own4);
  subnet.run();
  EXPECT_EQ(peer.arps.at(0), arp(2, bytes_of(host.address), own4, peer4, peer.hardware()));
  EXPECT_EQ(host.rx_drops[Drop::answered], 1);
  EXPECT_TRUE(reaches(peer, udp(own4, peer4, Bytes(2044 - 28))));
  EXPECT_FALSE(reaches(peer, udp(own4, peer4, Bytes(2045 - 28)), mac_of("10.0.0.2")));
  EXPECT_FALSE(reaches(peer, udp(own4, peer4, Bytes(9000 - 42)), mac_of("10.0.0.2")));
  EXPECT_EQ(host.tx_drops[Drop::over_path_mtu], 2);
  EXPECT_TRUE(reaches(peer, udp(own4, peer4)));
}

TEST_F(Translation, PathWithASmallerMtuDropsLargePacketsAtTheSender) {
  subnet.path_mtus[peer.address.gid] = Mtu::k1024;
  for (const Mac mac : {kAnyMac, kAnyMac, mac_of("10.0.0.2")}) {
    EXPECT_FALSE(reaches(peer, udp(own4, peer4, Bytes(1021 - 28)), mac));
    EXPECT_TRUE(reaches(peer, udp(own4, peer4, Bytes(1020 - 28)), mac));
  }
  EXPECT_EQ(host.tx_drops[Drop::over_path_mtu], 3);
}

TEST_F(Translation, MtuFollowsTheBroadcastGroup) {
  ASSERT_TRUE(reaches(peer, udp(own4, peer4)));
  subnet.group_mtu = Mtu::k4096;
  subnet.run(16s);
  EXPECT_TRUE(reaches(peer, udp(own4, peer4, Bytes(4092 - 28))));
  EXPECT_FALSE(reaches(peer, udp(own4, peer4, Bytes(4093 - 28))));
}

}  // namespace
}  // namespace ibpmd::ipoib::test
