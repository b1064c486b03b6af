// Packets for the tests, built and read without the library's own formats.
#pragma once

#include <initializer_list>
#include <string_view>

#include "ibpmd/ipoib/wire/address.hpp"

namespace ibpmd::ipoib::test {

inline constexpr std::uint16_t kIp4 = 0x0800;
inline constexpr std::uint16_t kArp = 0x0806;
inline constexpr std::uint16_t kIp6 = 0x86dd;
inline constexpr std::uint8_t kNs = 135;
inline constexpr std::uint8_t kNa = 136;

IpAddress ip(std::string_view text);
Bytes hex(std::string_view digits);
Bytes cat(std::initializer_list<Bytes> parts);
Bytes slice(const Bytes& bytes, std::size_t from, std::size_t count = SIZE_MAX);
Bytes be16(unsigned value);
Bytes be32(std::uint32_t value);
Bytes bytes_of(Mac mac);
Bytes bytes_of(const IpAddress& address);
Bytes bytes_of(const LinkAddress& address, std::uint8_t flags = 0);

Bytes ethernet(Mac destination, Mac source, std::uint16_t type, const Bytes& payload);
// Of the packet's own IP version.
Bytes ethernet(Mac destination, Mac source, const Bytes& ip_packet);
std::uint16_t type_of(const Bytes& ip_packet);

// These fill in the lengths and the checksums of IPv4, UDP and ICMPv6.
Bytes ip_packet(const IpAddress& source, const IpAddress& destination, std::uint8_t protocol,
                Bytes payload);
Bytes udp(const IpAddress& source, const IpAddress& destination, const Bytes& data = Bytes(18),
          unsigned port = 9);
// Puts an extension header of `units` times 8 bytes first. It holds only zeros.
Bytes with_extension(const Bytes& ipv6_packet, std::uint8_t type, std::size_t units = 1);
bool checksums_hold(const Bytes& ip_packet);

// Ethernet's or InfiniBand's, by the length of the hardware addresses.
Bytes arp(unsigned operation, const Bytes& sender_hardware, const IpAddress& sender,
          const IpAddress& target, Bytes target_hardware = {});
Bytes nd_option(std::uint8_t type, const Bytes& hardware);
Bytes nd(std::uint8_t type, std::uint8_t flags, const IpAddress& source,
         const IpAddress& destination, const IpAddress& target, const Bytes& options = {});
Bytes bootp(std::uint8_t operation, std::uint8_t hardware_type, const Bytes& hardware,
            std::uint32_t transaction, const Bytes& options, std::uint32_t client_ip = 0);

}  // namespace ibpmd::ipoib::test
