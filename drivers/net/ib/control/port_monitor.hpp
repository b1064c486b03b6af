// Keeps up with an open device: its events, the state of its port, and its drop counter.
#pragma once

#include <functional>

#include "counters.hpp"
#include "hca/command_thread.hpp"

namespace ibpmd::driver {

class PortMonitor {
 public:
  struct Listener {
    std::function<void(hca::PortStatus, bool reregister)> on_status;
    std::function<void(const Error&)> on_fault;
  };

  PortMonitor(CommandThread& commands, Counter& missed, Listener listener)
      : commands_{commands}, missed_{missed}, listener_{std::move(listener)} {}

  // When the event descriptor is readable.
  void read_events(const hca::OpenPort& device);
  // Asks for the port's state after an event; and now and then if `regularly`, since no event tells
  // of a new SM LID or of firmware that has stopped answering.
  void poll(Instant now, bool regularly);

  // The counter is the port's, so only what it gains while we have a receive QP is ours.
  void start_counting(std::optional<std::uint32_t> out_of_buffer) noexcept {
    last_ = out_of_buffer;
  }
  void count_missed(std::optional<std::uint32_t> out_of_buffer) noexcept;
  void stop_counting() noexcept { last_.reset(); }

 private:
  CommandThread& commands_;
  Counter& missed_;
  const Listener listener_;
  bool query_under_way_ = false;
  bool port_changed_ = false;
  bool reregister_ = false;
  Instant next_query_{};
  std::optional<std::uint32_t> last_;
};

}  // namespace ibpmd::driver
