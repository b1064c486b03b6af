// The control side of the ethdev API, and rte_pmd_ib.h.
#include <rte_flow.h>

#include <cstdio>

#include "ethdev/fixture.hpp"
#include "support/subnet.hpp"

namespace ibpmd::test {
namespace {

using Surface = PortPair;

Mac destination_of(const Mbuf& mbuf) {
  Mac mac;
  std::copy_n(frame_of(mbuf.get()).begin(), mac.size(), mac.begin());
  return mac;
}

TEST_F(Surface, DescribesTheAdapterAndItsLink) {
  connect();
  rte_eth_dev_info info{};
  ASSERT_EQ(rte_eth_dev_info_get(sender->id(), &info), 0);
  EXPECT_STREQ(info.driver_name, "net_ib");
  EXPECT_EQ(info.max_rx_queues, 64);
  EXPECT_EQ(info.max_tx_queues, 64);

  const rte_pmd_ib_info ib = ib_info(*sender);
  EXPECT_STREQ(ib.device, "mlx5_0");
  EXPECT_EQ(ib.state, RTE_PMD_IB_STATE_RUNNING);
  EXPECT_EQ(ib.link_mtu, 2044);
  rte_eth_link link{};
  ASSERT_EQ(rte_eth_link_get(sender->id(), &link), 0);
  EXPECT_NEAR(link.link_speed, ib.lanes * ib.lane_mbps, link.link_speed / 20.0);
  EXPECT_EQ(link.link_duplex, RTE_ETH_LINK_FULL_DUPLEX);
  EXPECT_NE(info.speed_capa & rte_eth_speed_bitflag(link.link_speed, link.link_duplex), 0);
  const std::string status = sim({"exec", "h1", "--", "ibstat", "mlx5_0", "1"});
  EXPECT_NE(status.find("Rate: " + std::to_string(link.link_speed / 1000) + "\n"), status.npos);
  EXPECT_NE(status.find("Base lid: " + std::to_string(ib.lid) + "\n"), status.npos);
}

TEST_F(Surface, GivesTheFirmwareVersionAndAPrivateDump) {
  connect();
  std::array<char, 64> version{};
  ASSERT_EQ(rte_eth_dev_fw_version_get(sender->id(), version.data(), version.size()), 0);
  const std::string text = version.data();
  EXPECT_NE(sim({"exec", "h1", "--", "ibstat", "mlx5_0"}).find("version: " + text + "\n"),
            text.npos);
  EXPECT_EQ(rte_eth_dev_fw_version_get(sender->id(), nullptr, 0), text.size() + 1);

  std::string dump(1 << 16, '\0');
  FILE* file = fmemopen(dump.data(), dump.size(), "w");
  EXPECT_EQ(rte_eth_dev_priv_dump(sender->id(), file), 0);
  std::fclose(file);
  EXPECT_NE(dump.find("mlx5_0"), dump.npos);
  EXPECT_NE(dump.find("running"), dump.npos);
}

TEST_F(Surface, RefusesWhatInfiniBandLacks) {
  connect();
  const std::uint16_t id = sender->id();
  rte_eth_fc_conf flow_control{};
  EXPECT_EQ(rte_eth_dev_flow_ctrl_get(id, &flow_control), -ENOTSUP);
  EXPECT_EQ(rte_eth_dev_set_vlan_pvid(id, 5, 1), -ENOTSUP);
  EXPECT_EQ(rte_eth_timesync_enable(id), -ENOTSUP);
  EXPECT_EQ(rte_eth_dev_rx_intr_enable(id, 0), -ENOTSUP);
  EXPECT_EQ(rte_eth_led_on(id), -ENOTSUP);

  sender->stop();
  const auto configure = [&](auto change, std::uint16_t queues = 1) {
    rte_eth_conf conf{};
    change(conf);
    return rte_eth_dev_configure(id, queues, queues, &conf);
  };
  EXPECT_EQ(configure([](auto&) {}, 65), -EINVAL);
  EXPECT_EQ(configure([](auto& conf) { conf.rxmode.offloads = RTE_ETH_RX_OFFLOAD_VLAN; }), -EINVAL);
  EXPECT_EQ(configure([](auto& conf) { conf.rxmode.mq_mode = RTE_ETH_MQ_RX_DCB; }), -ENOTSUP);
  EXPECT_EQ(configure([](auto& conf) { conf.txmode.mq_mode = RTE_ETH_MQ_TX_DCB; }), -ENOTSUP);
  EXPECT_EQ(configure([](auto& conf) {
              conf.link_speeds = RTE_ETH_LINK_SPEED_FIXED | RTE_ETH_LINK_SPEED_1G;
            }),
            -ENOTSUP);

  sender->configure(pool);
  sender->start();
  sender->wait_link();
  expect_traffic();
}

TEST_F(Surface, ReportsLinkChangesToCallbacks) {
  PortOptions options;
  options.conf.intr_conf.lsc = 1;
  connect({}, options);
  std::atomic<int> reported = -1;
  const rte_eth_dev_cb_fn note = [](std::uint16_t id, rte_eth_event_type, void* status, void*) {
    rte_eth_link link{};
    EXPECT_EQ(rte_eth_link_get_nowait(id, &link), 0);
    *static_cast<std::atomic<int>*>(status) = link.link_status;
    return 0;
  };
  ASSERT_EQ(rte_eth_dev_callback_register(sender->id(), RTE_ETH_EVENT_INTR_LSC, note, &reported),
            0);
  ASSERT_EQ(ibpmd_sim_fault("h1/mlx5_0 link-down"), 0);
  EXPECT_TRUE(eventually([&] { return reported == RTE_ETH_LINK_DOWN; }));
  EXPECT_STRNE(ib_info(*sender).link_down_reason, "");
  ASSERT_EQ(ibpmd_sim_fault("h1/mlx5_0 link-up"), 0);
  EXPECT_TRUE(eventually([&] { return reported == RTE_ETH_LINK_UP; }));
  EXPECT_TRUE(eventually([&] {
    return rte_eth_dev_callback_unregister(sender->id(), RTE_ETH_EVENT_INTR_LSC, note, &reported) ==
           0;
  }));
  establish(*sender, *receiver, flow);
}

TEST_F(Surface, TheApplicationCanTakeItsLinkDown) {
  connect();
  ASSERT_EQ(rte_eth_dev_set_link_down(receiver->id()), 0);
  EXPECT_FALSE(receiver->link_up());
  ASSERT_EQ(rte_eth_dev_set_link_up(receiver->id()), 0);
  receiver->wait_link();
  establish(*sender, *receiver, flow);
}

TEST_F(Surface, ReportsADeviceThatStaysAway) {
  PortOptions options;
  options.conf.intr_conf.rmv = 1;
  const Port port{"dev=mlx5_1,removal_ms=3000", pool, options};
  static std::atomic<bool> reported;
  reported = false;
  const rte_eth_dev_cb_fn note = [](std::uint16_t, rte_eth_event_type, void*, void*) {
    reported = true;
    return 0;
  };
  ASSERT_EQ(rte_eth_dev_callback_register(port.id(), RTE_ETH_EVENT_INTR_RMV, note, nullptr), 0);
  EXPECT_EQ(rte_eth_dev_is_removed(port.id()), 0);
  ASSERT_EQ(ibpmd_sim_fault("h1/mlx5_1 remove"), 0);
  EXPECT_TRUE(eventually([] { return reported.load(); }));
  EXPECT_EQ(rte_eth_dev_is_removed(port.id()), 1);
  EXPECT_EQ(ibpmd_sim_fault("h1/mlx5_1 add"), 0);
  EXPECT_TRUE(eventually([&] { return port.link_up(); }));
  EXPECT_STREQ(ib_info(Port{"id=9"}).device, "mlx5_0") << "the default is not the newest device";
}

TEST_F(Surface, TheMtuIsLimitedByThePartitionAndChangesWhileThePortRuns) {
  connect();
  for (const std::uint16_t mtu : {576, 2044}) {
    ASSERT_EQ(rte_eth_dev_set_mtu(sender->id(), mtu), 0);
    ASSERT_EQ(rte_eth_dev_set_mtu(receiver->id(), mtu), 0);
    expect_traffic(1, mtu + 14);
  }
  sender->send(udp_frame(flow, 99, 2045 + 14));
  expect_traffic();
  EXPECT_EQ(sender->xstat("tx_over_path_mtu"), 1);
  EXPECT_EQ(rte_eth_dev_set_mtu(sender->id(), 2045), -EINVAL);
  EXPECT_EQ(rte_eth_dev_set_mtu(sender->id(), 60), -EINVAL);
  std::uint16_t mtu = 0;
  ASSERT_EQ(rte_eth_dev_get_mtu(sender->id(), &mtu), 0);
  EXPECT_EQ(mtu, 2044);
}

TEST_F(Surface, FramesAreAddressedToTheMacThatWasSet) {
  connect();
  rte_ether_addr address{{0x02, 1, 2, 3, 4, 5}};
  ASSERT_EQ(rte_eth_dev_default_mac_addr_set(receiver->id(), &address), 0);
  EXPECT_EQ(receiver->mac(), std::to_array(address.addr_bytes));
  sender->send(udp_frame(flow, 0));
  EXPECT_EQ(destination_of(receive_data(*receiver)), receiver->mac());
}

TEST_F(Surface, APromiscuousPortAddressesFramesToTheMacThatClaimedTheirAddress) {
  connect();
  const Mac guest = {0x02, 9, 9, 9, 9, 9};
  Frame announcement(kBroadcastMac.begin(), kBroadcastMac.end());
  for (const Frame& part : std::vector<Frame>{{guest.begin(), guest.end()},
                                              {8, 6, 0, 1, 8, 0, 6, 4, 0, 1},
                                              {guest.begin(), guest.end()},
                                              {10, 0, 0, 9, 0, 0, 0, 0, 0, 0, 10, 0, 0, 1}}) {
    announcement.insert(announcement.end(), part.begin(), part.end());
  }
  receiver->send(announcement);
  const auto arrives_for = [&](const Mac& mac) {
    return eventually([&] {
      sender->send(
          udp_frame({.from = flow.from, .to = "10.0.0.9", .to_mac = neighbour_mac(flow.to)}, 0));
      return destination_of(receive_data(*receiver)) == mac;
    });
  };
  ASSERT_EQ(rte_eth_promiscuous_enable(receiver->id()), 0);
  EXPECT_TRUE(arrives_for(guest));
  ASSERT_EQ(rte_eth_promiscuous_disable(receiver->id()), 0);
  EXPECT_TRUE(arrives_for(receiver->mac()));
}

TEST_F(Surface, TheMulticastListJoinsGroupsAndAllMulticastKeepsThem) {
  connect();
  rte_ether_addr group{{0x01, 0, 0x5e, 0, 0, 0x12}};
  ASSERT_EQ(rte_eth_dev_set_mc_addr_list(receiver->id(), &group, 1), 0);
  const Flow to_group{
      .from = flow.from, .to = "224.0.0.18", .to_mac = std::to_array(group.addr_bytes)};
  establish(*sender, *receiver, to_group);
  ASSERT_EQ(rte_eth_allmulticast_enable(receiver->id()), 0);
  establish(*sender, *receiver, to_group);
  ASSERT_EQ(rte_eth_allmulticast_disable(receiver->id()), 0);

  const std::uint64_t attached = adapter_counters().attachments;
  ASSERT_EQ(rte_eth_dev_set_mc_addr_list(receiver->id(), nullptr, 0), 0);
  EXPECT_TRUE(eventually([&] { return adapter_counters().attachments < attached; }));
}

TEST_F(Surface, TheCInterfaceListsAndChangesNeighboursGroupsAndAddresses) {
  connect();
  rte_pmd_ib_neighbour neighbour{};
  // The receiver's IPv6 address may have been overheard too. It sorts later.
  ASSERT_GE(rte_pmd_ib_get_neighbours(sender->id(), &neighbour, 1), 1);
  EXPECT_EQ(neighbour.qpn, ib_info(*receiver).qpn);
  EXPECT_EQ(neighbour.lid, ib_info(*receiver).lid);
  EXPECT_EQ(std::to_array(neighbour.mac.addr_bytes), neighbour_mac(flow.to));

  const std::uint16_t id = receiver->id();
  const int addresses = rte_pmd_ib_get_addresses(id, nullptr, 0);
  ASSERT_EQ(rte_pmd_ib_add_address(id, "10.0.0.7/24"), 0);
  EXPECT_EQ(rte_pmd_ib_get_addresses(id, nullptr, 0), addresses + 1);
  establish(*sender, *receiver, {.from = flow.from, .to = "10.0.0.7"});
  EXPECT_EQ(rte_pmd_ib_remove_address(id, "10.0.0.7/24"), 0);
  EXPECT_EQ(rte_pmd_ib_remove_address(id, "10.0.0.7/24"), -ENOENT);

  const int groups = rte_pmd_ib_get_groups(id, nullptr, 0);
  ASSERT_EQ(rte_pmd_ib_join_group(id, "239.200.2.3"), 0);
  establish(*sender, *receiver,
            {.from = flow.from, .to = "239.200.2.3", .to_mac = {1, 0, 0x5e, 72, 2, 3}});
  EXPECT_GT(rte_pmd_ib_get_groups(id, nullptr, 0), groups);
  EXPECT_EQ(rte_pmd_ib_leave_group(id, "239.200.2.3"), 0);
  EXPECT_EQ(rte_pmd_ib_leave_group(id, "239.200.2.3"), -ENOENT);
}

TEST_F(Surface, TheCInterfaceAsksTheSubnetAdministrator) {
  connect();
  rte_pmd_ib_mad_request request{};
  request.mgmt_class = 0x03;
  request.method = 0x12;       // GetTable
  request.attribute = 0x0011;  // NodeRecord
  std::array<std::uint8_t, 112> record{};
  rte_pmd_ib_mad_response response{};
  response.data = record.data();
  response.room = record.size();
  ASSERT_EQ(rte_pmd_ib_send_mad(sender->id(), &request, &response), 0);
  EXPECT_EQ(response.record_size, record.size());
  EXPECT_EQ(response.length, 5 * record.size()) << "four adapters and a switch";
  EXPECT_NE(record[0] | record[1], 0) << "a LID";
}

TEST_F(Surface, TheCInterfaceRefusesOtherPortsAndBadArguments) {
  const Port ours{""};
  const Port null{"", "net_null"};
  rte_pmd_ib_info info{};
  EXPECT_EQ(rte_pmd_ib_get_info(null.id(), &info), -ENOTSUP);
  EXPECT_EQ(rte_pmd_ib_get_info(RTE_MAX_ETHPORTS - 1, &info), -ENODEV);
  EXPECT_EQ(rte_pmd_ib_get_info(UINT16_MAX, &info), -ENODEV);
  EXPECT_EQ(rte_pmd_ib_get_info(ours.id(), nullptr), -EINVAL);
  EXPECT_EQ(rte_pmd_ib_get_groups(ours.id(), nullptr, 1), -EINVAL);
  EXPECT_EQ(rte_pmd_ib_add_address(ours.id(), nullptr), -EINVAL);
  EXPECT_EQ(rte_pmd_ib_add_address(ours.id(), "10.0.0.256/24"), -EINVAL);
  EXPECT_EQ(rte_pmd_ib_join_group(ours.id(), "10.0.0.1"), -EINVAL);
  EXPECT_EQ(rte_pmd_ib_send_mad(ours.id(), nullptr, nullptr), -EINVAL);
  EXPECT_EQ(ib_info(ours).state, RTE_PMD_IB_STATE_STOPPED);
}

}  // namespace
}  // namespace ibpmd::test
