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
enum class Lookup : std::uint8_t { kAtOnce, kInFull };

template <class Ring>
class SimplePath {
  using Run = typename Ring::Run;
  static constexpr std::uint32_t kHeaderSize = ipoib::kEthernetHeaderSize;

 public:
  explicit SimplePath(const TxQpSetup& setup) noexcept
      : fast_path_{setup.fast_path},
        counters_{setup.counters},
        mbufs_{setup.no_chains},
        ring_{setup.queue, setup.addresses, setup.fault} {}

  // It is here so that the loops reach it without a pointer.
  [[nodiscard]] Ring& ring() noexcept { return ring_; }
  [[nodiscard]] const Ring& ring() const noexcept { return ring_; }

  // It takes only mbufs like this one.
  void set_model(const rte_mbuf* simple) noexcept { mbufs_.set_model(simple); }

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
    if constexpr (How == Lookup::kAtOnce && Level != Simd::kPortable) {
      for (std::uint32_t some = hca::kMaxBatch; some == hca::kMaxBatch && count - done >= 4;
           done += some) {
        some = with_simd<Level>([this, first = mbufs + done, left = count - done](auto level) {
          return this->write_vec<level>(first, left);
        });
      }
    }
    if (done == count) return done;
    return done + with_simd<Level>([this, first = mbufs + done, left = count - done](auto level) {
             return this->write_scalar<How, level>(first, left);
           });
  }

  // The same for a burst of one, without the calls.
  template <Simd Level>
  [[gnu::always_inline]] std::uint32_t write_one(rte_mbuf* const* mbuf) noexcept {
    return write_scalar<Lookup::kAtOnce, Level>(mbuf, 1);
  }

 private:
  // Only IPv4, and at most a batch.
  template <Simd Level>
  [[gnu::always_inline]] std::uint32_t write_vec(rte_mbuf* const* mbufs,
                                                 std::size_t count) noexcept {
    constexpr hca::IpoibHeader kIpv4 = hca::ipoib_header(RTE_ETHER_TYPE_IPV4);
    SimpleFrames simple;
    const SimpleFrames::Summary summary = simple.gather(mbufs_, mbufs, count);
    const ipoib::FastPath& fast_path = fast_path_;
    Run run = ring_.begin_run();
    std::size_t index = 0;
    ipoib::Route route{};
    // A burst to one neighbour, as to a gateway, needs one look-up.
    if (summary.have_one_mac && fast_path.route_by_mac(simple.frame(0), summary.longest, route)) {
      const auto to = run.destination(route);
      if (summary.longest <= ring_.max_inline()) {
#pragma GCC unroll 2
        for (; index != summary.count; ++index) {
          run.template post_inline<Level>(to, kIpv4, simple.frame(index) + kHeaderSize,
                                          simple.payload(index));
        }
      }
      for (; index != summary.count; ++index) {
        if (!post<Level>(run, to, kIpv4, simple.frame(index), simple.payload(index))) break;
      }
    }
    for (; index != summary.count; ++index) {
      const std::uint8_t* const frame = simple.frame(index);
      const std::size_t payload = simple.payload(index);
      if (!fast_path.route_plain_ipv4(frame, payload, route) ||
          !post<Level>(run, run.destination(route), kIpv4, frame, payload)) [[unlikely]] {
        break;
      }
    }
    ring_.end_run(index);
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
          !post<Level>(run, run.destination(route),
                       hca::ipoib_header_from(frame + ipoib::kEtherTypeAt), frame, payload))
          [[unlikely]] {
        break;
      }
      bytes += given;
    } while (++next != mbufs + count);
    const auto done = static_cast<std::uint32_t>(next - mbufs);
    ring_.end_run(done);
    counters_[Stat::kTxBytes].add(bytes + done * kHeaderSize);
    return done;
  }

  // Whether the frame is simply to be sent. Ethernet's padding, if any, is taken off `payload`.
  template <Lookup How>
  [[nodiscard, gnu::always_inline]] bool look_up(const std::uint8_t* frame, std::size_t& payload,
                                                 ipoib::Route& route) const noexcept {
    if (fast_path_.outbound_at_once(frame, payload, route)) [[likely]] {
      return true;
    }
    if constexpr (How == Lookup::kAtOnce) return false;
    const ipoib::Outbound outbound = fast_path_.outbound_in_full(frame, kHeaderSize + payload);
    route = outbound.route;
    payload = outbound.length;
    return outbound.verdict == ipoib::Outbound::Verdict::send;
  }

  // For a frame that SimpleMbufs has taken. False if it needs a key that is not at hand.
  template <Simd Level>
  [[nodiscard, gnu::always_inline]] bool post(Run& run, typename Run::Destination to,
                                              hca::IpoibHeader header, const std::uint8_t* frame,
                                              std::size_t payload) const noexcept {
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
  Counters& counters_;
  Region window_;
  SimpleMbufs mbufs_;
  Ring ring_;
};

}  // namespace ibpmd::driver
