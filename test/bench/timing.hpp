// Times Subject::forward, one round at a time.
#pragma once

#include <cstdint>
#include <vector>

#include "bench/subject.hpp"

namespace ibpmd::bench {

enum class Cache { warm, cold };

struct Cost {
  double ns_per_packet;       // Of the rounds that had the core to themselves.
  double mean_ns_per_packet;  // Of those that were asked for, quiet or not.
  double discarded_share;     // Of the rounds: those that the scheduler or other traffic disturbed.
  double shared_share;        // Of the rounds that count: those taken for want of quiet ones.
};

// For each packet, on the subject's adapter.
struct AdapterWork {
  double doorbells;
  double fetched_bytes;  // Work requests, and the data that they point to.
  double send_wqe_bytes;
};

class RoundTimer {
 public:
  // Runs until every ring has gone round, and every neighbour has had a packet.
  RoundTimer(Subject& subject, const Workload& workload, Cache cache = Cache::warm);

  void run_round();
  // First runs more rounds until some have had the core to themselves, but at most `patience` times
  // as many.
  [[nodiscard]] Cost finish(unsigned patience);

  // Runs one more round, untimed, with the device stepped after every burst.
  AdapterWork count_adapter_work();

 private:
  struct Round {
    std::uint64_t cycles;
    std::uint64_t probe;  // The longer of those before and after it.
  };

  static bool is_quiet(const Round& round);
  bool try_round();
  void evict_caches();
  void wait_for_quiet(unsigned times);

  Subject& subject_;
  Workload workload_;
  Cache cache_;
  std::vector<Round> timed_;
  std::size_t asked_for_ = 0;  // How many of those came before finish().
  std::size_t rounds_ = 0;
};

}  // namespace ibpmd::bench
