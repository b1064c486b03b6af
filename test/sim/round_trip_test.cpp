// A topology comes back from ibnetdiscover as it went in, or `up` says how it does not.
#include <filesystem>
#include <set>

#include "ibpmd/sim/fabric/text.hpp"
#include "sim/on_host.hpp"

namespace ibpmd::sim::test {
namespace {

// An LMC, both kinds of port 0, a port 0 with its own GUID, ids of 0, FDR10, a narrow link, quotes
// in a description, and adapters with one of two ports cabled.
constexpr std::string_view kMixedSubnet = R"(
vendid=0x2c9
devid=0xc738
sysimgguid=0x1fff
switchguid=0x1000(1001)
Switch 8 "S-0000000000001000" # "rack "A" leaf" base port 0 lid 3 lmc 0
[1] "H-0000000000002000"[1](2001) # "alpha  HCA-1" lid 16 4xFDR10
[2] "H-0000000000003000"[2](3002) # "beta # 2" lid 12 1xSDR
[7] "S-0000000000005000"[1] # "spine" lid 40 12xQDR

vendid=0x0
devid=0x0
sysimgguid=0x5000
switchguid=0x5000(5000)
Switch 4 "S-0000000000005000" # "spine" enhanced port 0 lid 40 lmc 2
[1] "S-0000000000001000"[7] # "rack "A" leaf" lid 3 12xQDR
[2] "H-0000000000004000"[1](4000) # "gamma" lid 49148 2xHDR

vendid=0x2c9
devid=0x1003
sysimgguid=0x2003
caguid=0x2000
Ca 2 "H-0000000000002000" # "alpha  HCA-1"
[1](2001) "S-0000000000001000"[1] # lid 16 lmc 2 "rack "A" leaf" lid 3 4xFDR10

vendid=0x1175
devid=0x7322
caguid=0x3000
Ca 2 "H-0000000000003000" # "beta # 2"
[2](3002) "S-0000000000001000"[2] # lid 12 lmc 2 "rack "A" leaf" lid 3 1xSDR

vendid=0x2c9
devid=0x101b
sysimgguid=0x4000
caguid=0x4000
Ca 1 "H-0000000000004000" # "gamma"
[1](4000) "S-0000000000005000"[2] # lid 49148 lmc 2 "spine" lid 40 2xHDR
)";

// Each node's lines. Their order, and the kind of blank between fields, depend on the tool.
std::set<std::string> records_in(std::string_view text) {
  std::set<std::string> records;
  std::string record;
  for (const std::string& line : split(std::string(text) + "\n\n", '\n')) {
    if (line.empty() && !record.empty()) records.insert(std::exchange(record, ""));
    if (!line.empty() && line[0] != '#') record += cli::join(cli::split(line, " \t"), " ") + "\n";
  }
  return records;
}

void expect_round_trip(const std::string& file) {
  EXPECT_EQ(must("ibpmd-sim up --topology '" + file + "'"), "");
  EXPECT_EQ(records_in(must("ibpmd-sim exec h1 -- ibnetdiscover")), records_in(read_text(file)));
  EXPECT_EQ(shell("grep -h 'ERR\\|rror' sim/ibpmd-subnet/opensm-*/opensm.log | head").output, "");
}

TEST(RoundTrip, KeepsEveryFieldAndOpenSmLogsNoError) {
  const Subnet subnet;
  write_text("mixed.topo", kMixedSubnet);
  expect_round_trip("mixed.topo");
  EXPECT_TRUE(shell("ibpmd-sim exec h1 -- smpquery nodedesc 19").says("alpha  HCA-1"));
}

TEST(RoundTrip, KeepsARealCluster) {
  const char* data = getenv("IBPMD_TEST_DATA");
  const std::string file = std::string(data ? data : "") + "/topologies/ndr-40sw-582ca.topo";
  if (!std::filesystem::exists(file)) GTEST_SKIP() << "no " << file;
  const Subnet subnet;
  expect_round_trip(file);
}

TEST(RoundTrip, UpSaysWhichAddressesAndNamesItChanged) {
  const Subnet subnet;
  write_text("odd.topo", R"(Switch 4 "s"
Ca 1 "h2"
[1] "s"[1] # lid 4 lmc 1
Ca 1 "b"
[1] "s"[2] # lid 4 lmc 1
Ca 1 "c"
[1] "s"[3] # lid 9 lmc 0
Ca 1 "island"
)");
  const Outcome up = shell("ibpmd-sim up --topology odd.topo");
  EXPECT_EQ(up.status, 0);
  for (const char* change :
       {"\"b\" gets LID 2, as 4 is taken", "\"c\" gets LMC 1, not 0",
        "\"c\" gets LID 6, as 9 is not aligned", "to \"island\"", "\"h2\" is h1 in commands"})
    EXPECT_TRUE(up.says(change)) << up.output;
  EXPECT_TRUE(shell("ibpmd-sim exec c -- ibstat").says("Base lid: 6"));
}

TEST(RoundTrip, AnLmcOptionKeepsTheFilesLids) {
  const Subnet subnet;
  write_text("mixed.topo", kMixedSubnet);
  EXPECT_TRUE(shell("ibpmd-sim up --topology mixed.topo --sm-option lmc=1").says("LMC 1, not 2"));
  EXPECT_TRUE(shell("ibpmd-sim exec h1 -- ibstat").says("Base lid: 16\n\t\tLMC: 1"));
}

TEST(RoundTrip, OutputThatWasSavedWithItsWarningsLoads) {
  const Subnet subnet("--hosts 3");
  must(
      "ibpmd-sim fault h3 wedge; ibpmd-sim exec h1 -- ibnetdiscover -t 50 -s -m -g -f > saved "
      "2>&1");
  const Outcome up = shell("ibpmd-sim down; ibpmd-sim up --topology saved");
  EXPECT_EQ(up.status, 0) << up.output;
  EXPECT_TRUE(up.says("warning(s) of ibnetdiscover's")) << up.output;
  EXPECT_EQ(must("ibpmd-sim exec h1 -- ibhosts | wc -l"), "2\n");
}

}  // namespace
}  // namespace ibpmd::sim::test
