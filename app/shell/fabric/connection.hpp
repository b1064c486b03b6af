// The MAD client of one command, so that no handle to the adapter is kept across a reset.
#pragma once

#include "common/failure.hpp"
#include "ibpmd/mad/client.hpp"

namespace ibpmd::shell::fabric {

struct Keys {
  std::optional<std::uint64_t> m_key{}, sa_key{};
};

class Connection {
 public:
  // Without a timeout, a single query waits longer than a sweep, for which silence is a finding.
  Connection(mad::UmadConfig config, const Keys& keys, std::optional<Duration> timeout);

  [[nodiscard]] const mad::LocalPort& port() const { return client_.port(); }
  [[nodiscard]] bool can_send_smps() const { return client_.transport().can_send_smps(); }
  [[nodiscard]] bool has_sa() const { return port().active && port().sa.lid != Lid{}; }
  [[nodiscard]] const Keys& keys() const { return keys_; }
  [[nodiscard]] Duration query_timeout() const {
    return timeout_.value_or(std::chrono::seconds{5});
  }
  [[nodiscard]] Duration sweep_timeout() const {
    return timeout_.value_or(std::chrono::seconds{2});
  }

  // A port's general services agent. The GUID matters to a port that requires a GRH.
  [[nodiscard]] mad::Address agent_at(Lid lid, Guid guid) const;

  [[nodiscard]] static mad::Options patience(Duration timeout);

  // Adds the key of the request's class.
  void add_key(mad::Request& request) const {
    request.key = key_for(request.mgmt_class).value_or(0);
  }

  // For many requests at once. It adds no key.
  [[nodiscard]] mad::Engine& engine() { return client_.engine(); }
  // Until no request is left. On Ctrl-C it cancels them all, and fails.
  void run();

  template <class T>
  [[nodiscard]] mad::Reply<T> try_ask(mad::Query<T> query) {
    std::optional<mad::Reply<T>> reply;
    const mad::Class mgmt_class = query.request.mgmt_class;
    add_key(query.request);
    engine().submit(
        std::move(query), [&reply](mad::Reply<T> answer) { reply = std::move(answer); },
        patience(query_timeout()));
    run();
    if (!*reply) return with_advice(reply->error(), mgmt_class);
    return std::move(*reply);
  }

  template <class T>
  T ask(mad::Query<T> query) {
    mad::Reply<T> reply = try_ask(std::move(query));
    if (!reply) app::fail("{}", reply.error().message);
    return std::move(*reply);
  }

 private:
  [[nodiscard]] std::optional<std::uint64_t> key_for(mad::Class mgmt_class) const;
  [[nodiscard]] mad::Failure with_advice(mad::Failure failure, mad::Class mgmt_class) const;

  mad::Client client_;
  Keys keys_;
  std::optional<Duration> timeout_;
};

}  // namespace ibpmd::shell::fabric
