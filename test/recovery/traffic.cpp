#include "recovery/traffic.hpp"

namespace ibpmd::test {

Traffic::Traffic(Port& port, const Pool& pool, Port& peer, const Pool& peer_pool)
    : outward_{port, pool, peer, kOutward},
      inward_{peer, peer_pool, port, kInward},
      thread_{[this](const std::stop_token& stop) {
        for (; !stop.stop_requested(); std::this_thread::sleep_for(500us)) {
          const auto lock = hold();
          outward_.pump();
          inward_.pump();
        }
      }} {}

bool Traffic::flows() {
  const std::uint32_t out = outward_.next;
  const std::uint32_t in = inward_.next;
  return eventually([&] { return outward_.latest >= out && inward_.latest >= in; });
}

void Traffic::Direction::pump() {
  std::array<rte_mbuf*, 2> burst{pool.mbuf(udp_frame(flow, next++)),
                                 pool.mbuf(udp_frame(flow, next++, kLongFrame))};
  const std::uint16_t taken = rte_eth_tx_burst(from.id(), 0, burst.data(), burst.size());
  rte_pktmbuf_free_bulk(burst.data() + taken, burst.size() - taken);

  for (const Frame& frame : to.poll()) {
    if (!is_udp(frame)) continue;
    const std::optional<std::uint32_t> number = intact_sequence(frame);
    ASSERT_TRUE(number && *number < next) << "a corrupt packet arrived at " << flow.to;
    ASSERT_NE(std::exchange(seen[*number % seen.size()], *number), *number) << "it came twice";
    latest = std::max<std::uint32_t>(latest, *number);
    ++arrived;
  }
}

}  // namespace ibpmd::test
