#include "ibpmd/sim/daemon/session.hpp"

#include <infiniband/verbs.h>
#include <rdma/ib_user_mad.h>

namespace ibpmd::sim {
namespace {

using protocol::CommandKind;
using protocol::Op;

// Linux keeps about 200000 unread MADs for a file.
constexpr size_t kMaxUnreadMadBytes = 64U << 20;

void hang_if_wedged(Device& device, const protocol::Request& request) {
  if (!device.wedged) return;
  if (!request.is_repeat) ++device.ports.front().tallies[Tally::hung_commands];
  throw Errno{-protocol::kWedged};
}

void count_command(Device& device) {
  ++device.ports.front().tallies[Tally::commands];
  if (device.commands_until_failure && --device.commands_until_failure == 0)
    throw Errno{device.injected_error};
}

int dead_firmware_error(Hca hca) { return hca == Hca::kMlx5 ? ENOLINK : EIO; }

}  // namespace

Session::~Session() {
  Session::revoke();
  if (process_) subnet_.processes().detach(*process_);
}

void Session::revoke() {
  if (!port_) return;
  if (umad_)
    --port_->tallies[Tally::umad_files];
  else
    subnet_.set_is_sm(*port_, false);
  umad_.reset();
  mads_.reset();
  std::exchange(port_, nullptr)->files.erase(this);
}

Session::Result Session::execute(const protocol::Request& request, ByteView body) {
  switch (request.op) {
    case Op::kAttribute:
      return read_attribute(request, as_text(body));
    case Op::kOpenUmad:
      return open_umad(port_of_node(request.argument), request.argument >= kMaxHostPorts);
    case Op::kOpenIssm:
      return open_issm(port_of_node(request.argument));
    case Op::kWrite:
    case Op::kPost:
    case Op::kIoctl:
    case Op::kClose:
      return execute_on_file(request, body);
    case Op::kAttach: {
      require(!process_, EINVAL);
      Result result = subnet_.processes().attach(host_, pid_);
      process_ = result.code;
      return result;
    }
    default:
      return execute_for_process(request, body);
  }
}

Session::Result Session::read_attribute(const protocol::Request& request, std::string_view path) {
  for (Device& device : host_.devices) {
    for (const HostPort& port : device.ports) {
      const bool via_smi = port.traits.multi_plane && path.starts_with(device.smi_name() + "/");
      const std::string folder =
          fmt::format("{}/ports/{}/", via_smi ? device.smi_name() : device.name, port.port.number);
      if (!path.starts_with(folder) || device.health == Health::kRemoved) continue;
      const std::string_view name = path.substr(folder.size());
      if (name.starts_with("counters/")) subnet_.processes().collect();
      const auto text =
          Sysfs::live_attribute(port, name, subnet_.processes().tallies_since_reset(port), via_smi);
      require(text.has_value(), ENOENT);
      hang_if_wedged(device, request);
      require(device.health == Health::kWorking, dead_firmware_error(subnet_.options().hca));
      return {0, to_bytes(text_bytes(*text + "\n"))};
    }
  }
  return {-ENODEV};
}

HostPort& Session::port_of_node(uint32_t number) {
  require(!port_, EINVAL);
  for (Device& device : host_.devices)
    for (HostPort& port : device.ports)
      if (device.health != Health::kRemoved &&
          (number == port.index_in_host() ||
           (port.traits.multi_plane && number == port.smi_node())))
        return port;
  throw Errno{ENOENT};
}

Session::Result Session::open_umad(HostPort& port, bool via_smi) {
  require(!port.traits.no_umad, ENOENT);
  require(!port.traits.umad_forbidden, EACCES);
  count_command(port.device);
  Result result = opened(port);
  const UmadFile::Limits limits{via_smi || port.has_qp0(), !via_smi, port.traits.grh_required};
  umad_.emplace(port.mads, port.port, limits, [this](ByteView message) {
    if (mads_->backlog() > kMaxUnreadMadBytes) return;
    mads_->send(bytes_of(static_cast<uint32_t>(message.size())));
    mads_->send(message);
  });
  ++port.tallies[Tally::umad_files];
  return result;
}

// The port announces a subnet manager for as long as this is open.
Session::Result Session::open_issm(HostPort& port) {
  require(port.has_issm(), ENOENT);
  require(!port.traits.umad_forbidden, EACCES);
  require(!(get(port.port.info, port_info::kCapabilities) & port_info::kIsSm), EAGAIN);
  Result result = opened(port);
  subnet_.set_is_sm(port, true);
  return result;
}

Session::Result Session::opened(HostPort& port) {
  DevicePipe pipe;
  mads_.emplace(subnet_.loop(), std::move(pipe.far));
  port_ = &port;
  port.files.insert(this);
  // The client posts a MAD without waiting only where it knows that the write cannot fail.
  Result result{!port.traits.grh_required, describe(port)};
  result.fds.push_back(std::move(pipe.near));
  return result;
}

Bytes Session::describe(const HostPort& port) {
  const Device& device = port.device;
  return to_bytes(bytes_of(protocol::NodeInfo{
      device.id(), device.incarnation, device.node.guid, port.traits.max_groups,
      device.node.device_id, static_cast<uint8_t>(device.ports.size()),
      static_cast<uint8_t>(port.port.number), subnet_.options().hca,
      subnet_.options().enforce_memlock, !port.traits.no_write_combining,
      port.traits.relaxed_ordering, !port.traits.no_compact_av, port.traits.survives_overlong}));
}

Session::Result Session::execute_on_file(const protocol::Request& request, ByteView body) {
  // The device has been removed, and the file's agents with it.
  if (!port_ && request.op == Op::kIoctl)
    throw Errno{request.argument == IB_USER_MAD_UNREGISTER_AGENT ? EINVAL : EPIPE};
  require(port_ != nullptr, EIO);
  Device& device = port_->device;
  if (request.op == Op::kClose) {
    hang_if_wedged(device, request);  // Linux waits for the sends that it has posted.
    revoke();
    return {};
  }
  require(umad_.has_value(), EINVAL);
  if (request.op != Op::kIoctl)  // A dead adapter sends nothing, and Linux reports nothing.
    return {device.health == Health::kWorking ? umad_->write(body) : static_cast<int>(body.size())};

  if (request.argument == IB_USER_MAD_UNREGISTER_AGENT) hang_if_wedged(device, request);
  // This one only sets a flag, and libibumad would silently misread every header without it.
  if (request.argument != IB_USER_MAD_ENABLE_PKEY) count_command(device);
  Result result{0, to_bytes(body)};
  result.code = umad_->ioctl(request.argument, result.body);
  return result;
}

Session::Result Session::execute_for_process(const protocol::Request& request, ByteView body) {
  require(process_.has_value(), EINVAL);
  Processes& processes = subnet_.processes();
  switch (request.op) {
    case Op::kOpenVerbs:
      return open_verbs(request.argument);
    case Op::kNotice:
      return processes.next_notice(*process_);
    case Op::kRoute:
      return processes.find_route(*process_, object_from<protocol::RouteQuery>(body));
    case Op::kRing:
      return processes.open_ring(*process_, request.argument);
    default:
      return execute_on_adapter(request, body);
  }
}

Session::Result Session::open_verbs(uint32_t number) {
  require(number < host_.devices.size() && !host_.is_switch(), ENOENT);
  const Device& device = host_.devices[number];
  require(device.health != Health::kRemoved, ENOENT);
  require(!device.has(&PortTraits::forbidden), EACCES);
  return {0, describe(device.ports.front())};
}

Session::Result Session::execute_on_adapter(const protocol::Request& request, ByteView body) {
  const auto call = object_from<protocol::AdapterCall>(body);
  require(call.device < subnet_.ports().size(), EINVAL);
  Device& device = subnet_.ports()[call.device]->device;
  require(device.incarnation == call.incarnation && device.health != Health::kRemoved, EIO);
  Processes& processes = subnet_.processes();
  switch (request.op) {
    case Op::kAdmit: {
      const CommandKind kind{request.argument};
      if (kind != CommandKind::kKernel) hang_if_wedged(device, request);
      if (kind != CommandKind::kClose) count_command(device);
      require(kind != CommandKind::kFirmware || device.health == Health::kWorking,
              dead_firmware_error(subnet_.options().hca));
      return {};
    }
    case Op::kQueryPort:
      require(device.port(request.argument) != nullptr, EINVAL);
      return query_port(*device.port(request.argument));
    case Op::kAddQp:
      return processes.add_qp(*process_, device);
    case Op::kRemoveQp:
      processes.remove_qp(device, Qpn{request.argument});
      return {};
    case Op::kAttachGroup:
      return {processes.attach_group(*process_, device, call.mgid, call.mlid)};
    case Op::kDetachGroup:
      processes.detach_group(*process_, device, call.mgid, call.mlid);
      return {};
    default:
      return {-EINVAL};
  }
}

Session::Result Session::query_port(const HostPort& host_port) {
  using namespace port_info;
  const Port& port = host_port.port;
  const Tallies tallies = subnet_.processes().tallies_since_reset(host_port);
  const bool ethernet = host_port.traits.ethernet;
  ib_uverbs_query_port_resp reply{};
  reply.link_layer = ethernet ? IBV_LINK_LAYER_ETHERNET : IBV_LINK_LAYER_INFINIBAND;
  reply.flags = ethernet || host_port.traits.grh_required ? IBV_QPF_GRH_REQUIRED : 0;
  reply.state = raw(shown_state(host_port));
  reply.phys_state = raw(shown_physical_state(host_port));
  reply.port_cap_flags = shown_capabilities(host_port);
  reply.active_width = port.rate.width_code();
  reply.active_speed = port.rate.speed->verbs_code;
  reply.max_mtu = raw(port.mtu_cap);
  reply.active_mtu = raw(port.mtu());
  reply.max_msg_sz = 1 << 30;
  reply.max_vl_num = get(port.info, kVlCap);
  reply.lid = raw(port.lid());
  reply.lmc = get(port.info, kLmc);
  reply.sm_lid = get(port.info, kSmLid);
  reply.sm_sl = get(port.info, kSmSl);
  reply.subnet_timeout = get(port.info, kSubnetTimeout);
  reply.gid_tbl_len = kGidsPerPort;
  reply.pkey_tbl_len = port.pkey_count();
  reply.bad_pkey_cntr = tallies[Tally::dropped_bad_pkey] + get(port.info, kPKeyViolations);
  reply.qkey_viol_cntr = tallies[Tally::dropped_bad_qkey];
  return {0, to_bytes(bytes_of(reply))};
}

}  // namespace ibpmd::sim
