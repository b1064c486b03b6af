#include "tx/offloads.hpp"

#include <rte_errno.h>
#include <rte_tcp.h>
#include <rte_udp.h>

#include <algorithm>
#include <cstring>

#include "checksum.hpp"
#include "ipv6_payload.hpp"

namespace ibpmd::driver {
namespace {

bool asks_for_unsupported_offload(const rte_mbuf* packet) noexcept {
  // The outer IP versions only describe the packet, and testpmd sets them on plain ones.
  constexpr std::uint64_t kUnderstood =
      RTE_MBUF_F_TX_IP_CKSUM | RTE_MBUF_F_TX_L4_MASK | RTE_MBUF_F_TX_TCP_SEG | RTE_MBUF_F_TX_IPV4 |
      RTE_MBUF_F_TX_IPV6 | RTE_MBUF_F_TX_OUTER_IPV4 | RTE_MBUF_F_TX_OUTER_IPV6;
  return (packet->ol_flags & RTE_MBUF_F_TX_OFFLOAD_MASK & ~kUnderstood) != 0 ||
         (packet->ol_flags & RTE_MBUF_F_TX_L4_MASK) == RTE_MBUF_F_TX_SCTP_CKSUM;
}

bool segments_add_up(const rte_mbuf* packet) noexcept {
  std::uint32_t length = 0;
  const rte_mbuf* segment = packet;
  for (unsigned left = packet->nb_segs; left > 0; --left, segment = segment->next) {
    if (segment == nullptr) return false;
    length += segment->data_len;
  }
  return segment == nullptr && length == packet->pkt_len;
}

void copy_from_chain(const rte_mbuf* packet, std::uint32_t offset, std::uint32_t length,
                     std::uint8_t* out) noexcept {
  if (length == 0) return;
  const void* bytes = rte_pktmbuf_read(packet, offset, length, out);
  if (bytes != out) std::memcpy(out, bytes, length);
}

std::uint32_t stated_ip_length(const std::uint8_t* ip, bool ipv4) noexcept {
  if (ipv4) return load_be<std::uint16_t>(ip + offsetof(rte_ipv4_hdr, total_length));
  return load_be<std::uint16_t>(ip + offsetof(rte_ipv6_hdr, payload_len)) + sizeof(rte_ipv6_hdr);
}

void set_ip_length(std::uint8_t* ip, bool ipv4, std::uint32_t length) noexcept {
  if (ipv4) return store_be<std::uint16_t>(ip + offsetof(rte_ipv4_hdr, total_length), length);
  store_be<std::uint16_t>(ip + offsetof(rte_ipv6_hdr, payload_len), length - sizeof(rte_ipv6_hdr));
}

template <class T>
void advance_field(std::uint8_t* field, std::uint32_t amount) noexcept {
  store_be<T>(field, load_be<T>(field) + amount);
}

}  // namespace

OffloadedFrames::OffloadedFrames(const rte_mbuf* packet) noexcept
    : packet_{packet}, segmented_{(packet->ol_flags & RTE_MBUF_F_TX_TCP_SEG) != 0} {
  if (asks_for_unsupported_offload(packet) || !read_headers() || !ip_header_agrees()) return;
  if (!(segmented_ ? plan_segments() : plan_one_frame())) count_ = 0;
}

bool OffloadedFrames::read_headers() noexcept {
  const std::uint64_t transport = packet_->ol_flags & RTE_MBUF_F_TX_L4_MASK;
  std::uint32_t transport_length = 0;
  if (transport == RTE_MBUF_F_TX_UDP_CKSUM) {
    if (segmented_) return false;
    protocol_ = IPPROTO_UDP;
    transport_length = sizeof(rte_udp_hdr);
  } else if (segmented_ || transport == RTE_MBUF_F_TX_TCP_CKSUM) {
    protocol_ = IPPROTO_TCP;
    transport_length = segmented_ ? packet_->l4_len : sizeof(rte_tcp_hdr);
    if (transport_length < sizeof(rte_tcp_hdr)) return false;
  }
  header_length_ = RTE_ETHER_HDR_LEN + packet_->l3_len + transport_length;
  if (packet_->l2_len != RTE_ETHER_HDR_LEN || packet_->l3_len < sizeof(rte_ipv4_hdr) ||
      header_length_ > std::min<std::size_t>(packet_->pkt_len, kMaxHeaders)) {
    return false;
  }
  copy_from_chain(packet_, 0, header_length_, headers_.data());
  const auto ether_type = load_be<std::uint16_t>(&headers_[offsetof(rte_ether_hdr, ether_type)]);
  ipv4_ = ether_type == RTE_ETHER_TYPE_IPV4;
  return ipv4_ || ether_type == RTE_ETHER_TYPE_IPV6;
}

bool OffloadedFrames::ip_header_agrees() const noexcept {
  const std::uint8_t* ip = &headers_[RTE_ETHER_HDR_LEN];
  const std::uint32_t length = packet_->l3_len;
  if (ipv4_) {
    const auto header = load<rte_ipv4_hdr>(ip);
    const bool fragment =
        (header.fragment_offset & RTE_BE16(RTE_IPV4_HDR_MF_FLAG | RTE_IPV4_HDR_OFFSET_MASK)) != 0;
    return (packet_->ol_flags & RTE_MBUF_F_TX_IPV6) == 0 && ip[0] >> 4 == 4 &&
           rte_ipv4_hdr_len(&header) == length &&
           (protocol_ == 0 || (header.next_proto_id == protocol_ && !fragment));
  }
  if ((packet_->ol_flags & (RTE_MBUF_F_TX_IPV4 | RTE_MBUF_F_TX_IP_CKSUM)) != 0 || ip[0] >> 4 != 6 ||
      length < sizeof(rte_ipv6_hdr)) {
    return false;
  }
  const Ipv6Payload payload = find_ipv6_payload(ip, length);
  return payload.offset == length && payload.protocol == protocol_ && !payload.routed;
}

// The IP header's own length is not read: it may be 0, or too small a field for the whole.
bool OffloadedFrames::plan_segments() noexcept {
  const std::uint8_t* tcp = &headers_[RTE_ETHER_HDR_LEN + packet_->l3_len];
  const std::uint32_t payload = packet_->pkt_len - header_length_;
  if (packet_->tso_segsz == 0) return false;
  step_ = std::min<std::uint32_t>(packet_->tso_segsz, payload);
  count_ = payload == 0 ? 1 : (payload - 1) / step_ + 1;
  return (tcp[offsetof(rte_tcp_hdr, data_off)] >> 4) * 4U == packet_->l4_len &&
         longest() - RTE_ETHER_HDR_LEN <= UINT16_MAX;
}

bool OffloadedFrames::plan_one_frame() noexcept {
  step_ = packet_->pkt_len - header_length_;
  count_ = 1;
  const std::uint32_t end =
      RTE_ETHER_HDR_LEN + stated_ip_length(&headers_[RTE_ETHER_HDR_LEN], ipv4_);
  return end >= header_length_ && end <= packet_->pkt_len;
}

void OffloadedFrames::write_headers(unsigned index, std::uint8_t* out) const noexcept {
  const Slice payload = payload_of(index);
  std::memcpy(out, headers_.data(), header_length_);
  std::uint8_t* ip = out + RTE_ETHER_HDR_LEN;
  if (segmented_) number_segment(index, ip, header_length_ + payload.length - RTE_ETHER_HDR_LEN);
  finish_checksums(ip, payload);
}

std::uint32_t OffloadedFrames::write(unsigned index, std::uint8_t* out) const noexcept {
  const Slice payload = payload_of(index);
  write_headers(index, out);
  copy_from_chain(packet_, header_length_ + index * step_, payload.length, out + header_length_);
  return header_length_ + payload.length;
}

void OffloadedFrames::peek(std::span<std::uint8_t> head) const noexcept {
  copy_from_chain(packet_, 0, std::min<std::size_t>(longest(), head.size()), head.data());
  if (segmented_) set_ip_length(&head[RTE_ETHER_HDR_LEN], ipv4_, longest() - RTE_ETHER_HDR_LEN);
}

void OffloadedFrames::number_segment(unsigned index, std::uint8_t* ip,
                                     std::uint32_t ip_length) const noexcept {
  set_ip_length(ip, ipv4_, ip_length);
  if (ipv4_) advance_field<std::uint16_t>(ip + offsetof(rte_ipv4_hdr, packet_id), index);
  std::uint8_t* tcp = ip + packet_->l3_len;
  advance_field<std::uint32_t>(tcp + offsetof(rte_tcp_hdr, sent_seq), index * step_);
  std::uint8_t& flags = tcp[offsetof(rte_tcp_hdr, tcp_flags)];
  if (index != 0) flags &= ~RTE_TCP_CWR_FLAG;
  if (index + 1 != count_) flags &= ~(RTE_TCP_FIN_FLAG | RTE_TCP_PSH_FLAG);
}

void OffloadedFrames::finish_checksums(std::uint8_t* ip, const Slice& payload) const noexcept {
  // First, since loads of the headers would wait for the narrow stores that have just made them.
  const std::uint32_t headers = header_length_ - RTE_ETHER_HDR_LEN;
  const std::uint32_t covered = protocol_ == 0 ? 0  // Ethernet padding is not.
                                : segmented_   ? payload.length
                                               : stated_ip_length(ip, ipv4_) - headers;
  const std::uint16_t payload_sum =
      ~Checksum{}.add_chain(payload.segment, payload.offset, covered).value();
  if (ipv4_ && (segmented_ || (packet_->ol_flags & RTE_MBUF_F_TX_IP_CKSUM) != 0)) {
    std::uint8_t* field = ip + offsetof(rte_ipv4_hdr, hdr_checksum);
    store(field, Checksum{}.add(ip, packet_->l3_len).add_sum(~load<std::uint16_t>(field)).value());
  }
  if (protocol_ == 0) return;

  const bool udp = protocol_ == IPPROTO_UDP;
  std::uint8_t* transport = ip + packet_->l3_len;
  const std::uint32_t header = headers - packet_->l3_len;
  std::uint8_t* field =
      transport + (udp ? offsetof(rte_udp_hdr, dgram_cksum) : offsetof(rte_tcp_hdr, cksum));
  const std::uint16_t value = Checksum::of_pseudo_header(ip, ipv4_, protocol_, header + covered)
                                  .add(transport, header)
                                  .add_sum(~load<std::uint16_t>(field))
                                  .add_sum(payload_sum)
                                  .value();
  store<std::uint16_t>(field, udp && value == 0 ? 0xffff : value);  // To UDP, 0 means "none".
}

void finish_checksums_in_place(std::span<rte_mbuf* const> packets, std::uint64_t* flags) noexcept {
  constexpr std::uint64_t kChecksums = RTE_MBUF_F_TX_IP_CKSUM | RTE_MBUF_F_TX_L4_MASK;
  constexpr std::uint64_t kOthers =
      (RTE_MBUF_F_TX_OFFLOAD_MASK & ~kChecksums & ~RTE_MBUF_F_TX_IPV4) | RTE_MBUF_F_INDIRECT |
      RTE_MBUF_F_EXTERNAL;
  constexpr std::uint16_t kPlainLengths = RTE_ETHER_HDR_LEN | sizeof(rte_ipv4_hdr)
                                                                  << RTE_MBUF_L3_LEN_OFS;
  static_assert(RTE_MBUF_L2_LEN_BITS + RTE_MBUF_L3_LEN_BITS == 16);
  for (rte_mbuf* packet : packets) {
    const std::uint64_t asked = *flags++ = packet->ol_flags;
    const std::uint32_t size = packet->data_len;
    auto* const ip = rte_pktmbuf_mtod_offset(packet, std::uint8_t*, RTE_ETHER_HDR_LEN);
    const PlainIpv4 plain{ip};
    const std::uint32_t length = size - RTE_ETHER_HDR_LEN;
    if ((asked & kChecksums) == 0 || (asked & kOthers) != 0 || rte_mbuf_refcnt_read(packet) != 1 ||
        static_cast<std::uint16_t>(packet->tx_offload) != kPlainLengths ||
        packet->pkt_len != size || size < RTE_ETHER_HDR_LEN + sizeof(rte_ipv4_hdr) ||
        packet->data_off + size > packet->buf_len ||
        load<std::uint16_t>(ip - RTE_ETHER_TYPE_LEN) != RTE_BE16(RTE_ETHER_TYPE_IPV4) ||
        !plain.has_length(length)) [[unlikely]] {
      continue;
    }
    // Adding a field's complement takes it out of the sum.
    if (const std::uint64_t transport = asked & RTE_MBUF_F_TX_L4_MASK; transport != 0) {
      const bool udp = plain.is_udp();
      if (transport != (udp ? RTE_MBUF_F_TX_UDP_CKSUM : RTE_MBUF_F_TX_TCP_CKSUM)) continue;
      std::uint8_t* const field = ip + plain.transport_checksum_at();
      const std::uint16_t value = ~plain.transport_sum(length, ~load<std::uint16_t>(field));
      store<std::uint16_t>(field, udp && value == 0 ? 0xffff : value);
    }
    if ((asked & RTE_MBUF_F_TX_IP_CKSUM) != 0) {
      std::uint8_t* const field = ip + offsetof(rte_ipv4_hdr, hdr_checksum);
      store<std::uint16_t>(field, ~plain.header_sum(~load<std::uint16_t>(field)));
    }
    packet->ol_flags = asked & ~kChecksums;
  }
}

std::uint16_t tx_prepare(void* /*queue*/, rte_mbuf** packets, std::uint16_t count) noexcept {
  for (std::uint16_t i = 0; i < count; ++i) {
    const rte_mbuf* packet = packets[i];
    if (asks_for_unsupported_offload(packet)) {
      rte_errno = ENOTSUP;
      return i;
    }
    if (packet->pkt_len < RTE_ETHER_HDR_LEN || !segments_add_up(packet) ||
        ((packet->ol_flags & kTxOffloadFlags) != 0 && !OffloadedFrames{packet}.valid())) {
      rte_errno = EINVAL;
      return i;
    }
  }
  return count;
}

}  // namespace ibpmd::driver
