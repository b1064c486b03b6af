// Finds out why a ping got no reply, from what the port did while it ran.
#pragma once

#include "common/port.hpp"

namespace ibpmd::shell {

class Silence {
 public:
  // Make it before the first request.
  Silence(const app::Port& port, const app::Ip& destination);

  // The port has taken a request.
  void note_sent() noexcept { sent_ = true; }
  // Call it often. The driver forgets a neighbour that does not answer, so afterwards is too late.
  void observe();
  [[nodiscard]] std::string explain();

 private:
  void look_at_neighbours();
  [[nodiscard]] bool rose(const std::string& counter) const;
  [[nodiscard]] std::optional<std::string> limited_membership() const;
  [[nodiscard]] std::string explain_group() const;
  [[nodiscard]] std::string explain_no_path(const std::string& neighbour) const;
  [[nodiscard]] std::string explain_unanswered(const std::string& neighbour, bool is_gateway) const;

  const app::Port& port_;
  const app::Ip destination_;
  const app::Port::Counters before_;
  // Addresses that were being resolved already, for other packets.
  std::vector<app::Ip> others_;
  // The destination, or else a gateway that the requests had to wait for. As last seen.
  std::optional<rte_pmd_ib_neighbour> next_hop_;
  Instant next_look_;
  bool sent_ = false;
};

}  // namespace ibpmd::shell
