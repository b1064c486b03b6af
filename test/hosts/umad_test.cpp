// The MAD library under the limits of Linux's MAD layer, and those limits themselves.
#include <gtest/gtest.h>
#include <infiniband/umad.h>

#include <algorithm>

#include "hosts/devices.hpp"
#include "ibpmd/mad/client.hpp"
#include "ibpmd/mad/perf.hpp"
#include "ibpmd/mad/sa.hpp"
#include "ibpmd/mad/smp.hpp"
#include "support/subnet.hpp"
#include "support/wait.hpp"

namespace ibpmd::test {
namespace {

using namespace std::chrono_literals;

constexpr std::uint16_t kVacantLid = 1000;

mad::Client client_on(const std::string& device) {
  Result<mad::Client> client = mad::Client::open({.device = device, .smps = true});
  if (!client) throw std::runtime_error{client.error().message};
  return std::move(*client);
}

std::uint64_t mads_sent_by(mad::Client& client) {
  const auto counters = client.engine().counters();
  return std::ranges::find(counters, "sent", &mad::Counter::name)->value;
}

// An agent for the SA's class, used without the library.
class RawSaAgent {
 public:
  explicit RawSaAgent(std::uint8_t rmpp_version) : fd_{umad_open_port(kOrdinary.c_str(), 1)} {
    umad_reg_attr attributes{3, 2, UMAD_USER_RMPP, {}, 0, rmpp_version};
    EXPECT_EQ(umad_register2(fd_, &attributes, &agent_), 0);
  }
  RawSaAgent(const RawSaAgent&) = delete;
  ~RawSaAgent() { umad_close_port(fd_); }

  // Asks for ClassPortInfo. Returns 0 or an errno.
  int ask(mad::Class mgmt_class, Lid lid, int timeout_ms) {
    frame_ = {};
    const auto bytes = std::to_array<std::uint8_t>(
        {1, raw(mgmt_class), 2, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, ++last_tid_, 0, 1});
    store(umad_get_mad(frame_.data()), bytes);
    umad_set_addr(frame_.data(), raw(lid), 1, 0, 0);
    return umad_send(fd_, static_cast<int>(agent_), frame_.data(), 256, timeout_ms, 0) ? errno : 0;
  }

  // 0 for an answer, and ETIMEDOUT for a request that the kernel has given up.
  int next_status() {
    int size = 256;
    return umad_recv(fd_, frame_.data(), &size, 30'000) < 0 ? -1 : umad_status(frame_.data());
  }

 private:
  int fd_;
  std::uint32_t agent_ = 0;
  std::uint8_t last_tid_ = 0;
  std::array<std::uint64_t, 64> frame_{};
};

TEST(SimulatedKernel, AnAgentWithAnRmppVersionCannotSendAClassWithoutRmpp) {
  EXPECT_EQ(RawSaAgent{1}.ask(mad::Class::kPerf, Lid{1}, 100), EINVAL);
  EXPECT_EQ(RawSaAgent{0}.ask(mad::Class::kPerf, Lid{1}, 100), 0);
}

TEST(SimulatedKernel, TheSeventeenthSaRequestWaitsForOneOfTheOthersToEnd) {
  const Lid sm = client_on(kOrdinary).port().sa.lid;
  RawSaAgent agent{0};
  for (int count = 0; count < 15; ++count) agent.ask(mad::Class::kSa, Lid{kVacantLid}, 60'000);
  agent.ask(mad::Class::kSa, sm, 60'000);
  EXPECT_EQ(agent.next_status(), 0);

  agent.ask(mad::Class::kSa, Lid{kVacantLid}, 300);
  agent.ask(mad::Class::kSa, sm, 60'000);
  EXPECT_EQ(agent.next_status(), ETIMEDOUT);
  EXPECT_EQ(agent.next_status(), 0);
}

TEST(Umad, ClassesWithoutRmppAreSent) {
  mad::Client client = client_on(kOrdinary);
  const mad::Address self = client.address_of(client.port().lid);
  const auto counters = client.call(mad::perf::get<mad::PortCounters>(self, 1));
  EXPECT_TRUE(counters) << counters.error().message;

  // Nothing serves this vendor class, and the far kernel says so.
  const auto refusal = client.call({.to = self, .mgmt_class = mad::Class{0x0a}});
  ASSERT_FALSE(refusal);
  EXPECT_EQ(refusal.error().kind, mad::Failure::Kind::kRefused) << refusal.error().message;
}

TEST(Umad, RequestsToADeadSaDoNotHoldUpThoseToItsSuccessor) {
  mad::Client client = client_on(kOrdinary);
  mad::Address sa = client.port().sa;
  sa.lid = Lid{kVacantLid};
  client.engine().set_sa_address(sa);
  unsigned answered = 0;
  for (int count = 0; count < 16; ++count) {
    client.engine().submit(mad::sa::get<mad::ClassPortInfo>().request,
                           [&](const auto& reply) { answered += reply ? 1 : 0; },
                           {.timeout = 100us, .retries = 100, .coalesce = false});
  }
  ASSERT_TRUE(eventually([&] { return client.poll(1ms), mads_sent_by(client) > 160; }));
  client.engine().set_sa_address(client.port().sa);
  // The kernel waits a minute for each of the unanswered ones.
  EXPECT_TRUE(eventually([&] { return client.poll(1ms), answered == 16; }));
}

TEST(Umad, SmpsToDeadNodesDoNotHoldUpThoseToALiveOne) {
  constexpr std::uint16_t kDeadNodes = 500;
  mad::Client client = client_on(kOrdinary);
  for (std::uint16_t lid = kVacantLid; lid < kVacantLid + kDeadNodes; ++lid) {
    client.engine().submit(mad::smp::get<mad::NodeInfo>(Lid{lid}).request, {}, {.timeout = 60s});
  }
  ASSERT_TRUE(eventually([&] { return client.poll(1ms), mads_sent_by(client) == kDeadNodes; }));
  const auto live = client.call(mad::smp::get<mad::NodeInfo>(client.port().sa.lid));
  EXPECT_TRUE(live) << live.error().message;
}

TEST(Umad, AMultiPlanePortSendsSmpsThroughItsSmiDevice) {
  mad::Client client = client_on(kMultiPlane);
  EXPECT_TRUE(client.transport().can_send_smps());
  const auto self = client.call(mad::smp::get<mad::NodeInfo>(mad::smp::Route{}));
  ASSERT_TRUE(self) << self.error().message;
  EXPECT_EQ(self->port_guid, client.port().gid.guid());
  EXPECT_TRUE(client.call(mad::smp::get<mad::NodeInfo>(client.port().sa.lid)));
  EXPECT_TRUE(client.call(mad::sa::table<mad::NodeRecord>()));
}

TEST(Umad, APortIsStillReadAfterUdevHasRenamedItsDevice) {
  const mad::Client client = client_on(kSpare);
  sim({"fault", "h1/" + kSpare, "rename", "ibp9s0"});
  const auto port = client.transport().query();
  sim({"fault", "h1/ibp9s0", "rename", kSpare});
  ASSERT_TRUE(port) << port.error().message;
  EXPECT_EQ(port->device, "ibp9s0");
  EXPECT_EQ(port->gid, client.port().gid);
}

}  // namespace
}  // namespace ibpmd::test
