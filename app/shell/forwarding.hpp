// testpmd's forwarding modes, over its default topology: ports in pairs, and an odd one to itself.
#pragma once

#include <deque>
#include <list>

#include "common/port.hpp"
#include "common/workers.hpp"

namespace ibpmd::shell {

struct ForwardingConfig {
  static constexpr const char* kModes = "io|mac|macswap|5tswap|rxonly|txonly|icmpecho";
  static constexpr std::uint16_t kLargestBurst = 512;

  std::string mode = "io";
  bool retry = false;
  std::uint16_t burst = app::kBurst;
  unsigned cores = 0;  // 0: every worker lcore.
  unsigned verbose =
      0;  // Bit 0 shows the packets that are received, and bit 1 those that are sent.
  std::vector<std::size_t> tx_segments{64};
  app::Ip tx_destination{4, {198, 18, 0, 2}};
  std::map<std::uint16_t, rte_ether_addr> peers{};  // By the port that sends to them.

  // These fail with a message for the user.
  void set_mode(const std::string& name);
  void set_cores(unsigned count);
};

// It starts paused, and takes the ports that are started.
class Forwarding {
 public:
  // Sees each packet that arrives. True if it took it, which frees it.
  using Tap = std::function<bool(ByteSpan frame)>;

  Forwarding(const std::list<app::Port>& ports, const ForwardingConfig& config);

  // Moves the work from the lcores to whoever calls poll(), and back.
  void pause() { workers_.reset(); }
  void resume();
  bool poll(const Tap& tap);

  // These three are for while it is paused. The first sends txonly's frames on each stream.
  void send_first(unsigned bursts);
  void clear_counts();
  void set_verbose(unsigned level) { config_.verbose = level; }

  [[nodiscard]] app::Idle idle() const { return idle_; }
  [[nodiscard]] app::Json describe_streams() const;

 private:
  enum class Mode { kIo, kMac, kMacswap, kFiveTupleSwap, kRxOnly, kTxOnly, kIcmpEcho };

  // One send queue, and the receive queues that feed it: several if there are more of those.
  struct alignas(RTE_CACHE_LINE_SIZE) Stream {
    const app::Port* from = nullptr;
    const app::Port* to = nullptr;
    std::uint16_t queue = 0;
    std::vector<std::uint16_t> rx_queues;
    rte_ether_addr peer{};
    std::vector<app::Ip> addresses;  // What icmpecho answers for. None means all, as in testpmd.
    Bytes tx_frame;
    app::Counter received, sent, dropped;
  };

  [[nodiscard]] std::size_t jobs() const;
  bool forward(Stream& stream, const Tap& tap) const;
  bool forward_burst(Stream& stream, std::uint16_t rx_queue, const Tap& tap) const;
  bool generate(Stream& stream) const;
  [[nodiscard]] rte_mbuf* make_packet(const Stream& stream) const;
  std::size_t send(Stream& stream, std::span<rte_mbuf*> packets) const;
  // Whether the packet is to be sent on.
  [[nodiscard]] bool process(const Stream& stream, ByteSpan frame) const;

  ForwardingConfig config_;
  Mode mode_;
  app::Idle idle_ = app::Idle::kSpin;
  std::deque<Stream> streams_;
  std::optional<app::Workers> workers_;  // Last, so that it stops first.
};

}  // namespace ibpmd::shell
