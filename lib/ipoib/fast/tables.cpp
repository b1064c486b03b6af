#include "ibpmd/ipoib/fast/tables.hpp"

#include <algorithm>

namespace ibpmd::ipoib {
namespace {

// Eight bytes of a frame.
std::uint64_t header_word(Mac mac, std::uint16_t following) noexcept {
  return big_endian(raw(mac) << 16 | following);
}

}  // namespace

Tables::Tables(const Config& config, const Partition& partition, std::pmr::memory_resource& pages)
    : FastPath{config, partition, pages} {
  set_subnets(config.addresses);
}

void Tables::set_attachment(const Attachment& attachment) noexcept {
  gid_[0].set(attachment.gid.prefix());
  gid_[1].set(raw(attachment.gid.guid()));
  qpns_[0].set(raw(attachment.receive_qpn));
  for (std::size_t index = 0; index + 1 < qpns_.size(); ++index) {
    qpns_[index + 1].set(index < attachment.other_qpns.size() ? raw(attachment.other_qpns[index])
                                                              : 0);
  }
}

void Tables::set_subnets(std::span<const IpPrefix> wanted) noexcept {
  for (std::size_t index = 0; index < subnet_count_.get(); ++index) {
    const auto old = subnets_[index].get();
    if (old && std::ranges::count(wanted, *old) == 0) subnets_[index].length_plus_one.set(0);
  }
  for (const IpPrefix& prefix : wanted) {
    if (std::ranges::count(subnets(), std::optional{prefix}, &Subnet::get) != 0) continue;
    const auto free =
        std::ranges::find_if(subnets_, [](const Subnet& each) { return !each.get(); });
    if (free == subnets_.end()) return;
    free->address[0].set(load<std::uint64_t>(&prefix.address.bytes[0]));
    free->address[1].set(load<std::uint64_t>(&prefix.address.bytes[8]));
    free->length_plus_one.set(prefix.length + 1U);
    subnet_count_.set(std::max<std::uint64_t>(subnet_count_.get(), free - subnets_.begin() + 1));
  }
}

void Tables::set_receiver(Mac own, bool bridging) noexcept {
  receiver_.update(header_word(own, bridging ? 0 : 0xffff));
}

void Tables::set_neighbour(Mac mac, const IpAddress& address, Lid lid, Route route,
                           std::uint32_t limit) noexcept {
  // With no slot free, its packets go through the service: slowly, but they go.
  const auto index = routes_.place_for(raw(mac));
  if (!index) return;
  details_[*index].update((hash_of(address) & ~kDetailLidMask) | raw(lid));
  // A reader that saw the old limit may still be about to read the route.
  const auto old = routes_.find(raw(mac), false);
  routes_.set(raw(mac), limit <= kPathRefused && old ? old->value : raw(route), limit);
}

void Tables::set_sender(Family family, Lid lid, Mac mac, bool outright) noexcept {
  const EtherType type = family == Family::ipv4 ? EtherType::ipv4 : EtherType::ipv6;
  senders_[raw(family)][raw(lid)].update(header_word(mac, outright ? raw(type) : 0));
}

Mac Tables::take_suspect() noexcept {
  const Mac suspect{suspect_.get()};
  suspect_.update(0);
  return suspect;
}

void Tables::set_answerer(Family family, Lid lid, Mac mac) noexcept {
  answerers_[raw(family)][raw(lid)].update(raw(mac));
}

void Tables::set_group(const Gid& mgid, Route route, std::uint32_t limit) noexcept {
  const auto old = groups_.find(key_of(mgid), false);
  // The word changes its meaning, so a reader must not pair the new one with the old tag.
  if (old && (old->limit == 0) != (limit == 0)) erase_group(mgid);
  groups_.set(key_of(mgid), raw(route), limit);
}

void Tables::refuse_group(const Gid& mgid, Drop reason) noexcept {
  set_group(mgid, Route{raw(reason)}, 0);
}

void Tables::erase_group(const Gid& mgid) noexcept { groups_.erase(key_of(mgid)); }

bool Tables::take_used(const Gid& mgid) noexcept { return groups_.take_used(key_of(mgid)); }

void Tables::set_subscribed(const Gid& mgid, bool subscribed) noexcept {
  if (subscribed) {
    subscriptions_.set(key_of(mgid), 0);
  } else {
    subscriptions_.erase(key_of(mgid));
  }
}

void Tables::set_claim(const IpAddress& address, Mac mac, bool answered) noexcept {
  claims_.set(key_of(address), raw(mac) | (answered ? kAnswered : 0));
}

void Tables::erase_claim(const IpAddress& address) noexcept { claims_.erase(key_of(address)); }

void Tables::set_dhcp_client(std::uint32_t transaction, Mac mac) noexcept {
  const std::uint64_t key = dhcp_key(transaction);
  if (!dhcp_clients_.find(key, false)) {
    std::uint64_t& oldest = dhcp_transactions_[dhcp_count_ % dhcp_transactions_.size()];
    if (dhcp_count_++ >= dhcp_transactions_.size()) dhcp_clients_.erase(oldest);
    oldest = key;
  }
  dhcp_clients_.set(key, raw(mac));
}

}  // namespace ibpmd::ipoib
