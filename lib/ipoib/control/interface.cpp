#include "ibpmd/ipoib/control/interface.hpp"

#include <algorithm>
#include <cerrno>

#include "ibpmd/base/stopwatch.hpp"
#include "ibpmd/ipoib/control/translator.hpp"

namespace ibpmd::ipoib {

struct Interface::Parts {
  static constexpr Duration kPause = 500ms;

  Parts(const Config& config, Link& link, Registry& registry)
      : context{config, link, registry},
        groups{context},
        neighbours{context, [this](const auto& solicitation) { translator.solicit(solicitation); }},
        claims{context, groups, neighbours},
        translator{context, groups, neighbours, claims} {}

  // Every call that gives the time starts here.
  Parts& at(Instant now) {
    const bool was_paused = context.attached && now - context.now > kPause;
    context.now = now;
    context.ran = stopwatch.read(now);
    // Not every adapter counts what it dropped meanwhile.
    if (was_paused) neighbours.on_arrivals_lost();
    claims.sync();
    return *this;
  }

  // Follows the broadcast group.
  void update_link() {
    if (std::exchange(link_mtu, context.link_mtu) == context.link_mtu) return;
    context.fast->set_link_up(context.is_up());
    // Also when only the MTU has changed, as every route has it built in.
    neighbours.detach();
    if (context.is_up()) neighbours.confirm_all();
    claims.on_link_change();
  }

  template <class T>
  void note_result(const Result<T, Failure>& result) {
    const bool away = !result && result.error().kind == Failure::Kind::no_answer;
    if (std::exchange(context.sa_away, away) && !away) {
      groups.retry_unanswered();
      neighbours.paths().retry_unanswered();
    }
  }

  void update_filter() {
    context.fast->set_all_multicast(promiscuous || all_multicast);
    claims.take_other_macs(promiscuous || has_more_macs);
  }

  Context context;
  Groups groups;
  Neighbours neighbours;
  Claims claims;
  Translator translator;
  std::uint32_t link_mtu = 0;
  bool detaching = false;  // A detach that ran out of memory is finished by the next.
  bool promiscuous = false;
  bool all_multicast = false;
  bool has_more_macs = false;
  std::vector<IpAddress> guessed_groups;
  Instant next_tick;
  Stopwatch stopwatch;
};

Interface::Interface(const Config& config, Link& link, Registry& registry)
    : parts_{std::make_unique<Parts>(config, link, registry)} {
  parts_->groups.listen(all_nodes(Family::ipv4));
  parts_->groups.listen(all_nodes(Family::ipv6));
  for (const IpAddress& group : config.groups) parts_->groups.listen(group);
}

Interface::~Interface() = default;

const FastPath& Interface::fast_path() const noexcept { return *parts_->context.fast; }

void Interface::set_mac(Mac mac, Instant now) { parts_->at(now).claims.set_mac(mac); }

void Interface::set_promiscuous(bool on) {
  parts_->promiscuous = on;
  parts_->update_filter();
}

void Interface::set_has_more_macs(bool has) {
  parts_->has_more_macs = has;
  parts_->update_filter();
}

void Interface::set_steering(std::optional<Steering> steering, Instant now) {
  Parts& parts = parts_->at(now);
  if (steering == parts.context.steering) return;
  parts.context.steering = std::move(steering);
  parts.claims.announce_all();
}

void Interface::set_loopback(bool on, std::optional<Route> to_self) {
  Context& context = parts_->context;
  context.loops_back = on;
  const std::uint32_t limit =
      to_self && context.is_up() ? context.link_mtu : FastPath::kPathRefused;
  context.fast->set_loopback(to_self.value_or(Route{}), on ? limit : 0);
}

void Interface::set_all_multicast(bool on) {
  parts_->all_multicast = on;
  parts_->update_filter();
}

void Interface::set_multicast_macs(std::span<const Mac> macs, Instant now) {
  Parts& parts = parts_->at(now);
  // The new list first, so that a group on both is never left.
  const std::vector<IpAddress> old = std::exchange(parts.guessed_groups, {});
  for (const Mac mac : macs) {
    for (const IpAddress& group : guess_groups(mac)) {
      parts.groups.listen(group);
      parts.guessed_groups.push_back(group);
    }
  }
  for (const IpAddress& group : old) parts.groups.unlisten(group);
}

Status Interface::add_address(const IpPrefix& prefix, Instant now) {
  Parts& parts = parts_->at(now);
  std::vector<IpPrefix>& addresses = parts.context.config.addresses;
  if (!prefix.address.is_unicast() || prefix.length > (prefix.address.is_ipv4() ? 32 : 128)) {
    return Error{
        EINVAL, fmt::format("{} is not a unicast address with a prefix length", to_string(prefix))};
  }
  if (std::ranges::count(addresses, prefix) != 0) return {};
  if (addresses.size() >= Config::kMaxAddresses) {
    return Error{ENOSPC, fmt::format("a port takes at most {} addresses", Config::kMaxAddresses)};
  }
  addresses.push_back(prefix);
  parts.context.fast->set_subnets(addresses);
  parts.claims.answer_for(prefix.address);
  return {};
}

Status Interface::remove_address(const IpPrefix& prefix, Instant now) {
  Parts& parts = parts_->at(now);
  std::vector<IpPrefix>& addresses = parts.context.config.addresses;
  if (std::erase(addresses, prefix) == 0) {
    return Error{ENOENT, fmt::format("{} is not an address of this port", to_string(prefix))};
  }
  parts.context.fast->set_subnets(addresses);
  if (std::ranges::count(addresses, prefix.address, &IpPrefix::address) == 0) {
    parts.claims.stop_answering_for(prefix.address);
  }
  return {};
}

Status Interface::join_group(const IpAddress& group, Instant now) {
  Parts& parts = parts_->at(now);
  std::vector<IpAddress>& groups = parts.context.config.groups;
  if (!group.is_multicast()) {
    return Error{EINVAL, fmt::format("{} is not a multicast address", to_string(group))};
  }
  if (std::ranges::count(groups, group) != 0) return {};
  if (groups.size() >= Config::kMaxGroups) {
    return Error{ENOSPC, fmt::format("a port takes at most {} groups", Config::kMaxGroups)};
  }
  groups.push_back(group);
  parts.groups.listen(group);
  return {};
}

Status Interface::leave_group(const IpAddress& group, Instant now) {
  Parts& parts = parts_->at(now);
  std::size_t times = std::erase(parts.context.config.groups, group);
  if (times == 0) {
    return Error{ENOENT, fmt::format("{} is not a group of this port", to_string(group))};
  }
  for (; times > 0; --times) parts.groups.unlisten(group);
  return {};
}

const Config& Interface::config() const noexcept { return parts_->context.config; }

void Interface::attach(const Attachment& attachment, Instant now) {
  detach(now);
  Context& context = parts_->context;
  context.attachment = attachment;
  context.attached = true;
  context.fast->set_attachment(attachment);
  parts_->groups.rejoin_all();
}

void Interface::detach(Instant now) {
  Parts& parts = parts_->at(now);
  if (std::exchange(parts.context.attached, false)) parts.detaching = true;
  if (!parts.detaching) return;
  parts.context.sa_away = false;
  parts.groups.detach();
  parts.update_link();
  parts.neighbours.detach();
  parts.detaching = false;
}

void Interface::on_subnet_change(Lid lid, Instant now) {
  Parts& parts = parts_->at(now);
  if (!parts.context.attached) return;
  parts.groups.rejoin_all();
  parts.neighbours.paths().refresh_all();
  if (std::exchange(parts.context.attachment.lid, lid) == lid) return;
  parts.neighbours.confirm_all();
  parts.claims.announce_all();
}

void Interface::on_arrivals_lost(Instant now) { parts_->at(now).neighbours.on_arrivals_lost(); }

void Interface::on_unicast_at_first_qp(Lid lid, Instant now) {
  parts_->at(now).neighbours.pin_again(lid);
}

std::uint64_t Interface::pins_renewed() const noexcept { return parts_->neighbours.pins_renewed(); }

void Interface::on_polled(Instant now) { parts_->at(now).claims.note_polled(); }

void Interface::on_trap(Trap trap, const Gid& gid, Instant now) {
  Parts& parts = parts_->at(now);
  if (trap == Trap::group_created || trap == Trap::group_deleted) {
    parts.groups.on_trap(gid);
  } else {
    parts.neighbours.paths().on_trap(gid);
  }
}

void Interface::on_control(ByteView datagram, Arrival arrival, Instant now) {
  parts_->at(now).translator.from_fabric(datagram, arrival);
}

void Interface::on_outbound(ByteView frame, Instant now) {
  parts_->at(now).translator.from_application(frame);
}

void Interface::on_waiting(const Waiter& waiter, const std::uint8_t* head, std::uint32_t length,
                           Instant now) {
  parts_->at(now).translator.find_route(waiter, head, length);
}

void Interface::on_path(RequestId request, const PathResult& result, Instant now) {
  parts_->at(now).neighbours.paths().on_path(request, result);
  parts_->note_result(result);
}

void Interface::on_join(RequestId request, const JoinResult& result, Instant now) {
  parts_->at(now).groups.on_join(request, result);
  parts_->update_link();
  if (std::exchange(parts_->context.missed_broadcasts, false)) parts_->neighbours.check_all();
  parts_->note_result(result);
}

Instant Interface::poll(Instant now) {
  Parts& parts = parts_->at(now);
  if (!parts.context.attached) return kNever;
  parts.context.congested = false;
  if (now >= parts.next_tick) {
    parts.next_tick = now + Neighbours::kTick;
    parts.groups.tick();
    parts.neighbours.tick();
  }
  // In this order, because each may leave work for those after it.
  const Instant claims_due = parts.claims.poll();
  const Instant neighbours_due = parts.neighbours.poll();
  const Instant groups_due = parts.groups.poll();
  return std::max(now, std::min({parts.next_tick, claims_due, neighbours_due, groups_due}));
}

std::optional<Membership> Interface::broadcast_group() const { return parts_->groups.broadcast(); }

Mac Interface::mac() const noexcept { return parts_->claims.mac(); }

std::size_t Interface::neighbour_count() const noexcept { return parts_->neighbours.size(); }

std::vector<NeighbourInfo> Interface::neighbours(Instant now) const {
  return parts_->neighbours.list(now);
}

std::vector<GroupInfo> Interface::groups() const { return parts_->groups.list(); }

std::vector<ClaimInfo> Interface::claims() const { return parts_->claims.list(); }

}  // namespace ibpmd::ipoib
