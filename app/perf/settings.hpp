// ibpmd-perf's command line.
#pragma once

#include "common/port.hpp"
#include "ibpmd/ib/types.hpp"
#include "perf/load.hpp"

namespace ibpmd::perf {

struct Settings {
  std::string command;
  std::uint16_t port = 0;
  app::PortConfig port_config;
  Duration patience = std::chrono::seconds{10};
  std::optional<Duration> time;
  std::string json_path;
  std::string html_path;

  std::optional<app::Ip> to;
  std::optional<app::Ip> from;
  std::optional<rte_ether_addr> to_mac;
  bool has_peer = true;
  std::string sizes;  // Checked against the port, once its link is up.
  Rate rate;
  std::uint64_t count = 0;
  unsigned flows = 0;

  double tolerated_loss_percent = 0;
  double resolution_percent = 1;

  std::string device;
  unsigned device_port = 0;
  std::optional<PKey> pkey;
  std::optional<Duration> reset_window;

  [[nodiscard]] static Settings parse(const app::Words& arguments);
  [[nodiscard]] static std::string help();
};

}  // namespace ibpmd::perf
