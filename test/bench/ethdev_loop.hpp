// The application that every ethdev subject runs: testpmd's macswap, in short.
#pragma once

#include <rte_ethdev.h>

#include <array>
#include <cstdint>

#include "bench/subject.hpp"
#include "ibpmd/base/bytes.hpp"
#include "support/port.hpp"

namespace ibpmd::bench {

inline void swap_macs(void* frame) {
  using Vector [[gnu::vector_size(16)]] = std::uint8_t;
  const auto head = load<Vector>(frame);
  store(frame,
        __builtin_shufflevector(head, head, 6, 7, 8, 9, 10, 11, 0, 1, 2, 3, 4, 5, 12, 13, 14, 15));
}

// Receives one burst and sends it back. Returns its size.
inline unsigned echo_burst(std::uint16_t port, std::uint16_t queue, unsigned most) {
  std::array<rte_mbuf*, kBurst> burst;
  const std::uint16_t count = rte_eth_rx_burst(port, queue, burst.data(), most);
  for (unsigned i = 0; i < count; ++i) swap_macs(rte_pktmbuf_mtod(burst[i], void*));
  const std::uint16_t sent = rte_eth_tx_burst(port, queue, burst.data(), count);
  if (sent < count) [[unlikely]] {
    rte_pktmbuf_free_bulk(&burst[sent], count - sent);
  }
  return count;
}

inline void echo(std::uint16_t port, unsigned packets, unsigned burst) {
  for (unsigned done = 0, empty = 0; done < packets && empty < kEmptyPolls;) {
    const unsigned count = echo_burst(port, 0, burst);
    done += count;
    empty += count == 0;
  }
}

// As DPDK's examples size theirs: enough for both rings, with a cache.
inline test::PoolOptions pool_for(const Workload& workload) {
  return {.mbufs = 8 * workload.depth - 1, .cache = 256, .packed = true};
}

inline test::PortOptions port_for(const Workload& workload) {
  test::PortOptions options;
  options.rx_descriptors = options.tx_descriptors = workload.depth;
  return options;
}

}  // namespace ibpmd::bench
