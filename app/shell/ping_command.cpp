#include <rte_random.h>

#include <numeric>

#include "common/program.hpp"
#include "shell/echo.hpp"
#include "shell/session.hpp"
#include "shell/silence.hpp"

namespace ibpmd::shell {
namespace {

// Lends the queues to the main thread. Forwarding that was running goes on there meanwhile.
class BorrowedQueues {
 public:
  explicit BorrowedQueues(Session& session) : session_{session} {
    if (session.forwarding) {
      session.forwarding->pause();
    } else {
      own_.emplace(session.ports, ForwardingConfig{.mode = "rxonly"});
    }
  }
  BorrowedQueues(const BorrowedQueues&) = delete;
  BorrowedQueues& operator=(const BorrowedQueues&) = delete;
  ~BorrowedQueues() {
    if (session_.forwarding) session_.forwarding->resume();
  }

  void poll(const Forwarding::Tap& tap) {
    Forwarding& forwarding = own_ ? *own_ : *session_.forwarding;
    if (!forwarding.poll(tap)) app::pause_for(forwarding.idle());
  }

 private:
  Session& session_;
  std::optional<Forwarding> own_;
};

class Ping {
 public:
  Ping(const app::Port& port, const app::Endpoints& ends, bool quiet)
      : port_{port}, ends_{ends}, quiet_{quiet}, silence_{port, ends.destination} {}

  void send(std::size_t payload_size) {
    requests_.push_back({Clock::now()});
    const Echo echo{id_, static_cast<std::uint16_t>(requests_.size())};
    if (port_.send_copy(0, make_echo_request(ends_, echo, payload_size))) silence_.note_sent();
  }

  void observe() {
    if (times_.empty()) silence_.observe();
  }

  bool take_reply(ByteSpan bytes) {
    const auto frame = app::IpFrame::parse(bytes);
    const auto echo = frame ? read_echo_reply(*frame) : std::nullopt;
    if (!echo || echo->id != id_ || echo->sequence == 0 || echo->sequence > sent()) return false;
    Request& request = requests_[echo->sequence - 1];
    const double milliseconds = 1e3 * app::in_seconds(Clock::now() - request.sent_at);
    const bool repeated = std::exchange(request.answered, true);
    if (!repeated) times_.push_back(milliseconds);
    if (!quiet_) {
      fmt::print("{} bytes from {}: icmp_seq={} ttl={} time={:.3f} ms{}\n", frame->message().size(),
                 to_string(frame->endpoints().source), echo->sequence, frame->hop_limit(),
                 milliseconds, repeated ? " (DUP!)" : "");
    }
    return true;
  }

  [[nodiscard]] std::size_t sent() const { return requests_.size(); }
  [[nodiscard]] std::size_t received() const { return times_.size(); }

  [[nodiscard]] Output summary() {
    const double loss = sent() == 0 ? 0 : 100.0 * (sent() - received()) / sent();
    Output output{app::Json::object({{"address", to_string(ends_.destination)},
                                     {"sent", sent()},
                                     {"received", received()},
                                     {"loss_percent", loss}}),
                  fmt::format("{} packets transmitted, {} received, {:.0f}% packet loss\n", sent(),
                              received(), loss)};
    if (times_.empty()) {
      output.failure = silence_.explain();
      return output;
    }
    const auto extremes = std::ranges::minmax(times_);
    const double mean = std::accumulate(times_.begin(), times_.end(), 0.0) / times_.size();
    output.data.set(
        "rtt_ms", app::Json::object({{"min", extremes.min}, {"avg", mean}, {"max", extremes.max}}));
    output.text += fmt::format("rtt min/avg/max = {:.3f}/{:.3f}/{:.3f} ms\n", extremes.min, mean,
                               extremes.max);
    return output;
  }

 private:
  struct Request {
    Instant sent_at;
    bool answered = false;
  };

  const app::Port& port_;
  const app::Endpoints ends_;
  const bool quiet_;
  Silence silence_;
  const std::uint16_t id_ = rte_rand();
  std::vector<Request> requests_;
  std::vector<double> times_;
};

const app::Port& port_towards(const app::Ip& destination, const std::vector<app::Port*>& ports) {
  const auto closeness = [&](const app::Port* port) {
    const auto source = port->source_for(destination);
    return source ? 1 + common_prefix_bits(*source, destination) : 0;
  };
  const app::Port* const best = *std::ranges::max_element(ports, {}, closeness);
  if (closeness(best) == 0) {
    app::fail("no port has an IPv{} address to be answered at; use 'address add {}', or ip=",
              destination.version, destination.version == 4 ? "10.0.0.1/24" : "fd00::1/64");
  }
  return *best;
}

Output run_ping(Session& session, const Arguments& arguments) {
  using namespace std::chrono_literals;
  const app::Ip to = app::Ip::parse(arguments["ADDRESS"], "ADDRESS");
  const std::size_t count = arguments.number("count", 1, UINT16_MAX, 3);
  const Duration interval = arguments.duration("interval", 200ms);
  const Duration timeout = arguments.duration("timeout", 5s);
  const auto candidates = session.select_ib(arguments, "port");
  const app::Port& port = port_towards(to, candidates);
  const app::Ip from = port.source_for(to).value();
  if (from == to) app::fail("{} is port {}'s own address", to_string(to), port.id());
  port.require_link(timeout);
  const std::size_t size = arguments.number(
      "size", 0, port.largest_frame() - app::transport_offset(to.version) - kEchoHeaderSize, 56);

  const bool quiet = arguments.has("json");
  if (!quiet) fmt::print("PING {} from {}: {} data bytes\n", to_string(to), to_string(from), size);
  Ping ping{port, {port.mac(), app::default_mac_for(to), from, to}, quiet};
  const Forwarding::Tap tap = [&](ByteSpan frame) { return ping.take_reply(frame); };
  BorrowedQueues queues{session};
  for (Instant next = Clock::now(); ping.received() < count && !app::interrupted();) {
    if (Clock::now() >= next) {
      if (ping.sent() == count) break;
      ping.send(size);
      next = Clock::now() + (ping.sent() == count ? timeout : interval);
    }
    queues.poll(tap);
    ping.observe();
  }
  return ping.summary();
}

}  // namespace

void add_ping_command(Grammar& grammar, Session& session) {
  grammar.add(
      {"ping ADDRESS [count N] [size BYTES] [interval SECONDS] [timeout SECONDS] "
       "[port PORT] [json]",
       "IPv4 or IPv6; fails if nothing replies", std::bind_front(run_ping, std::ref(session))});
}

}  // namespace ibpmd::shell
