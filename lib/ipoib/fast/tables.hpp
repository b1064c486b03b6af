// The service's side of FastPath: it writes the tables that bursts read.
#pragma once

#include "ibpmd/ipoib/fast/fast_path.hpp"

namespace ibpmd::ipoib {

// One thread at a time may call it.
class Tables final : public FastPath {
 public:
  // It must start in zeroed memory, from `pages`.
  Tables(const Config& config, const Partition& partition, std::pmr::memory_resource& pages);

  // A neighbour that seems to have sent from a new LID, or kNoMac.
  [[nodiscard]] Mac take_suspect() noexcept;

  void set_attachment(const Attachment& attachment) noexcept;
  void set_subnets(std::span<const IpPrefix> wanted) noexcept;
  void set_link_up(bool up) noexcept { link_up_.set(up ? 1 : 0); }
  // `limit` is 0 to end it, and kPathRefused while there is no route to ourselves.
  void set_loopback(Route route, std::uint32_t limit) noexcept {
    if (limit > kPathRefused) loopback_route_.update(raw(route));
    loopback_limit_.update(limit);
  }
  // `bridging`: unicast may be for other MACs than `own`.
  void set_receiver(Mac own, bool bridging) noexcept;
  void set_all_multicast(bool on) noexcept { all_multicast_.set(on ? 1 : 0); }

  // A neighbour is entered once its LID is known, and has a route while `limit` is an MTU.
  void set_neighbour(Mac mac, const IpAddress& address, Lid lid, Route route,
                     std::uint32_t limit) noexcept;
  void erase_neighbour(Mac mac) noexcept { routes_.erase(raw(mac)); }
  [[nodiscard]] bool take_used(Mac mac) noexcept { return routes_.take_used(raw(mac)); }
  // `outright`: whatever the IP source is. Otherwise only if that is no neighbour at this LID.
  void set_sender(Family family, Lid lid, Mac mac, bool outright) noexcept;
  // Who last answered the peer at `lid`. LID 0 stands for every peer that nobody has answered.
  void set_answerer(Family family, Lid lid, Mac mac) noexcept;
  void set_prober(Mac mac) noexcept { prober_.update(raw(mac)); }

  void set_group(const Gid& mgid, Route route, std::uint32_t limit) noexcept;
  void refuse_group(const Gid& mgid, Drop reason) noexcept;
  void erase_group(const Gid& mgid) noexcept;
  [[nodiscard]] bool take_used(const Gid& mgid) noexcept;
  void set_subscribed(const Gid& mgid, bool subscribed) noexcept;

  // `answered`: by the driver, so that requests do not reach the application.
  void set_claim(const IpAddress& address, Mac mac, bool answered) noexcept;
  void erase_claim(const IpAddress& address) noexcept;
  void set_dhcp_client(std::uint32_t transaction, Mac mac) noexcept;

 private:
  std::array<std::uint64_t, 256> dhcp_transactions_;  // Keys to erase, oldest first.
  std::size_t dhcp_count_ = 0;
};

}  // namespace ibpmd::ipoib
