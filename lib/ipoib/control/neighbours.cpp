#include "ibpmd/ipoib/control/neighbours.hpp"

#include "ibpmd/ib/text.hpp"
#include "ibpmd/ipoib/wire/packet.hpp"

namespace ibpmd::ipoib {
namespace {

constexpr std::size_t kLidsPerPage = 256;
// A host may have thousands of addresses. The newest of them speak for the rest.
constexpr unsigned kMostAtOneLid = 32;
constexpr Duration kPinInterval = 1s;
// Three times the period at which a peer like ourselves asks again.
constexpr Duration kRivalryMemory = 90s;
// To join the broadcast group, and for peers to read one of the first three announcements.
constexpr Duration kAnnouncingTime = 1s;

using HookOf = Neighbour::Hook Neighbour::*;

void link_in(Neighbour& neighbour, HookOf hook, Neighbour*& first) {
  neighbour.*hook = {first, &first};
  if (first) (first->*hook).from = &(neighbour.*hook).next;
  first = &neighbour;
}

void link_out(Neighbour& neighbour, HookOf hook) {
  const Neighbour::Hook old = std::exchange(neighbour.*hook, {});
  if (old.from) *old.from = old.next;
  if (old.next) (old.next->*hook).from = old.from;
}

bool is_arp_or_nd(const Datagram& datagram) {
  IpPacket packet;
  return datagram.type == EtherType::arp ||
         (!packet.parse(datagram.type, datagram.payload.data(), datagram.payload.size()) &&
          packet.past_extensions().is_nd());
}

// Indexed by Neighbour::State.
constexpr std::array<std::string_view, 5> kStateNames{"resolving", "known", "confirming",
                                                      "reachable", "probing"};

}  // namespace

Neighbours::Neighbours(Context& context, Solicit solicit)
    : context_{context},
      solicit_{std::move(solicit)},
      paths_{context, [this](Peer& peer, Lid old_dlid) { on_path_change(peer, old_dlid); }},
      by_lid_(0x10000 / kLidsPerPage) {}

Neighbours::~Neighbours() {
  for (const auto& entry : table_) {
    if (is_ipv6_neighbour(entry.first)) context_.partition->release(entry.first);
  }
}

Neighbour* Neighbours::find(Mac mac) {
  const auto found = table_.find(mac);
  return found == table_.end() ? nullptr : &found->second;
}

Neighbour* Neighbours::find(const IpAddress& address) {
  Neighbour* const neighbour = find(context_.partition->mac_of(address));
  return neighbour && neighbour->address == address ? neighbour : nullptr;
}

Neighbour* Neighbours::add(const IpAddress& address, Mac stranger) {
  std::optional<Mac> mac = stranger;
  if (stranger == kNoMac) {
    mac = address.is_ipv4() ? context_.partition->mac_of(address)
                            : context_.partition->reserve(address);
  }
  if (!mac) return nullptr;
  Neighbour& neighbour = table_[*mac];
  neighbour.mac = *mac;
  neighbour.address = address;
  neighbour.heard = context_.now;
  ++resolving_;
  return &neighbour;
}

bool Neighbours::send(const IpAddress& address, const Datagram& datagram) {
  Neighbour* neighbour = find(address);
  if (!neighbour) {
    const bool has_room = make_room_to_resolve();
    if (!has_room && datagram.waiter) {
      without_room_.push(context_, datagram, false);
      return true;
    }
    neighbour = has_room ? add(address) : nullptr;
    if (!neighbour) {
      context_.notice(Topic::full, Severity::warning,
                      "cannot resolve {}: {} other addresses have not answered yet",
                      to_string(address), resolving_);
      return false;
    }
    resolutions_.emplace_back(neighbour->mac, context_.now);
    urgent_due_.set(neighbour->mac, context_.now);
  }
  send(*neighbour, datagram);
  return true;
}

bool Neighbours::make_room_to_resolve() {
  for (; !resolutions_.empty(); resolutions_.pop_front()) {
    const auto [mac, began] = resolutions_.front();
    Neighbour* const oldest = find(mac);
    if (!oldest || oldest->peer) continue;
    if (resolving_ < kMaxResolving || context_.now - began < kShortestResolution) break;
    remove(*oldest, Drop::neighbours_full);
  }
  return resolving_ < kMaxResolving;
}

// Only a neighbour that the application never sent to gives way.
bool Neighbours::make_room() {
  if (table_.size() - resolving_ < kMaxKnown) return true;
  for (unsigned looked = 0; looked < 64; ++looked) {
    const std::size_t bucket = eviction_bucket_++ % table_.bucket_count();
    for (auto at = table_.begin(bucket); at != table_.end(bucket); ++at) {
      if (at->second.wanted || !at->second.peer) continue;
      remove(at->second, Drop::neighbours_full);
      return true;
    }
  }
  context_.notice(Topic::full, Severity::warning, "the neighbour table is full, with {} in use",
                  kMaxKnown);
  return false;
}

void Neighbours::remove(Neighbour& neighbour, Drop reason) {
  const Mac mac = neighbour.mac;
  context_.fast->erase_neighbour(mac);
  if (auto backlog = backlogs_.extract(mac)) backlog.mapped().drop(context_, reason);
  blocked_.erase(mac);
  urgent_due_.cancel(mac);
  probes_due_.cancel(mac);
  if (!neighbour.peer) --resolving_;
  move_to_lid(neighbour, Lid{});
  leave_peer(neighbour);
  if (is_ipv6_neighbour(mac)) context_.partition->release(mac);
  table_.erase(mac);
}

void Neighbours::leave_peer(Neighbour& neighbour) {
  link_out(neighbour, &Neighbour::at_peer);
  Peer* const peer = std::exchange(neighbour.peer, nullptr);
  if (peer && !peer->second.first) paths_.remove(*peer);
}

void Neighbours::learn(const IpAddress& address, const Sender& sender, Lid lid) {
  Neighbour* neighbour = find(address);
  if (!neighbour || !neighbour->peer) {
    if (!make_room()) return;
    if (!neighbour) neighbour = add(address);
    if (!neighbour) return;
  }
  // A stranger cannot be asked whether it is still there, so a host with an address supersedes it.
  Neighbour* const stranger = find(stranger_mac(context_.config.pkey, lid));
  if (stranger && stranger->link_address() != sender.address) remove(*stranger, Drop::unresolved);
  update(*neighbour, sender, lid);
}

void Neighbours::learn_stranger(const Sender& sender, Lid lid) {
  const LinkAddress& link_address = sender.address;
  const Mac mac = stranger_mac(context_.config.pkey, lid);
  Neighbour* stranger = find(mac);
  if (stranger && stranger->link_address() != link_address) {
    rivalries_[lid].last = stranger->link_address();
  }
  if (const auto found = rivalries_.find(lid); found != rivalries_.end()) {
    Rivalry& rivalry = found->second;
    if (rivalry.last != link_address) {
      // A new QPN may be the same host after a reset, unless the old one is heard again.
      rivalry.several |=
          rivalry.last.gid != link_address.gid || rivalry.before_last == link_address;
      rivalry.before_last = std::exchange(rivalry.last, link_address);
      rivalry.expires = context_.now + kRivalryMemory;
    }
    if (rivalry.several) {
      if (stranger) remove(*stranger, Drop::unresolved);
      return;
    }
  }
  if (!stranger && make_room()) stranger = add(IpAddress::ipv4(0), mac);
  if (stranger) update(*stranger, sender, lid);
}

void Neighbours::update(Neighbour& neighbour, const Sender& sender, Lid lid) {
  const LinkAddress& link_address = sender.address;
  const bool has_moved = !neighbour.peer || neighbour.link_address() != link_address;
  if (has_moved) {
    if (neighbour.peer) {
      neighbour.introduced = false;
      enter(neighbour, Neighbour::State::known);
    } else {
      --resolving_;
      // It may have had our IP address from an earlier process.
      neighbour.outdated = context_.now < announced_by_ && !neighbour.address.is_unspecified();
    }
    neighbour.qpn = raw(link_address.qpn);
    if (!neighbour.peer || neighbour.peer->first != link_address.gid) {
      // The old route must be gone before its handle is.
      if (neighbour.peer) withdraw_route(neighbour);
      move_to_lid(neighbour, Lid{});
      leave_peer(neighbour);
      neighbour.peer = &paths_.find_or_add(link_address.gid);
      link_in(neighbour, &Neighbour::at_peer, neighbour.peer->second.first);
    }
    if (neighbour.lid != Lid{}) update_senders(neighbour.lid);
  }
  neighbour.flags = link_address.flags >> 4;
  // A stale QPN is a black hole, so a packet without a Steering clears the last one.
  if (has_moved || lid != Lid{}) set_steering(neighbour, sender.steering);
  confirm(neighbour, lid);
}

void Neighbours::set_steering(Neighbour& neighbour, const std::optional<Steering>& steering) {
  if (!steering) return neighbour.steering.reset();
  // A host's addresses share one.
  const Neighbour* const newest = neighbour.peer->second.first;
  const Neighbour* const own = &neighbour;
  for (const Neighbour* other :
       {own, newest, static_cast<const Neighbour*>(newest->at_peer.next)}) {
    if (!other || !other->steering || *other->steering != *steering) continue;
    neighbour.steering = other->steering;
    return;
  }
  neighbour.steering = std::make_shared<const Steering>(*steering);
}

LinkAddress Neighbours::own_address_for(Neighbour* neighbour) {
  if (!neighbour || !neighbour->peer || neighbour->steering || !context_.steering) {
    return context_.own_address();
  }
  if (neighbour->pin == 0) {
    std::uint8_t& last = last_pin_[raw(neighbour->address.family())];
    neighbour->pin = last = last % context_.steering->qpns.size() + 1;
  }
  return context_.own_address(neighbour->pin);
}

void Neighbours::pin_again(Lid lid) {
  const auto& page = by_lid_[raw(lid) / kLidsPerPage];
  Neighbour* at = page ? (*page)[raw(lid) % kLidsPerPage] : nullptr;
  for (unsigned left = kMostAtOneLid; at && left > 0; at = at->at_lid.next, --left) {
    if (at->address.is_unspecified() || context_.now - at->pinned < kPinInterval ||
        own_address_for(at) == context_.own_address()) {
      continue;
    }
    if (!at->has_path()) {
      paths_.want(*at->peer);
      continue;
    }
    at->pinned = context_.now;
    ++pins_renewed_;
    solicit_({at->address, route_of(*at), 0, true});
  }
}

void Neighbours::confirm(Neighbour& neighbour, Lid lid) {
  PeerState& peer = neighbour.peer->second;
  if (lid == Lid{}) {
    lid = neighbour.lid != Lid{} ? neighbour.lid : peer.dlid;
  } else if (lid != peer.dlid) {
    // A port with several LIDs may always send from another, so only a change is urgent.
    if (lid != neighbour.lid) paths_.recheck(*neighbour.peer, lid);
    peer.stale |= peer.has_path();
  }
  move_to_lid(neighbour, lid);
  neighbour.heard = context_.now;
  if (neighbour.state != Neighbour::State::confirming) enter(neighbour, Neighbour::State::known);
  advance(neighbour);
}

void Neighbours::move_to_lid(Neighbour& neighbour, Lid lid) {
  const Lid old = std::exchange(neighbour.lid, lid);
  if (old == lid) return;
  if (old != Lid{}) {
    link_out(neighbour, &Neighbour::at_lid);
    update_senders(old);
  }
  if (lid != Lid{}) {
    auto& page = by_lid_[raw(lid) / kLidsPerPage];
    if (!page) page = std::make_unique<std::array<Neighbour*, kLidsPerPage>>();
    link_in(neighbour, &Neighbour::at_lid, (*page)[raw(lid) % kLidsPerPage]);
    update_senders(lid);
  }
}

void Neighbours::update_senders(Lid lid) {
  const Neighbour* const newest = (*by_lid_[raw(lid) / kLidsPerPage])[raw(lid) % kLidsPerPage];
  bool one_peer = newest != nullptr;
  std::array<Mac, 2> oldest{};
  std::array<unsigned, 2> count{};
  const Neighbour* at = newest;
  for (unsigned left = kMostAtOneLid; at && left > 0; at = at->at_lid.next, --left) {
    one_peer &= at->link_address() == newest->link_address();
    if (at->address.is_unspecified()) continue;
    oldest[raw(at->address.family())] = at->mac;
    ++count[raw(at->address.family())];
  }
  for (const Family family : {Family::ipv4, Family::ipv6}) {
    Mac mac = oldest[raw(family)] != kNoMac ? oldest[raw(family)] : oldest[1 - raw(family)];
    if (mac == kNoMac && newest) mac = newest->mac;
    context_.fast->set_sender(family, lid, one_peer ? mac : kNoMac,
                              one_peer && !at && count[raw(family)] <= 1);
    if (!newest) context_.fast->set_answerer(family, lid, kNoMac);
  }
}

void Neighbours::on_path_change(Peer& peer, Lid old_dlid) {
  const PeerState& state = peer.second;
  for (Neighbour* at = state.first; at; at = at->at_peer.next) {
    if (!state.has_path()) {
      if (auto backlog = backlogs_.extract(at->mac)) backlog.mapped().drop(context_, Drop::no_path);
      withdraw_route(*at, FastPath::kPathRefused);
      if (at->state != Neighbour::State::probing) enter(*at, Neighbour::State::known);
      // Its port has gone, so its address may be on another.
      if (at->wanted) start_probing(*at);
      continue;
    }
    if (at->lid == Lid{} || at->lid == old_dlid) move_to_lid(*at, state.dlid);
    if (at->wanted && old_dlid != state.dlid) {
      context_.notice(Topic::resolved, Severity::info,
                      "neighbour {} is at LID {}, QPN {:#x}, GID {}",
                      at->address.is_unspecified() ? to_string(at->mac) : to_string(at->address),
                      raw(state.dlid), raw(at->link_address().qpn), to_string(peer.first));
    }
    advance(*at);
  }
}

Route Neighbours::route_of(const Neighbour& neighbour) const {
  return context_.link.route(neighbour.peer->second.handle, Qpn{neighbour.qpn});
}

std::uint32_t Neighbours::limit_of(const Neighbour& neighbour) const {
  return std::min(ip_mtu(neighbour.peer->second.mtu), context_.link_mtu);
}

void Neighbours::update_fast_path(const Neighbour& neighbour) {
  if (!neighbour.has_route() || context_.loops_back) return withdraw_route(neighbour);
  const Route route = neighbour.steering
                          ? context_.link.route(neighbour.peer->second.handle, neighbour.steering)
                          : route_of(neighbour);
  context_.fast->set_neighbour(neighbour.mac, neighbour.address, neighbour.lid, route,
                               limit_of(neighbour));
}

void Neighbours::withdraw_route(const Neighbour& neighbour, std::uint32_t why) {
  context_.fast->set_neighbour(neighbour.mac, neighbour.address, neighbour.lid, Route{}, why);
}

void Neighbours::note_acknowledged(const IpAddress& address) {
  Neighbour* const neighbour = find(address);
  if (!neighbour) return;
  neighbour->introduced = true;
  if (!neighbour->outdated) return;
  neighbour->outdated = false;
  enter(*neighbour, Neighbour::State::known);
  advance(*neighbour);
}

void Neighbours::confirm_all() {
  announced_by_ = context_.now + kAnnouncingTime;
  for (auto& [mac, neighbour] : table_) {
    if (!neighbour.peer || neighbour.address.is_unspecified()) continue;
    neighbour.outdated = true;
    enter(neighbour, Neighbour::State::known);
    withdraw_route(neighbour);
    if (backlogs_.contains(mac)) blocked_.insert(mac);
  }
}

// For one that has a path: makes sure that it can reply.
void Neighbours::greet(Neighbour& neighbour) {
  using State = Neighbour::State;
  if (neighbour.outdated) {
    if (!neighbour.wanted || neighbour.state == State::confirming) return;
    enter(neighbour, State::confirming);
    return solicit(neighbour);
  }
  if (neighbour.state == State::known) enter(neighbour, State::reachable);
  // One that has moved may be a new process, which does not know us.
  if (neighbour.wanted && !neighbour.introduced && !neighbour.address.is_unspecified()) {
    neighbour.introduced = true;
    solicit_({neighbour.address, route_of(neighbour)});
  }
}

// Takes whatever steps have become possible for a neighbour that has been heard from.
void Neighbours::advance(Neighbour& neighbour) {
  if (neighbour.has_path()) greet(neighbour);
  update_fast_path(neighbour);
  const auto backlog = backlogs_.find(neighbour.mac);
  if (backlog != backlogs_.end()) {
    if (!neighbour.has_path()) return paths_.want(*neighbour.peer);
    if (neighbour.outdated && neighbour.wanted) return;
    if (!backlog->second.flush(context_, route_of(neighbour), limit_of(neighbour))) {
      blocked_.insert(neighbour.mac);
      return;
    }
    backlogs_.erase(backlog);
  }
}

void Neighbours::send(Neighbour& neighbour, const Datagram& datagram) {
  neighbour.used = context_.now;
  const bool is_first = !backlogs_.contains(neighbour.mac);
  const bool resolves = is_arp_or_nd(datagram);
  if (is_first && resolves) neighbour.introduced = true;
  if (!datagram.own && !neighbour.wanted) {
    neighbour.wanted = true;
    // One that we only overheard could not reply to our LID. Data leaves by another QP than our
    // solicitation and can overtake it, so it waits for the answer.
    if (neighbour.peer && !neighbour.introduced && !neighbour.address.is_unspecified()) {
      neighbour.outdated = true;
    }
  }
  if (neighbour.has_path()) greet(neighbour);
  // Its slots may all have been taken when it got its route.
  if (datagram.waiter && neighbour.has_route()) update_fast_path(neighbour);
  // An outdated neighbour may be waiting for our acknowledgement as we are for its.
  if (neighbour.has_path() && (neighbour.outdated ? resolves : is_first)) {
    if (context_.transmit(datagram, route_of(neighbour), limit_of(neighbour))) return;
    blocked_.insert(neighbour.mac);
  }
  Backlog& backlog = backlogs_[neighbour.mac];
  backlog.push(context_, datagram, neighbour.peer != nullptr);
  if (backlog.empty()) backlogs_.erase(neighbour.mac);
  if (neighbour.peer && !neighbour.has_path()) paths_.want(*neighbour.peer);
}

void Neighbours::detach() {
  without_room_.drop(context_, Drop::link_down);
  for (auto& entry : backlogs_) entry.second.drop(context_, Drop::link_down);
  backlogs_.clear();
  blocked_.clear();
  for (auto at = table_.begin(); at != table_.end();) {
    Neighbour& neighbour = (at++)->second;
    if (!neighbour.peer) {
      remove(neighbour, Drop::link_down);
    } else {
      enter(neighbour, Neighbour::State::known);
      withdraw_route(neighbour);
    }
  }
  paths_.drop_all();
}

std::optional<IpAddress> Neighbours::any_wanted_ipv4() const {
  for (const auto& [mac, neighbour] : table_) {
    if (neighbour.wanted && neighbour.peer && is_ipv4_neighbour(mac)) return neighbour.address;
  }
  return std::nullopt;
}

std::vector<NeighbourInfo> Neighbours::list(Instant now) const {
  std::vector<NeighbourInfo> list;
  list.reserve(table_.size());
  for (const auto& [mac, neighbour] : table_) {
    const auto backlog = backlogs_.find(mac);
    list.push_back({mac, neighbour.address, kStateNames[raw(neighbour.state)],
                    neighbour.link_address(), neighbour.lid,
                    neighbour.has_path() ? limit_of(neighbour) : 0, now - neighbour.heard,
                    backlog == backlogs_.end() ? 0 : backlog->second.size()});
  }
  std::ranges::sort(list, {}, &NeighbourInfo::address);
  return list;
}

}  // namespace ibpmd::ipoib
