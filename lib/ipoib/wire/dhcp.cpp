#include "ibpmd/ipoib/wire/dhcp.hpp"

#include <algorithm>

namespace ibpmd::ipoib {
namespace {

// From the start of the UDP header.
constexpr std::size_t kUdpLengthAt = 4;
constexpr std::size_t kUdpChecksumAt = 6;
constexpr std::size_t kBootOperationAt = kUdpHeaderSize;
constexpr std::size_t kBootHardwareTypeAt = kUdpHeaderSize + 1;
constexpr std::size_t kBootHardwareLengthAt = kUdpHeaderSize + 2;
constexpr std::size_t kBootTransactionAt = kUdpHeaderSize + 4;
constexpr std::size_t kBootFlagsAt = kUdpHeaderSize + 10;
constexpr std::size_t kBootClientIpAt = kUdpHeaderSize + 12;
constexpr std::size_t kBootRelayAt = kUdpHeaderSize + 24;
constexpr std::size_t kBootHardwareAt = kUdpHeaderSize + 28;
constexpr std::size_t kBootCookieAt = kUdpHeaderSize + 236;
constexpr std::size_t kBootOptionsAt = kUdpHeaderSize + 240;
constexpr std::size_t kBootShortest = kUdpHeaderSize + 300;

constexpr std::size_t kBootHardwareSize = 16;
constexpr std::uint8_t kBootRequest = 1;
constexpr std::uint8_t kBootReply = 2;
constexpr std::uint8_t kBootBroadcast = 0x80;
constexpr std::uint32_t kDhcpCookie = 0x63825363;
constexpr std::uint8_t kDhcpPad = 0;
constexpr std::uint8_t kDhcpClientId = 61;
constexpr std::uint8_t kDhcpEnd = 255;
constexpr std::uint8_t kIaidAndDuid = 255;

using ClientIdOption = std::array<std::uint8_t, 22>;
constexpr std::size_t kClientDuidAt = 7;

// RFC 4361, in the 20 bytes that IPoIB hosts use by convention: a DUID of Mellanox's enterprise
// number that ends in eight bytes of identity. The open-source Windows driver drops any other
// length, and keeps only those eight. Here they are the client's MAC and the port's id, and the
// IAID names the partition. So the identifier holds through a reset, and through a bond's failover.
ClientIdOption client_id_option(Mac client, const Config& config) noexcept {
  constexpr std::uint16_t kEnterpriseDuid = 2;
  constexpr std::uint32_t kMellanox = 713;
  ClientIdOption option{kDhcpClientId, 20, kIaidAndDuid};
  store_be<std::uint16_t>(&option[3], partition_of(config.pkey));
  store_be<std::uint16_t>(&option[kClientDuidAt], kEnterpriseDuid);
  store_be<std::uint32_t>(&option[kClientDuidAt + 2], kMellanox);
  store_mac(&option[14], client);
  option.back() = config.id;
  return option;
}

// Whatever its IAID, which that Windows driver does not keep.
bool is_same_client(ByteView option, const ClientIdOption& ours) noexcept {
  return option.size() == ours.size() && option[0] == kDhcpClientId &&
         std::equal(ours.begin() + kClientDuidAt, ours.end(), option.begin() + kClientDuidAt);
}

bool is_dhcp(ByteView udp, std::uint8_t operation) noexcept {
  return udp.size() >= kBootOptionsAt && udp[kBootOperationAt] == operation &&
         load_be<std::uint32_t>(&udp[kBootCookieAt]) == kDhcpCookie;
}

// Visits each whole option, with its code and length bytes.
template <class Span, class Visit>
void for_each_dhcp_option(Span udp, Visit visit) {
  for (std::size_t at = kBootOptionsAt; at + 1 < udp.size() && udp[at] != kDhcpEnd;) {
    const std::size_t size = udp[at] == kDhcpPad ? 1 : 2 + udp[at + 1];
    if (size > udp.size() - at) return;
    if (size > 1) visit(udp.subspan(at, size));
    at += size;
  }
}

// To UDP, zero means that there is no checksum.
void store_udp_checksum(std::uint8_t* udp, std::uint16_t checksum) noexcept {
  store_be<std::uint16_t>(udp + kUdpChecksumAt, checksum == 0 ? 0xffff : checksum);
}

void seal_udp(Bytes& packet, std::uint32_t header_size) {
  const auto length = static_cast<std::uint32_t>(packet.size());
  store_be<std::uint16_t>(&packet[kIpv4LengthAt], length);
  store_be<std::uint16_t>(&packet[kIpv4ChecksumAt], 0);
  store_be<std::uint16_t>(&packet[kIpv4ChecksumAt], ~sum_of({packet.data(), header_size}));
  std::uint8_t* const udp = &packet[header_size];
  store_be<std::uint16_t>(udp + kUdpLengthAt, length - header_size);
  store_be<std::uint16_t>(udp + kUdpChecksumAt, 0);
  store_udp_checksum(udp,
                     transport_checksum({packet.data(), length, header_size, Family::ipv4, kUdp}));
}

}  // namespace

std::optional<DhcpRequest> dhcp_to_infiniband(const IpPacket& packet, const Config& config) {
  if (!packet.is_udp_to(kDhcpServerPort)) return std::nullopt;
  const ByteView old = packet.payload();
  if (!is_dhcp(old, kBootRequest) || old[kBootHardwareTypeAt] != kEthernetHardware ||
      load<std::uint32_t>(&old[kBootRelayAt]) != 0) {
    return std::nullopt;
  }
  DhcpRequest request{Bytes(packet.data, old.data() + kBootOptionsAt),
                      load_be<std::uint32_t>(&old[kBootTransactionAt]),
                      load_mac(&old[kBootHardwareAt])};
  Bytes& bytes = request.packet;
  std::uint8_t* const udp = &bytes[packet.header_size];
  udp[kBootHardwareTypeAt] = kInfinibandHardware;
  udp[kBootHardwareLengthAt] = 0;
  std::fill_n(udp + kBootHardwareAt, kBootHardwareSize, 0);
  // With neither an IP nor a hardware address to reply to, the server must broadcast.
  if (load<std::uint32_t>(udp + kBootClientIpAt) == 0) udp[kBootFlagsAt] |= kBootBroadcast;

  bool identified = false;
  const auto append = [&](ByteView option) {
    for (const std::uint8_t byte : option) bytes.push_back(byte);
  };
  for_each_dhcp_option(old, [&](ByteView option) {
    if (option[0] == kDhcpClientId) {
      if (option.size() < 3 || option[2] != kIaidAndDuid) return;
      identified = true;
    }
    append(option);
  });
  if (!identified) append(client_id_option(request.client, config));
  bytes.push_back(kDhcpEnd);
  bytes.resize(std::max(bytes.size(), packet.header_size + kBootShortest));
  seal_udp(bytes, packet.header_size);
  return request;
}

std::optional<std::uint32_t> dhcp_reply_transaction(ByteView udp) noexcept {
  if (!is_dhcp(udp, kBootReply)) return std::nullopt;
  return load_be<std::uint32_t>(&udp[kBootTransactionAt]);
}

void dhcp_to_ethernet(ByteSpan udp, Mac client, const Config& config) noexcept {
  const std::uint16_t sum_before = sum_of(udp);
  udp[kBootHardwareTypeAt] = kEthernetHardware;
  udp[kBootHardwareLengthAt] = kMacSize;
  std::fill_n(&udp[kBootHardwareAt], kBootHardwareSize, 0);
  store_mac(&udp[kBootHardwareAt], client);
  // A client discards a reply that echoes an identifier which it never sent (RFC 6842).
  const ClientIdOption ours = client_id_option(client, config);
  for_each_dhcp_option(udp, [&](ByteSpan option) {
    if (is_same_client(option, ours)) std::ranges::fill(option, kDhcpPad);
  });
  // Adjusted, not recomputed: the rest may be in other segments, and a wrong sum must stay wrong.
  const auto checksum = load_be<std::uint16_t>(&udp[kUdpChecksumAt]);
  if (checksum == 0) return;
  store_udp_checksum(udp.data(), ~sum_of(udp, (checksum ^ 0xffffU) + (sum_before ^ 0xffffU)));
}

}  // namespace ibpmd::ipoib
