#include "receivers.hpp"

#include "multiprocess/primary.hpp"
#include "patience.hpp"

namespace ibpmd::driver {
namespace {

using Role = RxQp::Role;

// After this long without a poll, ARP replies would wait for an application that may never ask.
constexpr std::chrono::milliseconds kPollerAbsence{10};

std::vector<Region> regions_of(const RxBuffers& buffers, const hca::BuiltQueues& built) {
  std::vector<Region> regions;
  for (const Extent& extent : buffers.extents()) {
    regions.push_back(*std::ranges::find(built.receive_regions, extent.start,
                                         [](const Region& region) { return region.extent.start; }));
  }
  return regions;
}

}  // namespace

Receivers::Receivers(PortState& port, const hca::BuiltQueues& built,
                     const ipoib::FastPath& fast_path, std::uint64_t probe_token,
                     hca::CompletionFault& fault)
    : port_{port}, fast_path_{fast_path}, channel_{*built.channel} {
  qps_.reserve(built.receive.size());
  try {
    for (const hca::QueueView& view : built.receive) {
      const std::size_t index = qps_.size();
      std::vector<RxLane*> lanes;
      for (const auto& queue : port.rx_queues()) lanes.push_back(queue->lane(index));
      qpns_.push_back(view.qpn);
      watches_.push_back({.cq = view.cq});
      qps_.push_back(
          RxQp::make({built.access, port.run.simd, view, index == 0, *port.rx_buffers[index],
                      regions_of(*port.rx_buffers[index], built), port.port_id, port.node,
                      probe_token, port.run.timestamp_offset, lanes, port.rss, port.flows,
                      fast_path, port.snapshot.counted.rx_qps[index], port.snapshot.alarm, fault}));
      set_mode(*qps_.back(), false);
      port.pollers.targets[index].qp = qps_.back().get();
    }
  } catch (...) {
    for (const auto& qp : qps_) qp->retire();
    throw;
  }
  port.pollers.count = qps_.size();
  for (const auto& queue : port.rx_queues()) connect(*queue);
}

void Receivers::connect(RxQueue& queue) const noexcept {
  queue.qp = qps_[queue.own_qp].get();
  queue.all_qps = qps_;
  queue.adopted = 0;
  set_mode(*queue.qp, queue.qp->runs_on_service());
  queue.framer =
      Framer{{fast_path_, queue.pool, port_.port_id, port_.run.no_chains, queue.counters}};
}

void Receivers::retire() noexcept {
  poll_all();
  for (const auto& qp : qps_) qp->retire();
}

void Receivers::set_mode(RxQp& qp, bool poller_is_present) const noexcept {
  const PollerMode mode = port_.devargs.poller;
  const bool needs_lanes = port_.rss.enabled() || port_.flows.is_in_use() ||
                           port_.rx_buffers.front()->missing() != 0 ||
                           port_.queues.rx.front()->pool != port_.rx_buffers.front()->pool();
  qp.set_mode(mode == PollerMode::kAuto ? poller_is_present : mode == PollerMode::kService,
              needs_lanes);
}

void Receivers::supervise(Instant now) noexcept {
  const std::uint64_t orphans = find_orphans(now);
  if (qps_.size() > 1) share_out(orphans, now);
  // A queue that has just gone to sleep still looks present, and its packets may be on any QP.
  std::uint64_t for_sleepers = 0;
  for (const auto& queue : port_.rx_queues()) {
    if (!queue->is_asleep) continue;
    if (queue->waiting() != 0) queue->inbox.interrupt_if_wanted();  // For a secondary process.
    unattended_ |= set_of_one(queue->own_qp) | queue->adopted.exchange(0);
    for_sleepers = set_of_first(qps_.size());
  }
  (void)arm(unattended_ & for_sleepers);
  for (std::uint64_t rest = unattended_; rest != 0; rest &= rest - 1)
    stand_in(std::countr_zero(rest));
}

std::uint64_t Receivers::find_orphans(Instant now) noexcept {
  std::uint64_t orphans = unattended_ = 0;
  for (std::size_t index = 0; index < qps_.size(); ++index) {
    const auto is_present = [&](Role role) {
      Sighting& seen = watches_[index].polls[raw(role)];
      seen.update(qps_[index]->polls(role), now);
      return now - seen.when < kPollerAbsence;
    };
    const bool on_service = is_present(Role::kPoller);
    const bool in_bursts = is_present(Role::kApplication);
    const bool helped = is_present(Role::kHelper);
    set_mode(*qps_[index], on_service);
    if (on_service || in_bursts) continue;
    orphans |= set_of_one(index);
    if (!helped) unattended_ |= set_of_one(index);
  }
  return orphans;
}

// The service alone would be too slow for a peer that is pinned to a QP whose queue is not read.
void Receivers::share_out(std::uint64_t orphans, Instant now) noexcept {
  std::array<std::uint64_t, kMaxQueues> shares{};
  std::array<std::uint8_t, kMaxQueues> readers{};
  std::size_t count = 0;
  for (std::size_t index = 0; index < port_.run.rx_queues; ++index) {
    const RxQueue& queue = *port_.queues.rx[index];
    reads_[index].update(queue.lane_reads.get(), now);
    if (now - reads_[index].when < kPollerAbsence && !queue.is_asleep) readers[count++] = index;
  }
  if (port_.devargs.poller == PollerMode::kService) count = 0;
  for (std::size_t turn = 0; orphans != 0 && count != 0; orphans &= orphans - 1) {
    shares[readers[turn++ % count]] |= set_of_one(std::countr_zero(orphans));
  }
  for (std::size_t index = 0; index < port_.run.rx_queues; ++index) {
    std::atomic<std::uint64_t>& adopted = port_.queues.rx[index]->adopted;
    if (adopted.load(std::memory_order_relaxed) != shares[index]) adopted = shares[index];
  }
}

unsigned Receivers::stand_in(std::size_t qp) noexcept {
  const std::uint32_t entries = port_.rx_buffers[qp]->entries();
  unsigned moved = 0;
  for (unsigned batch = 1; batch != 0 && moved < entries; moved += batch) {
    batch = qps_[qp]->poll(Role::kStandIn);
  }
  return moved;
}

void Receivers::poll_all() noexcept {
  for (std::size_t index = 0; index < qps_.size(); ++index) stand_in(index);
}

bool Receivers::arm(std::uint64_t qps) noexcept {
  bool armed = true;
  for (; qps != 0; qps &= qps - 1) {
    Watch& watch = watches_[std::countr_zero(qps)];
    watch.armed = watch.armed || qps_[std::countr_zero(qps)]->arm(watch.events);
    armed &= watch.armed;
  }
  return armed;
}

bool Receivers::arm() noexcept {
  // Bursts do not poll while a service lcore does, so its going must be seen soon.
  const bool lent = port_.devargs.poller == PollerMode::kAuto &&
                    std::ranges::any_of(qps_, &RxQp::runs_on_service);
  if (lent || !arm(unattended_)) return false;
  for (std::uint64_t rest = unattended_; rest != 0; rest &= rest - 1) {
    if (stand_in(std::countr_zero(rest)) != 0) return false;
  }
  return std::ranges::all_of(qps_, [](const auto& qp) { return qp->exceptions().empty(); });
}

void Receivers::read_events() noexcept {
  ibv_cq* cq = nullptr;
  for (void* context = nullptr; ibv_get_cq_event(&channel_, &cq, &context) == 0;) {
    ibv_ack_cq_events(cq, 1);
    Watch& watch = *std::ranges::find(watches_, cq, &Watch::cq);
    ++watch.events;
    watch.armed = false;
  }
}

void Receivers::repair() noexcept {
  for (const auto& queue : port_.rx_queues()) {
    if (!multiprocess::is_dead(queue->gate.secondary_inside())) continue;
    // On the verbs path it was only being refused.
    if (queue->qp->access() == hca::Access::kDirect) {
      queue->repair();
      for (const auto& qp : qps_) {
        if (multiprocess::is_dead(qp->poller())) qp->repair();
      }
      uncounted_ = set_of_first(qps_.size());
    }
    queue->gate.leave_as_secondary();
  }
}

void Receivers::take_stock() noexcept {
  for (std::uint64_t rest = uncounted_; rest != 0; rest &= rest - 1) {
    const unsigned qp = std::countr_zero(rest);
    if (!qps_[qp]->try_to_pause()) continue;
    if (take_stock(qp)) uncounted_ &= ~set_of_one(qp);
    set_mode(*qps_[qp], qps_[qp]->runs_on_service());
    qps_[qp]->resume();
  }
  for (std::size_t qp = 0; qp < qps_.size(); ++qp) {
    const RxBuffers& buffers = *port_.rx_buffers[qp];
    if (buffers.missing() == 0) continue;
    for (const auto& queue : port_.rx_queues()) {
      if (queue->pool == buffers.pool()) queue->short_qps |= set_of_one(qp);
    }
  }
}

// While the QP is paused, a burst only moves buffers from one ring of its lane to the other. So the
// queues can be counted one after another.
bool Receivers::take_stock(std::size_t qp) noexcept {
  const RxBuffers& buffers = *port_.rx_buffers[qp];
  buffers.missing() = 0;
  std::uint32_t found = qps_[qp]->take_stock();
  for (const auto& queue : port_.rx_queues()) {
    const auto count = [&] {
      found += queue->lane(qp)->count_mbufs();
      return true;
    };
    if (!queue->gate.borrow(count)) return false;
  }
  buffers.missing() = buffers.total() - found;
  return true;
}

void Receivers::while_paused(const std::function<void()>& work) {
  struct Pause {
    ~Pause() {
      for (const auto& qp : receivers.qps().first(count)) {
        receivers.set_mode(*qp, qp->runs_on_service());
        qp->resume();
      }
    }
    const Receivers& receivers;
    std::size_t count = 0;
  } pause{*this};
  for (; pause.count < qps_.size(); ++pause.count) {
    const auto gets_lock = [this, &qp = *qps_[pause.count]] {
      if (multiprocess::take_census().deaths != 0) repair();
      for (unsigned spin = 0; spin < 1000; ++spin, rte_pause()) {
        if (qp.try_to_pause()) return true;
      }
      return false;
    };
    if (!wait_until(std::chrono::seconds{1}, gets_lock))
      fail(EBUSY, "a burst call has not returned");
  }
  work();
}

std::uint64_t Receivers::bursts() const noexcept {
  std::uint64_t count = first().polls(Role::kApplication);
  for (const auto& queue : port_.rx_queues()) count += queue->lane_reads.get();
  return count;
}

}  // namespace ibpmd::driver
