// DPDK's own software ports, under the same application loop as net_ib.
#include <fmt/core.h>
#include <rte_alarm.h>

#include <atomic>
#include <cstdlib>
#include <stdexcept>

#include "bench/ethdev_loop.hpp"
#include "bench/traffic.hpp"

namespace ibpmd::bench {
namespace {

// Room for a whole frame in one segment.
std::uint16_t room_for(const Workload& workload) {
  return workload.frame_size > RTE_MBUF_DEFAULT_DATAROOM ? 4096 : RTE_MBUF_DEFAULT_DATAROOM;
}

test::PoolOptions roomy_pool_for(const Workload& workload) {
  test::PoolOptions options = pool_for(workload);
  options.buffer_size = RTE_PKTMBUF_HEADROOM + room_for(workload);
  return options;
}

class Memif final : public Subject {
 public:
  explicit Memif(const Workload& workload)
      : workload_{workload},
        traffic_{workload},
        pool_{roomy_pool_for(workload)},
        peer_pool_{roomy_pool_for(workload)},
        port_{devargs("server"), "net_memif"},
        peer_{devargs("client"), "net_memif"} {
    port_.configure(pool_, port_for(workload));
    peer_.configure(peer_pool_, port_for(workload));
    port_.start();
    peer_.start();
    port_.wait_link();
    peer_.wait_link();
    peer_.poll();  // A client offers its receive buffers only when it polls.
  }

  // The interrupt thread disconnects one end when the other closes. Closing that end meanwhile
  // would free its memory twice, so wait for an alarm, which the same thread runs afterwards.
  ~Memif() override {
    peer_.close();
    (void)test::eventually([this] {
      rte_eth_link link{};
      return rte_eth_link_get_nowait(port_.id(), &link) != 0 || !link.link_status;
    });
    static std::atomic<bool> rung;
    rung = false;
    rte_eal_alarm_set(
        1, [](void*) { rung = true; }, nullptr);
    (void)test::eventually([] { return rung.load(); });
  }

  void load() override {
    traffic_.next_round();
    test::Frame frame(workload_.frame_size);
    for (unsigned index = 0; index < workload_.round; ++index) {
      std::ranges::copy(traffic_.packet(index), frame.begin() + RTE_ETHER_HDR_LEN);
      peer_.send(frame);
    }
  }

  void forward(unsigned packets) override { echo(port_.id(), packets, workload_.burst); }

  bool check() override {
    while (traffic_.missing() != 0) {
      const std::vector<test::Frame> burst = peer_.poll();
      if (burst.empty()) throw std::runtime_error{"net_memif lost packets"};
      for (const ByteView frame : burst) traffic_.came_back(frame.subspan(RTE_ETHER_HDR_LEN));
    }
    return true;
  }

 private:
  // Rings of 2^9 slots, as deep as the other subjects'.
  [[nodiscard]] std::string devargs(const char* role) const {
    return fmt::format("role={},rsize=9,bsize={},socket-abstract=no,socket={}/memif", role,
                       room_for(workload_), std::getenv("RUNTIME_DIRECTORY"));
  }

  Workload workload_;
  Traffic traffic_;
  test::Pool pool_;
  test::Pool peer_pool_;
  test::Port port_;
  test::Port peer_;
};

// It receives mbufs that nothing has written and frees what it is sent: only counts can be checked.
class Null final : public Subject {
 public:
  explicit Null(const Workload& workload)
      : workload_{workload},
        pool_{roomy_pool_for(workload)},
        port_{fmt::format("size={}", workload.frame_size), "net_null"} {
    port_.configure(pool_, port_for(workload));
    port_.start();
  }

  void load() override { expected_ += workload_.round; }
  void forward(unsigned packets) override { echo(port_.id(), packets, workload_.burst); }

  bool check() override {
    if (port_.stats().opackets != expected_) throw std::runtime_error{"net_null lost packets"};
    return true;
  }

 private:
  Workload workload_;
  test::Pool pool_;
  test::Port port_;
  std::uint64_t expected_ = 0;
};

}  // namespace

SubjectPtr net_memif(const Workload& workload) { return std::make_unique<Memif>(workload); }
SubjectPtr net_null(const Workload& workload) { return std::make_unique<Null>(workload); }

}  // namespace ibpmd::bench
