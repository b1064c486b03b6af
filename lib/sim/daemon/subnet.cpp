#include "ibpmd/sim/daemon/subnet.hpp"

#include <infiniband/verbs.h>

#include <filesystem>

#include "ibpmd/sim/fabric/pma.hpp"

namespace ibpmd::sim {
namespace {

constexpr Guid kSaWellKnownGuid{0x0200000000000002};

bool is_well_formed(const Packet& packet) {
  return packet.payload.size() == mad::kSize && get(packet.payload, mad::kBaseVersion) == 1 &&
         mad::is_subnet_class(get<unsigned>(packet.payload, mad::kClass)) == packet.is_smp() &&
         !packet.is_multicast() && (packet.is_smp() || packet.header.qkey == mad::kGsiQkey);
}

// What NVIDIA's SM drops in silence under its "enhanced trust model".
bool is_restricted_query(ByteView mad) {
  constexpr unsigned kNodeRecord = 0x11, kLinkRecord = 0x20, kMcMemberRecord = 0x38;
  if (get(mad, mad::kClass) != mad::kSubnetAdmin || mad::is_response(mad)) return false;
  const auto attribute = get(mad, mad::kAttribute);
  return attribute == kNodeRecord || attribute == kLinkRecord ||
         (attribute == kMcMemberRecord && get(mad, mad::kMethod) == mad::kGetTable);
}

}  // namespace

Subnet::Subnet(Plan& plan, Loop& loop, std::string state_folder)
    : options_(plan.options),
      loop_(loop),
      folder_(std::move(state_folder)),
      fabric_(plan.nodes),
      sysfs_(folder_, options_.hca),
      random_(options_.seed) {
  for (const HostPlan& planned : plan.hosts) add_host(planned);
  board_memory_ = make_shared_memory(Board::size_for(ports_.size()));
  board_ = Mapping(board_memory_);
  board_.as<Board>().seed = options_.seed;
  for (HostPort* port : ports_) {
    port->board = &board_.as<Board>().port(port->index);
    port->board->registered = port->board->working = port->device.incarnation;
    port->board->grh_required = port->traits.grh_required;
    port_changed(*port);
  }

  fabric_.on_send = [this](const Packet& packet) {
    captures_.write(packet.header, packet.payload);
    ++host_port(*packet.origin).tallies[packet.is_mad() ? Tally::mads_sent : Tally::sent];
  };
  fabric_.on_delivery = [this](Port& arrival, Packet packet) {
    deliver(arrival, std::move(packet));
  };
  fabric_.on_drop = [this](const Packet& packet, Tally reason) {
    if (!packet.is_mad()) ++host_port(*packet.origin).tallies[reason];
  };
  fabric_.on_link_change = [this](Port& port) { link_changed(port); };
  sma_.on_set = [this](Port& port, bool reregister) { port_changed(host_port(port), reregister); };
}

void Subnet::add_host(const HostPlan& planned) {
  Host& host = hosts_.emplace_back();
  host.name = planned.name;
  host.first_port = ports_.size();
  for (const DevicePlan& plan : planned.devices) {
    Device& device = host.devices.emplace_back(host, *plan.node, plan.name, loop_.scheduler());
    device.number = host.devices.size() - 1;
    device.last_qpn = 0x100 * (ports_.size() % 0x100 + 1);  // So that hosts' numbers differ.
    for (const auto& [number, traits] : plan.ports) {
      HostPort& port = device.ports.emplace_back(device, *plan.node->port(number), traits, fabric_,
                                                 loop_.scheduler());
      port.index = ports_.size();
      ports_.push_back(&port);
      by_port_[&port.port] = &port;
    }
  }
}

Host& Subnet::find_host(const std::string& name) {
  if (const auto host = std::ranges::find(hosts_, name, &Host::name); host != hosts_.end())
    return *host;
  std::vector<Host*> found;
  for (Host& host : hosts_)
    for (const Device& device : host.devices)
      if (device.node.name == name) found.push_back(&host);
  if (found.empty())
    fail("there is no host '{}'; the hosts are h1 to h{}", name,
         hosts_.size() - std::ranges::count_if(hosts_, &Host::is_switch));
  if (found.size() > 1)
    fail("{} nodes are named '{}'; say which, such as {} or {}", found.size(), name, found[0]->name,
         found[1]->name);
  return *found[0];
}

std::vector<HostPort*> Subnet::find_ports(const std::string& target) {
  if (target == "all") return ports_;
  const bool is_node_name = std::ranges::any_of(
      ports_, [&](const HostPort* port) { return port->device.node.name == target; });
  const Words path = is_node_name || target.empty() ? Words{target} : split(target, '/');
  Host& host = find_host(path[0]);
  std::vector<HostPort*> found;
  std::string present;
  for (Device& device : host.devices) {
    for (HostPort& port : device.ports) {
      const Words full{path[0], device.name, std::to_string(port.port.number)};
      if (path.size() <= full.size() && std::equal(path.begin(), path.end(), full.begin()))
        found.push_back(&port);
      present += fmt::format(" {}/{}/{}", host.name, full[1], full[2]);
    }
  }
  if (found.empty() && path.size() > 1)
    fail("there is no '{}'; that host has{}", target, present.empty() ? " no device" : present);
  return found;
}

void Subnet::link_changed(Port& port) {
  if (!port.node.is_switch()) return port_changed(host_port(port));
  invalidate_routes();
  put(port.node.switch_info, switch_info::kPortStateChange, 1);
  traps_.link_changed(port.end_port());
}

void Subnet::port_changed(HostPort& port, bool client_reregister) {
  const Port& state = port.port;
  HostPort::Watched now{state.state() == PortState::kActive, state.lid(), state.pkeys};
  for (unsigned index = 0; index < kGidsPerPort; ++index) now.gids[index] = state.gid(index);
  const HostPort::Watched before = std::exchange(port.watched, now);

  port.board->lid = now.lid;
  port.board->path_mask = state.path_mask();
  port.board->mtu = bytes_in(state.mtu());
  port.board->gids = now.gids;
  for (unsigned index = 0; index < state.pkey_count(); ++index)
    port.board->pkeys[index] = state.pkey(index);
  invalidate_routes();
  sysfs_.update_tables(port, before);
  if (port.tenant) port.tenant->port_changed(client_reregister);
  if (port.device.health != Health::kWorking) return;

  // Neither mlx4 nor mlx5 raises SM_CHANGE.
  const std::pair<bool, ibv_event_type> events[] = {
      {now.lid != before.lid, IBV_EVENT_LID_CHANGE},
      {now.gids != before.gids, IBV_EVENT_GID_CHANGE},
      {now.pkeys != before.pkeys, IBV_EVENT_PKEY_CHANGE},
      {client_reregister, IBV_EVENT_CLIENT_REREGISTER},
      {now.active != before.active, now.active ? IBV_EVENT_PORT_ACTIVE : IBV_EVENT_PORT_ERR},
  };
  for (const auto& [happened, event] : events)
    if (happened)
      processes_.notify(port.device, protocol::Notice::Kind::kEvent, event, state.number);
}

void Subnet::set_is_sm(HostPort& port, bool is_sm) {
  const auto others = get(port.port.info, port_info::kCapabilities) & ~uint64_t{port_info::kIsSm};
  put(port.port.info, port_info::kCapabilities, is_sm ? others | port_info::kIsSm : others);
  traps_.capabilities_changed(port.port);
}

void Subnet::set_tenant(HostPort& port, Tenant* tenant) {
  port.tenant = tenant;
  // A Linux guest is the host's kernel IPoIB, whose interfaces the host's programs cannot see.
  if (tenant) {
    std::filesystem::create_directories(folder_ + "/hosts/" + port.device.host.name +
                                        "/sys/module/ib_ipoib");
  }
  invalidate_routes();
}

void Subnet::inject(HostPort& port, Packet packet) {
  if (port.device.health != Health::kWorking) return;
  if (packet.is_multicast() && port.port.state() == PortState::kActive)
    processes_.deliver(port, packet, true);
  if (!packet.is_mad() && !port.port.owns(packet.header.dlid) && chance(port.board->loss))
    ++port.tallies[Tally::dropped_loss];
  else
    fabric_.send(port.port, std::move(packet));
}

void Subnet::deliver(Port& arrival, Packet packet) {
  HostPort& port = host_port(arrival);
  if (!packet.is_mad())
    deliver_data(port, packet, packet.origin == &port.port);
  else if (is_well_formed(packet))
    pass_faults(arrival, std::move(packet));
}

void Subnet::deliver_data(HostPort& port, const Packet& packet, bool looped) {
  if (port.device.health != Health::kWorking) {
    ++port.tallies[Tally::dropped_adapter_down];
    return;
  }
  const bool taken = processes_.deliver(port, packet, looped);
  if (port.tenant && (!taken || packet.is_multicast()))
    processes_.give_to_tenant(port, packet, looped);
  else if (!taken)
    ++port.tallies[Tally::dropped_no_qp];
}

// Only responses are delayed, so a transaction takes as long as the slower of its two ends says.
void Subnet::pass_faults(Port& arrival, Packet packet) {
  HostPort& to = host_port(arrival);
  HostPort& from = packet.origin ? host_port(*packet.origin) : to;
  const auto loses = [this](HostPort& end) {
    const bool lost = chance(end.mad_loss);
    end.tallies[Tally::mads_lost] += lost;
    return lost;
  };
  const bool lost = loses(from) || (&to != &from && loses(to));
  const Duration delay =
      mad::is_response(packet.payload) ? std::max(from.mad_delay, to.mad_delay) : Duration{};
  missed_smps_ |= packet.is_smp() && (lost || delay > std::chrono::milliseconds(100));
  if (lost || (to.sa_restricted && &from != &to && is_restricted_query(packet.payload))) return;
  if (delay == Duration{}) return deliver_mad(arrival, std::move(packet));
  const auto entry = delayed_.emplace(delayed_.end(), loop_.scheduler());
  entry->timer.start(delay, [this, entry, &arrival, held = std::move(packet)] {
    delayed_.erase(entry);
    deliver_mad(arrival, held);
  });
}

// The node's own agents come first, then those that processes registered, and then a tenant's.
void Subnet::deliver_mad(Port& arrival, Packet packet) {
  HostPort& host = host_port(arrival);
  Port& port = host.port;
  Bytes& mad = packet.payload;
  const Header& header = packet.header;
  const auto pkey_index = packet.is_smp() ? 0 : port.match_pkey(header.pkey);
  if (!pkey_index) {
    const auto violations = get(port.info, port_info::kPKeyViolations) + 1;
    put(port.info, port_info::kPKeyViolations, std::min<uint64_t>(violations, 0xffff));
    return;
  }
  if (host.device.health != Health::kWorking ||
      (header.has_grh && !port.find_gid(header.grh.dgid) &&
       header.grh.dgid.guid() != kSaWellKnownGuid))
    return;
  ++host.tallies[Tally::mads_received];

  const bool for_counters = get(mad, mad::kClass) == mad::kPerformance && mad::is_get_or_set(mad);
  if (host.device.wedged && (packet.is_smp() || for_counters)) {  // Firmware would answer these.
    missed_smps_ = true;
    return;
  }
  if (packet.is_smp() && get(mad, mad::kMethod) == mad::kTrapRepress)
    return traps_.repress(port, mad);
  if (packet.is_smp() && sma_.answer(arrival, packet)) return;

  mad::Status status = mad::kUnsupportedAttribute;  // Linux's answer when no agent takes it.
  if (for_counters) {
    processes_.collect();
    status = serve_performance_request(port, mad);
  } else {
    if (host.mads.receive(packet, *pkey_index)) return;
    if (host.tenant && (!packet.is_smp() || mad::is_response(mad)))
      return host.tenant->receive(packet);
    if (!mad::is_get_or_set(mad)) return;
  }
  mad::turn_into_response(mad, status);
  fabric_.reply(port, std::move(packet));
}

bool Subnet::chance(double probability) {
  return probability > 0 && std::bernoulli_distribution(probability)(random_);
}

void Subnet::add_capture(Stream& stream) {
  captures_.add(stream);
  invalidate_routes();
}

void Subnet::remove_capture(Stream& stream) {
  if (!captures_.contains(stream)) return;
  processes_.drain();
  captures_.remove(stream);
  invalidate_routes();
}

}  // namespace ibpmd::sim
