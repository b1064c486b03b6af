// The running `ibpmd-sim capture` commands. Each gets every packet once, as it is sent.
#pragma once

#include <map>

#include "ibpmd/sim/common/datagram.hpp"
#include "ibpmd/sim/common/reader_watch.hpp"
#include "ibpmd/sim/daemon/loop.hpp"

namespace ibpmd::sim {

class Captures {
 public:
  void add(Stream& stream);
  void remove(Stream& stream);
  [[nodiscard]] bool contains(Stream& stream) const { return readers_.contains(&stream); }
  [[nodiscard]] bool empty() const { return readers_.empty(); }

  // Senders wait for a capture that is slow, but one that has stopped reading misses packets.
  bool are_behind();
  void write(const Header& header, ByteView payload);

  // How many the process's capture, now removed, has missed.
  uint64_t take_missed(pid_t pid);

 private:
  struct Reader {
    pid_t pid;
    ReaderWatch watch;
    uint64_t missed = 0;
  };

  std::map<Stream*, Reader> readers_;
  std::map<pid_t, uint64_t> missed_;
};

}  // namespace ibpmd::sim
