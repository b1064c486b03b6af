#include "ibpmd/sim/fabric/fabric.hpp"

#include <map>
#include <utility>

namespace ibpmd::sim {
namespace {

// Half-written tables can hold loops. Each turn multiplies a multicast, so its limit is lower.
constexpr unsigned kMaxUnicastSwitches = 64, kMaxMulticastSwitches = 12;

bool is_directed(const Packet& packet) {
  return packet.is_smp() && packet.payload.size() == mad::kSize &&
         get(packet.payload, mad::kClass) == mad::kSubnetDirected;
}

// Switches filter by partition alone and leave membership to the adapters.
bool is_filtered(const Port& port, Field enforcement, const Packet& packet) {
  return port.node.is_switch() && !packet.is_smp() && get(port.info, enforcement) &&
         !port.match_pkey(as_full_member(packet.header.pkey));
}

void set_link(Port& port, PortState state, PhysicalState physical) {
  put(port.info, port_info::kState, state);
  if (port.physical_state() != PhysicalState::kDisabled)
    put(port.info, port_info::kPhysicalState, physical);
}

bool can_train(const Port& port) {
  return port.powered && !port.unplugged && port.physical_state() != PhysicalState::kDisabled;
}

// A topology gives only the rates at which links ran. Ports of one model are alike, so each
// supports the best that any has shown, and a link that was saved degraded stays degraded.
void infer_best_rates(Topology& nodes) {
  std::map<std::pair<NodeType, uint16_t>, LinkRate> best_of_model;
  for (const Node& node : nodes) {
    for (const Port& port : node.ports) {
      if (!port.peer) continue;
      LinkRate& best =
          best_of_model.try_emplace({node.type, node.device_id}, port.rate).first->second;
      best = {std::max(best.lanes, port.rate.lanes), std::max(best.speed, port.rate.speed)};
    }
  }
  for (Node& node : nodes) {
    const auto best = best_of_model.find({node.type, node.device_id});
    for (Port& port : node.ports) {
      port.cable_rate = port.rate;
      port.best_rate = port.peer ? best->second : port.rate;
    }
  }
}

}  // namespace

void Journey::charge(uint64_t packets, uint64_t words) const {
  for (const auto [port, counter] : counts)
    port->counters[counter] += counter == kXmitWords || counter == kRcvWords ? words : packets;
}

Fabric::Fabric(Topology& nodes) {
  infer_best_rates(nodes);
  for (Node& node : nodes) {
    for (Port& port : node.ports) {
      port.power_on();
      if (port.peer && can_train(port) && can_train(*port.peer))
        set_link(port, PortState::kInit, PhysicalState::kLinkUp);
    }
  }
}

void Fabric::retrain(Port& port) {
  if (!port.peer) return;
  const std::array ends{&port, port.peer};
  if (port.state() != PortState::kDown) {
    for (Port* end : ends) {
      set_link(*end, PortState::kDown, PhysicalState::kPolling);
      ++end->counters[kLinkDowned];
    }
    for (Port* end : ends) on_link_change(*end);
  }
  if (!can_train(port) || !can_train(*port.peer)) return;
  for (Port* end : ends) {
    end->negotiate_rate();
    set_link(*end, PortState::kInit, PhysicalState::kLinkUp);
  }
  for (Port* end : ends) on_link_change(*end);
}

bool Fabric::send(Port& from, Packet packet) {
  packet.origin = &from;
  packet.switches_passed = 0;
  if (is_directed(packet)) return send_directed(from, std::move(packet));
  if (from.state() != PortState::kActive && !packet.is_smp()) {
    // What the port sends to itself, as while `up` waits for the SA, is no error of its link.
    if (packet.header.dlid != from.lid()) count(from, kXmitDiscards);
    drop(packet, Tally::dropped_link_down);
    return true;
  }
  if (!traced_) on_send(packet);
  if (from.owns(packet.header.dlid))
    in_flight_.push_back({&from, std::move(packet), true});
  else if (from.node.is_switch())
    forward_unicast(from, std::move(packet));
  else
    transmit(&from, std::move(packet));
  return true;
}

void Fabric::reply(Port& from, Packet request) {
  request.header = from.reply_header(request.header);
  send(from, std::move(request));
}

void Fabric::run() {
  while (!in_flight_.empty()) {
    InFlight next = std::move(in_flight_.front());
    in_flight_.pop_front();
    if (next.looped_back)
      deliver(*next.arrival, std::move(next.packet));
    else
      receive(*next.arrival, std::move(next.packet));
  }
}

Journey Fabric::trace(Port& from, Packet packet) {
  run();
  Journey journey;
  traced_ = &journey;
  send(from, std::move(packet));
  run();
  traced_ = nullptr;
  return journey;
}

bool Fabric::send_directed(Port& from, Packet packet) {
  Bytes& smp = packet.payload;
  const auto hops = get(smp, mad::kHopCount);
  const bool returning = get(smp, mad::kReturning);
  if (returning ? hops > mad::kMaxHops || (hops != 0 && get(smp, mad::kHopPointer) != hops + 1)
                : !mad::starts_at(smp, from.number))
    return false;
  packet.header.slid = packet.header.dlid = kPermissiveLid;
  if (hops == 0) {
    in_flight_.push_back({&from, std::move(packet), true});
    return true;
  }
  Port* out = from.node.port(returning ? smp[mad::kReturnPath + hops] : smp[mad::kInitialPath + 1]);
  if (!from.node.is_switch() && out != &from) return false;
  put(smp, mad::kHopPointer, returning ? hops : 1);
  on_send(packet);
  transmit(out, std::move(packet));
  return true;
}

void Fabric::transmit(Port* out, Packet packet) {
  if (!out) return;
  if (!out->peer || out->state() < (packet.is_smp() ? PortState::kInit : PortState::kActive)) {
    refuse(*out, kXmitDiscards, packet, Tally::dropped_link_down);
  } else if (packet.payload.size() > bytes_in(out->mtu())) {
    refuse(*out, kXmitDiscards, packet, Tally::dropped_too_long);
  } else if (is_filtered(*out, port_info::kEnforceOutbound, packet)) {
    refuse(*out, kXmitConstraintErrors, packet, Tally::dropped_no_route);
  } else {
    count(*out, kXmitWords, packet.header.words(packet.payload.size()));
    count(*out, kXmitPackets);
    count(*out, packet.is_multicast() ? kMulticastXmit : kUnicastXmit);
    in_flight_.push_back({out->peer, std::move(packet), false});
  }
}

void Fabric::receive(Port& in, Packet packet) {
  if (in.state() < (packet.is_smp() ? PortState::kInit : PortState::kArmed))
    return drop(packet, Tally::dropped_link_down);
  count(in, kRcvWords, packet.header.words(packet.payload.size()));
  count(in, kRcvPackets);
  count(in, packet.is_multicast() ? kMulticastRcv : kUnicastRcv);

  const bool is_switch = in.node.is_switch();
  if (is_directed(packet)) {
    receive_directed(in, std::move(packet));
  } else if (is_filtered(in, port_info::kEnforceInbound, packet)) {
    refuse(in, kRcvConstraintErrors, packet, Tally::dropped_no_route);
  } else if (in.end_port().owns(packet.header.dlid) || (!is_switch && packet.is_multicast())) {
    deliver(in, std::move(packet));
  } else if (!is_switch) {
    drop(packet, Tally::dropped_no_route);
  } else if (++packet.switches_passed >
             (packet.is_multicast() ? kMaxMulticastSwitches : kMaxUnicastSwitches)) {
    refuse(in, kRelayErrors, packet, Tally::dropped_no_route);
  } else if (packet.is_multicast()) {
    forward_multicast(in, packet);
  } else {
    forward_unicast(in, std::move(packet));
  }
}

void Fabric::receive_directed(Port& in, Packet packet) {
  Bytes& smp = packet.payload;
  const bool returning = get(smp, mad::kReturning);
  const auto hop = get(smp, mad::kHopPointer), hops = get(smp, mad::kHopCount);
  if (hop == 0 || hop > hops || hops > mad::kMaxHops) return;
  const auto next = returning ? hop - 1 : hop + 1;
  if (!returning) smp[mad::kReturnPath + hop] = static_cast<uint8_t>(in.number);
  put(smp, mad::kHopPointer, next);

  if (next == 0 || next > hops) {
    deliver(in, std::move(packet));
  } else if (in.node.is_switch()) {
    Port* out = in.node.port(smp[(returning ? mad::kReturnPath : mad::kInitialPath) + next]);
    transmit(out, std::move(packet));
  }
}

void Fabric::forward_unicast(Port& in, Packet packet) {
  Node& node = in.node;
  const auto dlid = raw(packet.header.dlid);
  const bool in_table =
      dlid < node.linear_table.size() && dlid <= get(node.switch_info, switch_info::kLinearTop);
  Port* out = in_table ? node.port(node.linear_table[dlid]) : nullptr;
  if (!out || out == &in)
    refuse(in, kRelayErrors, packet, Tally::dropped_no_route);
  else
    transmit(out, std::move(packet));
}

void Fabric::forward_multicast(Port& in, const Packet& packet) {
  Node& node = in.node;
  const unsigned entry = raw(packet.header.dlid) - raw(kFirstMulticastLid);
  const Lid top = get<Lid>(node.switch_info, switch_info::kMulticastTop);  // 0 means no limit.
  if (entry >= get(node.switch_info, switch_info::kMulticastCap) ||
      (top != Lid{} && packet.header.dlid > top))
    return refuse(in, kRelayErrors, packet, Tally::dropped_no_route);
  for (Port& out : node.ports) {
    const auto mask = get(node.multicast_table[out.number / 16], {entry * 16, 16});
    if (&out != &in && out.number != 0 && (mask >> out.number % 16 & 1)) transmit(&out, packet);
  }
}

void Fabric::deliver(Port& arrival, Packet packet) {
  if (traced_)
    traced_->ends.push_back(&arrival.end_port());
  else
    on_delivery(arrival, std::move(packet));
}

void Fabric::count(Port& port, Counter counter, uint64_t amount) {
  if (traced_)
    traced_->counts.push_back({&port, counter});
  else
    port.counters[counter] += amount;
}

void Fabric::drop(const Packet& packet, Tally reason) {
  if (traced_)
    traced_->drop = reason;
  else
    on_drop(packet, reason);
}

void Fabric::refuse(Port& port, Counter counter, const Packet& packet, Tally reason) {
  count(port, counter);
  drop(packet, reason);
}

}  // namespace ibpmd::sim
