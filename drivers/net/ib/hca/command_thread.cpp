#include "hca/command_thread.hpp"

#include <sys/eventfd.h>

#include <condition_variable>

#include "ibpmd/base/fd.hpp"

namespace ibpmd::driver {

struct CommandThread::Shared {
  Shared() {
    if (!wake) fail(errno, "cannot create an eventfd: {}", errno_text(errno));
  }

  const Fd wake{eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
  std::mutex mutex;  // Never held during a command.
  std::condition_variable changed;
  // Lists, so that a job moves from one to the next without allocating.
  std::list<std::unique_ptr<Job>> waiting;  // The first may be running.
  std::list<std::unique_ptr<Job>> finished;
  bool running = false;
  std::atomic<Instant> last_answer{};
  bool ending = false;
  pid_t thread_id = 0;
};

CommandThread::CommandThread(Duration deadline)
    : deadline_{deadline},
      shared_{std::make_shared<Shared>()},
      thread_{"net_ib-command", [shared = shared_] { serve(*shared); }} {}

void CommandThread::submit(std::unique_ptr<Job> job, std::string_view step, Duration extra_time) {
  job->step = step;
  job->allowed = deadline_ + extra_time;
  const std::lock_guard lock{shared_->mutex};
  shared_->waiting.push_back(std::move(job));
  shared_->changed.notify_one();
}

void CommandThread::serve(Shared& shared) noexcept {
  hca::last_answer = &shared.last_answer;
  hca::Adapter adapter;
  std::unique_lock lock{shared.mutex};
  shared.thread_id = gettid();
  for (;;) {
    shared.changed.wait(lock, [&] { return shared.ending || !shared.waiting.empty(); });
    if (shared.waiting.empty()) return;
    Job& job = *shared.waiting.front();
    shared.running = true;
    hca::note_answer();
    lock.unlock();
    job.execute(adapter);
    lock.lock();
    shared.running = false;
    if (shared.finished.empty()) eventfd_write(shared.wake.get(), 1);
    shared.finished.splice(shared.finished.end(), shared.waiting, shared.waiting.begin());
  }
}

void CommandThread::collect() {
  for (;;) {
    std::unique_lock lock{shared_->mutex};
    if (shared_->finished.empty()) return;
    const std::unique_ptr<Job> job = std::move(shared_->finished.front());
    shared_->finished.pop_front();
    if (eventfd_t count = 0; shared_->finished.empty()) eventfd_read(fd(), &count);
    lock.unlock();
    job->complete();
  }
}

int CommandThread::fd() const noexcept { return shared_->wake.get(); }

std::optional<std::string_view> CommandThread::overdue(Instant now) {
  // Each look reads a file, and most commands are done before the first.
  constexpr std::chrono::milliseconds kLookInterval{10};
  std::unique_lock lock{shared_->mutex};
  if (!shared_->running) return std::nullopt;
  const std::string_view step = shared_->waiting.front()->step;
  const Duration allowed = shared_->waiting.front()->allowed;
  const Instant answered = shared_->last_answer.load();
  const pid_t thread_id = shared_->thread_id;
  lock.unlock();

  if (silence_.since != answered) {
    silence_ = {.since = answered, .looked = now};
    silence_.stopwatch.skip_to(now);
  }
  if (now - silence_.looked >= kLookInterval) {
    silence_.looked = now;
    if (is_runnable(thread_id)) silence_.stopwatch.skip_to(now);
    silence_.asleep = silence_.stopwatch.read(now);
    // The kernel may also spin while it waits for the firmware.
    const Duration cpu = thread_.cpu_time();
    if (!silence_.cpu_at_first) silence_.cpu_at_first = cpu;
    silence_.on_cpu = cpu - *silence_.cpu_at_first;
  }
  return silence_.asleep + silence_.on_cpu > allowed ? std::optional{step} : std::nullopt;
}

bool CommandThread::finish(Duration patience) noexcept {
  {
    const std::lock_guard lock{shared_->mutex};
    shared_->ending = true;
    shared_->changed.notify_one();
  }
  return thread_.join(patience);
}

}  // namespace ibpmd::driver
