// Tries the direct path and relaxed ordering on the adapter itself, before any packet depends on
// them.
#pragma once

#include "hca/device.hpp"

namespace ibpmd::driver::hca {

// What the direct path gains where the adapter allows it.
struct DirectOptions {
  bool compact_av = false;
  // The adapter survives a datagram that is longer than its WQE, so receives need no scratch SGE.
  bool overlong_is_harmless = false;
};

// Sends datagrams to its own QP in every shape of work request that the direct path uses with these
// options, and compares what arrives. The port must be active. Returns what went wrong, or nothing;
// and turns off the options that did not work. Blocks, and throws if the adapter refuses a command,
// which says nothing about the path.
[[nodiscard]] std::optional<std::string> check_direct_path(const Device& device,
                                                           const PortStatus& status,
                                                           DirectOptions& options);

// The same for memory with relaxed ordering, which the device must be set to.
[[nodiscard]] std::optional<std::string> check_relaxed_ordering(const Device& device,
                                                                const PortStatus& status);

}  // namespace ibpmd::driver::hca
