#include "ibpmd/ipoib/control/translator.hpp"
#include "ibpmd/ipoib/wire/arp.hpp"
#include "ibpmd/ipoib/wire/dhcp.hpp"
#include "ibpmd/ipoib/wire/reports.hpp"

namespace ibpmd::ipoib {

void Translator::from_application(ByteView frame) {
  if (const auto reason = send_frame(frame)) context_.link.count(*reason);
}

void Translator::find_route(const Waiter& waiter, const std::uint8_t* head, std::uint32_t length) {
  claims_.note_sending();
  if (context_.fast->outbound(head, length).verdict != Outbound::Verdict::wait) {
    return context_.link.answer(waiter, std::nullopt);
  }
  IpPacket packet;
  std::optional<Drop> refusal =
      packet.parse(EtherType{load_be<std::uint16_t>(head + kEtherTypeAt)},
                   head + kEthernetHeaderSize, length - kEthernetHeaderSize);
  if (!refusal) refusal = send_ip({load_mac(head), load_mac(head + kMacSize)}, packet, waiter);
  if (refusal) context_.link.answer(waiter, refusal);
}

std::optional<Drop> Translator::send_frame(ByteView frame) {
  if (frame.size() < kEthernetHeaderSize) return Drop::too_short;
  const Header header{load_mac(frame.data()), load_mac(&frame[kMacSize])};
  const EtherType type{load_be<std::uint16_t>(&frame[kEtherTypeAt])};
  const ByteView payload = frame.subspan(kEthernetHeaderSize);
  IpPacket packet;
  if (type != EtherType::arp) {
    if (const auto fault = packet.parse(type, payload.data(), payload.size())) return fault;
  }
  if (payload.size() > kLongestPayload) return Drop::over_path_mtu;
  if (!context_.is_up()) return Drop::link_down;
  claims_.note_sending();
  if (header.destination == claims_.mac()) return Drop::reflected;
  if (type == EtherType::arp) return send_arp(header, payload);
  const IpPacket inner = packet.past_extensions();
  return inner.is_nd() ? send_nd(header, inner) : send_ip(header, packet);
}

// Whether a frame from this MAC is one that came from this partition. A random MAC may well start
// with 0a, and a bridge between two partitions sends what the other one's port made up.
bool Translator::is_made_up(Mac mac, const IpAddress& sender) const {
  const Partition& partition = *context_.partition;
  if (mac == claims_.mac()) return false;
  if (is_multicast(mac) || is_stranger(mac, context_.config.pkey)) return true;
  if (!is_ipv4_neighbour(mac) && !is_ipv6_neighbour(mac)) return false;
  return partition.is_known_here(mac) ||
         (mac == partition.mac_of(sender) && !partition.is_known_elsewhere(mac));
}

// It must choose as the fast path does, or a queue would wait for a route that it never looks at.
Neighbour* Translator::look_up(Mac mac, IpAddress& next_hop) {
  if (is_stranger(mac, context_.config.pkey)) {
    const Mac peer = context_.fast->peer_at(next_hop.family(), static_cast<Lid>(raw(mac)));
    if (peer != kNoMac) mac = peer;
  }
  if (Neighbour* const neighbour = neighbours_.find(mac)) return neighbour;
  next_hop = context_.partition->address_of(mac).value_or(next_hop);
  return neighbours_.find(next_hop);
}

std::optional<Drop> Translator::send_to(Neighbour* named, const IpAddress& next_hop,
                                        const Datagram& datagram) {
  if (named) {
    neighbours_.send(*named, datagram);
    return std::nullopt;
  }
  if (!next_hop.is_unicast()) return Drop::unresolved;
  if (claims_.find(next_hop)) return Drop::reflected;
  if (!neighbours_.send(next_hop, datagram)) return Drop::neighbours_full;
  return std::nullopt;
}

void Translator::note_answer(const Neighbour* asker, Family family, Mac answerer) {
  if (!asker || asker->lid == Lid{}) return;
  context_.fast->set_answerer(family, asker->lid, answerer == claims_.mac() ? kNoMac : answerer);
}

std::optional<Drop> Translator::send_arp(Header header, ByteView payload) {
  if (payload.size() < EthernetArp::kSize) return Drop::too_short;
  const auto arp = EthernetArp::parse(payload);
  if (!arp) return Drop::malformed;
  const Mac station = arp->sender_hardware;
  if (is_made_up(station, arp->sender) || is_made_up(header.source, arp->sender)) {
    return Drop::reflected;
  }
  claims_.note_station(station);
  const bool unicast = !is_multicast(header.destination);
  // Answering an announcement disputes the address but does not take it. A program that answers
  // every request, as testpmd's icmpecho does, would otherwise claim all of its peers.
  const bool objection = unicast && !arp->is_request() && arp->sender == arp->target;
  if (!objection) claims_.claim(arp->sender, station, std::nullopt);
  if (arp->sender.is_unspecified()) context_.fast->set_prober(station);

  IpAddress next_hop = arp->target;
  Neighbour* const neighbour = unicast ? look_up(header.destination, next_hop) : nullptr;
  IpoibArp out{
      arp->operation, neighbours_.own_address_for(neighbour), arp->sender, {}, arp->target};
  if (!arp->is_request()) {
    if (neighbour) out.target_hardware = neighbour->link_address();
    if (!unicast && arp->sender == arp->target) out.target_hardware = out.sender_hardware;
    if (!objection) note_answer(neighbour, Family::ipv4, station);
  }
  const Bytes bytes = context_.with_steering(out);
  const Datagram datagram{EtherType::arp, bytes};
  if (unicast && (neighbour || next_hop.is_unicast()))
    return send_to(neighbour, next_hop, datagram);
  groups_.send(IpAddress::ipv4(UINT32_MAX), datagram);
  return std::nullopt;
}

std::optional<Drop> Translator::send_nd(Header header, const IpPacket& packet) {
  const auto message = NdMessage::parse(packet, Medium::ethernet);
  if (!message) return Drop::malformed;
  if (is_made_up(header.source, packet.source())) return Drop::reflected;
  const NdType type = message->type;
  const IpAddress& subject = message->subject;
  const Mac station = message->mac().value_or(header.source);

  IpAddress next_hop = packet.destination();
  const bool to_group = is_multicast(header.destination) || next_hop.is_multicast();
  std::optional<LinkAddress> link_address = context_.own_address();
  if (type == NdType::redirect) {
    const Neighbour* const target = neighbours_.find(subject);
    if (!claims_.find(subject)) link_address.reset();
    if (target && target->peer) link_address = target->link_address();
  } else {
    // Without the option, swapped MACs leave no other trace of where the message came from.
    const Neighbour* const known = message->mac() ? nullptr : neighbours_.find(subject);
    if (is_made_up(station, subject) || (known && known->peer)) return Drop::reflected;
    claims_.note_station(station);
    std::optional<bool> router;
    if (type == NdType::advertisement) router = (message->flags & kNdRouter) != 0;
    if (type == NdType::router_advertisement) {
      router = true;
      // Hosts send to a router that has advertised itself without asking for its address first.
      context_.fast->set_answerer(Family::ipv6, Lid{}, station == claims_.mac() ? kNoMac : station);
    }
    claims_.claim(subject, station, router);
    // Duplicate address detection must hear another host that is trying the same address.
    if (type == NdType::solicitation && subject.is_unspecified()) {
      snoop(solicited_node(message->target), station, true);
    }
  }

  Neighbour* const neighbour = to_group ? nullptr : look_up(header.destination, next_hop);
  const bool is_about_us = type != NdType::redirect && message->option_at != 0;
  if (is_about_us) link_address = neighbours_.own_address_for(neighbour);
  Bytes bytes = nd_to_infiniband(*message, link_address);
  if (is_about_us) bytes = context_.with_steering(std::move(bytes));
  const Datagram datagram{EtherType::ipv6, bytes};
  if (to_group) {
    if (type == NdType::solicitation) groups_.recheck(next_hop);
    groups_.send(next_hop, datagram);
    return std::nullopt;
  }
  if (type == NdType::advertisement) note_answer(neighbour, Family::ipv6, station);
  return send_to(neighbour, next_hop, datagram);
}

// With a waiter, only the headers of the packet are there.
std::optional<Drop> Translator::send_ip(Header header, const IpPacket& packet,
                                        const std::optional<Waiter>& waiter) {
  IpAddress next_hop = context_.fast->next_hop(packet);
  const bool unicast = !is_multicast(header.destination);
  Neighbour* const neighbour = unicast ? look_up(header.destination, next_hop) : nullptr;
  const bool to_group =
      !unicast || (!neighbour && !context_.partition->address_of(header.destination) &&
                   context_.fast->is_for_group(packet));
  if (to_group && is_made_up(header.source, packet.source())) return Drop::reflected;

  Datagram datagram{packet.type(), waiter ? ByteView{} : packet.bytes(), false, waiter};
  const auto dhcp = waiter ? std::nullopt : dhcp_to_infiniband(packet, context_.config);
  if (dhcp) {
    claims_.note_station(dhcp->client);
    context_.fast->set_dhcp_client(dhcp->transaction, dhcp->client);
    datagram.payload = dhcp->packet;
  }
  if (!to_group) return send_to(neighbour, next_hop, datagram);
  if (!waiter) {
    for (const GroupReport& report : read_reports(packet)) {
      snoop(report.group, header.source, report.listening);
    }
  }
  groups_.send(packet.destination(), datagram);
  return std::nullopt;
}

void Translator::snoop(const IpAddress& group, Mac station, bool listening) {
  const std::pair key{group, station};
  if (!listening) {
    if (snooped_.erase(key) != 0) groups_.unlisten(group);
  } else if (snooped_.size() < kMaxSnooped) {
    if (snooped_.insert(key).second) groups_.listen(group);
  } else if (!snooped_.contains(key)) {
    context_.notice(Topic::full, Severity::warning,
                    "cannot join {}: the application has reported {} other memberships",
                    to_string(group), kMaxSnooped);
  }
}

}  // namespace ibpmd::ipoib
