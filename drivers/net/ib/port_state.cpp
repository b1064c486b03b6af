#include "port_state.hpp"

#include <bit>

#include "log.hpp"

namespace ibpmd::driver {

// One QP receives for all queues, in buffers of the first queue's pool.
void PortState::begin_run(const RunConfig& config) {
  constexpr std::uint32_t kMostEntries = 8192;
  RxQueue& owner = *queues.rx.front();
  const auto rx = std::span{queues.rx}.first(config.rx_queues);
  std::uint32_t descriptors = 0;
  for (const auto& queue : rx) {
    if (queue->pool == owner.pool) descriptors += queue->descriptors;
  }
  owner.buffers.reset(new (Node{node}) RxBuffers{
      node, owner.pool, std::clamp(std::bit_floor(descriptors), hca::kMaxBatch, kMostEntries),
      config.mbufs_per_entry});
  run = config;

  const std::uint32_t most_lent = std::max(owner.buffers->entries() / 4, hca::kMaxBatch);
  for (const auto& queue : rx) {
    const bool borrows = queue->pool != owner.pool;
    queue->source = owner.buffers.get();
    queue->simd = run.simd;
    queue->rings.most_waiting =
        std::min<std::uint32_t>(queue->descriptors, borrows ? most_lent : UINT32_MAX);
  }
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

  const std::unique_ptr<RxBuffers> buffers = std::move(queues.rx.front()->buffers);
  for (const auto& queue : rx_queues()) {
    snapshot.counted.service[Stat::kRxFlushed].add(queue->flush());
    buffers->push_all(queue->rings.fill.get());
    queue->source = nullptr;
  }
  for (rte_mbuf* mbuf : buffers->pop(buffers->spare())) dispose(mbuf);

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
  std::uint64_t count = run.rx_queues != 0 ? queues.rx.front()->buffers->total() : 0;
  for (const auto& queue : tx_queues()) count += queue->sent.segments();
  return count;
}

}  // namespace ibpmd::driver
