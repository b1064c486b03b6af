// TCP and UDP frames with right checksums, and hashes, computed the slow and obvious way.
#pragma once

#include <netinet/in.h>
#include <rte_ethdev.h>
#include <rte_mbuf.h>

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "support/frames.hpp"

namespace ibpmd::test {

struct Packet {
  std::string from = "10.0.0.1";
  std::string to = "10.0.0.2";
  std::uint8_t protocol = IPPROTO_UDP;  // Any but TCP gets a UDP header.
  std::uint16_t from_port = 9;
  std::uint16_t to_port = 9;
  bool options = false;  // 8 bytes of IPv4 options, or an IPv6 destination options header.
  std::uint16_t ip_id = 0xfffe;
  std::uint32_t tcp_sequence = 0xffffff00;
  std::uint8_t tcp_flags = 0x99;  // CWR, ACK, PSH and FIN.
  Frame payload = Frame(31, 0xa7);

  [[nodiscard]] bool ipv4() const { return from.find(':') == std::string::npos; }
  [[nodiscard]] unsigned l3_length() const { return (ipv4() ? 20 : 40) + (options ? 8 : 0); }
  [[nodiscard]] unsigned l4_length() const { return protocol == IPPROTO_TCP ? 24 : 8; }
  [[nodiscard]] unsigned l4_checksum_offset() const {
    return 14 + l3_length() + (protocol == IPPROTO_TCP ? 16 : 6);
  }

  [[nodiscard]] Frame frame() const;
  // With garbage where the checksums belong.
  [[nodiscard]] Frame unfinished_frame() const;
  // What TSO must make of it.
  [[nodiscard]] std::vector<Frame> segments(unsigned segment_size) const;
  // Sets the flags and lengths that ask for both checksums, and with a size for TSO.
  void ask_for_offloads(rte_mbuf* mbuf, unsigned segment_size = 0) const;
};

// IPv4 and IPv6, with and without options.
std::vector<Packet> every_ip_shape(std::uint8_t protocol);

Frame random_bytes(std::size_t count, unsigned seed);

using RssKey = std::array<std::uint8_t, 40>;
RssKey random_rss_key(unsigned seed);
// Newer releases of DPDK have more fields.
inline rte_eth_rss_conf rss_conf(std::uint8_t* key, std::uint8_t length, std::uint64_t types) {
  rte_eth_rss_conf conf{};
  conf.rss_key = key;
  conf.rss_key_len = length;
  conf.rss_hf = types;
  return conf;
}
std::uint32_t reference_hash(const RssKey& key, const Packet& packet, bool with_ports);

// The verification suite of Microsoft's RSS specification, whose key is the driver's default.
struct RssVector {
  Packet packet;
  std::uint32_t of_addresses;
  std::uint32_t with_ports;
};
std::vector<RssVector> published_rss_vectors();

}  // namespace ibpmd::test
