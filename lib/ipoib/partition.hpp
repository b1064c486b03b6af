// What a process's ports on one partition share: claims, and the MACs of IPv6 neighbours.
#pragma once

#include <array>
#include <atomic>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <unordered_map>

#include "ibpmd/base/time.hpp"
#include "ibpmd/ipoib/registry.hpp"
#include "ibpmd/ipoib/wire/address.hpp"

namespace ibpmd::ipoib {

class FastPath;

struct Claim {
  Mac mac{};            // Who made it. kNoMac when the driver did, and so answers for it.
  bool router = false;  // What its neighbour advertisements say.
  Instant renewed;

  [[nodiscard]] bool is_answered() const noexcept { return mac == kNoMac; }
};

// Any thread may call any method.
class Partition {
 public:
  static constexpr std::size_t kMaxClaims = 4096;
  struct Port;

  Partition(std::shared_ptr<Registry::Shared> shared, Registry::Hash hash);
  ~Partition();

  [[nodiscard]] Port& add_port(Mac mac, const FastPath& fast);
  void remove_port(Port& port);
  void set_mac(Port& port, Mac mac, Instant now);
  void note_polled(Port& port, Instant now);
  // As if it had just been given the MAC that it has, unless the port that holds it is being
  // polled.
  void take_over(Port& port, Instant now);
  void set_link(Port& port, const LinkAddress& address, bool up);
  [[nodiscard]] bool is_sibling(const LinkAddress& address) const;

  // Grows whenever any port's claims may have changed.
  [[nodiscard]] std::uint64_t version() const noexcept { return version_.load(); }
  // Replaces what an application had claimed for the address. `pinned` keeps it on this port.
  // Returns whether this port holds it. If the version grew by just one, nothing else changed.
  bool claim(Port& port, const IpAddress& address, const Claim& claim, bool pinned = false);
  void set_router(const IpAddress& address, bool router);
  // Only the application's claim, never the driver's.
  void withdraw(const IpAddress& address);
  void withdraw_answered(const Port& origin, const IpAddress& address);
  [[nodiscard]] std::map<IpAddress, Claim> claims_of(const Port& port) const;

  // Takes no lock, so the fast path may ask.
  [[nodiscard]] Mac mac_of(const IpAddress& address) const noexcept;
  // Keeps an IPv6 neighbour's MAC for it, until as many calls of release(). If another address has
  // that MAC, this one gets its second choice from now on. Nothing if that is taken too.
  [[nodiscard]] std::optional<Mac> reserve(const IpAddress& address);
  void release(Mac mac);
  [[nodiscard]] std::optional<IpAddress> address_of(Mac mac) const;

  // Whether a port on this partition knows a neighbour by this MAC, or one on another partition.
  [[nodiscard]] bool is_known_here(Mac mac) const;
  [[nodiscard]] bool is_known_elsewhere(Mac mac) const;

 private:
  struct Record {
    Claim claim;
    Mac via{};  // The MAC of the port that it was made through.
    const Port* origin = nullptr;
  };
  struct Name {
    IpAddress address;
    std::uint32_t users = 0;
  };

  [[nodiscard]] std::uint64_t hash_for(const IpAddress& address) const noexcept {
    return hash_ != nullptr ? hash_(address) : hash_of(address);
  }
  [[nodiscard]] const Port* port_with(Mac mac, const Port* except = nullptr) const;
  [[nodiscard]] const Port* holder_of(const Record& record) const;
  [[nodiscard]] bool any_port_knows(Mac mac) const;
  bool erase_application_claims(const IpAddress& address);
  void erase_oldest_claim();

  std::shared_ptr<Registry::Shared> shared_;
  Registry::Hash hash_;
  std::list<Port> ports_;
  std::multimap<IpAddress, Record> claims_;
  std::atomic<std::uint64_t> version_{1};
  std::unordered_map<Mac, Name> names_;
  // Hashes of the addresses that have their second choice. One full subnet in 900 has any.
  std::array<std::atomic<std::uint64_t>, 16> displaced_{};
  std::atomic<std::size_t> displaced_count_{0};
};

}  // namespace ibpmd::ipoib
