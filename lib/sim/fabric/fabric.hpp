// Links and switches: moves packets by their directed route, or by the subnet manager's tables.
#pragma once

#include <functional>

#include "ibpmd/sim/common/shared.hpp"
#include "ibpmd/sim/fabric/model.hpp"

namespace ibpmd::sim {

// What would happen to a packet.
struct Journey {
  struct Count {
    Port* port;
    Counter counter;
  };

  // Adds packets that went this way to the counters of the ports on it.
  void charge(uint64_t packets, uint64_t words) const;

  std::vector<Count> counts;
  std::vector<Port*> ends;
  Tally drop = Tally::none;
};

class Fabric {
 public:
  // Powers the nodes on and trains their links.
  explicit Fabric(Topology& nodes);

  std::function<void(const Packet&)> on_send;
  // A packet has reached its node. On a switch, `arrival` is the port that it came in by.
  std::function<void(Port& arrival, Packet)> on_delivery;
  std::function<void(const Packet&, Tally reason)> on_drop;
  std::function<void(Port&)> on_link_change;

  // Queues a packet from an end port, for run(). False for an unusable directed route.
  bool send(Port& from, Packet packet);
  // Sends `request`, whose payload now holds the answer, back to where it came from.
  void reply(Port& from, Packet request);
  // Moves packets until none is left.
  void run();

  // Follows a LID-routed packet, but delivers and counts nothing.
  Journey trace(Port& from, Packet packet);

  // Takes a link down, then up to Init if both its ends can.
  void retrain(Port& port);

 private:
  struct InFlight {
    Port* arrival;
    Packet packet;
    bool looped_back;
  };

  bool send_directed(Port& from, Packet packet);
  void transmit(Port* out, Packet packet);
  void receive(Port& in, Packet packet);
  void receive_directed(Port& in, Packet packet);
  void forward_unicast(Port& in, Packet packet);
  void forward_multicast(Port& in, const Packet& packet);
  void deliver(Port& arrival, Packet packet);
  void count(Port& port, Counter counter, uint64_t amount = 1);
  void drop(const Packet& packet, Tally reason);
  void refuse(Port& port, Counter counter, const Packet& packet, Tally reason);

  std::deque<InFlight> in_flight_;
  Journey* traced_ = nullptr;
};

}  // namespace ibpmd::sim
