// Setting up, starting and describing queues.
#include <thread>

#include "ethdev/operations.hpp"
#include "patience.hpp"

namespace ibpmd::driver {
namespace {

int node_for(const PortState& port, unsigned socket) {
  return static_cast<int>(socket) == SOCKET_ID_ANY ? port.node : static_cast<int>(socket);
}

void make_rx_queue(rte_eth_dev* dev, PortState& port, Node node, std::uint16_t index,
                   rte_mempool* pool, std::uint16_t descriptors) {
  std::unique_ptr<RxQueue> queue{
      new (node) RxQueue{port.snapshot, port.port_id, index, pool, std::bit_ceil(descriptors)}};
  queue->make_lanes(node.number, port.devargs.rx_qps_for(dev->data->nb_rx_queues), scatters(dev));
  dev->data->rx_queues[index] = queue.get();
  port.queues.rx[index] = std::move(queue);
}

void make_tx_queue(rte_eth_dev* dev, PortState& port, Node node, std::uint16_t index,
                   std::uint16_t descriptors) {
  auto& queue = port.queues.tx[index];
  queue.reset(new (node) TxQueue{node.number, port.snapshot, port.port_id, index,
                                 std::bit_ceil(descriptors)});
  dev->data->tx_queues[index] = queue.get();
}

// While the port runs, the QPs know a queue. So it stays, with the descriptors that it has.
int set_up_rx_queue(rte_eth_dev* dev, std::uint16_t index, std::uint16_t descriptors,
                    unsigned socket, const rte_eth_rxconf* conf, rte_mempool* pool) noexcept {
  return on_locked_port(dev, [=](PortState& port, const Lifecycle& lifecycle) {
    if (index >= port.run.rx_queues)
      make_rx_queue(dev, port, {node_for(port, socket)}, index, pool, descriptors);
    RxQueue& queue = *port.queues.rx[index];
    dev->data->rx_queues[index] = &queue;
    queue.pool = pool;
    queue.short_qps = 0;
    queue.deferred_start = conf->rx_deferred_start != 0;
    queue.is_set_up = true;
    if (const DataPath* path = lifecycle.data_path()) path->receivers().connect(queue);
  });
}

int set_up_tx_queue(rte_eth_dev* dev, std::uint16_t index, std::uint16_t descriptors,
                    unsigned socket, const rte_eth_txconf* conf) noexcept {
  return on_locked_port(dev, [=](PortState& port, Lifecycle&) {
    if (index >= port.run.tx_queues)
      make_tx_queue(dev, port, {node_for(port, socket)}, index, descriptors);
    TxQueue& queue = *port.queues.tx[index];
    dev->data->tx_queues[index] = &queue;
    queue.deferred_start = conf->tx_deferred_start != 0;
    queue.is_set_up = true;
  });
}

void release(auto& queue, bool is_in_run) {
  if (is_in_run) {
    queue->is_set_up = false;
  } else {
    queue.reset();
  }
}

void require_set_up(const auto& queue, std::uint16_t index) {
  if (!queue.is_set_up) fail(EINVAL, "set queue {} up before you start it", index);
}

// The application may not be in a burst on a queue that it stops, so this is only a safeguard.
void shut(Gate& gate, const Lifecycle& lifecycle) {
  gate.close();
  Gate::settle();
  const auto is_empty = [&] {
    if (DataPath* const path = lifecycle.data_path()) path->repair_after_secondaries();
    return gate.is_empty();
  };
  if (!wait_until(std::chrono::seconds{1}, is_empty)) {
    fail(EBUSY, "cannot stop the queue: a burst has not returned");
  }
}

template <bool Started>
int switch_rx_queue(rte_eth_dev* dev, std::uint16_t index) noexcept {
  return on_locked_port(dev, [=](PortState& port, const Lifecycle& lifecycle) {
    RxQueue& queue = *port.queues.rx[index];
    if (Started) require_set_up(queue, index);
    queue.inbox.started = false;
    shut(queue.gate, lifecycle);
    // On starting too, since the poller may have been delivering when the queue stopped.
    port.snapshot.counted.service[Stat::kRxFlushed].add(queue.flush());
    queue.inbox.started = Started;
    if (Started && lifecycle.is_running()) queue.gate.open();
    dev->data->rx_queue_state[index] =
        Started ? RTE_ETH_QUEUE_STATE_STARTED : RTE_ETH_QUEUE_STATE_STOPPED;
  });
}

template <bool Started>
int switch_tx_queue(rte_eth_dev* dev, std::uint16_t index) noexcept {
  return on_locked_port(dev, [=](PortState& port, const Lifecycle& lifecycle) {
    TxQueue& queue = *port.queues.tx[index];
    if (Started) require_set_up(queue, index);
    shut(queue.gate, lifecycle);
    queue.started = Started;
    if (lifecycle.is_running()) {
      Started ? queue.gate.open() : (void)queue.clean_up(UINT32_MAX);
    }
    dev->data->tx_queue_state[index] =
        Started ? RTE_ETH_QUEUE_STATE_STARTED : RTE_ETH_QUEUE_STATE_STOPPED;
  });
}

template <bool Receive>
int describe_burst_mode(rte_eth_dev* dev, std::uint16_t, rte_eth_burst_mode* mode) noexcept {
  return on_locked_port(dev, [=](PortState& port, const Lifecycle& lifecycle) {
    const DataPath* path = lifecycle.data_path();
    if (path == nullptr) return (void)snprintf(mode->info, sizeof mode->info, "not chosen yet");
    const char* poller =
        path->receivers().first().runs_on_service() ? ", service poller" : ", inline poller";
    snprintf(mode->info, sizeof mode->info, "%s%s, %s",
             path->access() == hca::Access::kDirect ? "direct" : "verbs", Receive ? poller : "",
             name_of(port.run.simd));
  });
}

}  // namespace

void keep_places_for_queues(rte_eth_dev* dev, PortState& port) {
  const auto is_set_up = [](const auto& queue) { return queue && queue->is_set_up; };
  const auto rx = std::span{port.queues.rx}.first(dev->data->nb_rx_queues);
  const auto model = std::ranges::find_if(rx, is_set_up);
  if (model == rx.end()) {
    fail(EINVAL, "set up a receive queue, even if nothing reads it: ARP replies need its mbufs");
  }
  const auto note = [&](auto& queue, std::string_view kind, unsigned index) {
    queue.is_set_up = false;
    log(Level::kNotice, port.name, "{} queue {} is not set up, and stays stopped", kind, index);
  };
  for (std::uint16_t index = 0; index < dev->data->nb_rx_queues; ++index) {
    if (is_set_up(rx[index])) continue;
    make_rx_queue(dev, port, {port.node}, index, (*model)->pool, (*model)->descriptors);
    note(*rx[index], "receive", index);
  }
  for (std::uint16_t index = 0; index < dev->data->nb_tx_queues; ++index) {
    if (is_set_up(port.queues.tx[index])) continue;
    make_tx_queue(dev, port, {port.node}, index, kDefaultDescriptors);
    note(*port.queues.tx[index], "send", index);
  }
}

void add_queues(eth_dev_ops& operations) {
  operations.rx_queue_setup = set_up_rx_queue;
  operations.tx_queue_setup = set_up_tx_queue;
  operations.rx_queue_release = [](rte_eth_dev* dev, std::uint16_t index) {
    (void)on_locked_port(dev, [=](PortState& port, Lifecycle&) {
      release(port.queues.rx[index], index < port.run.rx_queues);
    });
  };
  operations.tx_queue_release = [](rte_eth_dev* dev, std::uint16_t index) {
    (void)on_locked_port(dev, [=](PortState& port, Lifecycle&) {
      release(port.queues.tx[index], index < port.run.tx_queues);
    });
  };
  operations.rx_queue_start = switch_rx_queue<true>;
  operations.rx_queue_stop = switch_rx_queue<false>;
  operations.tx_queue_start = switch_tx_queue<true>;
  operations.tx_queue_stop = switch_tx_queue<false>;
  operations.rx_burst_mode_get = describe_burst_mode<true>;
  operations.tx_burst_mode_get = describe_burst_mode<false>;
  operations.tx_done_cleanup = tx_done_cleanup;
}

}  // namespace ibpmd::driver
