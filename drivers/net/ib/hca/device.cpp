#include "hca/device.hpp"

#include <dlfcn.h>
#include <fcntl.h>
#include <infiniband/mlx5dv.h>
#include <rte_common.h>
#include <rte_eal.h>

#include <array>
#include <cstdlib>
#include <fstream>
#include <mutex>

#include "ibpmd/ib/sysfs.hpp"
#include "ibpmd/ib/text.hpp"
#include "ibpmd/mad/umad.hpp"

namespace ibpmd::driver::hca {
namespace {

using DeviceList = std::unique_ptr<ibv_device*[], decltype(&ibv_free_device_list)>;

constexpr const char* kAllowDestroy = "RDMAV_ALLOW_DISASSOC_DESTROY";

// Without it, destroying the objects of a removed device fails and leaks their memory. libibverbs
// reads it once, when devices are first listed, and net_mlx5 lists them before any vdev is probed.
RTE_INIT(allow_destroy_after_removal) { setenv(kAllowDestroy, "1", 0); }

void prepare_libibverbs() {
  // If the application listed devices before it loaded this driver, only the flag itself is left.
  const char* const wish = getenv(kAllowDestroy);
  auto* const allowed = static_cast<bool*>(dlsym(RTLD_DEFAULT, "verbs_allow_disassociate_destroy"));
  if (allowed != nullptr && (wish == nullptr || std::string_view{wish} != "0")) *allowed = true;
  // On older kernels a fork would otherwise leave the adapter writing to the child's pages.
  if (ibv_is_fork_initialized() == IBV_FORK_DISABLED) {
    // This has libibverbs read /proc/self/smaps for every queue and region, so only if needed.
    if (rte_eal_has_hugepages() != 0) setenv("RDMAV_HUGEPAGES_SAFE", "1", 0);
    ibv_fork_init();
  }
}

DeviceList list_devices() {
  DeviceList devices{ibv_get_device_list(nullptr), ibv_free_device_list};
  if (!devices && errno != ENOSYS) fail_step("list the RDMA devices", errno);
  static std::once_flag prepared;
  std::call_once(prepared, prepare_libibverbs);
  return devices;
}

// libibverbs keeps the first name that it saw for a device, and reads P_Keys, GIDs and GUIDs from
// that name's folder in sysfs. After udev has renamed the device the folder is gone, or is another
// device's. So all of those are read here.
std::string current_name(const ibv_device* device) {
  return read_sysfs(fmt::format("{}/ibdev", device->dev_path)).value_or(device->name);
}

std::string_view folder_of_devices(const ibv_device* device) {
  const std::string_view first_folder = device->ibdev_path;
  return first_folder.substr(0, first_folder.rfind('/'));
}

std::optional<std::string> read_attribute(const ibv_device* device, std::string_view attribute) {
  const std::string_view parent = folder_of_devices(device);
  for (std::string name = current_name(device);;) {
    if (auto text = read_sysfs(fmt::format("{}/{}/{}", parent, name, attribute))) return text;
    const int error = errno;
    const std::string tried = std::exchange(name, current_name(device));
    errno = error;
    if (name == tried) return std::nullopt;
  }
}

std::optional<std::uint64_t> read_number(const ibv_device* device, std::string_view attribute) {
  return parse_number(read_attribute(device, attribute).value_or(""));
}

Guid node_guid_of(const ibv_device* device) {
  return parse_guid(read_attribute(device, "node_guid").value_or("")).value_or(Guid{});
}

// With or without its domain, in either case.
bool is_at_pci_address(const ibv_device* device, std::string address) {
  if (std::ranges::count(address, ':') == 1) address = "0000:" + address;
  std::ifstream facts{
      fmt::format("{}/{}/device/uevent", folder_of_devices(device), current_name(device))};
  for (std::string line; std::getline(facts, line);) {
    if (strcasecmp(line.c_str(), ("PCI_SLOT_NAME=" + address).c_str()) == 0) return true;
  }
  return false;
}

std::uint8_t lanes_in(std::uint8_t width) {
  constexpr std::array<std::uint8_t, 5> kLanes{1, 4, 8, 12, 2};
  const unsigned bit = std::countr_zero(width);
  return bit < kLanes.size() ? kLanes[bit] : 0;
}

constexpr std::uint32_t kNdrLaneMbps = 100'000;

// SDR, DDR, QDR, FDR10, FDR, EDR, HDR and NDR, less their line coding.
std::uint32_t lane_mbps_of(std::uint8_t speed) {
  constexpr std::array<std::uint32_t, 8> kMbps{2000,  4000,  8000,  10000,
                                               13636, 25000, 50000, kNdrLaneMbps};
  return speed == 0 ? 0 : kMbps[std::countr_zero(speed)];
}

// Verbs calls XDR NDR, except in a field that only newer rdma-core has.
bool runs_at_xdr(const ibv_device* device, std::uint8_t port) {
  const auto rate = read_attribute(device, fmt::format("ports/{}/rate", port));
  return rate && rate->ends_with(" XDR)");
}

// The firmware gives no cause. Lack of memory or permission shows as another error.
bool may_be_refused_ordering(int error) {
  return error == EINVAL || error == EOPNOTSUPP || error == EREMOTEIO;
}

ibv_mr* try_to_register(ibv_pd* domain, void* start, std::size_t length, bool writable,
                        bool relaxed) {
  const unsigned access =
      (writable ? IBV_ACCESS_LOCAL_WRITE : 0) | (relaxed ? IBV_ACCESS_RELAXED_ORDERING : 0);
  return ibv_reg_mr_iova2(domain, start, length, reinterpret_cast<std::uintptr_t>(start), access);
}

Context open_context(ibv_device* device, const std::string& name) {
  if (Context context{ibv_open_device(device)}) return context;
  const int error = errno;
  const std::string node = fmt::format("/dev/infiniband/{}", device->dev_name);
  if (error == EACCES || error == EPERM) {
    fail(error, "no permission to open {} for {}: give this user read and write access to it", node,
         name);
  }
  if (error == ENOENT) {
    fail(error, "{} for {} is missing: load ib_uverbs, or pass the node into the container", node,
         name);
  }
  fail_step("open " + name, error);
}

Gid query_gid(ibv_context* context, std::uint8_t port) {
  const auto text = read_attribute(context->device, fmt::format("ports/{}/gids/0", port));
  if (!text) fail_step("read the port's GID", errno);
  return parse_gid(*text).value_or(Gid{});
}

ibv_port_attr query_port(ibv_context* context, std::uint8_t port) {
  ibv_port_attr attributes{};
  done(ibv_query_port(context, port, &attributes), "query the port");
  return attributes;
}

// Looks at the ports of one device after another, and keeps the best so far.
class Search {
 public:
  explicit Search(const PortChoice& choice) : choice_{choice} {}

  void visit(ibv_device* device) {
    const std::string name = current_name(device);
    if (!choice_.device.empty() && choice_.device != name &&
        !is_at_pci_address(device, choice_.device)) {
      return note(name);
    }
    try {
      Context context = open_context(device, name);
      if (visit_ports(context.get(), name)) best_context = std::move(context);
    } catch (const Failure& failure) {
      note(name);
      pass_over({failure.code(), failure.what()});
    }
  }

  [[noreturn]] void explain_failure() const {
    if (!objections_.message.empty()) throw Failure{objections_};
    std::string wanted = choice_.guid             ? "port with GUID " + to_string(*choice_.guid)
                         : choice_.device.empty() ? "InfiniBand device"
                                                  : "device " + choice_.device;
    if (choice_.port != 0) wanted += fmt::format(" with a port {}", choice_.port);
    fail(ENODEV, "there is no {}; present: {}. Set dev= and port= to one of these", wanted,
         present_);
  }

  Context best_context;
  Identity best;
  bool best_is_active = false;

 private:
  bool visit_ports(ibv_context* context, const std::string& name) {
    ibv_device_attr device{};
    done(ibv_query_device(context, &device), "query " + name);
    std::optional<Identity> better;
    bool active = best_is_active;
    for (unsigned number = 1; number <= device.phys_port_cnt && !active; ++number) {
      const auto port = static_cast<std::uint8_t>(number);
      const ibv_port_attr attributes = query_port(context, port);
      const bool ethernet = attributes.link_layer == IBV_LINK_LAYER_ETHERNET;
      const Guid guid = ethernet ? Guid{} : query_gid(context, port).guid();
      note(fmt::format("{} port {} ({})", name, port, ethernet ? "Ethernet" : to_string(guid)));
      if ((choice_.port != 0 && choice_.port != port) || (choice_.guid && choice_.guid != guid)) {
        continue;
      }
      if (ethernet) {
        pass_over({EPROTONOSUPPORT,
                   fmt::format("{} port {} is in Ethernet mode: use DPDK's own driver for it, or "
                               "set its link type to InfiniBand (mstconfig, LINK_TYPE_P{}=IB)",
                               name, port, port)});
        continue;
      }
      if (!is_named() && !has_umad(name, port)) continue;
      active = attributes.state == IBV_PORT_ACTIVE;
      if (!active && (best_context || better)) continue;
      better = {.device = name,
                .firmware = device.fw_ver,
                .port = port,
                .guid = guid,
                .node_guid = Guid{big_endian<std::uint64_t>(device.node_guid)},
                .max_mtu = Mtu{static_cast<std::uint8_t>(attributes.max_mtu)},
                .is_mlx5 = mlx5dv_is_supported(context->device),
                .requires_grh = (attributes.flags & IBV_QPF_GRH_REQUIRED) != 0};
    }
    if (!better) return false;
    best = *better;
    best_is_active = active;
    return true;
  }

  [[nodiscard]] bool is_named() const { return !choice_.device.empty() || choice_.guid; }

  // Without it a port can join no group. A container may be given the nodes of only some ports.
  bool has_umad(const std::string& name, std::uint8_t port) {
    const auto umad = mad::UmadPort::open({.device = name, .port = port});
    if (!umad) pass_over(umad.error());
    return static_cast<bool>(umad);
  }

  void note(const std::string& what) { present_ += (present_.empty() ? "" : ", ") + what; }

  void pass_over(const Error& why) {
    if (objections_.message.empty()) {
      objections_ = why;
    } else {
      objections_.message += "; " + why.message;
    }
  }

  const PortChoice& choice_;
  std::string present_;
  Error objections_;
};

}  // namespace

std::optional<PKeyEntry> find_pkey(const PortStatus& status, std::optional<PKey> wanted) {
  if (status.pkeys.empty()) return std::nullopt;
  const std::uint16_t partition = partition_of(wanted.value_or(status.pkeys.front()));
  std::optional<PKeyEntry> found;
  for (std::size_t index = 0; partition != 0 && index < status.pkeys.size(); ++index) {
    const PKey key = status.pkeys[index];
    if (partition_of(key) != partition || (found && !is_full_member(key))) continue;
    found = PKeyEntry{key, static_cast<std::uint16_t>(index)};
    if (is_full_member(key)) break;
  }
  return found;
}

std::vector<std::string> devices_with(Guid node_guid) {
  const DeviceList devices = list_devices();
  std::vector<std::string> names;
  for (std::size_t index = 0; devices && devices[index] != nullptr; ++index) {
    if (node_guid_of(devices[index]) == node_guid) names.push_back(current_name(devices[index]));
  }
  return names;
}

Device::Device(const PortChoice& choice) {
  const DeviceList devices = list_devices();
  if (!devices || devices[0] == nullptr) {
    fail(ENODEV,
         "no InfiniBand devices were found: load the adapter's driver and ib_uverbs, install "
         "ibverbs-providers, and check with ibv_devices");
  }
  // libibverbs lists first whichever device came back last.
  std::vector<std::pair<std::string, ibv_device*>> by_name;
  for (std::size_t index = 0; devices[index] != nullptr; ++index) {
    by_name.emplace_back(current_name(devices[index]), devices[index]);
  }
  std::ranges::sort(by_name, [](const auto& left, const auto& right) {
    return strverscmp(left.first.c_str(), right.first.c_str()) < 0;
  });
  Search search{choice};
  for (const auto& [name, device] : by_name) {
    if (!search.best_is_active) search.visit(device);
  }
  if (!search.best_context) search.explain_failure();

  context_ = std::move(search.best_context);
  identity_ = search.best;
  const auto node = read_number(context_->device, "device/numa_node");
  identity_.numa_node = node ? static_cast<int>(*node) : -1;
  // The service reads events, and must never wait for one.
  const int events = context_->async_fd;
  done(fcntl(events, F_SETFL, fcntl(events, F_GETFL) | O_NONBLOCK), "set up the event queue");
  domain_.reset(made(ibv_alloc_pd(context()), "allocate a protection domain"));
}

const PortStatus& Device::query(bool with_pkeys) {
  const ibv_port_attr attributes = query_port(context(), identity_.port);
  status_.device = current_name(context_->device);
  status_.state = attributes.state;
  status_.physical_state = attributes.phys_state;
  status_.lid = Lid{attributes.lid};
  status_.sm_lid = Lid{attributes.sm_lid};
  status_.sm_sl = attributes.sm_sl;
  status_.active_mtu = Mtu{static_cast<std::uint8_t>(attributes.active_mtu)};
  status_.lanes = lanes_in(attributes.active_width);
  status_.lane_mbps = lane_mbps_of(attributes.active_speed);
  if (status_.lane_mbps == kNdrLaneMbps && runs_at_xdr(context_->device, identity_.port)) {
    status_.lane_mbps = 2 * kNdrLaneMbps;
  }
  if (!with_pkeys) return status_;

  status_.gid = query_gid(context(), identity_.port);
  std::vector<PKey> pkeys(attributes.pkey_tbl_len);
  for (std::size_t index = 0; index < pkeys.size(); ++index) {
    const auto key =
        read_number(context_->device, fmt::format("ports/{}/pkeys/{}", identity_.port, index));
    if (!key) fail_step("read the P_Key table", errno);
    pkeys[index] = PKey{static_cast<std::uint16_t>(*key)};
  }
  status_.pkeys = std::move(pkeys);
  return status_;
}

std::optional<std::uint32_t> Device::out_of_buffer() const {
  return read_number(context_->device,
                     fmt::format("ports/{}/hw_counters/out_of_buffer", identity_.port));
}

bool Device::requires_relaxed_ordering() const {
  const SharedBuffer page{1};
  ibv_mr* const strict = try_to_register(domain(), page.data(), 1, true, false);
  if (strict == nullptr && may_be_refused_ordering(errno)) return true;
  const MemoryRegion released{made(strict, "register a page of memory")};
  return false;
}

MemoryRegion Device::register_memory(void* start, std::size_t length, bool writable) const {
  const std::string step = fmt::format("register {} KiB of memory", length / 1024);
  ibv_mr* const region = try_to_register(domain(), start, length, writable, relaxed_ordering_);
  const int error = errno;
  if (region != nullptr || !may_be_refused_ordering(error)) return MemoryRegion{made(region, step)};
  if (!MemoryRegion{try_to_register(domain(), start, length, writable, !relaxed_ordering_)}) {
    fail_step(step, error);
  }
  throw OrderingRefused{
      error, fmt::format("cannot {}: the adapter {} relaxed ordering; use relaxed_ordering=auto",
                         step, relaxed_ordering_ ? "refuses" : "requires")};
}

AddressHandle Device::make_address(const Path& path, bool with_grh) const {
  ibv_ah_attr attributes{};
  attributes.dlid = raw(path.dlid);
  attributes.sl = path.sl;
  attributes.static_rate = path.rate;
  attributes.port_num = identity_.port;
  if (with_grh || identity_.requires_grh) {
    attributes.is_global = 1;
    store(&attributes.grh.dgid, path.dgid);
    attributes.grh.flow_label = path.flow_label;
    attributes.grh.hop_limit = path.hop_limit;
    attributes.grh.traffic_class = path.traffic_class;
  }
  return AddressHandle{made(ibv_create_ah(domain(), &attributes), "create an address handle")};
}

}  // namespace ibpmd::driver::hca
