// A port that suffers faults, and a healthy peer on the host's second adapter.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <functional>
#include <memory>
#include <utility>

#include "ibpmd/sim/control.h"
#include "rte_pmd_ib.h"
#include "support/port.hpp"
#include "support/subnet.hpp"

namespace ibpmd::test {

using namespace std::chrono_literals;

inline const Flow kOutward{.from = "10.0.0.1", .to = "10.0.0.2"};
inline const Flow kInward{.from = "10.0.0.2", .to = "10.0.0.1"};
// Too long to be sent inline, so the adapter reads the mbuf.
inline constexpr std::size_t kLongFrame = 1000;
// What the manual promises for stop and close together, with the default command_ms.
inline constexpr Duration kStatedDeadline = 5s;

// The subnet that a rig needs, with adapters of that kind: "mlx5" or "mlx4".
Setup rig_setup(const std::string& hca);
std::string subject_device();
std::string peer_device();
std::string peer_devargs();

// Takes the words of `ibpmd-sim fault` that follow the target.
void inject(const std::string& fault, const std::string& device = subject_device());
ibpmd_sim_counters counters_of(const std::string& device = subject_device());
ibpmd_sim_counters process_counters();
rte_pmd_ib_info info_of(const Port& port);

template <class Work>
Duration time_of(Work work) {
  const Instant start = Clock::now();
  work();
  return Clock::now() - start;
}

// What the process holds on the adapters, in DPDK's heap, and as descriptors and threads.
using Holdings = std::map<std::string, std::uint64_t>;
Holdings holdings();

// Takes DPDK's log while it lives, and prints the end of it if the test has failed.
class Log {
 public:
  Log();
  Log(const Log&) = delete;
  ~Log();
  [[nodiscard]] static std::string text();
  [[nodiscard]] static bool has(std::string_view words);
  static void clear();
};

// The ethdev events of one port, as words: recovering, recovered, failed, removed, link.
class Events {
 public:
  using Reaction = std::function<void(const std::string& event)>;

  explicit Events(std::uint16_t port_id);
  Events(const Events&) = delete;
  ~Events();

  // It runs in the callback, before the event is counted.
  void react(Reaction reaction);
  [[nodiscard]] std::size_t count(const std::string& event) const;
  [[nodiscard]] bool await(const std::string& event, std::size_t times = 1) const;
  // Without the link events.
  [[nodiscard]] Words story() const;
  void clear();

 private:
  std::uint16_t port_id_;
};

struct Mode {
  std::string path;
  std::string poller;
};
inline void PrintTo(const Mode& mode, std::ostream* out) {
  *out << mode.path << '_' << mode.poller;
}

// Runs a port's two services as a service lcore does, but leaves the CPU between rounds.
class ServiceRunner {
 public:
  explicit ServiceRunner(const std::string& port_name);
  ServiceRunner(const ServiceRunner&) = delete;

 private:
  std::jthread thread_;
};

// Whatever a test does, it must leave no mbuf, resource or fault behind.
class Rig : public testing::TestWithParam<Mode> {
 protected:
  void SetUp() override;
  void TearDown() override;

  [[nodiscard]] static std::string devargs(const std::string& more = "");
  // With link and removal events.
  [[nodiscard]] static PortOptions options();
  // Starts both ports, which have then resolved each other.
  void bring_up(const std::string& more_devargs = "", const PortOptions& port_options = options());

  // For a test that has started `port` itself.
  void start_peer();

  [[nodiscard]] bool reaches(rte_pmd_ib_state state) const;
  // Running, with the link up.
  [[nodiscard]] bool is_well() const;
  void expect_traffic_both_ways();

  Log log;
  std::unique_ptr<Pool> pool, peer_pool;
  std::unique_ptr<Port> port, peer;
  std::unique_ptr<Events> events;

 private:
  std::unique_ptr<ServiceRunner> services_;
  Holdings before_;
  std::uint64_t violations_before_ = 0;
};

// Quick tests run in every mode, and slow ones on each path and with each poller once.
#define IBPMD_IN_EVERY_MODE(suite)                                                              \
  IBPMD_IN_EITHER_MODE(suite);                                                                  \
  INSTANTIATE_TEST_SUITE_P(Other, suite,                                                        \
                           testing::Values(Mode{"direct", "service"}, Mode{"verbs", "inline"}), \
                           testing::PrintToStringParamName())
#define IBPMD_IN_EITHER_MODE(suite)                                                             \
  INSTANTIATE_TEST_SUITE_P(Either, suite,                                                       \
                           testing::Values(Mode{"direct", "inline"}, Mode{"verbs", "service"}), \
                           testing::PrintToStringParamName())
#define IBPMD_IN_ONE_MODE(suite)                                                  \
  INSTANTIATE_TEST_SUITE_P(One, suite, testing::Values(Mode{"direct", "inline"}), \
                           testing::PrintToStringParamName())

}  // namespace ibpmd::test
