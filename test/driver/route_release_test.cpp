// When the queues get new routes, on a clock that the test sets.
#include "fabric/route_release.hpp"

#include <gtest/gtest.h>

namespace ibpmd::driver {
namespace {

using namespace std::chrono_literals;

struct NewRoutes : testing::Test {
  // A step in which the earlier sends have completed, and another is posted.
  bool due_after_busy_step(Duration pause) {
    seen.service_completed = seen.service_posted++;
    return release.is_due(seen, now += pause);
  }

  RouteRelease release;
  RouteRelease::Observation seen;
  Instant now;
};

TEST_F(NewRoutes, WaitForThePacketsThatTheyCouldOvertake) {
  EXPECT_FALSE(due_after_busy_step(1ms));
  seen.service_completed = seen.service_posted;
  seen.drained = false;
  EXPECT_FALSE(release.is_due(seen, now += 1ms));
  seen.drained = true;
  EXPECT_TRUE(release.is_due(seen, now += 1ms));
}

TEST_F(NewRoutes, EachWaitTwentyMillisecondsOfSteadyTraffic) {
  EXPECT_FALSE(due_after_busy_step(0ms));
  for (int route = 0; route < 2; ++route) {
    for (int step = 1; step < 20; ++step) EXPECT_FALSE(due_after_busy_step(1ms));
    EXPECT_TRUE(due_after_busy_step(1ms));
  }
}

TEST_F(NewRoutes, AreNotHeldUpByAFloodThatSendsNothing) {
  seen.drained = false;
  for (int step = 1; step < 20; ++step) EXPECT_FALSE(release.is_due(seen, now += 1ms));
  EXPECT_TRUE(release.is_due(seen, now += 1ms));
}

TEST_F(NewRoutes, OutwaitAServiceThatLostItsCpu) {
  EXPECT_FALSE(due_after_busy_step(1ms));
  EXPECT_FALSE(due_after_busy_step(1s));
}

TEST_F(NewRoutes, OutwaitAnAdapterThatPauses) {
  EXPECT_FALSE(due_after_busy_step(1ms));
  for (int step = 0; step < 1000; ++step) ASSERT_FALSE(release.is_due(seen, now += 1ms));
}

}  // namespace
}  // namespace ibpmd::driver
