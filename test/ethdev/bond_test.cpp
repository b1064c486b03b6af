// DPDK's net_bonding over two adapters of one host.
#include <rte_eth_bond.h>
#include <rte_version.h>

#include "ethdev/fixture.hpp"

namespace ibpmd::test {
namespace {

#if RTE_VERSION >= RTE_VERSION_NUM(23, 11, 0, 0)
constexpr const char* kMemberKey = ",member=";
constexpr auto get_active_members = rte_eth_bond_active_members_get;
constexpr auto remove_member = rte_eth_bond_member_remove;
#else
constexpr const char* kMemberKey = ",slave=";
constexpr auto get_active_members = rte_eth_bond_active_slaves_get;
constexpr auto remove_member = rte_eth_bond_slave_remove;
#endif

class Bond : public testing::Test {
 protected:
  // Plays a host with the address 10.0.0.1 behind the bond. Returns the UDP frames that came.
  unsigned serve(Port& bond) {
    unsigned arrived = 0;
    for (Frame& frame : bond.poll()) {
      arrived += is_udp(frame) ? 1 : 0;
      const bool asks_for_us = frame[13] == 0x06 && frame[21] == 1 && frame[41] == 1;
      if (!answers_arp || !asks_for_us || frame[31] == 1) continue;
      std::swap_ranges(&frame[22], &frame[32], &frame[32]);
      std::copy_n(&frame[6], 6, frame.begin());
      std::ranges::copy(bond.mac(), &frame[6]);
      std::ranges::copy(bond.mac(), &frame[22]);
      frame[21] = 2;
      bond.send(frame);
    }
    return arrived;
  }

  // The peer streams until `member` delivers. Returns how long that took.
  Duration time_until_traffic_on(Port& bond, const Port& member) {
    const Instant start = Clock::now();
    EXPECT_TRUE(eventually([&] {
      peer.send(udp_frame({.from = "10.0.0.2", .to = "10.0.0.1"}, 0));
      peer.poll();
      const std::uint64_t before = member.stats().ipackets;
      return serve(bond) > 0 && member.stats().ipackets > before;
    })) << peer.describe()
        << member.describe();
    return Clock::now() - start;
  }

  bool answers_arp = true;
  Pool pool{{.mbufs = 8191}};
  Port peer{"dev=mlx5_2,ip=10.0.0.2/24", pool};
};

TEST_F(Bond, ActiveBackupAnnouncesItsFailOverAndOutlivesAMember) {
  Port first{"dev=mlx5_0"};
  Port second{"dev=mlx5_1"};
  Port bond{"mode=1,socket_id=0" + (kMemberKey + first.name()) + kMemberKey + second.name(),
            "net_bonding"};
  bond.configure(pool);
  bond.start();
  first.wait_link();
  second.wait_link();
  const auto members_up = [&](int count) {
    std::array<std::uint16_t, 2> ids{};
    return eventually([&] { return get_active_members(bond.id(), ids.data(), 2) == count; });
  };
  ASSERT_TRUE(members_up(2));
  Port* active = rte_eth_bond_primary_get(bond.id()) == first.id() ? &first : &second;
  Port* backup = active == &first ? &second : &first;
  time_until_traffic_on(bond, *active);

  for (const char* move : {"there_ms", "back_ms"}) {
    const std::string link = std::string{"h1/"} + ib_info(*active).device + " link-";
    ASSERT_EQ(ibpmd_sim_fault((link + "down").c_str()), 0);
    const Duration failover = time_until_traffic_on(bond, *backup);
    RecordProperty(move, static_cast<int>(failover / std::chrono::milliseconds{1}));
    EXPECT_LT(failover, std::chrono::seconds{4}) << move;  // A probe would take 5.
    establish(bond, peer, {.from = "10.0.0.1", .to = "10.0.0.2", .from_mac = bond.mac()});

    ASSERT_EQ(ibpmd_sim_fault((link + "up").c_str()), 0);
    ASSERT_TRUE(members_up(2));
    std::swap(active, backup);
    time_until_traffic_on(bond, *active);
  }

  ASSERT_EQ(remove_member(bond.id(), active->id()), 0);
  active->close();
  time_until_traffic_on(bond, *backup);
}

TEST_F(Bond, WithAPrimaryItFailsBackThoughTheApplicationOnlyReceives) {
  answers_arp = false;
  Port first{"dev=mlx5_0,ip=10.0.0.1/24"};
  Port second{"dev=mlx5_1"};
  Port bond{"mode=1,socket_id=0" + (kMemberKey + first.name()) + kMemberKey + second.name() +
                ",primary=" + first.name(),
            "net_bonding"};
  bond.configure(pool);
  bond.start();
  first.wait_link();
  second.wait_link();
  time_until_traffic_on(bond, first);
  for (int round = 0; round < 2; ++round) {
    ASSERT_EQ(ibpmd_sim_fault("h1/mlx5_0 link-down"), 0);
    time_until_traffic_on(bond, second);
    ASSERT_EQ(ibpmd_sim_fault("h1/mlx5_0 link-up"), 0);
    time_until_traffic_on(bond, first);
  }
  EXPECT_EQ(bond.stats().opackets, 0);
}

}  // namespace
}  // namespace ibpmd::test
