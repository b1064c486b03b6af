// DPDK's internal structures have no stable layout, not even between point releases.
#pragma once

namespace ibpmd::driver {

// Whether the process has the release of DPDK that the driver was built for. If not, the first call
// says so, and the driver must register nothing.
[[nodiscard]] bool dpdk_matches() noexcept;

}  // namespace ibpmd::driver
