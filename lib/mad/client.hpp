// An engine on a umad port, with the clock: all that a program without DPDK needs.
#pragma once

#include "ibpmd/mad/engine.hpp"
#include "ibpmd/mad/umad.hpp"

namespace ibpmd::mad {

// For one thread at a time. It follows the SM when that moves. Whatever can sleep in the kernel
// runs on a thread of its own, which nothing waits for without a deadline.
class IBPMD_MAD_API Client {
 public:
  [[nodiscard]] static Result<Client> open(const UmadConfig& config = {}, const Limits& limits = {},
                                           Duration timeout = std::chrono::seconds{10});
  Client(Client&&) noexcept;
  Client& operator=(Client&&) noexcept;
  // Cancels what is pending and returns at once, even if the kernel's close never does.
  ~Client();

  // Blocking: each returns by the request's deadline. Not for use in a callback.
  Reply<Response> call(Request request, const Options& options = {});

  template <class T>
  Reply<T> call(Query<T> query, const Options& options = {}) {
    const Reply<Response> reply = call(std::move(query.request), options);
    return reply ? query.read(*reply) : Reply<T>{reply.error()};
  }

  // Many at once: submit to the engine, then run() until none is pending.
  [[nodiscard]] Engine& engine() noexcept;
  void run();

  // One step: waits up to `limit` for something to do, and does it. In another event loop, call
  // it with zero when fd() is readable or at the time that it last returned.
  Instant poll(Duration limit = Duration::zero());
  [[nodiscard]] int fd() const noexcept;

  [[nodiscard]] UmadPort& transport() const noexcept;
  // As last read: at open(), and each second while the client is polled.
  [[nodiscard]] const LocalPort& port() const noexcept;
  // A node's general services agent, in the default partition.
  [[nodiscard]] Address address_of(Lid lid) const;

 private:
  struct State;
  explicit Client(std::unique_ptr<State> state) noexcept;
  std::unique_ptr<State> state_;
};

}  // namespace ibpmd::mad
