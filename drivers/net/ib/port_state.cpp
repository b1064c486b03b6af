#include "port_state.hpp"

#include <bit>

#include "log.hpp"

namespace ibpmd::driver {
namespace {

// A QP's buffers come from the pool of the first queue whose own it is, and are as many as the
// descriptors of all such queues with that pool.
std::unique_ptr<RxBuffers> take_buffers(const PortState& port, const RunConfig& config,
                                        std::size_t qp) {
  constexpr std::uint32_t kMostEntries = 8192;
  rte_mempool* const pool = port.queues.rx[qp]->pool;
  std::uint32_t descriptors = 0;
  for (std::size_t index = qp; index < config.rx_queues; index += config.rx_qps) {
    const RxQueue& queue = *port.queues.rx[index];
    if (queue.pool == pool) descriptors += queue.descriptors;
  }
  const unsigned mbufs = config.scatter ? mbufs_to_hold(config.longest_completion, pool) : 1;
  return std::unique_ptr<RxBuffers>{new (Node{port.node}) RxBuffers{
      port.node, pool, std::clamp(std::bit_floor(descriptors), hca::kMaxBatch, kMostEntries),
      std::min(mbufs, hca::kMaxReceiveSges - 1)}};
}

// From pools that stay half full even so.
void take_extra_buffers(std::span<const std::unique_ptr<RxBuffers>> all) {
  std::map<const rte_mempool*, std::uint32_t> taken;
  for (const auto& buffers : all) taken[buffers->pool()] += buffers->total();
  for (const auto& buffers : all) {
    if (buffers->pool()->size >= 2 * taken[buffers->pool()]) buffers->take_extra();
  }
}

void connect_lanes(const PortState& port, const RxQueue& queue) {
  for (std::size_t qp = 0; qp < port.rx_buffers.size(); ++qp) {
    RxLane& lane = *queue.lane(qp);
    lane.source = port.rx_buffers[qp].get();
    if (queue.pool == lane.source->pool()) continue;
    lane.most_waiting =
        std::min(lane.most_waiting, std::max(lane.source->entries() / 4, hca::kMaxBatch));
  }
}

}  // namespace

void PortState::begin_run(const RunConfig& config) {
  try {
    rx_buffers.reserve(config.rx_qps);
    for (std::size_t qp = 0; qp < config.rx_qps; ++qp)
      rx_buffers.push_back(take_buffers(*this, config, qp));
    take_extra_buffers(rx_buffers);
    for (std::size_t index = 0; index < config.rx_queues; ++index) {
      RxQueue& queue = *queues.rx[index];
      queue.simd = config.simd;
      queue.inbox.pending = queue.short_qps = queue.unfinished = 0;
      queue.make_lanes(node, config.rx_qps, config.scatter);
      connect_lanes(*this, queue);
    }
  } catch (...) {
    for (const auto& buffers : std::exchange(rx_buffers, {})) {
      for (rte_mbuf* mbuf : buffers->pop(buffers->spare())) rte_mbuf_raw_free(mbuf);
    }
    throw;
  }
  run = config;
  snapshot[Gauge::kRxQps].set(run.rx_qps);
}

void PortState::end_run(bool adapter_has_mbufs) noexcept {
  if (quarantine && !adapter_has_mbufs) std::exchange(quarantine, nullptr)->release();
  if (run.rx_queues == 0) return;
  try {
    if (adapter_has_mbufs) quarantine = std::make_unique<Quarantine>();
  } catch (...) {
    log(Level::kWarning, name, "the adapter keeps its mbufs: {}", current_error().message);
  }
  const auto dispose = [&](rte_mbuf* chain) {
    if (quarantine) return quarantine->add(chain);
    while (!adapter_has_mbufs && chain != nullptr) {
      rte_pktmbuf_free_seg(std::exchange(chain, chain->next));
    }
  };

  for (const auto& queue : rx_queues())
    snapshot.counted.service[Stat::kRxFlushed].add(queue->flush());
  for (std::size_t qp = 0; qp < rx_buffers.size(); ++qp) {
    RxBuffers& buffers = *rx_buffers[qp];
    for (const auto& queue : rx_queues()) buffers.push_all(queue->lane(qp)->fill.get());
    for (rte_mbuf* mbuf : buffers.pop(buffers.spare())) dispose(mbuf);
  }
  rx_buffers.clear();

  for (const auto& queue : tx_queues()) {
    queue->sent.give_up(dispose);
    queue->discard_waiting();
    for (ExceptionRing::Record record; queue->exceptions.pop(record);) {
      if (!record.is_question()) queue->counters[Stat::kTxFlushed].add();
    }
  }
  run.rx_queues = run.tx_queues = 0;
}

std::uint64_t PortState::mbufs_held() const noexcept {
  std::uint64_t count = 0;
  for (const auto& buffers : rx_buffers) count += buffers->total();
  for (const auto& queue : tx_queues()) count += queue->sent.segments();
  return count;
}

}  // namespace ibpmd::driver
