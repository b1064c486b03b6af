// A UD queue pair: its states, and the device's end of its two rings.
#pragma once

#include <infiniband/verbs.h>

#include "ibpmd/base/time.hpp"
#include "ibpmd/sim/adapter/completion_queue.hpp"

namespace ibpmd::sim {

// A port of this process's host.
struct LocalPort {
  uint32_t index = 0;   // On the Board.
  uint32_t device = 0;  // The index of its device's first port.
  PortBoard* board = nullptr;
  Tallies* tallies = nullptr;
};

class QueuePair {
 public:
  struct Setup {
    QpLayout layout;
    Qpn qpn;
    uint64_t user_handle;
    uint32_t pd;
    std::span<LocalPort> ports;
    uint32_t incarnation;
    bool block_own_multicast;
    bool enforce_memlock;
    bool compact_av;
    bool survives_overlong;
    CompletionQueue* send_cq;
    CompletionQueue* receive_cq;
    std::shared_ptr<EventQueue> async_events;
  };

  struct Datagram {
    const Header& header;
    ByteView payload;
  };

  QueuePair(Setup setup, MemoryKeys& keys);
  ~QueuePair();

  void modify(const ib_uverbs_modify_qp& request);
  [[nodiscard]] ib_uverbs_query_qp_resp query() const;

  // Executes up to `limit` work requests and returns how many. `transmit(Datagram)` returns false
  // to leave one in the queue.
  template <class Transmit>
  unsigned work(unsigned limit, Transmit transmit) {
    if (state_ == IBV_QPS_RESET || !is_alive()) return 0;
    tallies()[Tally::doorbells] += setup_.layout.send_queue->check_doorbell();
    unsigned count = 0;
    for (; count < limit && can_send() && setup_.layout.send_queue->peek(request_); ++count) {
      const Syndrome syndrome = prepare_send();
      if (syndrome == Syndrome::kNone && request_.opcode != Opcode::kNop &&
          !transmit(Datagram{request_.header, {payload_.data(), length_}}))
        break;
      complete_send(syndrome);
    }
    return count + handle_errors();
  }

  // Returns `received`, or why the datagram was dropped.
  Tally receive(const Datagram& datagram);
  // The simulator hands over a backlog faster than any link would, so a receive queue that has
  // just run dry gets a moment to be refilled.
  bool deserves_pause();

  void note_unmapped(ByteView memory);

  [[nodiscard]] const Setup& setup() const { return setup_; }
  [[nodiscard]] LocalPort& port() const { return *port_; }
  [[nodiscard]] bool is_reset() const { return state_ == IBV_QPS_RESET; }
  [[nodiscard]] uint32_t events_read() const { return events_read_; }

 private:
  [[nodiscard]] bool is_alive() const {
    const PortBoard& device = *setup_.ports.front().board;
    return device.working == setup_.incarnation && epoch_ >= device.stalled_below && !unmapped_;
  }
  [[nodiscard]] bool can_send() const { return state_ == IBV_QPS_RTS && !setup_.send_cq->broken(); }
  [[nodiscard]] Tallies& tallies() const { return *port_->tallies; }

  Syndrome prepare_send();
  Syndrome gather();
  void complete_send(Syndrome syndrome);
  bool has_receive_request();
  Syndrome scatter(const Datagram& datagram);
  uint8_t* reach(const uint8_t* segment, size_t length, bool write, Syndrome& syndrome);
  [[nodiscard]] Completion blank_completion(bool is_send, Syndrome syndrome) const;
  unsigned handle_errors();

  Setup setup_;
  MemoryKeys& keys_;
  Holding holding_;
  LocalPort* port_;
  uint32_t epoch_;
  bool unmapped_ = false;
  ibv_qp_state state_ = IBV_QPS_RESET;
  QKey qkey_{};
  uint16_t pkey_index_ = 0;
  uint32_t psn_ = 0;
  uint16_t receives_posted_ = 0;  // As last read.
  uint64_t receives_done_ = 0;
  uint64_t dry_at_ = 0;
  Instant dry_until_{};
  uint32_t events_read_ = 0;

  SendRequest request_{};
  size_t length_ = 0;
  size_t fetched_ = 0;
  std::array<uint8_t, kMaxPayload> payload_{};
};

}  // namespace ibpmd::sim
