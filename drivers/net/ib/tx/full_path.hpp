// Sends any frame at all, or has it wait, or counts why not.
#pragma once

#include "tx/offloads.hpp"
#include "tx/queue.hpp"

namespace ibpmd::driver {

// Made for one call, by whoever is behind the queue's gate. That caller commits.
class FullPath {
 public:
  explicit FullPath(TxQueue& queue) noexcept
      : queue_{queue}, qp_{*queue.qp}, room_{queue.room}, counters_{queue.counters} {}

  // The QP must have room for a WQE. False if the frame must be offered again later.
  [[nodiscard]] bool send(rte_mbuf* chain) noexcept;
  // Sends the waiting frames that have a route now, and asks the service about the others.
  void send_waiting() noexcept;

 private:
  using Destination = WaitingRoom::Destination;

  [[nodiscard]] bool send_plain(rte_mbuf* chain) noexcept;
  [[nodiscard]] bool send_offloaded(rte_mbuf* chain) noexcept;
  [[nodiscard]] bool is_next_in_line(const std::uint8_t* head, std::uint32_t length,
                                     const ipoib::Outbound& outbound) noexcept;
  template <class Write>
  [[nodiscard]] bool divert(const std::uint8_t* head, const ipoib::Outbound& outbound,
                            unsigned frames, std::uint32_t longest, const Write& write) noexcept;
  [[nodiscard]] bool drop(ipoib::Drop reason, unsigned frames) noexcept;
  [[nodiscard]] bool pass_to_service(const ExceptionRing::Record& record) noexcept;
  [[nodiscard]] bool drain(Destination& destination) noexcept;
  [[nodiscard]] bool ask_about(Destination& destination) noexcept;

  TxQueue& queue_;
  TxQp& qp_;
  WaitingRoom& room_;
  Counters& counters_;
};

}  // namespace ibpmd::driver
