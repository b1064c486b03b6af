#include "ibpmd/mad/client.hpp"

#include <poll.h>
#include <unistd.h>

#include <algorithm>

#include "context.hpp"
#include "keeper.hpp"
#include "local_port.hpp"

namespace ibpmd::mad {
namespace {

// Adapters raise no event when the SM moves, so the port is read again and again.
constexpr Duration kRefreshPeriod = std::chrono::seconds{1};
constexpr Duration kTimeToRefresh = std::chrono::milliseconds{50};

// For the last poll, which must run no handler.
class SendOnly final : public Transport {
 public:
  explicit SendOnly(Transport& transport) noexcept : transport_{transport} {}
  int send(const Datagram& datagram, Duration answer_within) override {
    return transport_.send(datagram, answer_within);
  }
  bool receive(Datagram& /*datagram*/) override { return false; }
  [[nodiscard]] bool gone() const noexcept override { return transport_.gone(); }

 private:
  Transport& transport_;
};

void wait_for_input(int fd, Duration limit) {
  const auto seconds = std::chrono::floor<std::chrono::seconds>(limit);
  const timespec timeout{seconds.count(), std::chrono::nanoseconds{limit - seconds}.count()};
  pollfd input{fd, POLLIN, 0};
  ppoll(&input, 1, &timeout, nullptr);
}

}  // namespace

struct __attribute__((visibility("hidden"))) Client::State {
  State(Keeper opened, const Limits& limits)
      : keeper{std::move(opened)},
        port{keeper.take_news().value()},
        engine{raw(port.gid.guid()) ^ static_cast<std::uint64_t>(getpid()) << 32, limits} {
    engine.set_sa_address(port.sa);
    engine.set_port_state(port.state, port.physical_state);
  }

  void follow_port(Instant now) {
    if (auto news = keeper.take_news()) {
      // Only on a change, so that an address that the program has set stays.
      if (news->sa != port.sa) engine.set_sa_address(news->sa);
      port = std::move(*news);
      engine.set_port_state(port.state, port.physical_state);
      look_at = refresh_at;
    }
    if (now >= refresh_at) {
      keeper.refresh();
      refresh_at = now + kRefreshPeriod;
      look_at = now;
    }
    if (now >= look_at) look_at = now + kTimeToRefresh;
  }

  [[nodiscard]] Instant next_deadline() const { return std::min(engine.next_deadline(), look_at); }

  Keeper keeper;
  LocalPort port;
  Engine engine;
  Instant refresh_at = Clock::now() + kRefreshPeriod;
  Instant look_at = refresh_at;
};

Result<Client> Client::open(const UmadConfig& config, const Limits& limits, Duration timeout) {
  Result<Keeper> keeper = Keeper::open(config, timeout);
  if (!keeper) return keeper.error();
  return Client{std::make_unique<State>(std::move(*keeper), limits)};
}

Client::Client(std::unique_ptr<State> state) noexcept : state_{std::move(state)} {}

Client::Client(Client&&) noexcept = default;

Client& Client::operator=(Client&& other) noexcept {
  const Client old{std::move(*this)};
  state_ = std::move(other.state_);
  return *this;
}

// The last poll tells the senders of unfinished transfers to stop.
Client::~Client() {
  if (!state_) return;
  state_->engine.cancel_all();
  SendOnly transport{state_->keeper.transport()};
  state_->engine.poll(Clock::now(), transport);
}

Reply<Response> Client::call(Request request, const Options& options) {
  std::optional<Reply<Response>> result;
  engine().submit(
      std::move(request), [&result](Reply<Response> reply) { result = std::move(reply); }, options);
  while (!result) poll(Duration::max());
  return std::move(*result);
}

void Client::run() {
  while (engine().pending() > 0) poll(Duration::max());
}

Instant Client::poll(Duration limit) {
  UmadPort& transport = state_->keeper.transport();
  Instant now = Clock::now();
  if (const Duration wait = std::min(limit, state_->next_deadline() - now); wait.count() > 0) {
    // A device that is gone is always ready, and would make the caller spin.
    wait_for_input(transport.gone() ? -1 : transport.fd(), wait);
    now = Clock::now();
  }
  state_->follow_port(now);
  state_->engine.poll(now, transport);
  if (LocalPort& port = state_->port; !port.sa.grh && transport.requires_grh()) {
    port.sa.grh = sa_grh(port.gid.prefix());
    state_->engine.set_sa_address(port.sa);
  }
  return state_->next_deadline();
}

Engine& Client::engine() noexcept { return state_->engine; }

int Client::fd() const noexcept { return transport().fd(); }

UmadPort& Client::transport() const noexcept { return state_->keeper.transport(); }

const LocalPort& Client::port() const noexcept { return state_->port; }

Address Client::address_of(Lid lid) const {
  return {.lid = lid, .sl = port().sa.sl, .pkey_index = port().sa.pkey_index};
}

}  // namespace ibpmd::mad
