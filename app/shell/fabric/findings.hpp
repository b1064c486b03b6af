// What is wrong in a map of the subnet.
#pragma once

#include "shell/fabric/counters.hpp"

namespace ibpmd::shell::fabric {

struct Expectations {
  ErrorLimits limits{};
  std::optional<LinkRate> rate{};   // Every link has at least this.
  std::optional<PKey> partition{};  // Every adapter can join its broadcast group.
  bool every_port_linked = false;
};

struct Finding {
  enum class Of : std::uint8_t { kSubnet, kNode, kLink };

  std::string kind;
  Of of;
  const Port* port;  // Null for the subnet.
  std::string text;
  app::Json details = app::Json::object();

  // With where it is.
  [[nodiscard]] std::string sentence() const;
  [[nodiscard]] app::Json describe() const;
};

// In the order of the map's end ports. What cannot be judged is added to the map's notes.
[[nodiscard]] std::vector<Finding> find_faults(Map& map, const Expectations& expected);

}  // namespace ibpmd::shell::fabric
