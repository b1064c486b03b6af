// Lets a virtual machine's kernel share a host's port, over a socket. See cable_protocol.h.
#pragma once

#include "ibpmd/sim/daemon/subnet.hpp"

namespace ibpmd::sim {

class Cables {
 public:
  explicit Cables(Subnet& subnet) : subnet_(subnet) {}

  // Replies with the far end of a cable to the target's first port. Closing that unplugs it.
  Processes::Result plug(const std::string& target);

 private:
  class Cable : Tenant {
   public:
    Cable(Subnet& subnet, HostPort& port, Fd socket, Loop::Action on_end);
    ~Cable() override;

   private:
    void receive(const Packet& packet) override;
    void port_changed(bool client_reregister) override;
    void take_input();
    void transmit(Packet packet);
    void send_message(ByteView message);

    Subnet& subnet_;
    HostPort& port_;
    Stream stream_;
    uint64_t reregistrations_ = 0;
  };

  Subnet& subnet_;
  std::map<HostPort*, Cable> cables_;
};

}  // namespace ibpmd::sim
