// The OpenSM processes that the daemon runs.
#pragma once

#include "ibpmd/sim/daemon/subnet.hpp"

namespace ibpmd::sim {

class Managers {
 public:
  // Gets what went wrong, or nothing.
  using Done = std::function<void(const std::string& error)>;

  struct Launch {
    std::optional<unsigned> priority;
    Words arguments;  // For OpenSM's command line.
  };

  struct Group {
    Lid mlid;
    PKey pkey;
    QKey qkey;
    Mtu mtu;
    std::vector<std::pair<Gid, unsigned>> members;  // Port GID and JoinState.
  };

  // `state` is "starting", "master" or "standby".
  struct Summary {
    const HostPort* port;
    pid_t pid;
    std::string state;
  };

  struct Survey {
    std::vector<Summary> managers;
    std::map<Gid, Group> groups;
  };

  explicit Managers(Subnet& subnet);
  ~Managers();

  // Where the subnet manager runs unless a command names a host.
  Host& usual_host();

  // Done when its SA answers, or when it stands by.
  void start(Host& host, const Launch& launch, Done done);
  void stop(Host& host);
  // Done when the master has swept the subnet with the partitions file as it is now.
  void reload(Done done);
  // Makes the master hand out the ports' planned LIDs.
  void restart_all(const Done& done);
  void sweep();

  void survey(std::function<void(const Survey&)> done);
  // Call on SIGCHLD.
  void reap();

 private:
  struct Manager;
  using Answer = std::function<void(ByteView mad)>;  // Gets nothing after a timeout.

  std::shared_ptr<Manager> master();
  void write_partitions();
  void write_configuration(const Manager& manager);
  void spawn(Manager& manager);
  void ask(HostPort& port, Bytes mad, Duration timeout, Answer answer);
  void ask_state(const std::shared_ptr<Manager>& manager, Duration timeout, Loop::Action then);
  void await_ready(const std::shared_ptr<Manager>& manager);
  [[nodiscard]] bool is_due_to_take_over(const Manager& manager) const;
  void sweep_and_wait(const std::shared_ptr<Manager>& manager, unsigned sweeps);
  void await_sweep(const std::shared_ptr<Manager>& manager, unsigned sweeps, Instant remind);
  void finish(Manager& manager, std::string error);

  Subnet& subnet_;
  std::map<Host*, std::shared_ptr<Manager>> running_;
  std::map<Host*, Launch> last_launch_;
};

}  // namespace ibpmd::sim
