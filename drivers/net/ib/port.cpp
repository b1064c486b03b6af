#include "port.hpp"

#include <sys/eventfd.h>

#include "control/notifier.hpp"
#include "ibpmd/mad/sa.hpp"
#include "log.hpp"

namespace ibpmd::driver {
namespace {

using namespace std::chrono_literals;

constexpr Duration kJoinPatience = 1s;
constexpr Duration kCleanupPatience = 400ms;
constexpr unsigned kCleanupRounds = 5;
// On top of a command's deadline, so that a wedge is seen as one before the wait ends.
constexpr Duration kStopMargin = 400ms;
// Each command has a deadline of its own, so this only guards against a fault of ours.
constexpr Duration kRequestLimit = 10min;
// How long the MAD service may be silent before the control thread does its work.
constexpr Duration kServiceAbsence = 10ms;
// After the alarm has rung. So busy queues make a system call for it only this often.
constexpr Duration kWakefulness = 5ms;
// A control thread that wakes this late may be kept from its CPU by a real-time lcore.
constexpr Duration kStarvation = 20ms;
constexpr Duration kPriorityCheckInterval = 500ms;

struct PortTable {
  std::mutex mutex;
  std::array<std::shared_ptr<Port>, RTE_MAX_ETHPORTS> ports;
};

PortTable& port_table() {
  static auto& table = *new PortTable;  // exit() must not destroy a port under its threads.
  return table;
}

void enter_in_table(std::uint16_t port_id, std::shared_ptr<Port> port) noexcept {
  const std::lock_guard lock{port_table().mutex};
  port_table().ports[port_id].swap(port);
}

void wait_for(std::span<pollfd> fds, Instant deadline) noexcept {
  const std::chrono::nanoseconds left = std::max(deadline - Clock::now(), Duration::zero());
  const timespec timeout{left.count() / std::nano::den, left.count() % std::nano::den};
  ppoll(fds.data(), fds.size(), &timeout, nullptr);
}

Snapshot& new_snapshot_in(rte_eth_dev& ethdev) {
  return *new (ethdev.data->dev_private) Snapshot{};
}

}  // namespace

Port::Port(rte_eth_dev& ethdev, Devargs devargs)
    : services_{Services::for_port(ethdev.data->name)},
      control_{services_.control_lock()},
      state_{ethdev.data->name, ethdev.data->port_id, std::move(devargs), new_snapshot_in(ethdev),
             services_.pollers()},
      lifecycle_{state_},
      board_{ethdev, state_},
      alarm_{eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)},
      closing_{eventfd(0, EFD_CLOEXEC)} {
  if (!alarm_ || !closing_) fail(errno, "cannot create an eventfd: {}", errno_text(errno));
  state_.snapshot.alarm.set_eventfd(state_.port_id, alarm_.get());
}

std::shared_ptr<Port> Port::probe(rte_eth_dev& ethdev, Devargs devargs) {
  (void)port_table();
  multiprocess::answer_secondaries();
  // Bursts read its RSS settings and flow rules.
  std::shared_ptr<Port> port = share<Port>(ethdev, std::move(devargs));
  try {
    Lock lock{port->control_};
    port->lifecycle_.begin_request();
    port->drive_request(lock, [&] { return port->lifecycle_.is_open(); });
    port->learn_mtu(lock);
    port->probed_ = true;
    port->step();
    port->begin_background_work();
  } catch (...) {
    port->close();
    throw;
  }
  enter_in_table(ethdev.data->port_id, port);
  return port;
}

std::shared_ptr<Port> Port::find(std::uint16_t port_id) noexcept {
  const std::lock_guard lock{port_table().mutex};
  return port_id < RTE_MAX_ETHPORTS ? port_table().ports[port_id] : nullptr;
}

// Programs read max_mtu before they start the port, which is when it joins the group.
void Port::learn_mtu(Lock& lock) {
  if (!lifecycle_.device().status.active()) return;
  mad::McMemberRecord group{};
  group.mgid = ipoib::broadcast_mgid(lifecycle_.network().interface().config().pkey);
  mad::Engine& engine = lifecycle_.network().engine();
  const auto answered = std::make_shared<bool>(false);  // The request outlives a throw.
  const auto take = [this, answered](const mad::Reply<mad::McMemberRecord>& reply) {
    if (reply) board_.set_link_mtu(ipoib::ip_mtu(reply->mtu));
    *answered = true;
  };
  const mad::RequestId id = engine.submit(mad::sa::get(group, mad::McMemberRecord::kMgid), take);
  if (!drive(lock, kJoinPatience, [&] { return *answered; })) engine.cancel(id);
}

void Port::start(const RunConfig& config) {
  Lock lock = lock_open_port();
  bring_to_rest(lock);
  if (!lifecycle_.is_at_rest() || lifecycle_.is_wedged()) throw Failure{lifecycle_.wedge_error()};
  state_.begin_run(config);
  try {
    lifecycle_.begin_request();
    lifecycle_.start();
    drive_request(lock, [&] { return lifecycle_.is_running() || !lifecycle_.wants_queues(); });
    if (!lifecycle_.is_started()) fail(ECANCELED, "the port was stopped while it started");
    drive(lock, kJoinPatience, [&] {
      return !lifecycle_.is_running() || !lifecycle_.data_path()->pkey() ||
             lifecycle_.broadcast_group();
    });
  } catch (...) {
    bring_to_rest(lock);
    throw;
  }
  if (state_.devargs.poller == PollerMode::kService && config.rx_qps > 1) services_.spread_poller();
  board_.explain_link(lifecycle_);
}

void Port::stop() {
  Lock lock = lock_open_port();
  bring_to_rest(lock);
  if (lifecycle_.data_path() != nullptr) fail(EBUSY, "cannot stop: a burst call has not returned");
}

void Port::bring_to_rest(Lock& lock) {
  lifecycle_.stop();
  drive(lock, kRequestLimit, [&] { return !lifecycle_.is_draining(); });
  drive(lock, state_.devargs.command_deadline + kStopMargin, [&] {
    return lifecycle_.is_at_rest() || (lifecycle_.is_wedged() && !lifecycle_.data_path());
  });
  // Another thread may have started the port while this one waited.
  if (!lifecycle_.data_path() && !lifecycle_.is_started()) {
    state_.end_run(lifecycle_.adapter_has_mbufs());
    step();
  }
  leave_groups(lock);
  release_spare_buffers();
}

void Port::leave_groups(Lock& lock) {
  if (!probed_ || !lifecycle_.is_open() || lifecycle_.is_wedged()) return;
  Network& network = lifecycle_.network();
  if (!lifecycle_.is_started()) network.leave_groups();
  // Thousands of groups take a while to leave, but an SA that does not answer is not waited for.
  for (unsigned round = 0; round < kCleanupRounds; ++round) {
    const std::size_t before = network.cleanups_pending();
    if (drive(lock, kCleanupPatience, [&] { return network.cleanups_pending() == 0; })) return;
    if (network.cleanups_pending() == before) return;
  }
}

void Port::reset() {
  Lock lock = lock_open_port();
  if (lifecycle_.is_wedged()) throw Failure{lifecycle_.wedge_error()};
  lifecycle_.reset();
  lifecycle_.begin_request();
  drive_request(lock, [&] { return lifecycle_.is_open(); });
}

void Port::set_link(bool up) {
  Lock lock = lock_open_port();
  lifecycle_.hold_link_down(!up);
  drive(lock, kJoinPatience, [&] {
    return up ? !lifecycle_.is_started() || lifecycle_.broadcast_group() : lifecycle_.is_at_rest();
  });
}

void Port::close() noexcept {
  const std::shared_ptr<Port> keep_alive = find(state_.port_id);
  eventfd_write(closing_.get(), 1);
  if (control_thread_) control_thread_->join(kRequestLimit);  // Its steps never block.
  Lock lock{control_};
  services_.end();
  // A stop that came during a recovery could not reach the SA.
  state_.run.rx_queues != 0 ? bring_to_rest(lock) : leave_groups(lock);
  lifecycle_.stop();
  if (state_.quarantine) {
    step();
    state_.end_run(lifecycle_.adapter_has_mbufs());
  }
  const std::size_t quarantined = state_.quarantine ? state_.quarantine->size() : 0;
  // A stop that ran out of time has used up the allowance.
  const Duration patience = lifecycle_.is_at_rest() ? state_.devargs.command_deadline : 0s;
  if (!lifecycle_.finish(patience, std::move(state_.quarantine))) {
    log(Level::kWarning, state_.name,
        "closed while the adapter is wedged; {} mbufs stay in quarantine until it answers",
        quarantined);
  }
  closed_ = true;
  release_spare_buffers();
  lock.unlock();
  if (!cancel_events(state_.port_id)) {
    log(Level::kWarning, state_.name, "closed while an event callback has not returned");
  }
  // The burst that never returned may still be using the queues, so they are never freed.
  if (lifecycle_.data_path() != nullptr) new (std::nothrow) std::shared_ptr{keep_alive};
  enter_in_table(state_.port_id, nullptr);
}

mad::Reply<mad::Response> Port::call(mad::Request request, const mad::Options& options) {
  Lock lock = lock_open_port();
  if (!lifecycle_.is_open()) fail(ENETDOWN, "the adapter is away");
  mad::Engine& engine = lifecycle_.network().engine();
  if (request.to) request.to->pkey_index = engine.sa_address().pkey_index;
  // The request outlives a throw.
  const auto outcome = std::make_shared<std::optional<mad::Reply<mad::Response>>>();
  const mad::RequestId id = engine.submit(
      std::move(request),
      [outcome](mad::Reply<mad::Response> reply) { *outcome = std::move(reply); }, options);
  if (!drive(lock, options.deadline + kStopMargin, [&] { return outcome->has_value(); })) {
    engine.cancel(id);
  }
  return std::move(*outcome).value();
}

Port::Lock Port::lock_open_port() {
  Lock lock{control_};
  if (closed_) fail(ENODEV, "the port is closed");
  return lock;
}

Lifecycle::Wakers Port::step() noexcept {
  const Lifecycle::Wakers wakers = lifecycle_.step(Clock::now());
  if (probed_) board_.update(lifecycle_, Clock::now());
  release_events(state_.port_id);
  state_.snapshot.alarm.wake_if_dozing();  // What the control thread waits for may have changed.
  return wakers;
}

bool Port::drive(Lock& lock, Duration patience, const std::function<bool()>& done) {
  for (Stopwatch waited; !closed_;) {
    const bool expired = waited.read(Clock::now()) > patience;
    Lifecycle::Wakers wakers = step();
    if (done()) return true;
    if (expired) return false;
    lock.unlock();
    // Briefly, since another thread's step may take the event that this one waits for.
    wait_for(wakers.fds, std::min(wakers.deadline, Clock::now() + 1ms));
    lock.lock();
  }
  return done();
}

void Port::drive_request(Lock& lock, const std::function<bool()>& done) {
  const bool ended = drive(lock, kRequestLimit, [&] {
    return lifecycle_.request_error() || lifecycle_.is_wedged() || done();
  });
  lifecycle_.end_request();
  if (const auto& error = lifecycle_.request_error()) throw Failure{*error};
  if (!ended || lifecycle_.is_wedged()) throw Failure{lifecycle_.wedge_error()};
}

void Port::begin_background_work() {
  services_.begin([this] { step(); });
  control_thread_.emplace("net_ib-mad", [this] { stand_in_for_service(); });
}

void Port::stand_in_for_service() {
  std::uint64_t steps_seen = services_.mad_steps();
  std::array<pollfd, 6> fds{{{closing_.get(), POLLIN, 0}, {alarm_.get(), POLLIN, 0}}};
  Alarm& alarm = state_.snapshot.alarm;
  Instant awake_until{};
  Instant due{};
  Instant next_priority_check{};
  while (fds[0].revents == 0) {
    if (const Instant now = Clock::now(); now - due > kStarvation && now >= next_priority_check) {
      next_priority_check = now + kPriorityCheckInterval;
      if (!outrank_real_time_threads()) {
        next_priority_check = kNever;
        log(Level::kWarning, state_.name,
            "real-time lcores can starve the driver's threads, which may not outrank them: leave "
            "two CPUs out of the lcores, or raise RLIMIT_RTPRIO above their priority");
      }
    }
    const std::uint64_t steps = services_.mad_steps();
    mad_on_service_ = std::exchange(steps_seen, steps) != steps;
    if (mad_on_service_) {
      due = Clock::now() + kServiceAbsence;
      wait_for(std::span{fds}.first(1), due);
      continue;
    }
    Lock lock{control_};
    if (eventfd_t rings = 0; fds[1].revents != 0 && eventfd_read(alarm_.get(), &rings) == 0) {
      awake_until = Clock::now() + kWakefulness;
    }
    const Lifecycle::Wakers wakers = step();
    bool dozes = Clock::now() >= awake_until;
    if (dozes) alarm.doze();
    dozes = dozes && lifecycle_.may_doze();
    if (!dozes) alarm.rise();
    lock.unlock();
    std::ranges::copy(wakers.fds, fds.begin() + 2);
    due = std::max(dozes ? wakers.deadline_if_dozing : wakers.deadline, Clock::now());
    wait_for(fds, due);
    alarm.rise();
  }
}

}  // namespace ibpmd::driver
