// A map of the subnet and its findings, as text, JSON and Graphviz.
#pragma once

#include "shell/fabric/findings.hpp"
#include "shell/grammar.hpp"

namespace ibpmd::shell::fabric {

using Findings = std::vector<Finding>;

// Each switch with what is on its ports. Without switches, each adapter.
[[nodiscard]] Output list_links(const Map& map, const Findings& findings);
// Fails if there is a finding.
[[nodiscard]] Output list_findings(const Map& map, const Findings& findings);
[[nodiscard]] std::string draw(const Map& map, const Findings& findings);

[[nodiscard]] Output list_partitions(const Map& map);
[[nodiscard]] Output list_members(const Map& map, PKey partition);

[[nodiscard]] std::string notes_of(const Map& map);

}  // namespace ibpmd::shell::fabric
