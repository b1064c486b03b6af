// Statistics and xstats, from the snapshot alone.
#include "ethdev/operations.hpp"

namespace ibpmd::driver {
namespace {

// Which of the basic statistics a counter is part of.
enum class Total : std::uint8_t { kNone, kMissed, kInputErrors, kOutputErrors };

struct NamedStat {
  Stat stat;
  const char* name;
  Total total;
};

constexpr auto kNamedStats = std::to_array<NamedStat>({
    {Stat::kRxOutOfBuffer, "rx_out_of_buffer", Total::kMissed},
    {Stat::kRxRingFull, "rx_ring_full", Total::kMissed},
    {Stat::kRxNoMbuf, "rx_no_mbuf", Total::kNone},
    {Stat::kRxQueueStopped, "rx_queue_stopped", Total::kMissed},
    {Stat::kRxFlushed, "rx_flushed", Total::kMissed},
    {Stat::kRxTooLong, "rx_too_long", Total::kInputErrors},
    {Stat::kRxControlOverflow, "rx_control_overflow", Total::kNone},
    {Stat::kRxCrossed, "rx_crossed", Total::kNone},
    {Stat::kRxFlowDropped, "rx_flow_dropped", Total::kNone},
    {Stat::kRxPinsRenewed, "rx_pins_renewed", Total::kNone},
    {Stat::kTxBadLength, "tx_bad_length", Total::kOutputErrors},
    {Stat::kTxBadOffload, "tx_bad_offload", Total::kOutputErrors},
    {Stat::kTxExceptionRingFull, "tx_handover_full", Total::kNone},
    {Stat::kTxFlushed, "tx_flushed", Total::kOutputErrors},
    {Stat::kTxQueueFull, "tx_queue_full_bursts", Total::kNone},
    {Stat::kTxCopied, "tx_copied", Total::kNone},
    {Stat::kTxHandedOver, "tx_handed_over", Total::kNone},
    {Stat::kTxControl, "tx_control_packets", Total::kNone},
    {Stat::kResets, "ib_resets", Total::kNone},
});

// By Gauge.
constexpr std::array kGaugeNames{"ib_mbufs_held", "ib_mbufs_quarantined", "ib_wedged",
                                 "ib_neighbours", "ib_rx_qps"};

// The others are filters, as in an Ethernet adapter.
bool is_input_error(std::size_t drop) {
  using ipoib::Drop;
  return drop == raw(Drop::too_short) || drop == raw(Drop::malformed) ||
         drop == raw(Drop::ether_type);
}

// Calls `visit` with the same block of two sets of totals, for every block.
template <class Totals, class Visit>
void for_each_block(const Snapshot::Totals& first, Totals& second, const Visit& visit) {
  for (std::size_t queue = 0; queue < kMaxQueues; ++queue) {
    visit(first.rx[queue], second.rx[queue]);
    visit(first.tx[queue], second.tx[queue]);
    visit(first.rx_qps[queue], second.rx_qps[queue]);
  }
  visit(first.service, second.service);
}

// Sends that turn out to be lost are taken back, perhaps after the statistics were reset.
std::uint64_t since(const Counter& reset, const Counter& counter) {
  const std::uint64_t base = reset.get();
  return std::max(counter.get(), base) - base;
}

// `pick` takes one counter from a block.
template <class Pick>
std::uint64_t sum_since_reset(const Snapshot& snapshot, const Pick& pick) {
  std::uint64_t sum = 0;
  for_each_block(
      snapshot.counted, snapshot.at_last_reset,
      [&](const Counters& now, const Counters& before) { sum += since(pick(before), pick(now)); });
  return sum;
}

std::uint64_t total_of(const Snapshot& snapshot, Stat stat) {
  return sum_since_reset(
      snapshot, [=](const Counters& block) -> auto& { return block[stat]; });
}

std::uint64_t drops_of(const Snapshot& snapshot, bool inbound, std::size_t drop) {
  return sum_since_reset(
      snapshot, [=](const Counters& block) -> auto& {
        return (inbound ? block.inbound_drops : block.outbound_drops)[drop];
      });
}

std::span<const mad::Counter> mad_counter_names() {
  static const auto& engine = *new mad::Engine{0};
  const auto counters = engine.counters();
  return counters.first(std::min(counters.size(), Snapshot::kMaxMadCounters));
}

// Calls `visit` with the two parts of each name, and the value.
template <class Visit>
void for_each_xstat(const Snapshot& snapshot, const Visit& visit) {
  for (const NamedStat& named : kNamedStats) visit("", named.name, total_of(snapshot, named.stat));
  for (std::size_t gauge = 0; gauge < kGaugeNames.size(); ++gauge) {
    visit("", kGaugeNames[gauge], snapshot.gauges[gauge].get());
  }
  for (std::size_t drop = 0; drop < ipoib::kDrops.size(); ++drop) {
    const ipoib::DropInfo& info = ipoib::kDrops[drop];
    if (info.inbound) visit("rx_", info.name, drops_of(snapshot, true, drop));
    if (info.outbound) visit("tx_", info.name, drops_of(snapshot, false, drop));
  }
  const auto names = mad_counter_names();
  for (std::size_t index = 0; index < names.size(); ++index) {
    visit("mad_", names[index].name,
          snapshot.counted.mad[index].get() - snapshot.at_last_reset.mad[index].get());
  }
  // Last, because their number changes with the configuration.
  for (std::size_t qp = 0; qp < snapshot.gauges[raw(Gauge::kRxQps)].get(); ++qp) {
    visit("rx_qp", fmt::format("{}_packets", qp),
          since(snapshot.at_last_reset.rx_qps[qp][Stat::kRxArrivals],
                snapshot.counted.rx_qps[qp][Stat::kRxArrivals]));
  }
}

int get_stats(rte_eth_dev* dev, rte_eth_stats* stats, QueueStats* queues) noexcept {
  const Snapshot& snapshot = snapshot_of(dev);
  stats->ipackets = total_of(snapshot, Stat::kRxPackets);
  stats->ibytes = total_of(snapshot, Stat::kRxBytes);
  stats->opackets = total_of(snapshot, Stat::kTxPackets);
  stats->obytes = total_of(snapshot, Stat::kTxBytes);
  stats->rx_nombuf = total_of(snapshot, Stat::kRxNoMbuf);
  for (const NamedStat& named : kNamedStats) {
    const std::uint64_t value = total_of(snapshot, named.stat);
    if (named.total == Total::kMissed) stats->imissed += value;
    if (named.total == Total::kInputErrors) stats->ierrors += value;
    if (named.total == Total::kOutputErrors) stats->oerrors += value;
  }
  for (std::size_t drop = 0; drop < ipoib::kDrops.size(); ++drop) {
    if (is_input_error(drop)) stats->ierrors += drops_of(snapshot, true, drop);
    stats->oerrors += drops_of(snapshot, false, drop);
  }
  if (queues == nullptr) return 0;
  const Snapshot::Totals& now = snapshot.counted;
  const Snapshot::Totals& before = snapshot.at_last_reset;
  for (unsigned queue = 0; queue < std::min<unsigned>(kMaxQueues, RTE_ETHDEV_QUEUE_STAT_CNTRS);
       ++queue) {
    const auto rx = [&](Stat stat) { return since(before.rx[queue][stat], now.rx[queue][stat]); };
    const auto tx = [&](Stat stat) { return since(before.tx[queue][stat], now.tx[queue][stat]); };
    queues->q_ipackets[queue] = rx(Stat::kRxPackets);
    queues->q_ibytes[queue] = rx(Stat::kRxBytes);
    queues->q_opackets[queue] = tx(Stat::kTxPackets);
    queues->q_obytes[queue] = tx(Stat::kTxBytes);
  }
  return 0;
}

int reset_stats(rte_eth_dev* dev) noexcept {
  Snapshot& snapshot = snapshot_of(dev);
  const auto remember = [](const auto& from, auto& to) {
    for (std::size_t index = 0; index < from.size(); ++index) to[index].set(from[index].get());
  };
  for_each_block(snapshot.counted, snapshot.at_last_reset,
                 [&](const Counters& now, Counters& before) {
                   remember(now.stats, before.stats);
                   remember(now.inbound_drops, before.inbound_drops);
                   remember(now.outbound_drops, before.outbound_drops);
                 });
  remember(snapshot.counted.mad, snapshot.at_last_reset.mad);
  return 0;
}

// `write` gets each xstat's index, name parts and value, if there is room for it.
template <class Write>
int list_xstats(rte_eth_dev* dev, unsigned room, const Write& write) noexcept {
  unsigned count = 0;
  const int error = guarded(dev->data->name, [&] {
    for_each_xstat(snapshot_of(dev),
                   [&](const char* prefix, std::string_view name, std::uint64_t value) {
                     if (count < room) write(count, prefix, name, value);
                     ++count;
                   });
  });
  return error != 0 ? error : static_cast<int>(count);
}

int get_xstats(rte_eth_dev* dev, rte_eth_xstat* values, unsigned room) noexcept {
  return list_xstats(dev, values != nullptr ? room : 0,
                     [&](unsigned index, const char*, std::string_view, std::uint64_t value) {
                       values[index] = {index, value};
                     });
}

int get_xstat_names(rte_eth_dev* dev, rte_eth_xstat_name* names, unsigned room) noexcept {
  return list_xstats(dev, names != nullptr ? room : 0,
                     [&](unsigned index, const char* prefix, std::string_view name, std::uint64_t) {
                       snprintf(names[index].name, sizeof names[index].name, "%s%.*s", prefix,
                                static_cast<int>(name.size()), name.data());
                     });
}

}  // namespace

void add_statistics(eth_dev_ops& operations) {
  operations.stats_get = stats_operation<get_stats>;
  operations.stats_reset = operations.xstats_reset = reset_stats;
  operations.xstats_get = get_xstats;
  operations.xstats_get_names = get_xstat_names;
}

}  // namespace ibpmd::driver
