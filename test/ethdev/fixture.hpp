// Two net_ib ports on one host, which the tests here send between.
#pragma once

#include <gtest/gtest.h>
#include <rte_ethdev.h>

#include <algorithm>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ethdev/packets.hpp"
#include "ibpmd/sim/control.h"
#include "rte_pmd_ib.h"
#include "support/port.hpp"

namespace ibpmd::test {

struct FreeMbuf {
  void operator()(rte_mbuf* mbuf) const { rte_pktmbuf_free(mbuf); }
};
using Mbuf = std::unique_ptr<rte_mbuf, FreeMbuf>;

// While one lives, this process's adapters move nothing unless they are stepped.
struct PausedAdapter {
  PausedAdapter() { ibpmd_sim_pause(); }
  PausedAdapter(const PausedAdapter&) = delete;
  PausedAdapter& operator=(const PausedAdapter&) = delete;
  ~PausedAdapter() { ibpmd_sim_resume(); }
};

ibpmd_sim_counters adapter_counters();
rte_pmd_ib_info ib_info(const Port& port);
PortOptions with_rss(std::uint16_t queues, std::uint64_t types = RTE_ETH_RSS_IP | RTE_ETH_RSS_UDP);

// All but the MAC addresses, which do not cross the fabric.
Frame without_macs(const Frame& frame);

// The next IP packet on any queue that is neither ICMPv6 nor IGMP. Throws if none comes.
Mbuf receive_data(const Port& port, std::uint16_t* queue = nullptr);

class PortPair : public testing::Test {
 protected:
  // Starts both, and resolves `receiver` at `sender`.
  void connect(const PortOptions& receiving = {}, const PortOptions& sending = {});
  // Sends `count` numbered frames, and expects them whole and in order on queue 0.
  void expect_traffic(std::uint32_t count = 8, std::size_t size = 1000);
  void TearDown() override;

  virtual std::string more_devargs() const { return ""; }

  Flow flow{.from = "10.0.0.1", .to = "10.0.0.2"};
  const std::uint64_t violations_before = adapter_counters().violations;
  Pool pool{{.mbufs = 8191}};
  std::optional<Port> sender;
  std::optional<Port> receiver;
};

class OnEachPath : public PortPair, public testing::WithParamInterface<const char*> {
 protected:
  std::string more_devargs() const override { return std::string{",path="} + GetParam(); }
};

// NOLINTBEGIN(bugprone-macro-parentheses): the argument names a class.
#define IBPMD_ON_EACH_PATH(Suite)                                       \
  class Suite : public OnEachPath {};                                   \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::Values("direct", "verbs"), \
                           [](const auto& path) { return path.param; })
// NOLINTEND(bugprone-macro-parentheses)

}  // namespace ibpmd::test
