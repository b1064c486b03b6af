#include "ibpmd/sim/common/client.hpp"

#include <cerrno>
#include <cstdlib>

namespace ibpmd::sim {

std::string sim_directory() {
  const char* chosen = getenv(protocol::kDirVariable);
  return chosen && *chosen ? chosen : "/tmp/ibpmd-sim-" + std::to_string(getuid());
}

Client::Client(const std::string& state) : socket_(connect_in(state, protocol::kSocketName)) {}

Client::Answer Client::call(protocol::Op op, uint32_t argument, ByteView body, bool is_repeat) {
  if (body.size() > protocol::kMaxBody) return {-ENOMEM};
  const NoCancellation whole_exchange;
  const std::lock_guard lock(mutex_);
  Answer answer{0};
  std::array<uint8_t, sizeof(protocol::Reply)> header{};
  if (!send_request({op, is_repeat, argument, 0}, body) || !receive_all(fd(), header, answer.fds))
    return {-EIO};
  const auto reply = object_from<protocol::Reply>(header);
  answer.result = reply.result;
  answer.body.resize(reply.body_size);
  if (!receive_all(fd(), answer.body, answer.fds)) return {-EIO};
  if (std::ranges::any_of(answer.fds, [](const Fd& passed) { return !passed; })) return {-EMFILE};
  return answer;
}

Client::Answer Client::command(const std::vector<std::string>& words) {
  std::string body;
  for (const std::string& word : words) body.append(word).push_back('\0');
  return call(protocol::Op::kCommand, 0, text_bytes(body));
}

bool Client::post(protocol::Op op, ByteView body) {
  const NoCancellation whole_message;
  const std::lock_guard lock(mutex_);
  return send_request({op, false, 0, 0}, body);
}

bool Client::send_request(protocol::Request request, ByteView body) {
  request.body_size = static_cast<uint32_t>(body.size());
  Bytes message = to_bytes(bytes_of(request));
  append(message, body);
  for (ByteView rest = message; !rest.empty();) {
    const ssize_t count = send_with_fds(fd(), rest, {});
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return false;
    rest = rest.subspan(count);
  }
  return true;
}

HostClient::HostClient() {
  const char* host = getenv(protocol::kHostVariable);
  const Answer answer = call(protocol::Op::kHello, 0, text_bytes(host ? host : ""));
  require(answer.result == 0 && answer.fds.size() == 1, ENODEV);
  board_ = Mapping(answer.fds[0]);
  first_port_ = object_from<protocol::HostInfo>(answer.body).first_port;
}

Client::Answer HostClient::demand(protocol::Op op, uint32_t argument, ByteView body) {
  Answer answer = call(op, argument, body);
  require(answer.result >= 0, -answer.result);
  return answer;
}

}  // namespace ibpmd::sim
