// Ethernet frames that carry IPv4 or IPv6: writing, reading, and sending them back.
#pragma once

#include <rte_ether.h>

#include <array>
#include <optional>
#include <string>

#include "ibpmd/base/bytes.hpp"

namespace ibpmd::app {

struct Ip {
  std::uint8_t version = 4;
  std::array<std::uint8_t, 16> bytes{};  // IPv4 uses the first four.

  // Fails with a message that names `what`.
  [[nodiscard]] static Ip parse(const std::string& text, std::string_view what);

  [[nodiscard]] std::size_t size() const { return version == 4 ? 4 : 16; }
  [[nodiscard]] bool is_multicast() const {
    return version == 4 ? bytes[0] >> 4 == 0xe : bytes[0] == 0xff;
  }
  bool operator==(const Ip&) const = default;
};

[[nodiscard]] std::string to_string(const Ip& ip);
[[nodiscard]] std::string to_string(const rte_ether_addr& mac);

[[nodiscard]] unsigned common_prefix_bits(const Ip& one, const Ip& other);

// The group's MAC for a multicast address. For any other, one that no port has: net_ib then
// resolves the IP address itself, and a promiscuous Ethernet peer takes the frame.
[[nodiscard]] rte_ether_addr default_mac_for(const Ip& destination);

struct Endpoints {
  rte_ether_addr source_mac{};
  rte_ether_addr destination_mac{};
  Ip source;
  Ip destination;
};

inline constexpr std::size_t kUdpHeaderSize = 8;
inline constexpr std::size_t kUdpChecksumAt = 6;

// Where the UDP or ICMP header starts in a frame that make_frame() built.
[[nodiscard]] constexpr std::size_t transport_offset(std::uint8_t ip_version) {
  return RTE_ETHER_HDR_LEN + (ip_version == 4 ? 20 : 40);
}

// `message` is UDP, ICMP or ICMPv6, with its header. Its checksum is filled in.
[[nodiscard]] Bytes make_frame(const Endpoints& ends, std::uint8_t protocol, ByteView message);
[[nodiscard]] Bytes make_udp_frame(const Endpoints& ends, std::uint16_t source_port,
                                   std::uint16_t destination_port, ByteView payload);

// A whole, unfragmented IP packet whose lengths agree with its frame's.
class IpFrame {
 public:
  [[nodiscard]] static std::optional<IpFrame> parse(ByteSpan frame);

  [[nodiscard]] std::uint8_t version() const { return version_; }
  [[nodiscard]] std::uint8_t protocol() const { return ip()[version_ == 4 ? 9 : 6]; }
  [[nodiscard]] std::uint8_t hop_limit() const { return ip()[version_ == 4 ? 8 : 7]; }
  [[nodiscard]] Endpoints endpoints() const;
  // What follows the IP header: at least the eight bytes of a UDP or ICMP header.
  [[nodiscard]] ByteSpan message() const { return message_; }

  [[nodiscard]] bool checksums_hold() const;
  void fill_checksums() const;

  // Swaps the addresses, and UDP's ports, which leaves every checksum right.
  void turn_around(const rte_ether_addr& own_mac) const;

 private:
  IpFrame(std::uint8_t* frame, std::uint8_t version, ByteSpan message)
      : frame_{frame}, message_{message}, version_{version} {}

  [[nodiscard]] std::uint8_t* ip() const { return frame_ + RTE_ETHER_HDR_LEN; }
  [[nodiscard]] ByteSpan addresses() const {
    return version_ == 4 ? ByteSpan{ip() + 12, 8} : ByteSpan{ip() + 8, 32};
  }
  [[nodiscard]] std::uint16_t message_sum() const;

  std::uint8_t* frame_;
  ByteSpan message_;
  std::uint8_t version_;
};

}  // namespace ibpmd::app
