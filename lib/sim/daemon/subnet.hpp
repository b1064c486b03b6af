// The fabric with its hosts: hands each packet to whoever takes it, and tells hosts of changes.
#pragma once

#include <random>

#include "ibpmd/sim/daemon/captures.hpp"
#include "ibpmd/sim/daemon/loop.hpp"
#include "ibpmd/sim/daemon/processes.hpp"
#include "ibpmd/sim/daemon/sysfs.hpp"
#include "ibpmd/sim/fabric/sma.hpp"
#include "ibpmd/sim/fabric/traps.hpp"

namespace ibpmd::sim {

class Subnet {
 public:
  Subnet(Plan& plan, Loop& loop, std::string state_folder);

  [[nodiscard]] const UpOptions& options() const { return options_; }
  [[nodiscard]] const std::string& folder() const { return folder_; }
  Loop& loop() { return loop_; }
  Fabric& fabric() { return fabric_; }
  const Sysfs& sysfs() { return sysfs_; }
  Processes& processes() { return processes_; }
  std::deque<Host>& hosts() { return hosts_; }
  const std::vector<HostPort*>& ports() { return ports_; }
  HostPort& host_port(Port& port) { return *by_port_.at(&port.end_port()); }
  [[nodiscard]] const Fd& board_memory() const { return board_memory_; }

  // By its name or its node's. Fails with a message for the user.
  Host& find_host(const std::string& name);
  // The ports of "all", HOST, HOST/DEVICE or HOST/DEVICE/PORT.
  std::vector<HostPort*> find_ports(const std::string& target);

  // Makes every process ask for its routes again.
  void invalidate_routes() { ++board_.as<Board>().generation; }
  // Publishes the port's state, and raises an event for each change since the last call.
  void port_changed(HostPort& port, bool client_reregister = false);
  void set_is_sm(HostPort& port, bool is_sm);

  void set_tenant(HostPort& port, Tenant* tenant);
  // Sends a tenant's packet.
  void inject(HostPort& port, Packet packet);
  // Takes a packet that has reached the node.
  void deliver(Port& arrival, Packet packet);

  Captures& captures() { return captures_; }
  void add_capture(Stream& stream);
  void remove_capture(Stream& stream);

  // Whether a fault has kept an SMP from a node since the last call.
  bool take_missed_smps() { return std::exchange(missed_smps_, false); }

 private:
  struct Delayed {
    explicit Delayed(Scheduler& scheduler) : timer(scheduler) {}
    Timer timer;
  };

  void add_host(const HostPlan& planned);
  void link_changed(Port& port);
  void deliver_data(HostPort& port, const Packet& packet, bool looped);
  void pass_faults(Port& arrival, Packet packet);
  void deliver_mad(Port& arrival, Packet packet);
  bool chance(double probability);

  const UpOptions& options_;
  Loop& loop_;
  std::string folder_;
  Fabric fabric_;
  SubnetAgent sma_{fabric_};
  Traps traps_{fabric_, loop_.scheduler()};
  Sysfs sysfs_;
  std::deque<Host> hosts_;
  std::vector<HostPort*> ports_;
  std::unordered_map<Port*, HostPort*> by_port_;
  Fd board_memory_;
  Mapping board_;
  Processes processes_{*this};
  Captures captures_;
  std::list<Delayed> delayed_;
  std::mt19937_64 random_;
  bool missed_smps_ = false;
};

}  // namespace ibpmd::sim
