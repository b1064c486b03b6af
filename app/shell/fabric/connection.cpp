#include "shell/fabric/connection.hpp"

#include "common/program.hpp"

namespace ibpmd::shell::fabric {
namespace {

bool is_smp_class(mad::Class mgmt_class) {
  return mgmt_class == mad::Class::kSmp || mgmt_class == mad::Class::kDirectedSmp;
}

mad::Client open_client(mad::UmadConfig config) {
  config.smps = true;
  // SMPs have no flow control, and a switch drops those that it has no room for. So fewer are in
  // flight than by default, and the rest of a sweep, however large, waits in the engine.
  auto client = mad::Client::open(config, {.max_requests = SIZE_MAX, .in_flight = 16});
  if (!client) app::fail("{}", client.error().message);
  return std::move(*client);
}

}  // namespace

Connection::Connection(mad::UmadConfig config, const Keys& keys, std::optional<Duration> timeout)
    : client_{open_client(std::move(config))}, keys_{keys}, timeout_{timeout} {}

void Connection::run() {
  while (client_.engine().pending() > 0) {
    client_.poll(std::chrono::milliseconds{50});
    if (!app::interrupted()) continue;
    client_.engine().cancel_all();
    app::fail("interrupted");
  }
}

mad::Address Connection::agent_at(Lid lid, Guid guid) const {
  mad::Address address = client_.address_of(lid);
  if (port().sa.grh) address.grh = mad::Grh{.gid = Gid::from(port().gid.prefix(), guid)};
  return address;
}

std::optional<std::uint64_t> Connection::key_for(mad::Class mgmt_class) const {
  if (mgmt_class == mad::Class::kSa) return keys_.sa_key;
  return is_smp_class(mgmt_class) ? keys_.m_key : std::nullopt;
}

// Three sends, whose waits add up to the timeout. A table that has begun to arrive may take longer.
mad::Options Connection::patience(Duration timeout) {
  return {.timeout = timeout / 5, .max_timeout = timeout * 2 / 5, .retries = 2};
}

// A wrong key is answered with silence.
mad::Failure Connection::with_advice(mad::Failure failure, mad::Class mgmt_class) const {
  if (failure.kind != mad::Failure::Kind::kTimeout) return failure;
  if (is_smp_class(mgmt_class)) {
    failure.message += keys_.m_key ? "; a node also ignores a wrong M_Key"
                                   : "; if the subnet has an M_Key, give it with 'set mkey KEY'";
  } else if (key_for(mgmt_class).value_or(0) != 0) {
    failure.message += "; the SA also ignores a wrong SA_Key";
  }
  return failure;
}

}  // namespace ibpmd::shell::fabric
