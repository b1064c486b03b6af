// Every command, umad call and allocation of probe, start and recovery fails in turn.
#include <fmt/core.h>

#include "recovery/allocation_faults.hpp"
#include "recovery/rig.hpp"

namespace ibpmd::test {
namespace {

// Failures that nothing may hide: those that a retry or a fallback makes good are not among them.
constexpr unsigned kFewestInProbe = 4, kFewestInStart = 15;

// As in "cannot create a queue pair: Device or resource busy".
testing::AssertionResult names_step_and_cause() {
  const std::string text = Log::text();
  const std::size_t cause = text.find(": Device or resource busy");
  const std::size_t step = text.rfind("cannot ", cause);
  if (cause != text.npos && step != text.npos && text.find('\n', step) > cause) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "the log says only: " << text;
}

bool blames_memory() { return Log::has("memory") || Log::has("allocate"); }

class Unwinding : public Rig {
 protected:
  static PortOptions small() {
    PortOptions port_options = options();
    port_options.rx_descriptors = port_options.tx_descriptors = 64;
    return port_options;
  }

  // Runs `attempt` with the Nth command failing. False if it makes fewer commands than that.
  static bool with_failing_command(unsigned nth, const std::function<void()>& attempt) {
    Log::clear();
    inject(fmt::format("fail-command {}", nth));
    const std::uint64_t before = counters_of().commands;
    attempt();
    const bool reached = counters_of().commands - before >= nth;
    inject("fail-command 0");
    return reached;
  }

  bool try_probe() {
    try {
      port = std::make_unique<Port>(devargs());
    } catch (const std::runtime_error&) {
      return false;
    }
    return true;
  }

  // Stopping a port may have it close the device and open it again, in the background.
  static testing::AssertionResult settles_at(const Holdings& expected) {
    // `expected` may have been counted while the port had a file of sysfs open.
    const auto has_settled = [&] {
      Holdings now = holdings();
      now["descriptors"] = std::max(now["descriptors"], expected.at("descriptors"));
      return now == expected;
    };
    if (eventually(has_settled, 10s)) return testing::AssertionSuccess();
    return testing::AssertionFailure() << testing::PrintToString(holdings()) << " instead of "
                                       << testing::PrintToString(expected);
  }
};

TEST_P(Unwinding, EachCommandOfProbeFailsInTurn) {
  const Holdings nothing = holdings();
  unsigned refusals = 0;
  bool probed = false;
  for (unsigned nth = 1; with_failing_command(nth, [&] { probed = try_probe(); }); ++nth) {
    SCOPED_TRACE(nth);
    refusals += !probed;
    EXPECT_TRUE(probed || names_step_and_cause());
    port.reset();
    ASSERT_TRUE(settles_at(nothing));
    ASSERT_TRUE(try_probe());
    port.reset();
  }
  EXPECT_TRUE(probed);
  EXPECT_GE(refusals, kFewestInProbe);
}

TEST_P(Unwinding, EachCommandOfStartFailsInTurnAndTheSameWayTwice) {
  bring_up("", small());
  port->stop();
  const Holdings stopped = holdings();
  unsigned refusals = 0;
  int error = 0;
  const auto start = [&] {
    EXPECT_LT(time_of([&] { error = rte_eth_dev_start(port->id()); }), kStatedDeadline);
  };
  for (unsigned nth = 1; with_failing_command(nth, start); ++nth) {
    SCOPED_TRACE(nth);
    if (error != 0) {
      ++refusals;
      EXPECT_TRUE(names_step_and_cause());
      ASSERT_TRUE(settles_at(stopped));
      ASSERT_EQ(pool->in_use(), 0);
      const std::pair first{error, Log::text()};
      // The regular query goes by the clock, so only some starts have one.
      const bool may_be_chance = Log::has("cannot query the port");
      with_failing_command(nth, start);
      if (!may_be_chance) {
        EXPECT_EQ(first, std::pair(error, Log::text()));
      }
      port->start();
    }
    port->wait_link();
    port->stop();
    ASSERT_TRUE(settles_at(stopped));
  }
  EXPECT_GE(refusals, kFewestInStart);
  expect_traffic_both_ways();
}

TEST_P(Unwinding, EachCommandOfStopFailsInTurn) {
  bring_up("", small());
  unsigned nth = 1;
  // Broadcast, 224.0.0.1 and ff02::1 each add a command, and two are joined after the link is up.
  const auto has_joined_all = [] {
    return eventually([] { return counters_of().attachments >= 3; });
  };
  for (; has_joined_all() && with_failing_command(nth, [&] { port->stop(); }); ++nth) {
    ASSERT_TRUE(pool->all_home()) << nth;
    port->start();
    port->wait_link();
  }
  EXPECT_GE(nth, kFewestInStart);
}

TEST_P(Unwinding, EachCommandOfRecoveryFailsInTurn) {
  bring_up("reset_limit=0", small());
  const auto recover = [&] {
    events->clear();
    inject("cq-overrun");
    EXPECT_TRUE(events->await("recovered"));
  };
  unsigned setbacks = 0;
  for (unsigned nth = 1; with_failing_command(nth, recover) && !HasFailure(); ++nth) {
    SCOPED_TRACE(nth);
    if (Log::has("not recovered yet")) {
      ++setbacks;
      EXPECT_TRUE(names_step_and_cause());
    }
    ASSERT_TRUE(eventually([&] { return is_well(); }));
    EXPECT_EQ(events->count("failed"), 0);
    EXPECT_EQ(counters_of().contexts, 1);
  }
  EXPECT_GE(setbacks, kFewestInProbe + kFewestInStart);
  expect_traffic_both_ways();
}

TEST_P(Unwinding, TooSmallAPoolFailsAlikeEachTimeAndHarmsNothing) {
  bring_up();
  port->stop();
  const Pool little{{.mbufs = 255}};
  port->configure(little, options());
  for (unsigned attempt = 0; attempt < 3; ++attempt) {
    Log::clear();
    EXPECT_EQ(rte_eth_dev_start(port->id()), -ENOMEM);
    EXPECT_TRUE(Log::has("cannot spare 512 mbufs"));
    EXPECT_EQ(counters_of().qps, 0);
    EXPECT_TRUE(little.all_home());
  }
  port->configure(*pool, options());
  port->start();
  expect_traffic_both_ways();
}

IBPMD_IN_EITHER_MODE(Unwinding);

using OutOfMemory = Unwinding;

TEST_P(OutOfMemory, EachAllocationOfProbeFailsInTurn) {
  const Holdings nothing = holdings();
  for (AllocationFaults faults;;) {
    Log::clear();
    faults.arm();
    const bool probed = try_probe();
    if (!faults.disarm()) {
      EXPECT_TRUE(probed);
      EXPECT_GE(faults.failures(), 2);
      break;
    }
    EXPECT_TRUE(probed || blames_memory()) << Log::text();
    port.reset();
    ASSERT_TRUE(settles_at(nothing)) << Log::text();
  }
}

TEST_P(OutOfMemory, EachAllocationOfStartFailsInTurn) {
  port = std::make_unique<Port>(devargs("reset_limit=0"));
  port->configure(*pool, small());
  const Holdings stopped = holdings();
  AllocationFaults faults;
  for (bool struck = true; struck;) {
    Log::clear();
    faults.arm();
    const int error = rte_eth_dev_start(port->id());
    struck = faults.disarm();
    if (error != 0) {
      EXPECT_TRUE(struck && blames_memory()) << Log::text();
    } else {
      ASSERT_TRUE(eventually([&] { return is_well(); }, 10s)) << Log::text();
      port->stop();
    }
    ASSERT_TRUE(settles_at(stopped)) << Log::text();
    ASSERT_EQ(pool->in_use(), 0);
  }
  EXPECT_GE(faults.failures(), 6);
  port->start();
  peer = std::make_unique<Port>(peer_devargs(), *peer_pool);
  expect_traffic_both_ways();
}

TEST_P(OutOfMemory, EachAllocationOfRecoveryFailsInTurn) {
  port = std::make_unique<Port>(devargs("reset_limit=0"), *pool, small());
  events = std::make_unique<Events>(port->id());
  AllocationFaults faults;
  for (bool struck = true; struck;) {
    Log::clear();
    events->clear();
    faults.arm();
    inject("cq-overrun");
    const bool recovered = eventually([&] { return events->count("recovered") != 0; }, 10s);
    struck = faults.disarm();
    ASSERT_TRUE(recovered);
    ASSERT_TRUE(eventually([&] { return is_well(); }, 10s));
  }
  EXPECT_GE(faults.failures(), 6);
  peer = std::make_unique<Port>(peer_devargs(), *peer_pool);
  expect_traffic_both_ways();
}

IBPMD_IN_ONE_MODE(OutOfMemory);

}  // namespace
}  // namespace ibpmd::test
