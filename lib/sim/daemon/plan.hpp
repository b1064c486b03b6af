// What `ibpmd-sim up` was asked for, and the nodes that this gives.
#pragma once

#include <map>

#include "ibpmd/sim/common/protocol.hpp"
#include "ibpmd/sim/daemon/sm_options.hpp"
#include "ibpmd/sim/fabric/changes.hpp"
#include "ibpmd/sim/fabric/model.hpp"

namespace ibpmd::sim {

struct UpOptions {
  unsigned hosts = 2;
  unsigned devices = 1;
  unsigned ports = 1;
  std::string topology;
  std::string partitions;
  Hca hca = Hca::kMlx5;
  std::string device_name;
  std::optional<LinkRate> rate;
  Words settings;  // Each is TARGET:PROPERTY[,PROPERTY...].
  bool enforce_memlock = false;
  uint64_t seed = 1;
  std::string sm_host;
  Words sm_options;        // Lines for OpenSM's configuration file.
  SmSettings sm_settings;  // What Plan finds in those.
  std::string preload;
};

struct PortTraits {
  bool ethernet = false;
  bool forbidden = false;
  bool no_umad = false;
  bool umad_forbidden = false;
  bool no_issm = false;
  bool no_qp0 = false;
  bool grh_required = false;
  bool no_write_combining = false;
  bool no_compact_av = false;
  bool survives_overlong = false;
  bool multi_plane = false;
  RelaxedOrdering relaxed_ordering = RelaxedOrdering::kIgnored;
  unsigned max_groups = 8192;
};

struct DevicePlan {
  Node* node;
  std::string name;
  std::map<unsigned, PortTraits> ports;
};

// A switch is a host too, with one device and its port 0, so that it can run the subnet manager.
struct HostPlan {
  std::string name;
  std::vector<DevicePlan> devices;
};

struct Plan {
  explicit Plan(UpOptions up_options);
  Plan(const Plan&) = delete;

  UpOptions options;
  Topology nodes;
  std::vector<HostPlan> hosts;
  Changes changes;
};

// Fails unless Linux would take it.
void check_device_name(const std::string& name);

}  // namespace ibpmd::sim
