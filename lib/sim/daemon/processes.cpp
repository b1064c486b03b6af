#include "ibpmd/sim/daemon/processes.hpp"

#include <sys/epoll.h>

#include "ibpmd/sim/daemon/subnet.hpp"

namespace ibpmd::sim {
namespace {

using protocol::kDaemonProcess;

constexpr uint32_t kFirstQpn = 0x48, kQpnLimit = 0x20000;
constexpr size_t kMaxProcessBacklog = 16384;
constexpr std::chrono::milliseconds kRingRetry{2};

Fd make_wake_event() {
  Fd event(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  require(bool{event}, EMFILE);
  return event;
}

}  // namespace

Processes::Processes(Subnet& subnet)
    : subnet_(subnet),
      wake_(make_wake_event()),
      retry_backlogs_(subnet.loop().scheduler()),
      retry_drain_(subnet.loop().scheduler()),
      random_(subnet.options().seed) {
  subnet_.loop().watch(wake_.get(), EPOLLIN | EPOLLET, [this] { drain(); });
}

Processes::Result Processes::attach(Host& host, pid_t pid) {
  Result result{static_cast<int>(++last_id_)};
  result.fds.push_back(make_shared_memory(sizeof(ProcessPage)));
  result.fds.push_back(make_wake_event());
  Mapping page(result.fds[0]);
  Fd wake = duplicate(result.fds[1]);
  Process& process = processes_[last_id_];
  process.host = &host;
  process.pid = pid;
  process.page = std::move(page);
  process.wake = std::move(wake);
  return result;
}

void Processes::detach(Id id) {
  drain();
  Process& process = processes_.at(id);
  charge(process);
  for (Device& device : process.host->devices) {
    for (HostPort& port : device.ports)
      port.tallies.add(process.page.as<ProcessPage>().ports[port.index_in_host()],
                       Tallies::kFirstTotal);
    std::erase_if(device.qps, [id](const auto& qp) { return qp.second == id; });
    for (auto& [mlid, groups] : device.attachments) {
      for (auto& [mgid, members] : groups) members.erase(id);
      std::erase_if(groups, [](const auto& group) { return group.second.empty(); });
    }
  }
  subnet_.invalidate_routes();

  const auto count_unread = [this](const RingRecord& record) {
    if (record.port < subnet_.ports().size())
      ++subnet_.ports()[record.port]->tallies[Tally::dropped_unresponsive];
    return true;
  };
  for (const auto& [record, payload] : process.backlog) count_unread(record);
  for (auto link = links_.begin(); link != links_.end();) {
    const auto [reader, writer] = link->first;
    if (reader == id || writer == id) link->second.reader.close();
    if (reader == id) link->second.reader.read(Ring::kCapacity, count_unread);
    // What an ended process wrote stays until its reader has it, or has ended too.
    link = reader == id || link->second.reader.finished() ? links_.erase(link) : std::next(link);
  }
  processes_.erase(id);
}

void Processes::tell(Process& process, const protocol::Notice& notice, Fd fd) {
  process.notices.emplace_back(notice, std::move(fd));
  process.page.as<ProcessPage>().has_notices = true;
  eventfd_write(process.wake.get(), 1);
}

void Processes::notify(const Device& device, protocol::Notice::Kind kind, uint32_t event,
                       uint32_t port_number) {
  for (auto& [id, process] : processes_)
    if (process.host == &device.host)
      tell(process, {kind, device.id(), device.incarnation, event, port_number});
}

Processes::Result Processes::next_notice(Id id) {
  Process& process = processes_.at(id);
  if (process.notices.empty()) return {-EAGAIN};
  auto& [notice, fd] = process.notices.front();
  Result result{0, to_bytes(bytes_of(notice))};
  if (fd) result.fds.push_back(std::move(fd));
  process.notices.pop_front();
  process.page.as<ProcessPage>().has_notices = !process.notices.empty();
  return result;
}

const Fd& Processes::ring_between(Id from, Id to) {
  auto found = links_.find({to, from});
  if (found == links_.end()) {
    Fd memory = make_shared_memory(sizeof(Ring));
    RingReader reader(memory);
    reader.prepare_to_sleep();
    if (to != kDaemonProcess)
      tell(processes_.at(to), {protocol::Notice::Kind::kRing}, duplicate(memory));
    found = links_.emplace(std::pair{to, from}, Link{std::move(memory), std::move(reader)}).first;
  }
  return found->second.memory;
}

Processes::Result Processes::open_ring(Id from, Id to) {
  const bool to_daemon = to == kDaemonProcess;
  if (!to_daemon && !processes_.contains(to)) return {-ESRCH};
  Result result{to_daemon ? getpid() : processes_.at(to).pid};
  result.fds.push_back(duplicate(ring_between(from, to)));
  result.fds.push_back(duplicate(to_daemon ? wake_ : processes_.at(to).wake));
  return result;
}

Processes::Result Processes::add_qp(Id id, Device& device) {
  if (device.qps.size() >= kQpnLimit - kFirstQpn) return {-ENOMEM};
  do {
    if (++device.last_qpn >= kQpnLimit) device.last_qpn = kFirstQpn;
  } while (!device.qps.emplace(Qpn{device.last_qpn}, id).second);
  subnet_.invalidate_routes();
  return {static_cast<int>(device.last_qpn)};
}

void Processes::remove_qp(Device& device, Qpn qpn) {
  device.qps.erase(qpn);
  subnet_.invalidate_routes();
}

int Processes::attach_group(Id id, Device& device, const Gid& mgid, Lid mlid) {
  size_t groups = 0;
  for (const auto& entry : device.attachments) groups += entry.second.size();
  if (!device.attachments[mlid].contains(mgid) && groups >= device.ports[0].traits.max_groups)
    return -ENOMEM;
  device.attachments[mlid][mgid].insert(id);
  subnet_.invalidate_routes();
  return 0;
}

void Processes::detach_group(Id id, Device& device, const Gid& mgid, Lid mlid) {
  auto& members = device.attachments[mlid][mgid];
  members.extract(id);
  if (members.empty()) device.attachments[mlid].erase(mgid);
  subnet_.invalidate_routes();
}

std::set<Processes::Id> Processes::owners(const Device& device, const Header& header) {
  std::set<Id> found;
  if (!is_multicast(header.dlid)) {
    if (const auto qp = device.qps.find(header.destination_qp); qp != device.qps.end())
      found.insert(qp->second);
  } else if (const auto at = device.attachments.find(header.dlid); at != device.attachments.end()) {
    for (const auto& [mgid, members] : at->second) found.insert(members.begin(), members.end());
  }
  return found;
}

Processes::Result Processes::find_route(Id id, const protocol::RouteQuery& query) {
  Process& process = processes_.at(id);
  const protocol::RouteKey& key = query.key;
  if (query.slot == 0) {
    charge(process);
    std::fill_n(process.page.as<ProcessPage>().routes.begin(), process.routes.size(),
                ProcessPage::RouteUse{});
    process.routes.clear();
  }
  if (query.slot != process.routes.size() || query.slot >= kMaxRoutes ||
      key.port >= subnet_.ports().size() || key.size > kMaxPayload)
    return {-EINVAL};

  HostPort& source = *subnet_.ports()[key.port];
  Route& route = process.routes.emplace_back();
  const Header header{.dlid = key.dlid, .pkey = key.pkey, .destination_qp = key.qpn};
  if (key.qpn == mad::kSmiQp)  // Only QP 0 may talk to QP 0.
    route.journey.drop = Tally::dropped_no_route;
  else
    route.journey = subnet_.fabric().trace(source.port, {header, Bytes(key.size)});

  const bool active = source.port.state() == PortState::kActive;
  const protocol::RouteAnswer answer{route.journey.drop, active && !source.port.owns(key.dlid)};
  Result result{0, to_bytes(bytes_of(answer))};
  if (active && !subnet_.captures().empty())
    append(result.body, bytes_of(protocol::Target{kDaemonProcess, protocol::kCapturePort, false}));
  if (active && is_multicast(key.dlid)) add_targets(id, source, header, true, route, result.body);
  // Half-written tables can bring a multicast to one port twice.
  for (Port* end : std::set(route.journey.ends.begin(), route.journey.ends.end()))
    add_targets(id, subnet_.host_port(*end), header, !answer.leaves_port, route, result.body);
  return result;
}

void Processes::add_targets(Id sender, HostPort& port, const Header& header, bool looped,
                            Route& route, Bytes& targets) {
  if (port.device.health != Health::kWorking) {
    route.refusals.emplace_back(&port, Tally::dropped_adapter_down);
    return;
  }
  const bool multicast = is_multicast(header.dlid);
  std::set<Id> takers = owners(port.device, header);
  if (header.destination_qp == mad::kGsiQp || (port.tenant && (multicast || takers.empty())))
    takers.insert(kDaemonProcess);
  if (takers.empty() && !multicast && processes_.at(sender).host == &port.device.host)
    takers.insert(sender);  // So that its own counters show the drop.
  if (takers.empty() && !looped) route.refusals.emplace_back(&port, Tally::dropped_no_qp);
  for (const Id taker : takers)
    append(targets, bytes_of(protocol::Target{taker, port.index, looped}));
}

bool Processes::deliver(HostPort& port, const Packet& packet, bool looped) {
  const std::set<Id> takers = owners(port.device, packet.header);
  const RingRecord record{port.index, static_cast<uint16_t>(packet.payload.size()), looped,
                          packet.header};
  for (const Id id : takers) {
    Process& process = processes_.at(id);
    if (!process.from_daemon)
      process.from_daemon.emplace(ring_between(kDaemonProcess, id), duplicate(process.wake));
    if (process.backlog.size() < kMaxProcessBacklog)
      process.backlog.emplace_back(record, packet.payload);
    else
      ++port.tallies[Tally::dropped_unresponsive];
  }
  if (!takers.empty()) flush_backlogs();
  return !takers.empty();
}

void Processes::flush_backlogs() {
  for (auto& [id, process] : processes_) {
    if (process.backlog.empty()) continue;
    for (; !process.backlog.empty() && process.from_daemon->has_room();
         process.backlog.pop_front()) {
      const auto& [record, payload] = process.backlog.front();
      process.from_daemon->write(record.port, record.looped, record.header, payload);
    }
    process.from_daemon->publish();
    if (!process.backlog.empty()) retry_backlogs_.start(kRingRetry, [this] { flush_backlogs(); });
  }
}

void Processes::give_to_tenant(HostPort& port, const Packet& packet, bool looped) {
  const bool lost = !looped && std::bernoulli_distribution(port.board->loss)(random_);
  ++port.tallies[lost ? Tally::dropped_loss : Tally::received];
  if (!lost) port.tenant->receive(packet);
}

void Processes::drain() {
  if (subnet_.captures().are_behind()) return retry_drain_.start(kRingRetry, [this] { drain(); });
  for (auto& [ends, link] : links_) {
    if (ends.first != kDaemonProcess) break;
    link.reader.read(Ring::kCapacity, [this](const RingRecord& record) {
      take(record);
      return true;
    });
    if (!link.reader.prepare_to_sleep()) eventfd_write(wake_.get(), 1);
  }
}

void Processes::take(const RingRecord& record) {
  if (record.port == protocol::kCapturePort)
    return subnet_.captures().write(record.header, record.payload());
  HostPort& port = *subnet_.ports().at(record.port);
  Packet packet{record.header, to_bytes(record.payload())};
  if (packet.is_mad())
    subnet_.deliver(port.port, std::move(packet));
  else if (port.tenant)
    give_to_tenant(port, packet, record.looped);
  else
    ++port.tallies[Tally::dropped_no_qp];
}

void Processes::charge(Process& process) {
  for (size_t slot = 0; slot < process.routes.size(); ++slot) {
    Route& route = process.routes[slot];
    const ProcessPage::RouteUse use = process.page.as<ProcessPage>().routes[slot];
    const ProcessPage::RouteUse before = std::exchange(route.charged, use);
    route.journey.charge(use.packets - before.packets, use.words - before.words);
    for (const auto& [port, reason] : route.refusals)
      port->tallies[reason] += use.packets - before.packets;
  }
}

void Processes::collect() {
  for (auto& [id, process] : processes_) charge(process);
}

Tallies Processes::tallies(const HostPort& port) const {
  Tallies sum = port.tallies;
  for (const auto& [id, process] : processes_)
    if (process.host == &port.device.host)
      sum.add(process.page.as<ProcessPage>().ports[port.index_in_host()]);
  return sum;
}

Tallies Processes::tallies_since_reset(const HostPort& port) const {
  Tallies sum = tallies(port);
  for (size_t i = Tallies::kFirstTotal; i < Tallies::kCount; ++i)
    sum.values[i] -= port.tallies_at_reset.values[i];
  return sum;
}

}  // namespace ibpmd::sim
