// This process's share of its host's adapters: moves datagrams between its QPs and the fabric.
// The caller serialises all use of it, and of its contexts.
#pragma once

#include <random>

#include "ibpmd/sim/adapter/links.hpp"
#include "ibpmd/sim/adapter/queue_pair.hpp"

namespace ibpmd::sim {

class VerbsContext;

class Adapter {
 public:
  struct Group {
    uint32_t device;
    Lid mlid;
    Gid mgid;

    auto operator<=>(const Group&) const = default;
  };

  // Throws Errno if the daemon is gone.
  Adapter();

  // Each returns the number of work requests and arrivals that it handled.
  unsigned step();
  unsigned work_a_while();

  void take_notices();
  void lose_daemon();
  // Asks to be woken by arrivals. False if some are waiting.
  bool prepare_to_sleep();
  // A doorbell is a plain store that wakes nobody, so someone has to come and look.
  [[nodiscard]] bool needs_polling() const;
  void note_unmapped(ByteView memory);

  HostClient& daemon() { return daemon_; }
  [[nodiscard]] int wake_fd() const { return wake_.get(); }
  [[nodiscard]] Tallies tallies() const;

  // For the contexts.
  MemoryKeys keys;
  std::vector<VerbsContext*> contexts;
  std::map<Group, std::vector<QueuePair*>> groups;
  std::span<LocalPort> ports_of(const protocol::NodeInfo& device);
  uint32_t next_handle() { return ++last_handle_; }
  void add(QueuePair& qp);
  void remove(QueuePair& qp);

 private:
  using Datagram = QueuePair::Datagram;

  unsigned work(unsigned limit, bool may_pause);
  bool transmit(const LocalPort& from, const Datagram& datagram);
  void deliver(const LocalPort& port, const Datagram& datagram, bool looped);
  void deliver_multicast(const LocalPort& port, const Datagram& datagram, bool looped);
  QueuePair* find_qp(const LocalPort& port, Qpn qpn);
  bool loses(const LocalPort& port);
  LocalPort& local(uint32_t index) { return ports_[index - daemon_.first_port()]; }

  HostClient daemon_;
  Client::Answer attachment_;
  Mapping page_;
  Fd wake_;
  Links links_;
  std::array<LocalPort, kMaxHostPorts> ports_;
  std::vector<RingReader> inbound_;
  std::vector<QueuePair*> qps_;
  std::unordered_map<uint64_t, QueuePair*> qps_by_number_;
  uint32_t last_handle_ = 0;
  std::mt19937_64 random_;
};

}  // namespace ibpmd::sim
