// Datagrams that real Linux hosts sent on real fabrics, against tcpdump's and tshark's decodes.
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <sstream>

#include "fixture.hpp"

namespace ibpmd::ipoib::test {
namespace {

struct Captures : ::testing::Test {
  static Bytes read_file(const std::string& name) {
    const char* const folder = std::getenv("IBPMD_TEST_DATA");
    std::ifstream file{std::string{folder ? folder : ""} + "/captures/" + name, std::ios::binary};
    return {std::istreambuf_iterator<char>{file}, {}};
  }

  static Packets read_pcap(const std::string& name) {
    const Bytes file = read_file(name);
    Packets records;
    for (std::size_t at = 24; at + 16 <= file.size(); at += 16 + records.back().size()) {
      const auto length = file[0] == 0xa1 ? load_be<std::uint32_t>(&file[at + 8])
                                          : load<std::uint32_t>(&file[at + 8]);
      records.push_back(slice(file, at + 16, length));
    }
    return records;
  }

  // Empty if the datagram was dropped.
  Bytes translate(Lid slid, const Gid& dgid, const Bytes& datagram) {
    host.receive({slid,
                  {Qpn{0x404}, {}},
                  host.lid,
                  {host.address.qpn, dgid},
                  load_be<std::uint16_t>(datagram.data()),
                  slice(datagram, 4)});
    return host.frames.empty() ? Bytes{} : host.take_frames().front();
  }

  std::string link_address_of(const IpAddress& address) {
    for (const NeighbourInfo& neighbour : host.interface.neighbours(subnet.now)) {
      if (neighbour.address == address) return to_string(neighbour.link_address);
    }
    return "unknown";
  }

  Subnet subnet;
  Host& host = subnet.add_host();
};

TEST_F(Captures, TcpdumpSampleTranslatesToWhatItsDecodeShows) {
  const Packets records = read_pcap("ipoib.pcap");
  if (records.empty()) GTEST_SKIP() << "no captures under $IBPMD_TEST_DATA";
  const Bytes text = read_file("ipoib-e.out");
  std::istringstream decode{std::string(text.begin(), text.end())};
  ASSERT_EQ(records.size(), 30);
  const IpAddress client = ip("192.168.56.10");
  const IpAddress server = ip("192.168.56.24");
  const Mac client_mac = mac_of("192.168.56.10");
  const Mac server_mac = mac_of("192.168.56.24");
  bool client_known = false;
  for (const Bytes& record : records) {
    std::string line;
    ASSERT_TRUE(std::getline(decode, line));
    const auto says = [&](const std::string& words) {
      return line.find(words) != std::string::npos;
    };
    const bool is_reply = says("Reply 192.168.56.24 is-at");
    const Bytes frame =
        translate(Lid{static_cast<std::uint16_t>(is_reply ? 24 : 10)}, {}, slice(record, 40));
    if (is_reply) {
      EXPECT_TRUE(says("is-at " + link_address_of(server) + ",")) << line;
      EXPECT_EQ(slice(frame, 0, 42),
                ethernet(host.mac(), server_mac, kArp,
                         arp(2, bytes_of(server_mac), server, client, bytes_of(host.mac()))));
    } else if (says("Request who-has 192.168.56.24") && says("tell 192.168.56.10")) {
      EXPECT_EQ(slice(frame, 0, 42), ethernet(host.mac(), client_mac, kArp,
                                              arp(1, bytes_of(client_mac), client, server)));
      client_known = true;
    } else {
      // tcpdump counts the 44 bytes before the IP header, and we the 14 of Ethernet.
      EXPECT_TRUE(
          says("IPv4 (0x0800), length " + std::to_string(frame.size() + 30) + ": 192.168.56.10"))
          << line;
      EXPECT_EQ(frame, ethernet(host.mac(), client_known ? client_mac : Mac{0x0e7f'ff01'000a},
                                slice(record, 44)));
    }
  }
}

TEST_F(Captures, WiresharkSampleTranslatesToWhatItsDecodeShows) {
  const Packets records = read_pcap("infiniband.pcap");
  if (records.empty()) GTEST_SKIP() << "no captures under $IBPMD_TEST_DATA";
  ASSERT_EQ(records.size(), 43);
  host.interface.set_all_multicast(true);
  Bytes payload;
  // An ERF header, LRH, perhaps GRH, BTH, DETH unless it went over a connection, padding and ICRC.
  const auto frame = [&](std::size_t number) {
    const Bytes wire = slice(records.at(number - 1), 16);
    const bool has_grh = (wire.at(1) & 3) == 3;
    const std::size_t bth = has_grh ? 48 : 8;
    const std::size_t start = bth + (wire.at(bth) == 100 ? 20 : 12);
    const std::size_t end =
        (load_be<std::uint16_t>(&wire[4]) & 0x7ffU) * 4 - 4 - (wire[bth + 1] >> 4 & 3);
    payload = slice(wire, start + 4, end - start - 4);
    return translate(Lid{load_be<std::uint16_t>(&wire[6])}, has_grh ? load<Gid>(&wire[32]) : Gid{},
                     slice(wire, start, end - start));
  };
  for (const std::size_t number : {3, 4, 24, 25}) {
    const Bytes broadcast = frame(number);
    EXPECT_EQ(broadcast, ethernet(kBroadcastMac, Mac{0x0e7f'ff01'0005}, payload));
    EXPECT_EQ(slice(broadcast, 26, 8),
              cat({bytes_of(ip("10.0.0.36")), bytes_of(ip("10.0.0.255"))}));
  }
  const IpAddress asker = ip("10.0.1.34");
  const IpAddress asked = ip("10.0.0.58");
  EXPECT_EQ(slice(frame(5), 0, 42), ethernet(kBroadcastMac, mac_of("10.0.1.34"), kArp,
                                             arp(1, bytes_of(mac_of("10.0.1.34")), asker, asked)));
  EXPECT_EQ(slice(frame(6), 14, 28),
            arp(2, bytes_of(mac_of("10.0.0.58")), asked, asker, bytes_of(host.mac())));
  EXPECT_EQ(hex(link_address_of(asker)), hex("80000405 fe80000000000000 0002c9020024f636"));
  EXPECT_EQ(hex(link_address_of(asked)), hex("80000404 fe80000000000000 0002c9020020b4dd"));
  for (const std::size_t number : {10, 14, 16, 18, 20, 22}) {
    const Bytes echo = frame(number);
    EXPECT_EQ(echo, ethernet(host.mac(), mac_of("10.0.1.34"), payload));
  }

  const IpAddress asker6 = ip("fe80::202:c902:24:f636");
  const IpAddress asked6 = ip("fe80::202:c903:0:1895");
  const Bytes solicitation = frame(26);
  const Mac asker_mac = source_of(solicitation);
  EXPECT_EQ(solicitation, ethernet(Mac{0x3333'ff00'1895}, asker_mac,
                                   nd(kNs, 0, asker6, ip("ff02::1:ff00:1895"), asked6,
                                      nd_option(1, bytes_of(asker_mac)))));
  const Bytes advertisement = frame(30);
  const Mac asked_mac = source_of(advertisement);
  EXPECT_EQ(slice(advertisement, 14),
            nd(kNa, 0x60, asked6, asker6, asked6, nd_option(2, bytes_of(asked_mac))));
  EXPECT_EQ(hex(link_address_of(asked6)), hex("80000048 fe80000000000000 0002c90300001895"));
  for (const auto& [number, sender] :
       {std::pair{36, asker_mac}, {39, asked_mac}, {43, asker_mac}}) {
    const Bytes echo = frame(number);
    EXPECT_EQ(echo, ethernet(host.mac(), sender, payload));
  }
}

}  // namespace
}  // namespace ibpmd::ipoib::test
