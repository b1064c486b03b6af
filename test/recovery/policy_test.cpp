// The recovery policy and the watchdog, on a clock that the test sets.
#include <gtest/gtest.h>

#include <algorithm>

#include "control/recovery.hpp"
#include "control/watchdog.hpp"

namespace ibpmd::driver {
namespace {

using namespace std::chrono_literals;
using enum Recovery::Event;
using enum Watchdog::Verdict;
using Story = std::vector<Recovery::Event>;

const Error kAway{ENODEV, "no such device"};

class Policy : public testing::Test {
 protected:
  Recovery make(unsigned reset_limit) {
    return {60s, reset_limit, [this](Recovery::Event event, std::string_view why) {
              story.push_back(event);
              last_reason = why;
            }};
  }

  void pass(Duration time) { recovery.poll(now += time); }

  Duration delay_after_fault() {
    recovery.on_fault("fatal", now);
    return recovery.next_attempt() - now;
  }

  Instant now = Instant{} + 1h;
  Story story;
  std::string last_reason;
  Recovery recovery = make(8);
};

TEST_F(Policy, FaultsDuringARecoveryBelongToIt) {
  recovery.on_restored();
  recovery.on_fault("first", now);
  recovery.on_fault("second", now);
  EXPECT_TRUE(recovery.is_under_way());
  recovery.on_restored();
  recovery.on_restored();
  pass(1h);
  EXPECT_EQ(story, (Story{kRecovering, kRecovered}));
}

TEST_F(Policy, QuickFaultsBackOffAndTheNinthEndsInFailure) {
  for (const Duration delay : {0ms, 0ms, 0ms, 100ms, 200ms, 400ms, 800ms, 1600ms}) {
    EXPECT_EQ(delay_after_fault(), delay);
    recovery.on_restored();
    pass(29s);
  }
  story.clear();
  EXPECT_EQ(delay_after_fault(), 60s);
  EXPECT_EQ(story, (Story{kRecovering, kFailed}));
  EXPECT_EQ(last_reason, "9 faults came in quick succession");
}

TEST_F(Policy, AnAttemptThatAFaultSpoiledDoesNotShortenTheBackOff) {
  for (int fault = 0; fault < 5; ++fault) recovery.on_fault("fatal", now);
  recovery.on_attempt_failed({EIO, "cannot create a queue pair"}, now);
  EXPECT_EQ(recovery.next_attempt() - now, 200ms);
}

TEST_F(Policy, RareFaultsNeverAddUp) {
  for (int fault = 0; fault < 100; ++fault, pass(30s)) {
    EXPECT_EQ(delay_after_fault(), 0s);
    recovery.on_restored();
  }
  EXPECT_EQ(std::ranges::count(story, kFailed), 0);
}

TEST_F(Policy, WithoutAResetLimitThereIsNoDelay) {
  Recovery unlimited = make(0);
  for (int fault = 0; fault < 100; ++fault) unlimited.on_fault("fatal", now);
  EXPECT_EQ(unlimited.next_attempt(), now);
  EXPECT_EQ(story, Story{kRecovering});
}

TEST_F(Policy, LookingForTheDeviceAddsLittleToItsAbsence) {
  const Instant fault = now;
  recovery.on_fault("fatal", now);
  while (now < fault + 10s) {
    recovery.on_attempt_failed(kAway, now);
    const Duration pause = recovery.next_attempt() - now;
    ASSERT_GE(pause, 1ms);
    ASSERT_LE(pause, std::min<Duration>(1ms + (now - fault) / 8, 250ms));
    now += pause;
  }
}

TEST_F(Policy, ADeviceThatStaysAwayIsRemovedOnceAndMayReturn) {
  recovery.on_fault("fatal", now);
  recovery.on_attempt_failed(kAway, now);
  pass(59s);
  EXPECT_FALSE(recovery.has_failed());
  pass(1s);
  pass(1h);
  EXPECT_TRUE(recovery.is_removed());
  recovery.on_restored();
  EXPECT_FALSE(recovery.is_removed());
  EXPECT_EQ(story, (Story{kRecovering, kFailed, kRemoved, kRecovering, kRecovered}));
}

TEST_F(Policy, APauseOfTheProcessDoesNotUseUpTheTimeToRecover) {
  recovery.on_fault("fatal", now);
  recovery.on_pause(1h);
  pass(1h + 59s);
  EXPECT_FALSE(recovery.has_failed());
  pass(1s);
  EXPECT_TRUE(recovery.has_failed());
}

TEST_F(Policy, ADeviceThatIsThereButUselessIsNotRemovedUntilItGoes) {
  recovery.on_fault("fatal", now);
  recovery.on_attempt_failed({EBUSY, "cannot create a queue pair"}, now);
  pass(60s);
  EXPECT_EQ(story, (Story{kRecovering, kFailed}));
  EXPECT_EQ(last_reason, "cannot create a queue pair");
  recovery.on_attempt_failed(kAway, now);
  pass(1s);
  EXPECT_EQ(story, (Story{kRecovering, kFailed, kRemoved}));
}

TEST_F(Policy, StoppingThePortForgetsAllButTheLatestCauses) {
  for (int fault = 1; fault <= 9; ++fault) recovery.on_fault(std::to_string(fault), now);
  recovery.forget();
  story.clear();
  pass(1h);
  EXPECT_EQ(story, Story{});
  EXPECT_LE(recovery.next_attempt(), now);
  EXPECT_EQ(recovery.causes(), (Recovery::Causes{"9", "8", "7", "6"}));
}

// What works in an adapter, and in the software around it.
struct Health {
  bool sends = true;
  bool receives = true;
  bool polled = true;
  bool traffic = false;
  bool blocked = false;  // The application's send queue is full, and stays so.
};

class Watching : public testing::Test {
 protected:
  // How long the watchdog takes to find a stall. Nothing if it finds none in a minute.
  std::optional<Duration> watch(const Health& health, Duration tick = 1ms) {
    for (const Instant start = now; now < start + 1min; now += tick) {
      seen.polls += health.polled ? 2 : 0;
      seen.refused_bursts += health.blocked ? 1 : 0;
      if (health.sends && seen.service_completed != seen.service_posted) {
        ++seen.service_completed;
        seen.receives += health.receives && health.polled ? 1 : 0;
      }
      seen.receives += health.traffic ? 1 : 0;
      if (!watchdog.is_due(now)) continue;
      const Watchdog::Verdict verdict = watchdog.check(seen, now);
      if (verdict == kStalled) return now - start;
      if (verdict != kSendProbe) continue;
      ++seen.service_posted;
      watchdog.on_probe_sent();
    }
    return std::nullopt;
  }

  Instant now = Instant{} + 1h;
  Watchdog::Observation seen;
  Watchdog watchdog{2s, true};
};

TEST_F(Watching, AStallIsFoundWithinItsPeriod) {
  ASSERT_EQ(watch({.traffic = true}), std::nullopt);
  const auto found = watch({.sends = false, .receives = false});
  ASSERT_TRUE(found);
  EXPECT_GE(*found, 1600ms);
  EXPECT_LE(*found, 2s);
}

TEST_F(Watching, AReceiveQueueThatAloneHasStoppedIsFound) {
  EXPECT_TRUE(watch({.receives = false}));
}

TEST_F(Watching, SendQueuesThatAloneHaveStoppedAreFound) {
  EXPECT_TRUE(watch({.sends = false, .traffic = true, .blocked = true}));
}

TEST_F(Watching, ABusyLinkIsNotEvenProbed) {
  EXPECT_FALSE(watch({.traffic = true}));
  EXPECT_EQ(seen.service_posted, 0);
}

TEST_F(Watching, IdlenessOverloadAndAnAbsentPollerAreNoStall) {
  EXPECT_FALSE(watch({}));
  EXPECT_FALSE(watch({.traffic = true, .blocked = true}));
  EXPECT_FALSE(watch({.polled = false}));
}

TEST_F(Watching, AProcessThatWasSuspendedIsNoStall) {
  EXPECT_FALSE(watch({.sends = false}, 30s));
  EXPECT_FALSE(watch({}));
  EXPECT_FALSE(watch({.sends = false}, 5s));
  EXPECT_FALSE(watch({}));
}

TEST_F(Watching, ALimitedMemberIsJudgedByItsSendsAlone) {
  watchdog = {2s, false};
  EXPECT_FALSE(watch({.receives = false}));
  EXPECT_TRUE(watch({.sends = false, .receives = false, .blocked = true}));
}

TEST_F(Watching, APeriodOfZeroTurnsItOff) {
  watchdog = {0s, true};
  EXPECT_FALSE(watch({.sends = false, .receives = false}));
}

}  // namespace
}  // namespace ibpmd::driver
