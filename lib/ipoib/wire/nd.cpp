#include "ibpmd/ipoib/wire/nd.hpp"

#include <cstring>

#include "ibpmd/ipoib/wire/steering.hpp"

namespace ibpmd::ipoib {
namespace {

// From the ICMPv6 header.
constexpr std::uint32_t kNdCodeAt = 1;
constexpr std::uint32_t kNdChecksumAt = 2;
constexpr std::uint32_t kNdFlagsAt = 4;
constexpr std::uint32_t kNdTargetAt = 8;
constexpr std::uint8_t kSourceOption = 1;
constexpr std::uint8_t kTargetOption = 2;
constexpr std::uint8_t kExperimentalOption = 253;  // RFC 4727.
constexpr std::uint32_t kOptionHeader = 2;
constexpr std::uint32_t kOptionUnit = 8;
constexpr std::uint32_t kEthernetOptionSize = 8;
constexpr std::uint32_t kIpoibOptionSize = 24;
constexpr std::uint32_t kIpoibOptionPadded = 4;  // Type, length and two zero bytes.

std::uint32_t size_before_options(NdType type) noexcept {
  switch (type) {
    case NdType::router_solicitation:
      return 8;
    case NdType::router_advertisement:
      return 16;
    case NdType::redirect:
      return 40;
    default:
      return 24;
  }
}

std::uint8_t option_for(NdType type) noexcept {
  return type == NdType::advertisement || type == NdType::redirect ? kTargetOption : kSourceOption;
}

bool is_link_option(std::uint8_t type) noexcept {
  return type == kSourceOption || type == kTargetOption;
}

bool is_steering_option(ByteView option) noexcept {
  return option[0] == kExperimentalOption && Steering::is_at(option.subspan(kOptionHeader));
}

// Sets the length and the checksum.
void seal_nd(std::uint8_t* packet, std::uint32_t header_size, std::uint32_t length) noexcept {
  store_be<std::uint16_t>(packet + kIpv6LengthAt, length - kIpv6HeaderSize);
  store_be<std::uint16_t>(packet + header_size + kNdChecksumAt, 0);
  const IpPacket view{packet, length, header_size, Family::ipv6, kIcmpv6};
  store_be<std::uint16_t>(packet + header_size + kNdChecksumAt, transport_checksum(view));
}

// `to` may be the message's own bytes, if `option` is no longer than the one that it replaces.
std::uint32_t replace_option(const NdMessage& message, ByteView option, std::uint8_t* to) noexcept {
  const std::uint8_t* const from = message.packet.data;
  std::uint32_t length = message.packet.header_size + size_before_options(message.type);
  std::memmove(to, from, length);
  for (std::uint32_t at = length; at < message.packet.length;) {
    const std::uint32_t size = from[at + 1] * kOptionUnit;
    ByteView kept{from + at,
                  is_link_option(from[at]) || is_steering_option({from + at, size}) ? 0 : size};
    if (at == message.option_at && !option.empty()) kept = option;
    std::memmove(to + length, kept.data(), kept.size());
    length += kept.size();
    at += size;
  }
  seal_nd(to, message.packet.header_size, length);
  return length;
}

std::array<std::uint8_t, kIpoibOptionSize> ipoib_option(NdType type, const LinkAddress& address) {
  std::array<std::uint8_t, kIpoibOptionSize> option{option_for(type),
                                                    kIpoibOptionSize / kOptionUnit};
  address.write(&option[kIpoibOptionPadded]);
  return option;
}

}  // namespace

std::optional<NdMessage> NdMessage::parse(const IpPacket& packet, Medium medium) noexcept {
  const std::uint8_t* const data = packet.data;
  const std::uint8_t* const icmp = data + packet.header_size;
  NdMessage message;
  message.packet = packet;
  message.type = NdType{icmp[0]};
  const std::uint32_t start = packet.header_size + size_before_options(message.type);
  if (packet.length < start || packet.length % kOptionUnit != 0 || icmp[kNdCodeAt] != 0 ||
      data[kIpv6HopLimitAt] != kNdHopLimit || transport_checksum(packet) != 0) {
    return std::nullopt;
  }
  const std::uint32_t wanted = medium == Medium::ethernet ? kEthernetOptionSize : kIpoibOptionSize;
  for (std::uint32_t at = start; at < packet.length;) {
    const std::uint32_t size = data[at + 1] * kOptionUnit;
    if (size == 0 || size > packet.length - at) return std::nullopt;
    if (is_link_option(data[at]) && size != wanted) return std::nullopt;
    if (data[at] == option_for(message.type) && message.option_at == 0) message.option_at = at;
    if (const ByteView option{data + at, size}; is_steering_option(option)) {
      message.steering = option.subspan(kOptionHeader);
    }
    at += size;
  }
  if (message.type == NdType::advertisement) message.flags = icmp[kNdFlagsAt];
  if (message.type >= NdType::solicitation) {
    message.target = load<IpAddress>(icmp + kNdTargetAt);
    if (message.target.is_ipv4() || !message.target.is_unicast()) return std::nullopt;
  }
  const IpAddress source = packet.source();
  message.subject = option_for(message.type) == kTargetOption ? message.target : source;
  if (source.is_ipv4() || source.is_multicast() || packet.destination().is_ipv4() ||
      (message.option_at != 0 && message.subject.is_unspecified())) {
    return std::nullopt;
  }
  return message;
}

std::optional<Mac> NdMessage::mac() const noexcept {
  if (option_at == 0) return std::nullopt;
  return load_mac(packet.data + option_at + 2);
}

std::optional<LinkAddress> NdMessage::link_address() const noexcept {
  if (option_at == 0) return std::nullopt;
  return LinkAddress::read(packet.data + option_at + kIpoibOptionPadded);
}

std::uint32_t nd_to_ethernet(const NdMessage& message, std::uint8_t* packet, Mac mac) noexcept {
  std::array<std::uint8_t, kEthernetOptionSize> option{option_for(message.type), 1};
  store_mac(&option[2], mac);
  return replace_option(message, option, packet);
}

Bytes nd_to_infiniband(const NdMessage& message, const std::optional<LinkAddress>& address) {
  Bytes packet(message.packet.length + kIpoibOptionSize);
  const auto option = ipoib_option(message.type, address.value_or(LinkAddress{}));
  packet.resize(replace_option(message, address ? ByteView{option} : ByteView{}, packet.data()));
  return packet;
}

void add_steering_option(Bytes& packet, ByteView steering, std::size_t limit) {
  const std::size_t at = packet.size();
  const std::size_t units = (kOptionHeader + steering.size() + kOptionUnit - 1) / kOptionUnit;
  IpPacket view;
  if (steering.empty() || at + units * kOptionUnit > limit ||
      view.parse(EtherType::ipv6, packet.data(), at)) {
    return;
  }
  const std::uint32_t header_size = view.past_extensions().header_size;
  packet.resize(at + units * kOptionUnit);
  packet[at] = kExperimentalOption;
  packet[at + 1] = static_cast<std::uint8_t>(units);
  std::ranges::copy(steering, &packet[at + kOptionHeader]);
  seal_nd(packet.data(), header_size, packet.size());
}

Bytes make_nd(NdType type, std::uint8_t flags, const IpAddress& source,
              const IpAddress& destination, const IpAddress& target, const LinkAddress& own) {
  Bytes packet(kIpv6HeaderSize + size_before_options(type) + kIpoibOptionSize);
  std::uint8_t* const icmp = &packet[kIpv6HeaderSize];
  packet[0] = 6 << 4;
  packet[kIpv6ProtocolAt] = kIcmpv6;
  packet[kIpv6HopLimitAt] = kNdHopLimit;
  store(&packet[kIpv6SourceAt], source);
  store(&packet[kIpv6DestinationAt], destination);
  icmp[0] = raw(type);
  icmp[kNdFlagsAt] = flags;
  store(icmp + kNdTargetAt, target);
  store(icmp + size_before_options(type), ipoib_option(type, own));
  seal_nd(packet.data(), kIpv6HeaderSize, packet.size());
  return packet;
}

}  // namespace ibpmd::ipoib
