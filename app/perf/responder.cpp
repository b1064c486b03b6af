#include "perf/responder.hpp"

#include <rte_cycles.h>

namespace ibpmd::perf {

struct Responder::Run {
  struct alignas(RTE_CACHE_LINE_SIZE) Share {
    Tally tally;
    app::Counter frame_bytes, wire_bytes, busy_cycles, first, last;
  };

  Run(std::uint32_t number, const app::Ip& sender, std::size_t queues)
      : id{number}, from{sender}, shares(queues) {}

  [[nodiscard]] Counts counts() const {
    Counts total;
    for (const Share& share : shares) share.tally.add_to(total);
    return total;
  }

  [[nodiscard]] std::uint64_t last_heard() const {
    std::uint64_t last = created;
    for (const Share& share : shares) last = std::max(last, share.last.get());
    return last;
  }

  const std::uint32_t id;
  const app::Ip from;
  const std::uint64_t created = rte_rdtsc();
  std::deque<Share> shares;  // One for each queue.
  std::atomic<std::uint64_t> sent{0};
  std::atomic<bool> ended{false};
};

Responder::Responder(const app::Port& port, bool reflect)
    : port_{port},
      reflect_{reflect},
      line_{port.line_rate()},
      largest_frame_{port.largest_frame()},
      queues_(port.queues()) {
  workers_.emplace(queues_.size(), port.simulated() ? app::Idle::kNap : app::Idle::kSpin,
                   [this](std::size_t queue) { return step(queue); });
}

bool Responder::step(std::uint16_t queue) {
  const std::uint64_t now = rte_rdtsc();
  app::Burst packets;
  const std::uint16_t count = rte_eth_rx_burst(port_.id(), queue, packets.data(), packets.size());
  if (count == 0) return false;
  std::size_t returning = 0;
  for (std::size_t i = 0; i < count; ++i) {
    if (take(queue, packets[i], now)) std::swap(packets[returning++], packets[i]);
  }
  rte_pktmbuf_free_bulk(packets.data() + returning, count - returning);
  port_.send(queue, {packets.data(), returning});
  if (const auto& run = queues_[queue].run) run->shares[queue].busy_cycles += rte_rdtsc() - now;
  return true;
}

bool Responder::take(std::uint16_t queue, rte_mbuf* packet, std::uint64_t now) {
  Queue& own = queues_[queue];
  const auto frame = app::IpFrame::parse(app::frame_of(packet));
  const auto probe = frame ? Probe::read(*frame) : std::nullopt;
  // What has been sent back once is not for us, so two reflectors cannot keep a packet alive.
  if (!probe || load_be<std::uint16_t>(&frame->message()[2]) != kUdpPort) {
    own.other += 1;
    return false;
  }
  const bool intact = frame->checksums_hold();
  const bool to_group = rte_is_multicast_ether_addr(rte_pktmbuf_mtod(packet, rte_ether_addr*)) != 0;
  const bool is_data = probe->kind == Probe::Kind::kData;
  Run* const run =
      find_run(own, *probe, *frame, intact && (is_data || probe->kind == Probe::Kind::kHello));
  if (!is_data) {
    own.control += 1;
    if (run == nullptr || !intact) return false;
    if (probe->kind == Probe::Kind::kGoodbye) {
      run->sent = probe->sequence;
      run->ended = true;
    } else if (!to_group) {
      answer(queue, *run, *frame);
    }
    return false;
  }
  if (run == nullptr) {
    own.other += 1;
    return false;
  }

  Run::Share& share = run->shares[queue];
  if (share.first.get() == 0) share.first = now;
  share.last = now;
  if (!intact) {
    share.tally.count_corrupt();
    return false;
  }
  if (share.tally.count(probe->flow, probe->sequence)) {
    const std::size_t wire_bytes = line_.wire_bytes(packet->data_len, to_group);
    share.frame_bytes += packet->data_len;
    share.wire_bytes += wire_bytes;
    own.packets += 1;
    own.frame_bytes += packet->data_len;
    own.wire_bytes += wire_bytes;
  }
  if (!reflect_ || to_group) return false;
  frame->turn_around(port_.mac());
  packet->ol_flags &= RTE_MBUF_F_EXTERNAL | RTE_MBUF_F_INDIRECT;
  return true;
}

void Responder::answer(std::uint16_t queue, const Run& run, const app::IpFrame& frame) const {
  const Counts counts = run.counts();
  const PeerReport report{reflect_,         largest_frame_,    counts.received,
                          counts.reordered, counts.duplicated, counts.corrupt};
  frame.turn_around(port_.mac());
  port_.send_copy(queue, app::make_udp_frame(frame.endpoints(), kUdpPort,
                                             load_be<std::uint16_t>(&frame.message()[2]),
                                             report.encode(run.id)));
}

Responder::Run* Responder::find_run(Queue& queue, const Probe& probe, const app::IpFrame& frame,
                                    bool may_create) {
  constexpr std::size_t kMostRuns = 256;
  if (queue.run && queue.run->id == probe.run) return queue.run.get();
  const std::scoped_lock lock{mutex_};
  auto found = runs_.find(probe.run);
  if (found == runs_.end()) {
    if (!may_create) return nullptr;
    // A sender that was killed says no goodbye. Silence alone ends no run: links do come back.
    if (runs_.size() == kMostRuns) {
      runs_.erase(std::ranges::min_element(
          runs_, {}, [](const auto& entry) { return entry.second->last_heard(); }));
    }
    auto run = std::make_shared<Run>(probe.run, frame.endpoints().source, queues_.size());
    found = runs_.emplace(probe.run, std::move(run)).first;
  }
  queue.run = found->second;
  return queue.run.get();
}

std::vector<app::Json> Responder::take_results() {
  std::vector<std::shared_ptr<Run>> over;
  {
    // A goodbye can overtake packets in other queues.
    const std::uint64_t quiet_since = rte_rdtsc() - rte_get_tsc_hz() / 4;
    const std::scoped_lock lock{mutex_};
    std::erase_if(runs_, [&](const auto& entry) {
      const Run& run = *entry.second;
      if (workers_ && !(run.ended && run.last_heard() < quiet_since)) return false;
      over.push_back(entry.second);
      return true;
    });
  }
  std::ranges::sort(over, {}, [](const auto& run) { return run->created; });
  std::vector<app::Json> results;
  for (const auto& run : over) {
    if (run->sent > 0 || run->counts().arrived() > 0) results.push_back(describe(*run));
  }
  return results;
}

app::Json Responder::describe(const Run& run) const {
  const Counts counts = run.counts();
  Volume volume{counts.received};
  double busy_cycles = 0;
  std::uint64_t first = run.last_heard();
  for (const Run::Share& share : run.shares) {
    volume.frame_bytes += share.frame_bytes.get();
    volume.wire_bytes += share.wire_bytes.get();
    busy_cycles += share.busy_cycles.get();
    if (share.first.get() != 0) first = std::min(first, share.first.get());
  }
  const double seconds = static_cast<double>(run.last_heard() - first) / rte_get_tsc_hz();
  const double mean_frame = volume.packets == 0 ? 0 : volume.frame_bytes / volume.packets;
  const std::uint64_t sent = run.ended ? run.sent.load() : counts.expected;
  auto result = app::Json::object({{"from", to_string(run.from)},
                                   {"size", fmt::format("{:.0f}", mean_frame)},
                                   {"mean_frame_bytes", mean_frame},
                                   {"seconds", seconds},
                                   {"sent", sent},
                                   {"complete", run.ended.load()}});
  result.merge(volume.describe(seconds, line_));
  result.set("cycles_per_packet", busy_cycles / counts.arrived());
  result.merge(counts.describe(sent));
  return result;
}

Volume Responder::volume() const {
  Volume total;
  for (const Queue& queue : queues_) {
    total.packets += queue.packets.get();
    total.frame_bytes += queue.frame_bytes.get();
    total.wire_bytes += queue.wire_bytes.get();
  }
  return total;
}

std::uint64_t Responder::lost_so_far() const {
  const std::scoped_lock lock{mutex_};
  std::uint64_t lost = 0;
  for (const auto& entry : runs_) {
    const Counts counts = entry.second->counts();
    lost += counts.lost_of(counts.expected);
  }
  return lost;
}

app::Json Responder::describe_other_traffic() const {
  std::uint64_t control = 0;
  std::uint64_t other = 0;
  for (const Queue& queue : queues_) {
    control += queue.control.get();
    other += queue.other.get();
  }
  return app::Json::object({{"control_packets", control}, {"other_packets", other}});
}

}  // namespace ibpmd::perf
