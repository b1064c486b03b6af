// How a datagram lies in an mbuf, from the receive ring until it has become a frame.
#pragma once

#include "dpdk.hpp"
#include "hca/rings.hpp"
#include "ibpmd/ipoib/fast_path.hpp"

namespace ibpmd::driver {

// The GRH, the IPoIB header and 2044 bytes fit in a default mbuf only if the GRH starts in the
// headroom. This puts the IP header two bytes before the headroom's end, so `data_off` is 112.
inline constexpr std::uint16_t kPostOffset = RTE_PKTMBUF_HEADROOM - 46;
inline constexpr std::uint16_t kDatagramOffset = kPostOffset + kGrhSize;
inline constexpr std::uint16_t kFrameOffset = kDatagramOffset - ipoib::kFrameLead;

[[nodiscard]] inline std::uint8_t* datagram_in(const rte_mbuf* mbuf) noexcept {
  return static_cast<std::uint8_t*>(mbuf->buf_addr) + kDatagramOffset;
}

// In a queue's ring the offset and lengths are those of the frame already. The completion's other
// fields ride in two that have no meaning without their offload flags.
inline void stash_arrival(rte_mbuf* mbuf, const hca::Completion& completion) noexcept {
  mbuf->vlan_tci = raw(completion.slid);
  mbuf->hash.fdir.hi = raw(completion.source) | std::uint32_t{completion.has_grh} << 31;
}

[[nodiscard]] inline ipoib::Arrival stashed_arrival(const rte_mbuf* mbuf) noexcept {
  return {Lid{mbuf->vlan_tci}, mbuf->hash.fdir.hi >> 31 != 0, Qpn{mbuf->hash.fdir.hi & 0xffffff}};
}

// Of IPv4 or IPv6, by the EtherType at that address.
[[nodiscard]] inline std::uint32_t ip_packet_type(const std::uint8_t* ether_type) noexcept {
  return RTE_PTYPE_L2_ETHER |
         (ipoib::holds_be16(ether_type, RTE_ETHER_TYPE_IPV4) ? RTE_PTYPE_L3_IPV4_EXT_UNKNOWN
                                                             : RTE_PTYPE_L3_IPV6_EXT_UNKNOWN);
}

}  // namespace ibpmd::driver
