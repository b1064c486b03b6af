// `ibpmd-sim status`, for people and as JSON.
#pragma once

#include "ibpmd/sim/daemon/managers.hpp"

namespace ibpmd::sim {

std::string status_text(Subnet& subnet, const Managers::Survey& survey);
std::string status_json(Subnet& subnet, const Managers::Survey& survey);

}  // namespace ibpmd::sim
