// Datagrams and MADs between processes, over the tables that OpenSM programmed.
#include <fcntl.h>
#include <infiniband/umad.h>
#include <infiniband/umad_sa.h>
#include <infiniband/umad_sa_mcm.h>

#include <csignal>

#include "sim/on_host.hpp"

namespace ibpmd::sim::test {
namespace {

constexpr ibv_gid kBroadcast{
    {0xff, 0x12, 0x40, 0x1b, 0xff, 0xff, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 0xff, 0xff}};

// One agent for the SA.
struct SaPort {
  explicit SaPort(uint32_t flags = 0) : fd(umad_open_port(nullptr, 0)) {
    umad_reg_attr wanted{UMAD_CLASS_SUBN_ADM, UMAD_SA_CLASS_VERSION, flags, {}, 0, 1};
    if (umad_register2(fd, &wanted, &agent) != 0 || umad_get_port(nullptr, 0, &port) != 0)
      throw std::runtime_error("cannot open umad");
  }

  umad_sa_packet& mad() { return *static_cast<umad_sa_packet*>(umad_get_mad(buffer.data())); }

  void prepare(uint8_t method, uint16_t attribute) {
    std::ranges::fill(buffer, 0);
    mad().mad_hdr = {1, UMAD_CLASS_SUBN_ADM, 2, method, 0, 0, htobe64(7), htobe16(attribute), 0, 0};
    umad_set_addr(buffer.data(), port.sm_lid, 1, 0, UMAD_QKEY);
  }

  // These return 0 or an errno.
  int send(int timeout_ms = 20000) {
    return umad_send(fd, agent, buffer.data(), 256, timeout_ms, 0) == 0 ? 0 : errno;
  }
  int receive(int room = 256) {
    length = room;
    return umad_recv(fd, buffer.data(), &length, 30000) >= 0 ? umad_status(buffer.data()) : errno;
  }

  void join_broadcast() {
    prepare(UMAD_METHOD_SET, UMAD_SA_ATTR_MCMEMBER_REC);
    mad().comp_mask = htobe64(0x10083);
    auto& record = *reinterpret_cast<umad_sa_mcmember_record*>(mad().data);
    std::memcpy(record.mgid, &kBroadcast, 16);
    std::memcpy(record.portgid, &port.gid_prefix, 8);
    std::memcpy(record.portgid + 8, &port.port_guid, 8);
    record.pkey = 0xffff;
    record.scope_state = 1;
    if (send() != 0 || receive() != 0 || mad().mad_hdr.status != 0)
      throw std::runtime_error("join");
  }

  int fd;
  uint32_t agent = 0;
  umad_port_t port{};
  int length = 0;
  std::vector<uint64_t> buffer = std::vector<uint64_t>(8192);
};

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
