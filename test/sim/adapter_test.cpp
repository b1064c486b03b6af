// The adapter's data path, through the real libibverbs and its providers.
#include <fcntl.h>
#include <infiniband/mlx5dv.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "sim/on_host.hpp"

namespace ibpmd::sim::test {
namespace {

using Adapter = EitherHca;
ON_EITHER_HCA(Adapter);

constexpr ibv_gid kGroup{{0xff, 0x12, 0x40, 0x1b, 0xff, 0xff, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1}};

ibv_wc only(ibv_cq* cq) {
  const std::vector<ibv_wc> completions = UdPort::poll(cq);
  if (completions.size() != 1)
    throw std::runtime_error(std::to_string(completions.size()) + " completions, not one");
  return completions[0];
}

TEST_P(Adapter, CarriesEverySizeBetweenTwoDevicesAndOnlyWhenStepped) {
  up("--devices 2");
  stepped([] {
    UdPort from, to({.device = 1});
    from.aim(to.address());
    for (size_t size = 0; size <= 4096; size += size < 200 ? 1 : 487) {
      std::string text(size, 0);
      for (size_t i = 0; i < size; ++i) text[i] = static_cast<char>(i * 7 + size);
      to.post_receives(1);
      from.send(text, IBV_SEND_SIGNALED | (size <= 128 && size % 2 ? IBV_SEND_INLINE : 0));
      ASSERT_TRUE(UdPort::poll(to.receive_cq).empty());
      ASSERT_EQ(ibpmd_sim_step(), 1);
      const ibv_wc arrival = only(to.receive_cq);
      ASSERT_EQ(UdPort::payload(arrival), text);
      EXPECT_EQ(arrival.slid, 1);
      EXPECT_EQ(arrival.src_qp, from.qp->qp_num);
      EXPECT_FALSE(arrival.wc_flags & IBV_WC_GRH);
      EXPECT_EQ(only(from.send_cq).status, IBV_WC_SUCCESS);
    }
    EXPECT_EQ(counters().doorbells, counters().sent);
    EXPECT_EQ(counters().violations, 0);
  });
}

TEST_P(Adapter, DeliversAGrhOnlyToThePortThatItNames) {
  up();
  stepped([] {
    UdPort port;
    ibv_gid own{};
    ASSERT_EQ(ibv_query_gid(port.context, 1, 0, &own), 0);
    port.post_receives(2);
    for (const ibv_gid& gid : {own, ibv_gid{{0xfe, 0x80, 1}}}) {
      port.aim({1, port.qp->qp_num, gid});
      port.send("global");
    }
    ibpmd_sim_step();
    const ibv_wc arrival = only(port.receive_cq);
    EXPECT_TRUE(arrival.wc_flags & IBV_WC_GRH);
    EXPECT_EQ(std::memcmp(&reinterpret_cast<ibv_grh*>(arrival.wr_id)->sgid, &own, sizeof own), 0);
    EXPECT_EQ(counters().dropped_bad_gid, 1);
  });
}

TEST_P(Adapter, EchoesMulticastToEachAttachedQpUpToTheGroupLimit) {
  up("--set h1:max-groups=1");
  stepped([] {
    UdPort sender, listener, bystander;
    for (UdPort* port : {&sender, &listener, &bystander}) port->post_receives(1);
    for (UdPort* port : {&sender, &listener})
      ASSERT_EQ(ibv_attach_mcast(port->qp, &kGroup, 0xc001), 0);
    const ibv_gid other{{0xff, 0x12}};
    EXPECT_EQ(ibv_attach_mcast(bystander.qp, &other, 0xc001), ENOMEM);
    sender.aim({0xc001, 0xffffff, kGroup});
    sender.send("all");
    ibpmd_sim_step();
    EXPECT_EQ(UdPort::payload(only(sender.receive_cq)), "all");
    EXPECT_EQ(UdPort::payload(only(listener.receive_cq)), "all");
    EXPECT_TRUE(UdPort::poll(bystander.receive_cq).empty());
    EXPECT_EQ(ibv_destroy_qp(listener.qp), EBUSY);
  });
}

TEST_P(Adapter, NamesTheReasonForEachDrop) {
  must("echo 'Default=0x7fff:ALL=full; Guests=0x0001:ALL=limited;' > partitions");
  up("--devices 2 --partitions partitions --set 'h1/" + GetParam() + "_1:mtu=1024'");
  stepped([] {
    UdPort from, to({.device = 1}), guest({.pkey_index = 1}),
        far_guest({.device = 1, .pkey_index = 1});
    const auto send = [](UdPort& port, const Destination& where, size_t size = 8) {
      port.aim(where);
      port.send(std::string(size, 'x'));
      ibpmd_sim_step();
    };
    const Destination good = to.address();
    send(from, good);
    EXPECT_EQ(counters().dropped_no_buffer, 1);
    to.post_receives(1);
    far_guest.post_receives(1);
    send(from, {good.lid, good.qpn, {}, 7});
    EXPECT_EQ(counters().dropped_bad_qkey, 1);
    send(from, {good.lid, 0x7777});
    EXPECT_EQ(counters().dropped_no_qp, 1);
    send(from, {3, 0x7777});
    EXPECT_EQ(counters("h2").dropped_no_qp, 1);
    send(from, {999, good.qpn});
    EXPECT_EQ(counters().dropped_no_route, 1);
    send(from, good, 1025);
    EXPECT_EQ(counters().dropped_too_long, 1);
    send(guest, far_guest.address());
    EXPECT_EQ(counters().dropped_bad_pkey, 1);
    send(from, good, 1024);
    EXPECT_EQ(counters().received, 1);
    EXPECT_EQ(counters().sent, 8);
  });
}

TEST_P(Adapter, AReceiveBufferThatIsTooShortStopsTheQp) {
  up();
  stepped([] {
    UdPort port;
    port.post_receives(2, kGrh + 3);
    port.aim(port.address());
    port.send("four");
    ibpmd_sim_step();
    const std::vector<ibv_wc> completions = UdPort::poll(port.receive_cq);
    ASSERT_EQ(completions.size(), 2);
    EXPECT_EQ(completions[0].status, IBV_WC_LOC_LEN_ERR);
    EXPECT_EQ(completions[1].status, IBV_WC_WR_FLUSH_ERR);
    EXPECT_EQ(port.state(), IBV_QPS_ERR);
  });
}

TEST_P(Adapter, ABadKeyFailsTheSendAndFlushesTheNext) {
  up();
  stepped([] {
    UdPort port;
    port.aim(port.address());
    port.send(ibv_sge{reinterpret_cast<uintptr_t>(&port), 8, port.mr->lkey}, 0);
    port.send("innocent", 0);
    ibpmd_sim_step();
    const std::vector<ibv_wc> completions = UdPort::poll(port.send_cq);
    ASSERT_EQ(completions.size(), 2);
    EXPECT_EQ(completions[0].status, IBV_WC_LOC_PROT_ERR);
    EXPECT_EQ(completions[1].status, IBV_WC_WR_FLUSH_ERR);
    EXPECT_EQ(port.state(), is_mlx5() ? IBV_QPS_ERR : IBV_QPS_SQE);
    EXPECT_EQ(counters().violations, 1);
  });
}

TEST_P(Adapter, MemoryMappedInPlaceOfRegisteredPagesIsNeverWritten) {
  up();
  stepped([] {
    UdPort port;
    const auto map = [](void* at, int protection, int flags) {
      return static_cast<char*>(
          mmap(at, getpagesize(), protection, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0));
    };
    char* page = map(nullptr, PROT_NONE, 0);
    EXPECT_EQ(ibv_reg_mr(port.pd, page, 4096, IBV_ACCESS_LOCAL_WRITE), nullptr);
    map(page, PROT_READ | PROT_WRITE, MAP_FIXED);
    const ibv_mr* mr = ibv_reg_mr(port.pd, page, 4096, IBV_ACCESS_LOCAL_WRITE);
    ibv_sge segment{reinterpret_cast<uintptr_t>(page), 4096, mr->lkey};
    ibv_recv_wr request{0, nullptr, &segment, 1}, *refused = nullptr;
    ASSERT_EQ(ibv_post_recv(port.qp, &request, &refused), 0);
    map(page, PROT_READ | PROT_WRITE, MAP_FIXED);
    port.aim(port.address());
    port.send("late");
    ibpmd_sim_step();
    EXPECT_EQ(page[kGrh], 0);
    EXPECT_EQ(counters().violations, 1);
  });
}

TEST_P(Adapter, AFullCqOverruns) {
  up();
  stepped([] {
    UdPort port({.cq_depth = 3});
    port.aim({2, 0x7777});
    for (int i = 0; i < 5; ++i) port.send("x");
    ibpmd_sim_step();
    EXPECT_EQ(port.events(), (Events{IBV_EVENT_CQ_ERR, IBV_EVENT_QP_FATAL}));
    EXPECT_EQ(counters().violations, 1);
  });
}

TEST_P(Adapter, CountsResourcesUntilTheyAreDestroyedOrTheirProcessEnds) {
  up();
  on_host("h1", [] {
    { const UdPort gone; }
    EXPECT_EQ(counters().contexts + counters().qps + counters().locked_bytes, 0);
    static const UdPort kept;
    const ibpmd_sim_counters live = counters("h1");
    EXPECT_EQ(std::tuple(live.contexts, live.pds, live.mrs, live.cqs, live.qps),
              std::tuple(1U, 1U, 1U, 2U, 1U));
  });
  EXPECT_TRUE(eventually([] { return counters("h1").qps + counters("h1").locked_bytes == 0; }));
}

TEST_P(Adapter, EnforcesTheLockedMemoryLimitEvenForRoot) {
  up("--enforce-memlock");
  on_host("h1", [] {
    const UdPort port({.depth = 2});
    std::vector<char> memory(1 << 20);
    for (const auto& [limit, error] : {std::pair<rlim_t, int>{64 << 10, ENOMEM}, {0, EPERM}}) {
      const rlimit lowered{limit, limit};
      ASSERT_EQ(setrlimit(RLIMIT_MEMLOCK, &lowered), 0);
      EXPECT_EQ(ibv_reg_mr(port.pd, memory.data(), memory.size(), 0), nullptr);
      EXPECT_EQ(errno, error);
    }
    EXPECT_EQ(counters().mrs, 1);
  });
}

TEST_P(Adapter, AForkedChildCannotHarmItsParent) {
  up();
  stepped([] {
    UdPort port;
    ASSERT_EQ(shell("true").status, 0);
    if (fork() == 0)
      _exit(ibv_destroy_qp(port.qp) == EACCES && ibv_close_device(port.context) == 0);
    int status = 0;
    wait(&status);
    EXPECT_EQ(WEXITSTATUS(status), 1);
    port.post_receives(1);
    port.aim(port.address());
    port.send("still here");
    ibpmd_sim_step();
    EXPECT_EQ(UdPort::payload(only(port.receive_cq)), "still here");
  });
}

TEST(Mlx5, OutOfBufferIsCurrentAtEachRead) {
  const Subnet subnet("");
  stepped([] {
    UdPort port;
    port.aim(port.address());
    const int fd = open("/sys/class/infiniband/mlx5_0/ports/1/hw_counters/out_of_buffer", O_RDONLY);
    for (const char* expected : {"1\n", "2\n"}) {
      port.send("x");
      ibpmd_sim_step();
      char text[16] = {};
      ASSERT_GT(pread(fd, text, sizeof text - 1, 0), 0);
      EXPECT_STREQ(text, expected);
    }
  });
}

TEST(Mlx5, TakesHandWrittenRequestsOnlyAfterTheDoorbell) {
  const Subnet subnet("");
  stepped([] {
    UdPort port;
    mlx5dv_qp rings{};
    mlx5dv_obj objects{};
    objects.qp = {port.qp, &rings};
    ASSERT_EQ(mlx5dv_init_obj(&objects, MLX5DV_OBJ_QP), 0);
    struct {
      mlx5_wqe_ctrl_seg nop;
      char rest_of_block[48];
      mlx5_wqe_ctrl_seg control;
      mlx5_wqe_av address;
      uint32_t inline_length;
      char inline_data[12];
      mlx5_wqe_data_seg pointer;
    } wqes{};
    const uint32_t qpn = port.qp->qp_num;
    char* tail = std::strcpy(static_cast<char*>(port.mr->addr) + kSlot, "tail");
    mlx5dv_set_ctrl_seg(&wqes.nop, 0, MLX5_OPCODE_NOP, 0, qpn, 0, 1, 0, 0);
    mlx5dv_set_ctrl_seg(&wqes.control, 1, MLX5_OPCODE_SEND, 0, qpn, 0, 6, 0, 0);
    wqes.address.key.qkey.qkey = htobe32(kQKey);
    wqes.address.dqp_dct = htobe32(qpn | MLX5_EXTENDED_UD_AV);
    wqes.address.rlid = htobe16(1);
    wqes.inline_length = htobe32(MLX5_INLINE_SEG | 5);
    std::strcpy(wqes.inline_data, "head ");
    mlx5dv_set_data_seg(&wqes.pointer, 4, port.mr->lkey, reinterpret_cast<uintptr_t>(tail));
    std::memcpy(rings.sq.buf, &wqes, sizeof wqes);
    rings.dbrec[MLX5_SND_DBR] = htobe32(3);
    port.post_receives(1);
    EXPECT_EQ(ibpmd_sim_step(), 0);
    std::memcpy(rings.bf.reg, &wqes.control, 8);
    EXPECT_EQ(ibpmd_sim_step(), 2);
    EXPECT_EQ(UdPort::payload(only(port.receive_cq)), "head tail");
    EXPECT_EQ(counters().payload_bytes, 4);
  });
}

}  // namespace
}  // namespace ibpmd::sim::test
