// The subnet management agent of every node: answers Get and Set.
#pragma once

#include "ibpmd/sim/common/mad.hpp"
#include "ibpmd/sim/fabric/fabric.hpp"

namespace ibpmd::sim {

class SubnetAgent {
 public:
  explicit SubnetAgent(Fabric& fabric) : fabric_(fabric) {}

  // Called after each Set and before its answer leaves.
  std::function<void(Port&, bool client_reregister)> on_set;

  // False if the SMP belongs to a subnet manager on that port.
  bool answer(Port& arrival, Packet& smp);

 private:
  struct Request {
    Port& arrival;
    bool is_set;
    uint32_t modifier;
    ByteSpan data;
  };

  mad::Status dispatch(unsigned attribute, const Request& request);
  mad::Status port_info(const Request& request);
  mad::Status set_port_info(Port& port, ByteView wanted);

  Fabric& fabric_;
};

}  // namespace ibpmd::sim
