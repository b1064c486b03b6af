// Turns an address handle and a QPN into the word that the neighbour table keeps, and back.
#pragma once

#include <cstdlib>
#include <memory>

#include "hca/rings.hpp"
#include "ibpmd/ipoib/link.hpp"
#include "memory/shared.hpp"

namespace ibpmd::driver::hca {

// Plain pointers to an address handle that the Adapter owns.
struct AddressView {
  ibv_ah* handle = nullptr;
  const mlx5_wqe_av* vector = nullptr;  // On mlx5 only.
};

// A route's first four bytes are the QPN and two flags, big-endian. A compact route is bytes 8 to
// 15 of mlx5's compact address vector, so that sending needs no second look-up. Any other has the
// "extended vector" flag, and ends with an index into this table. In a steered route the number of
// a peer in the SteeringTable stands in for the QPN.
class Addresses {
 public:
  // More than there are LIDs, since a retired handle keeps its place for a while.
  static constexpr std::uint32_t kCapacity = 1U << 17;

  explicit Addresses(bool compact)
      : compact_{compact},
        // calloc leaves the pages that are never used untouched.
        views_{static_cast<AddressView*>(std::calloc(kCapacity, sizeof(AddressView))), std::free} {
    if (!views_) throw std::bad_alloc{};
  }

  // Before any route with this index is published.
  void set(std::uint32_t index, AddressView view) {
    if (view.vector != nullptr && !fits_compact(*view.vector)) {
      Shared<Vectors>& block = vectors_[index / kBlock];
      if (!block) block = share<Vectors>();
      (*block)[index % kBlock] = *view.vector;
    }
    views_[index] = view;
  }

  [[nodiscard]] ipoib::Route route(std::uint32_t index, Qpn qpn) const noexcept {
    const mlx5_wqe_av* vector = views_[index].vector;
    if (vector != nullptr && fits_compact(*vector)) {
      return make(raw(qpn), load<std::uint32_t>(&vector->stat_rate_sl));
    }
    return make(raw(qpn) | MLX5_EXTENDED_UD_AV, index);
  }
  [[nodiscard]] ipoib::Route steered_route(std::uint32_t index, std::uint32_t peer) const noexcept {
    return route(index, Qpn{peer | kSteered});
  }
  // Of a steered route.
  [[nodiscard]] static ipoib::Route with_qpn(ipoib::Route route, Qpn qpn) noexcept {
    return make((big_endian(halves(route).qpn) & MLX5_EXTENDED_UD_AV) | raw(qpn),
                halves(route).rest);
  }

  // And not steered.
  [[nodiscard]] static bool is_compact(ipoib::Route route) noexcept {
    return (halves(route).qpn & big_endian<std::uint32_t>(MLX5_EXTENDED_UD_AV | kSteered)) == 0;
  }
  [[nodiscard]] static bool is_steered(ipoib::Route route) noexcept {
    return (halves(route).qpn & big_endian(kSteered)) != 0;
  }
  [[nodiscard]] static std::uint32_t qpn_of(ipoib::Route route) noexcept {
    return big_endian(halves(route).qpn) & 0xffffff;
  }
  // These two are for routes that are not compact. Only the first serves a secondary process.
  [[nodiscard]] const mlx5_wqe_av& vector_of(ipoib::Route route) const noexcept {
    return (*vectors_[halves(route).rest / kBlock])[halves(route).rest % kBlock];
  }
  [[nodiscard]] const AddressView& view_of(ipoib::Route route) const noexcept {
    return views_[halves(route).rest];
  }

  // The link's, from its broadcast group.
  void set_qkey(QKey qkey) noexcept { qkey_.store(qkey, std::memory_order_relaxed); }
  [[nodiscard]] QKey qkey() const noexcept { return qkey_.load(std::memory_order_relaxed); }

 private:
  static constexpr std::uint32_t kSteered = 1U << 30;

  struct Halves {
    std::uint32_t qpn;
    std::uint32_t rest;
  };

  static constexpr std::uint32_t kBlock = 256;
  using Vectors = std::array<mlx5_wqe_av, kBlock>;

  [[nodiscard]] bool fits_compact(const mlx5_wqe_av& vector) const noexcept {
    return compact_ && vector.grh_gid_fl == 0;
  }
  static ipoib::Route make(std::uint32_t qpn, std::uint32_t rest) noexcept {
    return std::bit_cast<ipoib::Route>(Halves{big_endian(qpn), rest});
  }
  static Halves halves(ipoib::Route route) noexcept { return std::bit_cast<Halves>(route); }

  bool compact_;
  std::atomic<QKey> qkey_{};
  std::unique_ptr<AddressView[], void (*)(void*)> views_;
  std::array<Shared<Vectors>, kCapacity / kBlock> vectors_;  // Copies of libmlx5's.
};

}  // namespace ibpmd::driver::hca
