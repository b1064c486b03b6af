// One registered MAD agent as the kernel keeps it: sends in progress, flow control, response
// matching, retries, RMPP.
#pragma once

#include <bitset>
#include <list>
#include <tuple>

#include "ibpmd/sim/fabric/fabric.hpp"
#include "ibpmd/sim/fabric/timers.hpp"
#include "ibpmd/sim/kernel/rmpp.hpp"

namespace ibpmd::sim {

struct Registration {
  Qpn qp{};
  uint8_t mgmt_class = 0;  // 0 for an agent that only sends requests
  uint8_t class_version = 0;
  uint8_t rmpp_version = 0;
  bool user_rmpp = false;
  uint32_t oui = 0;
  std::bitset<128> methods;  // the requests that it receives
};

// The far end of a MAD, and the local LID and P_Key to use with it.
struct Address {
  Lid lid{};
  Qpn qp{};
  uint8_t sl = 0;
  uint8_t path_bits = 0;
  uint16_t pkey_index = 0;
  std::optional<GlobalRoute> grh{};  // From here to the far end.
};

class MadAgent {
 public:
  using Receive = std::function<void(const Address&, Bytes)>;

  struct Outgoing {
    Address to;
    Bytes mad;
    Duration timeout;  // 0 if no response is expected
    unsigned retries;
    std::function<void(ByteView header)> on_timeout;
  };

  MadAgent(Fabric& fabric, Scheduler& scheduler, Port& port, const Registration& registration,
           uint32_t tid_high, Receive receive);

  const Registration& registration() const { return registration_; }

  // 0 or a negative errno.
  int send(Outgoing outgoing);
  void receive(const Address& from, Bytes mad);

 private:
  struct Send : Outgoing {
    Send(Outgoing outgoing, Scheduler& scheduler)
        : Outgoing(std::move(outgoing)), retries_left(retries), timer(scheduler) {}
    unsigned retries_left;
    Timer timer;
    std::optional<rmpp::Sender> segments;
    bool holds_credit = false;
  };

  struct Reassembly {
    explicit Reassembly(Scheduler& scheduler) : expiry(scheduler) {}
    rmpp::Receiver receiver;
    Timer expiry;
  };

  using Sends = std::list<Send>;
  using TransferKey = std::tuple<uint64_t, uint64_t, Lid, Qpn>;  // TID, first header word, sender

  bool kernel_rmpp() const { return registration_.rmpp_version != 0 && !registration_.user_rmpp; }
  bool is_duplicate(const Outgoing& outgoing) const;
  bool needs_credit(const Outgoing& outgoing) const;
  void take_credit(Sends::iterator send);
  void finish(Sends::iterator send);
  Sends::iterator find_send(const Address& from, ByteView mad);
  bool transmit(const Address& to, Bytes mad);
  void send_window(Sends::iterator send);
  void wait(Sends::iterator send, Duration time);
  void retry_or_give_up(Sends::iterator send);
  void complete(const Address& from, Bytes mad);
  void receive_rmpp(const Address& from, ByteView mad);
  void receive_ack(Sends::iterator send, const Address& from, ByteView ack);
  void receive_segment(const Address& from, ByteView segment);

  Fabric& fabric_;
  Scheduler& scheduler_;
  Port& port_;
  const Registration registration_;
  const uint32_t tid_high_;
  Receive receive_;
  Sends sends_;
  const unsigned credits_;  // How many requests may be unanswered. 0 for no limit.
  unsigned credits_taken_ = 0;
  Sends backlog_;  // Requests that wait for a credit, their timers not running.
  std::map<TransferKey, Reassembly> reassemblies_;
};

}  // namespace ibpmd::sim
