// Picks, for a peer with several receive QPs, the QP of the queue that will take a packet.
#pragma once

#include "hca/addresses.hpp"
#include "rx/rss.hpp"

namespace ibpmd::driver {

// The service sets an entry before it publishes a route with its number, and bursts read it.
class SteeringTable {
 public:
  static constexpr std::uint32_t kCapacity = 1U << 16;

  // Both must be in shared memory, and last as long as the route. The table of `rss` holds indices
  // into `qpns`.
  void set(std::uint32_t number, const Rss& rss, const Qpn* qpns) noexcept {
    peers_.data<Peer>()[number] = {&rss, qpns};
  }

  // Any route, made ready to send to. `payload` bytes follow the frame's Ethernet header.
  [[nodiscard, gnu::always_inline]] ipoib::Route steer(ipoib::Route route,
                                                       const std::uint8_t* frame,
                                                       std::uint32_t payload) const noexcept {
    if (!hca::Addresses::is_steered(route)) return route;
    const Peer& peer = peer_of(route);
    return peer.to_qp(route, peer.rss->hash(load_be<std::uint16_t>(frame + ipoib::kEtherTypeAt),
                                            frame + ipoib::kEthernetHeaderSize, payload));
  }

  // The same for four plain IPv4 frames with one steered route, whose place `routes` has four
  // times. False if they must be steered one by one.
  template <Simd Level>
  [[nodiscard, gnu::always_inline]] bool steer_four(
      [[maybe_unused]] ipoib::Route* routes,
      [[maybe_unused]] const Four<const std::uint8_t*>& frames) const noexcept {
#ifdef IBPMD_X86_VECTORS
    const ipoib::Route route = routes[0];
    const Peer& peer = peer_of(route);
    const Rss::FourAtOnce hasher{*peer.rss};
    const auto starts = four_of([&](int lane) { return frames[lane] + ipoib::kFrameLead; });
    if (!hasher.takes(starts, 0)) return false;
    const U32x4 hashes = hasher.hash<Level>(starts);
#pragma GCC unroll 4
    for (int lane = 0; lane < 4; ++lane) routes[lane] = peer.to_qp(route, {hashes[lane], 1});
    return true;
#else
    return false;
#endif
  }

 private:
  struct Peer {
    [[nodiscard]] ipoib::Route to_qp(ipoib::Route route, Rss::Hash hash) const noexcept {
      return hca::Addresses::with_qpn(route, qpns[rss->queue_of(hash)]);
    }

    const Rss* rss;
    const Qpn* qpns;
  };

  [[nodiscard]] const Peer& peer_of(ipoib::Route route) const noexcept {
    return peers_.data<Peer>()[hca::Addresses::qpn_of(route)];
  }

  const SharedBuffer peers_{kCapacity * sizeof(Peer)};
};

}  // namespace ibpmd::driver
