#include "ibpmd/mad/umad.hpp"

#include <endian.h>
#include <fmt/core.h>
#include <infiniband/umad.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <climits>
#include <system_error>

#include "local_port.hpp"
#include "wire.hpp"

namespace ibpmd::mad {
namespace {

// The kernel's header and one MAD. ib_user_mad ends in an array of no length.
struct alignas(ib_user_mad) Frame {
  std::array<std::uint8_t, sizeof(ib_user_mad) + kMadSize> bytes{};

  [[nodiscard]] std::uint8_t* mad() noexcept { return &bytes[sizeof(ib_user_mad)]; }
};

ib_mad_addr to_umad_address(const Address& address) {
  constexpr std::uint32_t kGsiQKey = 0x80010000;
  ib_mad_addr result{};
  result.qpn = htobe32(raw(address.qpn));
  result.qkey = htobe32(address.qpn == Qpn{0} ? 0 : kGsiQKey);
  result.lid = htobe16(raw(address.lid));
  result.sl = address.sl;
  result.path_bits = address.path_bits;
  result.pkey_index = address.pkey_index;
  if (const auto& grh = address.grh) {
    result.grh_present = 1;
    result.gid_index = grh->gid_index;
    result.hop_limit = grh->hop_limit;
    result.traffic_class = grh->traffic_class;
    result.flow_label = htobe32(grh->flow_label);
    store(result.gid, grh->gid);
  }
  return result;
}

Address from_umad_address(const ib_mad_addr& address) {
  Address result{Lid{be16toh(address.lid)}, Qpn{be32toh(address.qpn)}, address.sl,
                 address.path_bits, address.pkey_index};
  if (address.grh_present != 0) {
    result.grh = Grh{load<Gid>(address.gid), address.gid_index, address.hop_limit,
                     address.traffic_class, be32toh(address.flow_label)};
  }
  return result;
}

Error explain_open_error(int error, const std::string& node, const LocalPort& port) {
  std::string fix;
  if (error == EACCES) {
    fix = fmt::format(
        "; umad nodes are for root alone by default, so grant access with 'setfacl -m u:$USER:rw "
        "{}' or a udev rule",
        node);
  } else if (error == ENOENT || error == EPERM) {
    fix = fmt::format(
        "; give a container the node with '--device {}', and on a host run 'modprobe ib_umad'",
        node);
  }
  return {error,
          fmt::format("cannot open {}, the umad device of {} port {}: {}{}", node, port.device,
                      port.number, std::generic_category().message(error), fix)};
}

class KernelPort final : public UmadPort {
 public:
  explicit KernelPort(LocalPort port) noexcept
      : port_{std::move(port)}, prefix_{port_.gid.prefix()} {}
  KernelPort(const KernelPort&) = delete;
  KernelPort& operator=(const KernelPort&) = delete;
  ~KernelPort() override {
    if (fd_ >= 0) umad_close_port(fd_);
  }

  Status connect(const UmadConfig& config);

  int send(const Datagram& datagram, Duration answer_within) override;
  bool receive(Datagram& datagram) override;
  [[nodiscard]] bool gone() const noexcept override { return gone_; }
  [[nodiscard]] int fd() const noexcept override { return fd_; }
  [[nodiscard]] bool can_send_smps() const noexcept override { return smp_agent_.has_value(); }
  [[nodiscard]] bool receives_reports() const noexcept override { return receives_reports_; }
  [[nodiscard]] Result<LocalPort> query() const override;

 private:
  Status register_agents(const UmadConfig& config, const std::string& node);
  [[nodiscard]] Result<std::uint32_t, int> add_agent(const Service& service) const;
  int write(std::uint32_t agent, const Address& to, const Datagram& datagram, Duration wait);
  int note(int error) noexcept;

  int fd_ = -1;
  LocalPort port_;
  // Answers find their agent by transaction ID, whatever their class. So one for each QP will do.
  std::uint32_t general_agent_ = 0;
  std::optional<std::uint32_t> smp_agent_;
  bool receives_reports_ = false;
  bool gone_ = false;
  mutable std::atomic<std::uint64_t> prefix_;
  std::atomic<bool> needs_grh_ = false;
};

Result<std::uint32_t, int> KernelPort::add_agent(const Service& service) const {
  umad_reg_attr attributes{};
  attributes.mgmt_class = raw(service.mgmt_class);
  attributes.mgmt_class_version = service.class_version;
  attributes.oui = has_oui(service.mgmt_class) ? service.oui : 0;
  if (has_rmpp(service.mgmt_class)) {
    attributes.flags = UMAD_USER_RMPP;
    attributes.rmpp_version = 1;
  }
  for (const Method method : service.methods) {
    if ((raw(method) & kResponseBit) != 0) return EINVAL;
    attributes.method_mask[raw(method) / 64] |= std::uint64_t{1} << raw(method) % 64;
  }
  std::uint32_t agent = 0;
  if (const int error = umad_register2(fd_, &attributes, &agent)) return error;
  return agent;
}

Status KernelPort::register_agents(const UmadConfig& config, const std::string& node) {
  const auto general = add_agent({Class::kSa, 2, 0, {}});
  if (!general) {
    return Error{general.error(), fmt::format("cannot register with {}: {}", node,
                                              std::generic_category().message(general.error()))};
  }
  general_agent_ = *general;
  if (config.smps) {
    if (const auto agent = add_agent({Class::kSmp, 1, 0, {}})) smp_agent_ = *agent;
  }
  receives_reports_ = config.reports && add_agent({Class::kSa, 2, 0, {Method::kReport}});
  for (Service service : config.services) {
    // The ACKs of a long answer to a Set come as Gets.
    if (has_rmpp(service.mgmt_class) && std::ranges::count(service.methods, Method::kSet) != 0) {
      service.methods.push_back(Method::kGet);
    }
    const auto agent = add_agent(service);
    if (agent) continue;
    return Error{
        agent.error(),
        fmt::format("cannot serve class {:#04x} on {}: {}; each method can have only one "
                    "owner on a port, and classes 0x30 to 0x4f need an OUI",
                    raw(service.mgmt_class), node, std::generic_category().message(agent.error()))};
  }
  return {};
}

int KernelPort::send(const Datagram& datagram, Duration answer_within) {
  const Class mgmt_class{datagram.bytes[1]};
  if (is_smp(mgmt_class)) {
    return smp_agent_ ? write(*smp_agent_, datagram.peer, datagram, answer_within)
                      : EPROTONOSUPPORT;
  }
  const int error = write(general_agent_, datagram.peer, datagram, answer_within);
  if (error != EINVAL || mgmt_class != Class::kSa || datagram.peer.grh) return error;
  // Only verbs can ask whether a port requires a GRH. Here it shows as this refusal.
  Address global = datagram.peer;
  global.grh = sa_grh(prefix_);
  const int second_error = write(general_agent_, global, datagram, answer_within);
  if (second_error == 0) needs_grh_ = true;
  return second_error;
}

int KernelPort::write(std::uint32_t agent, const Address& to, const Datagram& datagram,
                      Duration wait) {
  Frame frame;
  store(&frame.bytes[offsetof(ib_user_mad, addr)], to_umad_address(to));
  store(frame.mad(), datagram.bytes);
  const auto milliseconds = std::chrono::ceil<std::chrono::milliseconds>(wait).count();
  const int timeout = static_cast<int>(std::clamp<std::int64_t>(milliseconds, 0, INT_MAX));
  if (umad_send(fd_, static_cast<int>(agent), &frame, kMadSize, timeout, 0) == 0) return 0;
  return note(errno);
}

bool KernelPort::receive(Datagram& datagram) {
  for (Frame frame;;) {
    int size = kMadSize;
    if (umad_recv(fd_, &frame, &size, 0) < 0) {
      if (note(errno) != ENOSPC || size <= 0) return false;
      // It stays at the head of the queue until it has been read whole.
      Bytes whole(sizeof(ib_user_mad) + static_cast<std::size_t>(size));
      if (umad_recv(fd_, whole.data(), &size, 0) < 0) return false;
    }
    // Anything else is a send of ours that the kernel has stopped waiting on.
    if (umad_status(&frame) != 0) continue;
    datagram.peer = from_umad_address(load<ib_mad_addr>(&frame.bytes[offsetof(ib_user_mad, addr)]));
    datagram.size = static_cast<std::size_t>(size);
    std::copy_n(frame.mad(), kMadSize, datagram.bytes.begin());
    return true;
  }
}

int KernelPort::note(int error) noexcept {
  if (error == EIO || error == ENODEV || error == ENXIO) gone_ = true;
  return error;
}

Result<LocalPort> KernelPort::query() const {
  Result<LocalPort> port = read_local_port(port_.device, port_.number, needs_grh_);
  if (port) prefix_ = port->gid.prefix();
  return port;
}

Status KernelPort::connect(const UmadConfig& config) {
  const Result<std::string> node = umad_node_of(port_);
  if (!node) return node.error();
  errno = 0;
  fd_ = umad_open_port(port_.device.c_str(), static_cast<int>(port_.number));
  // It returns -EIO whatever open() said.
  if (fd_ < 0) return explain_open_error(fd_ == -EIO && errno != 0 ? errno : -fd_, *node, port_);
  return register_agents(config, *node);
}

}  // namespace

Result<std::unique_ptr<UmadPort>> UmadPort::open(const UmadConfig& config) {
  umad_init();
  const auto ports = find_local_ports(config);
  if (!ports) return ports.error();
  std::optional<Error> first_error;
  for (const LocalPort& port : *ports) {
    auto opened = std::make_unique<KernelPort>(port);
    const Status status = opened->connect(config);
    if (status) return std::unique_ptr<UmadPort>{std::move(opened)};
    if (!first_error) first_error = status.error();
  }
  return *first_error;
}

}  // namespace ibpmd::mad
