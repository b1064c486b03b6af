// One life of the port's QPs, from their making to a stop or a reset, and all that lasts as long.
#pragma once

#include "fabric/send_resources.hpp"
#include "hca/adapter.hpp"
#include "multiprocess/primary.hpp"
#include "receivers.hpp"

namespace ibpmd::driver {

[[nodiscard]] hca::QueuePlan plan_queues(const PortState& port);

// Only the holder of the port's control lock calls it. Nothing here touches a pool.
class DataPath {
 public:
  // Posts the receive buffers. The gates stay closed.
  DataPath(PortState& port, CommandThread& commands, const hca::BuiltQueues& built,
           const ipoib::FastPath& fast_path);

  // Opens the gates of the queues that are started, and of the poller's service.
  void open() noexcept;
  void close() noexcept;
  // After close(): whether every burst has left.
  [[nodiscard]] bool is_quiet() const noexcept;
  // After close(): sends what can still be sent, and says whether all of that has completed.
  [[nodiscard]] bool drain(bool link_up) noexcept;
  // Once quiet: the queues take over the mbufs, which the adapter may reach until it has let go.
  void retire() noexcept;

  // Makes the queues that secondary processes have died in fit for use again.
  void repair_after_secondaries() noexcept;
  // The first half of that, whether or not one has just died.
  void repair_queues() noexcept;
  // Does the work of send queues that have gone idle.
  void supervise_senders(Instant now, bool link_up) noexcept;
  // Whether the service may sleep until it is woken, or an armed CQ has an event.
  [[nodiscard]] bool may_doze() noexcept;

  // Copies a packet to the service's QP. False if that has no room just now. `frame_length` is 0
  // for the driver's own packets.
  [[nodiscard]] bool send_control(ipoib::Route route, std::uint16_t ether_type, ByteView payload,
                                  std::uint32_t frame_length) noexcept;
  // Nothing while a burst is using the same QP.
  [[nodiscard]] std::optional<TxQp::Progress> control_progress() noexcept;

  [[nodiscard]] std::uint64_t mbufs_being_sent() const noexcept;
  [[nodiscard]] hca::Access access() const noexcept { return access_; }
  [[nodiscard]] const std::optional<hca::PKeyEntry>& pkey() const noexcept { return pkey_; }
  [[nodiscard]] Qpn receive_qpn() const noexcept { return receivers_->qpns().front(); }
  [[nodiscard]] const std::vector<Qpn>& send_qpns() const noexcept { return send_qpns_; }
  [[nodiscard]] std::uint64_t probe_token() const noexcept { return probe_token_; }
  [[nodiscard]] std::optional<std::string> completion_error() const;
  [[nodiscard]] SendResources& resources() const noexcept { return *resources_; }
  [[nodiscard]] Receivers& receivers() const noexcept { return *receivers_; }
  [[nodiscard]] bool has_compact_av() const noexcept { return compact_av_; }
  [[nodiscard]] bool has_scratch() const noexcept { return scratch_; }

 private:
  void supervise_sender(TxQueue& queue, Sighting& seen, Instant now, bool link_up) noexcept;
  template <class Work>
  bool with_control_qp(const Work& work) noexcept;

  PortState& port_;
  const hca::Access access_;
  const std::optional<hca::PKeyEntry> pkey_;
  const bool compact_av_;
  const bool scratch_;
  const std::uint64_t probe_token_;
  std::vector<Qpn> send_qpns_;
  const Shared<hca::CompletionFault> fault_ = share<hca::CompletionFault>();
  const multiprocess::Offer offer_;
  multiprocess::Census secondaries_;
  const std::shared_ptr<SendResources> resources_;
  std::vector<std::unique_ptr<TxQp>> tx_qps_;  // One for each queue.
  std::unique_ptr<TxQp> control_qp_;           // Null if the service shares the one queue's.
  Counter control_in_flight_;
  SentMbufs no_mbufs_;  // The service sends only copies.
  std::unique_ptr<Receivers> receivers_;
  std::array<Sighting, kMaxQueues> tx_calls_;
};

}  // namespace ibpmd::driver
