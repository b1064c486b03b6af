// One connection to the daemon. Threads may share it.
#pragma once

#include <mutex>

#include "ibpmd/sim/common/protocol.hpp"
#include "ibpmd/sim/common/system.hpp"

namespace ibpmd::sim {

// $IBPMD_SIM_DIR, or its default.
std::string sim_directory();
inline std::string state_directory() { return sim_directory() + protocol::kStateFolder; }

class Client {
 public:
  struct Answer {
    int result;  // -EIO if the daemon is gone.
    Bytes body{};
    std::vector<Fd> fds{};

    [[nodiscard]] std::string text() const { return std::string(as_text(body)); }
  };

  explicit Client(const std::string& state = state_directory());

  [[nodiscard]] bool connected() const { return bool{socket_}; }
  [[nodiscard]] int fd() const { return socket_.get(); }

  Answer call(protocol::Op op, uint32_t argument = 0, ByteView body = {}, bool is_repeat = false);
  Answer command(const std::vector<std::string>& words);
  // Sends a request that has no reply. False if the daemon is gone.
  bool post(protocol::Op op, ByteView body);

 private:
  bool send_request(protocol::Request request, ByteView body);

  std::mutex mutex_;
  Fd socket_;
};

// A connection from a process that `ibpmd-sim exec` put on a host.
class HostClient : public Client {
 public:
  // Throws Errno if the daemon is gone.
  HostClient();

  [[nodiscard]] Board& board() const { return board_.as<Board>(); }
  [[nodiscard]] uint32_t first_port() const { return first_port_; }

  // Throws Errno for a failure.
  Answer demand(protocol::Op op, uint32_t argument = 0, ByteView body = {});

 private:
  Mapping board_;
  uint32_t first_port_ = 0;
};

// OpenSM cancels its receiver thread. Cancelled in mid-exchange, it would leave half a message.
class NoCancellation {
 public:
  NoCancellation() { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &before_); }
  NoCancellation(const NoCancellation&) = delete;
  ~NoCancellation() { pthread_setcancelstate(before_, nullptr); }

 private:
  int before_ = 0;
};

}  // namespace ibpmd::sim
