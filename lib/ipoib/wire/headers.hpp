// Sizes, offsets and numbers of the headers that translation reads.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ibpmd/ib/types.hpp"

namespace ibpmd::ipoib {

enum class EtherType : std::uint16_t { ipv4 = 0x0800, arp = 0x0806, ipv6 = 0x86dd };

inline constexpr std::uint32_t kEthernetHeaderSize = 14;
inline constexpr std::uint32_t kEtherTypeAt = 12;
// The EtherType and two zero bytes.
inline constexpr std::uint32_t kIpoibHeaderSize = 4;
// A received frame starts this many bytes before its IPoIB header did.
inline constexpr std::uint32_t kFrameLead = kEthernetHeaderSize - kIpoibHeaderSize;

// The longest IP packet that an InfiniBand MTU carries.
[[nodiscard]] constexpr std::uint32_t ip_mtu(Mtu mtu) noexcept {
  return bytes_in(mtu) == 0 ? 0 : bytes_in(mtu) - kIpoibHeaderSize;
}
inline constexpr std::uint32_t kLongestPayload = ip_mtu(Mtu::k4096);

inline constexpr std::uint32_t kGrhSourceAt = 8;
inline constexpr std::uint32_t kGrhDestinationAt = 24;

inline constexpr std::uint32_t kIpv4HeaderSize = 20;
inline constexpr std::uint8_t kIpv4WithoutOptions = 0x45;
inline constexpr std::uint32_t kIpv4LengthAt = 2;
inline constexpr std::uint32_t kIpv4FragmentAt = 6;
inline constexpr std::uint32_t kIpv4ProtocolAt = 9;
inline constexpr std::uint32_t kIpv4ChecksumAt = 10;
inline constexpr std::uint32_t kIpv4SourceAt = 12;
inline constexpr std::uint32_t kIpv4DestinationAt = 16;

inline constexpr std::uint32_t kIpv6HeaderSize = 40;
inline constexpr std::uint32_t kIpv6LengthAt = 4;
inline constexpr std::uint32_t kIpv6ProtocolAt = 6;
inline constexpr std::uint32_t kIpv6HopLimitAt = 7;
inline constexpr std::uint32_t kIpv6SourceAt = 8;
inline constexpr std::uint32_t kIpv6DestinationAt = 24;

inline constexpr std::uint8_t kHopByHop = 0;
inline constexpr std::uint8_t kIgmp = 2;
inline constexpr std::uint8_t kTcp = 6;
inline constexpr std::uint8_t kUdp = 17;
inline constexpr std::uint8_t kRouting = 43;
inline constexpr std::uint8_t kIcmpv6 = 58;
inline constexpr std::uint8_t kNoNextHeader = 59;
inline constexpr std::uint8_t kDestinationOptions = 60;

// Those that ND can follow. It is never fragmented (RFC 6980), and IPsec forbids changing it.
[[nodiscard]] constexpr bool is_ipv6_extension(unsigned protocol) noexcept {
  return protocol == kHopByHop || protocol == kRouting || protocol == kDestinationOptions;
}
inline constexpr std::uint32_t kIpv6ExtensionUnit = 8;
inline constexpr std::uint32_t kSegmentsLeftAt = 3;  // In a routing header.
inline constexpr std::uint8_t kNdHopLimit = 255;

inline constexpr std::uint32_t kUdpHeaderSize = 8;
inline constexpr std::uint32_t kUdpDestinationAt = 2;
inline constexpr std::uint16_t kDhcpServerPort = 67;
inline constexpr std::uint16_t kDhcpClientPort = 68;

// Hardware types, in ARP and DHCP.
inline constexpr std::uint8_t kEthernetHardware = 1;
inline constexpr std::uint8_t kInfinibandHardware = 32;

enum class NdType : std::uint8_t {
  router_solicitation = 133,
  router_advertisement,
  solicitation,
  advertisement,
  redirect,
};

[[nodiscard]] constexpr bool is_nd_type(std::uint8_t type) noexcept {
  return type >= raw(NdType::router_solicitation) && type <= raw(NdType::redirect);
}

// Compares without swapping bytes at run time.
[[nodiscard]] inline bool holds_be16(const std::uint8_t* at, std::uint16_t value) noexcept {
  return load<std::uint16_t>(at) == big_endian(value);
}

}  // namespace ibpmd::ipoib
