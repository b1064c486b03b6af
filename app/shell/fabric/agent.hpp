// The questions of a sweep to one node's agent, and how it answers them.
#pragma once

#include <list>

#include "shell/fabric/connection.hpp"

namespace ibpmd::shell::fabric {

enum class Health : std::uint8_t { kPrompt, kSlow, kSilent };

// An agent is slow once it has let a quarter of the timeout pass, in which it was asked twice, and
// silent after the whole. A silent one is asked nothing more, so it costs one timeout in all.
// It must stay where it is until Connection::run() has ended.
class Agent {
 public:
  Health health = Health::kPrompt;
  std::string refusal;  // The message of the last question that it refused.

  // `done` gets the answer, and is not called without one.
  template <class T, class Done>
  void ask(Connection& connection, mad::Query<T> query, Done done) {
    waiting_.push_back({std::move(query.request),
                        [this, read = std::move(query.read), done](const mad::Response& response) {
                          const mad::Reply<T> answer = read(response);
                          if (answer) {
                            done(*answer);
                          } else {
                            refusal = answer.error().message;
                          }
                        }});
    send_waiting(connection);
  }

 private:
  struct Question {
    mad::Request request;
    std::function<void(const mad::Response&)> done;
  };

  void send_waiting(Connection& connection);
  void on_reply(Connection& connection, Question question, bool was_patient,
                const mad::Reply<mad::Response>& reply);

  std::list<Question> waiting_;
  unsigned in_flight_ = 0;
};

}  // namespace ibpmd::shell::fabric
