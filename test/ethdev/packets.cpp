#include "ethdev/packets.hpp"

#include <arpa/inet.h>

#include <algorithm>
#include <random>

namespace ibpmd::test {
namespace {

void put(Frame& frame, std::uint64_t value, int bytes) {
  while (bytes-- > 0) frame.push_back(value >> (8 * bytes));
}

void append(Frame& frame, const Frame& more) {
  frame.insert(frame.end(), more.begin(), more.end());
}

Frame address_pair(const Packet& packet) {
  Frame pair(packet.ipv4() ? 8 : 32);
  const int family = packet.ipv4() ? AF_INET : AF_INET6;
  inet_pton(family, packet.from.c_str(), pair.data());
  inet_pton(family, packet.to.c_str(), &pair[pair.size() / 2]);
  return pair;
}

std::uint16_t naive_checksum(const Frame& bytes) {
  std::uint32_t sum = 0;
  for (std::size_t i = 0; i < bytes.size(); ++i) {
    sum += bytes[i] << (i % 2 == 0 ? 8 : 0);
    sum = (sum & 0xffff) + (sum >> 16);
  }
  return ~sum;
}

void patch(Frame& frame, std::size_t offset, std::uint16_t value) {
  frame[offset] = value >> 8;
  frame[offset + 1] = value;
}

Frame transport_of(const Packet& packet) {
  const bool tcp = packet.protocol == IPPROTO_TCP;
  Frame bytes;
  put(bytes, packet.from_port, 2);
  put(bytes, packet.to_port, 2);
  if (tcp) {
    put(bytes, packet.tcp_sequence, 4);
    append(bytes, {0, 0, 0, 1, 0x60, packet.tcp_flags, 0xff, 0xff, 0, 0, 0, 0, 1, 1, 1, 0});
  } else {
    put(bytes, 8 + packet.payload.size(), 2);
    put(bytes, 0, 2);
  }
  append(bytes, packet.payload);

  Frame covered = address_pair(packet);
  put(covered, packet.protocol, 2);
  put(covered, bytes.size(), 2);
  append(covered, bytes);
  const std::uint16_t checksum = naive_checksum(covered);
  patch(bytes, tcp ? 16 : 6, !tcp && checksum == 0 ? 0xffff : checksum);
  return bytes;
}

Frame ip_header_of(const Packet& packet, std::size_t transport_length) {
  Frame header;
  if (packet.ipv4()) {
    put(header, 0x4000 + packet.l3_length() / 4 * 0x100, 2);
    put(header, packet.l3_length() + transport_length, 2);
    put(header, packet.ip_id, 2);
    append(header, {0x40, 0, 64, packet.protocol, 0, 0});
    append(header, address_pair(packet));
    if (packet.options) append(header, Frame(8, 1));
    patch(header, 10, naive_checksum(header));
    return header;
  }
  put(header, 6U << 28, 4);
  put(header, packet.l3_length() - 40 + transport_length, 2);
  put(header, packet.options ? std::uint8_t{IPPROTO_DSTOPTS} : packet.protocol, 1);
  put(header, 64, 1);
  append(header, address_pair(packet));
  if (packet.options) append(header, {packet.protocol, 0, 1, 4, 0, 0, 0, 0});
  return header;
}

}  // namespace

Frame Packet::frame() const {
  Frame frame = {2, 0, 0, 0, 0, 0, 2, 0, 0, 0, 0, 1};
  put(frame, ipv4() ? 0x0800 : 0x86dd, 2);
  const Frame transport = transport_of(*this);
  append(frame, ip_header_of(*this, transport.size()));
  append(frame, transport);
  return frame;
}

Frame Packet::unfinished_frame() const {
  Frame unfinished = frame();
  if (ipv4()) unfinished[14 + 10] ^= 0x5a;
  unfinished[l4_checksum_offset()] ^= 0x5a;
  return unfinished;
}

std::vector<Frame> Packet::segments(unsigned segment_size) const {
  std::vector<Frame> frames;
  std::size_t start = 0;
  do {
    const std::size_t end = std::min(start + segment_size, payload.size());
    Packet segment = *this;
    segment.payload.assign(payload.begin() + start, payload.begin() + end);
    segment.ip_id += frames.size();
    segment.tcp_sequence += start;
    if (start != 0) segment.tcp_flags &= 0x7f;
    if (end != payload.size()) segment.tcp_flags &= 0xf6;
    frames.push_back(segment.frame());
    start = end;
  } while (start < payload.size());
  return frames;
}

void Packet::ask_for_offloads(rte_mbuf* mbuf, unsigned segment_size) const {
  mbuf->ol_flags |= ipv4() ? RTE_MBUF_F_TX_IPV4 | RTE_MBUF_F_TX_IP_CKSUM : RTE_MBUF_F_TX_IPV6;
  mbuf->ol_flags |= protocol == IPPROTO_TCP ? RTE_MBUF_F_TX_TCP_CKSUM : RTE_MBUF_F_TX_UDP_CKSUM;
  if (segment_size != 0) mbuf->ol_flags |= RTE_MBUF_F_TX_TCP_SEG;
  mbuf->l2_len = 14;
  mbuf->l3_len = l3_length();
  mbuf->l4_len = l4_length();
  mbuf->tso_segsz = segment_size;
}

std::vector<Packet> every_ip_shape(std::uint8_t protocol) {
  std::vector<Packet> packets;
  for (const bool options : {false, true}) {
    packets.push_back({.protocol = protocol, .options = options});
    packets.push_back(
        {.from = "fd00::1", .to = "fd00::2", .protocol = protocol, .options = options});
  }
  return packets;
}

Frame random_bytes(std::size_t count, unsigned seed) {
  Frame bytes(count);
  std::ranges::generate(bytes, std::mt19937{seed});
  return bytes;
}

RssKey random_rss_key(unsigned seed) {
  RssKey key;
  std::ranges::copy(random_bytes(key.size(), seed), key.begin());
  return key;
}

std::uint32_t reference_hash(const RssKey& key, const Packet& packet, bool with_ports) {
  Frame input = address_pair(packet);
  if (with_ports) put(input, std::uint32_t{packet.from_port} << 16 | packet.to_port, 4);
  const auto bit_of = [](const auto& bytes, std::size_t n) {
    return bytes[n / 8] >> (7 - n % 8) & 1;
  };
  std::uint32_t hash = 0;
  std::uint32_t window = key[0] << 24 | key[1] << 16 | key[2] << 8 | key[3];
  for (std::size_t n = 0; n < input.size() * 8; ++n) {
    if (bit_of(input, n) != 0) hash ^= window;
    window = window << 1 | bit_of(key, n + 32);
  }
  return hash;
}

std::vector<RssVector> published_rss_vectors() {
  const auto tcp = [](const char* from, std::uint16_t from_port, const char* to,
                      std::uint16_t to_port) {
    return Packet{.from = from,
                  .to = to,
                  .protocol = IPPROTO_TCP,
                  .from_port = from_port,
                  .to_port = to_port};
  };
  return {
      {tcp("66.9.149.187", 2794, "161.142.100.80", 1766), 0x323e8fc2, 0x51ccc178},
      {tcp("199.92.111.2", 14230, "65.69.140.83", 4739), 0xd718262a, 0xc626b0ea},
      {tcp("24.19.198.95", 12898, "12.22.207.184", 38024), 0xd2d0a5de, 0x5c2b394a},
      {tcp("38.27.205.30", 48228, "209.142.163.6", 2217), 0x82989176, 0xafc7327f},
      {tcp("153.39.163.191", 44251, "202.188.127.2", 1303), 0x5d1809c5, 0x10e828a2},
      {tcp("3ffe:2501:200:1fff::7", 2794, "3ffe:2501:200:3::1", 1766), 0x2cc18cd5, 0x40207d3d},
      {tcp("3ffe:501:8::260:97ff:fe40:efab", 14230, "ff02::1", 4739), 0x0f0c461c, 0xdde51bbf},
      {tcp("3ffe:1900:4545:3:200:f8ff:fe21:67cf", 44251, "fe80::200:f8ff:fe21:67cf", 38024),
       0x4b61e985, 0x02d1feef},
  };
}

}  // namespace ibpmd::test
