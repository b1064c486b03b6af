// Finds local InfiniBand ports and their umad nodes, through sysfs.
#pragma once

#include "ibpmd/mad/umad.hpp"

namespace ibpmd::mad {

[[nodiscard]] Result<LocalPort> read_local_port(const std::string& device, unsigned number,
                                                bool needs_grh);

// Those that `config` allows, active ones first. Never empty.
[[nodiscard]] Result<std::vector<LocalPort>> find_local_ports(const UmadConfig& config);

// Such as /dev/infiniband/umad0.
[[nodiscard]] Result<std::string> umad_node_of(const LocalPort& port);

// Where the SA is reached on a port that requires a GRH.
[[nodiscard]] Grh sa_grh(std::uint64_t subnet_prefix) noexcept;

}  // namespace ibpmd::mad
