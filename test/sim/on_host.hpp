// GoogleTest's assertions, on a host.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>

#include "sim/subnet.hpp"
#include "sim/ud_port.hpp"
#include "support/wait.hpp"

namespace ibpmd::sim::test {

using ibpmd::test::eventually;
using Events = std::vector<ibv_event_type>;

inline std::function<bool()> asserting(std::function<void()> body) {
  return [run = std::move(body)] {
    run();
    return !::testing::Test::HasFailure();
  };
}

inline void on_host(const std::string& host, std::function<void()> body) {
  EXPECT_TRUE(HostProcess(host, asserting(std::move(body))).join()) << "on " << host;
}

// On h1, with its adapters paused.
inline void stepped(const std::function<void()>& body) {
  on_host("h1", [&] {
    ibpmd_sim_pause();
    body();
  });
}

// Runs on both kinds of adapter.
class EitherHca : public ::testing::TestWithParam<std::string> {
 protected:
  [[nodiscard]] static bool is_mlx5() { return GetParam() == "mlx5"; }
  static void up(const std::string& options = "") {
    must("ibpmd-sim up --hca " + GetParam() + " " + options);
  }

  Subnet subnet;
};

#define ON_EITHER_HCA(suite)                                             \
  INSTANTIATE_TEST_SUITE_P(On, suite, ::testing::Values("mlx5", "mlx4"), \
                           [](const auto& hca) { return hca.param; })

}  // namespace ibpmd::sim::test
