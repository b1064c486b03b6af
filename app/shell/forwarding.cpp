#include "shell/forwarding.hpp"

#include <rte_cycles.h>

#include <numeric>

#include "shell/echo.hpp"

namespace ibpmd::shell {
namespace {

using LargestBurst = std::array<rte_mbuf*, ForwardingConfig::kLargestBurst>;

std::size_t frame_size(const ForwardingConfig& config) {
  return std::reduce(config.tx_segments.begin(), config.tx_segments.end());
}

Bytes make_tx_frame(const app::Port& port, const ForwardingConfig& config,
                    const rte_ether_addr& peer) {
  constexpr std::uint16_t kDiscardPort = 9;
  const app::Ip& to = config.tx_destination;
  const std::size_t headers = app::transport_offset(to.version) + app::kUdpHeaderSize;
  if (frame_size(config) > port.largest_frame()) {
    app::fail("port {} sends frames of up to {} bytes; lower 'set txpkts'", port.id(),
              port.largest_frame());
  }
  const app::Ip unowned = app::Ip::parse(to.version == 4 ? "198.18.0.1" : "2001:2::1", "");
  const app::Endpoints ends{port.mac(), to.is_multicast() ? app::default_mac_for(to) : peer,
                            port.source_for(to).value_or(unowned), to};
  return app::make_udp_frame(ends, kDiscardPort, kDiscardPort, Bytes(frame_size(config) - headers));
}

void swap_halves(ByteSpan pair) {
  const auto middle = pair.begin() + static_cast<std::ptrdiff_t>(pair.size() / 2);
  std::swap_ranges(pair.begin(), middle, middle);
}

// Leaves every checksum right, because each is a sum.
void swap_addresses_and_ports(ByteSpan frame) {
  const auto packet = app::IpFrame::parse(frame);
  if (!packet) return;
  const ByteSpan ip = frame.subspan(RTE_ETHER_HDR_LEN);
  swap_halves(packet->version() == 4 ? ip.subspan(12, 8) : ip.subspan(8, 32));
  if (packet->protocol() == IPPROTO_UDP || packet->protocol() == IPPROTO_TCP) {
    swap_halves(packet->message().first(4));
  }
}

void show_packets(const char* verb, const app::Port& port, std::uint16_t queue,
                  std::span<rte_mbuf*> packets) {
  for (rte_mbuf* packet : packets) {
    const ByteSpan frame = app::frame_of(packet);
    std::string headers;
    if (frame.size() >= RTE_ETHER_HDR_LEN) {
      headers = fmt::format(", {} > {}, type {:#06x}",
                            app::to_string(load<rte_ether_addr>(&frame[RTE_ETHER_ADDR_LEN])),
                            app::to_string(load<rte_ether_addr>(frame.data())),
                            load_be<std::uint16_t>(&frame[12]));
    }
    if (const auto ip = app::IpFrame::parse(frame)) {
      headers += fmt::format(", {} > {}, protocol {}", to_string(ip->endpoints().source),
                             to_string(ip->endpoints().destination), ip->protocol());
    }
    std::printf("port %u queue %u %s %u bytes in %u segment(s)%s\n", port.id(), queue, verb,
                packet->pkt_len, packet->nb_segs, headers.c_str());
  }
}

}  // namespace

void ForwardingConfig::set_mode(const std::string& name) {
  const app::Words modes = app::split(kModes, "|");
  if (std::ranges::count(modes, name) == 0) {
    app::fail("the forwarding modes are {}; for '{}' try dpdk-testpmd, which runs on net_ib too",
              app::join(modes, ", "), app::excerpt(name));
  }
  mode = name;
}

void ForwardingConfig::set_cores(unsigned count) {
  const unsigned most = std::max(rte_lcore_count(), 2U) - 1;
  if (count > most) {
    app::fail("{} core(s) can forward, not {}; give EAL more lcores, such as -l 0-{}", most, count,
              count);
  }
  cores = count;
}

Forwarding::Forwarding(const std::list<app::Port>& ports, const ForwardingConfig& config)
    : config_{config},
      mode_{std::map<std::string, Mode>{{"io", Mode::kIo},
                                        {"mac", Mode::kMac},
                                        {"macswap", Mode::kMacswap},
                                        {"5tswap", Mode::kFiveTupleSwap},
                                        {"rxonly", Mode::kRxOnly},
                                        {"txonly", Mode::kTxOnly},
                                        {"icmpecho", Mode::kIcmpEcho}}
                .at(config.mode)} {
  std::vector<const app::Port*> started;
  for (const app::Port& port : ports) {
    if (port.started()) started.push_back(&port);
  }
  if (started.empty()) app::fail("no port is started; use 'port start all'");
  const bool paired = mode_ <= Mode::kFiveTupleSwap;
  for (std::size_t i = 0; i < started.size(); ++i) {
    const app::Port& from = *started[i];
    const app::Port& to = paired && (i ^ 1) < started.size() ? *started[i ^ 1] : from;
    if (from.simulated()) idle_ = app::Idle::kNap;
    const std::uint16_t rx_queues = from.config().rx_queues, tx_queues = to.config().tx_queues;
    const std::uint16_t count = mode_ == Mode::kTxOnly   ? tx_queues
                                : mode_ == Mode::kRxOnly ? rx_queues
                                                         : std::min(rx_queues, tx_queues);
    const auto peer = config.peers.find(to.id());
    for (std::uint16_t queue = 0; queue < count; ++queue) {
      Stream& stream = streams_.emplace_back();
      stream.from = &from;
      stream.to = &to;
      stream.queue = queue;
      for (unsigned rx = queue; rx < rx_queues; rx += count) stream.rx_queues.push_back(rx);
      stream.peer = peer != config.peers.end() ? peer->second : app::default_mac_for({});
      if (mode_ == Mode::kTxOnly) stream.tx_frame = make_tx_frame(to, config, stream.peer);
    }
  }
}

std::size_t Forwarding::jobs() const {
  return config_.cores == 0 ? streams_.size()
                            : std::min<std::size_t>(config_.cores, streams_.size());
}

void Forwarding::resume() {
  for (Stream& stream : streams_) stream.addresses = stream.from->addresses();
  workers_.emplace(jobs(), idle_, [this, stride = jobs()](std::size_t job) {
    bool busy = false;
    for (std::size_t i = job; i < streams_.size(); i += stride) {
      busy |= mode_ == Mode::kTxOnly ? generate(streams_[i]) : forward(streams_[i], {});
    }
    return busy;
  });
}

bool Forwarding::poll(const Tap& tap) {
  bool busy = false;
  for (Stream& stream : streams_) {
    busy |= forward(stream, tap);
    if (mode_ == Mode::kTxOnly) busy |= generate(stream);
  }
  return busy;
}

void Forwarding::send_first(unsigned bursts) {
  for (Stream& stream : streams_) {
    if (bursts == 0 || stream.queue >= stream.to->config().tx_queues) continue;
    stream.tx_frame = make_tx_frame(*stream.to, config_, stream.peer);
    for (unsigned burst = 0; burst < bursts; ++burst) generate(stream);
  }
}

void Forwarding::clear_counts() {
  for (Stream& stream : streams_) {
    for (app::Counter* counter : {&stream.received, &stream.sent, &stream.dropped}) *counter = 0;
  }
}

bool Forwarding::forward(Stream& stream, const Tap& tap) const {
  bool busy = false;
  for (const std::uint16_t queue : stream.rx_queues) busy |= forward_burst(stream, queue, tap);
  return busy;
}

bool Forwarding::forward_burst(Stream& stream, std::uint16_t rx_queue, const Tap& tap) const {
  LargestBurst packets;
  const std::size_t count =
      rte_eth_rx_burst(stream.from->id(), rx_queue, packets.data(), config_.burst);
  if (count == 0) return false;
  if ((config_.verbose & 1) != 0)
    show_packets("received", *stream.from, rx_queue, {packets.data(), count});
  std::size_t leaving = 0;
  for (std::size_t i = 0; i < count; ++i) {
    const ByteSpan frame = app::frame_of(packets[i]);
    if (tap && tap(frame)) continue;
    if (process(stream, frame)) std::swap(packets[leaving++], packets[i]);
  }
  rte_pktmbuf_free_bulk(packets.data() + leaving, count - leaving);
  stream.received += count;
  send(stream, {packets.data(), leaving});
  return true;
}

bool Forwarding::process(const Stream& stream, ByteSpan frame) const {
  if (mode_ == Mode::kIo) return true;
  if (frame.size() < RTE_ETHER_HDR_LEN) return false;
  if (mode_ == Mode::kMac) {
    store(frame.data(), stream.peer);
    store(&frame[RTE_ETHER_ADDR_LEN], stream.to->mac());
    return true;
  }
  if (mode_ == Mode::kMacswap || mode_ == Mode::kFiveTupleSwap) {
    swap_halves(frame.first(2 * RTE_ETHER_ADDR_LEN));
    if (mode_ == Mode::kFiveTupleSwap) swap_addresses_and_ports(frame);
    return true;
  }
  if (mode_ != Mode::kIcmpEcho) return false;
  const bool answers_all = stream.addresses.empty();
  const auto packet = app::IpFrame::parse(frame);
  if (!packet) return answers_all && answer_arp(frame, stream.from->mac());
  const app::Ip asked = packet->endpoints().destination;
  const bool ours =
      answers_all ? !asked.is_multicast() : std::ranges::count(stream.addresses, asked) > 0;
  return ours && answer_echo(*packet, stream.from->mac());
}

rte_mbuf* Forwarding::make_packet(const Stream& stream) const {
  rte_mbuf* packet = nullptr;
  ByteView rest = stream.tx_frame;
  for (const std::size_t size : config_.tx_segments) {
    rte_mbuf* const segment = stream.to->copy_of(rest.first(size));
    rest = rest.subspan(size);
    if (segment == nullptr) {
      rte_pktmbuf_free(packet);
      return nullptr;
    }
    if (packet == nullptr) {
      packet = segment;
    } else {
      rte_pktmbuf_chain(packet, segment);
    }
  }
  return packet;
}

bool Forwarding::generate(Stream& stream) const {
  LargestBurst packets;
  std::size_t count = 0;
  while (count < config_.burst && (packets[count] = make_packet(stream)) != nullptr) ++count;
  return send(stream, {packets.data(), count}) > 0;
}

std::size_t Forwarding::send(Stream& stream, std::span<rte_mbuf*> packets) const {
  constexpr unsigned kRetries = 64;  // A microsecond apart, as in testpmd.
  if ((config_.verbose & 2) != 0) show_packets("sends", *stream.to, stream.queue, packets);
  std::size_t sent = 0;
  for (unsigned retry = 0; config_.retry && retry < kRetries && sent < packets.size(); ++retry) {
    sent += rte_eth_tx_burst(stream.to->id(), stream.queue, &packets[sent], packets.size() - sent);
    if (sent < packets.size()) rte_delay_us(1);
  }
  sent += stream.to->send(stream.queue, packets.subspan(sent));
  stream.sent += sent;
  stream.dropped += packets.size() - sent;
  return sent;
}

app::Json Forwarding::describe_streams() const {
  auto rows = app::Json::array();
  for (std::size_t i = 0; i < streams_.size(); ++i) {
    const Stream& stream = streams_[i];
    rows.append(
        app::Json::object({{"rx_port", stream.from->id()},
                           {"tx_port", stream.to->id()},
                           {"queue", stream.queue},
                           {"lcore", workers_ ? workers_->lcore_of(i % jobs()) : app::Json{}},
                           {"rx_packets", stream.received.get()},
                           {"tx_packets", stream.sent.get()},
                           {"tx_dropped", stream.dropped.get()}}));
  }
  return rows;
}

}  // namespace ibpmd::shell
