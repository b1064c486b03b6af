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

 private:
  void update_link(const Lifecycle& lifecycle, Instant now) noexcept;

  rte_eth_dev& ethdev_;
  PortState& port_;
  std::uint64_t published_ = 0;
  bool link_up_ = false;
  std::string explained_;
  Instant next_explanation_{};
};

}  // namespace ibpmd::driver
