// Writes the work requests of frames that need no care: nearly all that are ever sent.
#pragma once

#include "counters.hpp"
#include "exception_ring.hpp"
#include "memory/regions.hpp"
#include "simd.hpp"
#include "tx/qp.hpp"
#include "tx/simple_frames.hpp"

namespace ibpmd::driver {

// How hard to look for a route. With kAtOnce nothing is called, so that all stays in registers.
// kSteering also takes peers with several receive QPs, as kInFull does.
enum class Lookup : std::uint8_t { kAtOnce, kSteering, kInFull };

template <class Ring>
class SimplePath {
  using Run = typename Ring::Run;
  using Family = ipoib::Family;
  static constexpr std::uint32_t kHeaderSize = ipoib::kEthernetHeaderSize;

 public:
  explicit SimplePath(const TxQpSetup& setup) noexcept
      : fast_path_{setup.fast_path},
        steering_{setup.steering},
        counters_{setup.counters},
        mbufs_{setup.no_chains},
        ring_{setup.queue, setup.addresses, setup.fault} {}

  // It is here so that the loops reach it without a pointer.
  [[nodiscard]] Ring& ring() noexcept { return ring_; }
  [[nodiscard]] const Ring& ring() const noexcept { return ring_; }

  // Whether kInFull has met a peer that needs kSteering.
  [[nodiscard]] bool has_steered() const noexcept { return has_steered_; }

  // It takes only mbufs like this one.
  void set_model(const rte_mbuf* simple) noexcept { mbufs_.set_model(simple); }
  void forget_model() noexcept { mbufs_.forget_model(); }

  // It points only into this region, less its end: any frame that starts there lies in it whole.
  [[nodiscard]] const Region& window() const noexcept { return window_; }
  void set_window(const Region& region) noexcept {
    window_ = region;
    window_.extent.size -= std::min<std::size_t>(window_.extent.size, kLongestFrame);
  }

  // Writes frames, counting their bytes, up to the first that needs care, and returns how many
  // those were. There is at least one, and the ring's next run has room for them all.
  template <Lookup How, Simd Level>
  [[gnu::always_inline]] std::uint32_t write(rte_mbuf* const* mbufs, std::uint32_t count) noexcept {
    std::uint32_t done = 0;
    if constexpr (How != Lookup::kInFull && Level != Simd::kPortable) {
      done = write_batches<How, Level, Family::ipv4>(mbufs, count);
      if (done == 0) done = write_batches<How, Level, Family::ipv6>(mbufs, count);
    }
    if (done == count) return done;
    return done + with_simd<Level>([this, first = mbufs + done, left = count - done](auto level) {
             return this->write_scalar<How, level>(first, left);
           });
  }

  // The same for a burst of one, without the calls.
  template <Lookup How, Simd Level>
  [[gnu::always_inline]] std::uint32_t write_one(rte_mbuf* const* mbuf) noexcept {
    return write_scalar<How, Level>(mbuf, 1);
  }

 private:
  template <Lookup How, Simd Level, Family Version>
  [[gnu::always_inline]] std::uint32_t write_batches(rte_mbuf* const* mbufs,
                                                     std::uint32_t count) noexcept {
    std::uint32_t done = 0;
    for (std::uint32_t some = hca::kMaxBatch; some == hca::kMaxBatch && count - done >= 4;
         done += some) {
      some = with_simd<Level>([this, first = mbufs + done, left = count - done](auto level) {
        return this->write_vec<How, level, Version>(first, left);
      });
    }
    return done;
  }

  template <Family Version>
  [[nodiscard, gnu::always_inline]] bool find_route(const std::uint8_t* frame, std::size_t payload,
                                                    ipoib::Route& route) const noexcept {
    return Version == Family::ipv4 ? fast_path_.route_plain_ipv4(frame, payload, route)
                                   : fast_path_.route_by_mac(frame, payload, route);
  }

  // Returns how many of the frames have a route. `common` is the one that all have, if they do.
  template <Simd Level, Family Version>
  [[gnu::always_inline]] std::size_t find_steered_routes(const SimpleFrames& simple,
                                                         std::size_t count,
                                                         std::optional<ipoib::Route> common,
                                                         ipoib::Route* routes) const noexcept {
    for (std::size_t first = 0; first != count; first += 4) {
      ipoib::Route* const four = routes + first;
      const auto frames = four_of([&](int lane) { return simple.frame(first + lane); });
      std::size_t found = 0;
      if (common) {
        for (; found != 4; ++found) four[found] = *common;
      } else {
        while (found != 4 &&
               find_route<Version>(frames[found], simple.payload(first + found), four[found]))
          ++found;
      }
      if (Version == Family::ipv4 && found == 4 && hca::Addresses::is_steered(four[0]) &&
          (common || std::equal(four, four + 3, four + 1)) &&
          steering_.steer_four<Level>(four, frames)) {
        continue;
      }
      for (std::size_t lane = 0; lane != found; ++lane) {
        four[lane] = steering_.steer(four[lane], frames[lane], simple.payload(first + lane));
      }
      if (found != 4) return first + found;
    }
    return count;
  }

  // At most a batch.
  template <Lookup How, Simd Level, Family Version>
  [[gnu::always_inline]] std::uint32_t write_vec(rte_mbuf* const* mbufs,
                                                 std::size_t count) noexcept {
    constexpr hca::IpoibHeader kHeader =
        hca::ipoib_header(Version == Family::ipv4 ? RTE_ETHER_TYPE_IPV4 : RTE_ETHER_TYPE_IPV6);
    SimpleFrames simple;
    const SimpleFrames::Summary summary = simple.gather<Version>(mbufs_, mbufs, count);
    ipoib::Route route{};
    // A burst to one neighbour, as to a gateway, needs one look-up.
    const bool have_one_route =
        summary.have_one_mac && fast_path_.route_by_mac(simple.frame(0), summary.longest, route);
    Run run = ring_.begin_run();
    std::size_t index = 0;
    const auto post_next = [&](ipoib::Route to) {
      return post<Level>(run, to, kHeader, simple.frame(index), simple.payload(index));
    };
    if constexpr (How == Lookup::kSteering) {
      std::array<ipoib::Route, hca::kMaxBatch> routes;
      const std::size_t routed = find_steered_routes<Level, Version>(
          simple, summary.count, have_one_route ? std::optional{route} : std::nullopt,
          routes.data());
      while (index != routed && post_next(routes[index])) ++index;
    } else if (!have_one_route) {
      while (index != summary.count &&
             find_route<Version>(simple.frame(index), simple.payload(index), route) &&
             post_next(route))
        [[likely]] { ++index; }
    } else if (summary.longest <= ring_.max_inline() && !hca::Addresses::is_steered(route)) {
      const auto to = run.destination(route);
#pragma GCC unroll 2
      for (; index != summary.count; ++index) {
        run.template post_inline<Level>(to, kHeader, simple.frame(index) + kHeaderSize,
                                        simple.payload(index));
      }
    } else {
      while (index != summary.count && post_next(route)) ++index;
    }
    ring_.end_run(run, index);
    std::uint32_t bytes = summary.bytes;
    for (std::size_t unsent = index; unsent != summary.count; ++unsent) {
      bytes -= kHeaderSize + simple.payload(unsent);
    }
    counters_[Stat::kTxBytes].add(bytes);
    return index;
  }

  template <Lookup How, Simd Level>
  [[gnu::always_inline]] std::uint32_t write_scalar(rte_mbuf* const* mbufs,
                                                    std::size_t count) noexcept {
    Run run = ring_.begin_run();
    std::uint64_t bytes = 0;
    rte_mbuf* const* next = mbufs;
    do {
      const rte_mbuf* const mbuf = *next;
      if (!mbufs_.takes(mbuf)) [[unlikely]] {
        break;
      }
      const auto* const frame = rte_pktmbuf_mtod(mbuf, const std::uint8_t*);
      const std::size_t given = std::size_t{mbuf->pkt_len} - kHeaderSize;
      std::size_t payload = given;
      ipoib::Route route{};
      if (!look_up<How>(frame, payload, route) ||
          !post<Level>(run, route, hca::ipoib_header_from(frame + ipoib::kEtherTypeAt), frame,
                       payload)) [[unlikely]] {
        break;
      }
      bytes += given;
    } while (++next != mbufs + count);
    const auto done = static_cast<std::uint32_t>(next - mbufs);
    ring_.end_run(run, done);
    counters_[Stat::kTxBytes].add(bytes + done * kHeaderSize);
    return done;
  }

  // Whether the frame is simply to be sent. Ethernet's padding, if any, is taken off `payload`.
  template <Lookup How>
  [[nodiscard, gnu::always_inline]] bool look_up(const std::uint8_t* frame, std::size_t& payload,
                                                 ipoib::Route& route) noexcept {
    if (!fast_path_.outbound_at_once(frame, payload, route)) [[unlikely]] {
      if constexpr (How != Lookup::kInFull) return false;
      const ipoib::Outbound outbound = fast_path_.outbound_in_full(frame, kHeaderSize + payload);
      route = outbound.route;
      payload = outbound.length;
      if (outbound.verdict != ipoib::Outbound::Verdict::send || payload < hca::kMinInlinePayload)
        return false;
    }
    if constexpr (How == Lookup::kInFull) has_steered_ |= hca::Addresses::is_steered(route);
    if constexpr (How != Lookup::kAtOnce) route = steering_.steer(route, frame, payload);
    return true;
  }

  // For a frame that SimpleMbufs has taken. False if it needs a key that is not at hand, or its
  // route has yet to be steered.
  template <Simd Level>
  [[nodiscard, gnu::always_inline]] bool post(Run& run, ipoib::Route route, hca::IpoibHeader header,
                                              const std::uint8_t* frame,
                                              std::size_t payload) const noexcept {
    // The ring makes the first of these tests anyway.
    if (!hca::Addresses::is_compact(route) && hca::Addresses::is_steered(route)) [[unlikely]] {
      return false;
    }
    const auto to = run.destination(route);
    if (payload <= ring_.max_inline()) {
      run.template post_inline<Level>(to, header, frame + kHeaderSize, payload);
      return true;
    }
    if (reinterpret_cast<std::uintptr_t>(frame) - window_.extent.start >= window_.extent.size)
        [[unlikely]] {
      return false;
    }
    const hca::Sge sge{frame + kHeaderSize, static_cast<std::uint32_t>(payload), window_.lkey};
    run.template post<Level>(to, header, {&sge, 1});
    return true;
  }

  const ipoib::FastPath& fast_path_;
  const SteeringTable& steering_;
  bool has_steered_ = false;
  Counters& counters_;
  Region window_;
  SimpleMbufs mbufs_;
  Ring ring_;
};

}  // namespace ibpmd::driver
