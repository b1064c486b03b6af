// Bursts in a secondary process. They run the primary's code on the primary's queues and rings,
// which are in shared memory. Only the doorbell pages and the alarm must be had anew.
#pragma once

#include <rte_mbuf.h>

namespace ibpmd::driver::multiprocess {

std::uint16_t rx_burst(void* queue, rte_mbuf** frames, std::uint16_t room) noexcept;
std::uint16_t tx_burst(void* queue, rte_mbuf** frames, std::uint16_t count) noexcept;
int tx_done_cleanup(void* queue, std::uint32_t most) noexcept;

}  // namespace ibpmd::driver::multiprocess
