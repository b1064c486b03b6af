#include "keeper.hpp"

#include <fmt/core.h>
#include <pthread.h>

#include <atomic>
#include <cerrno>
#include <condition_variable>
#include <csignal>
#include <mutex>
#include <system_error>
#include <thread>

#include "context.hpp"

namespace ibpmd::mad {
namespace {

std::atomic<int> unfinished_closes = 0;

// A client that was just destroyed may still own the methods that the next one asks for.
void await_earlier_closes() {
  using namespace std::chrono_literals;
  const Instant limit = Clock::now() + 1s;
  while (unfinished_closes > 0 && Clock::now() < limit) std::this_thread::sleep_for(1ms);
}

}  // namespace

// The mutex is never held across a call into the kernel.
struct Keeper::Shared {
  std::mutex mutex;
  std::condition_variable changed;
  std::optional<Status> opened;
  UmadPort* transport = nullptr;  // The thread owns it.
  std::optional<LocalPort> news;
  bool stale = false;
  bool closing = false;
};

Result<Keeper> Keeper::open(const UmadConfig& config, Duration timeout) {
  Keeper keeper{std::make_shared<Shared>()};
  Shared& shared = *keeper.shared_;
  try {
    std::thread{run, keeper.shared_, config}.detach();
  } catch (const std::system_error& error) {
    return Error{error.code().value(), fmt::format("cannot start a thread: {}", error.what())};
  }
  std::unique_lock lock{shared.mutex};
  shared.changed.wait_until(lock, after(Clock::now(), timeout),
                            [&shared] { return shared.opened.has_value(); });
  const Status opened = shared.opened.value_or(
      Error{ETIMEDOUT,
            "opening the umad device timed out: the adapter's firmware, or another process that is "
            "stuck closing the device, holds it; see the kernel's log"});
  lock.unlock();
  if (!opened) return opened.error();
  return keeper;
}

void Keeper::run(const std::shared_ptr<Shared>& shared, const UmadConfig& config) {
  // The program's signals are for its own threads.
  sigset_t signals;
  sigfillset(&signals);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  pthread_setname_np(pthread_self(), "ibpmd-umad");

  if (config.reports || !config.services.empty()) await_earlier_closes();
  auto transport = UmadPort::open(config);
  Result<LocalPort> port = transport ? (*transport)->query() : transport.error();
  std::unique_lock lock{shared->mutex};  // Released before `transport` is closed.
  shared->opened = port ? Status{} : port.error();
  shared->changed.notify_all();
  if (!port) return;
  shared->transport = transport->get();
  if (shared->closing) return;  // The caller has given up waiting.
  for (;;) {
    if (port) shared->news = *port;
    shared->changed.wait(lock, [&shared] { return shared->stale || shared->closing; });
    if (shared->closing) break;
    shared->stale = false;
    lock.unlock();
    port = (*transport)->query();
    lock.lock();
  }
  lock.unlock();
  transport->reset();
  --unfinished_closes;
}

Keeper::~Keeper() {
  if (!shared_) return;
  const std::lock_guard lock{shared_->mutex};
  if (shared_->transport != nullptr) ++unfinished_closes;
  shared_->closing = true;
  shared_->changed.notify_all();
}

UmadPort& Keeper::transport() const noexcept { return *shared_->transport; }

void Keeper::refresh() {
  const std::lock_guard lock{shared_->mutex};
  shared_->stale = true;
  shared_->changed.notify_all();
}

std::optional<LocalPort> Keeper::take_news() {
  const std::lock_guard lock{shared_->mutex};
  return std::exchange(shared_->news, std::nullopt);
}

}  // namespace ibpmd::mad
