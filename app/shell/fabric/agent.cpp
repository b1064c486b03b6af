#include "shell/fabric/agent.hpp"

namespace ibpmd::shell::fabric {

void Agent::send_waiting(Connection& connection) {
  if (health == Health::kSilent) waiting_.clear();
  const bool patient = health == Health::kSlow;
  const Duration wait = connection.sweep_timeout() / (patient ? 4 : 8);
  const mad::Options options{.timeout = wait,
                             .max_timeout = wait,
                             .retries = patient ? 2U : 1U,
                             .deadline = std::chrono::hours{1}};
  for (; !waiting_.empty() && in_flight_ < mad::Limits{}.in_flight_per_destination; ++in_flight_) {
    mad::Request request = waiting_.front().request;
    connection.add_key(request);
    connection.engine().submit(
        std::move(request),
        [this, &connection, patient,
         question = std::move(waiting_.front())](const mad::Reply<mad::Response>& reply) mutable {
          on_reply(connection, std::move(question), patient, reply);
        },
        options);
    waiting_.pop_front();
  }
}

void Agent::on_reply(Connection& connection, Question question, bool was_patient,
                     const mad::Reply<mad::Response>& reply) {
  using Kind = mad::Failure::Kind;
  --in_flight_;
  if (reply) {
    question.done(*reply);
  } else if (reply.error().kind == Kind::kCancelled) {
    return;
  } else if (reply.error().kind != Kind::kTimeout) {
    refusal = reply.error().message;
  } else {
    health = std::max(health, was_patient ? Health::kSilent : Health::kSlow);
    waiting_.push_front(std::move(question));
  }
  send_waiting(connection);
}

}  // namespace ibpmd::shell::fabric
