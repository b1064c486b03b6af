#include "control_thread.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <rte_lcore.h>

#include <csignal>
#include <memory>

#include "compat/dpdk.hpp"
#include "failure.hpp"
#include "ibpmd/base/fd.hpp"
#include "ibpmd/base/stopwatch.hpp"

namespace ibpmd::driver {
namespace {

void run_body(void* argument) {
  const std::unique_ptr<std::function<void()>> body{static_cast<std::function<void()>*>(argument)};
  (*body)();
}

// EAL gives the spare CPUs, or with none the main lcore's. A single CPU is not enough: a busy
// real-time thread there, of this process or another, never lets go.
void spread_over_lcores(pthread_t thread) noexcept {
  cpu_set_t lcores{};
  for (unsigned lcore = 0; lcore < RTE_MAX_LCORE; ++lcore) {
    if (!rte_lcore_has_role(lcore, ROLE_RTE) && !rte_lcore_has_role(lcore, ROLE_SERVICE)) continue;
    cpu_set_t cpus = rte_lcore_cpuset(lcore);
    CPU_OR(&lcores, &lcores, &cpus);
  }
  cpu_set_t given{};
  pthread_getaffinity_np(thread, sizeof given, &given);
  cpu_set_t shared{};
  CPU_AND(&shared, &given, &lcores);
  if (CPU_COUNT(&given) > 1 && CPU_COUNT(&shared) == 0) return;
  CPU_OR(&given, &given, &lcores);
  pthread_setaffinity_np(thread, sizeof given, &given);
}

// The start of a thread's line in proc(5): "TID (NAME) STATE ", and then numbers.
class ThreadStat {
 public:
  explicit ThreadStat(pid_t thread) noexcept {
    std::array<char, 48> path{};
    snprintf(path.data(), path.size(), "/proc/self/task/%d/stat", thread);
    const Fd file{open(path.data(), O_RDONLY | O_CLOEXEC)};
    length_ = file ? std::max<ssize_t>(read(file.get(), text_.data(), text_.size()), 0) : 0;
  }

  [[nodiscard]] bool has(std::string_view words) const noexcept {
    return std::string_view{text_.data(), length_}.find(words) != std::string_view::npos;
  }

 private:
  std::array<char, 48> text_{};
  std::size_t length_ = 0;
};

void for_each_thread(const auto& visit) noexcept {
  DIR* const tasks = opendir("/proc/self/task");
  if (tasks == nullptr) return;
  while (const dirent* entry = readdir(tasks)) {
    if (const long thread = strtol(entry->d_name, nullptr, 10)) visit(static_cast<pid_t>(thread));
  }
  closedir(tasks);
}

// Zero for a thread that is not real-time.
int priority_of(pid_t thread) noexcept {
  sched_param parameters{};
  return sched_getparam(thread, &parameters) == 0 ? parameters.sched_priority : 0;
}

bool is_ours(pid_t thread) noexcept {
  return thread == gettid() || ThreadStat{thread}.has(" (net_ib-");
}

}  // namespace

bool is_runnable(pid_t thread) noexcept { return ThreadStat{thread}.has(") R "); }

bool outrank_real_time_threads() noexcept {
  cpu_set_t own{};
  sched_getaffinity(0, sizeof own, &own);
  int highest = 0;
  for_each_thread([&](pid_t thread) {
    const int priority = priority_of(thread);
    cpu_set_t shared{};
    if (priority <= highest || sched_getaffinity(thread, sizeof shared, &shared) != 0) return;
    CPU_AND(&shared, &shared, &own);
    if (CPU_COUNT(&shared) != 0 && !is_ours(thread)) highest = priority;
  });
  if (highest == 0) return true;
  const sched_param above{highest + 1};
  bool raised = true;
  for_each_thread([&](pid_t thread) {
    if (priority_of(thread) > highest || !is_ours(thread)) return;
    raised &= sched_setscheduler(thread, SCHED_FIFO, &above) == 0 || errno == ESRCH;
  });
  return raised;
}

ControlThread::ControlThread(const char* name, std::function<void()> body) {
  auto owned = std::make_unique<std::function<void()>>(std::move(body));
  // Applications stop their ports from signal handlers, which must not interrupt the port itself.
  sigset_t all;
  sigset_t previous;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &previous);
  const int error = create_control_thread<run_body>(thread_, name, owned.get());
  pthread_sigmask(SIG_SETMASK, &previous, nullptr);
  if (error != 0) fail(error, "cannot start thread {}: {}", name, errno_text(error));
  [[maybe_unused]] const auto* const now_the_threads = owned.release();
  spread_over_lcores(thread_);
}

ControlThread::~ControlThread() {
  if (!joined_) pthread_detach(thread_);
}

bool ControlThread::join(Duration patience) noexcept {
  for (Stopwatch waited; !joined_;) {
    const Duration left = std::max(patience - waited.read(Clock::now()), Duration::zero());
    // By the wall clock, since ThreadSanitizer knows no other timed join.
    const std::chrono::nanoseconds end = std::chrono::system_clock::now().time_since_epoch() +
                                         std::min(left, Stopwatch::kLongestGap / 2);
    const timespec limit{end.count() / std::nano::den, end.count() % std::nano::den};
    joined_ = pthread_timedjoin_np(thread_, nullptr, &limit) == 0;
    if (left == Duration::zero()) break;
  }
  return joined_;
}

Duration ControlThread::cpu_time() const noexcept {
  clockid_t clock{};
  timespec used{};
  if (!joined_ && pthread_getcpuclockid(thread_, &clock) == 0) clock_gettime(clock, &used);
  return std::chrono::seconds{used.tv_sec} + std::chrono::nanoseconds{used.tv_nsec};
}

}  // namespace ibpmd::driver
