#include "fabric/network.hpp"

#include "ibpmd/mad/sa.hpp"

namespace ibpmd::driver {
namespace {

constexpr std::array kTraps{mad::Trap::kGroupCreated, mad::Trap::kGroupDeleted};
// From each ring in one step, so that a flood cannot keep the service from its timers.
constexpr unsigned kDatagramsInStep = 2048;
constexpr unsigned kFramesInStep = 512;

ipoib::Registry& process_registry() {
  // Ports may outlive exit()'s destructors.
  static auto& registry = *new ipoib::Registry{shared_pages()};
  return registry;
}

}  // namespace

Network::Network(PortState& port, CommandThread& commands, Guid guid, PKey pkey)
    : port_{port},
      commands_{commands},
      engine_{raw(guid) + port.devargs.ipoib.id},
      link_{port, engine_, commands, guid} {
  ipoib::Config config = port.devargs.ipoib;
  config.port_guid = guid;
  config.pkey = pkey;
  interface_ = std::make_unique<ipoib::Interface>(config, link_, process_registry());
  mad::sa::on_report(engine_, [this](const mad::Notice& notice) {
    if (!attached_as_ || !notice.generic || std::ranges::count(kTraps, notice.trap) == 0) return;
    interface_->on_trap(static_cast<ipoib::Trap>(notice.trap), notice.subject(), Clock::now());
  });
}

// The callbacks refer to the link, which goes before the engine.
Network::~Network() { engine_.cancel_all(); }

void Network::move_to_partition(PKey pkey) {
  ipoib::Config config = interface_->config();
  if (partition_of(std::exchange(config.pkey, pkey)) == partition_of(pkey)) return;
  // The application has read its MAC already.
  const ipoib::Mac mac = interface_->mac();
  interface_ = std::make_unique<ipoib::Interface>(config, link_, process_registry());
  interface_->set_mac(mac, Clock::now());
  interface_->set_has_more_macs(has_more_macs_);
  interface_->set_promiscuous(promiscuous_);
  interface_->set_all_multicast(all_multicast_);
  interface_->set_multicast_macs(multicast_macs_, Clock::now());
}

void Network::set_mac(ipoib::Mac mac) { interface_->set_mac(mac, Clock::now()); }

void Network::set_has_more_macs(bool has) { interface_->set_has_more_macs(has_more_macs_ = has); }

void Network::set_promiscuous(bool on) { interface_->set_promiscuous(promiscuous_ = on); }

void Network::set_all_multicast(bool on) { interface_->set_all_multicast(all_multicast_ = on); }

void Network::set_multicast_macs(std::vector<ipoib::Mac> macs) {
  multicast_macs_ = std::move(macs);
  interface_->set_multicast_macs(multicast_macs_, Clock::now());
}

void Network::follow(const hca::OpenPort& port, DataPath* path, bool reregister, Instant now) {
  const hca::PortStatus& status = port.status;
  engine_.set_sa_address(mad::sa_address(
      status.active() ? status.sm_lid : Lid{}, status.sm_sl, status.pkeys,
      port.identity.requires_grh ? std::optional{status.gid.prefix()} : std::nullopt));
  if (reregister) engine_.resend_to_sa();
  link_.set_limits({status.active_mtu, status.nominal_mbps()});

  const bool usable = path != nullptr && path->pkey() && status.active();
  if (attached_as_ && (!usable || attached_as_->gid != status.gid ||
                       attached_as_->active_mtu != status.active_mtu)) {
    detach(now);
  }
  if (!usable) return;
  if (!attached_as_) {
    attach(port, *path, now);
  } else if (reregister || attached_as_->lid != status.lid ||
             attached_as_->sm_lid != status.sm_lid) {
    attached_as_ = status;
    interface_->on_subnet_change(status.lid, now);
    on_subnet_change(port);
  }
}

std::string Network::why_not_joined(const hca::PortStatus& status,
                                    std::optional<PKey> partition) const {
  const mad::PortState state{static_cast<std::uint8_t>(status.state)};
  if (const auto inactive = mad::diagnose_port(state, status.physical_state)) {
    return inactive->text();
  }
  if (!hca::find_pkey(status, partition)) {
    return mad::diagnose_partition(partition.value_or(kDefaultPKey), status.gid.guid(),
                                   status.pkeys)
        .text();
  }
  if (!attached_as_) return "the queues are being made";
  if (!link_.broadcast_refusal().empty()) {
    return "cannot join the broadcast group: " + link_.broadcast_refusal();
  }
  return fmt::format(
      "the SA at LID {} has not answered the join of the broadcast group; if that lasts, see with "
      "sminfo whether a subnet manager runs, and restart it",
      raw(status.sm_lid));
}

void Network::attach(const hca::OpenPort& port, DataPath& path, Instant now) {
  const hca::PortStatus& status = port.status;
  link_.connect(path, status.gid);
  attached_as_ = status;
  tell_steering(path.receivers(), now);
  interface_->set_loopback(port_.run.loopback, loop_ = std::nullopt);
  std::vector<Qpn> others = path.send_qpns();
  others.insert(others.end(), path.receivers().qpns().begin() + 1, path.receivers().qpns().end());
  interface_->attach(
      {status.gid, status.lid, path.receive_qpn(), std::move(others), status.active_mtu}, now);
  on_subnet_change(port);
}

void Network::tell_steering(const Receivers& receivers, Instant now) {
  rss_changes_ = port_.rss_changes;
  const std::vector<Qpn>& qpns = receivers.qpns();
  // Without RSS nearly every packet is for queue 0, so peers should stay with its QP.
  if (qpns.size() == 1 || !port_.rss.enabled()) return interface_->set_steering(std::nullopt, now);
  Rss::Settings settings = port_.rss.settings();
  for (std::uint8_t& queue : settings.table) queue %= qpns.size();
  ipoib::Steering steering{qpns, settings.key, settings.hash_types, {}};
  steering.set_table(settings.table);
  interface_->set_steering(std::move(steering), now);
}

void Network::loop_back(DataPath& data_path) {
  const auto route = interface_->broadcast_group() ? data_path.resources().route_to_self(
                                                         *attached_as_, data_path.receive_qpn())
                                                   : std::nullopt;
  if (std::exchange(loop_, route) != route) interface_->set_loopback(true, route);
}

void Network::on_subnet_change(const hca::OpenPort& port) {
  watchdog_.reset();
  subscribed_ = port.mad->receives_reports();
  if (!subscribed_) return;
  for (const mad::Trap trap : kTraps) engine_.submit(mad::sa::subscribe(trap), {});
}

void Network::detach(Instant now) {
  if (!attached_as_) return;
  watchdog_.reset();
  interface_->detach(now);
  link_.disconnect();
  attached_as_.reset();
  if (!std::exchange(subscribed_, false)) return;
  for (const mad::Trap trap : kTraps) link_.submit_cleanup(mad::sa::unsubscribe(trap));
}

void Network::drop_data_path(Instant now) {
  detach(now);
  stalled_ = false;
}

Instant Network::poll(Instant now, mad::UmadPort& mad, bool readable, DataPath* data_path) {
  if (readable || now >= engine_.next_deadline()) engine_.poll(now, mad);
  link_.report_to(*interface_, now);
  if (data_path != nullptr) {
    follow_receivers(data_path->receivers(), now);
    if (port_.run.loopback && attached_as_) loop_back(*data_path);
    take_datagrams(*data_path, now);
    take_frames(now);
  }
  const Instant interface_due = interface_->poll(now);
  if (data_path != nullptr) {
    data_path->resources().poll(now);
    watch(*data_path, now);
  }
  if (now >= engine_.next_deadline()) engine_.poll(now, mad);
  return std::min(interface_due, engine_.next_deadline());
}

void Network::follow_receivers(const Receivers& receivers, Instant now) {
  const std::uint64_t bursts = receivers.bursts();
  if (std::exchange(rx_bursts_, bursts) < bursts) interface_->on_polled(now);
  Snapshot::Totals& counted = port_.snapshot.counted;
  std::uint64_t lost = counted.service[Stat::kRxOutOfBuffer].get();
  for (const Counters& qp : std::span{counted.rx_qps}.first(port_.run.rx_qps)) {
    lost += qp[Stat::kRxControlOverflow].get();
  }
  if (std::exchange(arrivals_lost_, lost) != lost) interface_->on_arrivals_lost(now);
  if (!attached_as_ || receivers.qpns().size() == 1) return;
  if (rss_changes_ != port_.rss_changes) tell_steering(receivers, now);
  const std::uint64_t before = interface_->pins_renewed();
  receivers.first().take_senders([&](Lid lid) { interface_->on_unicast_at_first_qp(lid, now); });
  counted.service[Stat::kRxPinsRenewed].add(interface_->pins_renewed() - before);
}

void Network::take_datagrams(DataPath& data_path, Instant now) {
  ExceptionRing::Record record;
  for (const auto& qp : data_path.receivers().qps()) {
    for (unsigned count = 0; count < kDatagramsInStep && qp->exceptions().pop(record); ++count) {
      if (attached_as_) interface_->on_control(record.view(), record.arrival, now);
    }
  }
}

// What cannot go now stays in the queues' rings, where it pushes back and is not dropped.
void Network::take_frames(Instant now) {
  if (!interface_->broadcast_group() && !port_.snapshot.link_given_up) return;
  if (link_.take_congested()) (void)interface_->poll(now);
  ExceptionRing::Record record;
  for (std::uint16_t queue = 0; queue < port_.run.tx_queues; ++queue) {
    ExceptionRing& ring = port_.queues.tx[queue]->exceptions;
    for (unsigned count = 0; count < kFramesInStep && !link_.is_congested() && ring.pop(record);
         ++count) {
      if (record.is_question()) {
        interface_->on_waiting({record.question.destination, queue}, record.bytes.data(),
                               record.question.frame_length, now);
      } else {
        interface_->on_outbound(record.view(), now);
      }
    }
  }
}

void Network::watch(DataPath& data_path, Instant now) {
  if (!attached_as_ || !interface_->broadcast_group()) return watchdog_.reset();
  if (!watchdog_) watchdog_.emplace(port_.devargs.watchdog, is_full_member(data_path.pkey()->key));
  if (!watchdog_->is_due(now)) return;
  const auto to_self = data_path.resources().route_to_self(*attached_as_, data_path.receive_qpn());
  const std::optional<TxQp::Progress> sends = data_path.control_progress();
  if (!sends) return;
  const RxQp& rx_qp = data_path.receivers().first();
  Watchdog::Observation seen{
      .receives = port_.snapshot.counted.rx_qps.front()[Stat::kRxArrivals].get(),
      .service_posted = sends->posted,
      .service_completed = sends->completed};
  using Role = RxQp::Role;
  for (const Role role : {Role::kApplication, Role::kHelper, Role::kPoller, Role::kStandIn}) {
    seen.polls += rx_qp.polls(role);
  }
  for (const Counters& queue : port_.snapshot.counted.tx) {
    seen.refused_bursts += queue[Stat::kTxQueueFull].get();
    seen.sent += queue[Stat::kTxPackets].get();
  }
  const Watchdog::Verdict verdict = watchdog_->check(seen, now);
  stalled_ = verdict == Watchdog::Verdict::kStalled;
  if (verdict != Watchdog::Verdict::kSendProbe || !to_self) return;
  const auto token = std::bit_cast<std::array<std::uint8_t, 8>>(data_path.probe_token());
  if (data_path.send_control(*to_self, hca::kExperimentalEtherType, token, 0)) {
    watchdog_->on_probe_sent();
  }
}

}  // namespace ibpmd::driver
