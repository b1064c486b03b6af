// The Internet checksum, built up from pieces.
#pragma once

#include <rte_ip.h>
#include <rte_mbuf.h>

#include <algorithm>
#include <cstdint>

#include "ibpmd/base/bytes.hpp"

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

  Checksum& add(const void* bytes, std::uint32_t length) noexcept {
    const std::uint16_t piece = rte_raw_cksum(bytes, length);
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
  std::uint32_t sum_ = 0;
  bool odd_ = false;
};

}  // namespace ibpmd::driver
