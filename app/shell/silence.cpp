#include "shell/silence.hpp"

#include <rte_dev.h>
#include <rte_devargs.h>

#include "common/program.hpp"
#include "ibpmd/ib/text.hpp"
#include "ibpmd/mad/attributes.hpp"

namespace ibpmd::shell {
namespace {

bool sa_answers(const app::Port& port) {
  rte_pmd_ib_mad_request request{};
  request.mgmt_class = raw(mad::Class::kSa);
  request.method = raw(mad::Method::kGet);
  request.attribute = mad::ClassPortInfo::kId;
  request.timeout_ms = 2000;
  rte_pmd_ib_mad_response response{};
  return rte_pmd_ib_send_mad(port.id(), &request, &response) == 0;
}

bool has_gateway(const app::Port& port) {
  rte_eth_dev_info info{};
  app::check(rte_eth_dev_info_get(port.id(), &info), "query the port");
  const rte_devargs* const given = rte_dev_devargs(info.device);
  return given != nullptr && std::string_view{given->args}.find("gw=") != std::string_view::npos;
}

std::string silent_sa(const app::Port& port) {
  return fmt::format(
      "the SA at LID {} does not answer; see with sminfo whether a subnet manager "
      "runs, and restart it",
      port.ib().value().sm_lid);
}

}  // namespace

Silence::Silence(const app::Port& port, const app::Ip& destination)
    : port_{port}, destination_{destination}, before_{port.xstats()} {
  for (const auto& neighbour : app::list_of(rte_pmd_ib_get_neighbours, port_.id())) {
    if (neighbour.resolved == 0 && neighbour.qpn == 0) others_.push_back(app::to_ip(neighbour.ip));
  }
}

void Silence::observe() {
  using namespace std::chrono_literals;
  if (destination_.is_multicast() || Clock::now() < next_look_) return;
  // The first look is late enough not to delay a prompt reply.
  if (std::exchange(next_look_, Clock::now() + 20ms) != Instant{}) look_at_neighbours();
}

void Silence::look_at_neighbours() {
  for (const auto& neighbour : app::list_of(rte_pmd_ib_get_neighbours, port_.id())) {
    const app::Ip address = app::to_ip(neighbour.ip);
    const bool newly_asked = neighbour.qpn == 0 && address.version == destination_.version &&
                             std::ranges::count(others_, address) == 0;
    if (address == destination_ ||
        (next_hop_ ? app::to_ip(next_hop_->ip) == address : newly_asked)) {
      next_hop_ = neighbour;
    }
  }
}

bool Silence::rose(const std::string& counter) const {
  return port_.xstats().at(counter) > before_.at(counter);
}

std::optional<std::string> Silence::limited_membership() const {
  const PKey key{port_.ib().value().pkey};
  if (is_full_member(key)) return std::nullopt;
  return fmt::format(
      "this port is a limited member of partition {}, and so reaches only its full "
      "members",
      ibpmd::to_string(key));
}

std::string Silence::explain() {
  const std::string peer = to_string(destination_);
  if (!port_.link_up()) return fmt::format("no reply: the link is {}", port_.link_text());
  if (!sent_) return "no reply: the port took none of the requests; see 'show port xstats all'";
  if (destination_.is_multicast()) return explain_group();
  look_at_neighbours();
  if (rose("tx_over_path_mtu")) {
    return fmt::format("the requests are too long for the path to {}{}; use a smaller size", peer,
                       next_hop_ ? fmt::format(", whose MTU is {}", next_hop_->mtu) : "");
  }
  const bool direct = next_hop_ && app::to_ip(next_hop_->ip) == destination_;
  if (next_hop_ && next_hop_->resolved == 0) {
    const std::string hop = direct ? peer : "the gateway " + to_string(app::to_ip(next_hop_->ip));
    return next_hop_->qpn != 0 ? explain_no_path(hop) : explain_unanswered(hop, !direct);
  }
  if (direct) {
    return peer + " is there, but does not reply; a shell needs 'set fwd icmpecho; start'";
  }
  // No neighbour was asked for, which leaves a broadcast or a gateway that was known already.
  if (!has_gateway(port_)) return fmt::format("no host replies to broadcasts to {}", peer);
  return fmt::format(
      "no reply from {}: the requests went to the gateway; check its routes, and "
      "that host's route back",
      peer);
}

std::string Silence::explain_group() const {
  const std::string group = to_string(destination_);
  if (rose("tx_no_listeners")) return fmt::format("no host has joined {}", group);
  if (rose("tx_over_path_mtu")) {
    return fmt::format("the requests are too long for the group {}; use a smaller size", group);
  }
  if (!sa_answers(port_)) return fmt::format("no reply from {}: {}", group, silent_sa(port_));
  if (rose("tx_no_group")) return fmt::format("{} cannot be joined; the log above says why", group);
  const auto limited = limited_membership();
  return fmt::format("no member of {} replies{}", group, limited ? "; " + *limited : "");
}

std::string Silence::explain_no_path(const std::string& neighbour) const {
  if (!sa_answers(port_)) {
    return fmt::format("{} is there, but its path is not known: {}", neighbour, silent_sa(port_));
  }
  return fmt::format("{} is there, but the SA gives no path to it; see 'sa path {}'", neighbour,
                     ibpmd::to_string(load<Gid>(next_hop_->gid)));
}

std::string Silence::explain_unanswered(const std::string& neighbour, bool is_gateway) const {
  // A neighbour that has heard us needs a path from the SA before it can answer.
  if (!sa_answers(port_)) return fmt::format("no reply from {}: {}", neighbour, silent_sa(port_));
  if (const auto limited = limited_membership()) {
    return fmt::format(
        "no reply from {}: {}, and none of those has that address; make one of the "
        "two ports a full member in the subnet manager",
        neighbour, *limited);
  }
  return fmt::format("no reply from {}: no host in this partition has that address; {}", neighbour,
                     is_gateway ? "correct gw=" : "for one beyond a router, set gw=");
}

}  // namespace ibpmd::shell
