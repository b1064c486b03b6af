// The vector check of four mbufs takes just what the scalar check of each does.
#include <gtest/gtest.h>

#include "tx/simple_mbufs.hpp"

namespace ibpmd::test {
namespace {

using driver::SimpleMbufs;

class PlainMbufsUnit : public testing::TestWithParam<bool> {
 protected:
  PlainMbufsUnit() {
    model.pool = &pool;
    model.buf_len = RTE_MBUF_DEFAULT_BUF_SIZE;
    model.data_off = RTE_PKTMBUF_HEADROOM;
    model.refcnt = model.nb_segs = 1;
    model.pkt_len = model.data_len = 64;
    simple.set_model(&model);
  }

  // Among three that are like the model, in each lane.
  bool takes(const rte_mbuf& mbuf) {
    const bool alone = simple.takes(&mbuf);
    for (int lane = 0; lane < 4; ++lane) {
      Four<const rte_mbuf*> four{&model, &model, &model, &model};
      four[lane] = &mbuf;
      U32x4 lengths{};
      EXPECT_EQ(simple.takes_four(four, lengths), alone) << "lane " << lane;
      EXPECT_EQ(lengths[lane], mbuf.data_len);
    }
    return alone;
  }

  rte_mempool pool{};
  rte_mbuf model{};
  SimpleMbufs simple{GetParam()};
};

INSTANTIATE_TEST_SUITE_P(, PlainMbufsUnit, testing::Bool(), [](const auto& no_chains) {
  return no_chains.param ? "no_chains" : "chains";
});

TEST_P(PlainMbufsUnit, TakeNothingWithoutAModel) {
  const SimpleMbufs fresh{GetParam()};
  U32x4 lengths{};
  EXPECT_FALSE(fresh.takes(&model));
  EXPECT_FALSE(fresh.takes_four({&model, &model, &model, &model}, lengths));
}

TEST_P(PlainMbufsUnit, AgreeWhicheverBitDiffers) {
  ASSERT_TRUE(takes(model));
  unsigned declined = 0;
  for (std::size_t bit = 0; bit < 8 * sizeof model; ++bit) {
    // No mbuf lies at a multiple of 2^48.
    if (const std::size_t in_next = bit / 8 - offsetof(rte_mbuf, next); in_next / 2 == 3) continue;
    SCOPED_TRACE(bit);
    rte_mbuf mbuf = model;
    reinterpret_cast<std::uint8_t*>(&mbuf)[bit / 8] ^= 1 << bit % 8;
    declined += takes(mbuf) ? 0 : 1;
  }
  // At least the references, segments, both lengths, the buffer's size and the pool.
  EXPECT_GE(declined, 16 + 16 + 32 + 16 + 16 + 64);
}

TEST_P(PlainMbufsUnit, LookAtNextUnlessPromised) {
  rte_mbuf mbuf = model;
  mbuf.next = &model;
  EXPECT_EQ(takes(mbuf), GetParam());
}

TEST_P(PlainMbufsUnit, TakeOnlyFramesThatCanBeReadWithinTheBuffer) {
  for (const unsigned length : {0, 42, 69, 70, 71, 2000, 2176, 2177, 65535}) {
    const int last = model.buf_len - static_cast<int>(std::max(length, 70U));
    for (const int offset : {0, last - 1, last, last + 1, 65535}) {
      if (offset < 0) continue;
      rte_mbuf mbuf = model;
      mbuf.pkt_len = mbuf.data_len = length;
      mbuf.data_off = offset;
      EXPECT_EQ(takes(mbuf), offset <= last) << length << " bytes at " << offset;
    }
  }
}

}  // namespace
}  // namespace ibpmd::test
