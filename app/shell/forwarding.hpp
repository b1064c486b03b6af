// testpmd's forwarding modes, over its default topology: ports in pairs, and an odd one to itself.
#pragma once

#include <deque>

#include "common/port.hpp"
#include "common/workers.hpp"

namespace ibpmd::shell {

struct ForwardingConfig {
  std::string mode = "io";
  std::size_t tx_frame_size = 64;
  app::Ip tx_destination{4, {198, 18, 0, 2}};
};

// It starts paused, and takes the ports that are started.
class Forwarding {
 public:
  // Sees each packet that arrives. True if it took it, which frees it.
  using Tap = std::function<bool(ByteSpan frame)>;

  Forwarding(const std::deque<app::Port>& ports, const ForwardingConfig& config);

  // Moves the work from the lcores to whoever calls poll(), and back.
  void pause() { workers_.reset(); }
  void resume();
  bool poll(const Tap& tap);

  [[nodiscard]] app::Idle idle() const { return idle_; }
  [[nodiscard]] app::Json describe_streams() const;

 private:
  enum class Mode { kIo, kMacswap, kRxOnly, kTxOnly, kIcmpEcho };

  struct alignas(RTE_CACHE_LINE_SIZE) Stream {
    const app::Port* from = nullptr;
    const app::Port* to = nullptr;
    std::uint16_t queue = 0;
    std::vector<app::Ip> addresses;  // What icmpecho answers for. None means all, as in testpmd.
    Bytes tx_frame;
    app::Counter received, sent, dropped;
  };

  bool forward(Stream& stream, const Tap& tap) const;
  bool generate(Stream& stream) const;
  // Whether the packet is to be sent on.
  [[nodiscard]] bool process(const Stream& stream, ByteSpan frame) const;

  Mode mode_;
  app::Idle idle_ = app::Idle::kSpin;
  std::deque<Stream> streams_;
  std::optional<app::Workers> workers_;  // Last, so that it stops first.
};

}  // namespace ibpmd::shell
