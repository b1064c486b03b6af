#include "tx/qp.hpp"

#include <rte_cycles.h>

#include "hca/mlx5_rings.hpp"
#include "hca/verbs_rings.hpp"
#include "try_lock.hpp"
#include "tx/offloads.hpp"
#include "tx/simple_path.hpp"
#include "tx/slots.hpp"

namespace ibpmd::driver {
namespace {

using ipoib::kEthernetHeaderSize;
using ipoib::Outbound;
using Verdict = Outbound::Verdict;

bool lengths_agree(const rte_mbuf* chain) {
  std::uint64_t length = 0;
  const rte_mbuf* segment = chain;
  for (unsigned left = chain->nb_segs; left > 0; --left, segment = segment->next) {
    if (segment == nullptr || segment->data_off + segment->data_len > segment->buf_len)
      return false;
    length += segment->data_len;
  }
  return segment == nullptr && length == chain->pkt_len;
}

template <class Ring>
class TxQpOn final : public TxQp {
 public:
  explicit TxQpOn(const TxQpSetup& setup)
      : fast_path_{setup.fast_path},
        regions_{setup.regions},
        counters_{setup.counters},
        simd_{setup.simd},
        slots_{setup.node, setup.queue.entries},
        exceptions_{setup.exceptions},
        copies_{setup.queue.buffer, setup.queue.lkey},
        simple_{setup} {}

  std::uint16_t send(rte_mbuf** frames, std::uint16_t count) noexcept override {
    return with_simd(simd_, [this, frames, count](auto level) -> std::uint16_t {
      const bool postponed = postpones_release(count);
      if (!postponed) release_completed();
      if (const std::uint32_t now = regions_.generation(); now != generation_) [[unlikely]] {
        generation_ = now;
        simple_.set_window({});
      }
      const std::uint16_t taken =
          count == 1 ? send_one<level>(frames) : send_run<Lookup::kAtOnce, level>(frames, count);
      if (taken != count) [[unlikely]] {
        if (postponed) release_completed();  // The rest may need the copy buffer, or many entries.
        return send_rest(frames, taken, count);
      }
      commit(false);
      return taken;
    });
  }

  Outcome send_copy(ipoib::Route route, std::uint16_t ether_type,
                    ByteView payload) noexcept override {
    reclaim();
    if (!has_room_to_copy(1, payload.size())) return Outcome::kFull;
    std::uint8_t* const copy = copies_.take(payload.size());
    std::ranges::copy(payload, copy);
    post_copy(route, ether_type, copy, payload.size());
    commit(true);
    return Outcome::kSent;
  }

  Progress reclaim() noexcept override {
    release_completed();
    return {ring().written(), slots_.oldest()};
  }

  std::uint32_t clean_up(std::uint32_t most) noexcept override {
    commit(true);
    // An adapter needs microseconds. The limit is for one that has stopped.
    constexpr unsigned kWaitsPerSecond = 100;
    const std::uint64_t deadline = rte_get_timer_cycles() + rte_get_timer_hz() / kWaitsPerSecond;
    std::uint32_t freed = 0;
    for (bool expired = false; !expired && freed < most && slots_.mbufs_held() != 0; rte_pause()) {
      expired = rte_get_timer_cycles() > deadline;
      freed += slots_.release(ring().completed(), most - freed, copies_);
    }
    return freed;
  }

  [[nodiscard]] std::uint64_t mbufs_held() const noexcept override { return slots_.mbufs_held(); }

  void surrender(Quarantine& quarantine) noexcept override {
    slots_.surrender(ring().written(), quarantine);
  }

 private:
  [[nodiscard]] Ring& ring() noexcept { return simple_.ring(); }
  [[nodiscard]] const Ring& ring() const noexcept { return simple_.ring(); }

  [[nodiscard]] std::uint32_t room() const noexcept {
    return slots_.entries() - (ring().written() - slots_.oldest());
  }

  [[nodiscard]] bool has_room_to_copy(std::uint32_t count, std::uint32_t longest) const noexcept {
    return count <= room() && CopyBuffer::room_for(count, longest) <= copies_.room();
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

  // `urgent`: something waits for every entry so far to complete.
  [[gnu::always_inline]] void commit(bool urgent) noexcept {
    if (ring().written() == committed_) [[unlikely]] {
      if (!urgent || signalled_ == committed_) return;
      if constexpr (Ring::kSignalEvery > 1) {
        slots_.hold_copy(committed_, copies_);
        ring().begin_run().post_nop();
        ring().end_run(1);
      }
    }
    committed_ = ring().written();
    const bool signal = urgent || committed_ - signalled_ >= Ring::kSignalEvery || room() == 0;
    if (signal) signalled_ = committed_;
    ring().commit(signal);
  }

  // Sends frames for as long as they are simple, in known memory, and for a known destination.
  template <Lookup How, Simd Level>
  [[gnu::always_inline]] std::uint16_t send_run(rte_mbuf** frames, std::uint32_t count) noexcept {
    const std::uint32_t most =
        std::min(std::min(count, room()),
                 std::min(slots_.entries_before_wrap(ring().written()), ring().longest_run()));
    if (most == 0) return 0;
    return hold<Level>(frames, simple_.template write<How, Level>(frames, most));
  }

  template <Simd Level>
  [[gnu::always_inline]] std::uint16_t send_one(rte_mbuf** frame) noexcept {
    if (room() == 0 || simple_.template write_one<Level>(frame) == 0) [[unlikely]] {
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

  [[gnu::noinline]] std::uint16_t send_rest(rte_mbuf** frames, std::uint16_t taken,
                                            std::uint16_t count) noexcept {
    const CopyBuffer::Mark before = copies_.mark();
    while (taken != count && room() != 0) {
      const std::uint16_t simple = with_simd(simd_, [&](auto level) {
        return send_run<Lookup::kInFull, level>(frames + taken, count - taken);
      });
      if (simple == 0 && !send_carefully(frames[taken])) break;
      taken += std::max<std::uint16_t>(simple, 1);
    }
    if (taken != count) counters_[Stat::kTxQueueFull].add();
    commit(taken != count || copies_.mark() != before);
    return taken;
  }

  void post_one(ipoib::Route route, std::uint16_t ether_type,
                std::span<const hca::Sge> sges) noexcept {
    auto run = ring().begin_run();
    run.template post<Simd::kPortable>(run.destination(route), hca::ipoib_header(ether_type), sges);
    ring().end_run(1);
  }

  // Takes any mbuf at all. False if there is no room for it just now.
  bool send_carefully(rte_mbuf* chain) noexcept {
    if (!lengths_agree(chain)) return discard(chain, Stat::kTxBadLength);
    if (chain->pkt_len < kEthernetHeaderSize) return discard(chain, ipoib::Drop::too_short);
    if ((chain->ol_flags & kTxOffloadFlags) != 0) return send_offloaded(chain);
    if (chain->pkt_len > kLongestFrame) return discard(chain, ipoib::Drop::over_path_mtu);

    std::array<std::uint8_t, ipoib::kOutboundPeek> head;
    copy_out(chain, 0, std::min(chain->pkt_len, ipoib::kOutboundPeek), head.data());
    const Outbound outbound = fast_path_.outbound(head.data(), chain->pkt_len);
    if (outbound.verdict == Verdict::drop) return discard(chain, outbound.reason);
    if (outbound.verdict != Verdict::send) {
      hand_over(chain->pkt_len,
                [&](std::uint8_t* out) { copy_out(chain, 0, chain->pkt_len, out); });
      rte_pktmbuf_free(chain);
      return true;
    }

    const std::uint32_t length = chain->pkt_len;
    std::array<hca::Sge, hca::kMaxSendSges> sges;
    if (const unsigned count = gather(chain, outbound.length, sges)) {
      slots_.hold_chain(ring().written(), chain);
      post_one(outbound.route, raw(outbound.type), {sges.data(), count});
      if (SimpleMbufs::is_simple(chain)) {
        slots_.set_simple_pool(chain->pool, ring().written());
        simple_.set_model(chain);
      }
    } else {
      if (!has_room_to_copy(1, outbound.length)) return false;
      std::uint8_t* const copy = copies_.take(outbound.length);
      copy_out(chain, kEthernetHeaderSize, outbound.length, copy);
      post_copy(outbound.route, raw(outbound.type), copy, outbound.length);
      counters_[Stat::kTxCopied].add();
      rte_pktmbuf_free(chain);
    }
    count_sent(1, length);
    return true;
  }

  // Points at the payload where it lies. 0 if it is in too many sges, or in unregistered memory.
  unsigned gather(const rte_mbuf* segment, std::uint32_t length,
                  std::span<hca::Sge> sges) noexcept {
    unsigned count = 0;
    for (std::uint32_t skip = kEthernetHeaderSize; length != 0; segment = segment->next) {
      const std::uint32_t skipped = std::min<std::uint32_t>(skip, segment->data_len);
      const std::uint32_t used = std::min(length, segment->data_len - skipped);
      skip -= skipped;
      if (used == 0) continue;
      const auto* data = rte_pktmbuf_mtod_offset(segment, const std::uint8_t*, skipped);
      if (count == sges.size()) return 0;
      const std::optional<std::uint32_t> lkey = lkey_of(data, used);
      if (!lkey) return 0;
      sges[count++] = {data, used, *lkey};
      length -= used;
    }
    return count;
  }

  std::optional<std::uint32_t> lkey_of(const std::uint8_t* data, std::uint32_t length) noexcept {
    if (simple_.window().extent.contains(data, length)) return simple_.window().lkey;
    const std::optional<Region> region = regions_.find(data, length);
    if (!region) return std::nullopt;
    simple_.set_window(*region);
    return region->lkey;
  }

  bool send_offloaded(rte_mbuf* chain) noexcept {
    const OffloadedFrames frames{chain};
    if (!frames.valid()) return discard(chain, Stat::kTxBadOffload);
    if (frames.longest() > kLongestFrame) return discard(chain, ipoib::Drop::over_path_mtu);
    if (frames.count() > slots_.entries() ||
        CopyBuffer::room_for(frames.count(), frames.longest()) > copies_.size()) {
      return discard(chain, Stat::kTxBadOffload);
    }
    if (!has_room_to_copy(frames.count(), frames.longest())) return false;

    for (unsigned index = 0; index < frames.count(); ++index) {
      const CopyBuffer::Mark before = copies_.mark();
      std::uint8_t* const frame = copies_.take(frames.longest());
      const std::uint32_t length = frames.write(index, frame);
      const Outbound outbound = fast_path_.outbound(frame, length);
      if (outbound.verdict == Verdict::send) {
        post_copy(outbound.route, raw(outbound.type), frame + kEthernetHeaderSize, outbound.length);
        count_sent(1, length);
        continue;
      }
      if (outbound.verdict == Verdict::drop) {
        counters_.drop_outbound(outbound.reason);
      } else {
        hand_over(length, [&](std::uint8_t* out) { std::memcpy(out, frame, length); });
      }
      copies_.undo_since(before);
    }
    rte_pktmbuf_free(chain);
    return true;
  }

  void post_copy(ipoib::Route route, std::uint16_t ether_type, const std::uint8_t* payload,
                 std::uint32_t length) noexcept {
    const hca::Sge sge = copies_.sge(payload, length);
    slots_.hold_copy(ring().written(), copies_);
    post_one(route, ether_type, {&sge, length != 0 ? 1U : 0U});
  }

  template <class Write>
  void hand_over(std::uint32_t length, const Write& write) noexcept {
    ExceptionRing::Record record;
    record.length = length;
    write(record.bytes.data());
    counters_[exceptions_->push(record) ? Stat::kTxHandedOver : Stat::kTxHandoverFull].add();
  }

  void count_sent(std::uint32_t packets, std::uint64_t bytes) noexcept {
    counters_[Stat::kTxPackets].add(packets);
    counters_[Stat::kTxBytes].add(bytes);
  }

  bool discard(rte_mbuf* chain, Stat reason) noexcept {
    counters_[reason].add();
    rte_pktmbuf_free(chain);
    return true;
  }

  bool discard(rte_mbuf* chain, ipoib::Drop reason) noexcept {
    counters_.drop_outbound(reason);
    rte_pktmbuf_free(chain);
    return true;
  }

  const ipoib::FastPath& fast_path_;
  RegionTable& regions_;
  Counters& counters_;
  const Simd simd_;
  std::uint32_t generation_ = 0;
  std::uint32_t committed_ = 0;  // The adapter knows of the entries before this one.
  std::uint32_t signalled_ = 0;  // Completions will come for the entries before this one.
  TxSlots slots_;
  ExceptionRing* const exceptions_;
  CopyBuffer copies_;
  SimplePath<Ring> simple_;
};

// For single_qp=1. Whoever does not get the lock finds the queue full for the moment.
class SharedTxQp final : public TxQp {
 public:
  explicit SharedTxQp(std::unique_ptr<TxQp> sender) : sender_{std::move(sender)} {}

  std::uint16_t send(rte_mbuf** frames, std::uint16_t count) noexcept override {
    return locked(std::uint16_t{0}, [&] { return sender_->send(frames, count); });
  }
  Outcome send_copy(ipoib::Route route, std::uint16_t ether_type,
                    ByteView payload) noexcept override {
    return locked(Outcome::kBusy, [&] { return sender_->send_copy(route, ether_type, payload); });
  }
  Progress reclaim() noexcept override {
    return locked(progress_.load(std::memory_order_relaxed), [&] {
      // To the service, the application's unsignalled tail would look like a stalled adapter.
      (void)sender_->clean_up(0);
      const Progress progress = sender_->reclaim();
      progress_.store(progress, std::memory_order_relaxed);
      return progress;
    });
  }
  std::uint32_t clean_up(std::uint32_t most) noexcept override {
    return locked(0U, [&] { return sender_->clean_up(most); });
  }
  [[nodiscard]] std::uint64_t mbufs_held() const noexcept override { return sender_->mbufs_held(); }
  void surrender(Quarantine& quarantine) noexcept override { sender_->surrender(quarantine); }

 private:
  template <class Value, class Work>
  Value locked(Value otherwise, const Work& work) noexcept {
    if (!lock_.try_lock_briefly()) return otherwise;
    const Value value = work();
    lock_.unlock();
    return value;
  }

  const std::unique_ptr<TxQp> sender_;
  TryLock lock_;
  alignas(8) std::atomic<Progress> progress_{};
};

}  // namespace

std::unique_ptr<TxQp> TxQp::make(const TxQpSetup& setup) {
  const Node node{setup.node};
  std::unique_ptr<TxQp> sender;
  if (setup.access == hca::Access::kDirect) {
    sender.reset(new (node) TxQpOn<hca::Mlx5SendRing>{setup});
  } else {
    sender.reset(new (node) TxQpOn<hca::VerbsSendRing>{setup});
  }
  if (setup.shared) sender.reset(new (node) SharedTxQp{std::move(sender)});
  return sender;
}

}  // namespace ibpmd::driver
