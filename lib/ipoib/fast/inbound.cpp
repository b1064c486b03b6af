// What FastPath does with a datagram that is not plain unicast from a known sender.
#include <algorithm>

#include "ibpmd/ipoib/fast/fast_path.hpp"
#include "ibpmd/ipoib/partition.hpp"
#include "ibpmd/ipoib/wire/arp.hpp"
#include "ibpmd/ipoib/wire/dhcp.hpp"
#include "ibpmd/ipoib/wire/nd.hpp"

namespace ibpmd::ipoib {
namespace {

Inbound refused(Drop reason) noexcept { return {0, reason}; }

}  // namespace

// A datagram's payload, on its way to being a frame.
struct FastPath::Delivery {
  std::uint8_t* payload;
  std::uint32_t length;
  std::uint32_t contiguous;
  Lid slid;
  bool to_group;

  [[nodiscard]] Inbound finish(Mac destination, Mac source, EtherType type) const noexcept {
    std::uint8_t* const frame = payload - kEthernetHeaderSize;
    store_mac(frame, destination);
    store_mac(frame + kMacSize, source);
    store_be<std::uint16_t>(frame + kEtherTypeAt, raw(type));
    return {kEthernetHeaderSize + length};
  }
};

Inbound FastPath::inbound_in_full(std::uint8_t* datagram, std::uint32_t length,
                                  std::uint32_t contiguous, Arrival arrival) const noexcept {
  if (length < kIpoibHeaderSize) return refused(Drop::too_short);
  const bool to_group = is_to_group(datagram, arrival.has_grh);
  if (to_group) {
    if (const auto fault = filter_group(datagram - kGrhSize, arrival)) return refused(*fault);
  }
  Delivery delivery{datagram + kIpoibHeaderSize, length - kIpoibHeaderSize,
                    std::min(contiguous, length) - kIpoibHeaderSize, arrival.slid, to_group};
  const EtherType type{load_be<std::uint16_t>(datagram)};
  return type == EtherType::arp ? deliver_arp(delivery) : deliver_ip(delivery, type);
}

std::optional<Drop> FastPath::filter_group(const std::uint8_t* grh,
                                           Arrival arrival) const noexcept {
  const auto source = load<Gid>(grh + kGrhSourceAt);
  if (raw(source.guid()) == gid_[1].get() && source.prefix() == gid_[0].get() &&
      is_own_qp(arrival.source_qpn)) {
    return Drop::own_echo;
  }
  if (all_multicast_.get() == 0 &&
      !subscriptions_.find(key_of(load<Gid>(grh + kGrhDestinationAt)), false)) {
    return Drop::not_subscribed;
  }
  return std::nullopt;
}

Inbound FastPath::deliver_ip(Delivery& delivery, EtherType type) const noexcept {
  IpPacket packet;
  if (const auto fault = packet.parse(type, delivery.payload, delivery.length)) {
    return refused(*fault);
  }
  if (const IpPacket inner = packet.past_extensions(delivery.contiguous); inner.is_nd()) {
    return deliver_nd(delivery, inner);
  }
  Mac destination = delivery.to_group ? group_mac(packet.destination())
                                      : receiver_of(packet.destination(), delivery.slid);
  if (packet.is_udp_to(kDhcpClientPort)) {
    const ByteSpan udp{delivery.payload + packet.header_size,
                       delivery.payload + std::min(packet.length, delivery.contiguous)};
    const auto transaction = dhcp_reply_transaction(udp);
    const auto client =
        transaction ? dhcp_clients_.find(dhcp_key(*transaction), false) : std::nullopt;
    if (client) {
      dhcp_to_ethernet(udp, Mac{client->value}, config_);
      if (!delivery.to_group && is_bridging()) destination = Mac{client->value};
    }
  }
  return delivery.finish(destination, sender_of(packet, delivery.slid), type);
}

Inbound FastPath::deliver_arp(Delivery& delivery) const noexcept {
  if (delivery.length < IpoibArp::kSize) return refused(Drop::too_short);
  const auto arp = IpoibArp::parse({delivery.payload, delivery.contiguous});
  if (!arp || delivery.contiguous != delivery.length) return refused(Drop::malformed);
  if (arp->is_request() && is_answered(arp->target)) return refused(Drop::answered);

  const Mac sender = arp->sender.is_unspecified() ? stranger_mac(config_.pkey, delivery.slid)
                                                  : partition_.mac_of(arp->sender);
  Mac receiver = receiver_of(arp->target, delivery.slid);
  if (arp->target.is_unspecified() && is_bridging() && prober_.get() != 0) {
    receiver = Mac{prober_.get()};
  }
  Mac target = arp->target_hardware == arp->sender_hardware ? sender : receiver;
  if (arp->is_request()) target = kNoMac;
  store(delivery.payload,
        EthernetArp{arp->operation, sender, arp->sender, target, arp->target}.to_bytes());
  // Padded to the shortest Ethernet frame, as programs that parse ARP may expect.
  delivery.length = 60 - kEthernetHeaderSize;
  std::fill(delivery.payload + EthernetArp::kSize, delivery.payload + delivery.length, 0);
  return delivery.finish(delivery.to_group ? kBroadcastMac : receiver, sender, EtherType::arp);
}

Inbound FastPath::deliver_nd(Delivery& delivery, const IpPacket& packet) const noexcept {
  const auto message = delivery.contiguous == delivery.length
                           ? NdMessage::parse(packet, Medium::infiniband)
                           : std::nullopt;
  if (!message) return refused(Drop::malformed);
  if (message->type == NdType::solicitation && is_answered(message->target)) {
    return refused(Drop::answered);
  }
  // ND is never routed, so its source is a neighbour, known yet or not.
  const IpAddress source = packet.source();
  const Mac sender = source.is_unspecified() ? stranger_mac(config_.pkey, delivery.slid)
                                             : partition_.mac_of(source);
  const Mac destination = delivery.to_group ? group_mac(packet.destination())
                                            : receiver_of(packet.destination(), delivery.slid);
  delivery.length = nd_to_ethernet(*message, delivery.payload, partition_.mac_of(message->subject));
  return delivery.finish(destination, sender, EtherType::ipv6);
}

Mac FastPath::sender_of(const IpPacket& packet, Lid slid) const noexcept {
  const Mac peer = peer_at(packet.family, slid);
  if ((senders_[raw(packet.family)][raw(slid)].get() & kOutright) != 0 && peer != kNoMac) {
    return peer;
  }
  const IpAddress source = packet.source();
  if (const auto entry = find_neighbour(source, false)) {
    const Mac mac = partition_.mac_of(source);
    if (static_cast<Lid>(details_[entry->index].get()) == slid) return mac;
    // Linux does not announce a new LID. This is the first sign of one.
    if (peer == kNoMac) suspect_.update(raw(mac));
  }
  return peer != kNoMac ? peer : stranger_mac(config_.pkey, slid);
}

Mac FastPath::receiver_of(const IpAddress& destination, Lid slid) const noexcept {
  if (!is_bridging()) return own_mac();
  if (const auto claim = claims_.find(key_of(destination), false)) {
    return (claim->value & kAnswered) != 0 ? own_mac() : Mac{claim->value};
  }
  const auto& answerers = answerers_[raw(destination.family())];
  for (const Word* answerer : {&answerers[raw(slid)], &answerers[0]}) {
    if (const std::uint64_t mac = answerer->get()) return Mac{mac};
  }
  return own_mac();
}

}  // namespace ibpmd::ipoib
