// What FastPath does with a frame that is not plain unicast to a neighbour in use.
#include <algorithm>

#include "ibpmd/ipoib/fast/fast_path.hpp"
#include "ibpmd/ipoib/partition.hpp"
#include "ibpmd/ipoib/wire/packet.hpp"
#include "ibpmd/ipoib/wire/reports.hpp"

namespace ibpmd::ipoib {
namespace {

constexpr Outbound kException{};
constexpr Outbound kWaitForAnswer{.verdict = Outbound::Verdict::wait};
constexpr Outbound kWaitForSa{.verdict = Outbound::Verdict::wait, .heard = true};

Outbound dropped(Drop reason) noexcept { return {{}, 0, {}, Outbound::Verdict::drop, reason}; }

Outbound sent_by(std::uint64_t route, std::uint32_t limit, const IpPacket& packet) noexcept {
  if (packet.length > limit) return dropped(Drop::over_path_mtu);
  return {Route{route}, packet.length, packet.type(), Outbound::Verdict::send};
}

Outbound to_neighbour(std::uint64_t route, std::uint32_t limit, const IpPacket& packet) noexcept {
  if (limit == FastPath::kPathPending) return kWaitForSa;
  return limit == FastPath::kPathRefused ? kWaitForAnswer : sent_by(route, limit, packet);
}

// A route that has no slot to go in would be waited for in vain, so the service sends instead.
template <class Table>
Outbound unless_crowded(const Table& table, std::uint64_t key, const Outbound& wait) noexcept {
  return table.place_for(key) ? wait : kException;
}

}  // namespace

Outbound FastPath::outbound_in_full(const std::uint8_t* frame,
                                    std::uint32_t length) const noexcept {
  if (length < kEthernetHeaderSize) return dropped(Drop::too_short);
  const EtherType type{load_be<std::uint16_t>(frame + kEtherTypeAt)};
  const std::uint32_t available = length - kEthernetHeaderSize;
  const std::uint8_t* const ip = frame + kEthernetHeaderSize;
  const Mac destination = load_mac(frame);
  // A shortcut for all that testpmd and l2fwd send: plain IPv4, with a MAC that names nobody.
  if (Route route{}; available - kShortestPlain <= kLongestPayload - kShortestPlain &&
                     is_plain_ipv4(frame + kEtherTypeAt, ip, available, kDhcpServerPort) &&
                     route_by_address(frame, available, route)) {
    return {route, available, type, Outbound::Verdict::send};
  }

  IpPacket packet;
  if (type != EtherType::arp) {
    if (const auto fault = packet.parse(type, ip, available)) {
      return dropped(*fault);
    }
  }
  if (available > kLongestPayload) return dropped(Drop::over_path_mtu);
  if (link_up_.get() == 0) return dropped(Drop::link_down);
  if (const std::uint32_t limit = loopback_limit_.get(); limit != 0) {
    if (limit == kPathRefused) return dropped(Drop::link_down);
    if (type == EtherType::arp) return dropped(Drop::ether_type);
    return sent_by(loopback_route_.get(), limit, packet);
  }
  if (type == EtherType::arp || packet.is_udp_to(kDhcpServerPort)) return kException;
  const IpPacket inner = packet.past_extensions(kOutboundPeek - kEthernetHeaderSize);
  if (inner.is_nd() || inner.may_hide_nd()) return kException;
  if (is_multicast(destination)) return to_group(load_mac(frame + kMacSize), packet);
  if (destination == own_mac()) return dropped(Drop::reflected);

  Mac named = destination;
  if (is_stranger(destination, config_.pkey)) {
    const Mac peer = peer_at(packet.family, static_cast<Lid>(raw(destination)));
    if (peer != kNoMac) named = peer;
  }
  if (is_ipv4_neighbour(named) || is_ipv6_neighbour(named) || is_stranger(named, config_.pkey)) {
    if (const auto entry = routes_.find(raw(named))) {
      return to_neighbour(entry->value, entry->limit, packet);
    }
    if (is_ipv4_neighbour(named)) return unless_crowded(routes_, raw(named), kWaitForAnswer);
  }
  const IpAddress hop = next_hop(packet);
  if (const auto entry = find_neighbour(hop, true)) {
    return to_neighbour(entry->value, entry->limit, packet);
  }
  if (is_for_group(packet)) return to_group(load_mac(frame + kMacSize), packet);
  if (is_ipv6_neighbour(named) && !routes_.place_for(raw(named))) return kException;
  return unless_crowded(routes_, raw(partition_.mac_of(hop)), kWaitForAnswer);
}

Outbound FastPath::to_group(Mac source, const IpPacket& packet) const noexcept {
  if (is_multicast(source) || is_stranger(source, config_.pkey)) return dropped(Drop::reflected);
  const bool made_up = is_ipv4_neighbour(source) || is_ipv6_neighbour(source);
  if (made_up && knows(source)) return dropped(Drop::reflected);
  if (may_be_report(packet)) return kException;

  const std::uint64_t key = key_of(mgid_of(packet.destination(), config_.pkey));
  const auto entry = groups_.find(key);
  if (!entry) return unless_crowded(groups_, key, kWaitForSa);
  // Only the Interface can tell which partition such a frame came from.
  if (made_up && source != own_mac()) return kException;
  if (entry->limit == 0) return dropped(static_cast<Drop>(entry->value));
  return sent_by(entry->value, entry->limit, packet);
}

std::uint64_t FastPath::destination_of(const std::uint8_t* frame,
                                       std::uint32_t length) const noexcept {
  const Mac mac = load_mac(frame);
  IpPacket packet;
  if (is_ipv4_neighbour(mac) ||
      packet.parse(EtherType{load_be<std::uint16_t>(frame + kEtherTypeAt)},
                   frame + kEthernetHeaderSize, length - kEthernetHeaderSize)) {
    return raw(mac);
  }
  if (!is_multicast(mac) && !is_for_group(packet)) {
    return hash_words(raw(mac), hash_of(next_hop(packet)));
  }
  // Whether a group's frame is a reflection depends on its source.
  return hash_words(hash_words(raw(mac), raw(load_mac(frame + kMacSize))),
                    hash_of(packet.destination()));
}

bool FastPath::is_for_group(const IpPacket& packet) const noexcept {
  const IpAddress destination = packet.destination();
  return destination.is_multicast() || destination.is_broadcast() ||
         std::ranges::any_of(subnets(), [&](const Subnet& subnet) {
           const auto own = subnet.get();
           return own && own->has_broadcast_address(destination);
         });
}

IpAddress FastPath::next_hop(const IpPacket& packet) const noexcept {
  const IpAddress destination = packet.destination();
  if (gateways_.empty() || !destination.is_unicast() || destination.is_link_local()) {
    return destination;
  }
  std::optional<IpPrefix> subnet_of_source;
  for (const Subnet& subnet : subnets()) {
    const auto own = subnet.get();
    if (own && own->contains(destination)) return destination;
    if (own && own->contains(packet.source())) subnet_of_source = own;
  }
  const IpAddress* first = nullptr;
  for (const IpAddress& gateway : gateways_) {
    if (gateway.family() != packet.family) continue;
    if (subnet_of_source && subnet_of_source->contains(gateway)) return gateway;
    if (!first) first = &gateway;
  }
  return first ? *first : destination;
}

}  // namespace ibpmd::ipoib
