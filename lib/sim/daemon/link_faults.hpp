// `ibpmd-sim fault`: what goes wrong with any cable, between two switches too.
#pragma once

#include "ibpmd/sim/daemon/subnet.hpp"

namespace ibpmd::sim {

class LinkFaults {
 public:
  explicit LinkFaults(Subnet& subnet) : subnet_(subnet) {}

  static bool is_kind(const std::string& kind);
  // Null unless the target has the form SWITCH/PORT.
  Port* find_switch_port(const std::string& target);

  // Takes "clear" too, which mends a degraded cable and ends the faults that repeat.
  void inject(const std::string& target, const std::string& kind, const Words& arguments);

 private:
  std::vector<Port*> find_ends(const std::string& target, bool is_clear);
  void set_plugged(Port& port, bool plugged);
  void degrade(Port& port, std::optional<LinkRate> rate);
  void repeat(Timer& timer, Duration period, const std::function<void()>& action);

  Subnet& subnet_;
  std::multimap<Port*, Timer> repeating_;
};

}  // namespace ibpmd::sim
