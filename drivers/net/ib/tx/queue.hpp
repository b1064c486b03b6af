// A send queue, as ethdev knows it. It lasts from set-up to release, and so through any reset, as
// do the frames that wait in it.
#pragma once

#include "exception_ring.hpp"
#include "gate.hpp"
#include "snapshot.hpp"
#include "tx/qp.hpp"
#include "tx/waiting_room.hpp"

namespace ibpmd::driver {

struct alignas(RTE_CACHE_LINE_SIZE) TxQueue : OnNode {
  // What the service has found out about a destination.
  struct Answer {
    std::uint64_t destination;
    std::optional<ipoib::Drop> refusal;
  };
  enum class Waiting : std::uint8_t { kNothing, kForAnswers, kToBeSent };

  TxQueue(int node, Snapshot& port_snapshot, std::uint16_t port_number, std::uint16_t number,
          std::uint16_t size)
      : port{port_snapshot},
        counters{port_snapshot.counted.tx[number]},
        port_id{port_number},
        index{number},
        descriptors{size},
        sent{node, size},
        // NOLINTNEXTLINE(bugprone-throw-keyword-missing): it goes by the name.
        exceptions{node},
        answers{make_ring(node, sizeof(Answer), WaitingRoom::kDestinations - 1)},
        room{counters} {}

  // The rest of these are for the holder of the port's control lock.

  void post_answer(const Answer& answer) noexcept;
  // Whether waiting frames could go on, if somebody made a call.
  [[nodiscard]] bool has_work() const noexcept;
  // With the gate borrowed: does for a queue that has gone idle what its next burst would, except
  // to free mbufs, and asks for a CQE for all that is posted.
  void stand_in() noexcept;
  // With the gate empty: after the QP has changed, and when the queue or the port has stopped.
  void resume() noexcept;
  void discard_waiting() noexcept;
  // After a secondary process has died behind the gate. The frames that waited are lost.
  void repair() noexcept;
  // For the application's calls, behind the gate: frees up to `most` packets, those of the
  // unsignalled tail too, for which it waits a moment.
  std::uint32_t clean_up(std::uint32_t most) noexcept;
  // Tells bursts and the service what `room` and `sent` hold.
  void publish() noexcept;
  [[nodiscard]] bool holds_packets() const noexcept { return !room.empty() || !sent.empty(); }

  Gate gate;
  bool has_chores = false;  // It holds packets, or has checksums to do.
  // These three change only while the gate is closed.
  bool has_checksums = false;
  TxQp* qp = nullptr;
  const ipoib::FastPath* fast_path = nullptr;

  // For other threads to read.
  Counter in_flight;
  Counter full_path_bursts;
  std::atomic<Waiting> waiting{Waiting::kNothing};
  std::atomic<bool> started{false};

  Snapshot& port;
  Counters& counters;
  const std::uint16_t port_id;
  const std::uint16_t index;
  const std::uint16_t descriptors;
  bool deferred_start = false;
  bool is_set_up = true;  // If not, it only keeps the place for a set-up at run time.
  SentMbufs sent;
  ExceptionRing exceptions;  // To the service: frames for it to translate, and questions.
  const SpscRing answers;
  std::atomic<bool> answers_overflowed{false};
  WaitingRoom room;
};

std::uint16_t tx_burst(void* queue, rte_mbuf** frames, std::uint16_t count) noexcept;
// Its two cases, for a secondary process, which has its own way through the gate.
std::uint16_t send_behind_gate(TxQueue& tx, rte_mbuf** frames, std::uint16_t count) noexcept;
std::uint16_t send_without_qp(TxQueue& tx, rte_mbuf** frames, std::uint16_t count) noexcept;
int tx_done_cleanup(void* queue, std::uint32_t most) noexcept;
// It only reads, so any thread may call it.
int tx_descriptor_status(void* queue, std::uint16_t offset) noexcept;

}  // namespace ibpmd::driver
