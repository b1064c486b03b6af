// A UD queue pair with its buffers, made with plain verbs and tuned for one thread.
#pragma once

#include <infiniband/verbs.h>

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>

namespace ibpmd::bench {

inline constexpr std::uint32_t kQkey = 0x0b1b;  // That of OpenSM's IPoIB groups.
inline constexpr std::uint32_t kGrhSize = 40;
inline constexpr std::uint32_t kReceiveSize = kGrhSize + 2048;
inline constexpr std::uint32_t kInlineSize = 60;

struct UdAddress {
  std::uint16_t lid = 0;
  std::uint32_t qpn = 0;
};

template <auto Destroy>
struct Destroyer {
  void operator()(auto* object) const noexcept { Destroy(object); }
};
template <class T, auto Destroy>
using Owned = std::unique_ptr<T, Destroyer<Destroy>>;

// ibv_dealloc_td is static, so each source file has its own, and it cannot name a type.
inline int free_thread_domain(ibv_td* domain) { return ibv_dealloc_td(domain); }

struct UdOptions {
  const char* device = nullptr;
  unsigned depth = 0;  // Of each work queue; a power of two.
  unsigned buffers = 0;
  bool extended_send = false;  // For the ibv_wr_ calls.
};

// Its members are public, and in the order that they must be made. Failures throw.
struct UdEndpoint {
  explicit UdEndpoint(const UdOptions& options);

  // Where to post a receive, such that the datagram after the GRH starts a cache line.
  [[nodiscard]] std::uint8_t* buffer(unsigned index) const;
  [[nodiscard]] UdAddress address() const { return {lid, qp->qp_num}; }
  void connect(const UdAddress& to);

  Owned<ibv_context, ibv_close_device> context;
  Owned<ibv_pd, ibv_dealloc_pd> pd;
  Owned<ibv_td, free_thread_domain> thread_domain;
  Owned<ibv_pd, ibv_dealloc_pd> parent_domain;
  Owned<std::uint8_t, free> memory;
  Owned<ibv_mr, ibv_dereg_mr> mr;
  Owned<ibv_cq, ibv_destroy_cq> send_cq;
  Owned<ibv_cq, ibv_destroy_cq> receive_cq;
  Owned<ibv_qp, ibv_destroy_qp> qp;
  Owned<ibv_ah, ibv_destroy_ah> peer;
  std::uint32_t peer_qpn = 0;
  std::uint16_t lid = 0;
  ibv_gid gid{};
};

// Throws when a verb has returned an error number.
void require_verb(int error, const char* step);

}  // namespace ibpmd::bench
