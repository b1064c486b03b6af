#include "hca/device.hpp"

#include <fcntl.h>
#include <infiniband/mlx5dv.h>
#include <rte_eal.h>

#include <array>
#include <cstdlib>
#include <mutex>
#include <span>

#include "ibpmd/base/fd.hpp"
#include "ibpmd/ib/text.hpp"
#include "ibpmd/mad/umad.hpp"

namespace ibpmd::driver::hca {
namespace {

using DeviceList = std::unique_ptr<ibv_device*[], decltype(&ibv_free_device_list)>;

void prepare_libibverbs() {
  // Without it, destroying the objects of a removed device fails and leaks their memory.
  setenv("RDMAV_ALLOW_DISASSOC_DESTROY", "1", 0);
  // On older kernels a fork would otherwise leave the adapter writing to the child's pages.
  if (ibv_is_fork_initialized() == IBV_FORK_DISABLED) {
    // This has libibverbs read /proc/self/smaps for every queue and region, so only if needed.
    if (rte_eal_has_hugepages() != 0) setenv("RDMAV_HUGEPAGES_SAFE", "1", 0);
    ibv_fork_init();
  }
}

std::optional<std::uint64_t> read_number(const std::string& path) {
  const Fd file{::open(path.c_str(), O_RDONLY | O_CLOEXEC)};
  std::array<char, 32> text{};
  if (!file || ::read(file.get(), text.data(), text.size() - 1) <= 0) return std::nullopt;
  const std::string_view line{text.data()};
  return parse_number(line.substr(0, line.find('\n')));
}

std::uint8_t lanes_in(std::uint8_t width) {
  constexpr std::array<std::uint8_t, 5> kLanes{1, 4, 8, 12, 2};
  const unsigned bit = std::countr_zero(width);
  return bit < kLanes.size() ? kLanes[bit] : 0;
}

// SDR, DDR, QDR, FDR10, FDR, EDR, HDR and NDR, less their line coding.
std::uint32_t lane_mbps_of(std::uint8_t speed) {
  constexpr std::array<std::uint32_t, 8> kMbps{2000,  4000,  8000,  10000,
                                               13636, 25000, 50000, 100000};
  return speed == 0 ? 0 : kMbps[std::countr_zero(speed)];
}

Context open_context(ibv_device* device) {
  if (Context context{ibv_open_device(device)}) return context;
  const int error = errno;
  const std::string node = fmt::format("/dev/infiniband/{}", device->dev_name);
  if (error == EACCES || error == EPERM) {
    fail(error, "no permission to open {} for {}: give this user read and write access to it", node,
         device->name);
  }
  if (error == ENOENT) {
    fail(error, "{} for {} is missing: load ib_uverbs, or pass the node into the container", node,
         device->name);
  }
  fail_step(fmt::format("open {}", device->name), error);
}

Gid query_gid(ibv_context* context, std::uint8_t port) {
  ibv_gid gid{};
  done(ibv_query_gid(context, port, 0, &gid), "read the port's GID");
  return load<Gid>(&gid);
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
    const std::string name = device->name;
    if (!choice_.device.empty() && choice_.device != name) return note(name);
    try {
      Context context = open_context(device);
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

Device::Device(const PortChoice& choice) {
  static std::once_flag prepared;
  std::call_once(prepared, prepare_libibverbs);

  int count = 0;
  const DeviceList devices{ibv_get_device_list(&count), ibv_free_device_list};
  if (!devices && errno != ENOSYS) fail_step("list the RDMA devices", errno);
  if (!devices || count == 0) {
    fail(ENODEV,
         "no InfiniBand devices were found: load the adapter's driver and ib_uverbs, install "
         "ibverbs-providers, and check with ibv_devices");
  }
  Search search{choice};
  for (ibv_device* device : std::span{devices.get(), static_cast<std::size_t>(count)}) {
    if (!search.best_is_active) search.visit(device);
  }
  if (!search.best_context) search.explain_failure();

  context_ = std::move(search.best_context);
  identity_ = search.best;
  const auto node = read_number(fmt::format("{}/device/numa_node", context_->device->ibdev_path));
  identity_.numa_node = node ? static_cast<int>(*node) : -1;
  // The service reads events, and must never wait for one.
  const int events = context_->async_fd;
  done(fcntl(events, F_SETFL, fcntl(events, F_GETFL) | O_NONBLOCK), "set up the event queue");
  domain_.reset(made(ibv_alloc_pd(context()), "allocate a protection domain"));
}

const PortStatus& Device::query(bool with_pkeys) {
  const ibv_port_attr attributes = query_port(context(), identity_.port);
  status_.state = attributes.state;
  status_.lid = Lid{attributes.lid};
  status_.sm_lid = Lid{attributes.sm_lid};
  status_.sm_sl = attributes.sm_sl;
  status_.active_mtu = Mtu{static_cast<std::uint8_t>(attributes.active_mtu)};
  status_.lanes = lanes_in(attributes.active_width);
  status_.lane_mbps = lane_mbps_of(attributes.active_speed);
  if (!with_pkeys) return status_;

  status_.gid = query_gid(context(), identity_.port);
  std::vector<PKey> pkeys(attributes.pkey_tbl_len);
  for (std::size_t index = 0; index < pkeys.size(); ++index) {
    __be16 key = 0;
    done(ibv_query_pkey(context(), identity_.port, static_cast<int>(index), &key),
         "read the P_Key table");
    pkeys[index] = PKey{big_endian<std::uint16_t>(key)};
  }
  status_.pkeys = std::move(pkeys);
  return status_;
}

std::optional<std::uint32_t> Device::out_of_buffer() const {
  return read_number(fmt::format("{}/ports/{}/hw_counters/out_of_buffer",
                                 context_->device->ibdev_path, identity_.port));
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
