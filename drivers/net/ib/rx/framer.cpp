#include "rx/framer.hpp"

#include "memory/memory_map.hpp"

namespace ibpmd::driver {

Framer::Framer(const Setup& setup) noexcept
    : fast_path_{&setup.fast_path},
      counters_{&setup.counters},
      datagram_offset_{buffer_offset_of(setup.pool) + kDatagramOffset},
      first_room_{first_room_of(setup.pool)},
      port_id_{setup.port_id},
      no_chains_{setup.no_chains} {
  rte_mbuf model{};
  model.data_off = kFrameOffset;
  rte_mbuf_refcnt_set(&model, 1);
  model.nb_segs = 1;
  model.port = port_id_;
  rearm_ = U64x2{load<std::uint64_t>(&model.data_off),
                 has_pinned_buffers(setup.pool) ? RTE_MBUF_F_EXTERNAL : 0};
}

[[gnu::noinline]] unsigned Framer::frame_any(std::span<const RxDescriptor> descs,
                                             bool posted_in_place,
                                             rte_mbuf** frames) const noexcept {
  unsigned count = 0;
  std::uint64_t bytes = 0;
  for (std::size_t index = 0; index < descs.size(); ++index) {
    if (index + kPrefetchDistance < descs.size()) {
      rte_mbuf* const& ahead = descs[index + kPrefetchDistance].mbuf;
      posted_in_place ? prefetch<1>(&ahead, datagram_offset_)
                      : prefetch_headers(datagram_in(ahead));
    }
    if (posted_in_place) follow_buffer(descs[index].mbuf, descs[index].completion().length);
    if (!frame_one(descs[index])) continue;
    frames[count++] = descs[index].mbuf;
    bytes += descs[index].mbuf->pkt_len;
  }
  (*counters_)[Stat::kRxPackets].add(count);
  (*counters_)[Stat::kRxBytes].add(bytes);
  return count;
}

[[gnu::noinline, gnu::cold]] void Framer::follow_buffers(
    std::span<rte_mbuf* const> frames) const noexcept {
  for (rte_mbuf* frame : frames) follow_buffer(frame, frame->pkt_len + kCompletionExcess);
}

inline bool Framer::frame_one(const RxDescriptor& desc) const noexcept {
  rte_mbuf* const mbuf = desc.mbuf;
  const hca::Completion completion = desc.completion();
  const std::uint32_t contiguous = std::min(completion.length, first_room_);
  std::uint8_t* const datagram = datagram_in(mbuf);
  const ipoib::Inbound frame =
      fast_path_->inbound(datagram, completion.length - kGrhSize, contiguous - kGrhSize,
                          {completion.slid, completion.has_grh, desc.source()});
  if (frame.length == 0) {
    counters_->drop_inbound(frame.reason);
    rte_pktmbuf_free(desc.discarded());
    return false;
  }

  const std::uint8_t* const ether_type = datagram - ipoib::kFrameLead + ipoib::kEtherTypeAt;
  std::uint32_t type = kIpv4Type;
  if (!ipoib::holds_be16(ether_type, RTE_ETHER_TYPE_IPV4)) {
    type = ipoib::holds_be16(ether_type, RTE_ETHER_TYPE_ARP) ? RTE_PTYPE_L2_ETHER_ARP : kIpv6Type;
  }
  const std::uint16_t segments = mbuf->nb_segs;
  describe(mbuf, type, frame.length, desc);
  if (contiguous != completion.length) {
    mbuf->nb_segs = segments;
    mbuf->data_len = static_cast<std::uint16_t>(contiguous - kCompletionExcess);
  }
  return true;
}

}  // namespace ibpmd::driver
