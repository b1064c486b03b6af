// The poller's second half: puts datagrams into the rings of the queues that RSS picks.
#pragma once

#include "hca/rings.hpp"
#include "queues.hpp"
#include "rx/rss.hpp"

namespace ibpmd::driver {

// Sorts up to a batch of datagrams by queue, so that each ring is written once. For one thread at
// a time.
class Dispatcher {
 public:
  Dispatcher(std::span<const std::unique_ptr<RxQueue>> queues, const Rss& rss, Counters& counters,
             Simd simd) noexcept
      : queues_{queues}, rss_{rss}, counters_{counters}, simd_{simd} {}

  [[nodiscard]] bool has_one_queue() const noexcept { return queues_.size() == 1; }
  [[nodiscard]] const Rss& rss() const noexcept { return rss_; }

  // `contiguous` is how much of the completion's length is in the first mbuf.
  void add(rte_mbuf* mbuf, const std::uint8_t* datagram, std::uint32_t contiguous,
           const hca::Completion& completion) noexcept {
    const Rss::Hash hash =
        rss_.enabled() ? rss_.hash(datagram, contiguous - kGrhSize) : Rss::Hash{};
    queue_of_each_[count_] = rss_.queue_of(hash);
    descs_[count_++] = RxDescriptor::of(mbuf, completion, hash);
  }

  // Four datagrams without a GRH, which have these hashes.
  [[gnu::always_inline]] void add_four(rte_mbuf* const* mbufs,
                                       const hca::FourCompletions& completions,
                                       U32x4 hashes) noexcept {
    static_assert(offsetof(RxDescriptor, hash) == 8 && offsetof(RxDescriptor, status) == 12);
    const std::size_t count = std::exchange(count_, count_ + 4);
    RxDescriptor* const descs = &descs_[count];
    const Rss& rss = rss_;
#pragma GCC unroll 4
    for (int lane = 0; lane < 4; ++lane)
      queue_of_each_[count + lane] = rss.queue_of({hashes[lane], 1});
    const U32x4 status = completions.lengths | completions.slids << RxDescriptor::kSlidShift |
                         kEach<RxDescriptor::kHashed>;
    const auto add_two = [&](std::size_t first, U32x4 details) {
      const auto left = load<U64x2>(mbufs + first);
      const auto right = std::bit_cast<U64x2>(details);
      store(descs + first, shuffle<0, 2>(left, right));
      store(descs + first + 1, shuffle<1, 3>(left, right));
    };
    add_two(0, shuffle<0, 4, 1, 5>(hashes, status));
    add_two(2, shuffle<2, 6, 3, 7>(hashes, status));
  }

  // Hands over what was added. A full ring loses its own packets, and holds up no other.
  void deliver() noexcept;

 private:
  void enqueue(const RxQueue& queue, std::uint64_t packets) noexcept;
  void lose(std::uint64_t packets, Stat reason) noexcept;

  const std::span<const std::unique_ptr<RxQueue>> queues_;
  const Rss& rss_;
  Counters& counters_;
  const Simd simd_;
  std::size_t count_ = 0;
  alignas(64) std::array<std::uint8_t, hca::kMaxBatch> queue_of_each_{};
  std::array<RxDescriptor, hca::kMaxBatch> descs_{};
};

}  // namespace ibpmd::driver
