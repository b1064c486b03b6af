#include "data_path.hpp"

#include <rte_cycles.h>

#include <algorithm>

namespace ibpmd::driver {
namespace {

// After this long without a burst, the service finds out whether a queue's last WQEs have
// completed.
constexpr std::chrono::milliseconds kSenderAbsence{100};

}  // namespace

hca::QueuePlan plan_queues(const PortState& port) {
  hca::QueuePlan plan;
  plan.single_qp = port.devargs.single_qp;
  plan.may_compact_av = port.devargs.compact_av;
  plan.may_omit_scratch = port.devargs.one_pointer;
  std::map<std::uintptr_t, Extent> memory;
  for (const auto& buffers : port.rx_buffers) {
    plan.receive.push_back({buffers->entries(), buffers->mbufs_per_entry(),
                            buffers->longest_completion() >= port.run.longest_completion});
    for (const Extent& extent : buffers->extents()) {
      Extent& known = memory.try_emplace(extent.start, extent).first->second;
      known.size = std::max(known.size, extent.size);
    }
  }
  for (const auto& [start, extent] : memory) plan.receive_memory.push_back(extent);
  for (const auto& queue : port.tx_queues()) plan.send_entries.push_back(queue->descriptors);
  return plan;
}

DataPath::DataPath(PortState& port, CommandThread& commands, const hca::BuiltQueues& built,
                   const ipoib::FastPath& fast_path)
    : port_{port},
      access_{built.access},
      pkey_{built.pkey},
      compact_av_{built.compact_av},
      scratch_{!built.receive.front().buffer.empty()},
      probe_token_{rte_get_tsc_cycles()},
      offer_{port.port_id, port.snapshot.alarm.eventfd(), built.device_fd},
      resources_{std::make_shared<SendResources>(port, commands, compact_av_)},
      no_mbufs_{port.node, 1} {
  static std::atomic<std::uint64_t> lives{0};
  port.snapshot.life = ++lives;
  for (const Region& region : built.receive_regions) resources_->regions().add_permanent(region);

  const auto make_tx_qp = [&](const hca::QueueView& view, Counters& counters, Counter& in_flight) {
    send_qpns_.push_back(view.qpn);
    return TxQp::make({access_, port.run.simd, port.run.no_chains, view, port.node, fast_path,
                       resources_->addresses(), resources_->steering(), resources_->regions(),
                       counters, in_flight, *fault_});
  };
  for (const auto& queue : port.tx_queues()) {
    tx_qps_.push_back(make_tx_qp(built.send[tx_qps_.size()], queue->counters, queue->in_flight));
  }
  if (built.service || tx_qps_.empty()) {
    control_qp_ = make_tx_qp(built.service ? *built.service : built.send.front(),
                             port.snapshot.counted.service, control_in_flight_);
  }

  // Last, because from here on only retire() gets the buffers back.
  receivers_ = std::make_unique<Receivers>(port, built, fast_path, probe_token_, *fault_);

  for (std::size_t index = 0; index < tx_qps_.size(); ++index) {
    TxQueue& queue = *port.tx_queues()[index];
    queue.qp = tx_qps_[index].get();
    queue.fast_path = &fast_path;
    queue.resume();
  }
}

void DataPath::open() noexcept {
  for (Pollers::Target& target : std::span{port_.pollers.targets}.first(port_.run.rx_qps)) {
    if (port_.devargs.poller != PollerMode::kInline) target.gate.open();
  }
  for (const auto& queue : port_.rx_queues()) {
    if (queue->inbox.started) queue->gate.open();
  }
  for (const auto& queue : port_.tx_queues()) {
    if (queue->started) queue->gate.open();
  }
}

void DataPath::close() noexcept {
  for (Pollers::Target& target : port_.pollers.targets) target.gate.close();
  for (const auto& queue : port_.rx_queues()) queue->gate.close();
  for (const auto& queue : port_.tx_queues()) queue->gate.close();
  Gate::settle();
}

bool DataPath::is_quiet() const noexcept {
  const auto is_empty = [](const auto& queue) { return queue->gate.is_empty(); };
  return std::ranges::all_of(port_.pollers.targets, &Gate::is_empty, &Pollers::Target::gate) &&
         std::ranges::all_of(port_.rx_queues(), is_empty) &&
         std::ranges::all_of(port_.tx_queues(), is_empty);
}

bool DataPath::drain(bool link_up) noexcept {
  if (fault_->get().kind != hca::CompletionFault::Kind::kNone) return true;
  receivers_->poll_all();
  const Duration now = port_.snapshot.link_time.load(std::memory_order_relaxed);
  bool drained = true;
  for (const auto& queue : port_.tx_queues()) {
    drained &= queue->gate.borrow([&] {
      queue->stand_in();
      return queue->in_flight.get() == 0 &&
             (!link_up || (queue->exceptions.empty() && !queue->room.has_hope(now)));
    });
  }
  const auto control = control_progress();
  return drained && control && control->posted == control->completed;
}

void DataPath::retire() noexcept {
  receivers_->retire();
  for (const auto& queue : port_.tx_queues()) {
    queue->qp->retire(queue->sent);
    queue->resume();
  }
  if (control_qp_) control_qp_->retire(no_mbufs_);
}

void DataPath::repair_after_secondaries() noexcept {
  const multiprocess::Census before = std::exchange(secondaries_, multiprocess::take_census());
  if (secondaries_.deaths != before.deaths) repair_queues();
  receivers_->take_stock();
}

void DataPath::repair_queues() noexcept {
  receivers_->repair();
  for (const auto& queue : port_.tx_queues()) {
    if (!multiprocess::is_dead(queue->gate.secondary_inside())) continue;
    if (access_ == hca::Access::kDirect) queue->repair();  // Else it was only being refused.
    queue->gate.leave_as_secondary();
  }
}

void DataPath::supervise_senders(Instant now, bool link_up) noexcept {
  for (std::size_t index = 0; index < tx_qps_.size(); ++index) {
    supervise_sender(*port_.tx_queues()[index], tx_calls_[index], now, link_up);
  }
}

bool DataPath::may_doze() noexcept {
  const auto is_idle = [](const auto& queue) {
    return queue->waiting == TxQueue::Waiting::kNothing && queue->exceptions.empty();
  };
  // One that dies may hold a QP that other queues need.
  return secondaries_.alive == 0 && std::ranges::all_of(port_.tx_queues(), is_idle) &&
         receivers_->arm();
}

// A queue that has made a call since the last step will do its work itself.
void DataPath::supervise_sender(TxQueue& queue, Sighting& seen, Instant now,
                                bool link_up) noexcept {
  const auto calls = [&] {
    return queue.full_path_bursts.get() + queue.counters[Stat::kTxPackets].get();
  };
  if (seen.update(calls(), now)) return;
  const bool has_work = queue.has_work() && (link_up || port_.snapshot.link_given_up);
  if (!has_work && (queue.in_flight.get() == 0 || now - seen.when < kSenderAbsence)) return;
  (void)queue.gate.borrow([&] {
    queue.stand_in();
    seen = {calls(), now};
    return true;
  });
}

template <class Work>
bool DataPath::with_control_qp(const Work& work) noexcept {
  if (control_qp_) {
    control_qp_->set_aside(no_mbufs_);
    return work(*control_qp_);
  }
  TxQueue& queue = *port_.queues.tx.front();
  return queue.gate.borrow([&] {
    queue.qp->set_aside(queue.sent);
    queue.publish();
    return work(*queue.qp);
  });
}

bool DataPath::send_control(ipoib::Route route, std::uint16_t ether_type, ByteView payload,
                            std::uint32_t frame_length) noexcept {
  return with_control_qp([&](TxQp& qp) {
    if (!qp.has_room_to_copy(1, payload.size())) return false;
    std::uint8_t* const copy = qp.copies().take(payload.size());
    std::ranges::copy(payload, copy);
    qp.post_copy(route, ether_type, {copy, payload.size()}, frame_length);
    qp.commit(true);
    return true;
  });
}

std::optional<TxQp::Progress> DataPath::control_progress() noexcept {
  std::optional<TxQp::Progress> progress;
  with_control_qp([&](TxQp& qp) {
    qp.commit(true);  // An application's unsignalled tail would look like a stalled adapter.
    progress = qp.poll();
    return true;
  });
  return progress;
}

std::uint64_t DataPath::mbufs_being_sent() const noexcept {
  std::uint64_t count = 0;
  for (const auto& qp : tx_qps_) count += qp->mbufs_held();
  return count;
}

std::optional<std::string> DataPath::completion_error() const {
  using Kind = hca::CompletionFault::Kind;
  const hca::CompletionFault::Value fault = fault_->get();
  const std::string_view what = fault.sending ? "send" : "receive";
  switch (fault.kind) {
    case Kind::kNone:
      return std::nullopt;
    case Kind::kSyndrome:
      return fmt::format("a {} failed with syndrome {:#x}", what, fault.code);
    case Kind::kStatus:
      return fmt::format("a {} failed: {}", what,
                         ibv_wc_status_str(static_cast<ibv_wc_status>(fault.code)));
    case Kind::kRefusedPost:
      return fmt::format("cannot post a {}: {}", what, errno_text(fault.code));
    case Kind::kPollFailed:
      break;
  }
  return fmt::format("cannot poll the {} completion queue", what);
}

}  // namespace ibpmd::driver
