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

std::optional<std::string_view> CommandThread::overdue(Instant now) const {
  const std::lock_guard lock{shared_->mutex};
  if (!shared_->running) return std::nullopt;
  const Job& job = *shared_->waiting.front();
  return now > shared_->last_answer.load() + job.allowed ? std::optional{job.step} : std::nullopt;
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
