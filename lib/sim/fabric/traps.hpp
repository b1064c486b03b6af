// Sends traps to the subnet manager and repeats each until it is repressed.
#pragma once

#include "ibpmd/sim/fabric/fabric.hpp"
#include "ibpmd/sim/fabric/timers.hpp"

namespace ibpmd::sim {

class Traps {
 public:
  Traps(Fabric& fabric, Scheduler& scheduler) : fabric_(fabric), scheduler_(scheduler) {}

  void link_changed(Port& switch_port0);  // trap 128
  void capabilities_changed(Port& port);  // trap 144
  void repress(Port& port, ByteView smp);

 private:
  struct Pending {
    explicit Pending(Scheduler& scheduler) : repeat(scheduler) {}
    Bytes smp;
    Timer repeat;
  };

  ByteSpan start(Port& port, unsigned number, unsigned type);
  void send(Port& port);

  Fabric& fabric_;
  Scheduler& scheduler_;
  std::map<Port*, Pending> pending_;  // a port's newest trap replaces its last
  uint64_t last_tid_ = 0;
};

}  // namespace ibpmd::sim
