// The checksums of four frames at once, for those that are TCP or UDP over IPv4, in one piece, with
// no options and no padding. For little-endian processors.
#pragma once

#include <rte_ether.h>

#include <span>

#include "checksum.hpp"

namespace ibpmd::driver {

// Calls `work` with each four mbufs, and how many of them differ: the last fills a short group.
template <class Work>
[[gnu::always_inline]] inline void in_fours(std::span<rte_mbuf* const> mbufs,
                                            const Work& work) noexcept {
  Four<rte_mbuf*> filled;
  for (std::size_t first = 0; first < mbufs.size(); first += 4) {
    rte_mbuf* const* four = &mbufs[first];
    const std::size_t count = std::min<std::size_t>(mbufs.size() - first, 4);
    if (count != 4) [[unlikely]] {
      filled = four_of([&](std::size_t lane) { return four[std::min(lane, count - 1)]; });
      four = filled.data();
    }
    work(four_of([&](int lane) { return four[lane]; }), count);
  }
}

// So much of each frame is read, however short it is.
inline constexpr std::uint32_t kPlainIpv4Readable = 74;

// Each value has a lane for each frame, and means nothing where faults() is not zero.
template <Simd Level>
class FourPlainIpv4 {
  static constexpr std::uint32_t kShortestUdp = sizeof(rte_ipv4_hdr) + 8;
  static constexpr std::uint32_t kShortestTcp = sizeof(rte_ipv4_hdr) + 20;
  // Packets up to this length are summed without a loop.
  static constexpr std::uint32_t kShort = kPlainIpv4Readable - RTE_ETHER_HDR_LEN;
  static_assert(kShort - kShortestUdp == sizeof(ones_complement::U32x8));

 public:
  // `frames` are as long as the mbufs' data_len, or are not IPv4.
  [[gnu::always_inline]] FourPlainIpv4(const Four<rte_mbuf*>& mbufs,
                                       const Four<std::uint8_t*>& frames) noexcept
      : mbufs_{mbufs}, ips_{four_of([&](int lane) { return frames[lane] + RTE_ETHER_HDR_LEN; })} {
    const U32x4 sizes = words_at(mbufs, offsetof(rte_mbuf, data_len)) & kEach<0xffff>;
    lengths_ = sizes - kEach<RTE_ETHER_HDR_LEN>;
    const auto [ether_types, starts, ids, protocols] = word_quads_at(ips_, -4);
    const auto [sources, destinations, ports, udp_ends] = word_quads_at(ips_, 12);
    const U32x4 protocol = protocols & kEach<0xff00>;
    is_udp_ = where_equal(protocol, kEach<IPPROTO_UDP << 8>);
    constexpr std::uint32_t kFragment = RTE_BE16(RTE_IPV4_HDR_MF_FLAG | RTE_IPV4_HDR_OFFSET_MASK);
    faults_ = (ether_types >> 16 ^ kEach<RTE_BE16(RTE_ETHER_TYPE_IPV4)>) |
              ((big_endian(starts) & kEach<0xff00ffff>)^kEach<RTE_IPV4_VHL_DEF << 24> ^ lengths_) |
              (ids & kEach<kFragment << 16>) | (~is_udp_ & (protocol ^ kEach<IPPROTO_TCP << 8>)) |
              where_greater(pick(kEach<kShortestUdp + RTE_ETHER_HDR_LEN>,
                                 kEach<kShortestTcp + RTE_ETHER_HDR_LEN>),
                            sizes);

    const auto addresses = ones_complement::Lanes{}.add(sources).add(destinations);
    header_sums_ = ones_complement::Lanes{addresses}.add(starts).add(ids).add(protocols).sums();
    header_checksums_ = protocols >> 16;
    // Shifting by 8 swaps the bytes of a ones' complement sum.
    first_sums_ = ones_complement::Lanes{addresses}.add(ports).add(udp_ends).sums() + protocol +
                  ((lengths_ - kEach<sizeof(rte_ipv4_hdr)>) << 8);
    const auto [tcp_offsets, tcp_checksums] = word_pairs_at(ips_, sizeof(rte_ipv4_hdr) + 12);
    transport_checksums_ = pick(udp_ends >> 16, tcp_checksums & kEach<0xffff>);
    tcp_header_lengths_ = (tcp_offsets & kEach<0xf0>) >> 2;
  }

  [[nodiscard]] U32x4 faults() const noexcept { return faults_; }
  [[nodiscard]] std::uint8_t* ip(int lane) const noexcept { return ips_[lane]; }
  [[nodiscard, gnu::always_inline]] U32x4 pick(U32x4 if_udp, U32x4 if_tcp) const noexcept {
    return ibpmd::pick(is_udp_, if_udp, if_tcp);
  }
  // As they lie in memory.
  [[nodiscard]] U32x4 header_checksums() const noexcept { return header_checksums_; }
  [[nodiscard]] U32x4 transport_checksums() const noexcept { return transport_checksums_; }
  [[nodiscard, gnu::always_inline]] U32x4 where_tcp_header_is_cut() const noexcept {
    return where_greater(tcp_header_lengths_ + kEach<sizeof(rte_ipv4_hdr)>, lengths_);
  }

  // These two include the checksum, and fold to 0xffff if that is right.

  [[nodiscard]] U32x4 header_sums() const noexcept { return header_sums_; }
  // Long payloads are not read where `skipped` is not zero. That includes every fault.
  [[nodiscard, gnu::always_inline]] U32x4 transport_sums(U32x4 skipped) const noexcept {
    const U32x4 first = sum_of_rest(0, skipped);
    const U32x4 second = sum_of_rest(1, skipped);
    const U32x4 third = sum_of_rest(2, skipped);
    const U32x4 fourth = sum_of_rest(3, skipped);
    const U32x4 low = shuffle<0, 4, 1, 5>(first, second) + shuffle<2, 6, 3, 7>(first, second);
    const U32x4 high = shuffle<0, 4, 1, 5>(third, fourth) + shuffle<2, 6, 3, 7>(third, fourth);
    return first_sums_ + shuffle<0, 1, 4, 5>(low, high) + shuffle<2, 3, 6, 7>(low, high);
  }

 private:
  // In four parts.
  [[nodiscard, gnu::always_inline]] U32x4 sum_of_rest(int lane, U32x4 skipped) const noexcept {
    const std::uint8_t* const rest = ips_[lane] + kShortestUdp;
    // Not from lengths_, which would make the loads below wait for all that made it.
    const std::size_t length =
        mbufs_[lane]->data_len - std::size_t{RTE_ETHER_HDR_LEN + kShortestUdp};
    if (length > kShort - kShortestUdp) [[unlikely]] {
      return U32x4{skipped[lane] != 0 ? 0U : sum_of_long(rest, length)};
    }
    using namespace ones_complement;
    return WidestLanes<Level>{}
        .add_bytes(rest, kShort - kShortestUdp, &kMasks[128] - length)
        .sums();
  }
  [[nodiscard]] static std::uint16_t sum_of_long(const std::uint8_t* bytes,
                                                 std::uint32_t length) noexcept {
    return with_simd<Level>(
        [=](auto) { return ones_complement::fold(ones_complement::sum_of<Level>(bytes, length)); });
  }

  const Four<rte_mbuf*>& mbufs_;
  Four<std::uint8_t*> ips_;
  U32x4 lengths_;
  U32x4 faults_;
  U32x4 is_udp_;
  U32x4 header_sums_;
  U32x4 first_sums_;  // Of the pseudo-header and the transport's first eight bytes.
  U32x4 header_checksums_;
  U32x4 transport_checksums_;
  U32x4 tcp_header_lengths_;
};

}  // namespace ibpmd::driver
