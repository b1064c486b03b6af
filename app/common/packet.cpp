#include "common/packet.hpp"

#include <arpa/inet.h>
#include <rte_ip.h>

#include <algorithm>

#include "common/failure.hpp"

namespace ibpmd::app {
namespace {

constexpr std::uint8_t kHopLimit = 64;
constexpr std::size_t kIpv4ChecksumAt = 10;

}  // namespace

Ip Ip::parse(const std::string& text, std::string_view what) {
  Ip ip;
  if (inet_pton(AF_INET, text.c_str(), ip.bytes.data()) == 1) return ip;
  ip.version = 6;
  if (inet_pton(AF_INET6, text.c_str(), ip.bytes.data()) == 1) return ip;
  fail("{} must be an IPv4 or IPv6 address, such as 10.0.0.2, not '{}'", what, text);
}

std::string to_string(const Ip& ip) {
  std::array<char, INET6_ADDRSTRLEN> text{};
  return inet_ntop(ip.version == 4 ? AF_INET : AF_INET6, ip.bytes.data(), text.data(), text.size());
}

std::string to_string(const rte_ether_addr& mac) {
  std::array<char, RTE_ETHER_ADDR_FMT_SIZE> text{};
  rte_ether_format_addr(text.data(), text.size(), &mac);
  return text.data();
}

unsigned common_prefix_bits(const Ip& one, const Ip& other) {
  unsigned bits = 0;
  for (std::size_t i = 0; i < one.size() && bits == 8 * i; ++i) {
    bits += std::countl_zero<std::uint8_t>(one.bytes[i] ^ other.bytes[i]);
  }
  return bits;
}

rte_ether_addr default_mac_for(const Ip& destination) {
  const auto& ip = destination.bytes;
  if (!destination.is_multicast()) return {{0x02, 0, 0, 0, 0, 0}};
  if (destination.version == 6) return {{0x33, 0x33, ip[12], ip[13], ip[14], ip[15]}};
  return {{0x01, 0x00, 0x5e, static_cast<std::uint8_t>(ip[1] & 0x7f), ip[2], ip[3]}};
}

Bytes make_frame(const Endpoints& ends, std::uint8_t protocol, ByteView message) {
  const bool ipv4 = ends.destination.version == 4;
  const std::size_t offset = transport_offset(ends.destination.version);
  Bytes frame(offset + message.size());
  store(frame.data(), ends.destination_mac);
  store(&frame[RTE_ETHER_ADDR_LEN], ends.source_mac);
  store_be<std::uint16_t>(&frame[12], ipv4 ? RTE_ETHER_TYPE_IPV4 : RTE_ETHER_TYPE_IPV6);
  if (ipv4) {
    rte_ipv4_hdr header{};
    header.version_ihl = RTE_IPV4_VHL_DEF;
    header.total_length = big_endian<std::uint16_t>(sizeof header + message.size());
    header.fragment_offset = big_endian<std::uint16_t>(RTE_IPV4_HDR_DF_FLAG);
    header.time_to_live = kHopLimit;
    header.next_proto_id = protocol;
    store(&frame[RTE_ETHER_HDR_LEN], header);
  } else {
    rte_ipv6_hdr header{};
    header.vtc_flow = big_endian<std::uint32_t>(6U << 28);
    header.payload_len = big_endian<std::uint16_t>(message.size());
    header.proto = protocol;
    header.hop_limits = kHopLimit;
    store(&frame[RTE_ETHER_HDR_LEN], header);
  }
  // Both headers end with the two addresses.
  const std::size_t size = ends.destination.size();
  std::copy_n(ends.source.bytes.begin(), size, &frame[offset - 2 * size]);
  std::copy_n(ends.destination.bytes.begin(), size, &frame[offset - size]);
  std::ranges::copy(message, &frame[offset]);
  IpFrame::parse(frame).value().fill_checksums();
  return frame;
}

Bytes make_udp_frame(const Endpoints& ends, std::uint16_t source_port,
                     std::uint16_t destination_port, ByteView payload) {
  Bytes message(kUdpHeaderSize + payload.size());
  store_be<std::uint16_t>(message.data(), source_port);
  store_be<std::uint16_t>(&message[2], destination_port);
  store_be<std::uint16_t>(&message[4], message.size());
  std::ranges::copy(payload, message.data() + kUdpHeaderSize);
  return make_frame(ends, IPPROTO_UDP, message);
}

std::optional<IpFrame> IpFrame::parse(ByteSpan frame) {
  if (frame.size() < transport_offset(4)) return std::nullopt;
  const auto type = load_be<std::uint16_t>(&frame[12]);
  const ByteSpan ip = frame.subspan(RTE_ETHER_HDR_LEN);
  const std::uint8_t version = ip[0] >> 4;
  std::size_t header = 0;
  std::size_t total = 0;
  if (type == RTE_ETHER_TYPE_IPV4 && version == 4) {
    constexpr unsigned kFragmentBits = RTE_IPV4_HDR_MF_FLAG | RTE_IPV4_HDR_OFFSET_MASK;
    if ((load_be<std::uint16_t>(&ip[6]) & kFragmentBits) != 0) return std::nullopt;
    header = (ip[0] & 0xfU) * 4;
    total = load_be<std::uint16_t>(&ip[2]);
  } else if (type == RTE_ETHER_TYPE_IPV6 && version == 6) {
    header = sizeof(rte_ipv6_hdr);
    total = header + load_be<std::uint16_t>(&ip[4]);
  }
  if (header < sizeof(rte_ipv4_hdr) || total < header + kUdpHeaderSize || total > ip.size()) {
    return std::nullopt;
  }
  return IpFrame{frame.data(), version, ip.subspan(header, total - header)};
}

Endpoints IpFrame::endpoints() const {
  Endpoints ends{load<rte_ether_addr>(frame_ + RTE_ETHER_ADDR_LEN),
                 load<rte_ether_addr>(frame_),
                 {version_},
                 {version_}};
  const std::size_t size = ends.source.size();
  std::ranges::copy(addresses().first(size), ends.source.bytes.begin());
  std::ranges::copy(addresses().last(size), ends.destination.bytes.begin());
  return ends;
}

std::uint16_t IpFrame::message_sum() const {
  std::array<std::uint16_t, 4> parts{rte_raw_cksum(message_.data(), message_.size())};
  if (protocol() != IPPROTO_ICMP) {  // The others cover a pseudo-header.
    parts[1] = rte_raw_cksum(addresses().data(), addresses().size());
    parts[2] = big_endian<std::uint16_t>(protocol());
    parts[3] = big_endian<std::uint16_t>(message_.size());
  }
  return rte_raw_cksum(parts.data(), sizeof parts);
}

bool IpFrame::checksums_hold() const {
  if (version_ == 4 && rte_raw_cksum(ip(), message_.data() - ip()) != 0xffff) return false;
  return message_sum() == 0xffff;
}

void IpFrame::fill_checksums() const {
  const auto fill = [](std::uint8_t* field, const auto& sum) {
    store<std::uint16_t>(field, 0);
    const std::uint16_t checksum = ~sum();
    store<std::uint16_t>(field, checksum == 0 ? 0xffff : checksum);  // To UDP, 0 means none.
  };
  if (version_ == 4) {
    fill(ip() + kIpv4ChecksumAt, [&] { return rte_raw_cksum(ip(), message_.data() - ip()); });
  }
  fill(&message_[protocol() == IPPROTO_UDP ? kUdpChecksumAt : 2], [&] { return message_sum(); });
}

void IpFrame::turn_around(const rte_ether_addr& own_mac) const {
  const auto swap_halves = [](ByteSpan both) {
    const auto middle = both.begin() + static_cast<std::ptrdiff_t>(both.size() / 2);
    std::swap_ranges(both.begin(), middle, middle);
  };
  store(frame_, load<rte_ether_addr>(frame_ + RTE_ETHER_ADDR_LEN));
  store(frame_ + RTE_ETHER_ADDR_LEN, own_mac);
  swap_halves(addresses());
  if (protocol() == IPPROTO_UDP) swap_halves(message_.first(4));
}

}  // namespace ibpmd::app
