// Recognises the mbufs that sending can take without further checks.
#pragma once

#include <rte_mbuf.h>

#include <algorithm>

#include "hca/rings.hpp"
#include "ibpmd/base/lanes.hpp"
#include "ibpmd/ipoib/wire/headers.hpp"
#include "tx/offloads.hpp"

namespace ibpmd::driver {

// A simple mbuf is direct, of one segment, nobody else's, and asks for no offload. Those that this
// takes also have the pool and the buffer size of a model, and lengths that agree.
class SimpleMbufs {
 public:
  // This much of their frames can be read, however short: inline payloads are read as vectors.
  static constexpr std::uint32_t kReadable = ipoib::kEthernetHeaderSize + hca::kMaxInlinePayload;

  [[nodiscard]] static bool is_simple(const rte_mbuf* mbuf) noexcept {
    return starts_simple(mbuf) && mbuf->next == nullptr;
  }

  // `no_chains`: the application has promised so, and an mbuf's second cache line is not read.
  explicit SimpleMbufs(bool no_chains) noexcept : no_chains_{no_chains} {}

  // It takes none until then.
  void set_model(const rte_mbuf* simple) noexcept {
    pool_ = simple->pool;
    buffer_size_ = simple->buf_len;
    buffer_sizes_ = in_each_lane(buffer_size_);
    origin_ = origin_of(simple, origin_offset());
  }

  void forget_model() noexcept {
    pool_ = nullptr;
    origin_ = U32x4{};
  }

  [[nodiscard, gnu::always_inline]] bool takes(const rte_mbuf* mbuf) const noexcept {
    if (mbuf->pool != pool_ || !starts_simple(mbuf)) [[unlikely]] {
      return false;
    }
    if (!no_chains_ && mbuf->next != nullptr) [[unlikely]] {
      return false;
    }
    const std::uint32_t length = mbuf->pkt_len;
    if (mbuf->buf_len != buffer_size_ || mbuf->data_len != length) [[unlikely]] {
      return false;
    }
    return mbuf->data_off + std::max(length, kReadable) <= buffer_size_;
  }

  // takes() of all four, and their lengths. For little-endian processors.
  [[nodiscard, gnu::always_inline]] bool takes_four(const Four<const rte_mbuf*>& mbufs,
                                                    U32x4& lengths) const noexcept {
    static_assert(offsetof(rte_mbuf, refcnt) == offsetof(rte_mbuf, data_off) + 2 &&
                  offsetof(rte_mbuf, ol_flags) == offsetof(rte_mbuf, data_off) + 8 &&
                  offsetof(rte_mbuf, data_len) == offsetof(rte_mbuf, pkt_len) + 4);
    static_assert(static_cast<std::uint32_t>(kUnusualFlags) == 0);
    const auto states = four_of(
        [&](int lane) { return load<U32x4>(byte_at(mbufs[lane], offsetof(rte_mbuf, data_off))); });
    const U32x4 low = shuffle<0, 4, 1, 5>(states[0], states[1]);
    const U32x4 high = shuffle<0, 4, 1, 5>(states[2], states[3]);
    const U32x4 offsets_and_references = shuffle<0, 1, 4, 5>(low, high);
    const U32x4 segments_and_ports = shuffle<2, 3, 6, 7>(low, high);
    const auto [packet_lengths, data_lengths] = word_pairs_at(mbufs, offsetof(rte_mbuf, pkt_len));
    lengths = data_lengths & kEach<0xffff>;
    // With one reference, this leaves just the offset.
    const U32x4 offsets = offsets_and_references ^ kEach<0x1'0000>;

    U32x4 faults =
        ((states[0] | states[1] | states[2] | states[3]) & U32x4{0, 0, 0, kUnusualFlags >> 32}) |
        offsets >> 16 | (segments_and_ports ^ kEach<1>) << 16 | (packet_lengths ^ lengths) |
        where_greater(offsets + larger_of(lengths, kEach<kReadable>), buffer_sizes_);
    const std::size_t offset = origin_offset();
    const auto differences =
        four_of([&](int lane) { return origin_of(mbufs[lane], offset) ^ origin_; });
    faults |= (differences[0] | differences[1] | differences[2] | differences[3]) & origin_mask_;
    return is_zero(faults);
  }

 private:
  static constexpr std::uint64_t kUnusualFlags =
      RTE_MBUF_F_INDIRECT | RTE_MBUF_F_EXTERNAL | kTxOffloadFlags;
  static_assert(offsetof(rte_mbuf, nb_segs) == offsetof(rte_mbuf, refcnt) + 2);
  static constexpr std::uint32_t kOneReferenceOneSegment = 0x0001'0001;

  // A DPDK that is built without IOVAs in mbufs has `next` elsewhere.
  static constexpr bool kOriginIsContiguous =
      offsetof(rte_mbuf, pool) == offsetof(rte_mbuf, buf_len) + 2 &&
      offsetof(rte_mbuf, next) == offsetof(rte_mbuf, buf_len) + 10;

  [[nodiscard, gnu::always_inline]] static bool starts_simple(const rte_mbuf* mbuf) noexcept {
    return load<std::uint32_t>(&mbuf->refcnt) == kOneReferenceOneSegment &&
           (mbuf->ol_flags & kUnusualFlags) == 0;
  }

  // An origin is 16 bytes with the buffer's size and the pool. After them come the low 48 bits of
  // `next`, which no mbuf has all zero; or, with no chains, 48 bits to mask come before them.
  [[nodiscard]] std::size_t origin_offset() const noexcept {
    return offsetof(rte_mbuf, buf_len) - (no_chains_ ? 6 : 0);
  }
  [[nodiscard, gnu::always_inline]] static U32x4 origin_of(const rte_mbuf* mbuf,
                                                           std::size_t offset) noexcept {
    if constexpr (kOriginIsContiguous) return load<U32x4>(byte_at(mbuf, offset));
    const std::uint64_t next = reinterpret_cast<std::uintptr_t>(mbuf->next);
    return std::bit_cast<U32x4>(U64x2{std::uint64_t{mbuf->buf_len} << 48 | next << 16 >> 16,
                                      reinterpret_cast<std::uintptr_t>(mbuf->pool)});
  }

  const bool no_chains_;
  const U32x4 origin_mask_ = no_chains_ ? U32x4{0, 0xffff'0000, ~0U, ~0U} : ~U32x4{};
  U32x4 origin_{};
  U32x4 buffer_sizes_{};
  const rte_mempool* pool_ = nullptr;
  std::uint16_t buffer_size_ = 0;
};

}  // namespace ibpmd::driver
