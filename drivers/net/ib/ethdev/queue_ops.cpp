// Setting up, starting and describing queues.
#include <thread>

#include "ethdev/operations.hpp"
#include "patience.hpp"

namespace ibpmd::driver {
namespace {

int node_for(const PortState& port, unsigned socket) {
  return static_cast<int>(socket) == SOCKET_ID_ANY ? port.node : static_cast<int>(socket);
}

int set_up_rx_queue(rte_eth_dev* dev, std::uint16_t index, std::uint16_t descriptors,
                    unsigned socket, const rte_eth_rxconf* conf, rte_mempool* pool) noexcept {
  return on_locked_port(dev, [=](PortState& port, Lifecycle&) {
    const Node node{node_for(port, socket)};
    auto& queue = port.queues.rx[index];
    queue.reset(new (node) RxQueue{node.number, port.snapshot.counted.rx[index], pool,
                                   std::bit_ceil(descriptors)});
    queue->deferred_start = conf->rx_deferred_start != 0;
    dev->data->rx_queues[index] = queue.get();
  });
}

int set_up_tx_queue(rte_eth_dev* dev, std::uint16_t index, std::uint16_t descriptors,
                    unsigned socket, const rte_eth_txconf* conf) noexcept {
  return on_locked_port(dev, [=](PortState& port, Lifecycle&) {
    auto& queue = port.queues.tx[index];
    const Node node{node_for(port, socket)};
    queue.reset(new (node) TxQueue{node.number, port.snapshot, index, std::bit_ceil(descriptors)});
    queue->deferred_start = conf->tx_deferred_start != 0;
    dev->data->tx_queues[index] = queue.get();
  });
}

// The application may not be in a burst on a queue that it stops, so this is only a safeguard.
void shut(Gate& gate) {
  gate.close();
  Gate::settle();
  if (!wait_until(std::chrono::seconds{1}, [&] { return gate.is_empty(); })) {
    fail(EBUSY, "cannot stop the queue: a burst has not returned");
  }
}

template <bool Started>
int switch_rx_queue(rte_eth_dev* dev, std::uint16_t index) noexcept {
  return on_locked_port(dev, [=](PortState& port, const Lifecycle& lifecycle) {
    RxQueue& queue = *port.queues.rx[index];
    queue.rings.started = false;
    shut(queue.gate);
    // On starting too, since the poller may have been delivering when the queue stopped.
    port.snapshot.counted.service[Stat::kRxFlushed].add(queue.flush());
    queue.rings.started = Started;
    if (Started && lifecycle.is_running()) queue.gate.open();
    dev->data->rx_queue_state[index] =
        Started ? RTE_ETH_QUEUE_STATE_STARTED : RTE_ETH_QUEUE_STATE_STOPPED;
  });
}

template <bool Started>
int switch_tx_queue(rte_eth_dev* dev, std::uint16_t index) noexcept {
  return on_locked_port(dev, [=](PortState& port, const Lifecycle& lifecycle) {
    TxQueue& queue = *port.queues.tx[index];
    shut(queue.gate);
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
    const char* poller = path->rx_qp().runs_on_service() ? ", service poller" : ", inline poller";
    snprintf(mode->info, sizeof mode->info, "%s%s, %s",
             path->access() == hca::Access::kDirect ? "direct" : "verbs", Receive ? poller : "",
             name_of(port.run.simd));
  });
}

}  // namespace

void add_queues(eth_dev_ops& operations) {
  operations.rx_queue_setup = set_up_rx_queue;
  operations.tx_queue_setup = set_up_tx_queue;
  operations.rx_queue_release = [](rte_eth_dev* dev, std::uint16_t index) {
    (void)on_locked_port(dev, [=](PortState& port, Lifecycle&) { port.queues.rx[index].reset(); });
  };
  operations.tx_queue_release = [](rte_eth_dev* dev, std::uint16_t index) {
    (void)on_locked_port(dev, [=](PortState& port, Lifecycle&) { port.queues.tx[index].reset(); });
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
