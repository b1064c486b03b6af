// The lines of --sm-option, as OpenSM reads them.
#pragma once

#include <optional>

#include "ibpmd/sim/fabric/text.hpp"

namespace ibpmd::sim {

// Those that the simulator must follow. The defaults are OpenSM's.
struct SmSettings {
  uint64_t sa_key = 1;
  std::optional<uint8_t> lmc;
  std::optional<bool> lmc_on_switches;
};

// Each line is "KEY VALUE". Fails for one that OpenSM would ignore, or read as something else.
SmSettings read_sm_options(const Words& lines);

}  // namespace ibpmd::sim
