// The ibpmd-sim command, and stock programs under it.
#include <filesystem>

#include "sim/on_host.hpp"
#include "sim/sa_port.hpp"

namespace ibpmd::sim::test {
namespace {

void expect_says(const std::string& command, const std::string& text, int status = 0) {
  const Outcome outcome = shell(command);
  EXPECT_EQ(outcome.status, status) << command << "\n" << outcome.output;
  EXPECT_TRUE(outcome.says(text)) << command << "\n" << outcome.output;
}

// Prints a Python expression in `s`, the status.
std::string status(const std::string& expression) {
  return must(
      "ibpmd-sim status --json | python3 -c 'import json, sys; s = json.load(sys.stdin); "
      "print(" +
      expression + ", end=\"\")'");
}

using StockPrograms = EitherHca;
ON_EITHER_HCA(StockPrograms);

TEST_P(StockPrograms, ShowTheSubnet) {
  up();
  const std::string on = "ibpmd-sim exec h2 -- ";
  expect_says(on + "ibv_devinfo -v", is_mlx5() ? "25.0 Gbps" : "14.0 Gbps");
  expect_says(on + "ibstat", is_mlx5() ? "Rate: 100" : "Rate: 56");
  expect_says(on + "ibnetdiscover", is_mlx5() ? "lid 1 4xEDR" : "lid 1 4xFDR");
  expect_says(on + "smpquery nodedesc 1", "h1 " + GetParam() + "_0");
  expect_says(on + "saquery -g", "ff12:401b:ffff::ffff:ffff");
  expect_says(on + "perfquery -x 1", "PortUnicastXmitPkts");
}

TEST_P(StockPrograms, ExchangeDatagrams) {
  up();
  const std::string port = std::to_string(20000 + getpid() % 10000);
  for (const auto& [program, result] : {std::pair{"ibv_ud_pingpong -c -e -n 100", "100 iters"},
                                        {"ib_send_bw -c UD -s 1024 -n 300 -F", " 1024 "}}) {
    const std::string run = " -- timeout 60 " + std::string(program) + " -p " + port;
    expect_says("ibpmd-sim exec h1" + run +
                    " > server & for i in $(seq 600); do ss -Hltn 'sport = :" + port +
                    "' | grep -q . && break; sleep 0.05; done; ibpmd-sim exec h2" + run +
                    " 127.0.0.1 && wait $!",
                result);
  }
}

TEST(Program, DownLeavesNoProcessAndNoFile) {
  const Subnet subnet("--standby-sm h2");
  const std::string pids = status(R"(s["pid"], *(m["pid"] for m in s["sms"]))");
  must("ibpmd-sim exec h1 -- true; ibpmd-sim down");
  EXPECT_EQ(shell("for p in " + pids + "; do cat /proc/$p/cmdline 2>/dev/null; done").output, "");
  EXPECT_TRUE(std::filesystem::is_empty(subnet.folder));
  expect_says("ibpmd-sim status", "start one with `ibpmd-sim up`", 1);
  must("ibpmd-sim down");
}

TEST(Program, StartsAgainAfterItsDaemonWasKilledButNotWhileItLives) {
  const Subnet subnet("");
  expect_says("ibpmd-sim up", "already up", 1);
  must("kill -KILL " + status(R"(s["pid"])"));
  EXPECT_TRUE(eventually([] { return shell("ibpmd-sim up").status == 0; }));
}

TEST(Program, ExecKeepsTheProcessIdAndTheExitStatus) {
  const Subnet subnet("");
  expect_says("export P=$$; exec ibpmd-sim exec h1 -- sh -c 'test $P = $$ && echo same; exit 7'",
              "same", 7);
  expect_says("ibpmd-sim exec h1 -- no-such-program", "cannot run no-such-program", 127);
}

TEST(Program, WorksFromAndInPathsThatAreLongOrHaveSpaces) {
  const Subnet subnet;
  const std::string folder = subnet.folder + "/a b/" + std::string(120, 'x');
  setenv("IBPMD_SIM_DIR", folder.c_str(), 1);
  must(
      "mkdir -p 'my tree/app/sim' 'my tree/lib/sim' && cp \"$IBPMD_BUILD_DIR\"/lib/sim/*.so "
      "'my tree/lib/sim' && cp \"$IBPMD_BUILD_DIR\"/app/sim/ibpmd-sim 'my tree/app/sim'");
  const std::string sim = "'my tree/app/sim/ibpmd-sim'";
  expect_says(sim + " up && " + sim + " exec h2 -- ibv_devinfo", "PORT_ACTIVE");
}

TEST(Program, PortsWaitForASubnetManager) {
  const Subnet subnet("--no-sm");
  const std::string state = R"(s["hosts"][1]["devices"][0]["ports"][0]["state"], len(s["groups"]))";
  EXPECT_EQ(status(state), "INIT 0");
  must("ibpmd-sim sm start");
  EXPECT_EQ(status(state), "ACTIVE 1");
}

TEST(Program, AStandbyTakesOverAndHandsBack) {
  const Subnet subnet("--sm-host h1 --standby-sm h2");
  const auto managers = [] {
    return status(R"(*sorted(m["host"] + m["state"] for m in s["sms"]))");
  };
  EXPECT_EQ(managers(), "h1master h2standby");
  must("ibpmd-sim sm stop");
  EXPECT_TRUE(eventually([&] { return managers() == "h2master"; }));
  must("ibpmd-sim sm start");
  EXPECT_EQ(managers(), "h1master h2standby");
}

TEST(Program, ShapesHostsAndPorts) {
  const Subnet subnet(
      "--device-name ibp1s0 --rate 2xNDR --set h1:devices=2 --set h1/ibp1s0:ports=2 "
      "--set h1/ibp1s0/1:ethernet --set h1/ibp1s0/2:down --set h2:devices=0");
  EXPECT_EQ(
      status(
          R"(*(d["name"] + p["link_layer"][0] + p["state"] for d in s["hosts"][0]["devices"] for p in d["ports"]))"),
      "ibp1s0EACTIVE ibp1s0IDOWN ibp1s1IACTIVE");
  expect_says("ibpmd-sim exec h1 -- ibstat ibp1s1", "Rate: 200");
  expect_says("ibpmd-sim exec h2 -- ibv_devinfo", "No IB devices found", 255);
}

TEST(Program, EverySampleComesUp) {
  unsigned samples = 0;
  for (const auto& [option, folder] :
       {std::pair{"--topology", "/topologies"}, {"--hosts 3 --partitions", "/partitions"}}) {
    for (const auto& file :
         std::filesystem::directory_iterator(IBPMD_CONFIG_DIR + std::string(folder))) {
      const Subnet subnet(std::string(option) + " '" + file.path().string() + "'");
      expect_says("ibpmd-sim exec h2 -- saquery -g", "ff12:401b:ffff::ffff:ffff");
      ++samples;
    }
  }
  EXPECT_GE(samples, 4);
}

TEST(Program, ManagesARealClusterWithItsOwnLids) {
  const char* data = getenv("IBPMD_TEST_DATA");
  const std::string file = std::string(data ? data : "") + "/topologies/ndr-40sw-582ca.topo";
  if (!std::filesystem::exists(file)) GTEST_SKIP() << "no " << file;
  const Subnet subnet("--topology '" + file + "'");
  EXPECT_EQ(must("ibpmd-sim exec h582 -- saquery | grep -c NodeRecord"), "622\n");
  expect_says("ibpmd-sim exec 'a08-p1-dgx-04-c17 mlx5_5' -- ibstat", "Base lid: 657");
  expect_says("ibpmd-sim exec 'Mellanox Technologies Aggregation Node' -- true", "40 nodes", 1);
}

TEST(Program, UpAndStatusFollowOpenSmsKeys) {
  const Subnet subnet(
      "--sm-option m_key=0x1234 --sm-option m_key_protection_level=2 --sm-option sa_key=0x55 "
      "--standby-sm h2");
  EXPECT_EQ(status(R"(*sorted(m["state"] for m in s["sms"]))"), "master standby");
  on_host("h1", [] { SaPort().join_broadcast(); });
  EXPECT_EQ(status(R"(*(m["host"] for m in s["groups"][0]["members"]))"), "h1");
}

TEST(Program, AFailedUpKeepsTheLogThatItNames) {
  const Subnet subnet;
  must(R"(printf '#!/bin/sh\necho the cause > opensm.log\n' > opensm; chmod +x opensm)");
  const std::string log = subnet.folder + "/sim/ibpmd-failed-opensm.log";
  expect_says("PATH=$PWD:$PATH ibpmd-sim up", "OpenSM ended; see " + log, 1);
  EXPECT_EQ(must("cat " + log), "the cause\n");
  must("ibpmd-sim up");
}

TEST(Program, ASubnetsFilesAreItsOwnersAloneWhateverTheUmask) {
  for (const std::string mask : {"000", "777"}) {
    const Subnet subnet;
    must("umask " + mask + "; ibpmd-sim up && ibpmd-sim exec h1 -- ibstat");
    EXPECT_EQ(must("stat -c %a sim sim/ibpmd-subnet; find sim ! -type l -perm /077"), "700\n700\n");
  }
}

TEST(Program, AnotherUserIsRefusedEvenIfTheFilesLetThemIn) {
  if (geteuid() != 0) GTEST_SKIP() << "needs root, to be another user";
  const Subnet subnet("");
  must("cp \"$IBPMD_BUILD_DIR\"/app/sim/ibpmd-sim . && chmod -R a+rwX .");
  expect_says("setpriv --reuid 65534 ./ibpmd-sim down", "belongs to another user", 1);
  on_host("h1", [] {
    ASSERT_EQ(setuid(65534), 0);
    EXPECT_NE(ibpmd_sim_fault("h2 link-down"), 0);
  });
  EXPECT_EQ(status(R"(s["hosts"][1]["devices"][0]["ports"][0]["state"])"), "ACTIVE");
}

TEST(Program, BadOptionsAreNamedAndLeaveNothing) {
  const Subnet subnet;
  must("echo 'Default=0x7fff ALL=full;' > bad.conf");
  for (const auto& [options, message] : {
           std::pair{"--hosts 0", "from 1 to"},
           {"--hosts", "needs a value"},
           {"--host 2", "did you mean '--hosts'?"},
           {"--hosts 2 --hosts 3", "given twice"},
           {"--hosts 010", "write 0x010 if it is hexadecimal, or 10 if"},
           {"3", "only options"},
           {"--hca mlx6", "mlx5 or mlx4"},
           {"--topology missing", "No such file"},
           {"--hosts 2 --topology x", "not both"},
           {"--partitions bad.conf", "line 1"},
           {"--set h3:down", "no 'h3'"},
           {"--set h1:mtu=1500", "256, 512"},
           {"--set h1:purple", "no property 'purple'"},
           {"--set h1/mlx5_0:devices=2", "is for a host"},
           {"--hosts 16000 --devices 32", "LIDs that exist"},
           {"--sm-option m_kye=0x1", "Unrecognized token"},
           {"--sm-option sa_key=55", "write 0x55 if it is hexadecimal, or 0x37 if"},
           {"--sm-option sweep_interval=010", "or 10 if it is decimal"},
           {"--sm-option sweep_interval=ten", "Parsing error"},
           {"--sm-option consolidate_ipv6_snm_req=true", "takes TRUE or FALSE"},
           {"--sm-host h9", "h1 to h2"},
           {"--device-name ../x", "a device name is"},
       }) {
    expect_says(std::string("ibpmd-sim up ") + options, message, 1);
    EXPECT_FALSE(std::filesystem::exists("sim")) << options;
  }
}

TEST(Program, BadFaultsAreNamedAndChangeNothing) {
  const Subnet subnet("");
  const std::string ports = R"([(d["state"], d["ports"]) for d in s["hosts"][0]["devices"]])";
  const std::string before = status(ports);
  for (const auto& [words, message] : {
           std::pair{"h1", "the kinds are"},
           {"h1 melt", "no fault 'melt'"},
           {"h3 fatal", "h1 to h2"},
           {"h1/mlx5_7 fatal", "h1/mlx5_0/1"},
           {"s1 fatal", "no adapter"},
           {"h1 fatal thrice", "'thrice'"},
           {"h1 fatal 10 20", "one time"},
           {"h1 loss 5", "from 0 to 1"},
           {"h1 mad-delay -1", "from 0 to"},
           {"h1 fail-command", "fail-command N"},
           {"h1 fail-command 1 EWHAT", "ENOMEM"},
           {"h1 add other", "remove it first"},
       })
    expect_says(std::string("ibpmd-sim fault ") + words, message, 1);
  EXPECT_EQ(status(ports), before);
}

}  // namespace
}  // namespace ibpmd::sim::test
