#include "ibpmd/mad/umad.hpp"

#include <endian.h>
#include <fmt/core.h>
#include <infiniband/umad.h>
#include <sys/epoll.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <climits>
#include <system_error>

#include "ibpmd/base/fd.hpp"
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

// An open umad node.
class UmadNode {
 public:
  UmadNode() = default;
  UmadNode(const UmadNode&) = delete;
  UmadNode& operator=(const UmadNode&) = delete;
  ~UmadNode() {
    if (fd_ >= 0) umad_close_port(fd_);
  }

  Status open(const LocalPort& port) {
    Result<std::string> node = umad_node_of(port);
    if (!node) return node.error();
    path_ = std::move(*node);
    errno = 0;
    fd_ = umad_open_port(port.device.c_str(), static_cast<int>(port.number));
    // It returns -EIO whatever open() said.
    if (fd_ < 0) return explain_open_error(fd_ == -EIO && errno != 0 ? errno : -fd_, path_, port);
    return {};
  }

  // With an RMPP version of 0 the kernel leaves RMPP to us. With any other, even beside
  // UMAD_USER_RMPP, it would refuse to send every class that has no RMPP.
  [[nodiscard]] Result<std::uint32_t, int> add_agent(const Service& service) const {
    umad_reg_attr attributes{};
    attributes.mgmt_class = raw(service.mgmt_class);
    attributes.mgmt_class_version = service.class_version;
    attributes.oui = has_oui(service.mgmt_class) ? service.oui : 0;
    for (const Method method : service.methods) {
      if ((raw(method) & kResponseBit) != 0) return EINVAL;
      attributes.method_mask[raw(method) / 64] |= std::uint64_t{1} << raw(method) % 64;
    }
    std::uint32_t agent = 0;
    if (const int error = umad_register2(fd_, &attributes, &agent)) return error;
    return agent;
  }

  [[nodiscard]] int fd() const noexcept { return fd_; }
  [[nodiscard]] const std::string& path() const noexcept { return path_; }

 private:
  int fd_ = -1;
  std::string path_;
};

// Answers find their agent by transaction ID, whatever their class, so any agent of a QP can send
// any request. But since Linux 6.17 the class that an agent registers limits its unanswered
// requests: to 16 for the SA's, and to 128 for any on QP 0. Later ones wait behind those, which
// cannot be cancelled. The engine has budgets of its own, for each destination, so that a dead SM
// or node holds up no other. So QP 1's agent has a class with no limit, and QP 0 has several
// agents.
class KernelPort final : public UmadPort {
 public:
  explicit KernelPort(LocalPort port) noexcept
      : port_{std::move(port)}, prefix_{port_.gid.prefix()} {}

  Status connect(const UmadConfig& config);

  int send(const Datagram& datagram, Duration answer_within) override;
  bool receive(Datagram& datagram) override;
  [[nodiscard]] bool gone() const noexcept override { return gone_; }
  [[nodiscard]] int fd() const noexcept override { return both_ ? both_.get() : node_.fd(); }
  [[nodiscard]] bool can_send_smps() const noexcept override { return !smp_agents_.empty(); }
  [[nodiscard]] bool receives_reports() const noexcept override { return receives_reports_; }
  [[nodiscard]] Result<LocalPort> query() const override;
  [[nodiscard]] bool requires_grh() const noexcept override { return needs_grh_; }

 private:
  static constexpr std::size_t kSmpAgents = 16;

  struct SmpAgent {
    std::uint32_t id;
    unsigned unanswered = 0;
  };

  Status add_services(const UmadConfig& config);
  void add_smp_agents();
  bool open_smi_device();
  [[nodiscard]] const UmadNode& smp_node() const noexcept { return both_ ? smi_node_ : node_; }
  int send_smp(const Datagram& datagram, Duration answer_within);
  int write(const UmadNode& node, std::uint32_t agent, const Address& to, const Datagram& datagram,
            Duration wait);
  bool read(const UmadNode& node, Datagram& datagram);
  int note(int error) noexcept;

  LocalPort port_;
  UmadNode node_;
  UmadNode smi_node_;  // A multi-plane port has its QP 0 on a device of its own.
  Fd both_;            // An epoll set of the two nodes, if the second is open.
  std::uint32_t general_agent_ = 0;
  std::vector<SmpAgent> smp_agents_;
  bool receives_reports_ = false;
  bool gone_ = false;
  mutable std::atomic<std::uint64_t> prefix_;
  std::atomic<bool> needs_grh_ = false;
};

Status KernelPort::connect(const UmadConfig& config) {
  if (Status opened = node_.open(port_); !opened) return opened;
  const auto general = node_.add_agent({Class::kPerf, 1, 0, {}});
  if (!general) {
    return Error{general.error(), fmt::format("cannot register with {}: {}", node_.path(),
                                              std::generic_category().message(general.error()))};
  }
  general_agent_ = *general;
  receives_reports_ = config.reports && node_.add_agent({Class::kSa, 2, 0, {Method::kReport}});
  if (Status added = add_services(config); !added || !config.smps) return added;
  add_smp_agents();
  if (smp_agents_.empty() && open_smi_device()) add_smp_agents();
  return {};
}

Status KernelPort::add_services(const UmadConfig& config) {
  for (Service service : config.services) {
    // The ACKs of a long answer to a Set come as Gets.
    if (has_rmpp(service.mgmt_class) && std::ranges::count(service.methods, Method::kSet) != 0) {
      service.methods.push_back(Method::kGet);
    }
    const auto agent = node_.add_agent(service);
    if (agent) continue;
    return Error{agent.error(),
                 fmt::format("cannot serve class {:#04x} on {}: {}; each method can have only one "
                             "owner on a port, and classes 0x30 to 0x4f need an OUI",
                             raw(service.mgmt_class), node_.path(),
                             std::generic_category().message(agent.error()))};
  }
  return {};
}

void KernelPort::add_smp_agents() {
  while (smp_agents_.size() < kSmpAgents) {
    const auto agent = smp_node().add_agent({Class::kSmp, 1, 0, {}});
    if (!agent) return;
    smp_agents_.push_back({*agent});
  }
}

bool KernelPort::open_smi_device() {
  const std::optional<LocalPort> plane = find_smi_port(port_);
  if (!plane || !smi_node_.open(*plane)) return false;
  Fd set{epoll_create1(EPOLL_CLOEXEC)};
  for (const int fd : {node_.fd(), smi_node_.fd()}) {
    epoll_event readable{EPOLLIN, {}};
    if (epoll_ctl(set.get(), EPOLL_CTL_ADD, fd, &readable) != 0) return false;
  }
  both_ = std::move(set);
  return true;
}

int KernelPort::send(const Datagram& datagram, Duration answer_within) {
  const Class mgmt_class{datagram.bytes[1]};
  if (is_smp(mgmt_class)) return send_smp(datagram, answer_within);
  const int error = write(node_, general_agent_, datagram.peer, datagram, answer_within);
  if (error != EINVAL || mgmt_class != Class::kSa || datagram.peer.grh) return error;
  // Only verbs can ask whether a port requires a GRH. Here it shows as this refusal.
  Address global = datagram.peer;
  global.grh = sa_grh(prefix_);
  const int second_error = write(node_, general_agent_, global, datagram, answer_within);
  if (second_error == 0) needs_grh_ = true;
  return second_error;
}

int KernelPort::send_smp(const Datagram& datagram, Duration answer_within) {
  if (smp_agents_.empty()) return EPROTONOSUPPORT;
  SmpAgent& agent = *std::ranges::min_element(smp_agents_, {}, &SmpAgent::unanswered);
  const int error = write(smp_node(), agent.id, datagram.peer, datagram, answer_within);
  if (error == 0 && answer_within > Duration::zero()) ++agent.unanswered;
  return error;
}

int KernelPort::write(const UmadNode& node, std::uint32_t agent, const Address& to,
                      const Datagram& datagram, Duration wait) {
  Frame frame;
  store(&frame.bytes[offsetof(ib_user_mad, addr)], to_umad_address(to));
  store(frame.mad(), datagram.bytes);
  const auto milliseconds = std::chrono::ceil<std::chrono::milliseconds>(wait).count();
  const int timeout = static_cast<int>(std::clamp<std::int64_t>(milliseconds, 0, INT_MAX));
  if (umad_send(node.fd(), static_cast<int>(agent), &frame, kMadSize, timeout, 0) == 0) return 0;
  return note(errno);
}

bool KernelPort::receive(Datagram& datagram) {
  return read(node_, datagram) || (both_ && read(smi_node_, datagram));
}

bool KernelPort::read(const UmadNode& node, Datagram& datagram) {
  for (Frame frame;;) {
    int size = kMadSize;
    int agent = umad_recv(node.fd(), &frame, &size, 0);
    if (agent < 0) {
      if (note(errno) != ENOSPC || size <= 0) return false;
      // It stays at the head of the queue until it has been read whole.
      Bytes whole(sizeof(ib_user_mad) + static_cast<std::size_t>(size));
      agent = umad_recv(node.fd(), whole.data(), &size, 0);
      if (agent < 0) return false;
    }
    // Each request comes back once: as its answer, or when the kernel stops waiting for that.
    const auto asker =
        std::ranges::find(smp_agents_, static_cast<std::uint32_t>(agent), &SmpAgent::id);
    if (&node == &smp_node() && asker != smp_agents_.end()) --asker->unanswered;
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
  Result<LocalPort> port =
      read_local_port(current_name(port_, node_.path()), port_.number, needs_grh_);
  if (port) prefix_ = port->gid.prefix();
  return port;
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
