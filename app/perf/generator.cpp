#include "perf/generator.hpp"

namespace ibpmd::perf {
namespace {

// Its period is odd, so that data that has moved by a word changes the checksum.
constexpr std::uint8_t payload_byte(std::size_t offset_in_frame) { return offset_in_frame % 251; }

}  // namespace

void write_payloads(rte_mempool* pool) {
  const auto write = [](rte_mempool*, void*, void* object, unsigned) {
    const auto* const packet = static_cast<rte_mbuf*>(object);
    auto* const frame = static_cast<std::uint8_t*>(packet->buf_addr) + RTE_PKTMBUF_HEADROOM;
    const std::size_t room = packet->buf_len - RTE_PKTMBUF_HEADROOM;
    for (std::size_t i = 0; i < room; ++i) frame[i] = payload_byte(i);
  };
  rte_mempool_obj_iter(pool, write, nullptr);
}

Generator::Generator(rte_mempool* pool, const app::Endpoints& ends, std::uint32_t run,
                     const SizeMix& mix, Flows flows)
    : pool_{pool}, ipv4_{ends.destination.version == 4}, flows_{flows}, flow_{flows.first} {
  const std::size_t udp_at = app::transport_offset(ends.destination.version);
  const std::size_t payload_at = udp_at + app::kUdpHeaderSize;
  for (const std::uint16_t length : mix.frames) {
    Bytes payload(length - payload_at);
    for (std::size_t i = 0; i < payload.size(); ++i) payload[i] = payload_byte(payload_at + i);
    Probe{.run = run}.write(payload.data());
    const Bytes frame = app::make_udp_frame(ends, kFirstSourcePort, kUdpPort, payload);
    Shape& shape = shapes_.emplace_back();
    std::copy_n(frame.begin(), ipv4_ ? kIpv4Head : kIpv6Head, shape.head.begin());
    shape.length = length;
    shape.sum = ~load_be<std::uint16_t>(&frame[udp_at + app::kUdpChecksumAt]);
  }
}

bool Generator::make(std::span<rte_mbuf*> packets, const Schedule& schedule) {
  if (rte_mempool_get_bulk(pool_, reinterpret_cast<void**>(packets.data()), packets.size()) != 0) {
    return false;
  }
  if (schedule.interval == 0) {
    ipv4_ ? fill<kIpv4Head, false>(packets, schedule) : fill<kIpv6Head, false>(packets, schedule);
  } else {
    ipv4_ ? fill<kIpv4Head, true>(packets, schedule) : fill<kIpv6Head, true>(packets, schedule);
  }
  made_ += packets.size();
  return true;
}

template <std::size_t kHead, bool kStamped>
void Generator::fill(std::span<rte_mbuf*> packets, const Schedule& schedule) {
  constexpr std::size_t kProbeAt = kHead - Probe::kSize;
  constexpr std::size_t kUdpAt = kProbeAt - app::kUdpHeaderSize;
  // In locals, because a store to a frame could be to any member as far as the compiler knows.
  const Shape* const first_shape = shapes_.data();
  const Shape* const end_of_shapes = first_shape + shapes_.size();
  const Shape* shape = first_shape + shape_;
  const Flows flows = flows_;
  std::uint64_t flow = flow_;
  std::uint64_t sequence = sequence_;
  [[maybe_unused]] std::uint64_t index = made_;

  for (rte_mbuf* const packet : packets) {
    auto* const frame = static_cast<std::uint8_t*>(packet->buf_addr) + RTE_PKTMBUF_HEADROOM;
    packet->data_off = RTE_PKTMBUF_HEADROOM;
    packet->ol_flags = 0;
    packet->pkt_len = packet->data_len = shape->length;
    // One's complement addition is addition modulo 65535, whatever the width of a field. The
    // flow is there twice: in the source port, and in the probe.
    std::uint64_t sum = shape->sum + 2 * flow + sequence;
    std::memcpy(frame, shape->head.data(), kHead);
    if constexpr (kStamped) {
      const std::uint64_t stamp = schedule.due_at(index++);
      store_be<std::uint64_t>(frame + kProbeAt + Probe::kStampAt, stamp);
      sum += stamp;
    }
    store_be<std::uint16_t>(frame + kUdpAt, kFirstSourcePort + flow);
    store_be<std::uint16_t>(frame + kUdpAt + app::kUdpChecksumAt, 0xffff - sum % 0xffff);
    store_be<std::uint64_t>(frame + kProbeAt + Probe::kNumberAt,
                            flow << Probe::kSequenceBits | sequence);

    if (++shape == end_of_shapes) shape = first_shape;
    if ((flow += flows.stride) >= flows.count) {
      flow = flows.first;
      ++sequence;
    }
  }
  shape_ = shape - first_shape;
  flow_ = flow;
  sequence_ = sequence;
}

}  // namespace ibpmd::perf
