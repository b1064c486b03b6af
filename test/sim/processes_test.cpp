// Datagrams and MADs between processes, over the tables that OpenSM programmed.
#include <fcntl.h>
#include <sys/ptrace.h>
#include <sys/wait.h>

#include <csignal>
#include <filesystem>

#include "ibpmd/sim/common/reader_watch.hpp"
#include "sim/on_host.hpp"
#include "sim/sa_port.hpp"

namespace ibpmd::sim::test {
namespace {

// Publishes its QP number, and takes numbered datagrams until it is killed.
std::function<bool()> sink(std::atomic<uint32_t>& qpn, std::atomic<uint32_t>& misordered) {
  return [&] {
    UdPort port({.depth = 1024});
    port.post_receives(1024);
    qpn = port.qp->qp_num;
    for (uint32_t next = 0;; usleep(50)) {
      for (const ibv_wc& arrival : UdPort::poll(port.receive_cq)) {
        uint32_t number = 0;
        UdPort::payload(arrival).copy(reinterpret_cast<char*>(&number), sizeof number,
                                      kNumberOffset);
        misordered += number < std::exchange(next, number + 1);
        port.post_receives(1);
      }
    }
    return false;
  };
}

struct Processes : ::testing::Test {
  void stream(unsigned count, uint32_t size) {
    ASSERT_TRUE(eventually([&] { return qpn != 0; }));
    on_host("h1", [&] {
      UdPort port({.depth = 512});
      port.aim({2, qpn});
      port.stream(count, size);
    });
  }

  static uint64_t accounted_for() {
    const ibpmd_sim_counters all = counters("all");
    return all.received + all.dropped_no_buffer + all.dropped_unresponsive + all.dropped_no_qp;
  }

  Subnet subnet{"--hosts 3"};
  std::atomic<uint32_t>&qpn = shared_number(), &misordered = shared_number();
};

TEST_F(Processes, EveryDatagramArrivesInOrderOrMeetsADryQueue) {
  const HostProcess receiver("h2", sink(qpn, misordered));
  stream(100'000, 64);
  EXPECT_TRUE(eventually([] { return accounted_for() == 100'000; }));
  EXPECT_EQ(counters("h2").received + counters("h2").dropped_no_buffer, 100'000);
  EXPECT_GE(counters("h2").received, 1024);
  EXPECT_EQ(misordered, 0);
}

TEST_F(Processes, PortCountersOnTheWayAreExact) {
  const HostProcess receiver("h2", sink(qpn, misordered));
  const auto read = [](const std::string& host, const std::string& name) {
    return std::stoull(must("ibpmd-sim exec " + host +
                            " -- cat /sys/class/infiniband/mlx5_0/ports/1/counters/" + name));
  };
  const uint64_t packets = read("h2", "port_rcv_packets"), words = read("h1", "port_xmit_data");
  stream(1000, 101);
  EXPECT_EQ(read("h2", "port_rcv_packets") - packets, 1000);
  EXPECT_EQ(read("h1", "port_xmit_data") - words, 1000 * (8 + 12 + 8 + 104 + 4) / 4);
  EXPECT_TRUE(
      shell("ibpmd-sim exec h3 -- perfquery 4 2 | grep -E 'XmitPkts:\\.+10[0-9][0-9]$'").status ==
      0);
}

TEST_F(Processes, AStoppedReceiverDoesNotBlockItsSenderAndLosesOnlyWhatIsCounted) {
  const HostProcess receiver("h2", sink(qpn, misordered));
  ASSERT_TRUE(eventually([&] { return qpn != 0; }));
  kill(receiver.pid, SIGSTOP);
  stream(5000, 2048);
  EXPECT_GT(counters("h1").dropped_unresponsive, 0);
  kill(receiver.pid, SIGKILL);
  EXPECT_TRUE(eventually([] { return accounted_for() == 5000; })) << accounted_for();
}

// Its patience never ends, so only seeing the stop can make it give up.
bool is_given_up(pid_t pid) {
  ReaderWatch watch(pid, std::chrono::hours(1));
  return eventually([&] { return !watch.is_worth_waiting(0); });
}

TEST_F(Processes, NobodyWaitsForOneThatADebuggerHolds) {
  const HostProcess receiver("h2", [] { return pause() == 0; });
  EXPECT_FALSE(is_stopped(receiver.pid));
  if (ptrace(PTRACE_ATTACH, receiver.pid, nullptr, nullptr) != 0) GTEST_SKIP() << "needs ptrace";
  waitpid(receiver.pid, nullptr, 0);
  EXPECT_TRUE(is_given_up(receiver.pid));
}

TEST_F(Processes, NobodyWaitsForOneInAFrozenCgroup) {
  const std::string own = must("sed -n 's/^0:://p' /proc/self/cgroup | tr -d '\n'");
  const bool is_hybrid = std::filesystem::exists("/sys/fs/cgroup/unified");
  const std::string group = std::string("/sys/fs/cgroup") + (is_hybrid ? "/unified" : "") + own +
                            "/ibpmd-test-" + std::to_string(getpid());
  if (shell("test -e $(dirname " + group + ")/cgroup.procs && mkdir " + group).status != 0)
    GTEST_SKIP() << "needs a cgroup v2 that it may add to";
  {
    const HostProcess receiver("h2", [] { return pause() == 0; });
    EXPECT_EQ(shell("cd " + group + " && echo " + std::to_string(receiver.pid) +
                    " > cgroup.procs && echo 1 > cgroup.freeze")
                  .output,
              "");
    EXPECT_TRUE(is_given_up(receiver.pid));
  }
  EXPECT_TRUE(eventually([&] { return rmdir(group.c_str()) == 0; }));
}

TEST_F(Processes, AStoppedCaptureHoldsUpNobodyAndSaysWhatItMissed) {
  const HostProcess receiver("h2", sink(qpn, misordered));
  must("(sh -c 'echo $$ > pid; exec ibpmd-sim capture /dev/null'; echo $? > status) > log 2>&1 &");
  ASSERT_TRUE(eventually([] { return shell("cat log").says("capturing"); }));
  must("kill -STOP $(cat pid)");
  stream(12'000, 2048);  // More than the daemon keeps for it.
  must("kill -TERM $(cat pid); kill -CONT $(cat pid)");
  EXPECT_TRUE(eventually([] { return shell("cat status").output == "1\n"; }));
  EXPECT_TRUE(shell("cat log").says("packets, sent while this command was stopped"));
}

TEST_F(Processes, TwoOnOneHostHaveDifferentQpsAndReachEachOther) {
  const HostProcess receiver("h1", sink(qpn, misordered));
  ASSERT_TRUE(eventually([&] { return qpn != 0; }));
  on_host("h1", [&] {
    UdPort port;
    EXPECT_NE(port.qp->qp_num, qpn);
    port.aim({1, qpn});
    port.stream(100);
  });
  EXPECT_TRUE(eventually([] { return counters("h1").received == 100; }));
}

TEST_F(Processes, MulticastReachesOnlyPortsThatHaveJoined) {
  const auto listener = [&](bool joins) {
    return [&, joins] {
      UdPort port;
      port.post_receives(64);
      ibv_attach_mcast(port.qp, &kBroadcast, 0xc000);
      if (joins) SaPort().join_broadcast();
      ++qpn;
      return pause() == 0;
    };
  };
  const HostProcess member("h2", listener(true)), stranger("h3", listener(false));
  ASSERT_TRUE(eventually([&] { return qpn == 2; }));
  on_host("h1", [] {
    SaPort().join_broadcast();
    UdPort port;
    port.aim({0xc000, 0xffffff, kBroadcast});
    EXPECT_TRUE(eventually([&] {
      port.stream(1);
      return counters("h2").received > 0;
    }));
  });
  EXPECT_EQ(counters("h3").received, 0);
  EXPECT_TRUE(shell("ibpmd-sim status | grep -E 'ffff:ffff +0xc000 2048 h1 h2$'").status == 0);
}

TEST_F(Processes, ACaptureHoldsEveryPacketOnceAndTsharkDecodesIt) {
  if (shell("command -v tshark").status != 0) GTEST_SKIP() << "tshark is not installed";
  const HostProcess receiver("h2", sink(qpn, misordered));
  must("(sh -c 'echo $$ > pid; exec ibpmd-sim capture all.pcap'; echo $? > status) > log 2>&1 &");
  ASSERT_TRUE(eventually([] { return shell("cat log").says("capturing"); }));
  stream(3000, 1001);
  must("ibpmd-sim exec h1 -- saquery; ibpmd-sim exec h1 -- ibnetdiscover; kill -TERM $(cat pid)");
  ASSERT_TRUE(eventually([] { return shell("cat status").output == "0\n"; }));
  const Outcome decoded = shell(
      "tshark -r all.pcap -T fields -e infiniband.bth.destqp -e infiniband.mad.mgmtclass "
      "-e _ws.malformed 2>/dev/null | sort | uniq -c");
  EXPECT_TRUE(decoded.says(" 3000 0x000201\t\t\n")) << decoded.output;
  EXPECT_TRUE(decoded.says("0x000001\t0x03\t\n")) << decoded.output;
  EXPECT_TRUE(decoded.says("0x000000\t0x81\t\n")) << decoded.output;
  EXPECT_FALSE(decoded.says("alformed")) << decoded.output;
}

TEST(Umad, TheKernelReassemblesATableUnlessTheUserAsksToDoIt) {
  const Subnet subnet("--hosts 9");
  on_host("h1", [] {
    SaPort kernel, user(UMAD_USER_RMPP);
    for (SaPort* sa : {&kernel, &user}) {
      sa->prepare(UMAD_SA_METHOD_GET_TABLE, UMAD_SA_ATTR_NODE_REC);
      ASSERT_EQ(sa->send(), 0);
    }
    EXPECT_EQ(kernel.receive(), ENOSPC);
    EXPECT_EQ(kernel.receive(kernel.length), 0);
    EXPECT_EQ(kernel.length, 56 + 10 * 112);
    EXPECT_EQ(user.receive(), 0);
    EXPECT_EQ(be32toh(user.mad().rmpp_hdr.seg_num), 1);
  });
}

TEST(Umad, APendingTidIsRefusedUntilItHasTimedOut) {
  const Subnet subnet("");
  must("ibpmd-sim sm stop");
  on_host("h1", [] {
    SaPort sa;
    for (const int timeout_ms : {1, 60000}) {
      sa.prepare(UMAD_SA_METHOD_GET_TABLE, UMAD_SA_ATTR_NODE_REC);
      EXPECT_EQ(sa.send(timeout_ms), 0);
      EXPECT_EQ(timeout_ms == 1 ? sa.receive() : sa.send(), timeout_ms == 1 ? ETIMEDOUT : EINVAL);
    }
  });
}

TEST(Umad, APortThatRequiresAGrhReachesTheSaOnlyWithOne) {
  const Subnet subnet("--set h1:grh-required");
  on_host("h1", [] {
    EXPECT_THROW(UdPort{}.aim({2, 5}), std::system_error);
    SaPort sa;
    sa.prepare(UMAD_METHOD_GET, UMAD_ATTR_CLASS_PORT_INFO);
    EXPECT_EQ(sa.send(), EINVAL);
    ib_mad_addr_t& address = *umad_get_mad_addr(sa.buffer.data());
    address.grh_present = 1;
    address.ib_gid.global = {sa.port.gid_prefix, htobe64(0x0200000000000002)};
    ASSERT_EQ(sa.send(), 0);
    EXPECT_EQ(sa.receive(), 0);
    EXPECT_TRUE(address.grh_present);
  });
}

TEST(Umad, ContainersAndVirtualFunctionsLackWhatTheyWereToldTo) {
  const Subnet subnet(
      "--set h1:devices=4 --set h1/mlx5_0:forbidden,umad-forbidden --set h1/mlx5_1:no-umad "
      "--set h1/mlx5_2:no-issm --set h1/mlx5_3:no-qp0");
  on_host("h1", [] {
    const auto error_opening = [](const std::string& node) {
      const std::string path = "/dev/infiniband/" + node;
      const int refusal = access(path.c_str(), R_OK | W_OK) == 0 ? 0 : errno;
      EXPECT_EQ(open(path.c_str(), O_RDWR) >= 0 ? 0 : errno, refusal) << node;
      return refusal;
    };
    EXPECT_EQ(error_opening("uverbs0"), EACCES);
    EXPECT_EQ(error_opening("umad0"), EACCES);
    EXPECT_EQ(error_opening("uverbs1"), 0);
    EXPECT_EQ(error_opening("umad1"), ENOENT);
    EXPECT_EQ(error_opening("umad2"), 0);
    EXPECT_EQ(error_opening("issm2"), ENOENT);
    umad_reg_attr smp{UMAD_CLASS_SUBN_LID_ROUTED, 1, 0, {}, 0, 0};
    uint32_t agent = 0;
    EXPECT_EQ(umad_register2(umad_open_port("mlx5_3", 1), &smp, &agent), EPROTONOSUPPORT);
  });
}

}  // namespace
}  // namespace ibpmd::sim::test
