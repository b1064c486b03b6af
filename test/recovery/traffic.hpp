// Numbered, checksummed traffic in both directions, from a thread of its own.
#pragma once

#include <atomic>
#include <mutex>

#include "recovery/rig.hpp"

namespace ibpmd::test {

// Packets may be lost. One that arrives corrupt, or twice, fails the test.
class Traffic {
 public:
  Traffic(Port& port, const Pool& pool, Port& peer, const Pool& peer_pool);

  // Waits until packets that are sent from now on have arrived at both ends.
  [[nodiscard]] bool flows();
  // ethdev allows no burst while a port is being started or stopped.
  [[nodiscard]] std::unique_lock<std::mutex> hold() { return std::unique_lock{bursts_}; }
  [[nodiscard]] std::uint64_t arrived() const { return inward_.arrived + outward_.arrived; }

 private:
  struct Direction {
    void pump();

    Port& from;
    const Pool& pool;
    Port& to;
    const Flow& flow;
    std::atomic<std::uint32_t> next{1};
    std::atomic<std::uint32_t> latest{0};
    std::atomic<std::uint64_t> arrived{0};
    std::vector<std::uint32_t> seen = std::vector<std::uint32_t>(1 << 16);  // By the low bits.
  };

  std::mutex bursts_;
  Direction outward_;
  Direction inward_;
  std::jthread thread_;
};

}  // namespace ibpmd::test
