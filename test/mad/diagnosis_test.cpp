// The causes that no simulated subnet shows. test/e2e/test_causes.py has the others.
#include "ibpmd/mad/diagnosis.hpp"

#include "fixture.hpp"

namespace ibpmd::mad::test {
namespace {

bool says(const std::string& text, std::string_view words) {
  return text.find(words) != std::string::npos;
}

TEST(PortDiagnosis, EachStateHasItsOwnCause) {
  const auto cause = [](PortState state, std::uint8_t physical) {
    return diagnose_port(state, physical).value().text();
  };
  EXPECT_PRED2(says, cause(PortState::kDown, 2), "cable");
  EXPECT_PRED2(says, cause(PortState::kDown, 3), "because it is disabled");
  EXPECT_PRED2(says, cause(PortState::kDown, 4), "training");
  EXPECT_PRED2(says, cause(PortState::kDown, 6), "training");
  EXPECT_PRED2(says, cause(PortState::kInit, 5), "no subnet manager");
  EXPECT_PRED2(says, cause(PortState::kArmed, 5), "not activated");
  EXPECT_FALSE(diagnose_port(PortState::kActive, 5));
}

TEST(PartitionDiagnosis, AFullTableStillLeavesRoomForTheFix) {
  std::vector<PKey> table(128);
  for (std::uint16_t index = 0; index < 100; ++index)
    table[index] = as_full_member(PKey(index + 1));
  const std::string text = diagnose_partition(PKey{0x7000}, Guid{0x1234}, table).text();
  EXPECT_PRED2(says, text, "0x8001, 0x8002, 0x8003, 0x8004, 0x8005, 0x8006 and 94 more");
  EXPECT_LT(text.size(), 256U) << "what rte_pmd_ib_info holds";
}

struct JoinDiagnosis : testing::Test {
  [[nodiscard]] std::string of(Kind kind, std::uint16_t status,
                               const std::optional<Reply<McMemberRecord>>& answer = {}) const {
    return diagnose_join(join, {kind, status, "FAILURE"}, {Mtu::k2048, 56'000}, answer).text();
  }

  McMemberRecord group{.mgid = parse_gid("ff12:401b:ffff::f01:203").value(),
                       .qkey = QKey{7},
                       .mtu = Mtu::k2048,
                       .rate = 12};
  Request join =
      sa::join_or_create(group.mgid, {}, kDefaultPKey, JoinState::kFull, group.qkey, group.path())
          .request;
};

TEST_F(JoinDiagnosis, AStatusThatSaysAllNeedsNoQuestion) {
  for (const auto& [kind, status, words] : {std::tuple{Kind::kTimeout, std::uint16_t{0}, "sminfo"},
                                            {Kind::kBusy, 1, "if that lasts"},
                                            {Kind::kRefused, kSaNoResources, "fewer groups"},
                                            {Kind::kRefused, kSaDenied, "allow this port"}}) {
    EXPECT_FALSE(question_after(join, {kind, status, ""}));
    EXPECT_PRED2(says, of(kind, status), words);
  }
}

TEST_F(JoinDiagnosis, RatesAreComparedBySpeedAndNotByCode) {
  group.rate = 10;
  EXPECT_PRED2(says, of(Kind::kRefused, kSaInvalidRequest, group),
               "rate is 120 Gb/s, and the port's link has only 56");
  group.rate = 15;  // 25 Gb/s.
  EXPECT_PRED2(says, of(Kind::kRefused, kSaInvalidRequest, group), "exists with rate code 15");
}

TEST_F(JoinDiagnosis, NothingIsClaimedThatIsNotKnown) {
  const std::string unknown = "FAILURE; the subnet manager's log gives the reason";
  EXPECT_EQ(of(Kind::kRefused, kSaInvalidRequest, group), unknown);
  EXPECT_EQ(of(Kind::kRefused, kSaInvalidRequest, Failure{Kind::kTimeout, 0, ""}), unknown);
  EXPECT_PRED2(says,
               of(Kind::kRefused, kSaInvalidRequest, Failure{Kind::kRefused, kSaNoRecords, ""}),
               "does not create it");
}

using InactivePort = EngineFixture;

TEST_F(InactivePort, IsTheCauseOfATimeoutOnlyIfItCannotCarryTheRequest) {
  const auto silence = [&](const Request& request, PortState state) {
    engine->set_port_state(state, 2);
    ask(request);
    wait(30s);
    return failure().message;
  };
  EXPECT_PRED2(says, silence(node_record(1), PortState::kDown), "cable");
  EXPECT_PRED2(says, silence(node_info(1), PortState::kDown), "cable");
  EXPECT_PRED2(says, silence(node_record(1), PortState::kInit), "no subnet manager");
  EXPECT_PRED2(says, silence(node_info(1), PortState::kInit), "no answer");
  EXPECT_PRED2(says, silence(node_record(1), PortState::kActive), "no answer");
}

}  // namespace
}  // namespace ibpmd::mad::test
