// How a datagram lies in an mbuf, and what is known of it, until it has become a frame.
#pragma once

#include "compat/dpdk.hpp"
#include "hca/rings.hpp"
#include "ibpmd/ipoib/fast/fast_path.hpp"
#include "rx/rss.hpp"

namespace ibpmd::driver {

// The GRH, the IPoIB header and 2044 bytes fit in a default mbuf only if the GRH starts in the
// headroom. This puts the IP header two bytes before the headroom's end, so `data_off` is 112.
inline constexpr std::uint16_t kPostOffset = RTE_PKTMBUF_HEADROOM - 46;
inline constexpr std::uint16_t kDatagramOffset = kPostOffset + kGrhSize;
inline constexpr std::uint16_t kFrameOffset = kDatagramOffset - ipoib::kFrameLead;
// What a completion's length counts and a frame's does not.
inline constexpr std::uint32_t kCompletionExcess = kGrhSize - ipoib::kFrameLead;

[[nodiscard]] inline std::uint8_t* datagram_in(const rte_mbuf* mbuf) noexcept {
  return static_cast<std::uint8_t*>(mbuf->buf_addr) + kDatagramOffset;
}

// How much of a completion's length the first mbuf of a chain holds, and each later one.
[[nodiscard]] inline std::uint32_t first_room_of(rte_mempool* pool) noexcept {
  return rte_pktmbuf_data_room_size(pool) - kPostOffset;
}
[[nodiscard]] inline std::uint32_t later_room_of(rte_mempool* pool) noexcept {
  return rte_pktmbuf_data_room_size(pool) - RTE_PKTMBUF_HEADROOM;
}

// From an mbuf to its buffer, unless that is pinned. It saves reading the mbuf.
[[nodiscard]] inline std::size_t buffer_offset_of(rte_mempool* pool) noexcept {
  return sizeof(rte_mbuf) + rte_pktmbuf_priv_size(pool);
}

// In packets. A processor drops prefetches beyond the few dozen misses that it can have under way.
inline constexpr unsigned kPrefetchDistance = 8;

// A datagram's headers lie on two cache lines.
[[gnu::always_inline]] inline void prefetch_headers(const std::uint8_t* datagram) noexcept {
  __builtin_prefetch(datagram);
  __builtin_prefetch(datagram + RTE_CACHE_LINE_MIN_SIZE);
}

// What the poller puts in a queue's ring for each datagram. With it the poller need not touch the
// mbuf, whose cache line then stays with the queue's core. It does so only to link a chain, and to
// note the source of a datagram with a GRH.
struct alignas(16) RxDescriptor {
  static constexpr std::uint32_t kLength = 0x1fff;
  static constexpr std::uint32_t kHasGrh = 0x2000;
  static constexpr std::uint32_t kHashed = 0x4000;
  static constexpr unsigned kSlidShift = 16;
  static_assert(kGrhSize + bytes_in(Mtu::k4096) <= kLength);

  [[nodiscard]] static RxDescriptor of(rte_mbuf* mbuf, const hca::Completion& completion,
                                       Rss::Hash hash) noexcept {
    // A field that means nothing without its offload flag.
    if (completion.has_grh) mbuf->hash.fdir.hi = raw(completion.source);
    return {mbuf, hash.value,
            completion.length | completion.has_grh * kHasGrh | hash.valid * kHashed |
                std::uint32_t{raw(completion.slid)} << kSlidShift};
  }

  // Without the source, which only matters for a datagram to a group.
  [[nodiscard, gnu::always_inline]] hca::Completion completion() const noexcept {
    return {status & kLength, static_cast<Lid>(status >> kSlidShift), Qpn{},
            (status & kHasGrh) != 0};
  }
  [[nodiscard]] Qpn source() const noexcept {
    return Qpn{(status & kHasGrh) != 0 ? mbuf->hash.fdir.hi : 0};
  }
  [[nodiscard, gnu::always_inline]] Rss::Hash rss() const noexcept {
    return {hash, status / kHashed & 1};
  }

  // The mbuf, for freeing. DPDK's debug builds check its lengths, which only a chain has yet.
  [[nodiscard]] rte_mbuf* discarded() const noexcept {
    if (mbuf->nb_segs == 1) mbuf->pkt_len = mbuf->data_len = 0;
    return mbuf;
  }

  rte_mbuf* mbuf;
  std::uint32_t hash;
  std::uint32_t status;
};

}  // namespace ibpmd::driver
