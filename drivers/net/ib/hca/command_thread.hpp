// Runs every call that can sleep in the kernel or in firmware, in order, each with a deadline.
#pragma once

#include <list>
#include <memory>
#include <optional>
#include <string_view>

#include "control_thread.hpp"
#include "hca/adapter.hpp"
#include "ibpmd/base/stopwatch.hpp"

namespace ibpmd::driver {

// Nothing waits for a command. One that does not return holds up those behind it, and they run when
// it does. So abandoning the thread loses nothing: it closes the adapter whenever it can.
class CommandThread {
 public:
  explicit CommandThread(Duration deadline);
  ~CommandThread() { finish(Duration::zero()); }

  // `work` gets the adapter, on the thread. `done` gets a Result of what that returned or threw,
  // in collect(). The thread may be the one that destroys both, so they own nothing of the port.
  template <class Work, class Done>
  void run(std::string_view step, Work work, Done done, Duration extra_time = {}) {
    submit(std::make_unique<Command<Work, Done>>(std::move(work), std::move(done)), step,
           extra_time);
  }

  // For clearing up, where a failure changes nothing.
  template <class Work>
  void run(std::string_view step, Work work) {
    run(step, std::move(work), [](const auto&) {});
  }

  void collect();
  // Readable when collect() has something to do.
  [[nodiscard]] int fd() const noexcept;
  // The step of a command that is past its deadline. Call it often. Time does not count while the
  // process is paused, or the thread waits for a CPU.
  [[nodiscard]] std::optional<std::string_view> overdue(Instant now);

  // Lets the thread run what is queued, close the adapter and end. False if it takes longer.
  bool finish(Duration patience) noexcept;

 private:
  struct Job {
    virtual ~Job() = default;
    virtual void execute(hca::Adapter& adapter) noexcept = 0;
    virtual void complete() = 0;

    std::string_view step;
    Duration allowed{};
  };

  template <class Work, class Done>
  class Command final : public Job {
    using Returned = std::invoke_result_t<Work&, hca::Adapter&>;
    using Outcome = std::conditional_t<std::is_void_v<Returned>, Status, Result<Returned>>;

   public:
    Command(Work work, Done done) : work_{std::move(work)}, done_{std::move(done)} {}

    void execute(hca::Adapter& adapter) noexcept override {
      try {
        if constexpr (std::is_void_v<Returned>) {
          work_(adapter);
          outcome_.emplace();
        } else {
          outcome_.emplace(work_(adapter));
        }
      } catch (...) {
        outcome_.emplace(current_error());
      }
    }
    void complete() override { done_(std::move(*outcome_)); }

   private:
    Work work_;
    Done done_;
    std::optional<Outcome> outcome_;
  };

  struct Shared;

  // What overdue() has seen since the adapter last answered.
  struct Silence {
    Instant since{};
    Instant looked{};
    Stopwatch stopwatch{};
    Duration asleep{};
    std::optional<Duration> cpu_at_first{};
    Duration on_cpu{};
  };

  void submit(std::unique_ptr<Job> job, std::string_view step, Duration extra_time);
  static void serve(Shared& shared) noexcept;

  Duration deadline_;
  Silence silence_;
  std::shared_ptr<Shared> shared_;
  ControlThread thread_;
};

}  // namespace ibpmd::driver
