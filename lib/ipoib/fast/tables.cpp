// The writer's side of FastPath, and the lookups that both directions share.
#include <sys/mman.h>

#include <algorithm>
#include <new>

#include "ibpmd/ipoib/fast/fast_path.hpp"
#include "ibpmd/ipoib/partition.hpp"

namespace ibpmd::ipoib {
namespace {

constexpr std::uint64_t kDetailLidMask = 0xffff;

// Eight bytes of a frame.
std::uint64_t header_word(Mac mac, std::uint16_t following) noexcept {
  return big_endian(raw(mac) << 16 | following);
}

}  // namespace

FastPath::FastPath(Config config, const Partition& partition)
    : config_{std::move(config)}, partition_{partition} {
  set_subnets(config_.addresses);
}

void* FastPath::operator new(std::size_t size) {
  void* const memory =
      ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc{};
  return memory;
}

void FastPath::operator delete(void* memory) noexcept { ::munmap(memory, sizeof(FastPath)); }

void FastPath::set_attachment(const Attachment& attachment) noexcept {
  gid_[0].set(attachment.gid.prefix());
  gid_[1].set(raw(attachment.gid.guid()));
  qpns_[0].set(raw(attachment.receive_qpn));
  for (std::size_t index = 0; index + 1 < qpns_.size(); ++index) {
    qpns_[index + 1].set(index < attachment.send_qpns.size() ? raw(attachment.send_qpns[index])
                                                             : 0);
  }
}

void FastPath::set_subnets(std::span<const IpPrefix> wanted) noexcept {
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

bool FastPath::is_own_qp(Qpn qpn) const noexcept {
  for (const Word& own : qpns_) {
    if (own.get() == 0) break;
    if (own.get() == raw(qpn)) return true;
  }
  return false;
}

void FastPath::set_receiver(Mac own, bool bridging) noexcept {
  receiver_.update(header_word(own, bridging ? 0 : 0xffff));
}

bool FastPath::is_bridging() const noexcept { return (receiver_.get() & kOutright) == 0; }

void FastPath::set_neighbour(Mac mac, const IpAddress& address, Lid lid, Route route,
                             std::uint32_t limit) noexcept {
  // With no slot free, its packets go through the service: slowly, but they go.
  const auto index = routes_.place_for(raw(mac));
  if (!index) return;
  details_[*index].update((hash_of(address) & ~kDetailLidMask) | raw(lid));
  // A reader that saw the old limit may still be about to read the route.
  const auto old = routes_.find(raw(mac), false);
  routes_.set(raw(mac), limit == 0 && old ? old->value : raw(route), limit);
}

std::optional<FastPath::RouteTable::Entry> FastPath::find_neighbour(const IpAddress& address,
                                                                    bool mark) const noexcept {
  if (address.is_ipv4()) return routes_.find(raw(ipv4_neighbour_mac(address.low32())), mark);
  const auto entry = routes_.find(raw(partition_.mac_of(address)), mark);
  // The MAC may be that of another address with the same 40 bits of hash.
  if (entry && (details_[entry->index].get() ^ hash_of(address)) > kDetailLidMask) {
    return std::nullopt;
  }
  return entry;
}

void FastPath::set_sender(Family family, Lid lid, Mac mac, bool outright) noexcept {
  const EtherType type = family == Family::ipv4 ? EtherType::ipv4 : EtherType::ipv6;
  senders_[raw(family)][raw(lid)].update(header_word(mac, outright ? raw(type) : 0));
}

Mac FastPath::peer_at(Family family, Lid lid) const noexcept {
  return mac_in(senders_[raw(family)][raw(lid)].get());
}

Mac FastPath::take_suspect() noexcept {
  const Mac suspect{suspect_.get()};
  suspect_.update(0);
  return suspect;
}

void FastPath::set_answerer(Family family, Lid lid, Mac mac) noexcept {
  answerers_[raw(family)][raw(lid)].update(raw(mac));
}

void FastPath::set_group(const Gid& mgid, Route route, std::uint32_t limit) noexcept {
  const auto old = groups_.find(key_of(mgid), false);
  // The word changes its meaning, so a reader must not pair the new one with the old tag.
  if (old && (old->limit == 0) != (limit == 0)) erase_group(mgid);
  groups_.set(key_of(mgid), raw(route), limit);
}

void FastPath::refuse_group(const Gid& mgid, Drop reason) noexcept {
  set_group(mgid, Route{raw(reason)}, 0);
}

void FastPath::erase_group(const Gid& mgid) noexcept { groups_.erase(key_of(mgid)); }

bool FastPath::take_used(const Gid& mgid) noexcept { return groups_.take_used(key_of(mgid)); }

void FastPath::set_subscribed(const Gid& mgid, bool subscribed) noexcept {
  if (subscribed) {
    subscriptions_.set(key_of(mgid), 0);
  } else {
    subscriptions_.erase(key_of(mgid));
  }
}

void FastPath::set_claim(const IpAddress& address, Mac mac, bool answered) noexcept {
  claims_.set(key_of(address), raw(mac) | (answered ? kAnswered : 0));
}

void FastPath::erase_claim(const IpAddress& address) noexcept { claims_.erase(key_of(address)); }

bool FastPath::is_answered(const IpAddress& address) const noexcept {
  const auto claim = claims_.find(key_of(address), false);
  return claim && (claim->value & kAnswered) != 0;
}

void FastPath::set_dhcp_client(std::uint32_t transaction, Mac mac) noexcept {
  const std::uint64_t key = dhcp_key(transaction);
  if (!dhcp_clients_.find(key, false)) {
    std::uint64_t& oldest = dhcp_transactions_[dhcp_count_ % dhcp_transactions_.size()];
    if (dhcp_count_++ >= dhcp_transactions_.size()) dhcp_clients_.erase(oldest);
    oldest = key;
  }
  dhcp_clients_.set(key, raw(mac));
}

}  // namespace ibpmd::ipoib
