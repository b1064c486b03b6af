// What a port says about itself.
#include "ethdev/operations.hpp"
#include "rx/offloads.hpp"
#include "tx/offloads.hpp"

namespace ibpmd::driver {
namespace {

int get_info(rte_eth_dev* dev, rte_eth_dev_info* info) noexcept {
  const Snapshot& snapshot = snapshot_of(dev);
  info->min_mtu = RTE_ETHER_MIN_MTU;
  info->max_mtu = snapshot.max_mtu.load(std::memory_order_relaxed);
  info->max_rx_pktlen = info->max_mtu + RTE_ETHER_HDR_LEN + RTE_ETHER_CRC_LEN;
  info->min_rx_bufsize = kSmallestBuffer;
  info->max_mac_addrs = kMostMacs;
  info->dev_capa = RTE_ETH_DEV_CAPA_RUNTIME_RX_QUEUE_SETUP |
                   RTE_ETH_DEV_CAPA_RUNTIME_TX_QUEUE_SETUP | RTE_ETH_DEV_CAPA_FLOW_RULE_KEEP;
  info->max_rx_queues = kMaxQueues;
  info->max_tx_queues = snapshot.max_tx_queues;
  info->speed_capa = rte_eth_speed_bitflag(snapshot.link_mbps.load(std::memory_order_relaxed),
                                           RTE_ETH_LINK_FULL_DUPLEX);
  info->rx_offload_capa = kRxOffloads;
  info->tx_offload_capa = kTxOffloads;
  info->flow_type_rss_offloads = Rss::kHashTypes;
  info->hash_key_size = Rss::kKeySize;
  info->reta_size = Rss::kRetaSize;
  for (rte_eth_desc_lim* limits : {&info->rx_desc_lim, &info->tx_desc_lim}) {
    limits->nb_min = kFewestDescriptors;
    limits->nb_align = 1;  // Queue setup rounds any number up.
    limits->nb_max = kMostDescriptors;
  }
  info->default_rxportconf = info->default_txportconf = {32, kDefaultDescriptors, 1};
  info->default_rxconf.rx_drop_en = 1;
  info->err_handle_mode = RTE_ETH_ERROR_HANDLE_MODE_PROACTIVE;
  return 0;
}

int get_firmware_version(rte_eth_dev* dev, char* text, std::size_t room) noexcept {
  const int length = snprintf(text, room, "%s", snapshot_of(dev).firmware.data());
  return static_cast<std::size_t>(length) < room ? 0 : length + 1;
}

// The queues lie in DPDK's shared memory.
void describe_rx_queue(rte_eth_dev* dev, std::uint16_t index, rte_eth_rxq_info* info) noexcept {
  const auto& queue = *static_cast<const RxQueue*>(dev->data->rx_queues[index]);
  info->mp = queue.pool;
  info->nb_desc = queue.descriptors;
  info->scattered_rx = dev->data->scattered_rx;
  info->rx_buf_size = mtu_of_one_mbuf(queue.pool) + RTE_ETHER_HDR_LEN;
  info->conf.rx_drop_en = 1;
  info->conf.rx_deferred_start = queue.deferred_start;
  info->conf.offloads = dev->data->dev_conf.rxmode.offloads;
}

void describe_tx_queue(rte_eth_dev* dev, std::uint16_t index, rte_eth_txq_info* info) noexcept {
  const auto& queue = *static_cast<const TxQueue*>(dev->data->tx_queues[index]);
  info->nb_desc = queue.descriptors;
  info->conf.tx_deferred_start = queue.deferred_start;
  info->conf.offloads = dev->data->dev_conf.txmode.offloads;
}

std::span<const std::uint32_t> ptypes_of(const rte_eth_dev* dev) noexcept {
  return supported_ptypes(dev->data->dev_conf.rxmode.offloads);
}

}  // namespace

void add_information(eth_dev_ops& operations) {
  operations.dev_infos_get = get_info;
  operations.fw_version_get = get_firmware_version;
  operations.rxq_info_get = describe_rx_queue;
  operations.txq_info_get = describe_tx_queue;
  // The service keeps ethdev's copy current.
  operations.link_update = [](rte_eth_dev*, int) { return 0; };
  operations.dev_supported_ptypes_get = ptypes_operation<ptypes_of>;
}

}  // namespace ibpmd::driver
