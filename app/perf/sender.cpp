#include "perf/sender.hpp"

#include <rte_cycles.h>
#include <rte_random.h>

#include <cmath>
#include <deque>

#include "common/program.hpp"
#include "perf/generator.hpp"
#include "perf/latency_histogram.hpp"
#include "perf/progress.hpp"
#include "perf/tally.hpp"

namespace ibpmd::perf {
namespace {

using app::Json;
using namespace std::chrono_literals;

// One pair of queues. It belongs to a worker while traffic runs, and else to the main thread.
struct alignas(RTE_CACHE_LINE_SIZE) Lane {
  Lane(Generator source, std::uint64_t packets) : generator{std::move(source)}, limit{packets} {}
  Lane(const Lane&) = delete;
  Lane& operator=(const Lane&) = delete;
  ~Lane() { rte_pktmbuf_free_bulk(waiting.data(), waiting.size()); }

  Generator generator;
  std::uint64_t limit;
  Schedule schedule;
  app::Burst burst{};
  std::span<rte_mbuf*> waiting;  // Made, and not yet taken by the port: no number is skipped.
  std::uint64_t deadline = 0;
  std::uint64_t finish = 0;
  std::uint64_t busy_cycles = 0;
  app::Counter sent;
  std::atomic<bool> done{false};

  Tally returned;
  LatencyHistogram latency;
};

class Trial {
 public:
  Trial(const app::Port& port, const SenderConfig& config, rte_mempool* pool, const Load& load);

  Json run();

 private:
  enum class Peer { kNone, kRecv, kReflect, kEcho };

  void greet();
  void say_goodbye();
  Json send_traffic();
  bool settle();
  [[nodiscard]] Json describe(bool peer_answered) const;

  bool transmit(std::uint16_t queue);
  bool receive(std::uint16_t queue, bool take_answers);
  void take_answer(const Probe& probe, const app::IpFrame& frame);
  void send_control(Probe::Kind kind);
  bool ask(Probe::Kind kind, Duration patience);

  [[nodiscard]] Volume sent() const;
  [[nodiscard]] Counts counts() const;

  const app::Port& port_;
  const SenderConfig& config_;
  const Load& load_;
  const app::Idle idle_;
  const app::LineRate line_;
  const std::uint32_t id_ = rte_rand();
  const double cycles_per_second_ = rte_get_tsc_hz();
  std::deque<Lane> lanes_;
  Peer peer_ = Peer::kNone;
  PeerReport report_;
  std::uint64_t answers_ = 0;
  std::uint64_t control_packets_ = 0;
};

Trial::Trial(const app::Port& port, const SenderConfig& config, rte_mempool* pool, const Load& load)
    : port_{port},
      config_{config},
      load_{load},
      idle_{port.simulated() ? app::Idle::kNap : app::Idle::kSpin},
      line_{port.line_rate()} {
  std::uint64_t total = load.count;
  if (total == 0 && load.packets_per_second > 0) {
    total = std::max(1.0, std::round(load.packets_per_second * app::in_seconds(load.time)));
  }
  const unsigned queues = port.queues();
  for (unsigned queue = 0; queue < queues; ++queue) {
    lanes_.emplace_back(Generator{pool, config.ends, id_, load.mix, {queue, queues, load.flows}},
                        total == 0 ? UINT64_MAX : (total + queues - 1 - queue) / queues);
  }
}

Json Trial::run() {
  greet();
  const app::Port::Counters before = port_.xstats();
  const Json intervals = send_traffic();
  const bool peer_answered = peer_ != Peer::kNone && settle();
  say_goodbye();

  Json result = describe(peer_answered);
  Json changed = Json::object();
  for (const auto& [name, value] : port_.xstats()) {
    const auto earlier = before.find(name);
    if (earlier != before.end() && value > earlier->second) {
      changed.set(name, value - earlier->second);
    }
  }
  result.set("port_counters", changed);
  result.set("intervals", intervals);
  return result;
}

void Trial::greet() {
  if (!config_.has_peer) return send_control(Probe::Kind::kHello);
  const std::string peer = to_string(config_.ends.destination);
  for (const Instant deadline = Clock::now() + config_.patience;
       !ask(Probe::Kind::kHello, 100ms);) {
    if (app::interrupted()) return;
    if (Clock::now() < deadline) continue;
    app::fail("no answer from {}: run 'ibpmd-perf ... -- {}' there{}", peer,
              load_.measure_latency ? "reflect" : "recv",
              load_.measure_latency ? "" : ", or use 'send --no-peer'");
  }
  if (load_.measure_latency && peer_ == Peer::kRecv) {
    app::fail("{} runs 'recv', which sends nothing back; run 'reflect' there", peer);
  }
  const std::size_t largest = std::ranges::max(load_.mix.frames);
  if (peer_ != Peer::kEcho && largest > report_.largest_frame) {
    app::fail("{} takes frames of up to {} bytes, not {}; raise its --mtu", peer,
              report_.largest_frame, largest);
  }
}

void Trial::say_goodbye() {
  for (int copy = 0; copy < 3; ++copy) send_control(Probe::Kind::kGoodbye);
}

Json Trial::send_traffic() {
  Progress progress{config_.progress, port_, "sent"};
  if (app::interrupted()) return progress.intervals();
  const bool listen = peer_ != Peer::kNone;
  const app::Workers workers{lanes_.size(), idle_, [this, listen](std::size_t queue) {
                               const bool sent_some = transmit(queue);
                               return (listen && receive(queue, false)) || sent_some;
                             }};
  const auto finished = [this] {
    return std::ranges::all_of(lanes_, [](const Lane& lane) { return lane.done.load(); });
  };
  while (!app::wait_until(finished, progress.next_line()) && !app::interrupted()) {
    const Counts back = counts();
    progress.line(sent(), peer_ == Peer::kReflect || peer_ == Peer::kEcho
                              ? fmt::format(", {} lost so far", back.lost_of(back.expected))
                              : "");
  }
  return progress.intervals();
}

bool Trial::transmit(std::uint16_t queue) {
  Lane& lane = lanes_[queue];
  if (lane.done.load(std::memory_order_relaxed)) return false;
  const std::uint64_t now = rte_rdtsc();
  if (lane.schedule.start == 0) {
    const double rate = load_.packets_per_second;
    lane.schedule = {now, rate == 0 ? 0 : cycles_per_second_ * lanes_.size() / rate};
    // A paced run may catch up after a stall. Latency must: those packets are the slow ones.
    const Duration grace = load_.measure_latency ? 10s : rate > 0 ? 250ms : 0ms;
    lane.deadline = load_.count != 0
                        ? UINT64_MAX
                        : now + static_cast<std::uint64_t>(cycles_per_second_ *
                                                           app::in_seconds(load_.time + grace));
  }
  const std::uint64_t due = std::min(lane.limit, lane.schedule.due_by(now));
  const std::uint64_t before = lane.sent.get();
  std::uint64_t total = before;
  // Several bursts share the reading of the clock, unless returning packets need their turn.
  for (int bursts = peer_ == Peer::kNone || peer_ == Peer::kRecv ? 16 : 1; bursts > 0; --bursts) {
    if (lane.waiting.empty()) {
      const std::span fresh{lane.burst.data(), std::min<std::size_t>(app::kBurst, due - total)};
      if (fresh.empty() || !lane.generator.make(fresh, lane.schedule)) break;
      lane.waiting = fresh;
    }
    const auto taken =
        rte_eth_tx_burst(port_.id(), queue, lane.waiting.data(), lane.waiting.size());
    total += taken;
    lane.waiting = lane.waiting.subspan(taken);
    if (!lane.waiting.empty()) break;
  }
  lane.finish = now;
  if (total != before) {
    lane.finish = rte_rdtsc();
    lane.busy_cycles += lane.finish - now;
    lane.sent = total;
  }
  if (total == lane.limit || now >= lane.deadline) lane.done = true;
  return total != before;
}

bool Trial::receive(std::uint16_t queue, bool take_answers) {
  std::array<rte_mbuf*, 2 * app::kBurst> packets;  // More than is sent, to catch up.
  const std::uint16_t count = rte_eth_rx_burst(port_.id(), queue, packets.data(), packets.size());
  if (count == 0) return false;
  const std::uint64_t now = rte_rdtsc();
  Lane& lane = lanes_[queue];
  for (rte_mbuf* const packet : std::span{packets.data(), count}) {
    const auto frame = app::IpFrame::parse(app::frame_of(packet));
    const auto probe = frame ? Probe::read(*frame) : std::nullopt;
    if (!probe || probe->run != id_) continue;
    const bool intact = frame->checksums_hold();
    if (probe->kind != Probe::Kind::kData) {
      if (intact && take_answers) take_answer(*probe, *frame);
    } else if (!intact) {
      lane.returned.count_corrupt();
    } else if (lane.returned.count(probe->flow, probe->sequence) && load_.measure_latency) {
      lane.latency.record(1e6 * (now - std::min(now, probe->stamp)) / cycles_per_second_);
    }
  }
  rte_pktmbuf_free_bulk(packets.data(), count);
  return true;
}

// Our own question comes back from a loop or from a plain UDP echo service.
void Trial::take_answer(const Probe& probe, const app::IpFrame& frame) {
  if (probe.kind != Probe::Kind::kReport) {
    peer_ = Peer::kEcho;
  } else if (const auto report = PeerReport::read(frame)) {
    report_ = *report;
    peer_ = report->reflects != 0 ? Peer::kReflect : Peer::kRecv;
  } else {
    return;
  }
  ++answers_;
}

void Trial::send_control(Probe::Kind kind) {
  std::array<std::uint8_t, Probe::kSize> payload{};
  Probe{.kind = kind, .run = id_, .sequence = sent().packets}.write(payload.data());
  if (port_.send_copy(0, app::make_udp_frame(config_.ends, kFirstSourcePort, kUdpPort, payload))) {
    ++control_packets_;
  }
}

// Asks once, and polls every queue until the answer.
bool Trial::ask(Probe::Kind kind, Duration patience) {
  const std::uint64_t before = answers_;
  send_control(kind);
  for (const Instant deadline = Clock::now() + patience;
       answers_ == before && Clock::now() < deadline;) {
    bool busy = false;
    for (std::size_t queue = 0; queue < lanes_.size(); ++queue) busy |= receive(queue, true);
    if (!busy) app::pause_for(idle_);
  }
  return answers_ != before;
}

// Waits for stragglers. A packet is lost only if the peer keeps answering without it, so a peer
// that is merely slow loses nothing. False if the peer has fallen silent.
bool Trial::settle() {
  constexpr int kQuietAnswers = 25;
  constexpr Duration kBetweenQuestions = 20ms;
  Instant last_answer = Clock::now();
  std::uint64_t arrived = 0;
  for (int quiet = 0; quiet < kQuietAnswers;) {
    const Instant next_question = Clock::now() + kBetweenQuestions;
    if (!ask(Probe::Kind::kQuery, 5 * kBetweenQuestions)) {
      if (Clock::now() - last_answer > (app::interrupted() ? 1s : config_.patience)) return false;
      continue;
    }
    last_answer = Clock::now();
    quiet = counts().arrived() == arrived ? quiet + 1 : 0;
    arrived = counts().arrived();
    if (arrived >= sent().packets && report_.received >= (peer_ == Peer::kEcho ? 0 : arrived))
      break;
    while (Clock::now() < next_question) {
      for (std::size_t queue = 0; queue < lanes_.size(); ++queue) receive(queue, false);
      app::pause_for(idle_);
    }
  }
  return true;
}

Volume Trial::sent() const {
  std::uint64_t packets = 0;
  for (const Lane& lane : lanes_) packets += lane.sent.get();
  return {packets, packets * load_.mix.mean_frame(),
          packets * load_.mix.mean_wire_bytes(line_, config_.ends.destination.is_multicast())};
}

// One way to 'recv', and there and back to any other peer.
Counts Trial::counts() const {
  if (peer_ == Peer::kRecv) {
    return {report_.received, 0, report_.reordered, report_.duplicated, report_.corrupt};
  }
  Counts total;
  for (const Lane& lane : lanes_) lane.returned.add_to(total);
  if (peer_ == Peer::kReflect) total.corrupt += report_.corrupt;  // It does not return those.
  return total;
}

Json Trial::describe(bool peer_answered) const {
  constexpr std::array kPeerNames{"none", "recv", "reflect", "echo"};
  const Volume volume = sent();
  const double rate = load_.packets_per_second;
  double seconds = rate > 0 ? volume.packets / rate : 0;  // The last packet's interval counts too.
  double busy_cycles = 0;
  LatencyHistogram latency;
  for (const Lane& lane : lanes_) {
    seconds = std::max(seconds, (lane.finish - lane.schedule.start) / cycles_per_second_);
    busy_cycles += lane.busy_cycles;
    latency.add(lane.latency);
  }
  Json result = Json::object({{"size", load_.mix.label},
                              {"mean_frame_bytes", load_.mix.mean_frame()},
                              {"flows", load_.flows},
                              {"peer", kPeerNames.at(static_cast<std::size_t>(peer_))},
                              {"offered_mpps", rate > 0 ? Json{rate / 1e6} : Json{}},
                              {"seconds", seconds},
                              {"sent", volume.packets},
                              {"control_packets", control_packets_}});
  result.merge(volume.describe(seconds, line_));
  result.set("cycles_per_packet", busy_cycles / volume.packets);
  for (const auto& [name, value] : counts().describe(volume.packets).members()) {
    result.set(name, peer_answered ? value : Json{});
  }
  result.set("received_mpps", peer_answered ? Json{counts().received / seconds / 1e6} : Json{});
  if (peer_answered && peer_ == Peer::kReflect) result.set("reached_peer", report_.received);
  if (load_.measure_latency) result.set("latency_us", latency.describe());
  return result;
}

}  // namespace

Sender::Sender(app::Port& port, const SenderConfig& config)
    : port_{port}, config_{config}, pool_{port.add_pool(2 * app::Port::kDescriptors)} {
  write_payloads(pool_);
}

Json Sender::run(const Load& load) const { return Trial{port_, config_, pool_, load}.run(); }

}  // namespace ibpmd::perf
