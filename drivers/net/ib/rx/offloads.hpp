// Receive checksums and L4 packet types, in software.
#pragma once

#include <rte_ethdev.h>
#include <rte_mbuf.h>

#include <cstdint>
#include <span>

#include "simd.hpp"

namespace ibpmd::driver {

// The offloads that need annotate().
inline constexpr std::uint64_t kRxChecksumOffloads =
    RTE_ETH_RX_OFFLOAD_IPV4_CKSUM | RTE_ETH_RX_OFFLOAD_UDP_CKSUM | RTE_ETH_RX_OFFLOAD_TCP_CKSUM;
// No frame has a VLAN tag, so stripping it is free.
inline constexpr std::uint64_t kRxOffloads =
    kRxChecksumOffloads | RTE_ETH_RX_OFFLOAD_SCATTER | RTE_ETH_RX_OFFLOAD_RSS_HASH |
    RTE_ETH_RX_OFFLOAD_TIMESTAMP | RTE_ETH_RX_OFFLOAD_VLAN_STRIP;

// Replaces the packet type of each Ethernet frame, and adds the checksum flags to its ol_flags. It
// reads kPlainIpv4Readable bytes of a shorter frame.
void annotate(Simd simd, std::span<rte_mbuf* const> frames, std::uint64_t rx_offloads) noexcept;

// The types that a port with these offloads reports. Without a checksum offload they are
// L2_ETHER, L2_ETHER_ARP, L3_IPV4_EXT_UNKNOWN and L3_IPV6_EXT_UNKNOWN. RTE_PTYPE_UNKNOWN follows
// the span's end, as older versions of DPDK expect.
[[nodiscard]] std::span<const std::uint32_t> supported_ptypes(std::uint64_t rx_offloads) noexcept;

}  // namespace ibpmd::driver
