#include "ibpmd/sim/adapter/links.hpp"

namespace ibpmd::sim {

const Links::Route& Links::look_up(const protocol::RouteKey& key) {
  if (generation_ != generation_now_ || routes_.size() == kMaxRoutes) {
    generation_ = generation_now_;
    routes_.clear();
    std::erase_if(peers_, [](const auto& entry) { return entry.second.ring.closed(); });
  }
  auto found = routes_.find(key);
  if (found == routes_.end()) found = routes_.emplace(key, ask(key)).first;
  last_ = &*found;
  return found->second;
}

Links::Route Links::ask(const protocol::RouteKey& key) {
  const protocol::RouteQuery query{key, static_cast<uint32_t>(routes_.size())};
  const Client::Answer answer = daemon_.call(protocol::Op::kRoute, 0, bytes_of(query));
  Route route;
  route.use = &page_.routes[query.slot];
  if (answer.result < 0) return route;
  route.answer = object_from<protocol::RouteAnswer>(answer.body);
  for (size_t at = sizeof route.answer; at < answer.body.size(); at += sizeof(protocol::Target)) {
    const auto target = load<protocol::Target>(&answer.body[at]);
    Peer* other = target.process == own_id_ ? nullptr : peer(target.process);
    if (other || target.process == own_id_)
      route.hops.push_back({other, target.port, target.looped});
    else
      route.answer.drop = Tally::dropped_unresponsive;
  }
  return route;
}

Peer* Links::peer(uint32_t id) try {
  if (const auto found = peers_.find(id); found != peers_.end()) return &found->second;
  Client::Answer answer = daemon_.demand(protocol::Op::kRing, id);
  return &peers_.try_emplace(id, answer.result, answer.fds[0], std::move(answer.fds[1]))
              .first->second;
} catch (const Errno&) {
  return nullptr;
}

}  // namespace ibpmd::sim
