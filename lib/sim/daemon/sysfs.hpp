// The folders that stand for /sys/class/infiniband* and /dev/infiniband on each host.
#pragma once

#include "ibpmd/sim/daemon/host.hpp"

namespace ibpmd::sim {

class Sysfs {
 public:
  Sysfs(const std::string& state_folder, Hca hca) : folder_(state_folder + "/hosts/"), hca_(hca) {}

  void publish(Host& host) const;
  // These do nothing on a host that has not been published.
  void add(const Device& device) const;
  void remove(const Device& device) const;
  // The device has its new name already.
  void rename(const Device& device, const std::string& old_name) const;
  void update_tables(const HostPort& port, const HostPort::Watched& before) const;

  // A port's file whose value comes from the firmware at each read. On disk it is only a name.
  // `tallies` count from the adapter's last reset.
  static std::optional<std::string> live_attribute(const HostPort& port, std::string_view name,
                                                   const Tallies& tallies, bool via_smi);

 private:
  [[nodiscard]] std::string spare_folder(const Device& device) const;
  // Where each of its folders and nodes is while it is unregistered, and while it is registered.
  [[nodiscard]] std::vector<std::pair<std::string, std::string>> places(const Device& device) const;
  void write_name(const Device& device) const;
  void write_smi_device(const Device& device) const;
  void write_device(const Device& device) const;
  void write_port(const HostPort& port) const;
  void write_node(const Device& device, const std::string& node, bool forbidden) const;

  std::string folder_;
  Hca hca_;
};

// What the port shows of itself. One in Ethernet mode is active, yet no part of the subnet.
PortState shown_state(const HostPort& port);
PhysicalState shown_physical_state(const HostPort& port);
uint32_t shown_capabilities(const HostPort& port);
std::string_view state_name(PortState state);

}  // namespace ibpmd::sim
