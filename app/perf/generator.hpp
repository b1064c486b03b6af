// Numbered, checksummed packets for one send queue.
#pragma once

#include "common/port.hpp"
#include "perf/load.hpp"
#include "perf/probe.hpp"

namespace ibpmd::perf {

// Writes every mbuf's payload, once. From then on a packet costs only its headers.
void write_payloads(rte_mempool* pool);

// When each of a queue's packets is due, in cycles. With no interval they all are at once.
struct Schedule {
  std::uint64_t start = 0;
  double interval = 0;

  [[nodiscard]] std::uint64_t due_at(std::uint64_t packet) const {
    return start + static_cast<std::uint64_t>(interval * packet);
  }
  [[nodiscard]] std::uint64_t due_by(std::uint64_t now) const {
    return interval == 0 ? UINT64_MAX : static_cast<std::uint64_t>((now - start) / interval) + 1;
  }
};

class Generator {
 public:
  // The flows first, first + stride and so on, below count.
  struct Flows {
    unsigned first = 0;
    unsigned stride = 1;
    unsigned count = 1;
  };

  // `pool` has been through write_payloads().
  Generator(rte_mempool* pool, const app::Endpoints& ends, std::uint32_t run, const SizeMix& mix,
            Flows flows);

  // Makes the next packets, or none if the pool is short. A packet is stamped with the time at
  // which it was due, not with the present: waiting to be sent is part of its latency.
  [[nodiscard]] bool make(std::span<rte_mbuf*> packets, const Schedule& schedule);

 private:
  static constexpr std::size_t kIpv4Head = smallest_frame(4);
  static constexpr std::size_t kIpv6Head = smallest_frame(6);

  struct Shape {
    std::array<std::uint8_t, kIpv6Head> head{};  // Flow 0's first packet, with no stamp.
    std::uint16_t length = 0;
    std::uint16_t sum = 0;  // What that packet's checksum is the complement of.
  };

  template <std::size_t kHead, bool kStamped>
  void fill(std::span<rte_mbuf*> packets, const Schedule& schedule);

  rte_mempool* pool_;
  bool ipv4_;
  Flows flows_;
  std::vector<Shape> shapes_;
  std::size_t shape_ = 0;
  unsigned flow_;
  std::uint64_t sequence_ = 0;
  std::uint64_t made_ = 0;
};

}  // namespace ibpmd::perf
