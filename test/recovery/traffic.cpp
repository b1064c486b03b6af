#include "recovery/traffic.hpp"

namespace ibpmd::test {
namespace {

std::uint64_t fabric_drops() {
  std::uint64_t drops = 0;
  for (const ibpmd_sim_counters& counters : {counters_of(), counters_of(peer_device())}) {
#define IBPMD_ADD(name) drops += counters.name;
    IBPMD_SIM_DROPS(IBPMD_ADD)
#undef IBPMD_ADD
  }
  return drops;
}

}  // namespace

Traffic::Traffic(Port& port, const Pool& pool, Port& peer, const Pool& peer_pool)
    : outward_{port, pool, peer, kOutward},
      inward_{peer, peer_pool, port, kInward},
      fabric_drops_before_{fabric_drops()},
      application_{[this](const std::stop_token& stop) {
        Pool::admit_this_thread();
        run(stop, [this] {
          for (Direction* direction : {&outward_, &inward_}) {
            direction->send();
            direction->receive();
          }
        });
      }},
      statistics_{[this](const std::stop_token& stop) { run(stop, [this] { look(); }); }} {}

void Traffic::run(const std::stop_token& stop, const std::function<void()>& turn) {
  for (; !stop.stop_requested(); std::this_thread::sleep_for(500us)) {
    if (holding_) continue;
    const std::shared_lock lock{calls_};
    turn();
  }
}

std::unique_lock<std::shared_mutex> Traffic::hold() {
  holding_ = true;  // Readers would keep a writer out.
  std::unique_lock lock{calls_};
  holding_ = false;
  return lock;
}

void Traffic::look() const {
  const std::uint16_t id = outward_.from.id();
  EXPECT_LE(rte_eth_rx_queue_count(id, 0), PortOptions{}.rx_descriptors);
  EXPECT_GE(rte_eth_rx_descriptor_status(id, 0, 7), 0);
  EXPECT_GE(rte_eth_tx_descriptor_status(id, 0, 500), 0);
  EXPECT_LT(outward_.from.stats().opackets, std::uint64_t{1} << 40);
}

bool Traffic::flows() {
  const std::uint32_t out = outward_.next;
  const std::uint32_t in = inward_.next;
  return eventually([&] { return outward_.latest >= out && inward_.latest >= in; });
}

void Traffic::expect_all_accounted_for() {
  const auto no_calls = hold();
  std::int64_t missing = 0;
  const auto sent_or_counted = [&](Direction& way) {
    way.receive();
    const rte_eth_stats sender = way.from.stats();
    const rte_eth_stats receiver = way.to.stats();
    const std::uint64_t sent = sender.opackets - way.sent_before.opackets;
    missing += sent - way.arrived - (receiver.imissed - way.received_before.imissed) -
               (receiver.rx_nombuf - way.received_before.rx_nombuf);
    return way.accepted == sent + sender.oerrors - way.sent_before.oerrors;
  };
  EXPECT_TRUE(eventually([&] {
    missing = fabric_drops_before_ - fabric_drops();
    const bool out = sent_or_counted(outward_);
    return sent_or_counted(inward_) && out && missing <= 0;
  })) << missing
      << " are missing; accepted " << outward_.accepted << " and " << inward_.accepted << '\n'
      << outward_.from.describe() << '\n'
      << inward_.from.describe();
}

Traffic::Direction::~Direction() {
  for (rte_mbuf* mbuf : hoard) rte_pktmbuf_free(mbuf);
}

void Traffic::Direction::send() {
  for (const std::size_t size : {std::size_t{64}, kLongFrame}) {
    if (rte_mempool_avail_count(pool.get()) == 0) break;
    Flow one = flow;
    one.from_port += next % kFlows;
    hoard.push_back(pool.mbuf(udp_frame(one, next++, size)));
  }
  std::array<rte_mbuf*, 16> burst{};
  const std::size_t count = std::min(burst.size(), hoard.size());
  std::copy_n(hoard.begin(), count, burst.begin());
  const std::uint16_t taken = rte_eth_tx_burst(from.id(), 0, burst.data(), count);
  hoard.erase(hoard.begin(), hoard.begin() + taken);
  accepted += taken;
}

void Traffic::Direction::receive() {
  for (std::uint16_t queue = 0; queue < to.rx_queues(); ++queue) {
    for (const Frame& frame : to.poll(queue)) {
      if (!is_udp(frame)) continue;
      const std::optional<std::uint32_t> number = intact_sequence(frame);
      ASSERT_TRUE(number && *number < next) << "a corrupt packet arrived at " << flow.to;
      ASSERT_LT(std::exchange(latest_of_flow[*number % kFlows], *number), *number)
          << "it came twice, or out of order";
      latest = std::max<std::uint32_t>(latest, *number);
      ++arrived;
    }
  }
}

}  // namespace ibpmd::test
