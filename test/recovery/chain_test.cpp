// Every shape of mbuf chain, from seeds: each arrives intact or is counted, and the QP lives on.
#include <rte_malloc.h>

#include <random>
#include <set>

#include "recovery/rig.hpp"

namespace ibpmd::test {
namespace {

class ChainMaker {
 public:
  ChainMaker(const Pool& pool, const Pool& other_pool, unsigned seed)
      : pool_{pool}, other_pool_{other_pool}, random_{seed} {}
  ~ChainMaker() {
    for (const auto& [mbuf, bytes] : shared_) {
      EXPECT_TRUE(std::equal(bytes.begin(), bytes.end(), rte_pktmbuf_mtod(mbuf, std::uint8_t*)))
          << "a shared buffer was written to";
      rte_pktmbuf_free(mbuf);
    }
  }

  std::size_t up_to(std::size_t most) { return random_() % (most + 1); }

  // Cuts fall in the headers as often as in the payload, and may coincide.
  rte_mbuf* chain_of(const Frame& frame) {
    std::multiset<std::size_t> ends{frame.size()};
    for (std::size_t cuts = up_to(std::array{0, 2, 6, 40}[up_to(3)]); cuts > 0; --cuts) {
      const std::array places{std::size_t{0}, frame.size(), up_to(frame.size()),
                              up_to(std::min<std::size_t>(frame.size(), 46))};
      ends.insert(places[up_to(3)]);
    }
    rte_mbuf* head = nullptr;
    std::size_t start = 0;
    for (const std::size_t end : ends) {
      rte_mbuf* const next = segment_of(std::span{frame}.subspan(start, end - start));
      start = end;
      if (head == nullptr) {
        head = next;
      } else {
        rte_pktmbuf_chain(head, next);
      }
    }
    return head;
  }

  void make_lengths_disagree(rte_mbuf* chain) {
    rte_mbuf* segment = chain;
    for (std::size_t skip = up_to(chain->nb_segs - 1); skip > 0; --skip) segment = segment->next;
    switch (up_to(5)) {
      case 0:
        chain->pkt_len += 1 + up_to(100'000);
        break;
      case 1:
        chain->pkt_len = up_to(chain->pkt_len - 1);
        break;
      case 2:
        chain->nb_segs += 1 + up_to(300);
        break;
      case 3:
        chain->nb_segs = up_to(chain->nb_segs - 1);
        break;
      case 4:
        segment->data_len += 1 + up_to(60'000);
        break;
      default:
        chain->pkt_len += segment->buf_len + 1;
        segment->data_len += segment->buf_len + 1;
    }
  }

  static inline std::atomic<int> external_buffers{0};

 private:
  rte_mbuf* segment_of(std::span<const std::uint8_t> bytes) {
    switch (up_to(7)) {
      case 0:
        return other_pool_.mbuf(bytes);
      case 1: {
        shared_.emplace_back(pool_.mbuf(bytes), Frame{bytes.begin(), bytes.end()});
        return rte_pktmbuf_clone(shared_.back().first, other_pool_.get());
      }
      case 2:
        return external(bytes, std::malloc(kExternalSize), std::free);
      case 3:
        return external(bytes, rte_malloc(nullptr, kExternalSize, 0), rte_free);
      default:
        return pool_.mbuf(bytes);
    }
  }

  rte_mbuf* external(std::span<const std::uint8_t> bytes, void* buffer, void (*release)(void*)) {
    std::uint16_t size = kExternalSize;
    const auto on_free = [](void* start, void* function) {
      reinterpret_cast<void (*)(void*)>(function)(start);
      --external_buffers;
    };
    ++external_buffers;
    auto* const shared = rte_pktmbuf_ext_shinfo_init_helper(buffer, &size, on_free,
                                                            reinterpret_cast<void*>(release));
    rte_mbuf* const mbuf = rte_pktmbuf_alloc(pool_.get());
    rte_pktmbuf_attach_extbuf(mbuf, buffer, RTE_BAD_IOVA, size, shared);
    std::ranges::copy(bytes, rte_pktmbuf_append(mbuf, bytes.size()));
    return mbuf;
  }

  static constexpr std::uint16_t kExternalSize = 2176;

  const Pool& pool_;
  const Pool& other_pool_;
  std::mt19937 random_;
  std::vector<std::pair<rte_mbuf*, Frame>> shared_;
};

class Chains : public Rig {
 protected:
  static constexpr std::uint32_t kInRound = 24;

  void TearDown() override {
    if (port) port->close();
    other_pool.reset();
    Rig::TearDown();
    EXPECT_EQ(ChainMaker::external_buffers, 0);
  }

  std::unique_ptr<Pool> other_pool;
};

TEST_P(Chains, EveryShapeArrivesIntactOrIsCounted) {
  other_pool = std::make_unique<Pool>();
  bring_up();
  for (unsigned seed = 1; seed <= 150; ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    ChainMaker maker{*pool, *other_pool, seed};
    const std::uint64_t errors_before = port->stats().oerrors;
    std::vector<rte_mbuf*> burst;
    std::vector<std::uint32_t> sound;
    for (std::uint32_t number = 0; number < kInRound; ++number) {
      const std::size_t flaw = number + 1 == kInRound ? 9 : maker.up_to(9);
      Frame frame = udp_frame(kOutward, number, maker.up_to(maker.up_to(1) != 0 ? 200 : 2048));
      if (flaw == 0) frame.resize(maker.up_to(RTE_ETHER_HDR_LEN + 19));
      burst.push_back(flaw == 1 ? pool->mbuf(udp_frame(kOutward, number, 2059 + maker.up_to(9000)))
                                : maker.chain_of(frame));
      if (flaw == 2) maker.make_lengths_disagree(burst.back());
      if (flaw > 2) sound.push_back(number);
    }
    port->send(burst);

    std::vector<std::uint32_t> arrived;
    for (const Frame& frame : peer->receive_udp(sound.size())) {
      arrived.push_back(intact_sequence(frame).value_or(UINT32_MAX));
    }
    ASSERT_EQ(arrived, sound);
    ASSERT_EQ(port->stats().oerrors - errors_before, kInRound - sound.size()) << port->describe();
    rte_eth_tx_done_cleanup(port->id(), 0, 0);
  }
  EXPECT_EQ(port->xstat("ib_resets"), 0);
  EXPECT_GT(port->xstat("tx_copied"), 0);
  EXPECT_LT(port->xstat("tx_copied"), port->stats().opackets / 4 * 3);
}

TEST_P(Chains, EveryShapeComesHomeFromADeadAdapter) {
  other_pool = std::make_unique<Pool>();
  bring_up("reset_limit=0");
  for (unsigned seed = 1; seed <= 5; ++seed) {
    ChainMaker maker{*pool, *other_pool, seed};
    ibpmd_sim_pause();
    for (std::uint32_t number = 0; number < 4 * kInRound; ++number) {
      rte_mbuf* chain = maker.chain_of(udp_frame(kOutward, number, kLongFrame));
      // A second reference to every segment, as a sender that may retransmit keeps.
      rte_pktmbuf_refcnt_update(chain, 1);
      std::array twice{chain, chain};
      port->send(twice);
    }
    EXPECT_GT(other_pool->in_use(), 0);
    inject("fatal keep-link 0");
    ibpmd_sim_resume();
    ASSERT_TRUE(events->await("recovered", seed));
    expect_traffic_both_ways();  // The queue's next call frees them.
    EXPECT_TRUE(other_pool->all_home()) << "seed " << seed;
  }
}

IBPMD_IN_EITHER_MODE(Chains);

}  // namespace
}  // namespace ibpmd::test
