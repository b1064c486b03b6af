#include "hca/adapter.hpp"

#include <fcntl.h>
#include <numa.h>

#include "ibpmd/ib/text.hpp"

namespace ibpmd::driver::hca {
namespace {

// Enough for one TSO packet of 64 KiB in small segments, with room for the next.
constexpr std::uint32_t kQueueCopyBytes = 256 * 1024;
constexpr std::uint32_t kServiceCopyBytes = 256 * 1024;
constexpr std::uint32_t kServiceEntries = 512;

MemoryRegion register_extent(const Device& device, const Extent& extent, bool writable) {
  return device.register_memory(reinterpret_cast<void*>(extent.start), extent.size, writable);
}

// As in DPDK's mlx5 driver.
bool relaxed_ordering_slows_this_cpu() {
#ifdef __x86_64__
  return __builtin_cpu_is("haswell") || __builtin_cpu_is("broadwell");
#else
  return false;
#endif
}

}  // namespace

OpenPort Adapter::open(const PortChoice& choice, bool wants_reports) {
  Device opened = guids_ ? find_again() : Device{choice};
  OpenPort port{opened.identity(), opened.query(true), opened.context(), nullptr};
  mad_ = value_or_throw(mad::UmadPort::open(
      {.device = port.identity.device, .port = port.identity.port, .reports = wants_reports}));
  port.mad = mad_.get();
  guids_ = {port.identity.node_guid, port.identity.guid};
  device_.emplace(std::move(opened));
  // The providers allocate the rings, on this thread.
  if (port.identity.numa_node >= 0 && numa_available() == 0) {
    numa_set_preferred(port.identity.numa_node);
  }
  return port;
}

// The node GUID is known without a command, so other adapters, which may be wedged, are left alone.
// Virtual functions can share one.
Device Adapter::find_again() const {
  Error error{ENODEV, fmt::format("the device with port GUID {} is away", to_string(guids_->port))};
  for (const std::string& name : devices_with(guids_->node)) {
    try {
      return Device{{name, guids_->port, 0}};
    } catch (const Failure& failure) {
      if (failure.code() != ENODEV) error = current_error();
    }
  }
  throw Failure{error};
}

BuiltQueues Adapter::build_queues(const QueuePlan& plan) {
  BuiltQueues built;
  built.port = query(true);
  if (built.port.status.active()) built.pkey = find_pkey(built.port.status, plan.pkey);
  choose_ordering(plan, built);
  choose_access(plan, built);
  if (refused_destroys == 0) device().release_memory();  // The self-check's.

  auto fresh = std::make_unique<Queues>();
  for (const Extent& extent : plan.receive_memory) {
    fresh->receive_regions.push_back(register_extent(device(), extent, true));
    built.receive_regions.push_back({extent, fresh->receive_regions.back()->lkey});
  }
  const auto add = [&](EndpointShape shape) -> const Endpoint& {
    shape.access = built.access;
    shape.pkey_index = built.pkey ? built.pkey->index : 0;
    return fresh->endpoints.emplace_back(device(), shape);
  };
  fresh->channel.reset(
      made(ibv_create_comp_channel(device().context()), "create a completion channel"));
  built.channel = fresh->channel.get();
  built.device_fd = device().context()->cmd_fd;
  done(fcntl(built.channel->fd, F_SETFL, O_NONBLOCK), "set up the completion channel");
  const DirectOptions options = built.access == Access::kDirect ? direct_options_ : DirectOptions{};
  built.compact_av = options.compact_av;
  for (const ReceivePlan& receive : plan.receive) {
    const bool scratch =
        !plan.may_omit_scratch || !(receive.holds_any_datagram || options.overlong_is_harmless);
    EndpointShape shape{.receive_entries = receive.entries,
                        .receive_sges = receive.mbufs + (scratch ? 1 : 0),
                        .channel = built.channel};
    if (plan.single_qp) {
      shape.send_entries = plan.send_entries.empty() ? kServiceEntries : plan.send_entries.front();
      shape.copy_bytes = kQueueCopyBytes;
    }
    built.receive.push_back(add(shape).receive_queue());
    if (!scratch) built.receive.back().buffer = {};
  }
  if (plan.single_qp) {
    built.send.push_back(fresh->endpoints.front().send_queue());
  } else {
    for (const std::uint32_t entries : plan.send_entries) {
      built.send.push_back(
          add({.send_entries = entries, .copy_bytes = kQueueCopyBytes}).send_queue());
    }
    built.service =
        add({.send_entries = kServiceEntries, .copy_bytes = kServiceCopyBytes}).send_queue();
  }
  queues_ = std::move(fresh);
  return built;
}

void Adapter::choose_ordering(const QueuePlan& plan, BuiltQueues& built) {
  if (plan.relaxed_ordering) {
    relaxed_ordering_ = *plan.relaxed_ordering;
  } else if (plan.check_direct_path) {
    std::string doubt;
    device().set_relaxed_ordering(true);
    if (!built.pkey) {
      doubt = "the port is not active";
    } else if (relaxed_ordering_slows_this_cpu()) {
      doubt = "it slows Haswell and Broadwell processors down";
    } else if (const auto problem = check_relaxed_ordering(device(), built.port.status)) {
      doubt = "its self-check failed: " + *problem;
    }
    relaxed_ordering_ = doubt.empty() || device().requires_relaxed_ordering();
    if (!relaxed_ordering_) built.why_not_relaxed = std::move(doubt);
  }
  device().set_relaxed_ordering(relaxed_ordering_);
}

void Adapter::choose_access(const QueuePlan& plan, BuiltQueues& built) {
  if (plan.access == Access::kVerbs) return;
  const Identity& identity = device().identity();
  if (!identity.is_mlx5) {
    built.why_not_direct = built.port.status.device + " is not an mlx5 adapter";
  } else if (plan.check_direct_path && built.pkey) {
    direct_options_ = {plan.may_compact_av,
                       plan.may_omit_scratch &&
                           !std::ranges::all_of(plan.receive, &ReceivePlan::holds_any_datagram)};
    if (const auto problem = check_direct_path(device(), built.port.status, direct_options_)) {
      built.why_not_direct = "its self-check failed: " + *problem;
    }
  }
  if (built.why_not_direct.empty()) {
    built.access = Access::kDirect;
  } else if (plan.access == Access::kDirect) {
    fail(ENOTSUP, "cannot use path=direct: {}. Use path=auto or path=verbs", built.why_not_direct);
  }
}

Adapter::Teardown Adapter::destroy_queues(bool suspect) noexcept {
  std::uint64_t unread = 0;
  if (queues_) {
    for (Endpoint& endpoint : queues_->endpoints) unread += endpoint.stop_receiving();
  }
  queues_.reset();
  // A failed mlx5 reports success for a destroy that never reached it, but fails a query.
  const bool released = !suspect && refused_destroys == 0 && answers();
  if (released) device_->release_memory();
  return {released, unread};
}

bool Adapter::answers() noexcept {
  ibv_port_attr ignored{};
  return device_ && ibv_query_port(device_->context(), device_->identity().port, &ignored) == 0;
}

void Adapter::close_device() noexcept {
  queues_.reset();
  device_.reset();
  refused_destroys = 0;
}

PortReading Adapter::query(bool with_pkeys) {
  return {device().query(with_pkeys), out_of_buffer()};
}

std::optional<std::uint32_t> Adapter::out_of_buffer() const {
  return device_ ? device_->out_of_buffer() : std::nullopt;
}

AddressView Adapter::add_address(std::uint32_t index, const Path& path, bool with_grh) {
  std::vector<AddressHandle>& addresses = queues().addresses;
  if (index >= addresses.size()) addresses.resize(index + 1);
  addresses[index] = device().make_address(path, with_grh);
  return view_of(device(), addresses[index]);
}

void Adapter::remove_address(std::uint32_t index) { queues().addresses.at(index).reset(); }

std::uint32_t Adapter::add_region(std::uint32_t slot, const Extent& extent) {
  return (queues().send_regions[slot] = register_extent(device(), extent, false))->lkey;
}

void Adapter::remove_region(std::uint32_t slot) { queues().send_regions.erase(slot); }

void Adapter::set_qkey(QKey qkey) {
  for (Endpoint& endpoint : queues().endpoints) endpoint.set_qkey(qkey);
}

void Adapter::attach(const Gid& group, Lid mlid) { queues().endpoints.front().attach(group, mlid); }

void Adapter::detach(const Gid& group) { queues().endpoints.front().detach(group); }

Device& Adapter::device() {
  if (!device_) fail(ENODEV, "the device is closed");
  return *device_;
}

Adapter::Queues& Adapter::queues() {
  if (!queues_) fail(ENODEV, "the queues are gone");
  return *queues_;
}

}  // namespace ibpmd::driver::hca
