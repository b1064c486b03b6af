// Whether this host is ready for net_ib, and the fix where it is not.
#include <infiniband/mlx5dv.h>
#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include <filesystem>

#include "ibpmd/ib/text.hpp"
#include "ibpmd/mad/client.hpp"
#include "ibpmd/mad/sa.hpp"
#include "perf/selftest/verbs.hpp"

namespace ibpmd::perf {
namespace {

bool may_lock_any_amount() {
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
  std::array<__user_cap_data_struct, 2> sets{};
  return ::syscall(SYS_capget, &header, sets.data()) == 0 &&
         (sets[0].effective & CAP_TO_MASK(CAP_IPC_LOCK)) != 0;
}

Finding check_locked_memory() {
  constexpr rlim_t kEnough = rlim_t{1} << 30;
  rlimit limit{};
  getrlimit(RLIMIT_MEMLOCK, &limit);
  if (limit.rlim_cur == RLIM_INFINITY || may_lock_any_amount()) return {kOk, "no limit applies"};
  const std::string detail = fmt::format("the limit is {} KiB", limit.rlim_cur / 1024);
  if (limit.rlim_cur >= kEnough) return {kOk, detail};
  return {kWarn, detail + ", and the adapter locks all of DPDK's memory",
          "run 'ulimit -l unlimited', after allowing it in /etc/security/limits.conf; "
          "for a systemd unit, set LimitMEMLOCK=infinity"};
}

Finding check_hugepages(const app::Words& eal_arguments) {
  if (std::ranges::count(eal_arguments, "--no-huge") > 0) {
    return {kNote, "not used, because of --no-huge; that costs speed"};
  }
  std::uint64_t free_kib = 0;
  std::error_code ignored;
  for (const auto& pool :
       std::filesystem::directory_iterator{"/sys/kernel/mm/hugepages", ignored}) {
    const std::string size = app::split(pool.path().filename().string(), "-").back();  // "2048kB"
    const std::string pages = app::read_file(pool.path() / "free_hugepages").value_or("0");
    free_kib += std::stoull(size) * std::stoull(pages);
  }
  if (free_kib > 0) return {kOk, fmt::format("{} MiB are free", free_kib / 1024)};
  return {kFail, "none is free",
          "run 'dpdk-hugepages.py -p 2M --setup 1G' as root, or pass --no-huge -m 256 before '--'"};
}

// Looks through the ports as the driver does: InfiniBand ones, active ones first.
class PortSearch {
 public:
  PortSearch(const Settings& settings, Report& report) : settings_{settings}, report_{report} {}

  Finding find_devices() {
    names_ = device_names();
    if (names_.empty()) {
      return {kFail, "libibverbs finds no RDMA device",
              "load the modules (modprobe mlx5_ib ib_uverbs ib_umad) and install "
              "ibverbs-providers; without hardware, run this under 'ibpmd-sim exec'"};
    }
    if (std::ranges::any_of(names_, app::is_simulated)) report_.label_simulated();
    const std::string present = app::join(names_, ", ");
    if (settings_.device.empty()) return {kOk, present};
    std::erase_if(names_, [&](const std::string& name) { return name != settings_.device; });
    if (!names_.empty()) return {kOk, present};
    return {kFail, "there is no " + settings_.device, "give --dev one of " + present};
  }

  Finding open_port() {
    for (const std::string& name : names_) consider(name);
    if (!adapter_.device.empty()) {
      return {kOk, fmt::format("{} port {}", adapter_.device, adapter_.port)};
    }
    if (!refusals_.empty()) {
      return {kFail, app::join(refusals_, "; "),
              "give this user read and write access to /dev/infiniband/uverbs*; "
              "pass those devices into a container"};
    }
    return {kFail, "no port is an InfiniBand one",
            "name another with --dev, or change its mode (mlxconfig: LINK_TYPE_P1=1)"};
  }

  [[nodiscard]] Finding check_link() const {
    const auto inactive = mad::diagnose_port(mad::PortState{static_cast<std::uint8_t>(port_.state)},
                                             port_.phys_state);
    if (inactive) return {kFail, inactive->cause, inactive->fix};
    return {kOk, fmt::format("active, LID {}", port_.lid)};
  }

  Finding find_partition() {
    std::vector<PKey> table;
    bool found = false;
    for (std::uint16_t index = 0; index < port_.pkey_tbl_len; ++index) {
      __be16 entry = 0;
      if (ibv_query_pkey(context_.get(), adapter_.port, index, &entry) != 0) break;
      const PKey key{big_endian<std::uint16_t>(entry)};
      if (partition_of(key) == 0) continue;
      table.push_back(key);
      const PKey wanted = settings_.pkey.value_or(found ? adapter_.pkey : key);
      if (partition_of(key) != partition_of(wanted) || is_full_member(adapter_.pkey)) continue;
      adapter_.pkey = key;
      adapter_.pkey_index = index;
      found = true;
    }
    if (!found) {
      const mad::Diagnosis absent = mad::diagnose_partition(settings_.pkey.value_or(kDefaultPKey),
                                                            adapter_.gid.guid(), table);
      return {kFail, absent.cause, absent.fix};
    }
    if (is_full_member(adapter_.pkey)) return {kOk, "a full member of " + to_string(adapter_.pkey)};
    return {kFail,
            "a limited member of " + to_string(adapter_.pkey) + ", which cannot reach itself",
            "net_ib works, with full members only; for this test make the port a full member"};
  }

  [[nodiscard]] app::Json describe() const {
    return app::Json::object(
        {{"device", adapter_.device},
         {"port", adapter_.port},
         {"firmware", device_.fw_ver},
         {"vendor", fmt::format("{:#x}", device_.vendor_id)},
         {"part", device_.vendor_part_id},
         {"gid", to_string(adapter_.gid)},
         {"lid", port_.lid},
         {"sm_lid", port_.sm_lid},
         {"active_mtu", bytes_in(Mtu(port_.active_mtu))},
         {"needs_grh", adapter_.needs_grh},
         {"virtual_function",
          app::read_file("/sys/class/infiniband/" + adapter_.device + "/device/physfn/vendor")
              .has_value()}});
  }

  [[nodiscard]] Adapter& adapter() { return adapter_; }

 private:
  void consider(const std::string& name) {
    const std::shared_ptr<ibv_context> context = open_device(name);
    ibv_device_attr device{};
    const int error = context ? ibv_query_device(context.get(), &device) : errno;
    if (error != 0)
      refusals_.push_back(fmt::format("cannot open {}: {}", name, std::strerror(error)));
    for (unsigned number = 1; number <= device.phys_port_cnt; ++number) {
      ibv_port_attr port{};
      ibv_gid gid{};
      if (settings_.device_port != 0 && number != settings_.device_port) continue;
      if (ibv_query_port(context.get(), number, &port) != 0 ||
          port.link_layer == IBV_LINK_LAYER_ETHERNET ||
          ibv_query_gid(context.get(), number, 0, &gid) != 0) {
        continue;
      }
      if (context_ && (port_.state == IBV_PORT_ACTIVE || port.state != IBV_PORT_ACTIVE)) continue;
      context_ = context;
      device_ = device;
      port_ = port;
      adapter_.device = name;
      adapter_.port = number;
      adapter_.lid = Lid{port.lid};
      adapter_.gid = load<Gid>(&gid);
      adapter_.active_mtu = Mtu{static_cast<std::uint8_t>(port.active_mtu)};
      adapter_.needs_grh = (port.flags & IBV_QPF_GRH_REQUIRED) != 0;
      adapter_.mlx5 = mlx5dv_is_supported(context->device);
    }
  }

  const Settings& settings_;
  Report& report_;
  app::Words names_;
  app::Words refusals_;
  std::shared_ptr<ibv_context> context_;
  ibv_device_attr device_{};
  ibv_port_attr port_{};
  Adapter adapter_;
};

Finding check_subnet_manager(mad::Client& client, const mad::Options& options) {
  const auto reply = client.call(mad::sa::get<mad::ClassPortInfo>(), options);
  if (reply) return {kOk, fmt::format("its SA answers at LID {}", raw(client.port().sa.lid))};
  return {kFail, reply.error().message, "see with sminfo whether an SM runs; start or restart it"};
}

// By joining it, as the driver does. A query would not show that the group admits this port, and
// some SAs drop queries. Like the driver we never leave it: the kernel shares the membership.
Finding join_broadcast_group(mad::Client& client, const mad::Options& options, Adapter& adapter) {
  const std::uint64_t prefix = 0xff12'401b'0000'0000 | std::uint64_t{raw(adapter.pkey)} << 16;
  const Gid mgid = Gid::from(prefix, Guid{0xffff'ffff});
  const auto join = mad::sa::join(mgid, adapter.gid, adapter.pkey);
  const auto reply = client.call(join, options);
  if (!reply) return explain_failed_join(client, adapter, join.request, reply.error());
  adapter.broadcast = *reply;
  return {kOk, fmt::format("{}, MTU {}", to_string(mgid), bytes_in(adapter.broadcast.mtu))};
}

}  // namespace

std::optional<Adapter> check_setup(const Settings& settings, const app::Words& eal_arguments,
                                   Findings& findings, Report& report) {
  PortSearch search{settings, report};
  Adapter& adapter = search.adapter();
  const bool any_device = findings.check("devices", [&] { return search.find_devices(); });
  findings.check("locked memory", check_locked_memory);
  findings.check("hugepages", [&] { return check_hugepages(eal_arguments); });
  if (!any_device || !findings.check("verbs access", [&] { return search.open_port(); })) return {};
  report.set("adapter", search.describe());

  std::optional<mad::Client> client;
  const bool managed = findings.check("umad access", [&]() -> Finding {
    auto opened = mad::Client::open({.device = adapter.device, .port = adapter.port});
    if (opened) client = std::move(*opened);
    if (opened) return {kOk, "management datagrams can be sent"};
    return {kFail, opened.error().message,
            "load ib_umad, and give this user read and write access to /dev/infiniband/umad*"};
  });
  const mad::Options options{.deadline = settings.patience};
  const bool ready =
      findings.check("link", [&] { return search.check_link(); }) && managed &&
      findings.check("subnet manager", [&] { return check_subnet_manager(*client, options); }) &&
      findings.check("partition", [&] { return search.find_partition(); }) &&
      findings.check("broadcast group",
                     [&] { return join_broadcast_group(*client, options, adapter); });
  return ready && findings.failures() == 0 ? std::optional{adapter} : std::nullopt;
}

}  // namespace ibpmd::perf
