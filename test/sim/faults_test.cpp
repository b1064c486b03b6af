// Each fault, as a program on the host sees it.
#include <fcntl.h>
#include <infiniband/umad.h>
#include <poll.h>

#include <thread>

#include "sim/on_host.hpp"

namespace ibpmd::sim::test {
namespace {

using Fault = EitherHca;
ON_EITHER_HCA(Fault);

bool polls_error(int fd) {
  pollfd watched{fd, POLLIN, 0};
  return poll(&watched, 1, 0) == 1 && (watched.revents & POLLERR);
}

bool loops_back(UdPort& port, uint16_t lid = 1) {
  port.post_receives(1);
  port.aim({lid, port.qp->qp_num});
  port.send("x");
  ibpmd_sim_step();
  return UdPort::poll(port.send_cq).size() == 1 && UdPort::poll(port.receive_cq).size() == 1;
}

bool is_active(const std::string& host) {
  return shell("ibpmd-sim exec " + host + " -- ibstat").says("State: Active");
}

// Collects events until `wanted` is among them.
Events events_until(const UdPort& port, ibv_event_type wanted) {
  Events seen;
  EXPECT_TRUE(eventually([&] {
    for (const ibv_event_type event : port.events()) seen.push_back(event);
    return std::ranges::count(seen, wanted) > 0;
  })) << ibv_event_type_str(wanted);
  return seen;
}

TEST_P(Fault, AFailedAdapterCompletesNothingAndOnlyTeardownSucceeds) {
  up();
  stepped([] {
    UdPort port;
    fault("h1 fatal 600000");
    EXPECT_EQ(port.events(), Events{IBV_EVENT_DEVICE_FATAL});
    EXPECT_FALSE(loops_back(port));
    EXPECT_EQ(ibv_alloc_pd(port.context), nullptr);
    EXPECT_EQ(errno, is_mlx5() ? ENOLINK : EIO);
    ibv_qp_attr error{};
    error.qp_state = IBV_QPS_ERR;
    EXPECT_EQ(ibv_modify_qp(port.qp, &error, IBV_QP_STATE), 0);
    ibpmd_sim_step();
    EXPECT_TRUE(UdPort::poll(port.receive_cq).empty());
  });
}

TEST_P(Fault, AfterAResetTheOldContextIsDeadAndANewOneWorks) {
  up();
  stepped([] {
    for (const auto& [variant, events] : {std::pair{"", 1}, {"twice", 2}, {"silent", 0}}) {
      UdPort old;
      old.events();
      fault(std::string("h1 fatal ") + variant);
      ASSERT_TRUE(eventually([] { return counters().qps == 0 && is_active("h1"); }));
      EXPECT_EQ(old.events(), Events(events, IBV_EVENT_DEVICE_FATAL));
      EXPECT_EQ(polls_error(old.context->async_fd), events == 0);
      EXPECT_EQ(ibv_alloc_pd(old.context) ? 0 : errno, EIO);
      const uint32_t old_qpn = old.qp->qp_num;
      EXPECT_EQ(ibv_destroy_qp(std::exchange(old.qp, nullptr)), 0);
      UdPort fresh;
      EXPECT_NE(fresh.qp->qp_num, old_qpn);
      EXPECT_TRUE(loops_back(fresh));
    }
  });
}

TEST(Fault, OpenSmBringsAPortBackAfterEachOfManyResets) {
  const Subnet subnet("--sm-option sweep_interval=1000");
  for (int round = 0; round < 25; ++round) {
    fault("h1 fatal 0");
    ASSERT_TRUE(eventually([] { return is_active("h1"); })) << round;
  }
}

TEST_P(Fault, RemovalRevokesUmadAndTheDeviceMayReturnRenamed) {
  up();
  on_host("h1", [] {
    const int fd = umad_open_port(nullptr, 0);
    ASSERT_GE(fd, 0);
    fault("h1 remove");
    char buffer[320] = {};
    for (int again = 0; again < 2; ++again) {
      EXPECT_TRUE(polls_error(fd));
      EXPECT_EQ(read(fd, buffer, sizeof buffer) < 0 ? errno : 0, EIO);
      EXPECT_EQ(write(fd, buffer, sizeof buffer) < 0 ? errno : 0, EIO);
    }
    EXPECT_THROW(UdPort{}, std::system_error);
    fault("h1 add ibp59s0");
    EXPECT_STREQ(UdPort{}.context->device->name, "ibp59s0");
    EXPECT_TRUE(polls_error(fd));
  });
}

TEST_P(Fault, AWedgeHangsCommandsButNotDma) {
  up();
  stepped([] {
    UdPort port;
    ASSERT_TRUE(loops_back(port));
    const int umad = umad_open_port(nullptr, 0);
    fault("h1 wedge");
    std::atomic<int> returned = 0;
    const std::jthread query([&] { returned += port.port().lid == 1; });
    const std::jthread closing([&] { returned += umad_close_port(umad) == 0; });
    const std::jthread reading([&] { returned += is_active("h1"); });
    EXPECT_TRUE(eventually([] { return counters("h1").hung_commands == 3; }));
    EXPECT_TRUE(loops_back(port));
    EXPECT_EQ(returned, 0);
    fault("h1 unwedge");
    EXPECT_TRUE(eventually([&] { return returned == 3; }));
  });
}

TEST_P(Fault, AStallIsSilentAndSparesNewQpsUnlessAlways) {
  up();
  stepped([] {
    UdPort old;
    fault("h1 stall");
    EXPECT_FALSE(loops_back(old));
    EXPECT_EQ(old.events(), Events{});
    UdPort fresh;
    EXPECT_TRUE(loops_back(fresh));
    fault("h1 stall always");
    UdPort latest;
    EXPECT_FALSE(loops_back(latest));
    fault("h1 clear");
    ibpmd_sim_step();
    EXPECT_EQ(UdPort::poll(latest.receive_cq).size(), 1);
  });
}

TEST_P(Fault, AnOverrunRaisesEventsAndEndsCompletions) {
  up();
  stepped([] {
    UdPort port;
    fault("h1 cq-overrun");
    EXPECT_FALSE(loops_back(port));
    EXPECT_EQ(port.events(), (Events{IBV_EVENT_CQ_ERR, IBV_EVENT_CQ_ERR, IBV_EVENT_QP_FATAL}));
  });
}

TEST_P(Fault, FailCommandFailsExactlyTheNthOfVerbsAndUmad) {
  up();
  on_host("h1", [] {
    const UdPort port;
    fault("h1 fail-command 2 ENOMEM");
    EXPECT_NE(ibv_alloc_pd(port.context), nullptr);
    EXPECT_EQ(ibv_alloc_pd(port.context) ? 0 : errno, ENOMEM);
    EXPECT_NE(ibv_alloc_pd(port.context), nullptr);
    fault("h1 fail-command 1");
    EXPECT_LT(umad_open_port(nullptr, 0), 0);
    fault("h1 fail-command 2");
    const int fd = umad_open_port(nullptr, 0);
    EXPECT_LT(umad_register(fd, 3, 2, 0, nullptr), 0);
    EXPECT_GE(umad_register(fd, 3, 2, 0, nullptr), 0);
    EXPECT_EQ(counters().commands, counters("h1").commands);
  });
}

TEST(Fault, PortEventsFollowTheLinkTheLidAndThePartitions) {
  const Subnet subnet;
  must("echo 'Default=0x7fff,ipoib:ALL=full;' > partitions; ibpmd-sim up --partitions partitions");
  stepped([] {
    UdPort port;
    fault("h1 link-down");
    EXPECT_EQ(port.events(), Events{IBV_EVENT_PORT_ERR});
    EXPECT_FALSE(loops_back(port));
    fault("h1 link-up");
    events_until(port, IBV_EVENT_PORT_ACTIVE);

    fault("h1 lid-change");
    const Events events = events_until(port, IBV_EVENT_PORT_ACTIVE);
    EXPECT_EQ(std::ranges::count(events, IBV_EVENT_LID_CHANGE), 1);
    EXPECT_EQ(std::ranges::count(events, IBV_EVENT_SM_CHANGE), 0);
    EXPECT_EQ(port.port().lid, 4);
    EXPECT_TRUE(loops_back(port, 4));

    must("ibpmd-sim sm restart");
    events_until(port, IBV_EVENT_CLIENT_REREGISTER);
    must("echo 'Blue=0x0005:ALL=full;' >> partitions; ibpmd-sim sm reload");
    __be16 pkey = 0;
    ASSERT_EQ(ibv_query_pkey(port.context, 1, 1, &pkey), 0);
    EXPECT_EQ(be16toh(pkey), 0x8005);
    events_until(port, IBV_EVENT_PKEY_CHANGE);
  });
}

TEST(Fault, LossIsCountedAndNearItsProbability) {
  const Subnet subnet("--devices 2");
  on_host("h1", [] {
    UdPort from, to({.device = 1});
    fault("h1/mlx5_1 loss 0.25");
    from.aim(to.address());
    from.stream(4000);
    EXPECT_NEAR(counters().dropped_loss, 1000, 150);
    EXPECT_EQ(counters().dropped_loss + counters().dropped_no_buffer, 4000);
  });
}

TEST(Fault, SlowAndLossyNodesTroubleOnlyTheirOwnTransactions) {
  const Subnet subnet("--hosts 3");
  const auto answers = [](const char* lid, const char* timeout_ms) {
    return shell(std::string("ibpmd-sim exec h1 -- smpquery nodeinfo -t ") + timeout_ms + " " + lid)
               .status == 0;
  };
  fault("h2 mad-delay 200");
  const Instant start = Clock::now();
  EXPECT_TRUE(answers("2", "20000"));
  EXPECT_GE(Clock::now() - start, std::chrono::milliseconds(200));
  fault("h2 clear");
  fault("h2 mad-loss 1");
  EXPECT_FALSE(answers("2", "20"));
  EXPECT_GT(counters("h2").mads_lost, 0);
  EXPECT_TRUE(answers("3", "20000"));
}

TEST(Fault, ProgramsLoseTheirDevicesWhenTheSubnetGoesDown) {
  const Subnet subnet("");
  on_host("h1", [] {
    const UdPort port;
    must("ibpmd-sim down");
    EXPECT_TRUE(eventually([&] { return polls_error(port.context->async_fd); }));
    EXPECT_EQ(ibv_alloc_pd(port.context) ? 0 : errno, EIO);
  });
}

}  // namespace
}  // namespace ibpmd::sim::test
