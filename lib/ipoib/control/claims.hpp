// The addresses that this port speaks for, and when to announce them.
#pragma once

#include <map>

#include "ibpmd/ipoib/control/groups.hpp"
#include "ibpmd/ipoib/control/neighbours.hpp"

namespace ibpmd::ipoib {

class Claims {
 public:
  Claims(Context& context, Groups& groups, Neighbours& neighbours);
  ~Claims();

  [[nodiscard]] Mac mac() const noexcept { return mac_; }
  void set_mac(Mac mac);
  void take_other_macs(bool on);
  // Call when the link has come up or gone down.
  void on_link_change();
  // Catches up with what other ports have done.
  void sync();

  void answer_for(const IpAddress& address);
  void stop_answering_for(const IpAddress& address);

  [[nodiscard]] const Claim* find(const IpAddress& address) const;
  // The application has used this MAC for ARP, ND or DHCP.
  void note_station(Mac mac);
  // The application sends through this port.
  void note_sending();
  // The application receives through this port.
  void note_polled();
  // `router` is absent when the message does not say.
  void claim(const IpAddress& address, Mac mac, std::optional<bool> router);
  // Another host says that it has the address. Returns whether to believe it.
  [[nodiscard]] bool yield(const IpAddress& address, const LinkAddress& rival, bool moves);

  // Where a solicitation for `target` comes from: the nearest claim, else 0.0.0.0 or our link-local
  // address.
  [[nodiscard]] IpAddress source_for(const IpAddress& target, unsigned attempt);

  void announce_all();
  // Tells one neighbour of the claims nearest to its address, other than `except`.
  void announce_to(const IpAddress& neighbour, Route route, const LinkAddress& own,
                   const IpAddress& except);
  [[nodiscard]] Instant poll();
  [[nodiscard]] std::vector<ClaimInfo> list() const;

 private:
  void hold(const IpAddress& address, const Claim& claim);
  void let_go(const IpAddress& address);
  void record(const IpAddress& address, const Claim& claim, bool pinned);
  void update_receiver();
  void start_announcing(const IpAddress& address);
  void announce(const IpAddress& address);
  [[nodiscard]] Bytes announcement(const IpAddress& address, const IpAddress& to,
                                   const LinkAddress& own) const;
  [[nodiscard]] bool is_live(const Claim& claim) const;
  [[nodiscard]] std::optional<IpAddress> nearest(const IpAddress& target) const;

  Context& context_;
  Groups& groups_;
  Neighbours& neighbours_;
  Mac mac_;
  Partition::Port& port_;
  std::uint64_t version_ = 0;
  std::map<IpAddress, Claim> held_;
  Instant sending_noted_;
  Instant poll_noted_;
  bool takes_other_macs_ = false;
  bool has_stations_ = false;  // Other MACs than ours are behind the port.
  std::map<IpAddress, unsigned> announcements_sent_;
  Timers<IpAddress> announcements_due_;
};

}  // namespace ibpmd::ipoib
