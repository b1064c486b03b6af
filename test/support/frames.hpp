// Numbered, checksummed UDP frames, made and checked without the product's own code.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace ibpmd::test {

using Frame = std::vector<std::uint8_t>;
using Mac = std::array<std::uint8_t, 6>;

inline constexpr Mac kBroadcastMac = {0xff, 0xff, 0xff, 0xff, 0xff, 0xff};
// To a MAC address that it did not make up, net_ib sends by the IP destination.
inline constexpr Mac kAnyMac = {0x02, 0, 0, 0, 0, 0};

// The MAC address that net_ib gives an IPv4 neighbour.
Mac neighbour_mac(const std::string& ipv4);

struct Flow {
  std::string from;  // IPv4 or IPv6.
  std::string to;
  Mac from_mac = {0x02, 0, 0, 0, 0, 1};
  Mac to_mac = kAnyMac;
  std::uint16_t from_port = 9;
  std::uint16_t to_port = 9;
};

// A frame of `size` bytes, whose payload is `sequence` and a pattern that depends on it. It is
// longer where the headers and the number need more: 46 bytes for IPv4, 66 for IPv6.
Frame udp_frame(const Flow& flow, std::uint32_t sequence, std::size_t size = 64);

// `count` of those, numbered from `first`.
std::vector<Frame> udp_frames(const Flow& flow, std::uint32_t count, std::size_t size = 64,
                              std::uint32_t first = 0);

// The number of such a frame, if its lengths, checksums and pattern are right. MACs may differ.
std::optional<std::uint32_t> intact_sequence(std::span<const std::uint8_t> frame);

// Whether it is IPv4 or IPv6 that carries UDP, intact or not. ARP and ND reach applications too.
bool is_udp(std::span<const std::uint8_t> frame);

}  // namespace ibpmd::test
