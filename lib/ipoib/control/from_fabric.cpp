#include "ibpmd/ipoib/control/translator.hpp"
#include "ibpmd/ipoib/wire/arp.hpp"

namespace ibpmd::ipoib {

// Nothing is counted here: the fast path sees the same datagram, and counts it.
void Translator::from_fabric(ByteView datagram, Arrival arrival) {
  if (!context_.attached || datagram.size() < kIpoibHeaderSize || !is_unicast(arrival.slid)) return;
  const EtherType type{load_be<std::uint16_t>(datagram.data())};
  const ByteView payload = datagram.subspan(kIpoibHeaderSize);
  if (type == EtherType::arp) return on_arp(payload, arrival.slid);
  IpPacket packet;
  if (packet.parse(type, payload.data(), payload.size())) return;
  packet = packet.past_extensions();
  if (!packet.is_nd()) return;
  if (const auto message = NdMessage::parse(packet, Medium::infiniband)) {
    on_nd(*message, arrival.slid);
  }
}

void Translator::note_announcement(const IpAddress& address,
                                   const std::optional<LinkAddress>& from) {
  const Neighbour* const known = neighbours_.find(address);
  groups_.recheck_all(from && known && known->peer && known->link_address() != *from);
}

// This also tells the echo of our own multicast. LID and QPN would not: virtual functions can have
// the same of both.
bool Translator::is_peer(const LinkAddress& address) const {
  if (address.gid == context_.attachment.gid && context_.fast->is_own_qp(address.qpn)) return false;
  // QPs 0 and 1 are for management.
  return raw(address.qpn) > 1 && address.qpn != kMulticastQpn && !address.gid.is_multicast() &&
         address.gid != Gid{};
}

bool Translator::is_answered(const IpAddress& address) const {
  const Claim* const claim = claims_.find(address);
  return claim && claim->is_answered() && context_.is_up();
}

void Translator::on_arp(ByteView payload, Lid slid) {
  const auto arp = IpoibArp::parse(payload);
  if (!arp || !is_peer(arp->sender_hardware)) return;
  const Sender sender{arp->sender_hardware, payload.subspan(IpoibArp::kSize)};
  const LinkAddress& peer = sender.address;
  const bool is_for_us = context_.is_own_address(arp->target_hardware);
  if (arp->sender == arp->target) note_announcement(arp->sender, peer);
  const bool is_probe = arp->sender.is_unspecified();
  if (is_probe) {
    neighbours_.learn_stranger(sender, slid);
  } else {
    const bool objection = !arp->is_request() && arp->sender == arp->target && is_for_us;
    if (!claims_.yield(arp->sender, peer, !objection)) return;
    neighbours_.learn(arp->sender, sender, slid);
    if (is_for_us) neighbours_.note_acknowledged(arp->sender);
  }
  if (!arp->is_request() || !is_answered(arp->target)) return;

  Neighbour* const asker = is_probe ? neighbours_.find(stranger_mac(context_.config.pkey, slid))
                                    : neighbours_.find(arp->sender);
  const Bytes reply = context_.with_steering(IpoibArp{
      ArpOperation::reply, neighbours_.own_address_for(asker), arp->target, peer, arp->sender});
  const Datagram datagram{EtherType::arp, reply, true};
  if (asker) {
    neighbours_.send(*asker, datagram);
  } else {
    groups_.send(IpAddress::ipv4(UINT32_MAX), datagram);
  }
}

void Translator::on_nd(const NdMessage& message, Lid slid) {
  const IpAddress& subject = message.subject;
  auto link_address = message.link_address();
  if (link_address && !is_peer(*link_address)) return;
  const Sender sender{link_address.value_or(LinkAddress{}), message.steering};
  if (link_address) link_address = sender.address;
  const bool is_advertisement = message.type == NdType::advertisement;
  if (is_advertisement && (message.flags & kNdSolicited) == 0)
    note_announcement(subject, link_address);
  const bool is_hearsay = message.type == NdType::redirect;
  Neighbour* const known = neighbours_.find(subject);
  const bool heard_before = known && known->peer;
  if (link_address) {
    const bool overrides = !is_advertisement || (message.flags & kNdOverride) != 0;
    if (is_hearsay ? claims_.find(subject) != nullptr
                   : !claims_.yield(subject, *link_address, overrides)) {
      return;
    }
    if (overrides || !heard_before || known->link_address() == *link_address) {
      neighbours_.learn(subject, sender, is_hearsay ? Lid{} : slid);
    }
  } else if (heard_before && (message.flags & kNdSolicited) != 0) {
    neighbours_.confirm(*known, slid);
  }
  if ((message.flags & kNdSolicited) != 0) neighbours_.note_acknowledged(subject);
  if (message.type != NdType::solicitation || !is_answered(message.target)) return;

  // One who has no address yet hears of the duplicate along with everyone else.
  const bool probing = subject.is_unspecified();
  const IpAddress destination = probing ? all_nodes(Family::ipv6) : subject;
  const std::uint8_t flags = kNdOverride | (probing ? 0 : kNdSolicited) |
                             (claims_.find(message.target)->router ? kNdRouter : 0);
  const Bytes reply = context_.with_steering(
      make_nd(NdType::advertisement, flags, message.target, destination, message.target,
              neighbours_.own_address_for(neighbours_.find(destination))));
  const Datagram datagram{EtherType::ipv6, reply, true};
  if (probing) {
    groups_.send(destination, datagram);
  } else if (const auto reason = send_to(nullptr, destination, datagram)) {
    context_.drop(datagram, *reason);
  }
}

void Translator::solicit(const Neighbours::Solicitation& solicitation) {
  const IpAddress& target = solicitation.target;
  const IpAddress source = claims_.source_for(target, solicitation.attempt);
  const EtherType type = target.is_ipv4() ? EtherType::arp : EtherType::ipv6;
  const auto request = [&](const LinkAddress& own, const IpAddress& to) {
    return target.is_ipv4()
               ? context_.with_steering(IpoibArp{ArpOperation::request, own, source, {}, target})
               : context_.with_steering(make_nd(NdType::solicitation, 0, source, to, target, own));
  };
  if (const std::optional<Route>& route = solicitation.route) {
    const LinkAddress own = neighbours_.own_address_for(neighbours_.find(target));
    // These arrive first, so its answer shows that it has read them too.
    if (solicitation.announces) claims_.announce_to(target, *route, own, source);
    if (context_.transmit({type, request(own, target), true}, *route, context_.link_mtu)) return;
  }
  IpAddress group = target.is_ipv4() ? target : solicited_node(target);
  const Bytes packet = request(context_.own_address(), group);
  if (!target.is_ipv4()) {
    groups_.recheck(group);
    // Silence may only mean that the subnet has run out of groups.
    if (solicitation.attempt >= 2) group = all_nodes(Family::ipv6);
  }
  groups_.send(group, {type, packet, true});
}

}  // namespace ibpmd::ipoib
