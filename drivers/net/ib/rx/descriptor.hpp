// How a datagram lies in an mbuf, and what is known of it, until it has become a frame.
#pragma once

#include <span>

#include "compat/dpdk.hpp"
#include "hca/rings.hpp"
#include "ibpmd/ipoib/fast/fast_path.hpp"
#include "rx/rss.hpp"

namespace ibpmd::driver {

// The GRH, the IPoIB header and 2044 bytes fit in a default mbuf only if the GRH lies in the
// headroom. Unicast has none, so the adapter's write starts on a cache line. `data_off` is 118.
inline constexpr std::uint16_t kPostOffset = RTE_PKTMBUF_HEADROOM - kGrhSize;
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

// The longest IP packet that one mbuf holds, and how many mbufs hold a completion's length.
[[nodiscard]] inline std::uint32_t mtu_of_one_mbuf(rte_mempool* pool) noexcept {
  return first_room_of(pool) - kGrhSize - ipoib::kIpoibHeaderSize;
}
[[nodiscard]] inline unsigned mbufs_to_hold(std::uint32_t length, rte_mempool* pool) noexcept {
  const std::uint32_t rest = length - std::min(length, first_room_of(pool));
  return rest == 0 ? 1 : 2 + (rest - 1) / later_room_of(pool);
}
// With less, the headers that translation reads might not lie in a packet's first segment.
inline constexpr std::uint16_t kSmallestBuffer = 1024;
inline constexpr unsigned kLongestChain = 5;
static_assert(kLongestChain * kSmallestBuffer >= kGrhSize + bytes_in(Mtu::k4096));

// Makes a packet of mbufs_to_hold() mbufs that come from their pool.
inline rte_mbuf* link_chain(std::span<rte_mbuf* const> mbufs, std::uint32_t length,
                            std::uint16_t port_id) noexcept {
  rte_mbuf* const first = mbufs.front();
  std::uint32_t rest = length - std::min(length, first_room_of(first->pool));
  first->data_off = kFrameOffset;
  first->data_len = length - rest - kCompletionExcess;
  first->pkt_len = length - kCompletionExcess;
  first->nb_segs = mbufs.size();
  for (std::size_t index = 1; index < mbufs.size(); ++index) {
    rte_mbuf* const segment = mbufs[index - 1]->next = mbufs[index];
    rte_pktmbuf_reset(segment);
    segment->port = port_id;
    segment->pkt_len = segment->data_len = std::min(rest, later_room_of(first->pool));
    rest -= segment->data_len;
  }
  return first;
}

// Gives `use` each mbuf, as it would come from its pool.
template <class Use>
void unlink_chain(rte_mbuf* chain, const Use& use) noexcept {
  while (chain != nullptr) {
    rte_mbuf* const mbuf = std::exchange(chain, chain->next);
    mbuf->next = nullptr;
    mbuf->nb_segs = 1;
    use(mbuf);
  }
}

// From an mbuf to its buffer, unless that is pinned or moved. It saves reading the mbuf.
[[nodiscard]] inline std::size_t buffer_offset_of(rte_mempool* pool) noexcept {
  return sizeof(rte_mbuf) + rte_pktmbuf_priv_size(pool);
}

[[nodiscard]] inline bool has_buffer_in_place(rte_mbuf* mbuf) noexcept {
  return mbuf->buf_addr == rte_mbuf_buf_addr(mbuf, mbuf->pool);
}
// For a datagram that arrived just after its mbuf, whose buffer the program may have moved since
// the start. `length` is the completion's.
inline void follow_buffer(rte_mbuf* mbuf, std::uint32_t length) noexcept {
  if (has_buffer_in_place(mbuf)) return;
  std::memmove(datagram_in(mbuf) - kGrhSize, rte_mbuf_buf_addr(mbuf, mbuf->pool) + kPostOffset,
               length);
}

// In packets. A processor drops prefetches beyond the few dozen misses that it can have under way.
inline constexpr unsigned kPrefetchDistance = 8;

// The Ethernet header will start on the cache line before the datagram.
[[gnu::always_inline]] inline void prefetch_headers(const std::uint8_t* datagram) noexcept {
  __builtin_prefetch(datagram);
  __builtin_prefetch(datagram - ipoib::kFrameLead);
}

// What the poller puts in a queue's ring for each datagram. With it the poller need not touch the
// mbuf, whose cache line then stays with the queue's core. It does so only to link a chain, and to
// note a mark, a timestamp, or the source of a datagram with a GRH.
struct alignas(16) RxDescriptor {
  static constexpr std::uint32_t kLength = 0x1fff;
  static constexpr std::uint32_t kHasGrh = 0x2000;
  static constexpr std::uint32_t kHashed = 0x4000;
  static constexpr std::uint32_t kMarked = 0x8000;
  static constexpr std::uint32_t kMarkFlags = RTE_MBUF_F_RX_FDIR | RTE_MBUF_F_RX_FDIR_ID;
  static constexpr unsigned kSlidShift = 16;
  static_assert(kGrhSize + bytes_in(Mtu::k4096) <= kLength);

  [[nodiscard]] static RxDescriptor of(rte_mbuf* mbuf, const hca::Completion& completion,
                                       Rss::Hash hash) noexcept {
    // The framer reads it before it writes the hash there.
    if (completion.has_grh) mbuf->hash.rss = raw(completion.source);
    return {mbuf, hash.value,
            completion.length | completion.has_grh * kHasGrh | hash.valid * kHashed |
                std::uint32_t{raw(completion.slid)} << kSlidShift};
  }

  // For datagrams without a GRH.
  [[gnu::always_inline]] static void make_four(RxDescriptor* descs, rte_mbuf* const* mbufs,
                                               const hca::FourCompletions& completions,
                                               U32x4 hashes, U32x4 flags) noexcept {
    static_assert(offsetof(RxDescriptor, hash) == 8 && offsetof(RxDescriptor, status) == 12);
    const U32x4 statuses = completions.lengths | completions.slids << kSlidShift | flags;
    const auto make_two = [&](std::size_t first, U32x4 details) {
      const auto left = load<U64x2>(mbufs + first);
      const auto right = std::bit_cast<U64x2>(details);
      store(descs + first, shuffle<0, 2>(left, right));
      store(descs + first + 1, shuffle<1, 3>(left, right));
    };
    make_two(0, shuffle<0, 4, 1, 5>(hashes, statuses));
    make_two(2, shuffle<2, 6, 3, 7>(hashes, statuses));
  }

  // Without the source, which only matters for a datagram to a group.
  [[nodiscard, gnu::always_inline]] hca::Completion completion() const noexcept {
    return {status & kLength, static_cast<Lid>(status >> kSlidShift), Qpn{},
            (status & kHasGrh) != 0};
  }
  [[nodiscard]] Qpn source() const noexcept {
    return Qpn{(status & kHasGrh) != 0 ? mbuf->hash.rss : 0};
  }
  void mark(std::uint32_t value) noexcept {
    mbuf->hash.fdir.hi = value;
    status |= kMarked;
  }
  // The offload flags for a status, or for four.
  template <class Status>
  [[nodiscard, gnu::always_inline]] static Status flags_of(Status status) noexcept {
    constexpr std::uint32_t kHashFlag = RTE_MBUF_F_RX_RSS_HASH;
    return (status & kHashed) / (kHashed / kHashFlag) | (status & kMarked) / kMarked * kMarkFlags;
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
