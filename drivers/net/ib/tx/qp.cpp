#include "tx/qp.hpp"

#include "checksum.hpp"
#include "hca/mlx5_rings.hpp"
#include "hca/verbs_rings.hpp"
#include "tx/simple_path.hpp"

namespace ibpmd::driver {
namespace {

template <class Ring>
class TxQpOn final : public TxQp {
 public:
  explicit TxQpOn(const TxQpSetup& setup)
      : TxQp{setup}, regions_{setup.regions}, in_flight_{setup.in_flight}, simple_{setup} {}

  std::uint16_t send_simple(rte_mbuf** frames, std::uint16_t count) noexcept {
    return simple_.has_steered() ? send<Lookup::kSteering>(frames, count)
                                 : send<Lookup::kAtOnce>(frames, count);
  }

  std::uint16_t post_simple(rte_mbuf** frames, std::uint16_t count) noexcept {
    follow_regions();
    return with_simd(simd_,
                     [&](auto level) { return post_run<Lookup::kInFull, level>(frames, count); });
  }

  bool post_chain(rte_mbuf* chain, const ipoib::Outbound& outbound) noexcept {
    follow_regions();
    std::array<hca::Sge, hca::kMaxSendSges> sges;
    const unsigned count = gather(chain, ipoib::kEthernetHeaderSize, outbound.length, sges);
    if (count == 0) return false;
    slots_.hold_chain(ring().written(), chain);
    post_sges(outbound.route, raw(outbound.type), {sges.data(), count}, chain->pkt_len);
    if (SimpleMbufs::is_simple(chain)) {
      slots_.set_simple_pool(chain->pool, ring().written());
      simple_.set_model(chain);
    }
    return true;
  }

  void post_offloaded(rte_mbuf* chain, const OffloadedFrames& frames,
                      const ipoib::Outbound& outbound) noexcept {
    follow_regions();
    with_simd(simd_, [&](auto level) {
      for (unsigned done = 0; done != frames.count();) {
        const unsigned some = std::min(frames.count() - done, ring().longest_run());
        this->post_frames<level>(chain, frames, outbound, done, done + some);
        done += some;
      }
    });
    counters_[Stat::kTxPackets].add(frames.count());
    counters_[Stat::kTxBytes].add(chain->pkt_len + (frames.count() - 1) * frames.header_length());
  }

  void post_copy(ipoib::Route route, std::uint16_t ether_type, ByteView payload,
                 std::uint32_t frame_length) noexcept {
    const hca::Sge sge = copies_.sge(payload.data(), payload.size());
    slots_.hold_copy(ring().written(), copies_, frame_length);
    post_sges(route, ether_type, {&sge, payload.empty() ? 0U : 1U}, frame_length);
  }

  void commit(bool signal) noexcept { ring_doorbell(signal); }

  [[nodiscard]] std::uint32_t room() const noexcept {
    return slots_.entries() - (ring().written() - slots_.oldest());
  }

  Progress poll() noexcept {
    if (signalled_ != ring().seen_completed()) (void)ring().completed();
    publish_progress();
    return {ring().written(), ring().seen_completed()};
  }

  void ring_at(void* page) noexcept { ring().ring_at(page); }

  void repair() noexcept {
    signalled_ = ring().repair(committed_);
    slots_.repair(committed_, copies_);
    simple_.forget_model();
    simple_.set_window({});
    publish_progress();
  }

 private:
  [[nodiscard]] Ring& ring() noexcept { return simple_.ring(); }
  [[nodiscard]] const Ring& ring() const noexcept { return simple_.ring(); }

  template <Lookup How>
  [[gnu::always_inline]] std::uint16_t send(rte_mbuf** frames, std::uint16_t count) noexcept {
    return with_simd(simd_, [this, frames, count](auto level) -> std::uint16_t {
      if (!postpones_release(count)) release_completed();
      follow_regions();
      const std::uint16_t taken =
          count == 1 ? post_one<How, level>(frames) : post_run<How, level>(frames, count);
      if (taken == count) [[likely]] {
        ring_doorbell(false);
      }
      return taken;
    });
  }

  [[gnu::always_inline]] void publish_progress() noexcept {
    in_flight_.set(ring().written() - ring().seen_completed());
  }

  [[gnu::always_inline]] void follow_regions() noexcept {
    if (const std::uint32_t now = regions_.generation(); now != generation_) [[unlikely]] {
      generation_ = now;
      simple_.set_window({});
    }
  }

  // Where polling takes a call and a lock, large bursts share one. Small ones may be all that comes
  // for a long time, so they do not wait to learn of a failed send.
  [[nodiscard, gnu::always_inline]] bool postpones_release(std::uint32_t count) const noexcept {
    constexpr std::uint32_t kLargeBurst = 16;
    constexpr std::uint32_t kMostHeld = 128;
    if constexpr (!Ring::kPollsThroughProvider) return false;
    return count >= kLargeBurst && count <= room() &&
           ring().written() - slots_.oldest() < std::min(slots_.entries() / 4, kMostHeld);
  }

  [[gnu::always_inline]] void release_completed() noexcept {
    if (signalled_ == slots_.oldest()) return;
    const std::uint32_t completed = ring().completed();
    if (completed != slots_.oldest()) slots_.release(completed, UINT32_MAX, copies_);
  }

  [[gnu::always_inline]] void ring_doorbell(bool urgent) noexcept {
    if (ring().written() == committed_) [[unlikely]] {
      if (!urgent || signalled_ == committed_) return publish_progress();
      if constexpr (Ring::kSignalEvery > 1) {
        slots_.hold_copy(committed_, copies_, 0);
        auto run = ring().begin_run();
        run.post_nop();
        ring().end_run(run, 1);
      }
    }
    keep_store_order();
    committed_ = ring().written();
    keep_store_order();
    const bool signal = urgent || committed_ - signalled_ >= Ring::kSignalEvery || room() == 0;
    if (signal) signalled_ = committed_;
    publish_progress();
    ring().commit(signal);
  }

  // Posts frames for as long as they are simple, in known memory, and for a known destination.
  template <Lookup How, Simd Level>
  [[gnu::always_inline]] std::uint16_t post_run(rte_mbuf** frames, std::uint32_t count) noexcept {
    // A run ends where either the slots or the ring's blocks wrap.
    for (std::uint32_t done = 0;;) {
      const std::uint32_t most =
          std::min(std::min(count - done, room()),
                   std::min(slots_.entries_before_wrap(ring().written()), ring().longest_run()));
      if (most == 0) return done;
      const std::uint32_t some =
          hold<Level>(frames + done, simple_.template write<How, Level>(frames + done, most));
      done += some;
      if (done == count || some != most) [[likely]] {
        return done;
      }
    }
  }

  template <Lookup How, Simd Level>
  [[gnu::always_inline]] std::uint16_t post_one(rte_mbuf** frame) noexcept {
    if (room() == 0 || simple_.template write_one<How, Level>(frame) == 0) [[unlikely]] {
      return 0;
    }
    return hold<Level>(frame, 1);
  }

  // For simple frames that have just been written.
  template <Simd Level>
  [[gnu::always_inline]] std::uint16_t hold(rte_mbuf** frames, std::uint32_t count) noexcept {
    slots_.hold_simple<Level>(ring().written() - count, frames, count);
    counters_[Stat::kTxPackets].add(count);
    return static_cast<std::uint16_t>(count);
  }

  // Those from `first` to before `end`, in one run.
  template <Simd Level>
  [[gnu::always_inline]] void post_frames(rte_mbuf* chain, const OffloadedFrames& frames,
                                          const ipoib::Outbound& outbound, unsigned first,
                                          unsigned end) noexcept {
    // For less, a second read by the adapter costs more than the copy.
    constexpr std::uint32_t kShortestPointedAt = 128;
    constexpr std::uint32_t kEthernet = ipoib::kEthernetHeaderSize;
    const std::uint32_t headers = frames.header_length();
    std::uint32_t entry = ring().written();
    auto run = ring().begin_run();
    const auto to = run.destination(outbound.route);
    for (unsigned index = first; index != end; ++index) {
      const OffloadedFrames::Slice payload = frames.payload_of(index);
      const std::uint32_t covered = payload.length - frames.padding();
      std::array<hca::Sge, hca::kMaxSendSges> sges;
      const unsigned pointers =
          covered < kShortestPointedAt
              ? 0
              : gather(payload.segment, payload.offset, covered, std::span{sges}.subspan(1));
      std::uint8_t* const copy = copies_.take(pointers != 0 ? headers : headers + payload.length);
      if (pointers != 0) [[likely]] {
        Checksum checksum;
        for (const hca::Sge& sge :
             std::span{sges}.subspan(1, frames.sums_payload() ? pointers : 0)) {
          checksum.add<Level>(sge.data, sge.length);
        }
        frames.write_headers(index, covered, checksum.sum(), copy);
      } else {
        frames.write(index, copy);
      }
      sges[0] = copies_.sge(copy + kEthernet, headers - kEthernet + (pointers != 0 ? 0 : covered));
      slots_.hold_copy(entry++, copies_, headers + payload.length,
                       index + 1 == frames.count() ? chain : nullptr);
      run.template post<Level>(to, hca::ipoib_header(raw(outbound.type)),
                               {sges.data(), 1 + pointers});
    }
    ring().end_run(run, end - first);
  }

  void post_sges(ipoib::Route route, std::uint16_t ether_type, std::span<const hca::Sge> sges,
                 std::uint32_t frame_length) noexcept {
    auto run = ring().begin_run();
    run.template post<Simd::kPortable>(run.destination(route), hca::ipoib_header(ether_type), sges);
    ring().end_run(run, 1);
    counters_[Stat::kTxPackets].add(frame_length != 0 ? 1 : 0);
    counters_[Stat::kTxBytes].add(frame_length);
  }

  // Points at the payload where it lies. 0 if that takes too many SGEs, or it is not registered.
  unsigned gather(const rte_mbuf* segment, std::uint32_t skip, std::uint32_t length,
                  std::span<hca::Sge> sges) noexcept {
    unsigned count = 0;
    for (; length != 0; segment = segment->next) {
      const std::uint32_t skipped = std::min<std::uint32_t>(skip, segment->data_len);
      const std::uint32_t used = std::min(length, segment->data_len - skipped);
      skip -= skipped;
      if (used == 0) continue;
      const auto* data = rte_pktmbuf_mtod_offset(segment, const std::uint8_t*, skipped);
      if (count == sges.size()) return 0;
      if (!simple_.window().extent.contains(data, used) && !move_window(data, used)) return 0;
      sges[count++] = {data, used, simple_.window().lkey};
      length -= used;
    }
    return count;
  }

  // To the region that holds those bytes. False if none does.
  [[gnu::noinline]] bool move_window(const std::uint8_t* data, std::uint32_t length) noexcept {
    const std::optional<Region> region = regions_.find(data, length);
    if (region) simple_.set_window(*region);
    return region.has_value();
  }

  RegionTable& regions_;
  Counter& in_flight_;
  std::uint32_t generation_ = 0;
  std::uint32_t committed_ = 0;  // The adapter knows of the WQEs before this one.
  std::uint32_t signalled_ = 0;  // CQEs will come for the WQEs before this one.
  SimplePath<Ring> simple_;
};

using DirectTxQp = TxQpOn<hca::Mlx5SendRing>;
using VerbsTxQp = TxQpOn<hca::VerbsSendRing>;

[[gnu::always_inline]] inline auto on_its_ring(TxQp& qp, const auto& work) noexcept {
  if (qp.access() == hca::Access::kDirect) [[likely]] {
    return work(static_cast<DirectTxQp&>(qp));
  }
  return work(static_cast<VerbsTxQp&>(qp));
}

}  // namespace

std::unique_ptr<TxQp> TxQp::make(const TxQpSetup& setup) {
  if (setup.access == hca::Access::kDirect) {
    return std::unique_ptr<TxQp>{new (Node{setup.node}) DirectTxQp{setup}};
  }
  return std::unique_ptr<TxQp>{new (Node{setup.node}) VerbsTxQp{setup}};
}

void TxQp::operator delete(TxQp* qp, std::destroying_delete_t) noexcept {
  on_its_ring(*qp, [](auto& whole) { std::destroy_at(&whole); });
  rte_free(qp);
}

std::uint16_t TxQp::send_simple(rte_mbuf** frames, std::uint16_t count) noexcept {
  return on_its_ring(*this, [&](auto& qp) { return qp.send_simple(frames, count); });
}

std::uint16_t TxQp::post_simple(rte_mbuf** frames, std::uint16_t count) noexcept {
  return on_its_ring(*this, [&](auto& qp) { return qp.post_simple(frames, count); });
}

bool TxQp::post_chain(rte_mbuf* chain, const ipoib::Outbound& outbound) noexcept {
  return on_its_ring(*this, [&](auto& qp) { return qp.post_chain(chain, outbound); });
}

void TxQp::post_offloaded(rte_mbuf* chain, const OffloadedFrames& frames,
                          const ipoib::Outbound& outbound) noexcept {
  return on_its_ring(*this, [&](auto& qp) { return qp.post_offloaded(chain, frames, outbound); });
}

void TxQp::post_copy(ipoib::Route route, std::uint16_t ether_type, ByteView payload,
                     std::uint32_t frame_length) noexcept {
  return on_its_ring(
      *this, [&](auto& qp) { return qp.post_copy(route, ether_type, payload, frame_length); });
}

void TxQp::commit(bool signal) noexcept {
  return on_its_ring(*this, [&](auto& qp) { return qp.commit(signal); });
}

std::uint32_t TxQp::room() noexcept {
  return on_its_ring(*this, [&](auto& qp) { return qp.room(); });
}

TxQp::Progress TxQp::poll() noexcept {
  return on_its_ring(*this, [&](auto& qp) { return qp.poll(); });
}

void TxQp::ring_at(void* page) noexcept { static_cast<DirectTxQp*>(this)->ring_at(page); }

void TxQp::repair() noexcept { static_cast<DirectTxQp*>(this)->repair(); }

void TxQp::retire(SentMbufs& sent) noexcept {
  const Progress progress = poll();
  for (std::uint32_t entry = progress.completed; entry != progress.posted; ++entry) {
    const std::uint32_t length = slots_.frame_length(entry);
    if (length == 0) continue;
    counters_[Stat::kTxFlushed].add();
    counters_[Stat::kTxPackets].subtract(1);
    counters_[Stat::kTxBytes].subtract(length);
  }
  slots_.set_aside(progress.posted, copies_, sent);
}

}  // namespace ibpmd::driver
