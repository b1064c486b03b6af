// The lookups of FastPath that both directions share.
#include "ibpmd/ipoib/fast/fast_path.hpp"
#include "ibpmd/ipoib/partition.hpp"

namespace ibpmd::ipoib {

bool FastPath::is_own_qp(Qpn qpn) const noexcept {
  for (const Word& own : qpns_) {
    if (own.get() == 0) break;
    if (own.get() == raw(qpn)) return true;
  }
  return false;
}

bool FastPath::is_bridging() const noexcept { return (receiver_.get() & kOutright) == 0; }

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

Mac FastPath::peer_at(Family family, Lid lid) const noexcept {
  return mac_in(senders_[raw(family)][raw(lid)].get());
}

bool FastPath::is_answered(const IpAddress& address) const noexcept {
  const auto claim = claims_.find(key_of(address), false);
  return claim && (claim->value & kAnswered) != 0;
}

}  // namespace ibpmd::ipoib
