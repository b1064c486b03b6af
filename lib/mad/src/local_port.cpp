#include "local_port.hpp"

#include <endian.h>
#include <fmt/core.h>
#include <infiniband/umad.h>

#include <algorithm>
#include <cerrno>
#include <climits>

#include "ibpmd/ib/sysfs.hpp"
#include "ibpmd/ib/text.hpp"

namespace ibpmd::mad {
namespace {

template <auto Release>
struct UmadReleaser {
  void operator()(auto* object) const noexcept { Release(object); }
};
template <class T, auto Release>
using Owned = std::unique_ptr<T, UmadReleaser<Release>>;

bool is_infiniband(const umad_port_t& port) {
  const std::string_view layer = port.link_layer;
  return layer == "InfiniBand" || layer == "IB";
}

LocalPort to_local_port(const umad_port_t& port, bool needs_grh) {
  constexpr unsigned kActiveState = 4;
  const std::uint64_t prefix = be64toh(port.gid_prefix);
  std::vector<PKey> pkeys;
  for (const std::uint16_t key : std::span{port.pkeys, port.pkeys_size}) pkeys.push_back(PKey{key});
  return {.device = port.ca_name,
          .number = static_cast<unsigned>(port.portnum),
          .active = port.state == kActiveState,
          .lid = Lid{static_cast<std::uint16_t>(port.base_lid)},
          .gid = Gid::from(prefix, Guid{be64toh(port.port_guid)}),
          .sa = sa_address(Lid{static_cast<std::uint16_t>(port.sm_lid)},
                           static_cast<std::uint8_t>(port.sm_sl), pkeys,
                           needs_grh ? std::optional{prefix} : std::nullopt),
          .state = PortState{static_cast<std::uint8_t>(port.state)},
          .physical_state = static_cast<std::uint8_t>(port.phys_state),
          .mbps = port.rate == 2 ? 2500 : port.rate * 1000};  // libibumad cuts 2.5 short.
}

std::vector<std::string> device_names() {
  std::vector<std::string> names;
  const Owned<umad_device_node, umad_free_ca_device_list> list{umad_get_ca_device_list()};
  for (const umad_device_node* node = list.get(); node != nullptr; node = node->next) {
    names.emplace_back(node->ca_name);
  }
  std::ranges::sort(names);
  return names;
}

// From the kernel's cache, so that no adapter's firmware is asked.
bool has_port_guid(const std::string& device, unsigned number, Guid guid) {
  const auto text = read_sysfs(fmt::format(SYS_INFINIBAND "/{}/ports/{}/gids/0", device, number));
  const auto gid = parse_gid(text.value_or(""));
  return gid && gid->guid() == guid;
}

}  // namespace

Grh sa_grh(std::uint64_t subnet_prefix) noexcept {
  constexpr Guid kWellKnownSa{0x0200000000000002};
  return {.gid = Gid::from(subnet_prefix, kWellKnownSa)};
}

Address sa_address(Lid sm_lid, std::uint8_t sm_sl, std::span<const PKey> pkey_table,
                   std::optional<std::uint64_t> grh_prefix) {
  // The SA is in the default partition, which need not be first. Either membership reaches it.
  auto key = std::ranges::find(pkey_table, kDefaultPKey);
  if (key == pkey_table.end()) key = std::ranges::find(pkey_table, kDefaultPKey, as_full_member);
  const auto index = key == pkey_table.end() ? 0 : key - pkey_table.begin();
  return {.lid = is_unicast(sm_lid) ? sm_lid : Lid{0},
          .sl = sm_sl,
          .pkey_index = static_cast<std::uint16_t>(index),
          .grh = grh_prefix ? std::optional{sa_grh(*grh_prefix)} : std::nullopt};
}

Result<LocalPort> read_local_port(const std::string& device, unsigned number, bool needs_grh) {
  umad_port_t port{};
  if (umad_get_port(device.c_str(), static_cast<int>(number), &port) < 0) {
    return Error{ENODEV, fmt::format("cannot read port {} of {} from " SYS_INFINIBAND
                                     ": the device has been removed or has failed",
                                     number, device)};
  }
  const Owned<umad_port_t, umad_release_port> owned{&port};
  return to_local_port(port, needs_grh);
}

Result<std::vector<LocalPort>> find_local_ports(const UmadConfig& config) {
  std::vector<LocalPort> ports;
  std::string present;
  for (const std::string& name : device_names()) {
    // Reading a device asks its firmware, and another adapter's may hang.
    if (!config.device.empty() && config.device != name) {
      present += fmt::format(", {}", name);
      continue;
    }
    umad_ca_t device{};
    const bool readable = umad_get_ca(name.c_str(), &device) == 0;
    if (!readable) {
      present += fmt::format(", {} (unreadable)", name);
      continue;
    }
    const Owned<umad_ca_t, umad_release_ca> owned{&device};
    for (const umad_port_t* port : device.ports) {
      if (port == nullptr) continue;
      present += fmt::format(", {} port {}{}", name, port->portnum,
                             is_infiniband(*port) ? "" : " (in Ethernet mode)");
      if (is_infiniband(*port) &&
          (config.port == 0 || config.port == static_cast<unsigned>(port->portnum))) {
        ports.push_back(to_local_port(*port, false));
      }
    }
  }
  if (present.empty()) {
    return Error{ENODEV, "there is no InfiniBand device in " SYS_INFINIBAND
                         ": load the adapter's driver, such as mlx5_ib"};
  }
  if (ports.empty()) {
    return Error{ENODEV, fmt::format("there is no InfiniBand port{}{}; present: {}",
                                     config.port == 0 ? "" : fmt::format(" {}", config.port),
                                     config.device.empty() ? "" : " on " + config.device,
                                     present.substr(2))};
  }
  std::ranges::stable_sort(ports, std::greater{}, &LocalPort::active);
  return ports;
}

// After a removal the node's number may have passed to another adapter.
std::string current_name(const LocalPort& port, const std::string& umad_node) {
  const auto name =
      read_sysfs(SYS_INFINIBAND_MAD + umad_node.substr(umad_node.rfind('/')) + "/ibdev");
  return name && has_port_guid(*name, port.number, port.gid.guid()) ? *name : port.device;
}

// Only the port GUID ties the two devices together. Newer libibumad can pair them, but
// it asks every adapter's firmware to do so.
std::optional<LocalPort> find_smi_port(const LocalPort& port) {
  for (const std::string& name : device_names()) {
    if (name == port.device || !has_port_guid(name, 1, port.gid.guid())) continue;
    if (const auto planes = find_local_ports({.device = name})) return planes->front();
  }
  return std::nullopt;
}

// libibumad tells a node's number only through this path. The issm node is never opened.
Result<std::string> umad_node_of(const LocalPort& port) {
  std::array<char, PATH_MAX> path{};
  if (umad_get_issm_path(port.device.c_str(), static_cast<int>(port.number), path.data(),
                         path.size()) < 0) {
    return Error{
        ENOENT,
        fmt::format(
            "{} port {} has no umad device (/dev/infiniband/umadN, listed in " SYS_INFINIBAND_MAD
            "): run 'modprobe ib_umad', and give a container "
            "both the node and that folder",
            port.device, port.number)};
  }
  std::string node = path.data();
  return node.replace(node.rfind("issm"), 4, "umad");
}

}  // namespace ibpmd::mad
