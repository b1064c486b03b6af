#include "control/lifecycle.hpp"

#include "control/notifier.hpp"
#include "ibpmd/ib/text.hpp"
#include "log.hpp"

namespace ibpmd::driver {
namespace {

using namespace std::chrono_literals;

// Lcores hand packets over without a system call, so the service has to come and look.
constexpr Duration kRunningPace = 1ms;
constexpr Duration kQuiescingPace = 50us;
constexpr Duration kIdlePace = 50ms;
constexpr unsigned kStepsInWatchdogPeriod = 40;
// With its queues back a port has recovered, even if no SM lets it join.
constexpr Duration kRejoinPatience = 3s;
constexpr Duration kDrainPatience = 500ms;
// For so long, sends are refused and not dropped.
constexpr Duration kLinkPatience = 10s;
// A longer gap between two steps means that we did not run.
constexpr Duration kLongestStep = 5ms;
constexpr Duration kSelfCheckTime = 1500ms;
constexpr std::string_view kHeldByBurst =
    "a burst call has not returned; resume or end the thread or secondary process that is stopped "
    "in it";

void close_for_good(hca::Adapter& adapter, std::uint16_t port_id) noexcept {
  if (hca::refused_destroys != 0) multiprocess::wait_until_let_go(port_id);
  adapter.close_device();
}

}  // namespace

Lifecycle::Lifecycle(PortState& port)
    : port_{port},
      commands_{port.devargs.command_deadline},
      monitor_{commands_,
               port.snapshot.counted.service[Stat::kRxOutOfBuffer],
               {[this](hca::PortStatus status, bool reregister) {
                  device_.status = std::move(status);
                  follow_port(reregister);
                },
                [this](const Error& cause) { fault(cause); }}},
      recovery_{port.devargs.removal, port.devargs.reset_limit,
                [this](Recovery::Event event, std::string_view why) { announce(event, why); }},
      partition_{port.devargs.pkey} {}

void Lifecycle::begin_request() noexcept {
  in_request_ = true;
  request_error_.reset();
  recovery_.forget();
}

void Lifecycle::start() noexcept {
  started_ = true;
  link_last_up_ = Clock::now();
  checked_access_.reset();
}

void Lifecycle::stop() noexcept {
  started_ = false;
  rebuild_queues_ = phase_ == Phase::kBuilding;
  recovery_.forget();
}

void Lifecycle::reset() {
  recovery_.note_cause("the application asked for a reset");
  port_.snapshot.counted.service[Stat::kResets].add();
  discard_device_ = open_;
}

bool Lifecycle::finish(Duration patience, std::unique_ptr<Quarantine> quarantine) noexcept {
  open_ = false;
  if (network_) network_->engine().cancel_all();
  try {
    // Never freed, unless the command can be queued.
    if (Quarantine* const mbufs = quarantine.release()) {
      commands_.run("closing the device", [mbufs, id = port_.port_id](hca::Adapter& adapter) {
        close_for_good(adapter, id);
        delete mbufs;
      });
    }
  } catch (...) {
    log(Level::kWarning, port_.name, "the mbufs in quarantine are lost: out of memory");
  }
  return commands_.finish(is_wedged() ? Duration::zero() : patience);
}

Lifecycle::Wakers Lifecycle::step(Instant now) noexcept {
  Wakers wakers{{{{commands_.fd(), POLLIN, 0}, {-1, POLLIN, 0}, {-1, POLLIN, 0}, {-1, POLLIN, 0}}},
                now + kIdlePace,
                {}};
  keep_time(now);
  if (data_path_) data_path_->repair_after_secondaries();
  try {
    try {
      commands_.collect();
      wakers.deadline = std::min(wakers.deadline, serve(now));
      check_health(now);
    } catch (...) {
      // The tables may be half updated, and a reset builds them anew.
      fault(current_error());
    }
    advance(Clock::now());
  } catch (...) {
    // Each move of advance() either happens or does not, so the next step tries it again.
    wakers.deadline = now + kRunningPace;
    if (in_request_ && !request_error_) attempt_failed(current_error());
  }
  if (is_open() && phase_ != Phase::kClosing) {
    wakers.fds[1].fd = device_.context->async_fd;
    wakers.fds[2].fd = device_.mad->fd();
    wakers.deadline = std::min(wakers.deadline, network_->engine().next_deadline());
  }
  if (phase_ == Phase::kIdle && (!open_ || wants_queues())) {
    wakers.deadline = std::min(wakers.deadline, recovery_.next_attempt());
  }
  wakers.deadline_if_dozing = wakers.deadline;
  if (const Duration watchdog = port_.devargs.watchdog; watchdog != Duration::zero()) {
    wakers.deadline_if_dozing = std::min(
        wakers.deadline, now + std::max<Duration>(watchdog / kStepsInWatchdogPeriod, kRunningPace));
  }
  if (is_running() && is_open()) wakers.fds[3].fd = data_path_->receivers().events_fd();
  if (data_path_) {
    wakers.deadline = std::min(wakers.deadline,
                               now + (phase_ == Phase::kQuiescing ? kQuiescingPace : kRunningPace));
  }
  return wakers;
}

bool Lifecycle::may_doze() noexcept {
  return !data_path_ || (is_running() && is_open() && !recovery_.is_under_way() &&
                         !network_->is_congested() && data_path_->may_doze());
}

void Lifecycle::keep_time(Instant now) noexcept {
  Snapshot& snapshot = port_.snapshot;
  const Duration gap = now - std::exchange(last_step_, now);
  const Duration step = std::min(gap, kLongestStep);
  if (gap > Stopwatch::kLongestGap) {
    recovery_.on_pause(gap - step);
    running_since_ += gap - step;
    link_last_up_ = std::min(link_last_up_ + (gap - step), now);
  }
  run_time_ += step;
  if (broadcast_group() || is_draining()) {
    snapshot.link_time.store(snapshot.link_time.load() + step, std::memory_order_relaxed);
  }
  if (!started_ || broadcast_group()) link_last_up_ = now;
  snapshot.link_given_up.store(now - link_last_up_ >= kLinkPatience && !recovery_.is_under_way(),
                               std::memory_order_relaxed);
}

Instant Lifecycle::serve(Instant now) {
  // libibverbs forbids reading events while the objects of a removed device are destroyed.
  if (!is_open() || phase_ == Phase::kClosing) return kNever;
  std::array<pollfd, 3> ready{
      {{device_.context->async_fd, POLLIN, 0},
       {device_.mad->fd(), POLLIN, 0},
       {is_running() ? data_path_->receivers().events_fd() : -1, POLLIN, 0}}};
  ::poll(ready.data(), ready.size(), 0);
  if (ready[0].revents != 0) monitor_.read_events(device_);
  if (!is_open()) return kNever;
  monitor_.poll(now, is_running());
  if (ready[2].revents != 0) data_path_->receivers().read_events();
  if (is_running()) data_path_->receivers().supervise(now);
  const Instant due = network_->poll(now, *device_.mad, ready[1].revents != 0, data_path_.get());
  if (is_running()) data_path_->supervise_senders(now, broadcast_group().has_value());
  return due;
}

void Lifecycle::check_health(Instant now) {
  const bool was_wedged = is_wedged();
  wedged_in_ = commands_.overdue(now);
  if (is_wedged() && !was_wedged) {
    if (!in_request_) log(Level::kError, port_.name, "{}", wedge_error().message);
    fault(wedge_error());
  }
  if (is_open() && device_.mad->gone()) fault({EIO, "the management device has gone"});
  if (is_running() && is_open()) {
    if (auto error = data_path_->completion_error()) return fault({EIO, std::move(*error)});
    if (network_->is_stalled()) return fault({EIO, "the watchdog found that nothing completes"});
    if (broadcast_group() || now > running_since_ + kRejoinPatience) recovery_.on_restored();
  }
  if (started_ && held_down_ && is_open()) recovery_.on_restored();
  recovery_.poll(now);
}

void Lifecycle::advance(Instant now) {
  if (is_running() && (!wants_queues() || discard_device_ || rebuild_queues_)) {
    data_path_->close();
    drain_until_ = run_time_ + kDrainPatience;
    phase_ = Phase::kDraining;
  }
  if (is_draining() && has_drained()) phase_ = Phase::kQuiescing;
  if (phase_ == Phase::kQuiescing) {
    !data_path_ || data_path_->is_quiet() ? destroy_queues() : wait_for_bursts();
  }
  if (phase_ != Phase::kIdle) return;
  if (discard_device_) return close_device();
  if (now < recovery_.next_attempt() || (in_request_ && request_error_)) return;
  if (!open_) return open_device();
  if (wants_queues()) build_queues();
}

bool Lifecycle::has_drained() {
  return !is_open() || run_time_ >= drain_until_ ||
         data_path_->drain(network_->interface().broadcast_group().has_value());
}

// A burst that is resumed would write to the rings, so nothing can be destroyed under it.
void Lifecycle::wait_for_bursts() {
  if (run_time_ >= drain_until_ && !std::exchange(held_by_burst_, true)) {
    log(Level::kWarning, port_.name, "cannot destroy the queues: {}", kHeldByBurst);
  }
}

void Lifecycle::open_device() {
  commands_.run(
      "opening the device",
      [choice = port_.devargs.choice, traps = port_.devargs.traps](hca::Adapter& adapter) {
        return adapter.open(choice, traps);
      },
      [this, requested = in_request_](Result<hca::OpenPort> opened) {
        phase_ = Phase::kIdle;
        // A request is not failed by a look that began before it, when the device was still away.
        if (opened || requested || !in_request_) on_opened(std::move(opened));
      });
  phase_ = Phase::kOpening;
}

void Lifecycle::on_opened(Result<hca::OpenPort> opened) {
  if (!opened) return attempt_failed(opened.error());
  device_ = std::move(*opened);
  open_ = true;
  if (!network_) {
    const auto entry = hca::find_pkey(device_.status, partition_);
    network_ = std::make_unique<Network>(port_, commands_, device_.identity.guid,
                                         partition_.value_or(entry ? entry->key : kDefaultPKey));
    port_.node = device_.identity.numa_node;
  }
  follow_port(false);
}

void Lifecycle::build_queues() {
  hca::QueuePlan plan = plan_queues(port_);
  plan.pkey = partition_;
  plan.access = checked_access_ ? checked_access_ : port_.devargs.path;
  plan.relaxed_ordering = port_.devargs.relaxed_ordering;
  plan.check_direct_path = !checked_access_;
  Duration extra_time = plan.check_direct_path ? kSelfCheckTime : Duration::zero();
  for (const Extent& extent : plan.receive_memory) extra_time += time_to_pin(extent.size);
  commands_.run(
      "making the queues",
      [plan = std::move(plan)](hca::Adapter& adapter) { return adapter.build_queues(plan); },
      [this](Result<hca::BuiltQueues> built) { on_built(std::move(built)); }, extra_time);
  rebuild_queues_ = false;
  phase_ = Phase::kBuilding;
}

void Lifecycle::on_built(Result<hca::BuiltQueues> built) {
  // Unless all goes well, whatever was built is destroyed again.
  phase_ = Phase::kQuiescing;
  if (!built) {
    // If the device is the cause, only opening it again helps.
    discard_device_ = discard_device_ || !in_request_;
    return attempt_failed(built.error());
  }
  if (!wants_queues() || discard_device_ || rebuild_queues_) return;
  try {
    if (built->pkey) {
      partition_ = built->pkey->key;
      network_->move_to_partition(*partition_);
    }
    data_path_ =
        std::make_unique<DataPath>(port_, commands_, *built, network_->interface().fast_path());
  } catch (...) {
    return attempt_failed(current_error());
  }
  phase_ = Phase::kRunning;
  running_since_ = Clock::now();
  monitor_.start_counting(built->port.out_of_buffer);
  device_.status = std::move(built->port.status);
  if (built->pkey && !std::exchange(checked_access_, built->access)) {
    if (built->why_not_direct.empty()) {
      log(Level::kInfo, port_.name, "using the {} path",
          built->access == hca::Access::kDirect ? "direct" : "verbs");
    } else {
      log(Level::kNotice, port_.name, "using the verbs path, not the direct one: {}",
          built->why_not_direct);
    }
    if (built->access == hca::Access::kDirect && !built->compact_av && port_.devargs.compact_av) {
      log(Level::kNotice, port_.name,
          "sending with the long address vector: the compact one failed its self-check");
    }
    if (data_path_->has_scratch() && port_.devargs.one_pointer) {
      log(Level::kInfo, port_.name,
          "receiving with a second pointer in each WQE: a datagram that is too long for an mbuf "
          "could stop the QP");
    }
    if (!built->why_not_relaxed.empty()) {
      log(Level::kNotice, port_.name, "registering memory without relaxed ordering: {}",
          built->why_not_relaxed);
    }
  }
  follow_port(false);
  data_path_->open();
}

void Lifecycle::destroy_queues() {
  held_by_burst_ = false;
  network_->drop_data_path(Clock::now());
  if (data_path_) {
    data_path_->retire();
    adapter_has_mbufs_ = true;
    data_path_.reset();
  }
  if (discard_device_) {
    network_->engine().cancel_all();  // Nothing reads their answers, however long closing takes.
  } else {
    commands_.run(
        "reading the port's counters",
        [](hca::Adapter& adapter) { return adapter.out_of_buffer(); },
        [this](const auto& count) { monitor_.count_missed(count ? *count : std::nullopt); });
  }
  commands_.run(
      "destroying the queues",
      [suspect = discard_device_](hca::Adapter& adapter) {
        return adapter.destroy_queues(suspect);
      },
      [this](const Result<hca::Adapter::Teardown>& done) {
        phase_ = Phase::kIdle;
        monitor_.stop_counting();
        port_.snapshot.counted.service[Stat::kRxFlushed].add(done->unread);
        if (done->released) adapter_has_mbufs_ = false;
        discard_device_ = discard_device_ || !done->released;
      });
  phase_ = Phase::kClosing;
}

void Lifecycle::close_device() {
  if (network_) network_->engine().cancel_all();
  commands_.run(
      "closing the device",
      [id = port_.port_id](hca::Adapter& adapter) { close_for_good(adapter, id); },
      [this](const Status&) { adapter_has_mbufs_ = false; });
  open_ = false;
  commands_.run(
      "closing the management device", [](hca::Adapter& adapter) { adapter.close_mad(); },
      [this](const Status&) {
        phase_ = Phase::kIdle;
        discard_device_ = false;
      });
  phase_ = Phase::kClosing;
}

// A QP holds the index of its P_Key, which only a new QP can change.
void Lifecycle::follow_port(bool reregister) {
  if (!is_open()) return;
  if (is_running() && device_.status.active() &&
      hca::find_pkey(device_.status, partition_) != data_path_->pkey()) {
    rebuild_queues_ = true;
  }
  const bool fits = (is_running() || is_draining()) && !rebuild_queues_;
  network_->follow(device_, fits ? data_path_.get() : nullptr, reregister, Clock::now());
}

// These two take their error by value, so that a lack of memory cannot stop them halfway.
void Lifecycle::fault(Error cause) {
  if (std::exchange(discard_device_, true)) return;
  if (in_request_) return attempt_failed(std::move(cause));
  if (!started_) return recovery_.note_cause(std::move(cause.message));
  port_.snapshot.counted.service[Stat::kResets].add();
  recovery_.on_fault(std::move(cause.message), Clock::now());
}

void Lifecycle::attempt_failed(Error error) {
  if (in_request_ && !request_error_) {
    started_ = false;
    request_error_ = std::move(error);
    return;
  }
  if (started_ && !recovery_.is_under_way() && !recovery_.has_failed()) {
    recovery_.on_fault(error.message, Clock::now());
  } else if (started_ && error.message != recovery_.last_error().message) {
    log(Level::kWarning, port_.name, "not recovered yet: {}", error.message);
  }
  recovery_.on_attempt_failed(error, Clock::now());
}

void Lifecycle::announce(Recovery::Event event, std::string_view why) const noexcept {
  switch (event) {
    case Recovery::Event::kRecovering:
      log(Level::kWarning, port_.name, "recovering: {}", why);
      return raise_event(port_.port_id, RTE_ETH_EVENT_ERR_RECOVERING);
    case Recovery::Event::kRecovered:
      log(Level::kNotice, port_.name, "recovered");
      return raise_event(port_.port_id, RTE_ETH_EVENT_RECOVERY_SUCCESS);
    case Recovery::Event::kFailed:
      log(Level::kError, port_.name, "recovery failed: {}", why);
      return raise_event(port_.port_id, RTE_ETH_EVENT_RECOVERY_FAILED);
    case Recovery::Event::kRemoved:
      if (port_.run.removal_event) raise_event(port_.port_id, RTE_ETH_EVENT_INTR_RMV);
      return;
  }
}

bool Lifecycle::is_at_rest() const noexcept {
  const bool has_queues =
      phase_ != Phase::kIdle && phase_ != Phase::kOpening && (phase_ != Phase::kClosing || open_);
  return !has_queues && !adapter_has_mbufs_;
}

Error Lifecycle::wedge_error() const {
  return {ETIMEDOUT, fmt::format("the adapter is wedged: {} has not returned",
                                 wedged_in_.value_or("a command"))};
}

std::optional<ipoib::Membership> Lifecycle::broadcast_group() const {
  return is_running() && is_open() ? network_->interface().broadcast_group() : std::nullopt;
}

rte_pmd_ib_state Lifecycle::state() const noexcept {
  if (is_wedged()) return RTE_PMD_IB_STATE_WEDGED;
  if (!started_) return RTE_PMD_IB_STATE_STOPPED;
  if (recovery_.has_failed()) return RTE_PMD_IB_STATE_FAILED;
  if (!recovery_.is_under_way()) return RTE_PMD_IB_STATE_RUNNING;
  if (is_draining() || phase_ == Phase::kQuiescing) return RTE_PMD_IB_STATE_QUIESCING;
  if (discard_device_) return RTE_PMD_IB_STATE_CLOSING;
  return is_running() ? RTE_PMD_IB_STATE_REJOINING : RTE_PMD_IB_STATE_REOPENING;
}

std::string Lifecycle::link_down_reason() const {
  if (broadcast_group()) return {};
  if (is_wedged()) return wedge_error().message;
  if (!started_) return "the port is stopped";
  if (held_down_) return "the application has set the link down";
  if (held_by_burst_) return std::string{kHeldByBurst};
  if (recovery_.has_failed()) {
    const std::string& obstacle = recovery_.last_error().message;
    return "recovery has failed: " + (obstacle.empty() ? recovery_.causes().front() : obstacle);
  }
  if (recovery_.is_under_way() && !is_running()) return "the adapter is being reset";
  return network_->why_not_joined(device_.status, partition_);
}

}  // namespace ibpmd::driver
