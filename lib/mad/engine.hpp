// MAD transactions: deadlines, retries, budgets and RMPP. It owns no descriptor and no clock.
#pragma once

#include <memory>
#include <span>
#include <string_view>
#include <utility>

#include "ibpmd/mad/attributes.hpp"
#include "ibpmd/mad/transport.hpp"

namespace ibpmd::mad {

enum class RequestId : std::uint64_t {};  // Never 0, and never used twice.

struct Limits {
  std::size_t max_requests = 16384;  // Waiting or under way; beyond it they fail as kOverloaded.
  std::size_t max_requests_per_destination = 4096;
  unsigned in_flight_per_destination = 4;
  unsigned in_flight_to_sa = 16;
  unsigned sa_requests_per_second = 1000;  // After a burst of in_flight_to_sa. 0 for no pacing.
  // Over all destinations. A request counts for 20 ms at most, so silent nodes cannot fill it.
  unsigned in_flight = 64;
  std::size_t max_message_size = std::size_t{16} << 20;      // Of one RMPP transfer.
  std::size_t max_reassembly_bytes = std::size_t{64} << 20;  // Of all at once.
};

struct Counter {
  std::string_view name;  // Such as "timeouts". Static, and followed by a NUL.
  std::uint64_t value = 0;
};

// What a program that serves a class sends back.
struct Answer {
  std::uint16_t status = 0;
  Bytes payload{};
};

// For one thread at a time. Each request's callback runs exactly once: from poll(), cancel(),
// cancel_all() or the destructor, and never from submit(). A callback may submit and cancel. It
// must not throw, call poll() or destroy the engine.
class IBPMD_MAD_API Engine {
 public:
  using Callback = std::function<void(Reply<Response>)>;
  // The request's `to` is its sender. Returning nothing leaves it unanswered.
  using Handler = std::function<std::optional<Answer>(const Request&)>;

  // `seed` drives the jitter, so give each host its own: the port's GUID will do.
  explicit Engine(std::uint64_t seed, const Limits& limits = {});
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  // Only queues. The next poll() sends the request, and its deadline counts from then.
  RequestId submit(Request request, Callback done, const Options& options = {});

  template <class T>
  RequestId submit(Query<T> query, typename Query<T>::Callback done, const Options& options = {}) {
    return submit(
        std::move(query.request),
        [read = std::move(query.read), done = std::move(done)](const Reply<Response>& reply) {
          if (done) done(reply ? read(*reply) : Reply<T>{reply.error()});
        },
        options);
  }

  // Runs the callback, with kCancelled, before it returns. False if the request had ended.
  bool cancel(RequestId id);
  // Cancels the requests that exist now, not those that their callbacks submit.
  void cancel_all();

  // Requests for the SA go there; while the LID is 0, as at first, they are as if lost. If the
  // address differs from the last, those under way are sent again at once.
  void set_sa_address(const Address& address);
  [[nodiscard]] const Address& sa_address() const noexcept;
  // PortInfo's two states of the local port. A request that times out while the port cannot carry
  // it then names that as the cause.
  void set_port_state(PortState state, std::uint8_t physical_state) noexcept;
  // Sends the SA's requests again without waiting out their back-off: for when it has restarted.
  void resend_to_sa();

  // Answers the requests of a class; an empty handler stops that. The transport must be told to
  // receive them too: UmadConfig::services. For the SA's Reports see sa::on_report().
  void serve(Class mgmt_class, Handler handler);

  // Receives, runs timers and callbacks, and sends: a bounded amount of each. Call it again when
  // the transport is readable or at the time returned. The transport may be a new one each time.
  Instant poll(Instant now, Transport& transport);
  // What poll() returned, or a time long past if something was submitted or cancelled since.
  [[nodiscard]] Instant next_deadline() const noexcept;

  // Requests whose callback has not run yet.
  [[nodiscard]] std::size_t pending() const noexcept;
  // Always the same names in the same order. The values only grow.
  [[nodiscard]] std::span<const Counter> counters() const noexcept;

 private:
  class Core;
  std::unique_ptr<Core> core_;
};

}  // namespace ibpmd::mad
