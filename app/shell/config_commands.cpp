// testpmd's commands for a port's queues, filters and addresses.
#include <rte_bus.h>
#include <rte_dev.h>
#include <rte_devargs.h>

#include "shell/session.hpp"

namespace ibpmd::shell {
namespace {

using app::Json;

constexpr std::array<std::pair<const char*, std::uint64_t>, 4> kRssTypes{
    {{"ip", RTE_ETH_RSS_IP},
     {"udp", RTE_ETH_RSS_UDP},
     {"tcp", RTE_ETH_RSS_TCP},
     {"sctp", RTE_ETH_RSS_SCTP}}};

void reconfigure_ports(Session& session, const Arguments& arguments,
                       const std::function<void(app::PortConfig&)>& change) {
  const auto ports = session.select(arguments, "PORT");
  session.require_idle();
  for (app::Port* port : ports) {
    app::PortConfig config = port->config();
    change(config);
    port->reconfigure(config);
  }
  session.await_links();
}

void set_queues(Session& session, const Arguments& arguments) {
  const std::string& what = arguments["choice"];
  const std::uint16_t count =
      arguments.number("N", 1, what.ends_with('q') ? kMostQueues : kMostDescriptors);
  reconfigure_ports(session, arguments, [&](app::PortConfig& config) {
    (what == "rxq"   ? config.rx_queues
     : what == "txq" ? config.tx_queues
     : what == "rxd" ? config.rx_descriptors
                     : config.tx_descriptors) = count;
  });
}

void set_rss(Session& session, const Arguments& arguments) {
  const std::string& choice = arguments["choice"];
  std::uint64_t types = 0;
  for (const auto& [name, bits] : kRssTypes) types |= choice == name || choice == "all" ? bits : 0;
  for (const app::Port& port : session.ports) {
    if (types != 0 && (port.device_info().flow_type_rss_offloads & types) == 0) {
      app::fail("port {} has no RSS for '{}'", port.id(), choice);
    }
  }
  reconfigure_ports(session, arguments, [&](app::PortConfig& config) {
    config.rss_types = choice == "default" ? std::nullopt : std::optional{types};
  });
}

void change_multicast_list(Session& session, const Arguments& arguments) {
  const rte_ether_addr mac = parse_mac(arguments["MAC"]);
  if (rte_is_multicast_ether_addr(&mac) == 0) {
    app::fail("{} is no multicast address, as 01:00:5e:00:00:05 is", arguments["MAC"]);
  }
  for (const app::Port* port : session.select(arguments, "PORT")) {
    std::vector<rte_ether_addr> list = session.multicast_macs[port->id()];
    const bool was_listed = std::erase_if(list, [&](const rte_ether_addr& each) {
                              return rte_is_same_ether_addr(&each, &mac) != 0;
                            }) > 0;
    if (arguments["choice"] == "add") {
      list.push_back(mac);
    } else if (!was_listed) {
      app::fail("port {} does not have {}", port->id(), arguments["MAC"]);
    }
    app::check(rte_eth_dev_set_mc_addr_list(port->id(), list.data(), list.size()),
               fmt::format("set the multicast addresses of port {}", port->id()));
    session.multicast_macs[port->id()] = list;
  }
}

Json offload_names(std::uint64_t offloads, const char* (*name_of)(std::uint64_t)) {
  auto names = Json::array();
  for (std::uint64_t bit = 1; bit != 0; bit <<= 1) {
    if ((offloads & bit) != 0) names.append(name_of(bit));
  }
  return names;
}

rte_eth_conf configuration_of(const app::Port& port) {
  rte_eth_conf conf{};
  app::check(rte_eth_dev_conf_get(port.id(), &conf), "read the configuration");
  return conf;
}

Json describe_offloads(const app::Port& port, bool rx, bool capabilities) {
  const auto name_of = rx ? rte_eth_dev_rx_offload_name : rte_eth_dev_tx_offload_name;
  if (!capabilities) {
    const rte_eth_conf conf = configuration_of(port);
    return Json::object(
        {{"offloads", offload_names(rx ? conf.rxmode.offloads : conf.txmode.offloads, name_of)}});
  }
  const rte_eth_dev_info info = port.device_info();
  const std::uint64_t of_queue = rx ? info.rx_queue_offload_capa : info.tx_queue_offload_capa;
  return Json::object(
      {{"per_port",
        offload_names((rx ? info.rx_offload_capa : info.tx_offload_capa) & ~of_queue, name_of)},
       {"per_queue", offload_names(of_queue, name_of)}});
}

Json describe_rss(const app::Port& port, const Arguments& arguments) {
  Bytes key(port.device_info().hash_key_size);
  rte_eth_rss_conf conf{};
  conf.rss_key = key.empty() ? nullptr : key.data();
  conf.rss_key_len = key.size();
  app::check(rte_eth_dev_rss_hash_conf_get(port.id(), &conf),
             fmt::format("read the RSS of port {}", port.id()));
  auto types = Json::array();
  for (const auto& [name, bits] : kRssTypes) {
    if ((conf.rss_hf & bits) != 0) types.append(name);
  }
  auto object = Json::object({{"types", types}});
  std::string digits;
  for (const std::uint8_t byte : key) digits += fmt::format("{:02x}", byte);
  if (arguments.has("key")) object.set("key", digits);
  return object;
}

Json describe_queue(const app::Port& port, const Arguments& arguments) {
  const bool rx = arguments["choice"] == "rxq";
  const std::uint16_t queue =
      arguments.number("QUEUE", 0, (rx ? port.config().rx_queues : port.config().tx_queues) - 1);
  const std::string step = fmt::format("describe queue {} of port {}", queue, port.id());
  auto object = Json::object({{"queue", queue}});
  if (rx) {
    rte_eth_rxq_info info{};
    app::check(rte_eth_rx_queue_info_get(port.id(), queue, &info), step);
    object.merge(Json::object(
        {{"descriptors", info.nb_desc},
         {"pool", info.mp != nullptr ? Json{info.mp->name} : Json{}},
         {"scattered", info.scattered_rx != 0},
         {"offloads", offload_names(info.conf.offloads, rte_eth_dev_rx_offload_name)}}));
  } else {
    rte_eth_txq_info info{};
    app::check(rte_eth_tx_queue_info_get(port.id(), queue, &info), step);
    object.merge(Json::object(
        {{"descriptors", info.nb_desc},
         {"offloads", offload_names(info.conf.offloads, rte_eth_dev_tx_offload_name)}}));
  }
  rte_eth_burst_mode mode{};
  if ((rx ? rte_eth_rx_burst_mode_get : rte_eth_tx_burst_mode_get)(port.id(), queue, &mode) == 0) {
    object.set("burst_mode", mode.info);
  }
  return object;
}

Json describe_queue_sizes(const app::Port& port, const Arguments& /*arguments*/) {
  const app::PortConfig& config = port.config();
  return Json::object({{"rxq", config.rx_queues},
                       {"rxd", config.rx_descriptors},
                       {"rx_offloads", describe_offloads(port, true, false)["offloads"]},
                       {"txq", config.tx_queues},
                       {"txd", config.tx_descriptors},
                       {"tx_offloads", describe_offloads(port, false, false)["offloads"]},
                       {"mtu", config.mtu}});
}

Output show_devices(Session& session, const Arguments& arguments) {
  const std::string wanted = arguments.has("DEVICE") ? arguments["DEVICE"] : "all";
  auto objects = Json::array();
  for (const app::Port& port : session.ports) {
    const rte_eth_dev_info info = port.device_info();
    if (wanted != "all" && wanted != rte_dev_name(info.device)) continue;
    const rte_devargs* const devargs = rte_dev_devargs(info.device);
    std::array<char, 128> firmware{};
    const bool has_firmware =
        rte_eth_dev_fw_version_get(port.id(), firmware.data(), firmware.size()) == 0;
    objects.append(Json::object(
        {{"device", rte_dev_name(info.device)},
         {"bus", rte_bus_name(rte_dev_bus(info.device))},
         {"driver", info.driver_name},
         {"arguments", devargs != nullptr && devargs->args != nullptr ? devargs->args : ""},
         {"firmware", has_firmware ? Json{firmware.data()} : Json{}},
         {"port", port.id()},
         {"mac", app::to_string(port.mac())}}));
  }
  if (wanted != "all" && objects.elements().empty()) {
    app::fail("there is no device '{}'; 'show device info all' lists them", wanted);
  }
  return as_blocks(objects);
}

void add_port_settings(Grammar& grammar, Session& session) {
  add_action(grammar, session, "port config all rxq|txq|rxd|txd N",
             "queues, or descriptors of each", set_queues);
  add_action(grammar, session, "port config all rss all|default|ip|udp|tcp|sctp|none",
             "what is hashed", set_rss);
  add_action(grammar, session, "port config mtu PORT BYTES", "the largest IP packet",
             [](Session& it, const Arguments& arguments) {
               const std::uint16_t mtu = arguments.number("BYTES", 256, 16000);
               reconfigure_ports(it, arguments,
                                 [mtu](app::PortConfig& config) { config.mtu = mtu; });
             });
  using Switch = int (*)(std::uint16_t);
  const auto add_switch = [&](const char* syntax, const char* help, Switch on, Switch off) {
    add_action(grammar, session, syntax, help, [=](Session& it, const Arguments& arguments) {
      const bool is_on = arguments["choice"] == "on" || arguments["choice"] == "link-up";
      for (const app::Port* port : it.select(arguments, "PORT")) {
        app::check((is_on ? on : off)(port->id()), fmt::format("set that on port {}", port->id()));
      }
    });
  };
  add_switch("set promisc PORT on|off", "take frames for any MAC", rte_eth_promiscuous_enable,
             rte_eth_promiscuous_disable);
  add_switch("set allmulti PORT on|off", "take frames for any multicast MAC",
             rte_eth_allmulticast_enable, rte_eth_allmulticast_disable);
  add_switch("set link-up|link-down port PORT", "the link as the application sees it",
             rte_eth_dev_set_link_up, rte_eth_dev_set_link_down);
  add_action(grammar, session, "mac_addr set PORT MAC", "the port's own address",
             [](Session& it, const Arguments& arguments) {
               const rte_ether_addr mac = parse_mac(arguments["MAC"]);
               it.require_idle();
               for (app::Port* port : it.select(arguments, "PORT")) port->set_mac(mac);
             });
  add_action(grammar, session, "mcast_addr add|remove PORT MAC", "a multicast address to receive",
             change_multicast_list);
}

}  // namespace

void add_config_commands(Grammar& grammar, Session& session) {
  add_port_settings(grammar, session);
  const auto add_view = [&](const std::string& syntax, const char* help, auto describe) {
    grammar.add({syntax + " [json]", help, [&session, describe](const Arguments& arguments) {
                   auto objects = Json::array();
                   for (const app::Port* port : session.select(arguments, "PORT")) {
                     auto object = Json::object({{"port", port->id()}});
                     object.merge(describe(*port, arguments));
                     objects.append(object);
                   }
                   return as_blocks(objects);
                 }});
  };
  add_view("show config rxtx", "each port's queues and offloads", describe_queue_sizes);
  add_view("show rxq|txq info PORT QUEUE", "one queue", describe_queue);
  add_view("show port PORT rss-hash [key]", "what is hashed, and with which key", describe_rss);
  for (const bool capabilities : {true, false}) {
    add_view(fmt::format("show port PORT rx_offload|tx_offload {}",
                         capabilities ? "capabilities" : "configuration"),
             capabilities ? "the offloads that it has" : "those that are on",
             [capabilities](const app::Port& port, const Arguments& arguments) {
               return describe_offloads(port, arguments["choice"] == "rx_offload", capabilities);
             });
  }
  add_view("show port PORT macs|mcast_macs", "its own, or its multicast, addresses",
           [&session](const app::Port& port, const Arguments& arguments) {
             auto macs = Json::array();
             for (const rte_ether_addr& mac : arguments["choice"] == "macs"
                                                  ? std::vector{port.mac()}
                                                  : session.multicast_macs[port.id()]) {
               macs.append(app::to_string(mac));
             }
             return Json::object({{"macs", macs}});
           });
  grammar.add({"show device info [DEVICE] [json]", "each port's device, with its arguments",
               std::bind_front(show_devices, std::ref(session))});
}

}  // namespace ibpmd::shell
