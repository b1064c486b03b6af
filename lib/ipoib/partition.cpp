#include "ibpmd/ipoib/partition.hpp"

#include <algorithm>
#include <tuple>
#include <vector>

#include "ibpmd/ipoib/fast/fast_path.hpp"

namespace ibpmd::ipoib {

struct Partition::Port {
  const FastPath* fast = nullptr;
  Mac first_mac{};
  Mac mac{};
  std::uint64_t given = 0;  // The version at which it got this MAC.
  LinkAddress address;
  bool up = false;
  Instant polled{};
  Instant took_over{};
};

Registry::Registry(std::pmr::memory_resource& pages, Hash hash)
    : shared_{std::make_shared<Shared>()}, pages_{pages}, hash_{hash} {}

std::shared_ptr<Partition> Registry::partition(PKey pkey) {
  const std::scoped_lock lock{shared_->mutex};
  std::weak_ptr<Partition>& slot = shared_->partitions[partition_of(pkey)];
  std::shared_ptr<Partition> partition = slot.lock();
  if (!partition) slot = partition = make_in<Partition>(pages_, shared_, hash_);
  return partition;
}

Partition::Partition(std::shared_ptr<Registry::Shared> shared, Registry::Hash hash)
    : shared_{std::move(shared)}, hash_{hash} {}

Partition::~Partition() = default;

Partition::Port& Partition::add_port(Mac mac, const FastPath& fast) {
  const std::scoped_lock lock{shared_->mutex};
  return ports_.emplace_back(Port{&fast, mac, mac, ++version_, {}, false});
}

void Partition::remove_port(Port& port) {
  const std::scoped_lock lock{shared_->mutex};
  port.mac = kNoMac;
  for (auto& entry : claims_) {
    Record& record = entry.second;
    if (record.origin == &port) record.origin = holder_of(record);
  }
  std::erase_if(claims_, [&](const auto& entry) { return entry.second.origin == &port; });
  ports_.remove_if([&](const Port& other) { return &other == &port; });
  ++version_;
}

void Partition::set_mac(Port& port, Mac mac, Instant now) {
  const std::scoped_lock lock{shared_->mutex};
  if (mac == port.mac) return;
  // A port that is renamed keeps its claims. One that hands a MAC on, or is handed one, does not.
  if (port.mac == port.first_mac && !port_with(port.mac, &port) && !port_with(mac)) {
    for (auto& entry : claims_) {
      if (entry.second.via == port.mac) entry.second.via = mac;
    }
  }
  port.mac = mac;
  port.polled = now;  // It is about to be.
  port.given = ++version_;
}

void Partition::note_polled(Port& port, Instant now) {
  const std::scoped_lock lock{shared_->mutex};
  port.polled = now;
}

void Partition::take_over(Port& port, Instant now) {
  // An idle port looks only every 50 ms whether it is polled.
  constexpr std::chrono::milliseconds kUnpolled{120};
  // Bounds the flapping when a program uses both ports, and polls seldom.
  constexpr std::chrono::seconds kInterval{1};
  const std::scoped_lock lock{shared_->mutex};
  const Port* const holder = port_with(port.mac);
  if (!holder || holder == &port || now - holder->polled < kUnpolled ||
      now - port.took_over < kInterval) {
    return;
  }
  port.took_over = now;
  port.given = ++version_;
}

void Partition::set_link(Port& port, const LinkAddress& address, bool up) {
  const std::scoped_lock lock{shared_->mutex};
  port.address = address;
  port.up = up;
  ++version_;
}

bool Partition::is_sibling(const LinkAddress& address) const {
  const std::scoped_lock lock{shared_->mutex};
  return std::ranges::any_of(ports_, [&](const Port& port) { return port.address == address; });
}

// A bond leaves its MAC on the member that failed, so two ports can have one.
const Partition::Port* Partition::port_with(Mac mac, const Port* except) const {
  if (mac == kNoMac) return nullptr;
  const Port* best = nullptr;
  for (const Port& port : ports_) {
    if (port.mac != mac || &port == except) continue;
    if (!best || std::tie(port.up, port.given) > std::tie(best->up, best->given)) best = &port;
  }
  return best;
}

const Partition::Port* Partition::holder_of(const Record& record) const {
  if (const Port* port = port_with(record.claim.mac)) return port;
  if (const Port* port = port_with(record.via)) return port;
  return record.origin;
}

bool Partition::erase_application_claims(const IpAddress& address) {
  const std::size_t before = claims_.size();
  for (auto at = claims_.lower_bound(address); at != claims_.end() && at->first == address;) {
    at = at->second.claim.is_answered() ? std::next(at) : claims_.erase(at);
  }
  return claims_.size() != before;
}

void Partition::erase_oldest_claim() {
  const auto oldest = std::ranges::min_element(claims_, {}, [](const auto& entry) {
    return entry.second.claim.is_answered() ? kNever : entry.second.claim.renewed;
  });
  if (!oldest->second.claim.is_answered()) claims_.erase(oldest);
}

bool Partition::claim(Port& port, const IpAddress& address, const Claim& claim, bool pinned) {
  const std::scoped_lock lock{shared_->mutex};
  erase_application_claims(address);
  if (claims_.size() >= kMaxClaims && !claim.is_answered()) {
    // Making room for many at once keeps a flood of claims from searching for each.
    for (std::size_t count = 0; count < kMaxClaims / 64; ++count) erase_oldest_claim();
    ++version_;
  }
  const auto added = claims_.emplace(address, Record{claim, pinned ? kNoMac : port.mac, &port});
  ++version_;
  return holder_of(added->second) == &port;
}

void Partition::set_router(const IpAddress& address, bool router) {
  const std::scoped_lock lock{shared_->mutex};
  const auto [first, last] = claims_.equal_range(address);
  for (auto at = first; at != last; ++at) at->second.claim.router = router;
  ++version_;
}

void Partition::withdraw(const IpAddress& address) {
  const std::scoped_lock lock{shared_->mutex};
  if (erase_application_claims(address)) ++version_;
}

void Partition::withdraw_answered(const Port& origin, const IpAddress& address) {
  const std::scoped_lock lock{shared_->mutex};
  std::erase_if(claims_, [&](const auto& entry) {
    return entry.first == address && entry.second.origin == &origin &&
           entry.second.claim.is_answered();
  });
  ++version_;
}

std::map<IpAddress, Claim> Partition::claims_of(const Port& port) const {
  const std::scoped_lock lock{shared_->mutex};
  std::map<IpAddress, Claim> held;
  for (const auto& [address, record] : claims_) {
    if (holder_of(record) != &port) continue;
    if (record.claim.is_answered() || !held.contains(address)) held[address] = record.claim;
  }
  return held;
}

Mac Partition::mac_of(const IpAddress& address) const noexcept {
  if (address.is_ipv4()) return ipv4_neighbour_mac(address.low32());
  const std::uint64_t hash = hash_for(address);
  const std::size_t count = displaced_count_.load();
  for (std::size_t index = 0; index < count; ++index) {
    if (displaced_[index].load() == hash) return ipv6_neighbour_mac(hash >> 24);
  }
  return ipv6_neighbour_mac(hash);
}

std::optional<Mac> Partition::reserve(const IpAddress& address) {
  const std::scoped_lock lock{shared_->mutex};
  const auto is_free = [&](Mac mac) {
    const auto found = names_.find(mac);
    return found == names_.end() || found->second.address == address;
  };
  Mac mac = mac_of(address);
  if (!is_free(mac)) {
    const std::uint64_t hash = hash_for(address);
    mac = ipv6_neighbour_mac(hash >> 24);
    // The same hash again would displace the address that holds the first choice as well.
    if (!is_free(mac) || displaced_count_ == displaced_.size() ||
        hash == hash_for(names_.at(mac_of(address)).address)) {
      return std::nullopt;
    }
    displaced_[displaced_count_] = hash;
    ++displaced_count_;
  }
  Name& name = names_[mac];
  name.address = address;
  ++name.users;
  return mac;
}

void Partition::release(Mac mac) {
  const std::scoped_lock lock{shared_->mutex};
  const auto found = names_.find(mac);
  if (found != names_.end() && --found->second.users == 0) names_.erase(found);
}

std::optional<IpAddress> Partition::address_of(Mac mac) const {
  if (is_ipv4_neighbour(mac)) return IpAddress::ipv4(static_cast<std::uint32_t>(raw(mac)));
  if (!is_ipv6_neighbour(mac)) return std::nullopt;
  const std::scoped_lock lock{shared_->mutex};
  const auto found = names_.find(mac);
  if (found == names_.end()) return std::nullopt;
  return found->second.address;
}

bool Partition::any_port_knows(Mac mac) const {
  return std::ranges::any_of(ports_, [&](const Port& port) { return port.fast->knows(mac); });
}

bool Partition::is_known_here(Mac mac) const {
  const std::scoped_lock lock{shared_->mutex};
  return any_port_knows(mac);
}

bool Partition::is_known_elsewhere(Mac mac) const {
  const std::scoped_lock lock{shared_->mutex};
  return std::ranges::any_of(shared_->partitions, [&](const auto& entry) {
    const std::shared_ptr<Partition> other = entry.second.lock();
    return other && other.get() != this && other->any_port_knows(mac);
  });
}

}  // namespace ibpmd::ipoib
