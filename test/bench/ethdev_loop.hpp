// The application that every ethdev subject runs: testpmd's macswap, in short.
#pragma once

#include <rte_ethdev.h>
#include <rte_ip.h>
#include <rte_udp.h>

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
template <bool Checksums = false>
inline unsigned echo_burst(std::uint16_t port, std::uint16_t queue, unsigned most) {
  std::array<rte_mbuf*, kBurst> burst;
  const std::uint16_t count = rte_eth_rx_burst(port, queue, burst.data(), most);
  for (unsigned i = 0; i < count; ++i) swap_macs(rte_pktmbuf_mtod(burst[i], void*));
  for (unsigned i = 0; Checksums && i < count; ++i) {
    if ((burst[i]->ol_flags & (RTE_MBUF_F_RX_IP_CKSUM_BAD | RTE_MBUF_F_RX_L4_CKSUM_BAD)) != 0)
      continue;
    if ((burst[i]->packet_type & RTE_PTYPE_L4_MASK) != RTE_PTYPE_L4_UDP) continue;
    // Spoiled, so that the peer's check proves that they were computed.
    rte_pktmbuf_mtod_offset(burst[i], rte_ipv4_hdr*, RTE_ETHER_HDR_LEN)->hdr_checksum = 0;
    rte_pktmbuf_mtod_offset(burst[i], rte_udp_hdr*, RTE_ETHER_HDR_LEN + sizeof(rte_ipv4_hdr))
        ->dgram_cksum = 0;
    burst[i]->ol_flags = RTE_MBUF_F_TX_IPV4 | RTE_MBUF_F_TX_IP_CKSUM | RTE_MBUF_F_TX_UDP_CKSUM;
    burst[i]->tx_offload =
        rte_mbuf_tx_offload(RTE_ETHER_HDR_LEN, sizeof(rte_ipv4_hdr), 0, 0, 0, 0, 0);
  }
  const std::uint16_t sent = rte_eth_tx_burst(port, queue, burst.data(), count);
  if (sent < count) [[unlikely]] {
    rte_pktmbuf_free_bulk(&burst[sent], count - sent);
  }
  return count;
}

template <bool Checksums = false>
inline void echo(std::uint16_t port, unsigned packets, unsigned burst) {
  for (unsigned done = 0, empty = 0; done < packets && empty < kEmptyPolls;) {
    const unsigned count = echo_burst<Checksums>(port, 0, burst);
    done += count;
    empty += count == 0;
  }
}

// As DPDK's examples size theirs: enough for both rings, with a cache.
inline test::PoolOptions pool_for(const Workload& workload, unsigned queues = 1) {
  return {.mbufs = std::max(8U, 3 * queues) * workload.depth - 1, .cache = 256, .packed = true};
}

inline test::PortOptions port_for(const Workload& workload) {
  test::PortOptions options;
  options.rx_descriptors = options.tx_descriptors = workload.depth;
  return options;
}

}  // namespace ibpmd::bench
