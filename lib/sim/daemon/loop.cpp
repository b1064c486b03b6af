#include "ibpmd/sim/daemon/loop.hpp"

#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/timerfd.h>

#include <array>

namespace ibpmd::sim {

Loop::Loop()
    : epoll_(epoll_create1(EPOLL_CLOEXEC)),
      alarm_(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK)) {
  require(epoll_ && alarm_, EMFILE);
  scheduler_.advance(Clock::now());
  watch(alarm_.get(), EPOLLIN | EPOLLET, [this] { alarm_at_ = kNever; });
}

void Loop::watch(int fd, uint32_t events, Action action) {
  const bool is_new = watched_.insert_or_assign(fd, std::move(action)).second;
  epoll_event event{events, {.fd = fd}};
  epoll_ctl(epoll_.get(), is_new ? EPOLL_CTL_ADD : EPOLL_CTL_MOD, fd, &event);
}

void Loop::unwatch(int fd) {
  if (watched_.erase(fd)) epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, fd, nullptr);
}

void Loop::run(const Action& settle) {
  while (!stopped_) {
    set_alarm();
    std::array<epoll_event, 64> ready;
    const int count = epoll_wait(epoll_.get(), ready.data(), ready.size(), -1);
    scheduler_.advance(Clock::now());
    for (int i = 0; i < count; ++i) {
      const auto found = watched_.find(ready[i].data.fd);
      if (found != watched_.end()) Action(found->second)();  // A copy, as it may unwatch itself.
    }
    for (settle(); !deferred_.empty(); settle())
      for (const Action& action : std::exchange(deferred_, {})) action();
  }
}

// An alarm that rings early costs less than moving it each time a timer is cancelled.
void Loop::set_alarm() {
  if (scheduler_.next_deadline() >= alarm_at_) return;
  alarm_at_ = scheduler_.next_deadline();
  const auto time = std::div(alarm_at_.time_since_epoch().count(), Duration::period::den);
  const itimerspec setting{{}, {time.quot, time.rem}};
  timerfd_settime(alarm_.get(), TFD_TIMER_ABSTIME, &setting, nullptr);
}

Stream::Stream(Loop& loop, Fd socket, Loop::Action on_input)
    : loop_(loop), socket_(std::move(socket)), on_input_(std::move(on_input)) {
  update_watch();
}

Stream::~Stream() { loop_.unwatch(fd()); }

void Stream::send(ByteView bytes, std::vector<Fd> fds) {
  if (backlog() == 0)
    loop_.defer([weak = std::weak_ptr(self_)] {
      if (const auto self = weak.lock()) (*self)->flush();
    });
  append(output_, bytes);
  for (Fd& fd : fds) fds_.push_back(std::move(fd));
}

void Stream::flush() {
  if (backlog() == 0) return;
  const ssize_t count = send_with_fds(fd(), ByteView(output_).subspan(sent_), fds_);
  if (count > 0 || errno != EAGAIN) {
    fds_.clear();
    taken_ += std::max<ssize_t>(count, 0);
    sent_ += count > 0 ? count : backlog();  // Nobody will read the rest.
  }
  if (sent_ >= backlog()) output_.erase(output_.begin(), output_.begin() + std::exchange(sent_, 0));
  update_watch();
}

void Stream::on_ready() {
  flush();
  if (!on_input_ || ended_) return;
  std::array<uint8_t, 65536> chunk;
  const ssize_t count = recv(fd(), chunk.data(), chunk.size(), 0);
  if (count < 0 && errno == EAGAIN) return;
  if (count > 0) append(input, ByteView(chunk).first(count));
  ended_ = count <= 0;
  update_watch();
  const Loop::Action on_input = on_input_;
  on_input();
}

void Stream::update_watch() {
  const uint32_t wanted = (on_input_ && !ended_ ? +EPOLLIN : 0U) | (backlog() ? +EPOLLOUT : 0U);
  if (std::exchange(watched_, wanted) == wanted) return;
  if (wanted)
    loop_.watch(fd(), wanted, [this] { on_ready(); });
  else
    loop_.unwatch(fd());
}

}  // namespace ibpmd::sim
