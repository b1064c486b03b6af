#include "ibpmd/sim/preload/device_thread.hpp"

#include <poll.h>
#include <sys/prctl.h>

#include <csignal>

#include "ibpmd/sim/preload/host.hpp"

namespace ibpmd::sim {
namespace {

using namespace std::chrono_literals;

constinit PerProcess<DeviceThread> device_thread;
constinit std::atomic<bool> device_paused{};

constexpr Duration kShortestNap = 30us;
// Until then arrivals wait for the next nap to end, which spares their sender a system call.
constexpr Duration kWakeOnArrivalAfter = 150us;

// The longer the queues have been quiet, the longer a send may wait for the adapter to notice it.
Duration nap_after(Duration quiet) {
  return std::clamp<Duration>(quiet / 2, kShortestNap, std::clamp<Duration>(quiet / 64, 1ms, 10ms));
}

}  // namespace

DeviceThread::Access::Access(DeviceThread& device) : device_(device) {
  ++device.waiting_;
  lock_ = std::unique_lock(device.mutex_);
  --device.waiting_;
}

DeviceThread::DeviceThread() {
  // The application's signals must not land on a thread that it does not know of.
  sigset_t all, previous;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &previous);
  pthread_t thread{};
  const int error = pthread_create(
      &thread, nullptr, [](void* self) -> void* { static_cast<DeviceThread*>(self)->run(); }, this);
  pthread_sigmask(SIG_SETMASK, &previous, nullptr);
  require(error == 0, error);
  pthread_detach(thread);
}

DeviceThread& DeviceThread::get() { return device_thread.get(); }
DeviceThread* DeviceThread::peek() { return device_thread.peek(); }

void DeviceThread::set_paused(bool paused) {
  device_paused = paused;
  if (DeviceThread* device = peek()) {
    const Access wait_for_the_pass_to_end(*device);
    device->wake();
  }
}

void DeviceThread::run() {
  const InsideSimulator inside;
  prctl(PR_SET_NAME, "ibpmd-sim-hca");
  use_every_cpu();  // Not the one CPU on which the thread that opened the device spins.
  wake_promptly();
  for (;;) {
    const std::optional<Duration> nap = work();
    if (nap != Duration{})
      sleep(nap);
    else if (waiting_ != 0)  // The mutex is not fair.
      sleep(kShortestNap);
  }
}

std::optional<Duration> DeviceThread::work() {
  const std::lock_guard lock(mutex_);
  if (device_paused) {
    adapter_.take_notices();
    return std::nullopt;
  }
  const bool worked = adapter_.work_a_while() != 0;
  const Instant now = Clock::now();
  if (worked) {
    last_activity_ = now;
    return Duration{};
  }
  const Duration quiet = now - last_activity_;
  if (quiet < kWakeOnArrivalAfter || !adapter_.prepare_to_sleep()) return kShortestNap;
  return adapter_.needs_polling() ? std::optional(nap_after(quiet)) : std::nullopt;
}

void DeviceThread::sleep(std::optional<Duration> time) {
  std::array<pollfd, 2> watched{
      {{adapter_.wake_fd(), POLLIN, 0}, {has_daemon_ ? daemon().fd() : -1, POLLRDHUP, 0}}};
  const timespec timeout{0, time.value_or(Duration{}).count()};
  if (ppoll(watched.data(), watched.size(), time ? &timeout : nullptr, nullptr) <= 0) return;
  eventfd_t wakes = 0;
  eventfd_read(adapter_.wake_fd(), &wakes);
  last_activity_ = Clock::now();
  if (!watched[1].revents) return;
  has_daemon_ = false;
  const std::lock_guard lock(mutex_);
  adapter_.lose_daemon();
}

}  // namespace ibpmd::sim
