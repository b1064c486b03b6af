// A port's state as plain values, for the C interface, telemetry and the private dump.
#pragma once

#include "port.hpp"
#include "rte_pmd_ib.h"

namespace ibpmd::driver {

[[nodiscard]] rte_pmd_ib_info inspect(Port& port);

struct Fact {
  std::string name;
  std::string text;
  std::optional<std::uint64_t> number;  // Where it is one.
};

[[nodiscard]] std::vector<Fact> facts_about(const rte_pmd_ib_info& info);

}  // namespace ibpmd::driver
