// The MAD agents of one adapter port, across all processes, and the choice of agent for an incoming
// MAD.
#pragma once

#include "ibpmd/sim/kernel/mad_agent.hpp"

namespace ibpmd::sim {

class MadLayer {
 public:
  MadLayer(Fabric& fabric, Scheduler& scheduler, Port& port)
      : fabric_(fabric), scheduler_(scheduler), port_(port) {}

  // Null if the registration is invalid or claims a method that another agent has.
  MadAgent* add(const Registration& registration, MadAgent::Receive receive);
  void remove(const MadAgent* agent);

  // False if no agent takes it.
  bool receive(const Packet& packet, uint16_t pkey_index);

 private:
  MadAgent* find_agent(ByteView mad);

  Fabric& fabric_;
  Scheduler& scheduler_;
  Port& port_;
  std::map<uint32_t, MadAgent> agents_;  // by the upper half of their TIDs
  uint32_t last_tid_high_ = 0;
};

}  // namespace ibpmd::sim
