// Hosts, their devices and their ports: what each one's kernel would know.
#pragma once

#include <set>

#include "ibpmd/sim/daemon/plan.hpp"
#include "ibpmd/sim/kernel/mad_layer.hpp"

namespace ibpmd::sim {

struct Device;
struct Host;

// Another program that shares a port with the host's processes, as a kernel does.
struct Tenant {
  virtual ~Tenant() = default;
  // Gets all that comes to the port for a group, and what no process's QP or MAD agent takes.
  virtual void receive(const Packet& packet) = 0;
  virtual void port_changed(bool client_reregister) = 0;
};

// An open umad or issm node.
struct PortFile {
  virtual ~PortFile() = default;
  virtual void revoke() = 0;
};

struct HostPort {
  // What raises an event when it changes.
  struct Watched {
    bool active = false;
    Lid lid{};
    Bytes pkeys{};
    std::array<Gid, kGidsPerPort> gids{};
  };

  HostPort(Device& owner, Port& fabric_port, const PortTraits& port_traits, Fabric& fabric,
           Scheduler& scheduler)
      : device(owner), port(fabric_port), traits(port_traits), mads(fabric, scheduler, port) {}

  Device& device;
  Port& port;
  const PortTraits traits;
  uint32_t index = 0;  // On the Board.
  PortBoard* board = nullptr;
  MadLayer mads;
  Watched watched;
  std::set<PortFile*> files;
  Tenant* tenant = nullptr;

  Tallies tallies;           // The daemon's own counts, and those of processes that have ended.
  Tallies tallies_at_reset;  // The adapter's counters start again from these.
  Duration mad_delay{};
  double mad_loss = 0;
  bool sa_restricted = false;

  // N of umadN, and the index into ProcessPage::ports.
  [[nodiscard]] uint32_t index_in_host() const;
  // N of the umadN through which the SMI device of a multi-plane adapter offers this port.
  [[nodiscard]] uint32_t smi_node() const { return kMaxHostPorts + index_in_host(); }
  [[nodiscard]] bool has_qp0() const {
    return !traits.no_qp0 && !traits.ethernet && !traits.multi_plane;
  }
  [[nodiscard]] bool has_issm() const { return !traits.no_umad && !traits.no_issm && has_qp0(); }
};

enum class Health { kWorking, kFailed, kRemoved };

struct Device {
  using ProcessId = uint32_t;

  Device(Host& owner, Node& fabric_node, std::string device_name, Scheduler& scheduler)
      : host(owner), node(fabric_node), name(std::move(device_name)), reset(scheduler) {}

  Host& host;
  Node& node;
  std::string name;
  unsigned number = 0;  // N of uverbsN.
  std::deque<HostPort> ports;

  Health health = Health::kWorking;
  uint32_t incarnation = 1;
  Timer reset;
  bool wedged = false;
  uint64_t commands_until_failure = 0;
  int injected_error = 0;

  uint32_t last_qpn = 0;
  std::map<Qpn, ProcessId> qps;
  std::map<Lid, std::map<Gid, std::multiset<ProcessId>>> attachments;

  [[nodiscard]] uint32_t id() const { return ports.front().index; }
  [[nodiscard]] std::string smi_name() const { return "smi" + std::to_string(number); }
  [[nodiscard]] bool has(bool PortTraits::*trait) const {
    return std::ranges::any_of(ports, [trait](const HostPort& p) { return p.traits.*trait; });
  }
  HostPort* port(uint64_t port_number) {
    const uint64_t index = port_number - ports.front().port.number;
    return index < ports.size() ? &ports[index] : nullptr;
  }
};

struct Host {
  std::string name;
  uint32_t first_port = 0;
  std::deque<Device> devices{};
  bool has_sysfs = false;  // Made when the host is first used.

  [[nodiscard]] bool is_switch() const { return !devices.empty() && devices[0].node.is_switch(); }
};

inline uint32_t HostPort::index_in_host() const { return index - device.host.first_port; }

}  // namespace ibpmd::sim
