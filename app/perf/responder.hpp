// The passive end: it counts each sender's runs, answers for them, and may send them back.
#pragma once

#include <deque>
#include <map>
#include <mutex>

#include "common/port.hpp"
#include "perf/probe.hpp"
#include "perf/progress.hpp"
#include "perf/tally.hpp"

namespace ibpmd::perf {

// Works from its construction until stop().
class Responder {
 public:
  Responder(const app::Port& port, bool reflect);

  void stop() { workers_.reset(); }

  // Elements of a report's "results", each once: of the runs that have ended, and after stop()
  // of all the rest.
  [[nodiscard]] std::vector<app::Json> take_results();

  [[nodiscard]] Volume volume() const;
  // In the runs that have not been taken.
  [[nodiscard]] std::uint64_t lost_so_far() const;
  // control_packets and other_packets.
  [[nodiscard]] app::Json describe_other_traffic() const;

 private:
  struct Run;
  struct alignas(RTE_CACHE_LINE_SIZE) Queue {
    std::shared_ptr<Run> run;  // The last one seen, which saves the lock.
    app::Counter packets, frame_bytes, wire_bytes, control, other;
  };

  bool step(std::uint16_t queue);
  // Whether the packet is to be sent back.
  bool take(std::uint16_t queue, rte_mbuf* packet, std::uint64_t now);
  void answer(std::uint16_t queue, const Run& run, const app::IpFrame& frame) const;
  Run* find_run(Queue& queue, const Probe& probe, const app::IpFrame& frame, bool may_create);
  [[nodiscard]] app::Json describe(const Run& run) const;

  const app::Port& port_;
  const bool reflect_;
  const app::LineRate line_;
  const std::size_t largest_frame_;
  std::deque<Queue> queues_;
  mutable std::mutex mutex_;
  std::map<std::uint32_t, std::shared_ptr<Run>> runs_;
  std::optional<app::Workers> workers_;  // Last, so that it stops first.
};

}  // namespace ibpmd::perf
