// What a simulator cannot tell: how fast the adapter is with more QPs, and with each choice.
#include "common/program.hpp"
#include "common/workers.hpp"
#include "perf/selftest/test_port.hpp"

namespace ibpmd::perf {
namespace {

using namespace std::chrono_literals;

struct RateTrial {
  std::string name;
  std::uint16_t qps;
  std::size_t frame_size;
  std::string argument{};
};

// Floods one port from another, each with `qps` queues.
class Flood {
 public:
  Flood(const Settings& settings, const Adapter& adapter, const RateTrial& trial)
      : devices_{{{adapter, 0, trial.argument}, {adapter, 1, trial.argument}}},
        sender_{
            devices_[0].port_id(),
            {.rx_queues = 1, .tx_queues = trial.qps, .rx_descriptors = 64, .tx_descriptors = 256}},
        receiver_{
            devices_[1].port_id(),
            {.rx_queues = trial.qps, .tx_queues = 1, .rx_descriptors = 512, .tx_descriptors = 64}},
        received_(trial.qps) {
    sender_.require_link(settings.patience);
    receiver_.require_link(settings.patience);
    const app::Endpoints ends = endpoints(sender_, adapter, 0, test_address(adapter, 1));
    const Bytes payload(trial.frame_size - app::transport_offset(4) - app::kUdpHeaderSize);
    for (unsigned flow = 0; flow < kFlows; ++flow)
      frames_.push_back(app::make_udp_frame(ends, 1024 + flow, 9, payload));
  }

  // Packets received in a second.
  double measure(Duration time, Duration patience) {
    const app::Workers workers{
        2 * received_.size(), sender_.simulated() ? app::Idle::kNap : app::Idle::kSpin,
        [this](std::size_t job) { return job % 2 == 0 ? send(job / 2) : receive(job / 2); }};
    if (!app::wait_until([&] { return total() > kFlows; }, Clock::now() + patience))
      app::fail("nothing arrives");
    const std::uint64_t before = total();
    const Instant start = Clock::now();
    app::wait_until([] { return false; }, start + time);
    return static_cast<double>(total() - before) / app::in_seconds(Clock::now() - start);
  }

  [[nodiscard]] rte_pmd_ib_info choices() const { return receiver_.ib().value(); }

 private:
  static constexpr unsigned kFlows = 1024;

  struct alignas(RTE_CACHE_LINE_SIZE) Queue {
    app::Counter packets;
    alignas(RTE_CACHE_LINE_SIZE) unsigned next_flow = 0;
  };

  bool send(std::uint16_t queue) {
    app::Burst burst{};
    std::size_t count = 0;
    while (count < burst.size() && (burst[count] = sender_.copy_of(
                                        frames_[received_[queue].next_flow++ % kFlows])) != nullptr)
      ++count;
    return sender_.send(queue, {burst.data(), count}) != 0;
  }

  bool receive(std::uint16_t queue) {
    app::Burst burst{};
    const std::uint16_t count = rte_eth_rx_burst(receiver_.id(), queue, burst.data(), burst.size());
    rte_pktmbuf_free_bulk(burst.data(), count);
    received_[queue].packets += count;
    return count != 0;
  }

  [[nodiscard]] std::uint64_t total() const {
    std::uint64_t sum = 0;
    for (const Queue& queue : received_) sum += queue.packets.get();
    return sum;
  }

  std::array<TestDevice, 2> devices_;
  app::Port sender_;
  app::Port receiver_;
  std::vector<Queue> received_;
  std::vector<Bytes> frames_;
};

}  // namespace

void measure_rates(const Settings& settings, const Adapter& adapter, Findings& findings) {
  std::vector<RateTrial> trials{{"1 QP", 1, 64},
                                {"2 QPs", 2, 64},
                                {"4 QPs", 4, 64},
                                {"8 QPs", 8, 64},
                                {"the defaults", 4, 512}};
  for (const char* argument : {"compact_av=0", "one_pointer=0", "relaxed_ordering=0"}) {
    trials.push_back({argument, 4, 512, argument});
  }
  const Duration time = settings.time.value_or(1s);
  for (const RateTrial& trial : trials) {
    const auto measure = [&] {
      std::optional<Flood> flood;
      try {
        flood.emplace(settings, adapter, trial);
      } catch (const std::runtime_error& failure) {
        if (trial.argument.empty()) throw;
        return Finding{kNote, fmt::format("the adapter does not work so: {}", failure.what())};
      }
      const double rate = flood->measure(time, settings.patience);
      const rte_pmd_ib_info choices = flood->choices();
      return Finding{kNote,
                     fmt::format("{} of {} bytes on {} QP(s), with the {} address vector and {}",
                                 app::with_prefix(rate, "pps"), trial.frame_size, choices.rx_qps,
                                 choices.compact_av != 0 ? "compact" : "long",
                                 choices.one_pointer != 0 ? "one pointer" : "two pointers")};
    };
    findings.check("rate, " + trial.name, measure, time);
  }
}

}  // namespace ibpmd::perf
