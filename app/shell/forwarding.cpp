#include "shell/forwarding.hpp"

#include "shell/echo.hpp"

namespace ibpmd::shell {
namespace {

Bytes make_tx_frame(const app::Port& port, const ForwardingConfig& config) {
  constexpr std::uint16_t kDiscardPort = 9;
  const app::Ip& to = config.tx_destination;
  const std::size_t headers = app::transport_offset(to.version) + app::kUdpHeaderSize;
  if (config.tx_frame_size > port.largest_frame()) {
    app::fail("port {} sends frames of up to {} bytes; lower 'set txpkts'", port.id(),
              port.largest_frame());
  }
  const app::Ip unowned = app::Ip::parse(to.version == 4 ? "198.18.0.1" : "2001:2::1", "");
  const app::Endpoints ends{port.mac(), app::default_mac_for(to),
                            port.source_for(to).value_or(unowned), to};
  return app::make_udp_frame(ends, kDiscardPort, kDiscardPort,
                             Bytes(config.tx_frame_size - headers));
}

}  // namespace

Forwarding::Forwarding(const std::deque<app::Port>& ports, const ForwardingConfig& config)
    : mode_{std::map<std::string, Mode>{{"io", Mode::kIo},
                                        {"macswap", Mode::kMacswap},
                                        {"rxonly", Mode::kRxOnly},
                                        {"txonly", Mode::kTxOnly},
                                        {"icmpecho", Mode::kIcmpEcho}}
                .at(config.mode)} {
  std::vector<const app::Port*> started;
  for (const app::Port& port : ports) {
    if (port.started()) started.push_back(&port);
  }
  if (started.empty()) app::fail("no port is started; use 'port start all'");
  const bool paired = mode_ == Mode::kIo || mode_ == Mode::kMacswap;
  for (std::size_t i = 0; i < started.size(); ++i) {
    const app::Port& port = *started[i];
    if (port.simulated()) idle_ = app::Idle::kNap;
    for (std::uint16_t queue = 0; queue < port.queues(); ++queue) {
      Stream& stream = streams_.emplace_back();
      stream.from = &port;
      stream.to = paired && (i ^ 1) < started.size() ? started[i ^ 1] : &port;
      stream.queue = queue;
      if (mode_ == Mode::kTxOnly) stream.tx_frame = make_tx_frame(port, config);
    }
  }
}

void Forwarding::resume() {
  for (Stream& stream : streams_) stream.addresses = stream.from->addresses();
  workers_.emplace(streams_.size(), idle_, [this](std::size_t index) {
    return mode_ == Mode::kTxOnly ? generate(streams_[index]) : forward(streams_[index], {});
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

bool Forwarding::forward(Stream& stream, const Tap& tap) const {
  app::Burst packets;
  const std::size_t count =
      rte_eth_rx_burst(stream.from->id(), stream.queue, packets.data(), packets.size());
  if (count == 0) return false;
  std::size_t leaving = 0;
  for (std::size_t i = 0; i < count; ++i) {
    const ByteSpan frame = app::frame_of(packets[i]);
    if (tap && tap(frame)) continue;
    if (process(stream, frame)) std::swap(packets[leaving++], packets[i]);
  }
  rte_pktmbuf_free_bulk(packets.data() + leaving, count - leaving);
  const std::uint16_t sent = stream.to->send(stream.queue, {packets.data(), leaving});
  stream.received += count;
  stream.sent += sent;
  stream.dropped += leaving - sent;
  return true;
}

bool Forwarding::process(const Stream& stream, ByteSpan frame) const {
  if (mode_ == Mode::kIo) return true;
  if (mode_ == Mode::kMacswap && frame.size() >= RTE_ETHER_HDR_LEN) {
    const auto source = frame.begin() + RTE_ETHER_ADDR_LEN;
    std::swap_ranges(frame.begin(), source, source);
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

bool Forwarding::generate(Stream& stream) const {
  app::Burst packets;
  std::size_t count = 0;
  while (count < packets.size() &&
         (packets[count] = stream.to->copy_of(stream.tx_frame)) != nullptr) {
    ++count;
  }
  const std::uint16_t sent = stream.to->send(stream.queue, {packets.data(), count});
  stream.sent += sent;
  stream.dropped += count - sent;
  return sent > 0;
}

app::Json Forwarding::describe_streams() const {
  auto rows = app::Json::array();
  for (std::size_t i = 0; i < streams_.size(); ++i) {
    const Stream& stream = streams_[i];
    rows.append(app::Json::object({{"rx_port", stream.from->id()},
                                   {"tx_port", stream.to->id()},
                                   {"queue", stream.queue},
                                   {"lcore", workers_ ? workers_->lcore_of(i) : app::Json{}},
                                   {"rx_packets", stream.received.get()},
                                   {"tx_packets", stream.sent.get()},
                                   {"tx_dropped", stream.dropped.get()}}));
  }
  return rows;
}

}  // namespace ibpmd::shell
