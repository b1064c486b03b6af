#include "ibpmd/ipoib/control/claims.hpp"

#include <algorithm>

#include "ibpmd/ipoib/wire/arp.hpp"
#include "ibpmd/ipoib/wire/nd.hpp"

namespace ibpmd::ipoib {
namespace {

// Between announcements. Switches may take a while to forward for a port that has just come up.
constexpr std::array<Duration, 5> kAnnouncementWaits{100ms, 300ms, 600ms, 1s, 2s};
// An address that the application has not mentioned for this long may be another host's by now.
constexpr Duration kClaimLife = 1h;
// How many claims on either side of a neighbour's address it is told of by unicast.
constexpr unsigned kNearClaims = 8;
// Keeps the partition's lock out of most steps.
constexpr Duration kNotingInterval = 5ms;

// Not from the GUID or the MAC as they are: the kernel and the application make theirs from those.
IpAddress own_link_local(const Config& config) {
  IpAddress address;
  store_be<std::uint16_t>(address.bytes.data(), 0xfe80);
  store_be<std::uint64_t>(
      &address.bytes[8], hash_words(0, raw(default_mac(config.port_guid, config.pkey, config.id))));
  return address;
}

EtherType announcement_type(const IpAddress& address) {
  return address.is_ipv4() ? EtherType::arp : EtherType::ipv6;
}

}  // namespace

Claims::Claims(Context& context, Groups& groups, Neighbours& neighbours)
    : context_{context},
      groups_{groups},
      neighbours_{neighbours},
      mac_{default_mac(context.config.port_guid, context.config.pkey, context.config.id)},
      port_{context.partition->add_port(mac_, *context.fast)} {
  for (const IpPrefix& own : context.config.addresses) {
    context.partition->claim(port_, own.address, Claim{});
  }
  sync();
  update_receiver();
}

Claims::~Claims() { context_.partition->remove_port(port_); }

void Claims::set_mac(Mac mac) {
  mac_ = mac;
  context_.partition->set_mac(port_, mac, context_.now);
  sync();
  has_stations_ = std::ranges::any_of(held_, [&](const auto& entry) {
    return !entry.second.is_answered() && entry.second.mac != mac;
  });
  update_receiver();
}

void Claims::take_other_macs(bool on) {
  takes_other_macs_ = on;
  update_receiver();
}

void Claims::update_receiver() {
  context_.fast->set_receiver(mac_, takes_other_macs_ && has_stations_);
}

void Claims::note_station(Mac mac) {
  has_stations_ |= mac != mac_;
  update_receiver();
}

// A bond that falls back to its primary member sets no MAC, as both members have the bond's. Only
// its bursts show which member it uses.
void Claims::note_sending() {
  if (!context_.is_up() || context_.now - sending_noted_ < kNotingInterval) return;
  sending_noted_ = context_.now;
  context_.partition->take_over(port_, context_.now);
  sync();
}

void Claims::note_polled() {
  if (!context_.is_up() || context_.now - poll_noted_ < kNotingInterval) return;
  poll_noted_ = context_.now;
  context_.partition->note_polled(port_, context_.now);
  context_.partition->take_over(port_, context_.now);
  sync();
}

void Claims::on_link_change() {
  context_.partition->set_link(port_, context_.own_address(), context_.is_up());
  sync();
  announcements_sent_.clear();
  announcements_due_ = {};
  announce_all();
}

void Claims::sync() {
  const std::uint64_t version = context_.partition->version();
  if (std::exchange(version_, version) == version) return;
  const std::map<IpAddress, Claim> wanted = context_.partition->claims_of(port_);
  for (auto at = held_.begin(); at != held_.end();) {
    const IpAddress address = (at++)->first;
    if (!wanted.contains(address)) let_go(address);
  }
  bool taken_over = false;
  for (const auto& [address, claim] : wanted) {
    if (!held_.contains(address)) {
      start_announcing(address);
      taken_over = true;
    }
    hold(address, claim);
  }
  if (taken_over && context_.is_up()) neighbours_.confirm_all();
}

void Claims::hold(const IpAddress& address, const Claim& claim) {
  context_.fast->set_claim(address, claim.mac, claim.is_answered());
  if (!claim.is_answered()) note_station(claim.mac);
  if (!held_.insert_or_assign(address, claim).second) return;
  if (Neighbour* const former = neighbours_.find(address)) {
    neighbours_.remove(*former, Drop::reflected);
  }
  if (!address.is_ipv4()) groups_.listen(solicited_node(address));
}

void Claims::let_go(const IpAddress& address) {
  context_.fast->erase_claim(address);
  held_.erase(address);
  if (!address.is_ipv4()) groups_.unlisten(solicited_node(address));
}

void Claims::record(const IpAddress& address, const Claim& claim, bool pinned) {
  if (context_.partition->claim(port_, address, claim, pinned)) hold(address, claim);
  if (held_.contains(address) && context_.partition->version() == version_ + 1) ++version_;
}

void Claims::answer_for(const IpAddress& address) {
  record(address, Claim{}, false);
  sync();
  start_announcing(address);
}

void Claims::stop_answering_for(const IpAddress& address) {
  context_.partition->withdraw_answered(port_, address);
  sync();
}

const Claim* Claims::find(const IpAddress& address) const {
  const auto found = held_.find(address);
  return found == held_.end() ? nullptr : &found->second;
}

void Claims::claim(const IpAddress& address, Mac mac, std::optional<bool> router) {
  const Claim* const old = find(address);
  if (!address.is_unicast() || mac == kNoMac) return;
  const Claim fresh{mac, router.value_or(old && old->router), context_.now};
  if (old && old->is_answered()) {
    // Hosts drop a router whose neighbour advertisements do not say that it is one.
    if (old->router != fresh.router) context_.partition->set_router(address, fresh.router);
    return sync();
  }
  if (old && old->mac == mac && old->router == fresh.router && context_.now - old->renewed < 1min) {
    return;
  }
  record(address, fresh, false);
  sync();
}

bool Claims::yield(const IpAddress& address, const LinkAddress& rival, bool moves) {
  const Claim* const claim = find(address);
  if (!claim) return true;
  // A port that held it until a moment ago.
  if (context_.partition->is_sibling(rival)) return false;
  if (claim->is_answered() || !moves) {
    context_.notice(Topic::conflict, Severity::warning, "our address {} is also used by {}",
                    to_string(address), to_string(rival));
    return false;
  }
  context_.partition->withdraw(address);
  sync();
  return !held_.contains(address);
}

bool Claims::is_live(const Claim& claim) const {
  return claim.is_answered() || context_.now - claim.renewed < kClaimLife;
}

// In a sorted list, the longest common prefix is with one of the two that stand next to it.
std::optional<IpAddress> Claims::nearest(const IpAddress& target) const {
  std::optional<IpAddress> best;
  const auto distance = [&](const IpAddress& address) {
    return std::pair{address.high() ^ target.high(), address.low() ^ target.low()};
  };
  const auto consider = [&](const auto& entry) {
    if (entry.first.family() != target.family() || !is_live(entry.second)) return;
    if (!best || distance(entry.first) < distance(*best)) best = entry.first;
  };
  const auto above = held_.lower_bound(target);
  if (above != held_.end()) consider(*above);
  if (above != held_.begin()) consider(*std::prev(above));
  return best;
}

IpAddress Claims::source_for(const IpAddress& target, unsigned attempt) {
  for (const IpPrefix& own : context_.config.addresses) {
    if (own.contains(target) && held_.contains(own.address)) return own.address;
  }
  const std::optional<IpAddress> claimed = nearest(target);
  if (target.is_ipv4()) {
    // A host may ignore a request from outside its subnet, but it answers a probe.
    return claimed && attempt != 2 ? *claimed : IpAddress::ipv4(0);
  }
  if (claimed) return *claimed;
  const IpAddress link_local = own_link_local(context_.config);
  if (!held_.contains(link_local)) record(link_local, Claim{}, true);
  return link_local;
}

void Claims::start_announcing(const IpAddress& address) {
  if (!context_.is_up()) return;
  announcements_sent_[address] = 0;
  announcements_due_.set(address, context_.now);
}

void Claims::announce_all() {
  for (const auto& entry : held_) start_announcing(entry.first);
  if (!nearest(IpAddress::ipv4(0))) start_announcing(IpAddress::ipv4(0));
}

// `to` matters only for IPv6.
Bytes Claims::announcement(const IpAddress& address, const IpAddress& to,
                           const LinkAddress& own) const {
  if (address.is_ipv4()) {
    return context_.with_steering(IpoibArp{ArpOperation::request, own, address, {}, address});
  }
  const std::uint8_t flags = kNdOverride | (held_.at(address).router ? kNdRouter : 0);
  return context_.with_steering(make_nd(NdType::advertisement, flags, address, to, address, own));
}

void Claims::announce(const IpAddress& address) {
  if (const Claim* const claim = find(address); claim && is_live(*claim)) {
    const IpAddress everyone = address.is_ipv4() ? address : all_nodes(Family::ipv6);
    groups_.send(everyone, {announcement_type(address),
                            announcement(address, everyone, context_.own_address()), true});
  } else if (address.is_unspecified()) {
    // With no address to announce, a probe still tells peers where to send their replies.
    const std::optional<IpAddress> target = neighbours_.any_wanted_ipv4();
    if (!target) return;
    const Bytes arp = context_.with_steering(
        IpoibArp{ArpOperation::request, context_.own_address(), address, {}, *target});
    groups_.send(address, {EtherType::arp, arp, true});
  }
}

void Claims::announce_to(const IpAddress& neighbour, Route route, const LinkAddress& own,
                         const IpAddress& except) {
  auto first = held_.lower_bound(neighbour);
  auto last = first;
  for (unsigned count = 0; count < kNearClaims; ++count) {
    if (first != held_.begin()) --first;
    if (last != held_.end()) ++last;
  }
  for (; first != last; ++first) {
    const auto& [address, claim] = *first;
    if (address == except || address.family() != neighbour.family() || !is_live(claim)) continue;
    const Bytes packet = announcement(address, neighbour, own);
    if (!context_.transmit({announcement_type(address), packet, true}, route, context_.link_mtu)) {
      return;
    }
  }
}

Instant Claims::poll() {
  for (unsigned left = Context::kPollBudget; left > 0 && !context_.congested; --left) {
    const auto address = announcements_due_.take_expired(context_.now);
    if (!address) break;
    announce(*address);
    const unsigned sent = announcements_sent_[*address]++;
    if (sent < kAnnouncementWaits.size()) {
      announcements_due_.set(*address, context_.now + kAnnouncementWaits[sent]);
    } else {
      announcements_sent_.erase(*address);
    }
  }
  return std::max(announcements_due_.next_deadline(), context_.now + Context::kCongestionPause);
}

std::vector<ClaimInfo> Claims::list() const {
  std::vector<ClaimInfo> list;
  list.reserve(held_.size());
  for (const auto& [address, claim] : held_) {
    list.push_back({address, claim.is_answered() ? mac_ : claim.mac, claim.is_answered()});
  }
  return list;
}

}  // namespace ibpmd::ipoib
