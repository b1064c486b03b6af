// Topology files, and packets as they are on a cable.
#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>

#include "app/failure_of.hpp"
#include "ibpmd/sim/fabric/text.hpp"
#include "ibpmd/sim/fabric/topology.hpp"
#include "ibpmd/sim/fabric/wire.hpp"

namespace ibpmd::sim {
namespace {

constexpr std::string_view kDiscovered =
    "# Topology file\n\nvendid=0x2c9\ndevid=0xd2f2\nswitchguid=0xa0(a0)\n"
    "Switch\t8 \"S-a0\"\t\t# \"leaf one\" enhanced port 0 lid 73 lmc 0\n"
    "[3]\t\"H-b0\"[2](b2) \t\t# \"node 7\" lid 647 2xNDR\n\ncaguid=0xb0\n"
    "Ca\t2 \"H-b0\"\t\t# \"node 7\"\n"
    "[2](b2) \t\"S-a0\"[3]\t\t# lid 647 lmc 0 \"leaf one\" lid 73 2xNDR\n";

std::string with_each(char wanted, std::string_view replacement) {
  std::string text;
  for (const char c : kDiscovered) text += c == wanted ? replacement : std::string_view(&c, 1);
  return text;
}

TEST(Topology, ReadsTheSameHoweverItWasSaved) {
  std::string utf16 = "\xff\xfe";
  for (const char c : with_each('\n', "\r\n")) utf16 += {c, '\0'};
  const std::string path = ::testing::TempDir() + "/topology-" + std::to_string(getpid());
  for (const std::string& saved :
       {std::string(kDiscovered), with_each('\n', "\r\n"), with_each('\n', "\r"),
        "\xef\xbb\xbf" + std::string(kDiscovered), utf16, with_each('\n', " \n\n  # note\n  "),
        with_each('\t', "\xc2\xa0"), std::string(kDiscovered.substr(0, kDiscovered.size() - 1))}) {
    write_text(path, saved);
    Changes changes;
    Topology nodes = parse_topology(cli::load_text(path), path, changes);
    EXPECT_EQ(changes.lines(), Words{});
    ASSERT_EQ(nodes.size(), 2);
    const Port& port = *nodes[1].port(2);
    EXPECT_EQ(nodes[1].name, "node 7");
    EXPECT_EQ(port.guid(), Guid{0xb2});
    EXPECT_EQ(port.planned_lid, Lid{647});
    EXPECT_EQ(port.peer, nodes[0].port(3));
    EXPECT_EQ(port.rate.gbps(), 200);
    EXPECT_EQ(nodes[0].port(0)->planned_lid, Lid{73});
  }
  std::filesystem::remove(path);
}

TEST(Topology, NamesTheLineOfAMistake) {
  for (const auto& [text, message] : {
           std::pair{"Hca 1 \"a\"\n[2] \"a\"[1]", "f:2: \"a\" has ports 1 to 1, not 2"},
           {"Hca 1 \"a\"\n\n[1] \"b\"[1]", "f:3: no Switch or Ca line defines \"b\""},
           {"Hca 1 \"a\"\nHca 1 \"a\"", "f:2: \"a\" is defined twice"},
           {"Hca 1 \"a\"\n[1] \"a\"[1]", "f:2: a port cannot be cabled to itself"},
           {"Hca 1 \"a", "f:1: a closing quote is missing"},
           {"[1] \"a\"[1]", "f:1: a [PORT] line must follow"},
           {"Hub 4 \"a\"", "f:1: expected Switch"},
           {"Switch 300 \"a\"", "f:1: give 1 to 254 ports"},
           {"caguid=0x1\nCa 1 \"a\"\ncaguid=0x1\nCa 1 \"b\"", "f:4: GUID 0x1 already belongs"},
           {"Hca 2 \"a\"\n[1] \"b\"[1]\n[2] \"b\"[1]\nHca 1 \"b\"",
            "f:3: port 1 of \"b\" is already"},
           {"CA    12  1 0x0202c90300000c00 4x EDR - SW",
            "f:1: this is from `ibnetdiscover --ports`"},
           {"Ca\t : 0x0202c90300000100 ports 1", "f:1: this is from `ibnetdiscover --list`"},
           {"CA: h1 mlx5_0:", "f:1: this is from iblinkinfo"},
           {"Switch 4 \"a\"", "f has no Ca or Hca line"},
       }) {
    try {
      Changes changes;
      parse_topology(text, "f", changes);
      ADD_FAILURE() << text;
    } catch (const std::runtime_error& error) {
      EXPECT_TRUE(std::string_view(error.what()).starts_with(message)) << error.what();
    }
  }
}

// Each of these has always loaded, and must go on to.
TEST(Topology, SaysWhatItCannotKeep) {
  const std::string pair = "Ca 1 \"b\"\nCa 1 \"a\"\n[1] \"b\"[1] ";
  for (const auto& [text, change] : std::vector<std::pair<std::string, std::string>>{
           {pair + "# lid 010", "f:3: 'lid 010' is read as decimal 10"},
           {pair + "# lid 65537", "f:3: 65537 is no unicast LID, so port 1 of \"a\" gets another"},
           {pair + "# lmc 9", "f:3: lmc 9 is ignored"},
           {pair + "# 4xZDR", "f:3: the rate 4xZDR is not simulated"},
           {pair + "s=2", "f:3: 's=2' is ignored"},
           {pair + "# 4xQDR\n[1] \"b\"[1] # 1xQDR", "f:4: an earlier line gave this link another"},
           {pair + "# lid 5\n[1] \"b\"[1] # lid 6", "f:4: port 1 of \"a\" keeps LID 5"},
           {"devid=0x12345\n" + pair, "f:1: 0x12345 has more than 16 bits"},
           {"caguid=0x12g4\n" + pair, "f:1: 'g4' is ignored"},
           {"caguid=0x0\n" + pair, "f:2: the GUID 0x0 becomes"},
           {"Ca 1 \"a\" # \"tab\tbed\"", "f:1: the description becomes \"tab?bed\""},
           {"Ca 1 \"" + std::string(64, 'a') + "\"", "f:1: ibnetdiscover shows only 63"},
       }) {
    Changes changes;
    parse_topology(text, "f", changes);
    ASSERT_EQ(changes.lines().size(), 1) << text;
    EXPECT_TRUE(changes.lines()[0].starts_with(change)) << changes.lines()[0];
  }
}

TEST(Topology, LeavesARouterOutAndSaysSo) {
  Changes changes;
  const Topology nodes = parse_topology(
      "Ca 1 \"a\"\n[1] \"r\"[1]\nrtguid=0x7\nRt 2 \"r\"\n[1] \"a\"[1]", "f", changes);
  ASSERT_EQ(nodes.size(), 1);
  EXPECT_EQ(nodes[0].ports[0].peer, nullptr);
  EXPECT_TRUE(changes.lines().at(0).starts_with("f:4: routers are not simulated"));
}

TEST(Topology, IsRefusedBrieflyPastEachLimit) {
  const auto many = [](unsigned count, const char* start) {
    std::string text;
    for (unsigned i = 0; i < count; ++i) text += fmt::format("{} \"n{}\"\n", start, i);
    return text;
  };
  for (const auto& [text, message] : {
           std::pair{many(100'000, "Switch 36"), "f:8193: the subnet has more switches than"},
           {many(2000, "Switch 254"), "f:1575: the subnet has more ports than the limit of 400000"},
           {many(6000, "Ca 9"), "f:5462: the subnet has more switches and adapter ports than"},
           {std::string(1 << 20, 'x'), "f:1: expected Switch"},
           {"Ca 1 \"a\"\n[1] \"" + std::string(1 << 20, 'x') + "\"[1]", "f:2: no Switch or Ca"},
       }) {
    Changes changes;
    const std::string failure =
        failure_of([&, &file = text] { return parse_topology(file, "f", changes); });
    EXPECT_TRUE(failure.starts_with(message)) << failure;
    EXPECT_LT(failure.size(), 200);
  }
}

TEST(Wire, RefusesEveryTruncationOfAPacket) {
  const Header header{.dlid = Lid{5}, .has_grh = true, .has_immediate = true, .immediate = 9};
  const Bytes payload{1, 2, 3, 4, 5}, whole = wire::encode(header, payload);
  EXPECT_EQ(wire::decode(whole).value().payload, payload);
  EXPECT_EQ(wire::decode(whole).value().header.immediate, 9);
  for (size_t size = 0; size < whole.size(); ++size)
    EXPECT_FALSE(wire::decode(ByteView(whole).first(size))) << size;
}

TEST(Wire, ReproducesTheDatagramsOfARealCaptureWithBothCrcs) {
  const char* data = getenv("IBPMD_TEST_DATA");
  std::ifstream file(std::string(data ? data : "") + "/captures/infiniband.pcap", std::ios::binary);
  if (!file) GTEST_SKIP() << "no captures/infiniband.pcap in $IBPMD_TEST_DATA";
  const Bytes capture{std::istreambuf_iterator<char>(file), {}};
  unsigned datagrams = 0;
  for (ByteView rest = ByteView(capture).subspan(24); !rest.empty();
       rest = rest.subspan(16 + load<uint32_t>(&rest[8]))) {
    const ByteView real = rest.subspan(32, load_be<uint16_t>(&rest[30]));
    const auto packet = wire::decode(real.first(real.size() - 2));
    if (!packet) continue;  // Connected mode.
    const Bytes record = wire::capture_record(wire::encode(packet->header, packet->payload), {});
    EXPECT_EQ(to_bytes(ByteView(record).subspan(32)), to_bytes(real)) << "datagram " << datagrams;
    ++datagrams;
  }
  EXPECT_EQ(datagrams, 24);
}

}  // namespace
}  // namespace ibpmd::sim
