// Turns received datagrams into Ethernet frames, in place, and fills in their mbufs.
#pragma once

#include "counters.hpp"
#include "ibpmd/ipoib/fast/four_at_once.hpp"
#include "rx/descriptor.hpp"
#include "simd.hpp"

namespace ibpmd::driver {

// A queue's counterpart of a ring's Completions.
struct DescriptorList {
  [[nodiscard, gnu::always_inline]] hca::Completion one(std::size_t index) const noexcept {
    return descs[index].completion();
  }
  [[nodiscard, gnu::always_inline]] hca::FourCompletions four(std::size_t first) const noexcept {
    const U32x4 status = hashes_and_statuses(first)[1];
    return {status & kEach<RxDescriptor::kLength>, status >> RxDescriptor::kSlidShift,
            status & kEach<RxDescriptor::kHasGrh>};
  }
  [[nodiscard, gnu::always_inline]] std::array<U32x4, 2> hashes_and_statuses(
      std::size_t first) const noexcept {
    return word_pairs_at(four_of([&](int lane) { return descs + first + lane; }),
                         offsetof(RxDescriptor, hash));
  }

  const RxDescriptor* descs;
};

// One for each receive queue, whose packets and bytes it counts.
class Framer {
 public:
  struct Setup {
    const ipoib::FastPath& fast_path;
    rte_mempool* pool;
    std::uint16_t port_id;
    bool no_chains;  // See RunConfig.
    Counters& counters;
  };

  Framer() = default;
  explicit Framer(const Setup& setup) noexcept;

  [[nodiscard]] std::uint16_t port_id() const noexcept { return port_id_; }

  // The first few of a burst. frame_unicast() prefetches the others as it goes.
  [[gnu::always_inline]] void prefetch_first(rte_mbuf* const* mbufs,
                                             std::size_t count) const noexcept {
    const std::size_t offset = datagram_offset_;
    if (count >= kPrefetchDistance) return prefetch<kPrefetchDistance>(mbufs, offset);
    for (std::size_t index = 0; index < count; ++index) prefetch<1>(mbufs + index, offset);
  }

  // For datagrams that lie just after their mbufs. Goes up to the first that is not plain unicast
  // IP in one mbuf, and returns its index. `arrivals` is a ring's Completions, or a DescriptorList.
  template <Simd Level, class Arrivals>
  [[gnu::always_inline]] std::size_t frame_unicast(rte_mbuf* const* mbufs, std::size_t count,
                                                   const Arrivals arrivals) const noexcept {
    std::size_t done = 0;
    if constexpr (Level != Simd::kPortable) {
      if (count >= 4) {
        done = with_simd<Level>([this, mbufs, count, arrivals](auto) {
          return frame_vec<ipoib::Family::ipv4>(mbufs, count, arrivals);
        });
        if (done == 0) [[unlikely]] {
          done = with_simd<Level>([this, mbufs, count, arrivals](auto) {
            return frame_vec<ipoib::Family::ipv6>(mbufs, count, arrivals);
          });
        }
      }
    }
    if (done != count) {
      done = with_simd<Level>([this, mbufs, done, count, arrivals](auto) {
        return frame_scalar(mbufs, done, count, arrivals);
      });
    }
    (*counters_)[Stat::kRxPackets].add(done);
    return done;
  }

  // The same for a burst of one, without the calls.
  template <class Arrivals>
  [[gnu::always_inline]] std::size_t frame_if_unicast(rte_mbuf* const* mbuf,
                                                      const Arrivals arrivals) const noexcept {
    if (frame_scalar(mbuf, 0, 1, arrivals) == 0) [[unlikely]] {
      return 0;
    }
    (*counters_)[Stat::kRxPackets].add();
    return 1;
  }

  // Takes any datagrams at all. Returns how many became frames; the rest are counted and freed.
  // `posted_in_place`: they arrived just after their mbufs, whatever those point to.
  [[nodiscard]] unsigned frame_any(std::span<const RxDescriptor> descs, bool posted_in_place,
                                   rte_mbuf** frames) const noexcept;

 private:
  static constexpr std::uint32_t kIpv4Type = RTE_PTYPE_L2_ETHER | RTE_PTYPE_L3_IPV4_EXT_UNKNOWN;
  static constexpr std::uint32_t kIpv6Type = RTE_PTYPE_L2_ETHER | RTE_PTYPE_L3_IPV6_EXT_UNKNOWN;

  // Sending reads an mbuf's second line too, unless there are no chains.
  template <std::size_t Count>
  [[gnu::always_inline]] void prefetch(rte_mbuf* const* mbufs, std::size_t offset) const noexcept {
#pragma GCC unroll 8
    for (std::size_t index = 0; index < Count; ++index) {
      prefetch_headers(byte_at(mbufs[index], offset));
      __builtin_prefetch(mbufs[index]);
    }
    if (!no_chains_) {
#pragma GCC unroll 8
      for (std::size_t index = 0; index < Count; ++index) {
        __builtin_prefetch(byte_at(mbufs[index], RTE_CACHE_LINE_MIN_SIZE));
      }
    }
  }

  template <class Arrivals>
  static constexpr bool kHasHashes = std::is_same_v<Arrivals, DescriptorList>;

  template <ipoib::Family Version, class Arrivals>
  [[gnu::always_inline]] std::size_t frame_vec(rte_mbuf* const* mbufs, std::size_t count,
                                               const Arrivals arrivals) const noexcept {
    const ipoib::FastPath& fast_path = *fast_path_;
    const std::size_t offset = datagram_offset_;
    const U32x4 longest = in_each_lane(first_room_);
    const U64x2 rearm = rearm_;
    U32x4 bytes{};
    const U64x2 to_buffer = U64x2{} + (offset - kDatagramOffset);
    U64x2 moved{};  // The program may have moved buffers since the start.
    std::size_t index = 0;
    for (; index + 4 <= count; index += 4) {
      if (index + kPrefetchDistance + 4 <= count) {
        prefetch<4>(mbufs + index + kPrefetchDistance, offset);
      }
      const hca::FourCompletions completions = arrivals.four(index);
      const auto datagrams = four_of(
          [&](int lane) { return reinterpret_cast<std::uint8_t*>(mbufs[index + lane]) + offset; });
      if (!ipoib::FourAtOnce::inbound<Version>(
              fast_path, datagrams, completions.lengths - kEach<kGrhSize + ipoib::kIpoibHeaderSize>,
              completions.slids, completions.grh_flags,
              where_greater(completions.lengths, longest))) [[unlikely]] {
        break;
      }
      const U32x4 lengths = completions.lengths - kEach<kCompletionExcess>;
      U32x4 hashes{};
      U32x4 flags{};
      if constexpr (kHasHashes<Arrivals>) {
        const auto both = arrivals.hashes_and_statuses(index);
        hashes = both[0];
        flags = RxDescriptor::flags_of(both[1]);
      }
      const auto four = four_of([&](int lane) { return mbufs[index + lane]; });
      const auto strays = [&](std::size_t lane) {
        const U64x2 buffers{load<std::uint64_t>(&four[lane]->buf_addr),
                            load<std::uint64_t>(&four[lane + 1]->buf_addr)};
        return (buffers - load<U64x2>(mbufs + index + lane)) ^ to_buffer;
      };
      moved |= strays(0) | strays(2);
      describe_four<Version == ipoib::Family::ipv4 ? kIpv4Type : kIpv6Type>(four.data(), rearm,
                                                                            flags, lengths, hashes);
      bytes += lengths;
    }
    if (!is_zero(moved)) [[unlikely]] {
      follow_buffers({mbufs, index});
    }
    (*counters_)[Stat::kRxBytes].add(sum_of(bytes));
    return index;
  }

  template <class Arrivals>
  [[gnu::always_inline]] std::size_t frame_scalar(rte_mbuf* const* mbufs, std::size_t index,
                                                  std::size_t count,
                                                  const Arrivals arrivals) const noexcept {
    const ipoib::FastPath& fast_path = *fast_path_;
    const std::size_t offset = datagram_offset_;
    std::uint64_t bytes = 0;
    do {
      if (index + kPrefetchDistance < count) prefetch<1>(mbufs + index + kPrefetchDistance, offset);
      rte_mbuf* const mbuf = mbufs[index];
      std::uint8_t* const datagram = reinterpret_cast<std::uint8_t*>(mbuf) + offset;
      const hca::Completion completion = arrivals.one(index);
      if (completion.length > first_room_ || datagram_in(mbuf) != datagram ||
          !fast_path.inbound_at_once(datagram, completion.length - kGrhSize, completion.slid,
                                     completion.has_grh)) [[unlikely]] {
        break;
      }
      RxDescriptor desc{};
      if constexpr (kHasHashes<Arrivals>) desc = arrivals.descs[index];
      const std::uint8_t* const ether_type = datagram - ipoib::kFrameLead + ipoib::kEtherTypeAt;
      describe(mbuf, ipoib::holds_be16(ether_type, RTE_ETHER_TYPE_IPV4) ? kIpv4Type : kIpv6Type,
               completion.length - kCompletionExcess, desc);
      bytes += completion.length - kCompletionExcess;
    } while (++index != count);
    (*counters_)[Stat::kRxBytes].add(bytes);
    return index;
  }

  // Fills in an mbuf of one segment, from `data_off` to the hash.
  [[gnu::always_inline]] void describe(rte_mbuf* mbuf, std::uint32_t type, std::uint32_t length,
                                       const RxDescriptor& desc) const noexcept {
    static_assert(offsetof(rte_mbuf, ol_flags) == offsetof(rte_mbuf, data_off) + 8);
    store(reinterpret_cast<std::uint8_t*>(mbuf) + offsetof(rte_mbuf, data_off),
          rearm_ | U64x2{0, RxDescriptor::flags_of(desc.status)});
    mbuf->packet_type = type;
    mbuf->pkt_len = length;
    mbuf->data_len = static_cast<std::uint16_t>(length);
    mbuf->vlan_tci = 0;
    mbuf->hash.rss = desc.hash;
  }

  // The same for four, in two stores each. For little-endian processors.
  template <std::uint32_t Type>
  [[gnu::always_inline]] static void describe_four(rte_mbuf* const* mbufs, U64x2 rearm, U32x4 flags,
                                                   U32x4 lengths, U32x4 hashes) noexcept {
    static_assert(offsetof(rte_mbuf, pkt_len) == offsetof(rte_mbuf, packet_type) + 4 &&
                  offsetof(rte_mbuf, data_len) == offsetof(rte_mbuf, packet_type) + 8 &&
                  offsetof(rte_mbuf, hash) == offsetof(rte_mbuf, packet_type) + 12);
    const auto describe_two = [&]<int Lane>() {
      const auto pairs = [](U32x4 left, U32x4 right) {
        return std::bit_cast<U64x2>(shuffle<Lane, Lane + 4, Lane + 1, Lane + 5>(left, right));
      };
      const U64x2 starts = pairs(kEach<Type>, lengths);
      const U64x2 ends = pairs(lengths, hashes);
      const U64x2 all_flags = pairs(flags, U32x4{});
      auto* const first = reinterpret_cast<std::uint8_t*>(mbufs[Lane]);
      auto* const second = reinterpret_cast<std::uint8_t*>(mbufs[Lane + 1]);
      store(first + offsetof(rte_mbuf, data_off), rearm | shuffle<0, 2>(U64x2{}, all_flags));
      store(first + offsetof(rte_mbuf, packet_type), shuffle<0, 2>(starts, ends));
      store(second + offsetof(rte_mbuf, data_off), rearm | shuffle<1, 3>(U64x2{}, all_flags));
      store(second + offsetof(rte_mbuf, packet_type), shuffle<1, 3>(starts, ends));
    };
    describe_two.template operator()<0>();
    describe_two.template operator()<2>();
  }

  void follow_buffers(std::span<rte_mbuf* const> frames) const noexcept;
  [[nodiscard]] bool frame_one(const RxDescriptor& desc) const noexcept;

  U64x2 rearm_{};  // The fields from data_off to ol_flags.
  const ipoib::FastPath* fast_path_ = nullptr;
  Counters* counters_ = nullptr;
  std::size_t datagram_offset_ = 0;
  std::uint32_t first_room_ = 0;
  std::uint16_t port_id_ = 0;
  bool no_chains_ = false;
};

}  // namespace ibpmd::driver
