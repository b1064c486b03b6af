// The active end: it greets its peer, sends one run, and finds out what arrived.
#pragma once

#include <cstdio>

#include "common/port.hpp"
#include "perf/load.hpp"

namespace ibpmd::perf {

struct Load {
  SizeMix mix;
  double packets_per_second = 0;  // 0 for as fast as possible.
  Duration time{};                // Used unless there is a count.
  std::uint64_t count = 0;
  unsigned flows = 1;  // At least one for each queue.
  bool measure_latency = false;
};

struct SenderConfig {
  app::Endpoints ends;
  bool has_peer = true;
  Duration patience = std::chrono::seconds{10};  // For the peer's first answer.
  std::FILE* progress = nullptr;
};

class Sender {
 public:
  Sender(app::Port& port, const SenderConfig& config);

  // One element of a report's "results". Ctrl-C cuts the run short, and it is still counted.
  // `received` is null if there is no peer, or if it fell silent.
  [[nodiscard]] app::Json run(const Load& load) const;

 private:
  const app::Port& port_;
  SenderConfig config_;
  rte_mempool* pool_;
};

}  // namespace ibpmd::perf
