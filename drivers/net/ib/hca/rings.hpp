// What the two HCA paths have in common. Each has a send ring and a receive ring, with the same
// members, which the data path takes as template arguments. Rings know nothing of mbufs.
#pragma once

#include <infiniband/mlx5dv.h>

#include <atomic>
#include <cstdint>
#include <span>

#include "ibpmd/ib/types.hpp"

namespace ibpmd::driver::hca {

enum class Access : std::uint8_t { kDirect, kVerbs };

inline constexpr unsigned kIpoibHeaderSize = 4;
// With these two limits every mlx5 work request fits in two 64-byte blocks.
inline constexpr unsigned kMaxInlinePayload = 56;
inline constexpr unsigned kMaxSendPieces = 3;
// An inline payload is read in whole vectors: from this far before it, to the limit above.
inline constexpr unsigned kInlineLeadIn = 8;
// Up to four mbufs, and the scratch buffer.
inline constexpr unsigned kMaxReceivePieces = 5;
inline constexpr unsigned kMaxBatch = 64;

// Registered memory. Never empty: mlx5 reads a length of 0 as 2 GiB.
struct Piece {
  const std::uint8_t* data = nullptr;
  std::uint32_t length = 0;
  std::uint32_t lkey = 0;
};

// The EtherType, and two bytes that are zero.
inline void store_ipoib_header(std::uint8_t* to, std::uint16_t ether_type) noexcept {
  const std::uint32_t type = big_endian(ether_type);
  store(to, std::endian::native == std::endian::little ? type : type << 16);
}

struct Completion {
  std::uint32_t length;  // The GRH's 40 bytes count, whether there is one or not.
  Lid slid;
  Qpn source;
  bool has_grh;
};

// One work queue and its CQ. Plain pointers to what an Endpoint owns.
struct QueueView {
  ibv_qp* qp = nullptr;
  ibv_cq* cq = nullptr;
  Qpn qpn{};
  std::uint32_t entries = 0;  // A power of two.
  std::uint32_t max_inline = 0;
  // Registered memory of the queue's own. A receive queue's absorbs what no mbuf has room for. A
  // send queue's holds copied packets, and is followed by one IPoIB header for each entry.
  std::span<std::uint8_t> buffer;
  std::uint32_t lkey = 0;
  mlx5dv_qp direct_qp{};
  mlx5dv_cq direct_cq{};
};

// The first failed completion of a port, for the service to find. After it a QP does no more work.
class CompletionFault {
 public:
  enum class Kind : std::uint8_t { kNone, kSyndrome, kStatus, kRefusedPost, kPollFailed };
  struct Value {
    Kind kind;
    bool sending;
    std::uint16_t code;  // mlx5's syndrome, an ibv_wc_status or an errno.
  };

  [[gnu::cold]] void raise(Kind kind, bool sending, unsigned code) noexcept {
    if (get().kind != Kind::kNone) return;
    value_.store({kind, sending, static_cast<std::uint16_t>(code)}, std::memory_order_relaxed);
  }
  [[nodiscard]] Value get() const noexcept { return value_.load(std::memory_order_relaxed); }

 private:
  alignas(4) std::atomic<Value> value_{};
};

}  // namespace ibpmd::driver::hca
