// Times Subject::forward, one round at a time.
#pragma once

#include <cstdint>
#include <vector>

#include "bench/subject.hpp"

namespace ibpmd::bench {

enum class Cache { warm, cold };

struct Cost {
  double ns_per_packet;
  double discarded_share;  // Of the rounds: those that the scheduler or other traffic disturbed.
};

// For each packet, on the subject's adapter.
struct AdapterWork {
  double doorbells;
  double fetched_bytes;  // Work requests, and the data that they point to.
};

class RoundTimer {
 public:
  // Runs until every ring has gone round, and every neighbour has had a packet.
  RoundTimer(Subject& subject, const Workload& workload, Cache cache = Cache::warm);

  void run_round();
  [[nodiscard]] Cost result() const;

  // Runs one more round, untimed, with the device stepped after every burst.
  AdapterWork count_adapter_work();

 private:
  bool try_round();
  void evict_caches();

  Subject& subject_;
  Workload workload_;
  Cache cache_;
  std::vector<std::uint64_t> cycles_;
  std::size_t rounds_ = 0;
};

}  // namespace ibpmd::bench
