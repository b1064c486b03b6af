// What a port receives, and on which queue.
#include "ethdev/operations.hpp"

namespace ibpmd::driver {
namespace {

template <void (Network::*Set)(bool), bool On>
int switch_filter(rte_eth_dev* dev) noexcept {
  return on_locked_port(dev,
                        [](PortState&, Lifecycle& lifecycle) { (lifecycle.network().*Set)(On); });
}

int set_mac(rte_eth_dev* dev, rte_ether_addr* address) noexcept {
  return on_locked_port(dev, [=](PortState&, Lifecycle& lifecycle) {
    lifecycle.network().set_mac(ipoib::load_mac(address->addr_bytes));
  });
}

// Unicast reaches the port by its LID, so the addresses themselves filter nothing. ethdev updates
// its list after the call.
int follow_mac_list(rte_eth_dev* dev, std::uint32_t changed, bool added) noexcept {
  return on_locked_port(dev, [=](PortState&, Lifecycle& lifecycle) {
    bool more = added;
    for (std::uint32_t index = 1; index < kMostMacs; ++index) {
      more |= index != changed && rte_is_zero_ether_addr(&dev->data->mac_addrs[index]) == 0;
    }
    lifecycle.network().set_has_more_macs(more);
  });
}

int set_multicast_list(rte_eth_dev* dev, rte_ether_addr* list, std::uint32_t count) noexcept {
  return on_locked_port(dev, [=](PortState&, Lifecycle& lifecycle) {
    std::vector<ipoib::Mac> macs;
    for (const rte_ether_addr& address : std::span{list, list != nullptr ? count : 0}) {
      macs.push_back(ipoib::load_mac(address.addr_bytes));
      if (!is_multicast(macs.back())) {
        fail(EINVAL, "{} is not a multicast address", to_string(macs.back()));
      }
    }
    lifecycle.network().set_multicast_macs(std::move(macs));
  });
}

template <class Work>
int on_rss(rte_eth_dev* dev, Work work) noexcept {
  return on_locked_port(dev, [&](PortState& port, Lifecycle&) {
    value_or_throw(work(port.rss));
    ++port.rss_changes;
  });
}

}  // namespace

void add_filters(eth_dev_ops& operations) {
  operations.promiscuous_enable = switch_filter<&Network::set_promiscuous, true>;
  operations.promiscuous_disable = switch_filter<&Network::set_promiscuous, false>;
  operations.allmulticast_enable = switch_filter<&Network::set_all_multicast, true>;
  operations.allmulticast_disable = switch_filter<&Network::set_all_multicast, false>;
  operations.mac_addr_set = set_mac;
  operations.mac_addr_add = [](rte_eth_dev* dev, rte_ether_addr*, std::uint32_t index,
                               std::uint32_t) { return follow_mac_list(dev, index, index != 0); };
  operations.mac_addr_remove = [](rte_eth_dev* dev, std::uint32_t index) {
    (void)follow_mac_list(dev, index, false);
  };
  operations.vlan_offload_set = [](rte_eth_dev*, int) { return 0; };  // No frame has a tag.
  operations.set_mc_addr_list = set_multicast_list;
  operations.rss_hash_update = [](rte_eth_dev* dev, rte_eth_rss_conf* conf) {
    return on_rss(dev, [=](Rss& rss) { return rss.update(*conf); });
  };
  operations.rss_hash_conf_get = [](rte_eth_dev* dev, rte_eth_rss_conf* conf) {
    return on_rss(dev, [=](Rss& rss) { return rss.query(*conf), Status{}; });
  };
  operations.reta_update = [](rte_eth_dev* dev, rte_eth_rss_reta_entry64* table,
                              std::uint16_t size) {
    return on_rss(dev, [=](Rss& rss) { return rss.update_reta(table, size); });
  };
  operations.reta_query = [](rte_eth_dev* dev, rte_eth_rss_reta_entry64* table,
                             std::uint16_t size) {
    return on_rss(dev, [=](Rss& rss) { return rss.query_reta(table, size); });
  };
}

}  // namespace ibpmd::driver
