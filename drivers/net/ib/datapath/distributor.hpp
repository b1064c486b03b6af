// The poller's second half: puts datagrams into the rings of the queues that RSS picks.
#pragma once

#include "datapath/queues.hpp"
#include "hca/rings.hpp"
#include "offload/rss.hpp"

namespace ibpmd::driver {

// The datagrams of a batch that go on to the queues, laid out as RSS takes them.
struct Screened {
  void set(std::size_t index, rte_mbuf* mbuf, const std::uint8_t* datagram,
           std::uint32_t length) noexcept {
    mbufs[index] = mbuf;
    datagrams[index] = datagram;
    lengths[index] = length;
  }

  std::array<rte_mbuf*, hca::kMaxBatch> mbufs;
  std::array<const std::uint8_t*, hca::kMaxBatch> datagrams;
  std::array<std::uint32_t, hca::kMaxBatch> lengths;
};

// For one thread at a time.
class Distributor {
 public:
  Distributor(std::span<const std::unique_ptr<ReceiveQueue>> queues, const Rss& rss,
              Counters& counters) noexcept
      : queues_{queues}, rss_{rss}, counters_{counters} {}

  [[nodiscard]] bool has_one_queue() const noexcept { return queues_.size() == 1; }
  [[nodiscard]] bool hashes() const noexcept { return rss_.enabled(); }

  // A full ring loses its own packets, and holds up no other.
  void deliver(Screened& screened, unsigned count) noexcept;

 private:
  void enqueue(std::size_t index, rte_mbuf** mbufs, unsigned count) noexcept;

  const std::span<const std::unique_ptr<ReceiveQueue>> queues_;
  const Rss& rss_;
  Counters& counters_;
  std::array<Rss::Hash, hca::kMaxBatch> hashes_;
};

}  // namespace ibpmd::driver
