#include <gtest/gtest.h>

#include "ibpmd/base/backoff.hpp"
#include "ibpmd/base/bytes.hpp"
#include "ibpmd/base/timers.hpp"

namespace ibpmd {
namespace {

using namespace std::chrono_literals;

TEST(Bytes, NumbersAreBigEndianAtAnyAlignment) {
  Bytes bytes(5);
  store_be<std::uint32_t>(&bytes[1], 0x01020304);
  EXPECT_EQ(bytes, (Bytes{0, 1, 2, 3, 4}));
  EXPECT_EQ(load_be<std::uint16_t>(&bytes[3]), 0x0304);
}

TEST(Backoff, DoublesUpToItsLimitWithoutOverflow) {
  EXPECT_EQ(backoff(100ms, 1s, 0), 100ms);
  EXPECT_EQ(backoff(100ms, 1s, 3), 800ms);
  EXPECT_EQ(backoff(100ms, 1s, 4000), 1s);
}

TEST(Jitter, NeighbouringSeedsSpreadOverTheWholeRange) {
  Duration least = 1h;
  Duration most = 0s;
  for (std::uint64_t seed = 0; seed < 1000; ++seed) {
    const Duration delay = Jitter{seed}.around(1s);
    least = std::min(least, delay);
    most = std::max(most, delay);
  }
  EXPECT_TRUE(least >= 750ms && least < 760ms);
  EXPECT_TRUE(most > 1240ms && most < 1250ms);
}

TEST(Timers, AKeyExpiresOnceAtItsLastDeadline) {
  Timers<int> timers;
  const Instant start{};
  timers.set(1, start + 1s);
  timers.set(2, start + 2s);
  timers.set(1, start + 3s);
  EXPECT_EQ(timers.take_expired(start + 1s), std::nullopt);
  EXPECT_EQ(timers.take_expired(start + 5s), 2);
  EXPECT_EQ(timers.take_expired(start + 5s), 1);
  EXPECT_EQ(timers.next_deadline(), kNever);
}

}  // namespace
}  // namespace ibpmd
