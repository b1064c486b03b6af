// Fatal errors, overruns, stalls and removal, and what the application may do meanwhile.
#include <cstring>
#include <future>

#include "recovery/traffic.hpp"

namespace ibpmd::test {
namespace {

const Words kOneRecovery{"recovering", "recovered"};

bool caused_by(const Port& port, std::string_view words) {
  return std::string{info_of(port).reset_causes[0]}.find(words) != std::string::npos;
}

using Fault = Rig;

TEST_P(Fault, EachKindOfFatalErrorUnderLoadIsOneRecovery) {
  bring_up("reset_limit=0");
  Traffic traffic{*port, *pool, *peer, *peer_pool};
  std::uint64_t resets = 0;
  for (const char* fault : {"fatal", "fatal twice", "fatal silent", "fatal keep-link 0"}) {
    SCOPED_TRACE(fault);
    ASSERT_TRUE(traffic.flows());
    const std::uint32_t qpn = info_of(*port).qpn;
    events->clear();
    inject(fault);
    ASSERT_TRUE(events->await("recovered"));
    ASSERT_TRUE(traffic.flows());
    EXPECT_TRUE(events->await("link", 2));
    EXPECT_EQ(events->story(), kOneRecovery);
    EXPECT_EQ(port->xstat("ib_resets"), ++resets);
    EXPECT_NE(info_of(*port).qpn, qpn);
  }
}

TEST_P(Fault, ACallbackReadsTheLinkAsDownInARecoveryAndUpAfterIt) {
  bring_up("reset_limit=0");
  std::atomic<unsigned> wrong{0};
  events->react([&](const std::string& event) {
    if (event != "link") wrong += port->link_up() != (event == "recovered");
  });
  for (std::size_t round = 1; round <= 5; ++round) {
    inject("remove");
    ASSERT_TRUE(events->await("recovering", round));
    inject("add");
    ASSERT_TRUE(events->await("recovered", round));
  }
  EXPECT_EQ(wrong, 0);
}

TEST_P(Fault, AFatalErrorDuringRecoveryHasStillOneOutcome) {
  bring_up();
  Traffic traffic{*port, *pool, *peer, *peer_pool};
  inject("mad-loss 1");
  inject("fatal keep-link 0");
  ASSERT_TRUE(reaches(RTE_PMD_IB_STATE_REJOINING));
  inject("fatal keep-link 0");
  inject("clear");
  ASSERT_TRUE(events->await("recovered"));
  ASSERT_TRUE(traffic.flows());
  EXPECT_EQ(events->story(), kOneRecovery);
  EXPECT_EQ(port->xstat("ib_resets"), 2);
}

TEST_P(Fault, AfterACqOverrunEveryPostedQueuedAndWaitingMbufComesHome) {
  constexpr unsigned kDescriptors = 1024, kHeld = kDescriptors + kDescriptors / 4;
  constexpr unsigned kUnread = 100, kUnsent = 200, kUnresolved = 3;
  PortOptions deep = options();
  deep.rx_descriptors = kDescriptors;
  bring_up("", deep);
  for (const char* fault : {"cq-overrun", "fatal"}) {
    SCOPED_TRACE(fault);
    events->clear();
    rte_eth_xstats_reset(port->id());
    peer->send(udp_frames(kInward, kUnread));
    ASSERT_TRUE(eventually([&] { return rte_eth_rx_queue_count(port->id(), 0) >= int{kUnread}; }));
    port->send(udp_frames({.from = "10.0.0.1", .to = "10.0.0.99"}, kUnresolved));
    ibpmd_sim_pause();
    port->send(udp_frames(kOutward, kUnsent, kLongFrame));
    ASSERT_TRUE(eventually([&] { return port->xstat("ib_mbufs_held") >= kHeld + kUnsent; }));

    inject(fault);
    ibpmd_sim_resume();
    ASSERT_TRUE(events->await("recovered"));
    EXPECT_EQ(port->receive_udp(kUnread).size(), kUnread);
    EXPECT_EQ(port->xstat("ib_mbufs_quarantined"), 0);
    EXPECT_GE(pool->in_use(), kHeld + kUnsent);
    rte_eth_tx_burst(port->id(), 0, nullptr, 0);
    EXPECT_EQ(pool->in_use(), kHeld);
    expect_traffic_both_ways();
    EXPECT_EQ(events->story(), kOneRecovery);
  }
  port->stop();
  EXPECT_TRUE(pool->all_home());
}

TEST_P(Fault, FullQueuesCannotOverrunACompletionQueue) {
  PortOptions shallow = options();
  shallow.rx_descriptors = shallow.tx_descriptors = 64;
  bring_up("", shallow);
  for (unsigned round = 0; round < 4; ++round) {
    ibpmd_sim_pause();
    // Asking for the mbufs back makes the driver signal every send.
    for (rte_mbuf* mbuf = nullptr; mbuf == nullptr;) {
      mbuf = pool->mbuf(udp_frame(kOutward, round, kLongFrame));
      if (rte_eth_tx_burst(port->id(), 0, &mbuf, 1) == 1) mbuf = nullptr;
      if (round == 0) rte_eth_tx_done_cleanup(port->id(), 0, 0);
      rte_pktmbuf_free(mbuf);
    }
    peer->send(udp_frames(kInward, 4 * 64));
    while (ibpmd_sim_step() != 0) continue;
    ibpmd_sim_resume();
    expect_traffic_both_ways();
  }
  EXPECT_EQ(port->xstat("ib_resets"), 0);
}

// Holds a thread inside rte_eth_tx_burst, in the callback that frees an external buffer.
class StuckBurst {
 public:
  StuckBurst(const Port& port, const Pool& pool) {
    shared_.free_cb = [](void*, void* self) {
      static_cast<StuckBurst*>(self)->inside_.set_value();
      static_cast<StuckBurst*>(self)->released_.get_future().wait();
    };
    shared_.fcb_opaque = this;
    rte_mbuf_ext_refcnt_set(&shared_, 1);
    rte_mbuf* mbuf = rte_pktmbuf_alloc(pool.get());
    rte_pktmbuf_attach_extbuf(mbuf, buffer_.data(), RTE_BAD_IOVA, buffer_.size(), &shared_);
    auto inside = inside_.get_future();
    thread_ = std::jthread{[mbuf, id = port.id()]() mutable { rte_eth_tx_burst(id, 0, &mbuf, 1); }};
    inside.wait();
  }
  ~StuckBurst() { released_.set_value(); }

 private:
  std::array<std::uint8_t, 64> buffer_{};
  rte_mbuf_ext_shared_info shared_{};
  std::promise<void> inside_, released_;
  std::jthread thread_;
};

TEST_P(Fault, NothingIsTornDownUntilEveryBurstHasLeft) {
  bring_up();
  {
    const std::uint64_t qps = counters_of().qps;
    const StuckBurst burst{*port, *pool};
    inject("cq-overrun");
    ASSERT_TRUE(events->await("recovering"));
    EXPECT_TRUE(
        throughout(200ms, [&] { return info_of(*port).state == RTE_PMD_IB_STATE_QUIESCING; }));
    EXPECT_TRUE(eventually([&] {
      return std::strstr(info_of(*port).link_down_reason, "a burst call has not returned") !=
             nullptr;
    }));
    EXPECT_EQ(counters_of().qps, qps);
    EXPECT_TRUE(port->poll().empty());
  }
  ASSERT_TRUE(events->await("recovered"));
  expect_traffic_both_ways();
}

IBPMD_IN_EVERY_MODE(Fault);

using Recovering = Rig;

TEST_P(Recovering, TheConfigurationAndTheCountersSurvive) {
  PortOptions two = options();
  two.tx_queues = 2;
  bring_up("", two);
  rte_ether_addr mac{{0x02, 1, 2, 3, 4, 5}};
  ASSERT_EQ(rte_eth_dev_default_mac_addr_set(port->id(), &mac), 0);
  ASSERT_EQ(rte_pmd_ib_add_address(port->id(), "10.0.0.7/24"), 0);
  ASSERT_EQ(rte_pmd_ib_join_group(port->id(), "239.1.2.3"), 0);
  ASSERT_EQ(rte_eth_dev_tx_queue_stop(port->id(), 1), 0);
  const rte_eth_stats before = port->stats();

  inject("fatal");
  ASSERT_TRUE(events->await("recovered"));
  EXPECT_GE(port->stats().opackets, before.opackets);
  establish(*peer, *port, {.from = "10.0.0.2", .to = "10.0.0.7"});
  establish(*peer, *port, {.from = "10.0.0.2", .to = "239.1.2.3", .to_mac = {1, 0, 0x5e, 1, 2, 3}});
  peer->send(udp_frame({.from = "10.0.0.2", .to = "10.0.0.7"}, 1));
  EXPECT_EQ(std::memcmp(port->receive_udp(1).front().data(), &mac, sizeof mac), 0);
  rte_mbuf* mbuf = pool->mbuf(udp_frame(kOutward, 1));
  ASSERT_EQ(rte_eth_tx_burst(port->id(), 1, &mbuf, 1), 0);
  rte_pktmbuf_free(mbuf);
}

TEST_P(Recovering, AResetByTheApplicationLeavesThePortStopped) {
  bring_up();
  ASSERT_EQ(rte_eth_dev_reset(port->id()), 0);
  EXPECT_EQ(info_of(*port).state, RTE_PMD_IB_STATE_STOPPED);
  EXPECT_TRUE(pool->all_home());
  port->configure(*pool, options());
  port->start();
  expect_traffic_both_ways();
  EXPECT_EQ(port->xstat("ib_resets"), 1);
  EXPECT_EQ(events->story(), Words{});
}

TEST_P(Recovering, AStoppedPortStartsAsSoonAsItsDeviceIsBack) {
  bring_up();
  for (unsigned round = 0; round < 5; ++round) {
    port->stop();
    inject("remove");
    EXPECT_EQ(rte_eth_dev_start(port->id()), -ENODEV);
    inject("add");
    port->start();
  }
  expect_traffic_both_ways();
  EXPECT_EQ(events->story(), Words{});
}

TEST_P(Recovering, StopAndCloseAreSafeAtAnyMomentOfARecovery) {
  bring_up("reset_limit=0");
  for (Duration delay = 0us; delay < 20ms; delay = delay * 2 + 200us) {
    inject("fatal keep-link 2");
    std::this_thread::sleep_for(delay);
    port->stop();
    ASSERT_EQ(pool->in_use(), 0);
    ASSERT_TRUE(eventually([&] { return rte_eth_dev_start(port->id()) == 0; }));
    port->wait_link();

    inject("cq-overrun");
    std::this_thread::sleep_for(delay);
    port.reset();
    ASSERT_TRUE(pool->all_home());
    port = std::make_unique<Port>(devargs("reset_limit=0"), *pool, options());
  }
  expect_traffic_both_ways();
}

TEST_P(Recovering, ACallbackMayStopAndCloseThePort) {
  bring_up();
  for (const std::string when : {"recovering", "link", "failed", "removed", "recovered"}) {
    SCOPED_TRACE(when);
    events.reset();
    port.reset();
    port = std::make_unique<Port>(devargs("removal_ms=50"), *pool);
    port->stop();
    port->configure(*pool, options());
    events = std::make_unique<Events>(port->id());
    port->start();
    ASSERT_TRUE(events->await("link"));
    events->clear();
    events->react([&, id = port->id()](const std::string& event) {
      if (event != when) return;
      EXPECT_EQ(rte_eth_dev_stop(id), 0);
      EXPECT_EQ(rte_eth_dev_close(id), 0);
    });
    inject(when == "recovered" ? "cq-overrun" : "remove");
    ASSERT_TRUE(events->await(when));
    EXPECT_FALSE(rte_eth_dev_is_valid_port(port->id()));
    EXPECT_TRUE(pool->all_home());
    inject("add");
  }
}

TEST_P(Recovering, ADeviceThatStaysAwayIsReportedAndTakenUpUnderAnotherName) {
  bring_up("removal_ms=300");
  Traffic traffic{*port, *pool, *peer, *peer_pool};
  const Duration waited = time_of([&] {
    inject("remove");
    ASSERT_TRUE(events->await("removed"));
  });
  EXPECT_GE(waited, 300ms);
  EXPECT_EQ(events->story(), (Words{"recovering", "failed", "removed"}));
  EXPECT_EQ(info_of(*port).state, RTE_PMD_IB_STATE_FAILED);
  EXPECT_EQ(rte_eth_dev_is_removed(port->id()), 1);
  EXPECT_EQ(port->xstat("ib_mbufs_quarantined"), 0);

  inject("add ibp9s0");
  EXPECT_TRUE(events->await("recovered"));
  EXPECT_TRUE(traffic.flows());
  EXPECT_STREQ(info_of(*port).device, "ibp9s0");
  EXPECT_EQ(rte_eth_dev_is_removed(port->id()), 0);
  inject("remove", "ibp9s0");
  inject("add " + subject_device(), "ibp9s0");
}

TEST_P(Recovering, EndlessFaultsBackOffAndEndInFailure) {
  bring_up("reset_limit=5");
  const auto fault_and_wait_for = [&](const std::string& outcome) {
    events->clear();
    return time_of([&] {
      inject("cq-overrun");
      EXPECT_TRUE(events->await(outcome));
      EXPECT_EQ(events->story(), (Words{"recovering", outcome}));
    });
  };
  for (const Duration least : {0ms, 0ms, 0ms, 100ms, 200ms}) {
    EXPECT_GE(fault_and_wait_for("recovered"), least);
  }
  fault_and_wait_for("failed");
  EXPECT_TRUE(Log::has("6 faults came in quick succession"));
  EXPECT_TRUE(throughout(100ms, [&] { return info_of(*port).state == RTE_PMD_IB_STATE_FAILED; }));

  port->stop();
  EXPECT_TRUE(pool->all_home());
  port->start();
  expect_traffic_both_ways();
}

TEST_P(Recovering, TheWatchdogFindsASilentStallIdleOrBusy) {
  bring_up("watchdog_ms=500");
  inject("stall");
  ASSERT_TRUE(events->await("recovered"));
  EXPECT_TRUE(caused_by(*port, "watchdog"));

  Traffic traffic{*port, *pool, *peer, *peer_pool};
  ASSERT_TRUE(traffic.flows());
  inject("stall");
  ASSERT_TRUE(events->await("recovered", 2));
  EXPECT_TRUE(caused_by(*port, "watchdog"));
  EXPECT_TRUE(traffic.flows());
}

TEST_P(Recovering, AHealthyLinkNeverTripsTheWatchdog) {
  bring_up("watchdog_ms=500");
  const auto stays_well_while = [&](const char* what, const std::function<void()>& work) {
    EXPECT_TRUE(throughout(750ms, [&] {
      work();
      std::this_thread::sleep_for(1ms);
      return port->xstat("ib_resets") == 0;
    })) << what;
  };
  const std::vector<Frame> flood = udp_frames(kInward, 64);
  stays_well_while("idle, and nobody polls", [] {});
  stays_well_while("flooded, and nobody polls", [&] { peer->send(flood); });
  while (!port->poll().empty()) continue;
  std::vector<rte_mbuf*> hoard;
  stays_well_while("the pool is empty", [&] {
    while (rte_mbuf* mbuf = rte_pktmbuf_alloc(pool->get())) hoard.push_back(mbuf);
    port->poll();
  });
  rte_pktmbuf_free_bulk(hoard.data(), hoard.size());
  const std::vector<Frame> burst = udp_frames(kOutward, 64);
  stays_well_while("only sending", [&] { port->send(burst); });
  expect_traffic_both_ways();
}

IBPMD_IN_EITHER_MODE(Recovering);

// An RMPP transfer from a slow SA, which falls silent after the first segment.
class SlowTransfer : public Rig {
 protected:
  std::future<int> begin_transfer() {
    const auto sent_by_sa = [] {
      ibpmd_sim_counters counters{};
      EXPECT_EQ(ibpmd_sim_read_counters("s1", &counters), 0);
      return counters.mads_sent;
    };
    const std::uint64_t segments = port->xstat("mad_received");
    inject("mad-delay 1000");
    const std::uint64_t sent = sent_by_sa();
    auto outcome = std::async(std::launch::async, [id = port->id()] { return ask_for_table(id); });
    EXPECT_TRUE(eventually([&] { return sent_by_sa() > sent; }));
    // The first segment is already on its way.
    std::this_thread::sleep_for(200ms);
    inject("mad-loss 1");
    EXPECT_TRUE(eventually([&] { return port->xstat("mad_received") > segments; }));
    return outcome;
  }

  // Every PortInfoRecord. Returns the length of the table, or a negative errno.
  static int ask_for_table(std::uint16_t port_id) {
    rte_pmd_ib_mad_request request{};
    request.mgmt_class = 0x03;
    request.method = 0x12;
    request.attribute = 0x12;
    request.timeout_ms = 60'000;
    rte_pmd_ib_mad_response response{};
    const int error = rte_pmd_ib_send_mad(port_id, &request, &response);
    return error != 0 ? error : static_cast<int>(response.length);
  }
};

TEST_P(SlowTransfer, AResetCancelsItAndTheNextOneIsWhole) {
  bring_up("command_ms=500");
  const int whole = ask_for_table(port->id());
  ASSERT_GT(whole, 2 * 200);
  for (const std::string fault : {"fatal keep-link 0", "wedge"}) {
    SCOPED_TRACE(fault);
    std::future<int> outcome = begin_transfer();
    inject(fault);
    EXPECT_EQ(outcome.wait_for(kStatedDeadline), std::future_status::ready);
    inject("clear");
    // A send to the dead device may fail before the event is read.
    const int error = outcome.get();
    EXPECT_TRUE(error == -ECANCELED || error == -EIO) << error;
    expect_traffic_both_ways();
    EXPECT_EQ(ask_for_table(port->id()), whole);
  }
}

TEST_P(SlowTransfer, CloseDoesNotWaitForIt) {
  bring_up("traps=1,leave_groups=1");
  std::future<int> outcome = begin_transfer();
  EXPECT_LT(time_of([&] { port->close(); }), kStatedDeadline);
  EXPECT_EQ(outcome.get(), -ECANCELED);
  EXPECT_TRUE(pool->all_home());
}

IBPMD_IN_EITHER_MODE(SlowTransfer);

}  // namespace
}  // namespace ibpmd::test
