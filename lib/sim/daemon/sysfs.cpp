#include "ibpmd/sim/daemon/sysfs.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>

namespace ibpmd::sim {
namespace {

namespace fs = std::filesystem;

constexpr std::pair<std::string_view, Counter> kCounterFiles[] = {
    {"counters/link_downed", kLinkDowned},        {"counters/port_xmit_discards", kXmitDiscards},
    {"counters/port_xmit_data", kXmitWords},      {"counters/port_rcv_data", kRcvWords},
    {"counters/port_xmit_packets", kXmitPackets}, {"counters/port_rcv_packets", kRcvPackets},
};
constexpr std::string_view kOutOfBufferFile = "hw_counters/out_of_buffer";

std::string in_groups(uint64_t value) {
  return fmt::format("{:016x}", value).insert(12, ":").insert(8, ":").insert(4, ":");
}

std::string gid_line(const Gid& gid) {
  return in_groups(gid.prefix()) + ":" + in_groups(raw(gid.guid())) + "\n";
}

std::string pkey_line(PKey pkey) { return fmt::format("{:#06x}\n", raw(pkey)); }

// Writes files that never change. Equal neighbours are links, which cost far less to make.
class FolderWriter {
 public:
  explicit FolderWriter(const std::string& folder) : folder_(folder + "/") {
    fs::create_directories(folder);
  }

  FolderWriter& add(std::string_view name, const std::string& text) {
    const std::string path = folder_ + std::string(name);
    if (last_path_.empty() || text != last_text_ || link(last_path_.c_str(), path.c_str()) != 0)
      write_text(path, text);
    last_path_ = path;
    last_text_ = text;
    return *this;
  }

 private:
  std::string folder_, last_path_, last_text_;
};

}  // namespace

PortState shown_state(const HostPort& port) {
  return port.traits.ethernet && !port.port.unplugged ? PortState::kActive : port.port.state();
}

PhysicalState shown_physical_state(const HostPort& port) {
  return shown_state(port) > PortState::kDown ? PhysicalState::kLinkUp : port.port.physical_state();
}

uint32_t shown_capabilities(const HostPort& port) {
  return get<uint32_t>(port.port.info, port_info::kCapabilities) |
         (port.traits.multi_plane ? uint32_t{port_info::kIsSmDisabled} : 0);
}

std::string_view state_name(PortState state) {
  return std::array{"NOP", "DOWN", "INIT", "ARMED", "ACTIVE"}.at(raw(state));
}

void Sysfs::publish(Host& host) const {
  if (std::exchange(host.has_sysfs, true)) return;
  const std::string root = folder_ + host.name;
  fs::create_directories(root + "/dev/infiniband");
  fs::create_directories(root + "/sys/class/infiniband");
  fs::create_directories(root + "/proc/sys/net/core/netdev_max_backlog");  // See preload/sysfs.cpp.
  FolderWriter(root + "/sys/class/infiniband_mad").add("abi_version", "5\n");
  FolderWriter(root + "/sys/class/infiniband_verbs").add("abi_version", "6\n");
  for (const Device& device : host.devices) {
    write_device(device);
    if (device.health != Health::kRemoved) add(device);
  }
}

// A device's files are written once, out of sight, and from then on only moved: a reset is quick.
std::string Sysfs::spare_folder(const Device& device) const {
  return fmt::format("{}{}/unregistered/{}/", folder_, device.host.name, device.number);
}

std::vector<std::pair<std::string, std::string>> Sysfs::places(const Device& device) const {
  const std::string root = folder_ + device.host.name, spare = spare_folder(device);
  std::vector<std::pair<std::string, std::string>> found{
      {spare + "device", root + "/sys/class/infiniband/" + device.name}};
  const auto place_node = [&](const char* class_name, const char* kind, unsigned number,
                              bool exists) {
    const std::string node = kind + std::to_string(number);
    found.emplace_back(spare + node, fmt::format("{}/sys/class/{}/{}", root, class_name, node));
    // As in a container that was not given the node, sysfs lists it even if it does not exist.
    if (exists) found.emplace_back(spare + node + ".dev", root + "/dev/infiniband/" + node);
  };
  for (const HostPort& port : device.ports) {
    place_node("infiniband_mad", "umad", port.index_in_host(), !port.traits.no_umad);
    place_node("infiniband_mad", "issm", port.index_in_host(), port.has_issm());
    if (port.traits.multi_plane)
      place_node("infiniband_mad", "umad", port.smi_node(), !port.traits.no_umad);
  }
  if (device.has(&PortTraits::multi_plane))
    found.emplace_back(spare + "smi", root + "/sys/class/infiniband/" + device.smi_name());
  if (!device.node.is_switch()) place_node("infiniband_verbs", "uverbs", device.number, true);
  return found;
}

void Sysfs::add(const Device& device) const {
  if (!device.host.has_sysfs) return;
  // libibverbs tells a new device from one that it has cached by this time alone.
  const std::array<timespec, 2> times{{{0, UTIME_OMIT}, {time(nullptr), device.incarnation}}};
  utimensat(AT_FDCWD, (spare_folder(device) + "device").c_str(), times.data(), 0);
  write_name(device);
  for (const auto& [spare, shown] : places(device)) fs::rename(spare, shown);
}

// The folder keeps its time, so libibverbs goes on using the name that it has cached.
void Sysfs::rename(const Device& device, const std::string& old_name) const {
  if (!device.host.has_sysfs) return;
  const fs::path shown = places(device).front().second;
  fs::rename(shown.parent_path() / old_name, shown);
  write_name(device);
}

void Sysfs::write_name(const Device& device) const {
  // Every node's ibdev is a link to this.
  const std::string name_file = spare_folder(device) + "ibdev";
  if (read_text(name_file) != device.name + "\n") write_text(name_file, device.name + "\n");
  if (!device.has(&PortTraits::multi_plane)) return;
  const std::string link = spare_folder(device) + "parent";
  fs::remove(link);
  fs::create_symlink(places(device).front().second, link);
}

// It has umad nodes but no uverbs node, and otherwise shows what its parent does.
void Sysfs::write_smi_device(const Device& device) const {
  const std::string spare = spare_folder(device);
  fs::create_symlink(spare + "parent", spare + "smi");
  for (const HostPort& port : device.ports) {
    if (!port.traits.multi_plane) continue;
    const std::string node = fmt::format("{}umad{}", spare, port.smi_node());
    FolderWriter(node)
        .add("port", fmt::format("{}\n", port.port.number))
        .add("ibdev", device.smi_name() + "\n");
    fs::create_symlink("/dev/null", node + ".dev");
  }
}

void Sysfs::remove(const Device& device) const {
  if (!device.host.has_sysfs) return;
  auto moves = places(device);
  std::reverse(moves.begin(), moves.end());
  for (const auto& [spare, shown] : moves) fs::rename(shown, spare);
}

void Sysfs::write_device(const Device& device) const {
  const Node& node = device.node;
  const bool is_mlx5 = hca_ == Hca::kMlx5;
  const std::string folder = spare_folder(device) + "device";
  FolderWriter(spare_folder(device)).add("ibdev", device.name + "\n");
  FolderWriter(folder)
      .add("node_type", node.is_switch() ? "2: switch\n" : "1: CA\n")
      .add("node_desc", node.name + "\n")
      .add("node_guid", in_groups(raw(node.guid)) + "\n")
      .add("sys_image_guid", in_groups(raw(node.system_guid)) + "\n")
      .add("hca_type", fmt::format("MT{}\n", node.device_id))
      .add("fw_ver", is_mlx5 ? "16.35.1000\n" : "2.42.5000\n")
      .add("hw_rev", "0x0\n")
      .add("board_id", "IBPMD_SIM_0001\n");
  // libibverbs picks its provider by this, so it ignores the topology's device id.
  FolderWriter(folder + "/device")
      .add("modalias", fmt::format("pci:v000015B3d0000{}sv000015B3sd00000001bc02sc07i00\n",
                                   is_mlx5 ? "1017" : "1003"))
      .add("uevent", fmt::format("DRIVER=mlx{}_core\nPCI_SLOT_NAME=0000:{:02x}:00.0\n",
                                 is_mlx5 ? 5 : 4, 0x3b + device.number))
      .add("numa_node", "-1\n");
  for (const HostPort& port : device.ports) write_port(port);
  if (device.has(&PortTraits::multi_plane)) write_smi_device(device);

  if (node.is_switch()) return;
  const std::string uverbs = fmt::format("uverbs{}", device.number);
  FolderWriter(spare_folder(device) + uverbs)
      .add("abi_version", is_mlx5 ? "1\n" : "4\n")
      .add("dev", "0:0\n");  // With this number the library accepts any character device.
  write_node(device, uverbs, device.has(&PortTraits::forbidden));
}

void Sysfs::write_port(const HostPort& port) const {
  const std::string folder =
      fmt::format("{}device/ports/{}", spare_folder(port.device), port.port.number);
  FolderWriter files(folder);
  files.add("link_layer", port.traits.ethernet ? "Ethernet\n" : "InfiniBand\n");
  for (const char* name :
       {"rate", "lid", "lid_mask_count", "sm_lid", "sm_sl", "cap_mask", "phys_state", "state"})
    files.add(name, "");
  fs::create_directory(folder + "/counters");
  for (const auto& [name, counter] : kCounterFiles) files.add(name, "");
  if (hca_ == Hca::kMlx5) {
    fs::create_directory(folder + "/hw_counters");
    files.add(kOutOfBufferFile, "");
  }
  FolderWriter gids(folder + "/gids"), pkeys(folder + "/pkeys");
  for (unsigned index = 0; index < kGidsPerPort; ++index)
    gids.add(std::to_string(index), gid_line(port.port.gid(index)));
  for (unsigned index = 0; index < port.port.pkey_count(); ++index)
    pkeys.add(std::to_string(index), pkey_line(port.port.pkey(index)));

  for (const std::string kind : {"umad", "issm"}) {
    const std::string node = kind + std::to_string(port.index_in_host());
    FolderWriter(spare_folder(port.device) + node)
        .add("port", fmt::format("{}\n", port.port.number));
    write_node(port.device, node, port.traits.umad_forbidden);
  }
}

void Sysfs::write_node(const Device& device, const std::string& node, bool forbidden) const {
  const std::string path = spare_folder(device) + node;
  fs::create_hard_link(spare_folder(device) + "ibdev", path + "/ibdev");
  if (forbidden)
    mknod((path + ".dev").c_str(), S_IFREG, 0);
  else
    fs::create_symlink("/dev/null", path + ".dev");
}

void Sysfs::update_tables(const HostPort& port, const HostPort::Watched& before) const {
  if (!port.device.host.has_sysfs) return;
  // A reader must never see half a file, nor a stray name in a folder that it scans.
  const auto replace = [&](const char* table, unsigned index, const std::string& text) {
    write_text(folder_ + "draft", text);
    const auto [spare, shown] = places(port.device).front();
    fs::rename(
        folder_ + "draft",
        fmt::format("{}/ports/{}/{}/{}", port.device.health == Health::kRemoved ? spare : shown,
                    port.port.number, table, index));
  };
  for (unsigned index = 0; index < kGidsPerPort; ++index)
    if (port.port.gid(index) != before.gids[index])
      replace("gids", index, gid_line(port.port.gid(index)));
  for (unsigned index = 0; index < port.port.pkey_count(); ++index)
    if (port.port.pkey(index) != get<PKey>(before.pkeys, {index * 16, 16}))
      replace("pkeys", index, pkey_line(port.port.pkey(index)));
}

std::optional<std::string> Sysfs::live_attribute(const HostPort& port, std::string_view name,
                                                 const Tallies& tallies, bool via_smi) {
  using namespace port_info;
  constexpr std::array kPhysicalNames{
      "<unknown>", "Sleep", "Polling", "Disabled", "PortConfigurationTraining", "LinkUp"};
  const auto& info = port.port.info;
  const LinkRate rate = port.port.rate;
  const auto physical = raw(shown_physical_state(port));
  if (name == "rate")
    return fmt::format("{} Gb/sec ({}X {})", rate.gbps(), rate.lanes, rate.speed->name);
  if (name == "lid") return fmt::format("{:#x}", get(info, kLid));
  if (name == "lid_mask_count") return std::to_string(get(info, kLmc));
  if (name == "sm_lid") return fmt::format("{:#x}", get(info, kSmLid));
  if (name == "sm_sl") return std::to_string(get(info, kSmSl));
  if (name == "cap_mask")
    return fmt::format("{:#010x}", via_smi ? get(info, kCapabilities) : shown_capabilities(port));
  if (name == "phys_state") return fmt::format("{}: {}", physical, kPhysicalNames.at(physical));
  if (name == "state")
    return fmt::format("{}: {}", raw(shown_state(port)), state_name(shown_state(port)));
  if (name == kOutOfBufferFile)  // The adapter's counter has 32 bits.
    return std::to_string(static_cast<uint32_t>(tallies[Tally::dropped_no_buffer]));
  for (const auto& [file, counter] : kCounterFiles)
    if (name == file) return std::to_string(port.port.counters[counter]);
  return std::nullopt;
}

}  // namespace ibpmd::sim
