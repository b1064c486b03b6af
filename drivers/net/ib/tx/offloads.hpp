// Send checksums and TCP segmentation, in software.
#pragma once

#include <rte_ethdev.h>
#include <rte_mbuf.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>

#include "simd.hpp"

namespace ibpmd::driver {

inline constexpr std::uint64_t kTxChecksumOffloads =
    RTE_ETH_TX_OFFLOAD_IPV4_CKSUM | RTE_ETH_TX_OFFLOAD_UDP_CKSUM | RTE_ETH_TX_OFFLOAD_TCP_CKSUM;
inline constexpr std::uint64_t kTxOffloads = kTxChecksumOffloads | RTE_ETH_TX_OFFLOAD_TCP_TSO |
                                             RTE_ETH_TX_OFFLOAD_MULTI_SEGS |
                                             RTE_ETH_TX_OFFLOAD_MBUF_FAST_FREE;

// An mbuf with any of these ol_flags goes through OffloadedFrames.
inline constexpr std::uint64_t kTxOffloadFlags =
    RTE_MBUF_F_TX_IP_CKSUM | RTE_MBUF_F_TX_L4_MASK | RTE_MBUF_F_TX_TCP_SEG | RTE_MBUF_F_TX_UDP_SEG;

// The frames that one mbuf stands for. The mbuf outlives this, and the lengths of its segments
// add up to its pkt_len. Whatever its checksum fields hold is ignored.
class OffloadedFrames {
 public:
  explicit OffloadedFrames(const rte_mbuf* packet) noexcept;

  // Whether the flags are supported, and they and the header lengths agree with the packet.
  // The rest is only for valid frames.
  [[nodiscard]] bool valid() const noexcept { return count_ != 0; }
  [[nodiscard]] unsigned count() const noexcept { return count_; }
  [[nodiscard]] std::uint32_t longest() const noexcept { return header_length_ + step_; }

  // Each frame is headers of this length, and then a slice of the mbuf.
  [[nodiscard]] std::uint32_t header_length() const noexcept { return header_length_; }
  struct Slice {
    const rte_mbuf* segment;
    std::uint32_t offset;  // From that segment's start.
    std::uint32_t length;
  };
  // Quickest in rising order.
  [[nodiscard]] Slice payload_of(unsigned index) const noexcept {
    const std::uint32_t offset = header_length_ + index * step_;
    if (offset < cursor_.offset) cursor_ = {packet_, 0};
    while (cursor_.segment->next != nullptr &&
           offset - cursor_.offset >= cursor_.segment->data_len) {
      cursor_ = {cursor_.segment->next, cursor_.offset + cursor_.segment->data_len};
    }
    return {cursor_.segment, offset - cursor_.offset, std::min(step_, packet_->pkt_len - offset)};
  }

  // How much at the end of the payload is Ethernet's padding. Only a single frame can have any.
  [[nodiscard]] std::uint32_t padding() const noexcept { return padding_; }
  [[nodiscard]] bool sums_payload() const noexcept { return protocol_ != 0; }
  // With their checksums. `covered` is the payload's length without padding, and `sum` is of that.
  void write_headers(unsigned index, std::uint32_t covered, std::uint16_t sum,
                     std::uint8_t* out) const noexcept;
  // Writes a whole Ethernet frame, of at most longest() bytes, and returns its length.
  std::uint32_t write(unsigned index, std::uint8_t* out) const noexcept;
  // The start of the first frame, with its IP length but not its checksums. `head` holds at least
  // an Ethernet and an IP header.
  void peek(std::span<std::uint8_t> head) const noexcept;

 private:
  // l3_len has 9 bits, and a TCP header at most 60 bytes.
  static constexpr std::size_t kMaxHeaders = RTE_ETHER_HDR_LEN + 511 + 60;

  [[nodiscard]] bool read_headers() noexcept;
  [[nodiscard]] bool ip_header_agrees() const noexcept;
  [[nodiscard]] bool plan_segments() noexcept;
  [[nodiscard]] bool plan_one_frame() noexcept;
  void sum_headers() noexcept;

  const rte_mbuf* packet_;
  mutable struct {
    const rte_mbuf* segment;
    std::uint32_t offset;
  } cursor_{packet_, 0};
  bool segmented_;
  bool ipv4_ = false;
  std::uint8_t protocol_ = 0;  // Whose checksum is wanted, or 0.
  unsigned count_ = 0;
  std::uint32_t header_length_ = 0;
  std::uint32_t step_ = 0;  // The bytes that follow the headers in every frame but the last.
  std::uint32_t padding_ = 0;
  bool sums_ip_ = false;
  // Of the headers, and of the pseudo-header, where what differs between the frames is zero.
  std::uint64_t ip_sum_ = 0;
  std::uint64_t transport_sum_ = 0;
  struct {
    std::uint32_t sequence;
    std::uint16_t ip_id;
    std::uint16_t offset_and_flags;
  } first_{};
  std::array<std::uint8_t, kMaxHeaders> headers_;
};

// Finishes the checksums of plain IPv4 frames in mbufs that nobody else holds, and takes the
// requests off their ol_flags. It leaves the others alone. `flags` gets the ol_flags that each had,
// and has room for a multiple of four.
void finish_checksums_in_place(Simd simd, std::span<rte_mbuf* const> packets,
                               std::uint64_t* flags) noexcept;

// For rte_eth_tx_prepare. It only checks, and sets rte_errno to ENOTSUP or EINVAL where it stops.
std::uint16_t tx_prepare(void* queue, rte_mbuf** packets, std::uint16_t count) noexcept;

}  // namespace ibpmd::driver
