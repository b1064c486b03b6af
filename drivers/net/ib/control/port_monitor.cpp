#include "control/port_monitor.hpp"

namespace ibpmd::driver {
namespace {

constexpr std::chrono::milliseconds kQueryPeriod{250};

}  // namespace

void PortMonitor::read_events(const hca::OpenPort& device) {
  ibv_async_event event{};
  while (ibv_get_async_event(device.context, &event) == 0) {
    const bool is_qp_error = event.event_type == IBV_EVENT_QP_FATAL ||
                             event.event_type == IBV_EVENT_QP_REQ_ERR ||
                             event.event_type == IBV_EVENT_QP_ACCESS_ERR;
    const bool was_provoked = is_qp_error && hca::is_trial(event.element.qp);
    // At once, because destroying a QP or CQ waits for this.
    ibv_ack_async_event(&event);
    if (was_provoked) continue;
    switch (is_qp_error ? IBV_EVENT_QP_FATAL : event.event_type) {
      case IBV_EVENT_DEVICE_FATAL:
      case IBV_EVENT_CQ_ERR:
      case IBV_EVENT_QP_FATAL:
        return listener_.on_fault(
            {EIO, fmt::format("the adapter reports a {}", ibv_event_type_str(event.event_type))});
      case IBV_EVENT_CLIENT_REREGISTER:
      case IBV_EVENT_SM_CHANGE:
      // The port may be active again by the time it is asked, and the SM has forgotten it.
      case IBV_EVENT_PORT_ERR:
        reregister_ = reregister_ || event.element.port_num == device.identity.port;
        [[fallthrough]];
      case IBV_EVENT_PORT_ACTIVE:
      case IBV_EVENT_LID_CHANGE:
      case IBV_EVENT_PKEY_CHANGE:
      case IBV_EVENT_GID_CHANGE:
        port_changed_ = port_changed_ || event.element.port_num == device.identity.port;
        break;
      default:
        break;
    }
  }
  if (const int error = errno; error != EAGAIN && error != EINTR) {
    listener_.on_fault({error, "cannot read the adapter's events: " + errno_text(error)});
  }
}

void PortMonitor::poll(Instant now, bool regularly) {
  if (query_under_way_ || !(port_changed_ || (regularly && now >= next_query_))) return;
  commands_.run(
      "querying the port",
      [with_pkeys = port_changed_](hca::Adapter& adapter) { return adapter.query(with_pkeys); },
      [this, reregister = reregister_](Result<hca::PortReading> reading) {
        query_under_way_ = false;
        if (!reading) return listener_.on_fault(reading.error());
        count_missed(reading->out_of_buffer);
        listener_.on_status(std::move(reading->status), reregister);
      });
  query_under_way_ = true;
  port_changed_ = reregister_ = false;
  next_query_ = now + kQueryPeriod;
}

void PortMonitor::count_missed(std::optional<std::uint32_t> out_of_buffer) noexcept {
  if (!last_ || !out_of_buffer) return;
  // It has 32 bits, and wraps.
  missed_.add(static_cast<std::uint32_t>(*out_of_buffer - *last_));
  last_ = out_of_buffer;
}

}  // namespace ibpmd::driver
