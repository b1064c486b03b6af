// The headers of an unreliable datagram, decoded.
#pragma once

#include "ibpmd/ib/types.hpp"
#include "ibpmd/sim/common/bits.hpp"

namespace ibpmd::sim {

inline constexpr size_t kMaxPayload = 4096;

struct GlobalRoute {
  uint32_t flow_label = 0;
  uint8_t traffic_class = 0;
  uint8_t hop_limit = 0;
  Gid sgid{};
  Gid dgid{};
};

struct Header {
  Lid slid{};
  Lid dlid{};
  PKey pkey = kDefaultPKey;
  uint8_t sl = 0;
  bool has_grh = false;
  bool has_immediate = false;
  bool solicited = false;
  Qpn source_qp{};
  Qpn destination_qp{};
  QKey qkey{};
  uint32_t psn = 0;
  uint32_t immediate = 0;
  GlobalRoute grh{};

  // The base and datagram transport headers, the padded payload and the invariant CRC.
  [[nodiscard]] size_t transport_size(size_t payload) const {
    return 12 + 8 + (has_immediate ? 4 : 0) + round_up(payload, 4) + 4;
  }

  // From the local route header to the invariant CRC, in the 4-byte words that ports count.
  [[nodiscard]] size_t words(size_t payload) const {
    return (8 + (has_grh ? kGrhSize : 0) + transport_size(payload)) / 4;
  }

  void write_grh(uint8_t* to, size_t payload) const {
    constexpr uint8_t kNextHeaderIsTransport = 0x1b;
    store_be<uint32_t>(to, 6U << 28 | grh.traffic_class << 20 | grh.flow_label);
    store_be<uint16_t>(to + 4, transport_size(payload));
    to[6] = kNextHeaderIsTransport;
    to[7] = grh.hop_limit;
    store(to + 8, grh.sgid);
    store(to + 24, grh.dgid);
  }
};

// The same partition, and at least one side a full member.
constexpr bool pkeys_match(PKey a, PKey b) {
  return partition_of(a) == partition_of(b) && partition_of(a) != 0 &&
         (is_full_member(a) || is_full_member(b));
}

}  // namespace ibpmd::sim
