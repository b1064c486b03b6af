#include "fixture.hpp"
#include "ibpmd/mad/perf.hpp"
#include "ibpmd/mad/umad.hpp"

namespace ibpmd::mad::test {
namespace {

const Gid kOurs = *parse_gid("fe80::1");
const Gid kTheirs = *parse_gid("fe80::2");
const Gid kGroup = *parse_gid("ff12:401b:ffff::1");

using Queries = EngineFixture;

TEST_F(Queries, ComponentMasksAreThoseOfLinux) {
  EXPECT_EQ(sa::path(kOurs, kTheirs, kDefaultPKey).request.component_mask, 0x340cU);
  EXPECT_EQ(sa::join(kGroup, kOurs, kDefaultPKey).request.component_mask, 0x10083U);
  EXPECT_EQ(sa::leave(kGroup, kOurs, JoinState::kFull).request.component_mask, 0x10003U);
  ask(sa::join_or_create(kGroup, kOurs, PKey{0x8001}, JoinState::kSendOnlyFull, QKey{0xb1b},
                         {kTheirs, Lid{}, Mtu::k2048, 5, 3, 0, 9, 7})
          .request);
  const Datagram join = take();
  EXPECT_EQ(field<std::uint32_t>(join, 0), 0x01030202U);
  EXPECT_EQ(field<std::uint64_t>(join, 48), 0x173f7U);
  EXPECT_EQ(field<std::uint64_t>(join, 56 + 32), 0x00000b1b'0000'84'00U);
  EXPECT_EQ(field<std::uint64_t>(join, 56 + 40), 0x8001'83'00'50000709U);
  EXPECT_EQ(join.bytes[56 + 48], 0x08);
}

TEST_F(Queries, APathIsCheckedBeforeItIsBelieved) {
  const auto query = sa::path(kOurs, kTheirs, kDefaultPKey);
  const PathRecord good{.dgid = kTheirs, .dlid = Lid{4}, .sl = 1, .mtu = Mtu::k2048, .rate = 16};
  EXPECT_EQ(*answered(query, 56, encode(good)), (Path{kTheirs, Lid{4}, Mtu::k2048, 1, 16}));
  std::array lies{good, good, good, good};
  lies[0].dgid = kOurs;
  lies[1].dlid = Lid{0};
  lies[2].dlid = Lid{0xc000};
  lies[3].mtu = Mtu{6};
  for (const PathRecord& lie : lies) {
    EXPECT_EQ(answered(query, 56, encode(lie)).error().kind, Kind::kMalformed);
  }
}

TEST_F(Queries, AJoinIsCheckedBeforeItIsBelieved) {
  const auto query = sa::join(kGroup, kOurs, kDefaultPKey);
  McMemberRecord record{.mgid = kGroup, .qkey = QKey{7}, .mlid = Lid{0xc001}, .mtu = Mtu::k4096};
  EXPECT_EQ(answered(query, 56, encode(record))->qkey, QKey{7});
  record.mlid = Lid{4};
  EXPECT_FALSE(answered(query, 56, encode(record)));
}

TEST_F(Queries, ADirectedSmpCarriesItsRouteAndItsDirectionBitIsNoStatus) {
  ask(smp::get<PortInfo>(smp::Route{1, 17}, 3, 0xabc).request);
  const Datagram sent = take();
  EXPECT_EQ(sent.peer.lid, kPermissiveLid);
  EXPECT_EQ(field<std::uint64_t>(sent, 0), 0x01810101'0000'00'02U);
  EXPECT_EQ(field<std::uint64_t>(sent, 24), 0xabcU);
  EXPECT_EQ(field<std::uint32_t>(sent, 32), 0xffffffffU);
  EXPECT_EQ(field<std::uint32_t>(sent, 128), 0x00011100U);
  deliver(answer_to(sent, 0x8000));
  EXPECT_TRUE(replies.at(0));
}

TEST_F(Queries, ReportsFromTheSaAreAcknowledgedAndOthersAreNot) {
  std::vector<Notice> notices;
  sa::on_report(*engine, [&notices](const Notice& notice) { notices.push_back(notice); });
  Datagram report{.peer = {kSmLid}, .bytes = {1, 3, 2, 6}};
  report.bytes[17] = 2;
  report.bytes[56 + 5] = 66;
  report = with_payload(report, 56 + 16, kGroup.bytes);
  deliver(report);
  EXPECT_EQ(take().bytes[3], 0x86);
  report.peer.lid = Lid{9};
  deliver(report);
  ASSERT_EQ(notices.size(), 1U);
  EXPECT_EQ(notices[0].trap, Trap::kGroupCreated);
  EXPECT_EQ(notices[0].subject(), kGroup);
  EXPECT_EQ(count("dropped_misaddressed"), 1U);
}

TEST(Tables, OneThatEndsInsideARecordIsAnError) {
  EXPECT_EQ(sa::read_table<NodeRecord>({{}, 0, 112, Bytes(224)})->size(), 2U);
  EXPECT_FALSE(sa::read_table<NodeRecord>({{}, 0, 112, Bytes(200)}));
  EXPECT_FALSE(sa::read_table<NodeRecord>({{}, 0, 56, Bytes(224)}));
  EXPECT_FALSE(sa::read_table<NodeRecord>({{}, 0, 0, Bytes(224)}));
}

TEST(Tables, APKeyBlocksNumberIsReadInEitherByteOrder) {
  for (const std::size_t at : {2, 3}) {
    Bytes bytes(72);
    bytes[at] = 3;
    EXPECT_EQ(decode<PKeyTableRecord>(bytes)->block, 3);
  }
}

TEST(Counters, AreClearedWithTheMasksOfIbqueryerrors) {
  const auto masks = [](const ClassPortInfo& agent, perf::Counters which) {
    std::vector<std::uint64_t> found;
    for (const auto& query : perf::clear({Lid{4}}, 7, agent, which)) {
      const Bytes& payload = query.request.payload;
      EXPECT_EQ(query.request.method, Method::kSet);
      found.push_back(std::uint64_t{payload[18]} << 56 | load_be<std::uint64_t>(payload.data()));
    }
    return found;
  };
  using Masks = std::vector<std::uint64_t>;
  const ClassPortInfo modern{.capability_mask = 0x1200, .capability_mask2 = 2};
  EXPECT_EQ(masks({}, perf::Counters::kAll), Masks{0x00'07'ffff'00000000});
  EXPECT_EQ(masks(modern, perf::Counters::kErrors),
            (Masks{0x01'07'0fff'00000000, 0x00'07'0000'00001fff}));
  EXPECT_EQ(masks({.capability_mask = 0x400}, perf::Counters::kAll),
            (Masks{0x00'07'ffff'00000000, 0x00'07'000f'00000000}));
}

TEST(Describe, NamesFromTheFabricAreNeverEscapes) {
  EXPECT_EQ(describe(NodeDescription{"a\x1b[2J\\\n"}).at(0).text, "a\\x1b[2J\\x5c\\x0a");
  EXPECT_EQ(decode<NodeDescription>(Bytes(70, 'x'))->text, std::string(64, 'x'));
}

TEST(SaAddress, FindsTheDefaultPartitionByValueAndPrefersFullMembership) {
  const auto index = [](std::vector<PKey> keys) { return sa_address(kSmLid, 0, keys).pkey_index; };
  EXPECT_EQ(index({PKey{0x8001}, PKey{0x7fff}}), 1);
  EXPECT_EQ(index({PKey{0x8001}, PKey{0x7fff}, PKey{0xffff}}), 2);
  EXPECT_EQ(to_string(sa_address(kSmLid, 0, {}, kOurs.prefix()).grh->gid), "fe80::200:0:0:2");
}

}  // namespace
}  // namespace ibpmd::mad::test
