// Answers the requests of others: Reports, and the classes that a program serves.
#pragma once

#include <map>
#include <memory>
#include <tuple>

#include "ibpmd/base/timers.hpp"
#include "rmpp.hpp"

namespace ibpmd::mad {

class Server {
 public:
  explicit Server(Context& context) noexcept : context_{context} {}

  void serve(Class mgmt_class, Engine::Handler handler);
  // `mad` is not a response.
  void on_mad(const Mad& mad, const Address& from);
  void on_timers();
  [[nodiscard]] Instant next_deadline() const noexcept { return timers_.next_deadline(); }

 private:
  using Key = std::tuple<Lid, Qpn, Class, std::uint64_t>;

  // Only a request or an answer that needs RMPP has one.
  struct Exchange {
    std::unique_ptr<rmpp::Receiver> receiver;
    bool received = false;  // The receiver then stays a while, to acknowledge repeats.
    Bytes answer;
    std::unique_ptr<rmpp::Sender> sender;

    [[nodiscard]] bool idle() const noexcept { return !sender && (received || !receiver); }
  };

  void on_rmpp(const Key& key, const Mad& mad, const Address& from);
  void on_segment(const Key& key, const Mad& mad, const Address& from);
  void answer(const Key& key, const Mad& headers, const Address& from, Bytes payload);
  [[nodiscard]] Exchange* open(const Key& key);
  void settle(const Key& key, rmpp::Progress progress);
  void close(const Key& key);

  Context& context_;
  std::map<Class, Engine::Handler> handlers_;
  std::map<Key, Exchange> exchanges_;
  Timers<Key> timers_;
};

}  // namespace ibpmd::mad
