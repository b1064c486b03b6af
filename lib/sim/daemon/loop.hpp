// The daemon's one thread: descriptors, timers, and sockets that never make it wait.
#pragma once

#include <memory>
#include <unordered_map>

#include "ibpmd/sim/common/bits.hpp"
#include "ibpmd/sim/common/system.hpp"
#include "ibpmd/sim/fabric/timers.hpp"

namespace ibpmd::sim {

class Loop {
 public:
  using Action = std::function<void()>;

  Loop();

  Scheduler& scheduler() { return scheduler_; }

  // `events` are epoll's. The action may be called when nothing is ready after all.
  void watch(int fd, uint32_t events, Action action);
  void unwatch(int fd);
  // Runs the action once, before the loop next sleeps.
  void defer(Action action) { deferred_.push_back(std::move(action)); }

  // Calls `settle` after each round of actions.
  void run(const Action& settle);
  void stop() { stopped_ = true; }

 private:
  void set_alarm();

  Scheduler scheduler_;
  Fd epoll_;
  Fd alarm_;
  Instant alarm_at_ = kNever;
  std::unordered_map<int, Action> watched_;
  std::vector<Action> deferred_;
  bool stopped_ = false;
};

// A non-blocking stream socket with buffers both ways.
class Stream {
 public:
  // Without `on_input` the stream never reads. The callback may destroy the stream.
  Stream(Loop& loop, Fd socket, Loop::Action on_input = {});
  Stream(const Stream&) = delete;
  ~Stream();

  // The descriptors go with the next byte that leaves.
  void send(ByteView bytes, std::vector<Fd> fds = {});
  void flush();
  [[nodiscard]] size_t backlog() const { return output_.size() - sent_; }
  [[nodiscard]] uint64_t bytes_taken() const { return taken_; }
  [[nodiscard]] bool ended() const { return ended_; }
  [[nodiscard]] int fd() const { return socket_.get(); }

  Bytes input;

 private:
  void on_ready();
  void update_watch();

  Loop& loop_;
  Fd socket_;
  Loop::Action on_input_;
  Bytes output_;
  size_t sent_ = 0;
  uint64_t taken_ = 0;
  std::vector<Fd> fds_;
  uint32_t watched_ = 0;
  bool ended_ = false;
  std::shared_ptr<Stream*> self_ = std::make_shared<Stream*>(this);
};

}  // namespace ibpmd::sim
