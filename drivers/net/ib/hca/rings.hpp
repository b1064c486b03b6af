// What the two HCA paths have in common. Each has a send ring and a receive ring, with the same
// members, which the data path takes as template arguments. Rings know nothing of mbufs.
#pragma once

#include <infiniband/mlx5dv.h>

#include <atomic>
#include <cstdint>
#include <span>

#include "ibpmd/ib/types.hpp"
#include "simd.hpp"

namespace ibpmd::driver::hca {

enum class Access : std::uint8_t { kDirect, kVerbs };

inline constexpr unsigned kIpoibHeaderSize = 4;
// IEEE keeps it for experiments. The self-check and the watchdog send it to themselves.
inline constexpr std::uint16_t kExperimentalEtherType = 0x88b5;
// With these two limits every mlx5 WQE fits in two 64-byte blocks.
inline constexpr unsigned kMaxInlinePayload = 56;
inline constexpr unsigned kMaxSendSges = 3;
// So that an inline WQE always takes two.
inline constexpr unsigned kMinInlinePayload = 25;
// An inline payload is read in whole vectors: from this far before it, to the limit above.
inline constexpr unsigned kInlineLeadIn = 8;
// Up to four mbufs, and the scratch buffer.
inline constexpr unsigned kMaxReceiveSges = 5;
inline constexpr unsigned kMaxBatch = 64;
// The length in the completion of a datagram that its WQE had no room for.
inline constexpr std::uint32_t kOverlong = 0x1fff;

// Registered memory. Never empty: mlx5 reads a length of 0 as 2 GiB.
struct Sge {
  const std::uint8_t* data = nullptr;
  std::uint32_t length = 0;
  std::uint32_t lkey = 0;
};

// As it lies in memory: the EtherType, and two bytes that are zero.
enum class IpoibHeader : std::uint32_t {};

[[nodiscard]] inline IpoibHeader ipoib_header_from(const void* big_endian_ether_type) noexcept {
  const std::uint32_t type = load<std::uint16_t>(big_endian_ether_type);
  return IpoibHeader{std::endian::native == std::endian::little ? type : type << 16};
}

[[nodiscard]] constexpr IpoibHeader ipoib_header(std::uint16_t ether_type) noexcept {
  return IpoibHeader{big_endian(std::uint32_t{ether_type} << 16)};
}

struct Completion {
  std::uint32_t length;  // The GRH's 40 bytes count, whether there is one or not.
  Lid slid;
  Qpn source;
  bool has_grh;
};

struct FourCompletions {
  U32x4 lengths;
  U32x4 slids;
  U32x4 grh_flags;  // Not zero where there is a GRH.
};

// One work queue and its CQ. Plain pointers to what an Endpoint owns.
struct QueueView {
  ibv_qp* qp = nullptr;
  ibv_cq* cq = nullptr;
  Qpn qpn{};
  std::uint32_t entries = 0;  // A power of two.
  std::uint32_t max_inline = 0;
  // Registered memory of the queue's own. A receive queue's absorbs what no mbuf has room for. A
  // send queue's holds copied packets, and is followed by four bytes for each entry, for its ring's
  // use.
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
