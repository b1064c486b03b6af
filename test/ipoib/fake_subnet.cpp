#include "fake_subnet.hpp"

#include <algorithm>
#include <cstdio>
#include <cstdlib>

namespace ibpmd::ipoib::test {
namespace {

constexpr Duration kSaTimeout = 1s;

Qpn send_qpn(const Node& node) { return Qpn{raw(node.address.qpn) + 1}; }

Path path_to(const Gid& gid, Lid lid, Mtu mtu) {
  Path path;
  path.dgid = gid;
  path.dlid = lid;
  path.mtu = mtu;
  return path;
}

}  // namespace

void require(bool condition, const char* broken) {
  if (condition) return;
  std::fprintf(stderr, "broken contract: %s\n", broken);
  std::abort();
}

void LinuxPeer::add_address(const IpAddress& own) {
  addresses.insert(own);
  if (!own.is_ipv4()) join(solicited_node(own));
}

void LinuxPeer::join(const IpAddress& group) {
  const Gid mgid = mgid_of(group, subnet.pkey);
  if (const auto mlid = subnet.add_member(mgid, address.gid, JoinState::full)) {
    attached[mgid] = *mlid;
  }
}

void LinuxPeer::send(const Node& to, std::uint16_t type, const Bytes& payload) {
  subnet.carry({lid, address, to.lid, to.address, type, payload});
}

void LinuxPeer::multicast(const IpAddress& group, std::uint16_t type, const Bytes& payload) {
  const Gid mgid = mgid_of(group, subnet.pkey);
  if (const auto mlid = subnet.add_member(mgid, address.gid, JoinState::send_only)) {
    subnet.carry({lid, address, *mlid, {kMulticastQpn, mgid}, type, payload});
  }
}

void LinuxPeer::broadcast_arp(unsigned operation, const IpAddress& sender, const IpAddress& target,
                              const Bytes& target_hardware) {
  multicast(ip("255.255.255.255"), kArp,
            arp(operation, hardware(), sender, target, target_hardware));
}

void LinuxPeer::receive(const WirePacket& packet) {
  if (packet.from == address) return;
  const Bytes& bytes = packet.payload;
  const auto reply = [&](const std::uint8_t* asker, const Bytes& payload) {
    const LinkAddress to = LinkAddress::read(asker);
    if (!subnet.ports.contains(to.gid)) return;
    subnet.carry({lid, address, subnet.ports[to.gid], to, packet.type, payload});
  };
  if (packet.type == kArp && bytes.size() >= 56) {
    arps.push_back(bytes);
    const IpAddress target = IpAddress::read(Family::ipv4, &bytes.at(52));
    if (bytes[7] != 1 || !addresses.contains(target)) return;
    reply(&bytes[8], arp(2, hardware(), target, IpAddress::read(Family::ipv4, &bytes[28]),
                         slice(bytes, 8, 20)));
  } else if (packet.type == kIp6 && bytes.size() > 40 && bytes[6] == 58 && bytes[40] >= 133 &&
             bytes[40] <= 137) {
    nds.push_back(bytes);
    if (bytes[40] != kNs || bytes.size() < 64 || !checksums_hold(bytes)) return;
    const auto target = load<IpAddress>(&bytes[48]);
    if (!addresses.contains(target)) return;
    const Bytes option = nd_option(2, hardware());
    if (bytes.size() == 88 && bytes[65] == 3) {
      reply(&bytes[68], nd(kNa, 0x60, target, load<IpAddress>(&bytes[8]), target, option));
    } else {
      multicast(ip("ff02::1"), kIp6, nd(kNa, 0x20, target, ip("ff02::1"), target, option));
    }
  } else {
    packets.push_back(bytes);
  }
}

Host::Host(Subnet& subnet, const Config& config, Registry& registry) : interface {
  config, *this, registry
}, subnet_{subnet} {
}

void Host::detach() {
  ++attachments_;
  outstanding = 0;
  is_attached = false;
  interface.detach(subnet_.now);
}

void Host::attach() {
  detach();
  is_attached = true;
  interface.attach({address.gid, lid, address.qpn, {send_qpn(*this)}, Mtu::k4096}, subnet_.now);
}

Outbound::Verdict Host::transmit(const Bytes& frame) {
  // Only as much as the driver promises, so that a sanitizer sees any read beyond.
  const Bytes head = slice(frame, 0, kOutboundPeek);
  const Outbound out = interface.fast_path().outbound(head.data(), frame.size());
  if (out.verdict == Outbound::Verdict::send || out.verdict == Outbound::Verdict::wait) {
    const std::uint64_t destination =
        interface.fast_path().destination_of(head.data(), frame.size());
    if (out.verdict == Outbound::Verdict::wait || waiting.contains(destination)) {
      if (!waiting.contains(destination)) unasked_.push_back(destination);
      waiting[destination].push_back(frame);
      return Outbound::Verdict::wait;
    }
  }
  if (out.verdict == Outbound::Verdict::send) {
    require(kEthernetHeaderSize + out.length <= frame.size(), "a send reads beyond its frame");
    put_on_wire(out.route, out.type, ByteView{frame}.subspan(kEthernetHeaderSize, out.length));
    ++sent;
  } else if (out.verdict == Outbound::Verdict::drop) {
    count(out.reason);
  } else {
    ring.push_back(frame);
  }
  return out.verdict;
}

void Host::receive(const WirePacket& packet) {
  if (deaf) return;
  const bool has_grh = shares_lid || packet.to.gid.is_multicast();
  // Without a GRH those bytes are undefined, so they look like multicast here.
  Bytes buffer = cat({Bytes(kGrhSize, 0xff), be16(packet.type), be16(0), packet.payload});
  if (has_grh) {
    store(&buffer[8], packet.from.gid);
    store(&buffer[24], packet.to.gid);
  }
  const auto length = static_cast<std::uint32_t>(buffer.size() - kGrhSize);
  const Arrival arrival{packet.slid, has_grh, packet.from.qpn};
  Bytes roomy = slice(buffer, kGrhSize, 45);
  roomy.resize(45);
  if (is_control(roomy.data())) {
    const auto serve_control = [this, datagram = slice(buffer, kGrhSize), arrival] {
      interface.on_control(datagram, arrival, subnet_.now);
    };
    if (service_lag == 0s) {
      serve_control();
    } else {
      subnet_.later(service_lag, serve_control);
    }
  }
  const Inbound in = interface.fast_path().inbound(&buffer[kGrhSize], length, length, arrival);
  require(in.length <= length + kFrameLead, "a frame is longer than its buffer");
  if (in.length == 0) {
    ++rx_drops[in.reason];
  } else if (const Bytes frame = slice(buffer, kGrhSize - kFrameLead, in.length); application) {
    application(frame);
  } else {
    frames.push_back(frame);
  }
}

Instant Host::serve() {
  for (; !ring.empty(); ring.pop_front()) interface.on_outbound(ring.front(), subnet_.now);
  for (; !unasked_.empty(); unasked_.pop_front()) {
    const Bytes& frame = waiting.at(unasked_.front()).front();
    interface.on_waiting({unasked_.front()}, slice(frame, 0, kOutboundPeek).data(), frame.size(),
                         subnet_.now);
  }
  const Instant next = interface.poll(subnet_.now);
  for (; !answers_.empty(); answers_.pop_front()) {
    const auto [destination, refusal] = answers_.front();
    const auto frames_held = waiting.extract(destination);
    require(!frames_held.empty(), "a waiter is answered twice");
    for (const Bytes& frame : frames_held.mapped()) {
      refusal ? count(*refusal) : (void)transmit(frame);
    }
  }
  return ring.empty() && unasked_.empty() ? next : subnet_.now;
}

void Host::answer(const Waiter& waiter, std::optional<Drop> refusal) {
  if (waiter.queue != 0) return void(told.emplace(waiter.queue, refusal));
  answers_.emplace_back(waiter.destination, refusal);
}

std::size_t Host::notices_with(std::string_view text) const {
  return std::ranges::count_if(
      notices, [&](const std::string& line) { return line.find(text) != std::string::npos; });
}

std::string_view Host::group_state(const IpAddress& group) const {
  for (const GroupInfo& info : interface.groups()) {
    if (info.mgid == mgid_of(group, subnet_.pkey)) return info.state;
  }
  return "none";
}

void Host::ask_sa(Duration extra, std::function<void(bool)> finish) {
  most_outstanding = std::max(most_outstanding, ++outstanding);
  const bool answered = subnet_.sa_up;
  subnet_.later(answered ? subnet_.sa_delay + extra : kSaTimeout,
                [this, answered, attachment = attachments_, finish = std::move(finish)] {
                  if (attachment != attachments_) return;
                  --outstanding;
                  finish(answered);
                });
}

void Host::resolve_path(RequestId request, const Gid& destination) {
  ++path_queries;
  const auto slow = subnet_.slow_paths.find(destination);
  ask_sa(slow == subnet_.slow_paths.end() ? 0s : slow->second,
         [this, request, destination](bool answered) {
           PathResult result{
               Failure{answered ? Failure::Kind::refused : Failure::Kind::no_answer, "test"}};
           if (answered && subnet_.ports.contains(destination)) {
             const auto mtu = subnet_.path_mtus.find(destination);
             const Path path = path_to(destination, subnet_.ports[destination],
                                       mtu == subnet_.path_mtus.end() ? Mtu::k4096 : mtu->second);
             result = ResolvedPath{path, handle_for(path)};
           }
           interface.on_path(request, result, subnet_.now);
         });
}

void Host::join(RequestId request, const JoinRequest& join) {
  require(join.like.has_value() != (join.mgid == broadcast_mgid(subnet_.pkey)),
          "only the broadcast group is joined without the broadcast group's parameters");
  joins.push_back(join);
  ask_sa(0s, [this, request, join](bool answered) {
    if (!answered) return interface.on_join(request, Failure{}, subnet_.now);
    const auto mlid = subnet_.add_member(join.mgid, address.gid, join.state);
    if (!mlid) return interface.on_join(request, mlid.error(), subnet_.now);
    if (join.state == JoinState::full) attached[join.mgid] = *mlid;
    const Path path = path_to(join.mgid, *mlid, subnet_.group_mtu);
    interface.on_join(request, Membership{path, QKey{0xb1b}, handle_for(path)}, subnet_.now);
  });
}

void Host::leave(const Gid& mgid, JoinState state) {
  if (has_port_alone) subnet_.remove_member(mgid, address.gid, state);
}

AddressHandle Host::handle_for(const Path& path) {
  AddressHandle& latest = latest_handle_[path.dgid];
  if (!handles.contains(latest) || handles[latest].first != path) {
    latest = AddressHandle{++handles_made_};
  }
  handles[latest].first = path;
  ++handles[latest].second;
  return latest;
}

Route Host::route(AddressHandle handle, Qpn qpn) {
  require(handles.contains(handle), "a route is made from a released handle");
  return Route{raw(handle) << 24 | raw(qpn)};
}

void Host::release(AddressHandle handle) {
  require(handles.contains(handle), "a handle is released twice");
  if (--handles[handle].second == 0) handles.erase(handle);
}

bool Host::send(Route route, EtherType type, ByteView payload, bool for_application) {
  if (send_room == 0) return false;
  --send_room;
  ++(for_application ? sent : own_packets);
  put_on_wire(route, type, payload);
  return true;
}

void Host::put_on_wire(Route route, EtherType type, ByteView payload) {
  const auto handle = handles.find(AddressHandle{raw(route) >> 24});
  require(handle != handles.end(), "a route outlives its handle");
  const Path& path = handle->second.first;
  require(payload.size() + 4 <= bytes_in(path.mtu), "a packet is longer than its path's MTU");
  subnet_.carry({lid,
                 {send_qpn(*this), address.gid},
                 path.dlid,
                 {static_cast<Qpn>(raw(route) & 0xffffff), path.dgid},
                 raw(type),
                 Bytes(payload.begin(), payload.end())});
}

void Host::notice(Severity severity, std::string_view text) {
  if (severity != Severity::debug) notices.emplace_back(text);
}

Subnet::Subnet(PKey key) : pkey{key} { groups[broadcast_mgid(pkey)].mlid = kFirstMulticastLid; }

Subnet::~Subnet() {
  for (Host* host : hosts_) {
    host->interface.detach(now);
    require(host->handles.empty(), "a handle outlives the detach");
    require(host->attached.empty(), "the QP is attached to a group after the detach");
  }
}

void Subnet::place(Node& node, const Node* beside) {
  const auto number = static_cast<std::uint16_t>(nodes_.size() + 1);
  node.lid = beside ? beside->lid : Lid{number};
  node.address.qpn = Qpn{0x100U * number};
  node.address.gid = beside ? beside->address.gid : Gid::from(0xfe80ULL << 48, Guid{number});
  ports[node.address.gid] = node.lid;
}

Host& Subnet::add_host(std::initializer_list<std::string_view> prefixes, Config config,
                       const Node* beside, Registry* process) {
  for (const auto prefix : prefixes) config.addresses.push_back(parse_prefix(prefix).value());
  config.port_guid = beside ? beside->address.gid.guid() : Guid{nodes_.size() + 1};
  config.pkey = pkey;
  Registry own_process;
  auto host = std::make_unique<Host>(*this, config, process ? *process : own_process);
  place(*host, beside);
  hosts_.push_back(host.get());
  nodes_.push_back(std::move(host));
  hosts_.back()->attach();
  run(sa_up ? 6s : 0s);
  for (Host* each : hosts_) each->frames.clear();
  return *hosts_.back();
}

LinuxPeer& Subnet::add_linux(std::initializer_list<std::string_view> addresses) {
  auto owned = std::make_unique<LinuxPeer>(*this);
  LinuxPeer& peer = *owned;
  place(peer, nullptr);
  nodes_.push_back(std::move(owned));
  for (const char* group : {"255.255.255.255", "224.0.0.1", "ff02::1"}) peer.join(ip(group));
  for (const auto address : addresses) peer.add_address(ip(address));
  return peer;
}

void Subnet::set_lid(Node& node, Lid lid) { ports[node.address.gid] = node.lid = lid; }

void Subnet::restart_sm() {
  sa_up = true;
  groups.clear();
  groups[broadcast_mgid(pkey)].mlid = Lid{next_mlid_++};
  for (const auto& node : nodes_) {
    if (std::ranges::count(hosts_, node.get()) != 0) continue;
    for (auto& [mgid, mlid] : node->attached) {
      if (const auto joined = add_member(mgid, node->address.gid, JoinState::full)) mlid = *joined;
    }
  }
}

Result<Lid, Failure> Subnet::add_member(const Gid& mgid, const Gid& port, JoinState state) {
  if (!groups.contains(mgid)) {
    if (state != JoinState::full || mgid == broadcast_mgid(pkey)) {
      return Failure{Failure::Kind::refused, "no such group"};
    }
    if (groups.size() >= max_groups) return Failure{Failure::Kind::exhausted, "no resources"};
    const bool folded = fold_solicited_groups && mgid.bytes[11] == 1 && mgid.bytes[12] == 0xff;
    groups[mgid].mlid = folded ? Lid{0xfff0} : Lid{next_mlid_++};
  }
  groups[mgid].members[port] |= raw(state);
  return groups[mgid].mlid;
}

void Subnet::remove_member(const Gid& mgid, const Gid& port, JoinState state) {
  if (!groups.contains(mgid)) return;
  auto& members = groups[mgid].members;
  if ((members[port] &= ~raw(state)) == 0) members.erase(port);
  const bool kept =
      std::ranges::any_of(members, [](const auto& member) { return member.second & 1; });
  if (!kept && mgid != broadcast_mgid(pkey)) groups.erase(mgid);
}

void Subnet::carry(WirePacket packet) {
  later(1us, [this, packet = std::move(packet)] {
    const Gid& mgid = packet.to.gid;
    const auto group = groups.find(mgid);
    for (const auto& node : nodes_) {
      const bool member = group != groups.end() && group->second.mlid == packet.dlid &&
                          group->second.members.contains(node->address.gid) &&
                          node->attached.contains(mgid) && node->attached[mgid] == packet.dlid;
      const bool addressed = node->lid == packet.dlid && node->address.qpn == packet.to.qpn &&
                             (!node->shares_lid || node->address.gid == packet.to.gid);
      if (member || addressed) node->receive(packet);
    }
  });
}

void Subnet::later(Duration delay, std::function<void()> event) {
  events_.emplace(now + delay, std::move(event));
}

void Subnet::run(Duration duration) {
  const Instant end = now + duration;
  for (unsigned rounds_at_once = 0;; ++rounds_at_once) {
    require(rounds_at_once < 100'000, "poll() keeps asking to be called at once");
    Instant next = kNever;
    for (Host* host : hosts_) next = std::min(next, host->serve());
    if (!events_.empty()) next = std::min(next, events_.begin()->first);
    if (next > end) break;
    if (std::exchange(now, next) != next) rounds_at_once = 0;
    while (!events_.empty() && events_.begin()->first <= now) {
      events_.extract(events_.begin()).mapped()();
    }
  }
  now = end;
}

}  // namespace ibpmd::ipoib::test
