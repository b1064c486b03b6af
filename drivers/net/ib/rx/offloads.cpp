#include "rx/offloads.hpp"

#include <rte_net.h>
#include <rte_udp.h>

#include <array>

#include "plain_ipv4.hpp"

namespace ibpmd::driver {
namespace {

// A received frame whose fixed IP header is whole.
struct ReceivedIp {
  const rte_mbuf* frame;
  const std::uint8_t* header;
  bool ipv4;
  rte_net_hdr_lens lengths;
};

std::uint64_t ipv4_header_verdict(const ReceivedIp& ip) noexcept {
  const bool good =
      ip.lengths.l3_len >= sizeof(rte_ipv4_hdr) &&
      ip.lengths.l2_len + std::uint32_t{ip.lengths.l3_len} <= ip.frame->pkt_len &&
      Checksum{}.add_chain(ip.frame, ip.lengths.l2_len, ip.lengths.l3_len).value() == 0;
  return good ? RTE_MBUF_F_RX_IP_CKSUM_GOOD : RTE_MBUF_F_RX_IP_CKSUM_BAD;
}

std::uint64_t transport_verdict(const ReceivedIp& ip, std::uint8_t protocol) noexcept {
  const std::uint32_t start = ip.lengths.l2_len + ip.lengths.l3_len;
  const std::uint32_t end =
      ip.lengths.l2_len +
      (ip.ipv4 ? load_be<std::uint16_t>(ip.header + offsetof(rte_ipv4_hdr, total_length))
               : load_be<std::uint16_t>(ip.header + offsetof(rte_ipv6_hdr, payload_len)) +
                     sizeof(rte_ipv6_hdr));
  if (end > ip.frame->pkt_len || start + ip.lengths.l4_len > end) return RTE_MBUF_F_RX_L4_CKSUM_BAD;

  if (protocol == IPPROTO_UDP) {
    std::uint16_t copy = 0;
    const void* field =
        rte_pktmbuf_read(ip.frame, start + offsetof(rte_udp_hdr, dgram_cksum), sizeof copy, &copy);
    if (load<std::uint16_t>(field) == 0) {  // Not computed, which only IPv4 allows.
      return ip.ipv4 ? RTE_MBUF_F_RX_L4_CKSUM_UNKNOWN : RTE_MBUF_F_RX_L4_CKSUM_BAD;
    }
  }
  Checksum checksum = Checksum::of_pseudo_header(ip.header, ip.ipv4, protocol, end - start);
  if (checksum.add_chain(ip.frame, start, end - start).value() == 0) {
    return RTE_MBUF_F_RX_L4_CKSUM_GOOD;
  }
  // With a source route, the checksum covers another destination than the header's.
  const bool may_be_routed =
      ip.lengths.l3_len > (ip.ipv4 ? sizeof(rte_ipv4_hdr) : sizeof(rte_ipv6_hdr));
  return may_be_routed ? RTE_MBUF_F_RX_L4_CKSUM_UNKNOWN : RTE_MBUF_F_RX_L4_CKSUM_BAD;
}

[[gnu::noinline]] void annotate_any(rte_mbuf* frame, std::uint64_t rx_offloads) noexcept {
  std::array<std::uint8_t, sizeof(rte_ipv6_hdr)> copy;
  const void* ether_type =
      rte_pktmbuf_read(frame, offsetof(rte_ether_hdr, ether_type), RTE_ETHER_TYPE_LEN, copy.data());
  const std::uint16_t carried = ether_type != nullptr ? load_be<std::uint16_t>(ether_type) : 0;
  if (carried != RTE_ETHER_TYPE_IPV4 && carried != RTE_ETHER_TYPE_IPV6) {
    frame->packet_type =
        carried == RTE_ETHER_TYPE_ARP ? RTE_PTYPE_L2_ETHER_ARP : RTE_PTYPE_L2_ETHER;
    return;
  }

  ReceivedIp ip{frame, nullptr, carried == RTE_ETHER_TYPE_IPV4, {}};
  frame->packet_type = rte_net_get_ptype(frame, &ip.lengths,
                                         RTE_PTYPE_L2_MASK | RTE_PTYPE_L3_MASK | RTE_PTYPE_L4_MASK);
  ip.header = static_cast<const std::uint8_t*>(rte_pktmbuf_read(
      frame, RTE_ETHER_HDR_LEN, ip.ipv4 ? sizeof(rte_ipv4_hdr) : copy.size(), copy.data()));
  if (ip.header == nullptr) return;

  if (ip.ipv4 && (rx_offloads & RTE_ETH_RX_OFFLOAD_IPV4_CKSUM) != 0) {
    frame->ol_flags |= ipv4_header_verdict(ip);
  }
  const std::uint32_t transport = frame->packet_type & RTE_PTYPE_L4_MASK;
  if (transport == RTE_PTYPE_L4_UDP && (rx_offloads & RTE_ETH_RX_OFFLOAD_UDP_CKSUM) != 0) {
    frame->ol_flags |= transport_verdict(ip, IPPROTO_UDP);
  } else if (transport == RTE_PTYPE_L4_TCP && (rx_offloads & RTE_ETH_RX_OFFLOAD_TCP_CKSUM) != 0) {
    frame->ol_flags |= transport_verdict(ip, IPPROTO_TCP);
  }
}

// Plain IPv4 with right checksums takes no call.
template <Simd Level>
[[gnu::always_inline]] inline void annotate_in_fours(std::span<rte_mbuf* const> frames,
                                                     std::uint64_t rx_offloads) noexcept {
  const auto if_asked = [=](std::uint64_t offload, std::uint32_t flag) {
    return in_each_lane((rx_offloads & offload) != 0 ? flag : 0);
  };
  const U32x4 good_ip = if_asked(RTE_ETH_RX_OFFLOAD_IPV4_CKSUM, RTE_MBUF_F_RX_IP_CKSUM_GOOD);
  const U32x4 good_udp = if_asked(RTE_ETH_RX_OFFLOAD_UDP_CKSUM, RTE_MBUF_F_RX_L4_CKSUM_GOOD);
  const U32x4 good_tcp = if_asked(RTE_ETH_RX_OFFLOAD_TCP_CKSUM, RTE_MBUF_F_RX_L4_CKSUM_GOOD);
  in_fours(frames, [&](const Four<rte_mbuf*>& four, std::size_t count) {
    using ones_complement::fold;
    const FourPlainIpv4<Level> plain{
        four, four_of([&](int lane) { return rte_pktmbuf_mtod(four[lane], std::uint8_t*); })};
    const U32x4 good_transport = plain.pick(good_udp, good_tcp);
    const U32x4 unasked = where_equal(good_transport, U32x4{});
    const U32x4 transport_faults =
        (fold(plain.transport_sums(plain.faults() | unasked)) ^ kEach<0xffff>) |
        plain.pick(where_equal(plain.transport_checksums(), U32x4{}),
                   plain.where_tcp_header_is_cut());
    const U32x4 faults = plain.faults() | (fold(plain.header_sums()) ^ kEach<0xffff>) |
                         (transport_faults & ~unasked);
    constexpr std::uint32_t kIpv4 = RTE_PTYPE_L2_ETHER | RTE_PTYPE_L3_IPV4;
    const U32x4 types =
        plain.pick(kEach<kIpv4 | RTE_PTYPE_L4_UDP>, kEach<kIpv4 | RTE_PTYPE_L4_TCP>);
    const U32x4 flags = good_ip | good_transport;
    const auto mark_good = [&](std::size_t lane) {
      four[lane]->ol_flags |= flags[lane];
      four[lane]->packet_type = types[lane];
    };
    if (is_zero(faults)) [[likely]] {
#pragma GCC unroll 4
      for (std::size_t lane = 0; lane < 4; ++lane) mark_good(lane);
      return;
    }
    for (std::size_t lane = 0; lane < count; ++lane) {
      faults[lane] == 0 ? mark_good(lane) : annotate_any(four[lane], rx_offloads);
    }
  });
}

}  // namespace

void annotate(Simd simd, std::span<rte_mbuf* const> frames, std::uint64_t rx_offloads) noexcept {
  with_simd(simd, [&](auto level) { annotate_in_fours<level>(frames, rx_offloads); });
}

std::span<const std::uint32_t> supported_ptypes(std::uint64_t rx_offloads) noexcept {
  static constexpr std::uint32_t kByEtherType[] = {
      RTE_PTYPE_L2_ETHER, RTE_PTYPE_L2_ETHER_ARP, RTE_PTYPE_L3_IPV4_EXT_UNKNOWN,
      RTE_PTYPE_L3_IPV6_EXT_UNKNOWN, RTE_PTYPE_UNKNOWN};
  static constexpr std::uint32_t kParsed[] = {
      RTE_PTYPE_L2_ETHER, RTE_PTYPE_L2_ETHER_ARP, RTE_PTYPE_L3_IPV4, RTE_PTYPE_L3_IPV4_EXT,
      RTE_PTYPE_L3_IPV6,  RTE_PTYPE_L3_IPV6_EXT,  RTE_PTYPE_L4_TCP,  RTE_PTYPE_L4_UDP,
      RTE_PTYPE_L4_SCTP,  RTE_PTYPE_L4_FRAG,      RTE_PTYPE_UNKNOWN};
  if ((rx_offloads & kRxChecksumOffloads) == 0) return {kByEtherType, std::size(kByEtherType) - 1};
  return {kParsed, std::size(kParsed) - 1};
}

}  // namespace ibpmd::driver
