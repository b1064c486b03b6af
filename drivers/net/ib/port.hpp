// One net_ib port in the primary process. It turns the application's calls, which wait for their
// outcome, into steps of the lifecycle, which never waits. Every wait here has a deadline.
#pragma once

#include <mutex>

#include "control/lifecycle.hpp"
#include "control/services.hpp"
#include "control/status_board.hpp"
#include "ibpmd/base/fd.hpp"

namespace ibpmd::driver {

// Any thread may call it. Failures are thrown.
class Port {
 public:
  // Opens the device, and makes the port known to find().
  static std::shared_ptr<Port> probe(rte_eth_dev& ethdev, Devargs devargs);
  // Null for a port of another driver, a closed one, and in a secondary process.
  [[nodiscard]] static std::shared_ptr<Port> find(std::uint16_t port_id) noexcept;

  Port(rte_eth_dev& ethdev, Devargs devargs);

  // Returns with the link up, unless the fabric does not allow that within a moment.
  void start(const RunConfig& config);
  void stop();
  void reset();
  void set_link(bool up);
  // Stops the port if need be. Call it once, and nothing after it.
  void close() noexcept;

  // Sends a MAD request, and waits for its outcome.
  [[nodiscard]] mad::Reply<mad::Response> call(mad::Request request, const mad::Options& options);

  // Runs `work` with the control lock held, and then a step, so that what it changed takes effect.
  template <class Work>
  auto with(Work work) {
    const Lock lock = lock_open_port();
    const StepOnExit step{*this};
    return work(state_, lifecycle_);
  }

  [[nodiscard]] bool mad_is_on_service() const noexcept { return mad_on_service_; }

 private:
  using Lock = std::unique_lock<std::mutex>;

  struct StepOnExit {
    ~StepOnExit() { port.step(); }
    Port& port;
  };

  [[nodiscard]] Lock lock_open_port();
  Lifecycle::Wakers step() noexcept;
  // Steps until `done`, so it needs no service. The lock is free while it waits. False at the end
  // of its patience.
  bool drive(Lock& lock, Duration patience, const std::function<bool()>& done);
  // The same for a request that ends with `done`, an error or a wedged adapter.
  void drive_request(Lock& lock, const std::function<bool()>& done);
  void bring_to_rest(Lock& lock);
  void leave_groups(Lock& lock);
  void learn_mtu(Lock& lock);
  void begin_background_work();
  void stand_in_for_service();

  Services& services_;
  std::mutex& control_;
  PortState state_;
  Lifecycle lifecycle_;
  StatusBoard board_;
  bool probed_ = false;
  bool closed_ = false;

  std::atomic<bool> mad_on_service_{false};
  Fd alarm_;
  Fd closing_;  // Readable once the control thread should end.
  std::optional<ControlThread> control_thread_;
};

}  // namespace ibpmd::driver
