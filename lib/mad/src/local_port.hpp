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

// The name that the device behind an open umad node has now: udev may have renamed it.
[[nodiscard]] std::string current_name(const LocalPort& port, const std::string& umad_node);

// A plane of the SMI device that holds a multi-plane port's QP 0, an active one if there is any.
[[nodiscard]] std::optional<LocalPort> find_smi_port(const LocalPort& port);

// Where the SA is reached on a port that requires a GRH.
[[nodiscard]] Grh sa_grh(std::uint64_t subnet_prefix) noexcept;

}  // namespace ibpmd::mad
