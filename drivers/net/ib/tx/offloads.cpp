#include "tx/offloads.hpp"

#include <rte_errno.h>
#include <rte_tcp.h>
#include <rte_udp.h>

#include <algorithm>
#include <cstring>

#include "ipv6_payload.hpp"
#include "plain_ipv4.hpp"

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

std::size_t checksum_offset_of(std::uint8_t protocol) noexcept {
  return protocol == IPPROTO_UDP ? offsetof(rte_udp_hdr, dgram_cksum)
                                 : offsetof(rte_tcp_hdr, cksum);
}

// Stores a field that has been left out of a sum, and returns what it adds to that.
template <class T>
std::uint64_t fill_in(std::uint8_t* field, T value) noexcept {
  store_be<T>(field, value);
  return big_endian(value);
}

template <class T>
T take_out(std::uint8_t* field) noexcept {
  const T value = load_be<T>(field);
  store<T>(field, 0);
  return value;
}

constexpr std::uint64_t kChecksums = RTE_MBUF_F_TX_IP_CKSUM | RTE_MBUF_F_TX_L4_MASK;

// Its frame, if that may be read as FourPlainIpv4 does, and written to. Else one that is not IPv4.
[[gnu::always_inline]] inline std::uint8_t* frame_to_finish(const rte_mbuf* packet) noexcept {
  constexpr std::uint64_t kOthers =
      (RTE_MBUF_F_TX_OFFLOAD_MASK & ~kChecksums & ~RTE_MBUF_F_TX_IPV4) | RTE_MBUF_F_INDIRECT |
      RTE_MBUF_F_EXTERNAL;
  constexpr std::uint16_t kPlainLengths = RTE_ETHER_HDR_LEN | sizeof(rte_ipv4_hdr)
                                                                  << RTE_MBUF_L3_LEN_OFS;
  static_assert(RTE_MBUF_L2_LEN_BITS + RTE_MBUF_L3_LEN_BITS == 16);
  const std::uint32_t size = packet->data_len;
  if ((packet->ol_flags & kOthers) != 0 || rte_mbuf_refcnt_read(packet) != 1 ||
      static_cast<std::uint16_t>(packet->tx_offload) != kPlainLengths || packet->pkt_len != size ||
      packet->data_off + size > packet->buf_len ||
      packet->data_off + kPlainIpv4Readable > packet->buf_len) [[unlikely]] {
    static std::array<std::uint8_t, kPlainIpv4Readable> zeros{};
    return zeros.data();
  }
  return rte_pktmbuf_mtod(packet, std::uint8_t*);
}

template <Simd Level>
[[gnu::always_inline]] inline void finish_four(const Four<rte_mbuf*>& packets) noexcept {
  static_assert(static_cast<std::uint32_t>(kChecksums) == 0);
  const U32x4 flags = words_at(packets, offsetof(rte_mbuf, ol_flags) + 4);
  if (is_zero(flags & kEach<(kChecksums >> 32)>)) return;
  const FourPlainIpv4<Level> plain{
      packets, four_of([&](int lane) { return frame_to_finish(packets[lane]); })};
  const U32x4 transport = flags & kEach<(RTE_MBUF_F_TX_L4_MASK >> 32)>;
  const U32x4 no_transport = where_equal(transport, U32x4{});
  const U32x4 no_header = where_equal(flags & kEach<(RTE_MBUF_F_TX_IP_CKSUM >> 32)>, U32x4{});
  const U32x4 fitting =
      plain.pick(kEach<(RTE_MBUF_F_TX_UDP_CKSUM >> 32)>, kEach<(RTE_MBUF_F_TX_TCP_CKSUM >> 32)>);
  const U32x4 faults =
      plain.faults() | ((transport ^ fitting) & ~no_transport) | (no_header & no_transport);

  // Adding a field's complement takes it out of the sum.
  const auto checksums = [](U32x4 sums, U32x4 fields) {
    return ones_complement::fold(sums + (fields ^ kEach<0xffff>)) ^ kEach<0xffff>;
  };
  const U32x4 new_headers = checksums(plain.header_sums(), plain.header_checksums());
  U32x4 new_transports =
      checksums(plain.transport_sums(faults | no_transport), plain.transport_checksums());
  new_transports |= plain.pick(where_equal(new_transports, U32x4{}), U32x4{});  // 0 means "none".
  const U32x4 headers = pick(no_header, plain.header_checksums(), new_headers);
  const U32x4 transports = pick(no_transport, plain.transport_checksums(), new_transports);
  const bool all = is_zero(faults);
#pragma GCC unroll 4
  for (int lane = 0; lane < 4; ++lane) {
    if (!all && faults[lane] != 0) [[unlikely]] {
      continue;
    }
    std::uint8_t* const ip = plain.ip(lane);
    store<std::uint16_t>(
        ip + sizeof(rte_ipv4_hdr) + checksum_offset_of(ip[offsetof(rte_ipv4_hdr, next_proto_id)]),
        transports[lane]);
    store<std::uint16_t>(ip + offsetof(rte_ipv4_hdr, hdr_checksum), headers[lane]);
    packets[lane]->ol_flags &= ~kChecksums;
  }
}

}  // namespace

OffloadedFrames::OffloadedFrames(const rte_mbuf* packet) noexcept
    : packet_{packet}, segmented_{(packet->ol_flags & RTE_MBUF_F_TX_TCP_SEG) != 0} {
  if (asks_for_unsupported_offload(packet) || !read_headers() || !ip_header_agrees()) return;
  if (!(segmented_ ? plan_segments() : plan_one_frame())) count_ = 0;
  if (valid()) sum_headers();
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
  padding_ = packet_->pkt_len - end;
  return end >= header_length_ && end <= packet_->pkt_len;
}

// Once for all frames, without the fields that differ between them.
void OffloadedFrames::sum_headers() noexcept {
  std::uint8_t* const ip = &headers_[RTE_ETHER_HDR_LEN];
  std::uint8_t* const transport = ip + packet_->l3_len;
  if (segmented_) {
    if (ipv4_) {
      take_out<std::uint16_t>(ip + offsetof(rte_ipv4_hdr, total_length));
      first_.ip_id = take_out<std::uint16_t>(ip + offsetof(rte_ipv4_hdr, packet_id));
    }
    first_.sequence = take_out<std::uint32_t>(transport + offsetof(rte_tcp_hdr, sent_seq));
    first_.offset_and_flags = take_out<std::uint16_t>(transport + offsetof(rte_tcp_hdr, data_off));
  }
  sums_ip_ = ipv4_ && (segmented_ || (packet_->ol_flags & RTE_MBUF_F_TX_IP_CKSUM) != 0);
  if (sums_ip_) {
    take_out<std::uint16_t>(ip + offsetof(rte_ipv4_hdr, hdr_checksum));
    ip_sum_ = Checksum{}.add(ip, packet_->l3_len).sum();
  }
  if (protocol_ == 0) return;
  take_out<std::uint16_t>(transport + checksum_offset_of(protocol_));
  const std::uint32_t length = &headers_[0] + header_length_ - transport;
  transport_sum_ =
      Checksum::of_pseudo_header(ip, ipv4_, protocol_, length).add(transport, length).sum();
}

[[gnu::noinline]] void OffloadedFrames::write_headers(unsigned index, std::uint32_t covered,
                                                      std::uint16_t sum,
                                                      std::uint8_t* out) const noexcept {
  using ones_complement::fold;
  std::memcpy(out, headers_.data(), header_length_);
  std::uint8_t* const ip = out + RTE_ETHER_HDR_LEN;
  std::uint8_t* const transport = ip + packet_->l3_len;
  const std::uint32_t headers = header_length_ - RTE_ETHER_HDR_LEN;
  std::uint64_t ip_sum = ip_sum_;
  std::uint64_t transport_sum = transport_sum_;
  if (segmented_) {
    set_ip_length(ip, ipv4_, headers + covered);
    if (ipv4_) {
      ip_sum +=
          big_endian<std::uint16_t>(headers + covered) +
          fill_in<std::uint16_t>(ip + offsetof(rte_ipv4_hdr, packet_id), first_.ip_id + index);
    }
    const std::uint16_t cleared = (index != 0 ? RTE_TCP_CWR_FLAG : 0) |
                                  (index + 1 != count_ ? RTE_TCP_FIN_FLAG | RTE_TCP_PSH_FLAG : 0);
    transport_sum += fill_in<std::uint32_t>(transport + offsetof(rte_tcp_hdr, sent_seq),
                                            first_.sequence + index * step_) +
                     fill_in<std::uint16_t>(transport + offsetof(rte_tcp_hdr, data_off),
                                            first_.offset_and_flags & ~cleared);
  }
  if (sums_ip_) store<std::uint16_t>(ip + offsetof(rte_ipv4_hdr, hdr_checksum), ~fold(ip_sum));
  if (protocol_ == 0) return;

  const std::uint16_t value = ~fold(transport_sum + big_endian<std::uint16_t>(covered) + sum);
  store<std::uint16_t>(transport + checksum_offset_of(protocol_),
                       protocol_ == IPPROTO_UDP && value == 0 ? 0xffff : value);  // 0 means "none".
}

[[gnu::noinline]] std::uint32_t OffloadedFrames::write(unsigned index,
                                                       std::uint8_t* out) const noexcept {
  const Slice payload = payload_of(index);
  copy_from_chain(packet_, header_length_ + index * step_, payload.length, out + header_length_);
  const std::uint32_t covered = payload.length - padding_;
  write_headers(index, covered,
                sums_payload() ? Checksum{}.add(out + header_length_, covered).sum() : 0, out);
  return header_length_ + payload.length;
}

void OffloadedFrames::peek(std::span<std::uint8_t> head) const noexcept {
  copy_from_chain(packet_, 0, std::min<std::size_t>(longest(), head.size()), head.data());
  if (segmented_) set_ip_length(&head[RTE_ETHER_HDR_LEN], ipv4_, longest() - RTE_ETHER_HDR_LEN);
}

void finish_checksums_in_place(Simd simd, std::span<rte_mbuf* const> packets,
                               std::uint64_t* flags) noexcept {
  with_simd(simd, [&](auto level) {
    std::uint64_t* next = flags;
    in_fours(packets, [&](const Four<rte_mbuf*>& four, std::size_t) {
#pragma GCC unroll 4
      for (const rte_mbuf* packet : four) *next++ = packet->ol_flags;
      finish_four<decltype(level)::value>(four);
    });
  });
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
