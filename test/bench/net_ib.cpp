// The subjects that are net_ib.
#include <fmt/core.h>
#include <malloc.h>
#include <rte_malloc.h>
#include <rte_pmd_ib.h>
#include <rte_service.h>

#include <algorithm>
#include <stdexcept>

#include "bench/ethdev_loop.hpp"
#include "bench/fabric_peer.hpp"

// In DPDK 22.11 this header has C linkage only if another has included it.
extern "C" {
#include <rte_vect.h>
}

namespace ibpmd::bench {
namespace {

test::PortOptions ib_port_for(const Workload& workload, std::uint16_t queues) {
  rte_vect_set_max_simd_bitwidth(workload.simd_bits);  // A port reads it when it starts.
  test::PortOptions options = port_for(workload);
  options.rx_queues = options.tx_queues = queues;
  options.conf.rxmode.mtu = std::max(RTE_ETHER_MTU + 0U, workload.frame_size - RTE_ETHER_HDR_LEN);
  // As testpmd, l2fwd and l3fwd do wherever it is offered.
  if (workload.fast_free) options.conf.txmode.offloads = RTE_ETH_TX_OFFLOAD_MBUF_FAST_FREE;
  if (queues > 1) {
    options.conf.rxmode.mq_mode = RTE_ETH_MQ_RX_RSS;
    options.conf.rx_adv_conf.rss_conf.rss_hf = RTE_ETH_RSS_IPV4 | RTE_ETH_RSS_NONFRAG_IPV4_UDP;
  }
  return options;
}

std::string ib_devargs(const char* more) {
  return fmt::format("dev={},ip={},{}", kSubjectDevice, kSubjectAddress, more);
}

UdAddress address_of(const test::Port& port) {
  rte_pmd_ib_info info{};
  require_verb(-rte_pmd_ib_get_info(port.id(), &info), "asking for the port's address");
  return {info.lid, info.qpn};
}

// Afterwards every neighbour has a route.
void acquaint(FabricPeer& peer, const test::Port& port, const FabricPeer::Work& run_subject) {
  peer.connect(address_of(port));
  peer.introduce_neighbours(run_subject);
  peer.greet(run_subject);
}

// A port and its peer. The devices run freely while it starts and stops.
class IbSubject : public Subject {
 protected:
  IbSubject(const Workload& workload, const char* devargs, std::uint16_t queues)
      : workload_{workload},
        peer_{workload},
        pool_{pool_for(workload)},
        port_{ib_devargs(devargs), pool_, ib_port_for(workload, queues)} {}

  bool check_with(const FabricPeer::Work& run_subject) {
    try {
      return peer_.check(run_subject);
    } catch (const std::runtime_error& error) {
      throw std::runtime_error{fmt::format("{}; {}", error.what(), port_.describe())};
    }
  }

  Workload workload_;
  FabricPeer peer_;
  test::Pool pool_;
  test::Port port_;
  PausedDevices paused_;
};

class InlinePoller : public IbSubject {
 public:
  InlinePoller(const Workload& workload, const char* devargs) : IbSubject{workload, devargs, 1} {
    acquaint(peer_, port_, [this] { forward(workload_.round); });
  }

  void load() override {
    peer_.load([this] { stay_awake(); });
  }
  void forward(unsigned packets) override { echo(port_.id(), packets, workload_.burst); }
  bool check() override {
    return check_with([this] { forward(workload_.round); });
  }

  // Where nobody polls for a while the MAD service does, and that would take work off the clock.
  void stay_awake() override {
    rte_mbuf* none = nullptr;
    rte_eth_rx_burst(port_.id(), 0, &none, 0);
  }
};

// Receives a round off the clock, so that only sending it back is timed.
class SendOnly final : public InlinePoller {
 public:
  explicit SendOnly(const Workload& workload)
      : InlinePoller{workload, "path=direct,poller=inline"} {}

  void load() override {
    InlinePoller::load();
    frames_.resize(workload_.round);
    frames_.resize(rte_eth_rx_burst(port_.id(), 0, frames_.data(), frames_.size()));
    for (rte_mbuf* frame : frames_) swap_macs(rte_pktmbuf_mtod(frame, void*));
    sent_ = 0;
  }

  void forward(unsigned packets) override {
    const std::size_t end = std::min<std::size_t>(sent_ + packets, frames_.size());
    while (sent_ < end) {
      const std::size_t burst = std::min<std::size_t>(workload_.burst, end - sent_);
      if (rte_eth_tx_burst(port_.id(), 0, &frames_[sent_], burst) != burst) {
        throw std::runtime_error{"the send queue is full"};
      }
      sent_ += burst;
    }
  }

  bool check() override {
    return check_with([this] { InlinePoller::forward(workload_.round); });
  }

 private:
  std::vector<rte_mbuf*> frames_;
  std::size_t sent_ = 0;
};

class Pipeline final : public IbSubject {
 public:
  enum class Timed { poller, queues };

  Pipeline(const Workload& workload, Timed timed)
      : IbSubject{workload, "path=direct,poller=service", kQueues}, timed_{timed} {
    if (rte_service_get_by_name((port_.name() + "_poller").c_str(), &poller_) != 0) {
      throw std::runtime_error{"the port has no poller service"};
    }
    rte_service_runstate_set(poller_, 1);
    acquaint(peer_, port_, [this] { run_both(); });
  }

  void load() override {
    run_poller(1);
    peer_.load();
    if (timed_ == Timed::queues) run_poller(workload_.round);
  }

  void forward(unsigned packets) override {
    if (timed_ == Timed::poller) {
      run_poller(packets);
    } else {
      run_queues();
    }
  }

  bool check() override {
    if (timed_ == Timed::poller) run_queues();
    return check_with([this] { run_both(); });
  }

 private:
  static constexpr std::uint16_t kQueues = 4;

  // Each turn takes at least a burst.
  void run_poller(unsigned packets) const {
    for (unsigned done = 0; done < packets; done += kBurst) {
      rte_service_run_iter_on_app_lcore(poller_, 0);
    }
  }

  void run_queues() {
    for (std::uint16_t queue = 0; queue < kQueues; ++queue) {
      while (echo_burst(port_.id(), queue, kBurst) == kBurst) {
      }
    }
  }

  void run_both() {
    run_poller(workload_.round);
    run_queues();
  }

  Timed timed_;
  std::uint32_t poller_ = 0;
};

// From DPDK's heap and from the C library's.
std::size_t allocated_bytes() {
  const struct mallinfo2 libc = mallinfo2();
  std::size_t bytes = libc.uordblks + libc.hblkhd;
  for (unsigned index = 0; index < rte_socket_count(); ++index) {
    rte_malloc_socket_stats heap{};
    rte_malloc_get_socket_stats(rte_socket_id_by_idx(index), &heap);
    bytes += heap.heap_allocsz_bytes;
  }
  return bytes;
}

}  // namespace

SubjectPtr net_ib_direct(const Workload& workload) {
  return std::make_unique<InlinePoller>(workload, "path=direct,poller=inline");
}

SubjectPtr net_ib_verbs(const Workload& workload) {
  return std::make_unique<InlinePoller>(workload, "path=verbs,poller=inline");
}

SubjectPtr net_ib_sending(const Workload& workload) { return std::make_unique<SendOnly>(workload); }

SubjectPtr poller_stage(const Workload& workload) {
  return std::make_unique<Pipeline>(workload, Pipeline::Timed::poller);
}

SubjectPtr queue_stage(const Workload& workload) {
  return std::make_unique<Pipeline>(workload, Pipeline::Timed::queues);
}

std::size_t net_ib_memory(unsigned neighbours) {
  const Workload workload{.neighbours = neighbours};
  FabricPeer peer{workload};
  const test::Pool pool{pool_for(workload)};
  const std::size_t before = allocated_bytes();

  const test::Port port{ib_devargs("path=direct"), pool, ib_port_for(workload, 1)};
  acquaint(peer, port, [&] { echo(port.id(), workload.round, kBurst); });
  const std::size_t after = allocated_bytes();

  std::vector<rte_pmd_ib_neighbour> known(neighbours);
  rte_pmd_ib_get_neighbours(port.id(), known.data(), known.size());
  if (!std::ranges::all_of(known, &rte_pmd_ib_neighbour::resolved)) {
    throw std::runtime_error{"the port did not keep every neighbour"};
  }
  return after - before;
}

}  // namespace ibpmd::bench
