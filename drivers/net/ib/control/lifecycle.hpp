// Brings a port's adapter and queues to the state that is wanted, and back to it after any fault.
//
//   Running -> Draining -> Quiescing -> Closing -> Idle -> Opening -> Idle -> Building -> Running
//
// Starting, stopping, a reset and a moved P_Key all go round this one loop. step() never blocks.
#pragma once

#include <poll.h>

#include "control/port_monitor.hpp"
#include "control/recovery.hpp"
#include "fabric/network.hpp"
#include "memory/quarantine.hpp"
#include "rte_pmd_ib.h"

namespace ibpmd::driver {

// Only the holder of the port's control lock calls it.
class Lifecycle {
 public:
  // What ends the wait for the next step.
  struct Wakers {
    std::array<pollfd, 4> fds;
    Instant deadline;
    Instant deadline_if_dozing;
  };

  // The first steps open the device.
  explicit Lifecycle(PortState& port);

  [[nodiscard]] Wakers step(Instant now) noexcept;
  // After a step, with the alarm set: whether the next can wait for `deadline_if_dozing`.
  [[nodiscard]] bool may_doze() noexcept;

  // While a request of the application's is under way, a failure ends it and is not tried again.
  void begin_request() noexcept;
  [[nodiscard]] const std::optional<Error>& request_error() const noexcept {
    return request_error_;
  }
  void end_request() noexcept { in_request_ = false; }

  void start() noexcept;
  void stop() noexcept;
  // A started port whose link is held down has no queues.
  void hold_link_down(bool down) noexcept { held_down_ = down; }
  // Closes the device and opens it again.
  void reset();
  // Lets the command thread close everything, and then drop `quarantine`, which may be null. False
  // if that has not happened in time.
  bool finish(Duration patience, std::unique_ptr<Quarantine> quarantine) noexcept;

  [[nodiscard]] bool is_started() const noexcept { return started_; }
  [[nodiscard]] bool is_open() const noexcept { return open_ && !discard_device_; }
  [[nodiscard]] bool is_running() const noexcept { return phase_ == Phase::kRunning; }
  [[nodiscard]] bool wants_queues() const noexcept { return started_ && !held_down_; }
  // Posted and waiting packets are being sent, for a moment, before the QPs go.
  [[nodiscard]] bool is_draining() const noexcept { return phase_ == Phase::kDraining; }
  // No QPs, and the adapter can reach no mbuf.
  [[nodiscard]] bool is_at_rest() const noexcept;
  [[nodiscard]] bool is_wedged() const noexcept { return wedged_in_.has_value(); }
  [[nodiscard]] Error wedge_error() const;
  // The QPs are gone, but the adapter may not have let go of their mbufs.
  [[nodiscard]] bool adapter_has_mbufs() const noexcept { return adapter_has_mbufs_; }
  [[nodiscard]] rte_pmd_ib_state state() const noexcept;
  // Empty while the link is up.
  [[nodiscard]] std::string link_down_reason() const;

  // These two are there once the device has been open, and tell of its last state.
  [[nodiscard]] const hca::OpenPort& device() const noexcept { return device_; }
  [[nodiscard]] Network& network() const noexcept { return *network_; }
  [[nodiscard]] DataPath* data_path() const noexcept { return data_path_.get(); }
  [[nodiscard]] const Recovery& recovery() const noexcept { return recovery_; }
  [[nodiscard]] std::optional<ipoib::Membership> broadcast_group() const;

 private:
  enum class Phase : std::uint8_t {
    kIdle,
    kOpening,
    kBuilding,
    kRunning,
    kDraining,
    kQuiescing,
    kClosing
  };

  void advance(Instant now);
  void wait_for_bursts();
  void open_device();
  void on_opened(Result<hca::OpenPort> opened);
  void build_queues();
  void on_built(Result<hca::BuiltQueues> built);
  void destroy_queues();
  void close_device();

  [[nodiscard]] Instant serve(Instant now);
  void follow_port(bool reregister);
  void check_health(Instant now);
  void keep_time(Instant now) noexcept;
  [[nodiscard]] bool has_drained();

  void fault(Error cause);
  void attempt_failed(Error error);
  void announce(Recovery::Event event, std::string_view why) const noexcept;

  PortState& port_;
  CommandThread commands_;
  PortMonitor monitor_;
  Recovery recovery_;
  std::unique_ptr<Network> network_;
  std::unique_ptr<DataPath> data_path_;

  // What is wanted.
  bool started_ = false;
  bool held_down_ = false;
  bool discard_device_ = false;
  bool rebuild_queues_ = false;
  bool in_request_ = false;
  std::optional<Error> request_error_;

  // What is.
  Phase phase_ = Phase::kIdle;
  bool open_ = false;
  hca::OpenPort device_{};
  std::optional<std::string_view> wedged_in_;
  bool held_by_burst_ = false;
  bool adapter_has_mbufs_ = false;
  Instant last_step_{};
  Instant link_last_up_{};  // Or when the port was started.
  Duration run_time_{};     // Without the pauses of the process.
  Duration drain_until_{};  // By `run_time_`.
  Instant running_since_{};
  std::optional<PKey> partition_;              // Fixed when the port is first seen active.
  std::optional<hca::Access> checked_access_;  // Fixed by the first queues of each start.
};

}  // namespace ibpmd::driver
