// Neighbour discovery, DHCP, and what a program that reflects them cannot do.
#include "fixture.hpp"

namespace ibpmd::ipoib::test {
namespace {

using Discovery = TwoHosts;
using Dhcp = TwoHosts;
using Reflection = TwoHosts;

TEST_F(Discovery, SolicitationAndAdvertisementChangeTheirOptionBothWays) {
  const IpAddress station = ip("fd00::7");
  const IpAddress group = solicited_node(peer6);
  host.interface.set_promiscuous(true);
  host.transmit(ethernet(group_mac(group), kStation,
                         nd(kNs, 0, station, group, peer6, nd_option(1, bytes_of(kStation)))));
  subnet.run();
  EXPECT_EQ(peer.nds,
            Packets{nd(kNs, 0, station, group, peer6, nd_option(1, bytes_of(host.address)))});
  const Mac made_up = source_of(host.frames.at(0));
  EXPECT_EQ(raw(made_up) >> 40, 0x0a);
  EXPECT_EQ(host.frames[0],
            ethernet(kStation, made_up,
                     nd(kNa, 0x60, peer6, station, peer6, nd_option(2, bytes_of(made_up)))));
  EXPECT_TRUE(reaches(peer, udp(station, ip("2001:db8::1")), made_up));
  EXPECT_EQ(host.group_state(solicited_node(station)), "joined");
}

TEST_F(Discovery, MessagesBehindExtensionHeadersAreTranslatedBothWays) {
  const IpAddress station = ip("fd00::7");
  // The longest reaches beyond what a burst reads of a frame.
  for (const std::size_t units : {1, 3, 12}) {
    for (const std::uint8_t type : {0, 43, 60}) {
      const auto advertisement = [&](const IpAddress& from, const IpAddress& to, const Bytes& at) {
        const Bytes message = nd(kNa, 0x20, from, to, from, nd_option(2, at));
        return with_extension(with_extension(message, 60), type, units);
      };
      const Bytes frame = frame_from(peer, host, advertisement(peer6, own6, peer.hardware()));
      EXPECT_EQ(slice(frame, 14), advertisement(peer6, own6, slice(frame, 6, 6)));
      peer.packets.clear();
      host.transmit(
          ethernet(source_of(frame), kStation, advertisement(station, peer6, bytes_of(kStation))));
      subnet.run();
      EXPECT_EQ(peer.packets, Packets{advertisement(station, peer6, bytes_of(host.address))});
    }
  }
}

TEST_F(Discovery, DriverAnswersASolicitationBehindAnExtensionHeader) {
  peer.send(host, with_extension(nd(kNs, 0, peer6, own6, own6, nd_option(1, peer.hardware())), 0));
  subnet.run();
  EXPECT_EQ(peer.nds,
            Packets{nd(kNa, 0x60, own6, peer6, own6, nd_option(2, bytes_of(host.address)))});
  EXPECT_TRUE(host.frames.empty());
}

TEST_F(Discovery, OtherPacketsWithExtensionHeadersStayOnTheFastPath) {
  ASSERT_TRUE(reaches(peer, udp(own6, peer6)));
  Bytes routed = with_extension(udp(own6, peer6, Bytes(200)), 43, 20);
  routed[43] = 1;  // A segment is left.
  for (const Bytes& packet : {routed, with_extension(udp(own6, peer6), 60)}) {
    EXPECT_EQ(host.transmit(kAnyMac, packet), Verdict::send);
    EXPECT_EQ(slice(frame_from(peer, host, packet), 14), packet);
  }
}

TEST_F(Discovery, DriverAnswersForItsOwnAddress) {
  const IpAddress group = solicited_node(own6);
  peer.multicast(group, kIp6, nd(kNs, 0, peer6, group, own6, nd_option(1, peer.hardware())));
  subnet.run();
  peer.multicast(group, kIp6, nd(kNs, 0, ip("::"), group, own6));
  subnet.run();
  const Bytes option = nd_option(2, bytes_of(host.address));
  EXPECT_EQ(peer.nds, (Packets{nd(kNa, 0x60, own6, peer6, own6, option),
                               nd(kNa, 0x20, own6, everyone6, own6, option)}));
  EXPECT_TRUE(host.frames.empty());
}

TEST_F(Discovery, UnsolicitedAdvertisementGrowsAndIsRepeatedAfterAResetWithItsRouterFlag) {
  const IpAddress virtual_ip = ip("fd00::99");
  host.transmit(group_mac(everyone6), nd(kNa, 0xa0, virtual_ip, everyone6, virtual_ip,
                                         nd_option(2, bytes_of(host.mac()))));
  subnet.run();
  const auto expected = [&] {
    return nd(kNa, 0xa0, virtual_ip, everyone6, virtual_ip, nd_option(2, bytes_of(host.address)));
  };
  EXPECT_EQ(peer.nds, Packets{expected()});
  host.address.qpn = Qpn{0x4242};
  host.attach();
  subnet.run(5s);
  EXPECT_GE(std::ranges::count(peer.nds, expected()), 3);
}

TEST_F(Discovery, OwnEchoIsNoDuplicateButATrueOneIsSeen) {
  const auto detect = [&](const IpAddress& address) {
    const IpAddress group = solicited_node(address);
    host.transmit(group_mac(group), nd(kNs, 0, ip("::"), group, address, hex("0e01 010203040506")));
    subnet.run(1s);
    return host.take_frames();
  };
  host.rx_drops.clear();
  EXPECT_TRUE(detect(ip("fd00::77")).empty());
  EXPECT_EQ(host.rx_drops[Drop::own_echo], 1);
  const Packets answers = detect(peer6);
  ASSERT_EQ(answers.size(), 1);
  EXPECT_EQ(slice(answers[0], 14),
            nd(kNa, 0x20, peer6, everyone6, peer6, nd_option(2, slice(answers[0], 6, 6))));
  // Another host that is trying the same address.
  const IpAddress group = solicited_node(ip("fd00::77"));
  peer.multicast(group, kIp6, nd(kNs, 0, ip("::"), group, ip("fd00::77")));
  subnet.run();
  EXPECT_EQ(host.frames.size(), 1);
}

TEST_F(Discovery, RouterAdvertisementKeepsItsOtherOptions) {
  const auto advertisement = [&](const char* from, const Bytes& hardware) {
    return ip_packet(ip(from), everyone6, 58,
                     cat({hex("8600 0000 4000 0708"), Bytes(8), hex("0501 0000 000007fc"),
                          nd_option(1, hardware), hex("0304 40c0"), Bytes(28, 7)}));
  };
  peer.add_address(ip("fe80::2"));
  peer.multicast(everyone6, kIp6, advertisement("fe80::2", peer.hardware()));
  subnet.run();
  const Mac router = source_of(host.frames.at(0));
  EXPECT_EQ(host.frames[0],
            ethernet(Mac{0x3333'0000'0001}, router, advertisement("fe80::2", bytes_of(router))));
  EXPECT_TRUE(reaches(peer, udp(own6, ip("2001:db8::1")), router));

  host.interface.set_promiscuous(true);
  host.transmit(
      ethernet(Mac{0x3333'0000'0001}, kStation, advertisement("fe80::7", bytes_of(kStation))));
  subnet.run();
  EXPECT_EQ(peer.nds.back(), advertisement("fe80::7", bytes_of(host.address)));
  EXPECT_EQ(destination_of(frame_from(peer, host, udp(peer6, ip("2001:db8::7")))), kStation);
}

TEST_F(Discovery, DriverSaysThatItsAddressIsARouterOnceTheApplicationAdvertisesIt) {
  host.transmit(group_mac(everyone6),
                ip_packet(own6, everyone6, 58, cat({hex("8600 0000 4000 0708"), Bytes(8)})));
  subnet.run();
  peer.send(host, nd(kNs, 0, peer6, own6, own6, nd_option(1, peer.hardware())));
  subnet.run();
  EXPECT_EQ(peer.nds.back(),
            nd(kNa, 0xe0, own6, peer6, own6, nd_option(2, bytes_of(host.address))));
}

TEST_F(Discovery, NeighbourIsFoundAfterItsGroupWasDeletedAndMadeAgain) {
  const IpAddress group = solicited_node(peer6);
  const auto answered = [&] {
    host.transmit(group_mac(group),
                  nd(kNs, 0, own6, group, peer6, nd_option(1, bytes_of(host.mac()))));
    subnet.run(1s);
    return !host.take_frames().empty();
  };
  ASSERT_TRUE(answered());
  subnet.remove_member(mgid_of(group, subnet.pkey), peer.address.gid, JoinState::full);
  peer.join(group);
  EXPECT_TRUE(answered() || answered());
}

TEST_F(Discovery, RedirectCarriesTheBetterRoutersAddress) {
  LinuxPeer& better = subnet.add_linux({"fe80::3"});
  const IpAddress far = ip("2001:db8::1");
  const auto redirect = [&](const IpAddress& from, const IpAddress& to, const char* target,
                            const Bytes& option) {
    return nd(137, 0, from, to, ip(target), cat({bytes_of(far), option}));
  };
  const Bytes frame =
      frame_from(peer, host, redirect(peer6, own6, "fe80::3", nd_option(2, better.hardware())));
  ASSERT_EQ(frame.size(), 14 + 40 + 40 + 8);
  const Bytes option = slice(frame, 94);
  EXPECT_TRUE(reaches(better, udp(own6, far), load_mac(&option[2])));
  EXPECT_EQ(host.path_queries, 1);

  host.transmit(kAnyMac, redirect(own6, peer6, "fe80::3", option));
  subnet.run();
  EXPECT_EQ(peer.nds.back(), redirect(own6, peer6, "fe80::3", nd_option(2, better.hardware())));
  host.transmit(kAnyMac, redirect(own6, peer6, "fe80::4", nd_option(2, bytes_of(kStation))));
  subnet.run();
  EXPECT_EQ(peer.nds.back(), redirect(own6, peer6, "fe80::4", {}));
}

TEST_F(Discovery, PortWithoutAnAddressSolicitsFromALinkLocalOneAndAnswersForIt) {
  Host& nameless = subnet.add_host();
  nameless.transmit(kAnyMac, udp(ip("2001:db8::1"), own6));
  subnet.run();
  EXPECT_EQ(host.frames.size(), 1);
  const IpAddress link_local = nameless.interface.claims().at(0).address;
  EXPECT_TRUE(link_local.is_link_local());
  Host& third = subnet.add_host();
  third.transmit(kAnyMac, udp(own6, link_local));
  subnet.run();
  EXPECT_EQ(slice(nameless.frames.at(0), 14), udp(own6, link_local));
}

TEST_F(Discovery, NeighboursWhoseHashesCollideGetDifferentMacs) {
  Registry process{fresh_pages(),
                   [](const IpAddress& address) noexcept { return address.low() << 40 | 0x1234; }};
  Host& unlucky = subnet.add_host({"fd00::9/64"}, {}, nullptr, &process);
  LinuxPeer& other = subnet.add_linux({"fd00::3"});
  for (int round = 0; round < 2; ++round) {
    for (const char* to : {"fd00::2", "fd00::3"}) {
      const Verdict verdict = unlucky.transmit(kAnyMac, udp(ip("fd00::9"), ip(to)));
      EXPECT_EQ(verdict, round == 0 ? Verdict::wait : Verdict::send);
      subnet.run();
    }
  }
  EXPECT_EQ(peer.packets, Packets(2, udp(ip("fd00::9"), peer6)));
  EXPECT_EQ(other.packets, Packets(2, udp(ip("fd00::9"), ip("fd00::3"))));
  EXPECT_NE(source_of(frame_from(peer, unlucky, udp(peer6, own6))),
            source_of(frame_from(other, unlucky, udp(ip("fd00::3"), own6))));
}

TEST_F(Dhcp, RequestsFollowRfc4390AndKeepTheirIdentifierThroughAReset) {
  const Bytes identifier =
      cat({hex("3d14 ff 7fff0000 0002 000002c9 00"), bytes_of(kStation), hex("0000")});
  const Bytes options = cat({hex("350101 3d07 01"), bytes_of(kStation)});
  host.transmit(
      ethernet(kBroadcastMac, kStation,
               udp(ip("0.0.0.0"), everyone4, bootp(1, 1, bytes_of(kStation), 7, options), 67)));
  subnet.run();
  Bytes expected = bootp(1, 32, {}, 7, cat({hex("350101"), identifier}));
  expected.resize(300);
  expected[10] = 0x80;
  EXPECT_EQ(peer.packets, Packets{udp(ip("0.0.0.0"), everyone4, expected, 67)});

  host.address.qpn = Qpn{0x4242};
  host.attach();
  subnet.run();
  ASSERT_TRUE(reaches(peer, udp(own4, peer4)));
  const IpAddress leased = ip("10.0.0.50");
  host.transmit(
      mac_of("10.0.0.2"),
      udp(leased, peer4, bootp(1, 1, bytes_of(kStation), 8, hex("350103"), leased.low32()), 67));
  subnet.run();
  expected = bootp(1, 32, {}, 8, cat({hex("350103"), identifier}), leased.low32());
  expected.resize(300);
  EXPECT_EQ(peer.packets.back(), udp(leased, peer4, expected, 67));
}

TEST_F(Dhcp, EachClientSeesItsOwnMacWhateverLengthTheServerGives) {
  host.interface.set_promiscuous(true);
  ASSERT_TRUE(reaches(peer, udp(own4, peer4)));
  for (const auto& [client, hardware] :
       {std::pair{kStation, Bytes{}}, {kOtherStation, Bytes(8, 9)}}) {
    const auto transaction = static_cast<std::uint32_t>(raw(client));
    host.transmit(ethernet(
        kBroadcastMac, client,
        udp(ip("0.0.0.0"), everyone4, bootp(1, 1, bytes_of(client), transaction, {}), 67)));
    subnet.run();
    const Bytes echoed = slice(peer.packets.back(), 28 + 240, 22);
    const auto offer = [&](std::uint8_t type, const Bytes& address, const Bytes& identifier) {
      return udp(peer4, ip("10.0.0.50"),
                 bootp(2, type, address, transaction, cat({hex("350102"), identifier})), 68);
    };
    EXPECT_EQ(frame_from(peer, host, offer(32, hardware, echoed)),
              ethernet(client, mac_of("10.0.0.2"), offer(1, bytes_of(client), Bytes(22))));
  }
}

TEST_F(Dhcp, ClientsOwnDuidRelayedRequestsAndOthersRepliesAreLeftAlone) {
  const Bytes duid = hex("3d07 ff 01020304 0002");
  host.transmit(kBroadcastMac,
                udp(ip("0.0.0.0"), everyone4, bootp(1, 1, bytes_of(kStation), 7, duid), 67));
  subnet.run();
  EXPECT_EQ(slice(peer.packets.at(0), 28 + 240, 10), cat({duid, {255}}));
  Bytes relayed = bootp(1, 1, bytes_of(kStation), 8, {});
  relayed[24] = 10;
  EXPECT_TRUE(reaches(peer, udp(own4, peer4, relayed, 67)));
  const Bytes reply = udp(peer4, everyone4, bootp(2, 32, {}, 9, {}), 68);
  EXPECT_EQ(slice(frame_from(peer, host, reply), 14), reply);
}

TEST_F(Reflection, NothingThatArrivesIsSentBackToTheSubnet) {
  LinuxPeer& unknown = subnet.add_linux();
  const IpAddress other6 = ip("fd00::5");
  for (const bool swap : {false, true}) {
    host.tx_drops.clear();
    host.application = [&](const Bytes& frame) {
      host.transmit(swap ? cat({slice(frame, 6, 6), slice(frame, 0, 6), slice(frame, 12)}) : frame);
    };
    peer.broadcast_arp(1, peer4, ip("10.0.0.5"));
    peer.send(host, kArp, arp(2, peer.hardware(), peer4, own4, bytes_of(host.address)));
    peer.multicast(everyone6, kIp6,
                   nd(kNs, 0, peer6, everyone6, other6, nd_option(1, peer.hardware())));
    peer.multicast(everyone6, kIp6, nd(kNs, 0, ip("::"), everyone6, other6));
    peer.send(host, nd(kNa, 0x40, peer6, own6, peer6));
    unknown.multicast(everyone4, kIp4, udp(ip("10.0.0.8"), everyone4));
    unknown.send(host, udp(ip("10.0.0.8"), own4));
    if (!swap) peer.multicast(everyone6, kIp6, udp(peer6, everyone6));
    subnet.run(5s);
    EXPECT_EQ(host.tx_drops[Drop::reflected], swap ? 7 : 8);
  }
  EXPECT_EQ(host.sent, 0);
  EXPECT_EQ(host.interface.claims().size(), 2);
}

TEST_F(Reflection, RandomMacThatLooksMadeUpIsNotTakenForOne) {
  for (const Mac random : {Mac{0x0a12'3456'789a}, Mac{0x0e12'3456'789a}}) {
    peer.packets.clear();
    host.transmit(ethernet(kBroadcastMac, random, udp(own4, everyone4)));
    subnet.run();
    EXPECT_EQ(peer.packets.size(), 1);
    EXPECT_TRUE(reaches(peer, udp(own4, peer4), random));
  }
}

TEST_F(Reflection, BridgeBetweenTwoPartitionsCarriesArpAndTraffic) {
  Registry process;
  Subnet far{PKey{0x8001}};
  Host& left = subnet.add_host({}, {}, nullptr, &process);
  Host& right = far.add_host({}, {}, nullptr, &process);
  LinuxPeer& far_peer = far.add_linux({"10.0.0.200"});
  left.interface.set_promiscuous(true);
  right.interface.set_promiscuous(true);
  left.application = [&](const Bytes& frame) { right.transmit(frame); };
  right.application = [&](const Bytes& frame) { left.transmit(frame); };
  peer.broadcast_arp(1, peer4, ip("10.0.0.200"));
  peer.send(left, udp(peer4, ip("10.0.0.200")));
  for (Subnet* side : {&subnet, &far, &subnet}) side->run();
  EXPECT_EQ(peer.arps.back(),
            arp(2, bytes_of(left.address), ip("10.0.0.200"), peer4, peer.hardware()));
  EXPECT_EQ(far_peer.packets.size(), 1);
}

TEST_F(Reflection, ProgramThatAnswersEveryRequestDoesNotClaimItsPeers) {
  peer.broadcast_arp(1, peer4, peer4);
  subnet.run();
  host.transmit(
      ethernet(mac_of("10.0.0.2"), host.mac(), kArp, arp(2, bytes_of(host.mac()), peer4, peer4)));
  EXPECT_TRUE(reaches(peer, udp(own4, peer4)));
}

}  // namespace
}  // namespace ibpmd::ipoib::test
