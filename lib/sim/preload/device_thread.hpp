// The process's Adapter, its lock, and the thread that runs it.
#pragma once

#include "ibpmd/sim/adapter/adapter.hpp"

namespace ibpmd::sim {

class DeviceThread {
 public:
  // Use of the adapter by any other thread.
  class Access {
   public:
    explicit Access(DeviceThread& device);
    Adapter* operator->() const { return &device_.adapter_; }
    Adapter& operator*() const { return device_.adapter_; }

   private:
    DeviceThread& device_;
    std::unique_lock<std::mutex> lock_;
  };

  DeviceThread();

  // Starts it if need be. Throws Errno if the daemon is gone.
  static DeviceThread& get();
  // Null until a verbs device is opened.
  static DeviceThread* peek();
  static void set_paused(bool paused);

  // For calls that may hang, and so must not hold the lock.
  HostClient& daemon() { return adapter_.daemon(); }
  // Makes the thread look at the queues now, and often for a while.
  void wake() { eventfd_write(adapter_.wake_fd(), 1); }

 private:
  [[noreturn]] void run();
  // Returns how long to sleep.
  std::optional<Duration> work();
  void sleep(std::optional<Duration> time);

  Adapter adapter_;
  std::mutex mutex_;
  std::atomic<unsigned> waiting_{};
  Instant last_activity_;
  bool has_daemon_ = true;
};

}  // namespace ibpmd::sim
