// The subjects that are net_ib.
#include <fmt/core.h>
#include <malloc.h>
#include <rte_flow.h>
#include <rte_malloc.h>
#include <rte_pmd_ib.h>
#include <rte_service.h>

#include <algorithm>
#include <fstream>
#include <stdexcept>

#include "bench/ethdev_loop.hpp"
#include "bench/fabric_peer.hpp"
#include "checksum.hpp"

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
  if (workload.checksums) {
    options.conf.rxmode.offloads |= RTE_ETH_RX_OFFLOAD_CHECKSUM;
    options.conf.txmode.offloads |= RTE_ETH_TX_OFFLOAD_IPV4_CKSUM | RTE_ETH_TX_OFFLOAD_UDP_CKSUM;
  }
  if (queues > 1) {
    options.conf.rxmode.mq_mode = RTE_ETH_MQ_RX_RSS;
    options.conf.rx_adv_conf.rss_conf.rss_hf = RTE_ETH_RSS_IPV4 | RTE_ETH_RSS_NONFRAG_IPV4_UDP;
  }
  return options;
}

std::string ib_devargs(const char* more) {
  return fmt::format("dev={},ip={},ip={}/64,{}", kSubjectDevice, kSubjectAddress, kSubjectIpv6,
                     more);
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

// One for each flow. The port is isolated, so a packet that matched none would be missed.
void add_rules(const test::Port& port, unsigned count) {
  rte_flow_attr attributes{};
  attributes.ingress = 1;
  rte_flow_item_ipv4 ip{};
  rte_flow_item_udp udp{};
  ip.hdr.src_addr = big_endian(kSubjectIp + 1);
  ip.hdr.dst_addr = big_endian(kSubjectIp);
  udp.hdr.dst_port = big_endian<std::uint16_t>(9);
  const rte_flow_action_queue queue{0};
  const std::array<rte_flow_item, 3> pattern{{{RTE_FLOW_ITEM_TYPE_IPV4, &ip, nullptr, nullptr},
                                              {RTE_FLOW_ITEM_TYPE_UDP, &udp, nullptr, nullptr},
                                              {}}};
  const std::array<rte_flow_action, 2> actions{{{RTE_FLOW_ACTION_TYPE_QUEUE, &queue}, {}}};
  for (unsigned flow = 0; flow < count; ++flow) {
    udp.hdr.src_port = big_endian<std::uint16_t>(1024 + flow);
    if (rte_flow_create(port.id(), &attributes, pattern.data(), actions.data(), nullptr) ==
        nullptr) {
      throw std::runtime_error{"a rule was refused"};
    }
  }
  require_verb(-rte_flow_isolate(port.id(), 1, nullptr), "isolating the port");
}

std::uint32_t poller_of(const test::Port& port) {
  std::uint32_t service = 0;
  if (rte_service_get_by_name((port.name() + "_poller").c_str(), &service) != 0) {
    throw std::runtime_error{"the port has no poller service"};
  }
  rte_service_runstate_set(service, 1);
  return service;
}

void drain(const test::Port& port, std::uint16_t queue) {
  while (echo_burst(port.id(), queue, kBurst) == kBurst) {
  }
}

// A port and its peer. The devices run freely while it starts and stops.
class IbSubject : public Subject {
 protected:
  IbSubject(const Workload& workload, const char* devargs, std::uint16_t queues)
      : workload_{workload},
        peer_{workload},
        pool_{pool_for(workload, queues)},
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
    if (workload.rules != 0) add_rules(port_, workload.rules);
  }

  void load() override {
    peer_.load([this] { stay_awake(); });
  }
  void forward(unsigned packets) override {
    workload_.checksums ? echo<true>(port_.id(), packets, workload_.burst)
                        : echo(port_.id(), packets, workload_.burst);
  }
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
      : IbSubject{workload, "path=direct,poller=service,rx_qps=1", kQueues}, timed_{timed} {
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
    for (std::uint16_t queue = 0; queue < kQueues; ++queue) drain(port_, queue);
  }

  void run_both() {
    run_poller(workload_.round);
    run_queues();
  }

  Timed timed_;
  std::uint32_t poller_ = poller_of(port_);
};

// Two queues on one core or on two, or one queue with its poller on the other core.
class Queues final : public IbSubject {
 public:
  Queues(const Workload& workload, std::uint16_t count)
      : IbSubject{workload, count == 1 ? "path=direct,poller=service" : "path=direct,poller=inline",
                  count},
        count_{count} {
    acquaint(peer_, port_, [this] { run_all(); });
    if (workload.two_cores) other_.emplace();
  }

  void load() override { peer_.load(); }

  void forward(unsigned packets) override {
    if (!other_) return run_all();
    for (Tally& tally : done_) tally.packets = 0;
    if (count_ == 1) {
      other_->run([&] { until_done(packets, 1, [this] { return run_poller(), 0U; }); },
                  [&] { run_queue(packets, 0); });
    } else if (workload_.steers) {
      other_->run([this] { drain(port_, 1); }, [this] { drain(port_, 0); });
    } else {
      other_->run([&] { run_queue(packets, 1); }, [&] { run_queue(packets, 0); });
    }
  }

  bool check() override {
    return check_with([this] { run_all(); });
  }

 private:
  struct alignas(RTE_CACHE_LINE_SIZE) Tally {
    std::atomic<unsigned> packets{0};
  };

  void run_poller() const { rte_service_run_iter_on_app_lcore(poller_, 0); }

  void run_all() {
    for (unsigned done = 0; count_ == 1 && done < workload_.round; done += kBurst) run_poller();
    for (std::uint16_t queue = 0; queue < count_; ++queue) drain(port_, queue);
  }

  void run_queue(unsigned packets, std::uint16_t queue) {
    until_done(packets, queue, [&] { return echo_burst(port_.id(), queue, kBurst); });
  }

  void until_done(unsigned packets, unsigned own, const auto& turn) {
    constexpr unsigned kMostIdleTurns = 20'000;
    for (unsigned idle = 0, done = 0; idle < kMostIdleTurns;) {
      if (const unsigned count = turn()) {
        done_[own].packets.store(done += count, std::memory_order_relaxed);
      } else if (++idle, done + done_[1 - own].packets.load(std::memory_order_relaxed) >= packets) {
        return;
      }
    }
  }

  std::uint16_t count_;
  std::uint32_t poller_ = poller_of(port_);
  std::array<Tally, 2> done_;
  std::optional<OtherCore> other_;
};

// TCP packets of 64 KiB, each in a chain of default mbufs.
class LargePackets {
 public:
  static constexpr unsigned kSegments = 32;
  static constexpr unsigned kHeaders =
      RTE_ETHER_HDR_LEN + sizeof(rte_ipv4_hdr) + sizeof(rte_tcp_hdr);
  static constexpr unsigned kSegmentSize = 2044 + RTE_ETHER_HDR_LEN - kHeaders;

  LargePackets()
      : frame_{test::udp_frame({"10.0.0.1", "10.0.0.2"}, 0, kHeaders + kSegments * kSegmentSize)} {
    frame_[RTE_ETHER_HDR_LEN + offsetof(rte_ipv4_hdr, next_proto_id)] = IPPROTO_TCP;
    rte_tcp_hdr tcp{};
    tcp.data_off = sizeof tcp << 2;
    tcp.tcp_flags = RTE_TCP_ACK_FLAG;
    store(&frame_[kHeaders - sizeof tcp], tcp);
  }

  std::vector<rte_mbuf*> make(const test::Pool& pool, unsigned segments) const {
    std::vector<rte_mbuf*> chains(segments / kSegments);
    for (rte_mbuf*& chain : chains) {
      chain = pool.mbuf(frame_);
      chain->ol_flags = RTE_MBUF_F_TX_IPV4 | RTE_MBUF_F_TX_IP_CKSUM | RTE_MBUF_F_TX_TCP_SEG;
      chain->tx_offload = rte_mbuf_tx_offload(RTE_ETHER_HDR_LEN, sizeof(rte_ipv4_hdr),
                                              sizeof(rte_tcp_hdr), kSegmentSize, 0, 0, 0);
    }
    return chains;
  }

  void check(ByteView segment) const {
    const auto ip = load<rte_ipv4_hdr>(segment.data());
    const ByteView tcp = segment.subspan(sizeof ip);
    const std::size_t offset =
        kHeaders + load_be<std::uint32_t>(&tcp[offsetof(rte_tcp_hdr, sent_seq)]);
    if (rte_ipv4_udptcp_cksum_verify(&ip, tcp.data()) != 0 ||
        offset + kSegmentSize > frame_.size() ||
        !std::ranges::equal(tcp.subspan(sizeof(rte_tcp_hdr)),
                            ByteView{frame_}.subspan(offset, kSegmentSize))) {
      throw std::runtime_error{"a segment is damaged"};
    }
  }

 private:
  test::Frame frame_;
};

class Segmenting final : public Subject {
 public:
  explicit Segmenting(const Workload& workload)
      : workload_{workload},
        peer_{workload},
        pool_{pool_for(workload)},
        port_{ib_devargs("path=direct"), pool_, options()} {
    acquaint(peer_, port_, [this] { echo(port_.id(), workload_.round, kBurst); });
  }

  void load() override { chains_ = packets_.make(pool_, workload_.round); }
  void forward(unsigned) override {
    sent_ = rte_eth_tx_burst(port_.id(), 0, chains_.data(), chains_.size());
  }

  bool check() override {
    unsigned arrived = 0;
    const auto all_came = [&] {
      peer_.collect([&](ByteView segment) { packets_.check(segment), ++arrived; });
      return arrived == workload_.round;
    };
    if (all_came()) return true;
    const bool whole = test::eventually([&] {
      sent_ += rte_eth_tx_burst(port_.id(), 0, chains_.data() + sent_, chains_.size() - sent_);
      return all_came();
    });
    if (!whole) throw std::runtime_error{"segments were lost; " + port_.describe()};
    return false;
  }

 private:
  [[nodiscard]] test::PortOptions options() const {
    test::PortOptions all = ib_port_for(workload_, 1);
    all.conf.txmode.offloads |=
        RTE_ETH_TX_OFFLOAD_IPV4_CKSUM | RTE_ETH_TX_OFFLOAD_TCP_TSO | RTE_ETH_TX_OFFLOAD_MULTI_SEGS;
    return all;
  }

  Workload workload_;
  LargePackets packets_;
  FabricPeer peer_;
  test::Pool pool_;
  test::Port port_;
  PausedDevices paused_;
  std::vector<rte_mbuf*> chains_;
  std::size_t sent_ = 0;
};

// With the driver's own routine and vector instructions. That is faster than DPDK's.
class Summing final : public Subject {
 public:
  explicit Summing(const Workload& workload) : workload_{workload}, pool_{pool_for(workload)} {}

  void load() override { chains_ = packets_.make(pool_, workload_.round); }
  void forward(unsigned) override {
    sum_ = driver::with_simd(simd_, [this](auto level) {
      std::uint64_t sum = 0;
      for (const rte_mbuf* mbuf : chains_) {
        for (; mbuf != nullptr; mbuf = mbuf->next) {
          sum += driver::ones_complement::sum_of<level>(rte_pktmbuf_mtod(mbuf, const std::uint8_t*),
                                                        mbuf->data_len);
        }
      }
      return sum;
    });
  }
  bool check() override {
    rte_pktmbuf_free_bulk(chains_.data(), chains_.size());
    if (sum_ != first_sum_.value_or(sum_))
      throw std::runtime_error{"the same bytes gave another sum"};
    first_sum_ = sum_;
    return true;
  }

 private:
  Workload workload_;
  LargePackets packets_;
  test::Pool pool_;
  std::vector<rte_mbuf*> chains_;
  const driver::Simd simd_ = driver::choose_simd();
  std::uint64_t sum_ = 0;
  std::optional<std::uint64_t> first_sum_;
};

constexpr std::uint16_t kSpreadQps = 8;

Spread spread_at(const test::Port& port) {
  double busiest = 0;
  double all = 0;
  for (unsigned qp = 0; qp < kSpreadQps; ++qp) {
    const double packets = port.xstat(fmt::format("rx_qp{}_packets", qp));
    busiest = std::max(busiest, packets);
    all += packets;
  }
  return {busiest * kSpreadQps / all, port.xstat("rx_crossed") / all};
}

// What the process has touched of the C library's heap and of mappings of its own, such as the
// route tables; and what is allocated in DPDK's heap.
std::size_t used_bytes() {
  malloc_trim(0);
  std::size_t bytes = 0;
  std::ifstream status{"/proc/self/status"};
  for (std::string word; status >> word && word != "RssAnon:";) {
  }
  status >> bytes;
  bytes *= 1024;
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

SubjectPtr net_ib_two_queues(const Workload& workload) {
  return std::make_unique<Queues>(workload, 2);
}

SubjectPtr net_ib_with_poller(const Workload& workload) {
  return std::make_unique<Queues>(workload, 1);
}

SubjectPtr net_ib_tso(const Workload& workload) { return std::make_unique<Segmenting>(workload); }

SubjectPtr checksum_only(const Workload& workload) { return std::make_unique<Summing>(workload); }

Spread spread_of_steered_flows(unsigned flows) {
  const test::Pool pool{pool_for({}, kSpreadQps)};
  test::Port receiver{ib_devargs("path=direct"), pool, ib_port_for({}, kSpreadQps)};
  test::Port sender{fmt::format("dev={},ip=10.0.0.2/16", kPeerDevice), pool};
  rte_eth_xstats_reset(receiver.id());
  for (test::Flow flow{.from = "10.0.0.2", .to = "10.0.0.1", .from_port = 1024};
       flow.from_port < 1024 + flows; ++flow.from_port) {
    sender.send(test::udp_frames(flow, 4));
    std::ptrdiff_t arrived = 0;
    const bool whole = test::eventually([&] {
      for (std::uint16_t queue = 0; queue < kSpreadQps; ++queue)
        arrived += std::ranges::count_if(receiver.poll(queue), test::is_udp);
      return arrived == 4;
    });
    if (!whole) throw std::runtime_error{"packets were lost; " + receiver.describe()};
  }
  return spread_at(receiver);
}

Spread spread_of_pinned_peers(unsigned peers) {
  const Workload workload{.neighbours = peers};
  FabricPeer peer{workload};
  const test::Pool pool{pool_for(workload, kSpreadQps)};
  const test::Port port{ib_devargs("path=direct"), pool, ib_port_for(workload, kSpreadQps)};
  const auto run = [&] {
    for (std::uint16_t queue = 0; queue < kSpreadQps; ++queue) drain(port, queue);
  };
  acquaint(peer, port, run);
  rte_eth_xstats_reset(port.id());
  for (unsigned done = 0; done < 16 * peers; done += workload.round) {
    peer.load();
    peer.check(run);
  }
  return spread_at(port);
}

std::size_t net_ib_memory(unsigned neighbours) {
  const Workload workload{.neighbours = neighbours};
  FabricPeer peer{workload};
  const test::Pool pool{pool_for(workload)};
  const std::size_t before = used_bytes();

  const test::Port port{ib_devargs("path=direct"), pool, ib_port_for(workload, 1)};
  acquaint(peer, port, [&] { echo(port.id(), workload.round, kBurst); });
  const std::size_t after = used_bytes();

  std::vector<rte_pmd_ib_neighbour> known(neighbours);
  rte_pmd_ib_get_neighbours(port.id(), known.data(), known.size());
  if (!std::ranges::all_of(known, &rte_pmd_ib_neighbour::resolved)) {
    throw std::runtime_error{"the port did not keep every neighbour"};
  }
  return after - before;
}

}  // namespace ibpmd::bench
