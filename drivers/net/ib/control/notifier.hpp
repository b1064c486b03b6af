// Raises ethdev events on EAL's interrupt thread, with no lock of ours held. A callback may block,
// or stop and close the port, and neither would do on a service lcore.
#pragma once

#include "compat/dpdk.hpp"

namespace ibpmd::driver {

// The event waits for release_events(), so that its callback reads the state that it tells of.
void raise_event(std::uint16_t port_id, rte_eth_event_type event) noexcept;
void release_events(std::uint16_t port_id) noexcept;

// Drops the events that wait, and waits for a callback that is running, unless it is the caller.
// False if that has not returned within a second. Do not hold the port's control lock.
[[nodiscard]] bool cancel_events(std::uint16_t port_id) noexcept;

}  // namespace ibpmd::driver
