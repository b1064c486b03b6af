// The processes that use verbs. Their datagrams pass from one to another through rings; the daemon
// finds the routes, and afterwards charges each route's use to the ports on it.
#pragma once

#include <random>

#include "ibpmd/sim/common/ring.hpp"
#include "ibpmd/sim/daemon/host.hpp"

namespace ibpmd::sim {

class Subnet;

class Processes {
 public:
  using Id = uint32_t;

  // A reply to a client.
  struct Result {
    int code = 0;
    Bytes body{};
    std::vector<Fd> fds{};
  };

  explicit Processes(Subnet& subnet);

  Result attach(Host& host, pid_t pid);
  void detach(Id id);

  Result next_notice(Id id);
  Result find_route(Id id, const protocol::RouteQuery& query);
  Result open_ring(Id from, Id to);

  Result add_qp(Id id, Device& device);
  void remove_qp(Device& device, Qpn qpn);
  int attach_group(Id id, Device& device, const Gid& mgid, Lid mlid);
  void detach_group(Id id, Device& device, const Gid& mgid, Lid mlid);

  // Tells every process on the device's host.
  void notify(const Device& device, protocol::Notice::Kind kind, uint32_t event = 0,
              uint32_t port_number = 0);

  // Passes on a packet that the daemon holds. False if it is for no process.
  bool deliver(HostPort& port, const Packet& packet, bool looped);
  void give_to_tenant(HostPort& port, const Packet& packet, bool looped);
  // Takes what processes have sent to the daemon.
  void drain();

  // Brings the ports' counters and tallies up to date.
  void collect();
  // Call collect() first.
  [[nodiscard]] Tallies tallies(const HostPort& port) const;
  [[nodiscard]] Tallies tallies_since_reset(const HostPort& port) const;

 private:
  struct Route {
    Journey journey;
    std::vector<std::pair<HostPort*, Tally>> refusals;
    ProcessPage::RouteUse charged{};
  };

  struct Process {
    Host* host = nullptr;
    pid_t pid = 0;
    Mapping page;
    Fd wake;
    std::deque<std::pair<protocol::Notice, Fd>> notices;
    std::vector<Route> routes;
    std::optional<RingWriter> from_daemon;
    std::deque<std::pair<RingRecord, Bytes>> backlog;  // For `from_daemon`.
  };

  struct Link {
    Fd memory;
    RingReader reader;
  };

  static void tell(Process& process, const protocol::Notice& notice, Fd fd = {});
  static void charge(Process& process);
  static std::set<Id> owners(const Device& device, const Header& header);
  const Fd& ring_between(Id from, Id to);
  void add_targets(Id sender, HostPort& port, const Header& header, bool looped, Route& route,
                   Bytes& targets);
  void flush_backlogs();
  void take(const RingRecord& record);

  Subnet& subnet_;
  std::map<Id, Process> processes_;
  std::map<std::pair<Id, Id>, Link> links_;  // By reader, then writer.
  Id last_id_ = protocol::kDaemonProcess;
  Fd wake_;
  Timer retry_backlogs_;
  Timer retry_drain_;
  std::mt19937_64 random_;
};

}  // namespace ibpmd::sim
