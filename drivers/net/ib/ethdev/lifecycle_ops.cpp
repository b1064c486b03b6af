// Configuring, starting, stopping and closing a port.
#include <rte_mbuf_dyn.h>

#include "ethdev/operations.hpp"
#include "inspection.hpp"

namespace ibpmd::driver {
namespace {

int configure(rte_eth_dev* dev) noexcept {
  return on_locked_port(dev, [dev](PortState& port, Lifecycle&) {
    rte_eth_conf& conf = dev->data->dev_conf;
    if (conf.rxmode.mq_mode != RTE_ETH_MQ_RX_NONE && conf.rxmode.mq_mode != RTE_ETH_MQ_RX_RSS) {
      fail(ENOTSUP, "of the multi-queue receive modes only RSS is supported");
    }
    if (conf.txmode.mq_mode != RTE_ETH_MQ_TX_NONE) fail(ENOTSUP, "DCB and VMDq are not supported");
    if (const unsigned needed = port.flows.queues_needed(); needed > dev->data->nb_rx_queues) {
      fail(EINVAL, "a flow rule names receive queue {}: destroy it first, or keep the queue",
           needed - 1);
    }
    if (conf.link_speeds != RTE_ETH_LINK_SPEED_AUTONEG) {
      fail(ENOTSUP, "the subnet manager sets the link's speed: leave link_speeds at 0");
    }
    const bool spread = conf.rxmode.mq_mode == RTE_ETH_MQ_RX_RSS;
    value_or_throw(port.rss.configure(spread ? conf.rx_adv_conf.rss_conf : rte_eth_rss_conf{},
                                      std::max<unsigned>(dev->data->nb_rx_queues, 1)));
    if (port.rss.enabled()) conf.rxmode.offloads |= RTE_ETH_RX_OFFLOAD_RSS_HASH;
  });
}

void check_mtu_fits(const rte_eth_dev* dev, rte_mempool* pool, std::uint16_t mtu) {
  mtu = std::min(mtu, snapshot_of(dev).link_mtu.load());
  if (scatters(dev) || mtu <= mtu_of_one_mbuf(pool)) return;
  fail(EINVAL,
       "an MTU of {} is over {}, the most that an mbuf of pool {} holds: use larger mbufs, or "
       "enable the scatter offload",
       mtu, mtu_of_one_mbuf(pool), pool->name);
}

bool promises_no_chains(const rte_eth_dev* dev) {
  const std::uint64_t offloads = dev->data->dev_conf.txmode.offloads;
  return (offloads & RTE_ETH_TX_OFFLOAD_MBUF_FAST_FREE) != 0 &&
         (offloads & RTE_ETH_TX_OFFLOAD_MULTI_SEGS) == 0;
}

RunConfig prepare_to_run(rte_eth_dev* dev, PortState& port, const Lifecycle& lifecycle) {
  const rte_eth_dev_data& data = *dev->data;
  const std::uint64_t rx_offloads = data.dev_conf.rxmode.offloads;
  keep_places_for_queues(dev, port);
  open_interrupts(dev, port);
  int timestamp_offset = -1;
  std::uint64_t timestamp_flag = 0;
  if ((rx_offloads & RTE_ETH_RX_OFFLOAD_TIMESTAMP) != 0 &&
      rte_mbuf_dyn_rx_timestamp_register(&timestamp_offset, &timestamp_flag) != 0) {
    fail(rte_errno, "the mbuf has no room for a timestamp: {}", rte_strerror(rte_errno));
  }
  for (const auto& queue : std::span{port.queues.rx}.first(data.nb_rx_queues)) {
    check_mtu_fits(dev, queue->pool, data.mtu);
    queue->offloads = rx_offloads;
    queue->annotations = rx_offloads & (kRxChecksumOffloads | RTE_ETH_RX_OFFLOAD_TIMESTAMP);
    queue->timestamp_offset = timestamp_offset;
    queue->timestamp_flag = timestamp_flag;
    queue->inbox.started = queue->is_set_up && !queue->deferred_start;
  }
  for (const auto& queue : std::span{port.queues.tx}.first(data.nb_tx_queues)) {
    queue->has_checksums = (data.dev_conf.txmode.offloads & kTxChecksumOffloads) != 0;
    queue->started = queue->is_set_up && !queue->deferred_start;
  }
  return {.rx_queues = data.nb_rx_queues,
          .tx_queues = data.nb_tx_queues,
          .rx_qps = port.devargs.rx_qps_for(data.nb_rx_queues),
          .longest_completion =
              static_cast<std::uint32_t>(kGrhSize + bytes_in(lifecycle.device().identity.max_mtu)),
          .scatter = scatters(dev),
          .loopback = data.dev_conf.lpbk_mode != 0,
          .timestamp_offset = timestamp_offset,
          .simd = choose_simd(),
          .no_chains = promises_no_chains(dev),
          .link_events = data.dev_conf.intr_conf.lsc != 0,
          .removal_event = data.dev_conf.intr_conf.rmv != 0};
}

// testpmd forwards only on queues that say they are started.
void publish_queue_states(rte_eth_dev* dev, const PortState& port) {
  const auto state = [](bool started) {
    return started ? RTE_ETH_QUEUE_STATE_STARTED : RTE_ETH_QUEUE_STATE_STOPPED;
  };
  for (unsigned index = 0; index < dev->data->nb_rx_queues; ++index) {
    dev->data->rx_queue_state[index] =
        state(index < port.run.rx_queues && port.queues.rx[index]->inbox.started);
  }
  for (unsigned index = 0; index < dev->data->nb_tx_queues; ++index) {
    dev->data->tx_queue_state[index] =
        state(index < port.run.tx_queues && port.queues.tx[index]->started);
  }
}

int start(rte_eth_dev* dev) noexcept {
  return on_port(dev, [dev](Port& port) {
    const RunConfig config = port.with([dev](PortState& state, const Lifecycle& lifecycle) {
      return prepare_to_run(dev, state, lifecycle);
    });
    port.start(config);
    port.with([dev](PortState& state, Lifecycle&) {
      dev->data->scattered_rx = std::ranges::any_of(
          state.rx_buffers, [](const auto& buffers) { return buffers->mbufs_per_entry() > 1; });
      publish_queue_states(dev, state);
    });
  });
}

int stop(rte_eth_dev* dev) noexcept {
  return on_port(dev, [dev](Port& port) {
    port.stop();
    port.with([dev](PortState& state, Lifecycle&) { publish_queue_states(dev, state); });
  });
}

// ethdev has compared it with max_mtu.
int set_mtu(rte_eth_dev* dev, std::uint16_t mtu) noexcept {
  return on_locked_port(dev, [=](PortState& port, const Lifecycle&) {
    for (const auto& queue : port.rx_queues()) check_mtu_fits(dev, queue->pool, mtu);
  });
}

// The clock of the receive timestamps: the adapter's on the direct path, and else the TSC.
int read_clock(rte_eth_dev* dev, std::uint64_t* ticks) noexcept {
  return on_locked_port(dev, [=](PortState&, const Lifecycle& lifecycle) {
    const DataPath* const path = lifecycle.data_path();
    if (path == nullptr || !lifecycle.is_open())
      fail(ENETDOWN, "the clock can be read only while the port runs");
    *ticks = rte_get_tsc_cycles();
    if (path->access() != hca::Access::kDirect) return;
    ibv_values_ex values{.comp_mask = IBV_VALUES_MASK_RAW_CLOCK, .raw_clock = {}};
    if (const int error = ibv_query_rt_values_ex(lifecycle.device().context, &values)) {
      fail(error, "cannot read the adapter's clock: {}", errno_text(error));
    }
    *ticks = values.raw_clock.tv_nsec;
  });
}

int is_removed(rte_eth_dev* dev) noexcept {
  bool removed = false;
  (void)on_locked_port(dev, [&](PortState&, const Lifecycle& lifecycle) {
    removed = lifecycle.recovery().is_removed();
  });
  return removed ? 1 : 0;
}

int dump(rte_eth_dev* dev, FILE* file) noexcept {
  return on_port(dev, [file](Port& port) {
    for (const Fact& fact : facts_about(inspect(port))) {
      fprintf(file, "%s: %s\n", fact.name.c_str(), fact.text.c_str());
    }
  });
}

}  // namespace

void add_lifecycle(eth_dev_ops& operations) {
  operations.dev_configure = configure;
  operations.dev_start = start;
  operations.dev_stop = stop;
  operations.dev_close = [](rte_eth_dev* dev) {
    return on_port(dev, [dev](Port& port) {
      close_interrupts(dev);
      port.close();
      Services::give_back_idle();
    });
  };
  operations.dev_reset = [](rte_eth_dev* dev) {
    return on_port(dev, [](Port& port) { port.reset(); });
  };
  operations.dev_set_link_up = [](rte_eth_dev* dev) {
    return on_port(dev, [](Port& port) { port.set_link(true); });
  };
  operations.dev_set_link_down = [](rte_eth_dev* dev) {
    return on_port(dev, [](Port& port) { port.set_link(false); });
  };
  operations.mtu_set = set_mtu;
  operations.read_clock = read_clock;
  operations.is_removed = is_removed;
  operations.eth_dev_priv_dump = dump;
}

}  // namespace ibpmd::driver
