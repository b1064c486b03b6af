// Topology files, and packets as they are on a cable.
#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>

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
    Topology nodes = parse_topology(cli::load_text(path), path);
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
           {"Switch 4 \"a\"", "f has no Ca or Hca line"},
       }) {
    try {
      parse_topology(text, "f");
      ADD_FAILURE() << text;
    } catch (const std::runtime_error& error) {
      EXPECT_TRUE(std::string_view(error.what()).starts_with(message)) << error.what();
    }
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
