// The Internet checksum, built up from pieces.
#pragma once

#include <rte_ip.h>
#include <rte_mbuf.h>

#include <algorithm>
#include <array>
#include <cstdint>

#include "ibpmd/base/bytes.hpp"
#include "ibpmd/base/lanes.hpp"
#include "simd.hpp"

namespace ibpmd::driver {

// Ones' complement sums in 64 bits, of bytes as they lie in memory. For little-endian processors.
namespace ones_complement {

[[nodiscard, gnu::always_inline]] inline std::uint64_t add(std::uint64_t sum,
                                                           std::uint64_t word) noexcept {
  const bool carry = __builtin_add_overflow(sum, word, &sum);
  return sum + carry;
}

[[nodiscard, gnu::always_inline]] inline std::uint16_t fold(std::uint64_t sum) noexcept {
  const auto half = static_cast<std::uint32_t>((sum + std::rotr(sum, 32)) >> 32);
  return static_cast<std::uint16_t>((half + std::rotr(half, 16)) >> 16);
}

// Several sums at once, of up to 16,384 words each.
template <class Vector = U32x4>
class Lanes {
 public:
  [[gnu::always_inline]] Lanes& add(const Vector& words) noexcept {
    wrapped_ += words;
    highs_ += words >> 16;
    return *this;
  }
  // `mask`, if there is one, has as many bytes.
  [[gnu::always_inline]] Lanes& add_bytes(const std::uint8_t* bytes, std::size_t length,
                                          const std::uint8_t* mask = nullptr) noexcept {
#pragma GCC unroll 4
    for (std::size_t at = 0; at < length; at += sizeof(Vector)) {
      Vector words;
      Vector kept = ~Vector{};
      std::memcpy(&words, bytes + at, sizeof words);
      if (mask != nullptr) std::memcpy(&kept, mask + at, sizeof kept);
      add(words & kept);
    }
    return *this;
  }
  // Of the words' halves. Eight lanes become four.
  [[nodiscard, gnu::always_inline]] U32x4 sums() const noexcept {
    const Vector all = wrapped_ - (highs_ << 16) + highs_;
    if constexpr (sizeof all == sizeof(U32x4)) {
      return all;
    } else {
      return U32x4{all[0], all[1], all[2], all[3]} + U32x4{all[4], all[5], all[6], all[7]};
    }
  }

 private:
  Vector wrapped_{};
  Vector highs_{};
};

using U32x8 [[gnu::vector_size(32)]] = std::uint32_t;
template <Simd Level>
using WidestLanes = Lanes<std::conditional_t<Level == Simd::kAvx2, U32x8, U32x4>>;

[[nodiscard, gnu::always_inline]] inline U32x4 fold(U32x4 sums) noexcept {
  const auto bytes = std::bit_cast<U8x16>(sums);
  const U8x16 swapped = shuffle<2, 3, 0, 1, 6, 7, 4, 5, 10, 11, 8, 9, 14, 15, 12, 13>(bytes, bytes);
  return (sums + std::bit_cast<U32x4>(swapped)) >> 16;
}

// 64 bytes of ones, between zeros. A window on it masks the start or the end of a block.
alignas(64) inline constexpr auto kMasks = [] {
  std::array<std::uint8_t, 192> masks{};
  std::fill_n(masks.begin() + 64, 64, 0xff);
  return masks;
}();

// Of 8 bytes to 64 KiB. rte_raw_cksum takes four times as long: it counts on the compiler's
// vectoriser, which the driver turns off.
template <Simd Level = Simd::kPortable>
[[nodiscard, gnu::always_inline]] inline std::uint64_t sum_of(const std::uint8_t* bytes,
                                                              std::uint32_t length) noexcept {
  if (length < 64) {
    const std::uint8_t* const last_word = bytes + length - 8;
    std::uint64_t sum = 0;
    for (; bytes < last_word; bytes += 8) sum = add(sum, load<std::uint64_t>(bytes));
    // It overlaps what has been summed.
    return add(sum, load<std::uint64_t>(last_word) >> 8 * (bytes - last_word));
  }
  const std::uint64_t odd_byte = bytes[length - 1] * (length % 2);
  const std::uint8_t* const last_block = bytes + length / 2 * 2 - 64;
  WidestLanes<Level> lanes;
  for (; bytes < last_block; bytes += 64) lanes.add_bytes(bytes, 64);
  lanes.add_bytes(last_block, 64, &kMasks[64] - (bytes - last_block));  // They overlap.
  return ibpmd::sum_of(lanes.sums()) + odd_byte;
}

}  // namespace ones_complement

// DPDK's whole-packet helpers do not serve: they know no IPv6 extension headers, and
// rte_raw_cksum_mbuf loses carries after a segment of odd length.
class Checksum {
 public:
  // The pseudo-header of `length` bytes of UDP or TCP, carried by the packet at `ip`.
  [[nodiscard]] static Checksum of_pseudo_header(const std::uint8_t* ip, bool ipv4,
                                                 std::uint8_t protocol,
                                                 std::uint16_t length) noexcept {
    Checksum checksum;
    checksum.sum_ = big_endian<std::uint16_t>(protocol) + big_endian(length);
    return ipv4 ? checksum.add(ip + offsetof(rte_ipv4_hdr, src_addr), 8)
                : checksum.add(ip + offsetof(rte_ipv6_hdr, src_addr), 32);
  }

  // At most 64 KiB.
  template <Simd Level = Simd::kPortable>
  [[gnu::always_inline]] Checksum& add(const void* bytes, std::uint32_t length) noexcept {
    const std::uint64_t piece = length < 8 ? rte_raw_cksum(bytes, length)
                                           : ones_complement::sum_of<Level>(
                                                 static_cast<const std::uint8_t*>(bytes), length);
    sum_ = ones_complement::add(sum_, std::rotl(piece, odd_ ? 8 : 0));  // That swaps its bytes.
    odd_ ^= length % 2 != 0;
    return *this;
  }

  Checksum& add_chain(const rte_mbuf* segment, std::uint32_t offset,
                      std::uint32_t length) noexcept {
    for (; segment != nullptr && length > 0; segment = segment->next) {
      const std::uint32_t skipped = std::min<std::uint32_t>(offset, segment->data_len);
      const std::uint32_t taken = std::min(length, segment->data_len - skipped);
      add(rte_pktmbuf_mtod_offset(segment, const void*, skipped), taken);
      offset -= skipped;
      length -= taken;
    }
    return *this;
  }

  [[nodiscard]] std::uint16_t sum() const noexcept { return ones_complement::fold(sum_); }
  // Ready to store as it is. 0 when the pieces held a right checksum.
  [[nodiscard]] std::uint16_t value() const noexcept { return ~sum(); }

 private:
  std::uint64_t sum_ = 0;
  bool odd_ = false;
};

}  // namespace ibpmd::driver
