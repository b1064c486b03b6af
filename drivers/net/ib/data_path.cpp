#include "data_path.hpp"

#include <rte_cycles.h>

#include "memory/memory_map.hpp"

namespace ibpmd::driver {
namespace {

// After this long without a poll, ARP replies would wait for an application that may never ask.
constexpr std::chrono::milliseconds kPollerAbsence{10};
constexpr std::uint32_t kMostReceiveEntries = 8192;

}  // namespace

hca::QueuePlan plan_queues(const PortState& port) {
  hca::QueuePlan plan;
  plan.single_qp = port.devargs.single_qp;
  std::uint32_t descriptors = 0;
  for (unsigned index = 0; index < port.run.rx_queues; ++index) {
    descriptors += port.queues.rx[index]->descriptors;
  }
  // The queues share one QP, so it is as deep as they are together.
  plan.receive_entries =
      std::clamp(std::bit_floor(descriptors), hca::kMaxBatch, kMostReceiveEntries);
  plan.receive_sges = port.run.mbufs_per_entry + 1;
  plan.receive_memory = data_extents_of(port.run.pool);
  for (unsigned index = 0; index < port.run.tx_queues; ++index) {
    plan.send_entries.push_back(port.queues.tx[index]->descriptors);
  }
  return plan;
}

DataPath::DataPath(PortState& port, const hca::BuiltQueues& built, const ipoib::FastPath& fast_path)
    : port_{port},
      access_{built.access},
      pkey_{built.pkey},
      receive_qpn_{built.receive.qpn},
      probe_token_{rte_get_tsc_cycles()},
      posted_mbufs_{built.receive.entries * port.run.mbufs_per_entry},
      addresses_{access_} {
  for (const Region& region : built.receive_regions) regions_.add_permanent(region);
  Snapshot::Totals& counted = port.snapshot.counted;
  const auto add_sender = [&](const hca::QueueView& queue, ExceptionRing* exceptions,
                              Counters& counters) {
    tx_qps_.push_back(
        TxQp::make({access_, port.run.simd, port.run.no_chains, queue, !built.service, port.node,
                    fast_path, addresses_, regions_, exceptions, counters, fault_}));
    send_qpns_.push_back(queue.qpn);
  };
  exception_rings_.reserve(built.send.size());
  for (std::size_t index = 0; index < built.send.size(); ++index) {
    add_sender(built.send[index], &exception_rings_.emplace_back(port.node), counted.tx[index]);
  }
  if (built.service) add_sender(*built.service, nullptr, counted.service);
  // Last, because from here on only surrender() gets the mbufs back.
  rx_qp_ = RxQp::make({access_, port.run.simd, built.receive, built.receive_regions, port.run.pool,
                       port.run.mbufs_per_entry, port.port_id, port.node, probe_token_, rx_queues(),
                       port.rss, counted.poller, fault_});
  rx_qp_->set_runs_on_service(port.devargs.poller == PollerMode::kService);

  port.poller_target.poller = rx_qp_.get();
  for (const auto& queue : rx_queues()) {
    queue->poller = rx_qp_.get();
    queue->simd = port.run.simd;
    queue->framer = {fast_path, port.run.pool, port.port_id, port.run.no_chains, queue->counters};
  }
  for (std::size_t index = 0; index < tx_queues().size(); ++index) {
    tx_queues()[index]->sender = tx_qps_[index].get();
  }
}

void DataPath::open() noexcept {
  if (port_.devargs.poller != PollerMode::kInline) port_.poller_target.gate.open();
  for (const auto& queue : rx_queues()) {
    if (queue->started) queue->gate.open();
  }
  for (const auto& queue : tx_queues()) {
    if (queue->started) queue->gate.open();
  }
}

void DataPath::close() noexcept {
  port_.poller_target.gate.close();
  for (const auto& queue : rx_queues()) queue->gate.close();
  for (const auto& queue : tx_queues()) queue->gate.close();
  Gate::settle();
}

bool DataPath::is_quiet() const noexcept {
  const auto is_empty = [](const auto& queue) { return queue->gate.is_empty(); };
  return port_.poller_target.gate.is_empty() && std::ranges::all_of(rx_queues(), is_empty) &&
         std::ranges::all_of(tx_queues(), is_empty);
}

void DataPath::surrender(Quarantine& quarantine) noexcept {
  stand_in_for_poller();  // So that what has arrived is counted.
  rx_qp_->surrender(quarantine);
  for (const auto& sender : tx_qps_) sender->surrender(quarantine);
  Counters& counters = port_.snapshot.counted.service;
  for (const auto& queue : rx_queues()) counters[Stat::kRxFlushed].add(queue->flush());
  ExceptionRing::Record record;
  for (ExceptionRing& exceptions : exception_rings_) {
    while (exceptions.pop(record)) counters[Stat::kTxFlushed].add();
  }
}

void DataPath::supervise_poller(Instant now) noexcept {
  const auto is_present = [&](Sighting& last, RxQp::Role role) {
    const std::uint64_t polls = rx_qp_->polls(role);
    if (std::exchange(last.polls, polls) != polls) last.when = now;
    return now - last.when < kPollerAbsence;
  };
  const bool on_service = is_present(service_, RxQp::Role::kService);
  const bool in_bursts = is_present(application_, RxQp::Role::kApplication);
  if (port_.devargs.poller == PollerMode::kAuto && rx_qp_->runs_on_service() != on_service) {
    rx_qp_->set_runs_on_service(on_service);
  }
  if (!on_service && !in_bursts) stand_in_for_poller();
}

void DataPath::stand_in_for_poller() noexcept {
  std::uint64_t moved = 0;
  for (unsigned batch = 1; batch != 0 && moved < posted_mbufs_; moved += batch) {
    batch = rx_qp_->poll(RxQp::Role::kStandIn);
  }
}

std::uint64_t DataPath::mbufs_on_adapter() const noexcept {
  std::uint64_t count = posted_mbufs_;
  for (const auto& sender : tx_qps_) count += sender->mbufs_held();
  return count;
}

std::uint64_t DataPath::mbufs_in_rings() const noexcept {
  std::uint64_t count = 0;
  for (const auto& queue : rx_queues()) count += queue->waiting();
  return count;
}

std::optional<std::string> DataPath::completion_error() const {
  using Kind = hca::CompletionFault::Kind;
  const hca::CompletionFault::Value fault = fault_.get();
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

std::span<const std::unique_ptr<RxQueue>> DataPath::rx_queues() const noexcept {
  return {port_.queues.rx.data(), port_.run.rx_queues};
}

std::span<const std::unique_ptr<TxQueue>> DataPath::tx_queues() const noexcept {
  return {port_.queues.tx.data(), port_.run.tx_queues};
}

}  // namespace ibpmd::driver
