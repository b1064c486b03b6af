// A checked view of an IP packet, and the Internet checksum.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "ibpmd/ipoib/drop.hpp"
#include "ibpmd/ipoib/wire/address.hpp"
#include "ibpmd/ipoib/wire/headers.hpp"

namespace ibpmd::ipoib {

// Unless told how much is contiguous, its methods read the header and at most 8 bytes more.
struct IpPacket {
  const std::uint8_t* data = nullptr;
  std::uint32_t length = 0;  // As its header says.
  std::uint32_t header_size = 0;
  Family family{};
  std::uint8_t protocol = 0;

  // Says what is wrong, if the `available` bytes are no such packet.
  [[nodiscard]] std::optional<Drop> parse(EtherType type, const std::uint8_t* bytes,
                                          std::size_t available) noexcept {
    data = bytes;
    if (type == EtherType::ipv4) {
      if (available < kIpv4HeaderSize) return Drop::too_short;
      family = Family::ipv4;
      header_size = (data[0] & 0xfU) * 4;
      length = load_be<std::uint16_t>(data + kIpv4LengthAt);
      protocol = data[kIpv4ProtocolAt];
      if (data[0] >> 4 != 4 || header_size < kIpv4HeaderSize) return Drop::malformed;
    } else if (type == EtherType::ipv6) {
      if (available < kIpv6HeaderSize) return Drop::too_short;
      family = Family::ipv6;
      header_size = kIpv6HeaderSize;
      length = header_size + load_be<std::uint16_t>(data + kIpv6LengthAt);
      protocol = data[kIpv6ProtocolAt];
      if (data[0] >> 4 != 6) return Drop::malformed;
    } else {
      return Drop::ether_type;
    }
    if (length < header_size || length > available) return Drop::malformed;
    return std::nullopt;
  }

  [[nodiscard]] bool is_ipv4() const noexcept { return family == Family::ipv4; }
  [[nodiscard]] EtherType type() const noexcept {
    return is_ipv4() ? EtherType::ipv4 : EtherType::ipv6;
  }
  [[nodiscard]] IpAddress source() const noexcept {
    return IpAddress::read(family, data + (is_ipv4() ? kIpv4SourceAt : kIpv6SourceAt));
  }
  [[nodiscard]] IpAddress destination() const noexcept {
    return IpAddress::read(family, data + (is_ipv4() ? kIpv4DestinationAt : kIpv6DestinationAt));
  }
  [[nodiscard]] ByteView bytes() const noexcept { return {data, length}; }
  [[nodiscard]] ByteView payload() const noexcept { return bytes().subspan(header_size); }

  [[nodiscard]] bool is_icmpv6() const noexcept {
    return !is_ipv4() && protocol == kIcmpv6 && length > header_size;
  }
  [[nodiscard]] bool is_nd() const noexcept { return is_icmpv6() && is_nd_type(data[header_size]); }
  // The same packet, with the extension headers that may stand before ND counted as its header, as
  // far as they lie in the first `contiguous` bytes. Ask the result whether it is_nd().
  [[nodiscard]] IpPacket past_extensions(std::uint32_t contiguous = UINT32_MAX) const noexcept {
    IpPacket rest = *this;
    const std::uint32_t end = std::min(length, contiguous);
    while (rest.may_hide_nd() && rest.header_size + kIpv6ExtensionUnit < end) {
      const std::uint8_t* const extension = data + rest.header_size;
      const std::uint32_t next = rest.header_size + (extension[1] + 1U) * kIpv6ExtensionUnit;
      if (rest.protocol == kRouting && extension[kSegmentsLeftAt] != 0) {
        rest.protocol = kNoNextHeader;  // It is on its way to another link.
      } else if (next < end) {
        rest.protocol = extension[0];
        rest.header_size = next;
      } else {
        break;
      }
    }
    return rest;
  }
  [[nodiscard]] bool may_hide_nd() const noexcept {
    return !is_ipv4() && is_ipv6_extension(protocol) && data[kIpv6HopLimitAt] == kNdHopLimit;
  }
  // Unfragmented UDP over IPv4.
  [[nodiscard]] bool is_udp_to(std::uint16_t port) const noexcept {
    return is_ipv4() && protocol == kUdp && length >= header_size + kUdpHeaderSize &&
           (load_be<std::uint16_t>(data + kIpv4FragmentAt) & 0x3fffU) == 0 &&
           holds_be16(data + header_size + kUdpDestinationAt, port);
  }
};

// The ones' complement sum of `bytes` and `start`.
[[nodiscard]] inline std::uint16_t sum_of(ByteView bytes, std::uint64_t start = 0) noexcept {
  for (std::size_t at = 0; at < bytes.size(); ++at) start += bytes[at] << (at % 2 == 0 ? 8 : 0);
  while (start >> 16 != 0) start = (start & 0xffff) + (start >> 16);
  return static_cast<std::uint16_t>(start);
}

// What UDP or ICMPv6 must hold if its field is zero now; zero if the field is right.
[[nodiscard]] inline std::uint16_t transport_checksum(const IpPacket& packet) noexcept {
  const ByteView addresses = packet.is_ipv4() ? packet.bytes().subspan(kIpv4SourceAt, 8)
                                              : packet.bytes().subspan(kIpv6SourceAt, 32);
  const ByteView payload = packet.payload();
  return ~sum_of(payload, sum_of(addresses, packet.protocol + payload.size()));
}

}  // namespace ibpmd::ipoib
