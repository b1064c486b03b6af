#include "control/status_board.hpp"

#include "control/notifier.hpp"
#include "ibpmd/ib/text.hpp"
#include "log.hpp"

namespace ibpmd::driver {
namespace {

// A link that is down for less than this is only joining, which needs no explanation.
constexpr std::chrono::seconds kExplanationDelay{1};

}  // namespace

void StatusBoard::update(const Lifecycle& lifecycle, Instant now) noexcept {
  Snapshot& snapshot = port_.snapshot;
  const DataPath* path = lifecycle.data_path();
  const std::uint64_t held = port_.mbufs_held() + (path ? path->mbufs_being_sent() : 0);
  const bool out_of_reach = lifecycle.is_wedged() && lifecycle.adapter_has_mbufs();
  snapshot[Gauge::kMbufsHeld].set(out_of_reach ? 0 : held);
  snapshot[Gauge::kMbufsQuarantined].set((out_of_reach ? held : 0) +
                                         (port_.quarantine ? port_.quarantine->size() : 0));
  snapshot[Gauge::kWedged].set(lifecycle.is_wedged() ? 1 : 0);
  snapshot[Gauge::kNeighbours].set(lifecycle.network().interface().neighbour_count());
  const std::span<const mad::Counter> mad = lifecycle.network().engine().counters();
  for (std::size_t index = 0; index < std::min(mad.size(), Snapshot::kMaxMadCounters); ++index) {
    snapshot.counted.mad[index].set(mad[index].value);
  }
  update_link(lifecycle, now);
  explain_long_packets();
  // ethdev remembers a removal for good, and would turn every later error into EIO.
  if (!lifecycle.recovery().is_removed() && ethdev_.state == RTE_ETH_DEV_REMOVED) {
    ethdev_.state = RTE_ETH_DEV_ATTACHED;
  }
}

void StatusBoard::update_link(const Lifecycle& lifecycle, Instant now) noexcept {
  const hca::OpenPort& device = lifecycle.device();
  const std::optional<ipoib::Membership> group = lifecycle.broadcast_group();
  const std::uint32_t mbps = device.status.nominal_mbps();
  if (group) set_link_mtu(ipoib::ip_mtu(group->path.mtu));
  port_.snapshot.max_mtu.store(port_.devargs.mtu.value_or(link_mtu_), std::memory_order_relaxed);
  port_.snapshot.link_mtu.store(link_mtu_, std::memory_order_relaxed);
  port_.snapshot.link_mbps.store(mbps, std::memory_order_relaxed);

  rte_eth_link link{};
  link.link_status = group ? RTE_ETH_LINK_UP : RTE_ETH_LINK_DOWN;
  link.link_speed = group ? mbps : RTE_ETH_SPEED_NUM_NONE;
  link.link_duplex = RTE_ETH_LINK_FULL_DUPLEX;
  link.link_autoneg = RTE_ETH_LINK_AUTONEG;
  // Written only on a change, since ethdev reads it without atomics.
  if (std::exchange(published_, load<std::uint64_t>(&link)) != load<std::uint64_t>(&link)) {
    rte_eth_linkstatus_set(&ethdev_, &link);
  }

  if (std::exchange(link_up_, group.has_value()) != link_up_) {
    if (lifecycle.is_started() && port_.run.link_events) {
      raise_event(port_.port_id, RTE_ETH_EVENT_INTR_LSC);
    }
    if (link_up_) {
      log(explained_.empty() ? Level::kInfo : Level::kNotice, port_.name,
          "link up: {} port {}, LID {}, QPN {:#x}, P_Key {:#06x}, MTU {}, {} Gb/s",
          device.status.device, device.identity.port, raw(device.status.lid),
          raw(lifecycle.data_path()->receive_qpn()), raw(lifecycle.data_path()->pkey()->key),
          link_mtu_, mbps / 1000);
    }
    explained_.clear();
  }
  if (link_up_ || !lifecycle.is_running()) {
    next_explanation_ = now + kExplanationDelay;
  } else if (now >= next_explanation_) {
    explain_link(lifecycle);
    next_explanation_ = now + kExplanationDelay;
  }
}

void StatusBoard::explain_long_packets() noexcept {
  const auto has_dropped = [](const Counters& counters) {
    return counters.outbound_drops[raw(ipoib::Drop::over_path_mtu)].get() != 0;
  };
  const Snapshot::Totals& counted = port_.snapshot.counted;
  if (long_packets_explained_ ||
      (!has_dropped(counted.service) &&
       std::ranges::none_of(std::span{counted.tx}.first(port_.run.tx_queues), has_dropped))) {
    return;
  }
  long_packets_explained_ = true;
  log(Level::kWarning, port_.name,
      "dropped a packet that is too long: the link carries IP packets of {} bytes, and a path to a "
      "peer may carry less. tx_over_path_mtu counts them. Lower the application's MTU, or "
      "raise the partition's in the subnet manager",
      link_mtu_);
}

void StatusBoard::explain_link(const Lifecycle& lifecycle) noexcept {
  try {
    std::string reason = lifecycle.link_down_reason();
    if (reason.empty() || reason == explained_) return;
    explained_ = std::move(reason);
    log(Level::kWarning, port_.name, "link down: {}", explained_);
  } catch (const std::bad_alloc&) {
    // It is tried again in a second.
  }
}

}  // namespace ibpmd::driver
