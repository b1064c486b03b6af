// Clients on real umad files, under the real OpenSM. The host has two adapters, to talk to itself.
#include "support/subnet.hpp"

#include <future>

#include "fixture.hpp"
#include "ibpmd/mad/client.hpp"
#include "support/wait.hpp"

namespace ibpmd::mad::test {
namespace {

using ibpmd::test::eventually;
using ibpmd::test::sim;

constexpr Class kEchoClass{0x3f};
constexpr std::uint32_t kEchoOui = 0x00abcd;
const Gid kBroadcast = *parse_gid("ff12:401b:ffff::ffff:ffff");

Client open_client(const UmadConfig& config = {.smps = true}) {
  Result<Client> client = Client::open(config);
  if (!client) throw std::runtime_error{client.error().message};
  return std::move(*client);
}

template <class T>
T value_of(const Reply<T>& reply) {
  if (!reply) throw std::runtime_error{reply.error().message};
  return *reply;
}

// The simulator calls host N's first adapter "hN mlx5_0".
NodeRecord node_of(Client& client, const std::string& host) {
  for (const NodeRecord& node : value_of(client.call(sa::table<NodeRecord>()))) {
    if (node.description == host + " mlx5_0") return node;
  }
  throw std::runtime_error{host + " is not in the SA's table"};
}

class Fault {
 public:
  Fault(const std::string& host, ibpmd::test::Words kind, std::string cure = "clear")
      : host_{host}, cure_{std::move(cure)} {
    kind.insert(kind.begin(), {"fault", host});
    sim(kind);
  }
  Fault(const Fault&) = delete;
  Fault& operator=(const Fault&) = delete;
  ~Fault() { EXPECT_NO_THROW(sim({"fault", host_, cure_})); }

 private:
  std::string host_;
  std::string cure_;
};

struct Outcomes {
  Engine::Callback keep() {
    return [this](const Reply<Response>& reply) {
      kinds.push_back(reply ? std::nullopt : std::optional{reply.error().kind});
    };
  }
  std::vector<std::optional<Kind>> kinds;
};

// Leaves a table's transfer open: its first window is acknowledged, and no more is read.
RequestId stop_half_way(Client& client, Outcomes& outcomes, unsigned variant) {
  Request request = sa::table<PortInfoRecord>().request;
  request.key = variant % 2;  // The default SA key, or none: two that do not coalesce.
  const RequestId id = client.engine().submit(request, outcomes.keep());
  // Takes the first segment and nothing after it.
  struct OneAtATime final : Transport {
    explicit OneAtATime(Transport& inner) : real{inner} {}
    int send(const Datagram& mad, Duration wait) override { return real.send(mad, wait); }
    bool receive(Datagram& mad) override {
      if (started || !real.receive(mad)) return false;
      started = mad.bytes[3] == 0x92 && field<std::uint32_t>(mad, 28) == 1;
      return true;
    }
    [[nodiscard]] bool gone() const noexcept override { return real.gone(); }
    Transport& real;
    bool started = false;
  } transport{client.transport()};
  EXPECT_TRUE(eventually([&] {
    client.engine().poll(Clock::now(), transport);
    return transport.started;
  }));
  return id;
}

TEST(SlowNode, CancelAndCloseDoNotWaitForItAndEverybodyElseCarriesOn) {
  Client bystander = open_client();
  const Lid slow = node_of(bystander, "h3").lid;
  const Lid healthy = node_of(bystander, "h2").lid;
  const Fault fault{"h3", {"mad-delay", "10000"}};

  Outcomes outcomes;
  {
    Client victim = open_client();
    for (int i = 0; i < 20; ++i)
      victim.engine().submit(smp::get<PKeyTable>(slow).request, outcomes.keep());
    EXPECT_TRUE(victim.call(smp::get<PKeyTable>(healthy)));
    const RequestId table = stop_half_way(victim, outcomes, 0);
    EXPECT_TRUE(outcomes.kinds.empty());
    EXPECT_TRUE(victim.engine().cancel(table));
    EXPECT_EQ(outcomes.kinds.size(), 1U);
    stop_half_way(victim, outcomes, 1);
  }
  // Had anything waited for the node, its answers would be among these.
  EXPECT_EQ(outcomes.kinds, std::vector<std::optional<Kind>>(22, Kind::kCancelled));

  Client newcomer = open_client();
  for (Client* client : {&bystander, &newcomer}) {
    EXPECT_TRUE(client->call(smp::get<PKeyTable>(healthy)));
    EXPECT_EQ(node_of(*client, "h2").lid, healthy);
  }
  sim({"exec", "h1", "--", "saquery", "NodeRecord"});
}

TEST(SlowNode, ItsAnswerIsHeardAfterSeveralRetries) {
  Client client = open_client();
  const Lid slow = node_of(client, "h3").lid;
  const Fault fault{"h3", {"mad-delay", "500"}};
  const Options impatient{.timeout = 50ms, .max_timeout = 1s, .retries = 30};
  EXPECT_EQ(value_of(client.call(smp::get<PortInfo>(slow), impatient)).lid, slow);
  EXPECT_GE(counter(client.engine(), "retries"), 1U);
}

TEST(WedgedAdapter, CloseReturnsThoughTheKernelsDoesNotAndOpenTimesOut) {
  std::optional<Client> client = open_client({.device = "mlx5_1"});
  std::future<void> closed;  // Outlives the fault, so that a failure ends too.
  const Fault fault{"h1/mlx5_1", {"wedge"}, "unwedge"};
  closed = std::async(std::launch::async, [&client] { client.reset(); });
  EXPECT_EQ(closed.wait_for(30s), std::future_status::ready);
  const Result<Client> next = Client::open({.device = "mlx5_1"}, {}, 200ms);
  ASSERT_FALSE(next);
  EXPECT_EQ(next.error().code, ETIMEDOUT);
  EXPECT_TRUE(open_client({.device = "mlx5_0"}).call(sa::get<ClassPortInfo>()));
}

TEST(Groups, AreCreatedJoinedAndLeftAndASubscriberIsTold) {
  Client client = open_client({.reports = true});
  ASSERT_TRUE(client.transport().receives_reports());
  std::vector<std::pair<Trap, Gid>> notices;
  sa::on_report(client.engine(),
                [&](const Notice& notice) { notices.emplace_back(notice.trap, notice.subject()); });
  for (const Trap trap : {Trap::kGroupCreated, Trap::kGroupDeleted}) {
    value_of(client.call(sa::subscribe(trap)));
  }
  const auto told = [&](Trap trap, const Gid& group) {
    return eventually([&] {
      client.poll(10ms);
      return std::ranges::count(notices, std::pair{trap, group}) > 0;
    });
  };

  const Gid port = client.port().gid;
  const Gid group = *parse_gid("ff12:401b:ffff::7");
  const McMemberRecord broadcast = value_of(client.call(sa::join(kBroadcast, port, kDefaultPKey)));
  EXPECT_EQ(broadcast.qkey, QKey{0xb1b});
  EXPECT_EQ(client.call(sa::join(group, port, kDefaultPKey)).error().status, kSaTooFewComponents);
  const McMemberRecord made = value_of(client.call(sa::join_or_create(
      group, port, kDefaultPKey, JoinState::kFull, broadcast.qkey, broadcast.path())));
  EXPECT_NE(made.mlid, broadcast.mlid);
  EXPECT_EQ(made.mtu, broadcast.mtu);
  EXPECT_TRUE(told(Trap::kGroupCreated, group));
  value_of(client.call(sa::leave(group, port, JoinState::kFull)));
  EXPECT_TRUE(told(Trap::kGroupDeleted, group));
  for (const Trap trap : {Trap::kGroupCreated, Trap::kGroupDeleted}) {
    EXPECT_TRUE(client.call(sa::unsubscribe(trap)));
  }
}

TEST(Reports, HaveOneOwnerAndTheNextClientWorksWithoutThem) {
  std::optional<Client> owner = open_client({.reports = true});
  EXPECT_TRUE(owner->transport().receives_reports());
  Client second = open_client({.reports = true});
  EXPECT_FALSE(second.transport().receives_reports());
  EXPECT_TRUE(second.call(sa::get<ClassPortInfo>()));
  owner.reset();
  EXPECT_TRUE(
      eventually([] { return open_client({.reports = true}).transport().receives_reports(); }));
}

TEST(Paths, LeadToTheNodesLidAndAnUnknownGidHasNone) {
  Client client = open_client({});
  const NodeRecord peer = node_of(client, "h2");
  const Gid from = client.port().gid;
  const Gid to = Gid::from(from.prefix(), peer.info.port_guid);
  EXPECT_EQ(value_of(client.call(sa::path(from, to, kDefaultPKey))).dlid, peer.lid);
  const auto none = client.call(sa::path(from, Gid::from(from.prefix(), Guid{7}), kDefaultPKey));
  EXPECT_EQ(none.error().status, kSaNoRecords);
  EXPECT_EQ(client.call(smp::get<NodeInfo>(peer.lid)).error().kind, Kind::kTransport);
}

// Whether the request and the answer each take one MAD, two or many decides which waits the
// kernel needs, so all nine are tried, with no retry to hide a lost answer.
TEST(VendorClass, IsServedWithMessagesOfEveryLengthBothWays) {
  const UmadConfig serving{.device = "mlx5_1", .services = {{kEchoClass, 1, kEchoOui}}};
  Client server = open_client(serving);
  server.engine().serve(kEchoClass, [](const Request& request) {
    EXPECT_EQ(request.payload, pattern(request.modifier >> 16));
    return Answer{0, pattern(request.modifier & 0xffff)};
  });
  Client client = open_client({.device = "mlx5_0"});
  for (const std::uint32_t asked : {216, 300, 60000}) {
    for (const std::uint32_t wanted : {216, 300, 60000}) {
      std::optional<Reply<Response>> echo;
      client.engine().submit({.to = client.address_of(server.port().lid),
                              .mgmt_class = kEchoClass,
                              .method = Method::kSet,
                              .modifier = asked << 16 | wanted,
                              .oui = kEchoOui,
                              .payload = pattern(asked)},
                             [&echo](Reply<Response> reply) { echo = std::move(reply); },
                             {.timeout = 20s, .retries = 0});
      while (!echo) {
        client.poll(1ms);
        server.poll(1ms);
      }
      EXPECT_EQ(value_of(*echo).payload, pattern(wanted)) << asked << " for " << wanted;
    }
  }
  const Result<Client> rival = Client::open(serving);
  ASSERT_FALSE(rival);
  EXPECT_NE(rival.error().message.find("only one owner"), std::string::npos);
}

TEST(Removal, FailsWhatIsPendingAndAllThatFollows) {
  Client client = open_client({.device = "mlx5_1"});
  Outcomes outcomes;
  client.engine().submit(perf::get<PortCounters>(client.address_of(Lid{4000})).request,
                         outcomes.keep(), {.retries = 100});
  client.poll();
  const Fault fault{"h1/mlx5_1", {"remove"}, "add"};
  client.run();
  EXPECT_EQ(outcomes.kinds.at(0), Kind::kTransport);
  EXPECT_TRUE(client.transport().gone());
  EXPECT_EQ(client.call(sa::get<ClassPortInfo>()).error().kind, Kind::kTransport);
}

TEST(Failover, ARequestUnderWayFollowsTheSmToItsNewLid) {
  Client client = open_client({.device = "mlx5_0"});
  const Lid old_sm = client.port().sa.lid;
  sim({"sm", "stop"});
  Outcomes outcomes;
  client.engine().submit(sa::get<ClassPortInfo>().request, outcomes.keep(), {.retries = 100});
  client.poll();
  sim({"sm", "start", "h2"});
  client.run();
  EXPECT_EQ(outcomes.kinds.at(0), std::nullopt);
  EXPECT_NE(client.port().sa.lid, old_sm);
}

}  // namespace
}  // namespace ibpmd::mad::test

int main(int argc, char** argv) {
  return ibpmd::test::run_tests(argc, argv, {.up = {"--hosts", "8", "--set", "h1:devices=2"}});
}
