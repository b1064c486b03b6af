// Neighbours that are not a Linux host on a port of its own.
#include "fixture.hpp"

namespace ibpmd::ipoib::test {
namespace {

// Virtual functions of one adapter can share a LID. Each numbers its QPs by itself.
struct SharedLid : TwoHosts {
  SharedLid() {
    host.shares_lid = peer.shares_lid = true;
    peer.address.qpn = host.address.qpn;
    subnet.set_lid(peer, host.lid);
  }
};

TEST_F(SharedLid, ASiblingWithOurQpnIsAnsweredAndReached) {
  peer.arps.clear();
  peer.broadcast_arp(1, peer4, own4);
  subnet.run();
  EXPECT_EQ(
      std::ranges::count(peer.arps, arp(2, bytes_of(host.address), own4, peer4, peer.hardware())),
      1);
  EXPECT_TRUE(reaches(peer, udp(own4, peer4)));
  EXPECT_TRUE(reaches(peer, udp(own6, peer6)));
}

TEST_F(SharedLid, ASiblingThatTriesOurIpv6AddressIsToldOfTheDuplicate) {
  const IpAddress group = solicited_node(own6);
  peer.nds.clear();
  peer.multicast(group, kIp6, nd(kNs, 0, ip("::"), group, own6));
  subnet.run();
  EXPECT_EQ(peer.nds,
            Packets{nd(kNa, 0x20, own6, everyone6, own6, nd_option(2, bytes_of(host.address)))});
}

TEST_F(SharedLid, OurOwnAnnouncementsAreStillNoNeighbours) {
  host.attach();
  subnet.run(6s);
  EXPECT_GT(host.rx_drops[Drop::own_echo], 0U);
  EXPECT_EQ(host.interface.neighbour_count(), 0U);
}

// The open-source Windows driver passes a DHCP message on only if its client identifier has 20
// bytes and type 255. It gives the server the last eight, and puts a fixed prefix before them in a
// reply.
struct WindowsDhcpServer : TwoHosts {
  Bytes identifier_from(Mac client, std::uint32_t transaction) {
    host.transmit(ethernet(
        kBroadcastMac, client,
        udp(ip("0.0.0.0"), everyone4, bootp(1, 1, bytes_of(client), transaction, {}), 67)));
    subnet.run();
    const Bytes option = slice(peer.packets.back(), 28 + 240, 22);
    EXPECT_EQ(slice(option, 0, 3), hex("3d 14 ff"));
    return slice(option, 14);
  }
};

TEST_F(WindowsDhcpServer, TellsOurClientsApart) {
  EXPECT_NE(identifier_from(kStation, 1), identifier_from(kOtherStation, 2));
  EXPECT_EQ(identifier_from(kStation, 3), identifier_from(kStation, 4));
}

TEST_F(WindowsDhcpServer, ItsEchoOfTheIdentifierIsHiddenFromTheClient) {
  const Bytes echoed =
      cat({hex("3d14 ff 00000000 0002 000002c9 00"), identifier_from(kStation, 1)});
  const auto offer = [&](std::uint8_t type, const Bytes& address, const Bytes& identifier) {
    return udp(peer4, everyone4, bootp(2, type, address, 1, cat({hex("350102"), identifier})), 68);
  };
  EXPECT_EQ(slice(frame_from(peer, host, offer(32, {}, echoed)), 14),
            offer(1, bytes_of(kStation), Bytes(22)));
}

}  // namespace
}  // namespace ibpmd::ipoib::test
