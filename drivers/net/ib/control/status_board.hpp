// Publishes a port's state where readers need no lock: ethdev's link, and the snapshot's gauges.
#pragma once

#include "control/lifecycle.hpp"

namespace ibpmd::driver {

class StatusBoard {
 public:
  StatusBoard(rte_eth_dev& ethdev, PortState& port) : ethdev_{ethdev}, port_{port} {}

  void update(const Lifecycle& lifecycle, Instant now) noexcept;
  // Logs why the link is down, unless that has been said.
  void explain_link(const Lifecycle& lifecycle) noexcept;

  void set_link_mtu(std::uint16_t mtu) noexcept { link_mtu_ = mtu; }

 private:
  void explain_long_packets() noexcept;
  void update_link(const Lifecycle& lifecycle, Instant now) noexcept;

  rte_eth_dev& ethdev_;
  PortState& port_;
  std::uint64_t published_ = 0;
  std::uint16_t link_mtu_ = ipoib::ip_mtu(Mtu::k2048);  // OpenSM's default, until the SA has said.
  bool long_packets_explained_ = false;
  bool link_up_ = false;
  std::string explained_;
  Instant next_explanation_{};
};

}  // namespace ibpmd::driver
