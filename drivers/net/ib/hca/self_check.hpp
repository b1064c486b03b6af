// Tries the direct path and relaxed ordering on the adapter itself, before any packet depends on
// them.
#pragma once

#include "hca/device.hpp"

namespace ibpmd::driver::hca {

// Sends datagrams to its own QP in every shape of work request that the direct path uses, and
// compares what arrives. The port must be active. Returns what went wrong, or nothing. Blocks,
// and throws if the adapter refuses a command, which says nothing about the path.
[[nodiscard]] std::optional<std::string> check_direct_path(const Device& device,
                                                           const PortStatus& status);

// The same for memory with relaxed ordering, which the device must be set to.
[[nodiscard]] std::optional<std::string> check_relaxed_ordering(const Device& device,
                                                                const PortStatus& status);

}  // namespace ibpmd::driver::hca
