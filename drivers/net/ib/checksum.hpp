// The Internet checksum, built up from pieces.
#pragma once

#include <rte_ip.h>
#include <rte_mbuf.h>

#include <algorithm>
#include <cstdint>

#include "ibpmd/base/bytes.hpp"
#include "ibpmd/base/lanes.hpp"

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

// Of 8 bytes to 64 KiB. rte_raw_cksum takes four times as long: it counts on the compiler's
// vectoriser, which the driver turns off.
[[nodiscard, gnu::always_inline]] inline std::uint64_t sum_of(const std::uint8_t* bytes,
                                                              std::uint32_t length) noexcept {
  const std::uint8_t* const last_word = bytes + length - 8;
  std::uint64_t sum = 0;
  if (length > 64) {
    U32x4 wrapped{};
    U32x4 highs{};
    for (; last_word - bytes >= 64; bytes += 64) {
#pragma GCC unroll 4
      for (std::size_t at = 0; at < 64; at += sizeof wrapped) {
        wrapped += load<U32x4>(bytes + at);
        highs += load<U32x4>(bytes + at) >> 16;
      }
    }
    sum = ibpmd::sum_of(wrapped - (highs << 16) + highs);
  }
  for (; bytes < last_word; bytes += 8) sum = add(sum, load<std::uint64_t>(bytes));
  // It overlaps what has been summed.
  return add(sum, load<std::uint64_t>(last_word) >> 8 * (bytes - last_word));
}

}  // namespace ones_complement

// The two sums of an IPv4 packet without options, in one piece, that carries TCP or UDP. Each is
// 0xffff if its checksum is right. `more` is added first.
struct PlainIpv4 {
  // Whether the packet is one, and `length` bytes long. At least 20 can be read.
  [[nodiscard, gnu::always_inline]] bool has_length(std::uint32_t length) const noexcept {
    constexpr std::uint16_t kFragment = RTE_IPV4_HDR_MF_FLAG | RTE_IPV4_HDR_OFFSET_MASK;
    const std::uint32_t shortest = sizeof(rte_ipv4_hdr) + (is_udp() ? 8 : 20);
    return (load_be<std::uint32_t>(ip) & 0xff00ffff) == (RTE_IPV4_VHL_DEF << 24 | length) &&
           (load<std::uint16_t>(ip + offsetof(rte_ipv4_hdr, fragment_offset)) &
            big_endian(kFragment)) == 0 &&
           (is_udp() || protocol() == IPPROTO_TCP) && length >= shortest;
  }
  [[nodiscard]] std::uint8_t protocol() const noexcept {
    return ip[offsetof(rte_ipv4_hdr, next_proto_id)];
  }
  [[nodiscard]] bool is_udp() const noexcept { return protocol() == IPPROTO_UDP; }
  [[nodiscard]] std::size_t transport_checksum_at() const noexcept {
    return sizeof(rte_ipv4_hdr) + (is_udp() ? 6 : 16);
  }

  [[nodiscard, gnu::always_inline]] std::uint16_t header_sum(
      std::uint16_t more = 0) const noexcept {
    using namespace ones_complement;
    return fold(add(add(load<std::uint64_t>(ip), load<std::uint64_t>(ip + 8)),
                    std::uint64_t{load<std::uint32_t>(ip + 16)} + more));
  }
  [[nodiscard, gnu::always_inline]] std::uint16_t transport_sum(
      std::uint32_t length, std::uint16_t more = 0) const noexcept {
    using namespace ones_complement;
    constexpr std::uint32_t kAddresses = offsetof(rte_ipv4_hdr, src_addr);
    // Shifting by 8 swaps the bytes of a ones' complement sum.
    const std::uint64_t rest_of_pseudo_header = (length - sizeof(rte_ipv4_hdr) + protocol()) << 8;
    return fold(add(ones_complement::sum_of(ip + kAddresses, length - kAddresses),
                    rest_of_pseudo_header + more));
  }

  const std::uint8_t* ip;
};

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
  Checksum& add(const void* bytes, std::uint32_t length) noexcept {
    const std::uint16_t piece = length < 8 ? rte_raw_cksum(bytes, length)
                                           : ones_complement::fold(ones_complement::sum_of(
                                                 static_cast<const std::uint8_t*>(bytes), length));
    sum_ += odd_ ? rte_bswap16(piece) : piece;
    odd_ ^= length % 2 != 0;
    return *this;
  }

  // Of bytes at an even offset. Adding a field's complement takes it out.
  Checksum& add_sum(std::uint16_t sum) noexcept {
    sum_ += sum;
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

  // Ready to store as it is. 0 when the pieces held a right checksum.
  [[nodiscard]] std::uint16_t value() const noexcept { return ~ones_complement::fold(sum_); }

 private:
  std::uint32_t sum_ = 0;
  bool odd_ = false;
};

}  // namespace ibpmd::driver
