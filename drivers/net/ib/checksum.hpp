// The Internet checksum, built up from pieces.
#pragma once

#include <rte_ip.h>
#include <rte_mbuf.h>

#include <algorithm>
#include <cstdint>

#include "ibpmd/base/bytes.hpp"
#include "ibpmd/base/lanes.hpp"

namespace ibpmd::driver {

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
    const std::uint16_t piece = sum_of(static_cast<const std::uint8_t*>(bytes), length);
    sum_ += odd_ ? rte_bswap16(piece) : piece;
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

  // Ready to store as it is. 0 when the pieces held a right checksum.
  [[nodiscard]] std::uint16_t value() const noexcept { return ~rte_raw_cksum(&sum_, sizeof sum_); }

 private:
  // rte_raw_cksum alone takes four times as long: it counts on the compiler's vectoriser, which the
  // driver turns off.
  [[nodiscard]] static std::uint16_t sum_of(const std::uint8_t* bytes,
                                            std::uint32_t length) noexcept {
    U32x4 lanes{};
    const std::uint8_t* const rest = bytes + (length - length % sizeof lanes);
#pragma GCC unroll 4
    for (; bytes != rest; bytes += sizeof lanes) {
      const auto words = load<U32x4>(bytes);
      lanes += (words & 0xffff) + (words >> 16);
    }
    const std::uint32_t sum =
        lanes[0] + lanes[1] + lanes[2] + lanes[3] + rte_raw_cksum(rest, length % sizeof lanes);
    return rte_raw_cksum(&sum, sizeof sum);
  }

  std::uint32_t sum_ = 0;
  bool odd_ = false;
};

}  // namespace ibpmd::driver
