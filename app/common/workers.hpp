// Polling loops, spread over the lcores that are free.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <thread>
#include <vector>

namespace ibpmd::app {

// Written by one thread and read by any, at the price of a plain store.
class Counter {
 public:
  void operator+=(std::uint64_t amount) { *this = get() + amount; }
  Counter& operator=(std::uint64_t value) {
    value_.store(value, std::memory_order_relaxed);
    return *this;
  }
  [[nodiscard]] std::uint64_t get() const { return value_.load(std::memory_order_relaxed); }

 private:
  std::atomic<std::uint64_t> value_{0};
};

// What a loop does when it finds no work. A simulated adapter is a thread that needs the CPU.
enum class Idle { kSpin, kNap };
void pause_for(Idle idle);

// Calls step(job) for each job below `jobs`, over and over, until it is destroyed. A job stays on
// one lcore. With no worker lcore to spare, a thread beside the main lcore does them all.
class Workers {
 public:
  // Says whether it found work. It must not throw.
  using Step = std::function<bool(std::size_t job)>;

  Workers(std::size_t jobs, Idle idle, Step step);
  Workers(const Workers&) = delete;
  Workers& operator=(const Workers&) = delete;
  ~Workers();

  // The main lcore stands for the thread beside it.
  [[nodiscard]] unsigned lcore_of(std::size_t job) const;

 private:
  void loop(std::size_t first_job) const;

  std::size_t jobs_;
  Idle idle_;
  Step step_;
  std::vector<unsigned> lcores_;
  std::atomic<bool> stopping_{false};
  std::thread thread_;
};

}  // namespace ibpmd::app
