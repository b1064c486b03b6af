// The way out of this process: routes that the daemon has traced, and rings to other processes.
#pragma once

#include <map>
#include <unordered_map>

#include "ibpmd/sim/common/client.hpp"
#include "ibpmd/sim/common/reader_watch.hpp"
#include "ibpmd/sim/common/ring.hpp"

namespace ibpmd::sim {

class Peer {
 public:
  Peer(pid_t pid, const Fd& memory, Fd wake)
      : ring(memory, std::move(wake)), watch_(pid, kPatience) {}

  // A full ring holds the sender back, unless its reader has stopped reading.
  bool must_wait() {
    if (ring.has_room()) return given_up_ = false;
    given_up_ = !watch_.is_worth_waiting(ring.reader_position());
    return !given_up_;
  }
  // As must_wait() last found.
  [[nodiscard]] bool is_unresponsive() const { return given_up_; }

  RingWriter ring;

 private:
  static constexpr std::chrono::seconds kPatience{2};

  ReaderWatch watch_;
  bool given_up_ = false;
};

class Links {
 public:
  struct Hop {
    Peer* peer;  // Null for this process.
    uint32_t port;
    bool looped;
  };

  struct Route {
    protocol::RouteAnswer answer{Tally::dropped_link_down, false};
    ProcessPage::RouteUse* use = nullptr;
    std::vector<Hop> hops;
  };

  Links(HostClient& daemon, uint32_t own_id, ProcessPage& page)
      : daemon_(daemon), generation_now_(daemon.board().generation), own_id_(own_id), page_(page) {}

  // The result holds until the next call.
  const Route& find(const protocol::RouteKey& key) {
    if (!last_ || !(key == last_->first) || generation_ != generation_now_) return look_up(key);
    return last_->second;
  }

  // Shows the readers what has been written.
  void publish() {
    for (auto& [id, peer] : peers_) peer.ring.publish();
  }

 private:
  struct KeyHash {
    size_t operator()(const protocol::RouteKey& key) const {
      return (uint64_t{raw(key.qpn)} << 32 | uint64_t{raw(key.dlid)} << 16 | raw(key.pkey)) * 31 +
             key.size + key.port;
    }
  };
  using Routes = std::unordered_map<protocol::RouteKey, Route, KeyHash>;

  const Route& look_up(const protocol::RouteKey& key);
  Route ask(const protocol::RouteKey& key);
  Peer* peer(uint32_t id);

  HostClient& daemon_;
  const std::atomic<uint64_t>& generation_now_;
  uint32_t own_id_;
  ProcessPage& page_;
  uint64_t generation_ = 0;
  Routes routes_;
  const Routes::value_type* last_ = nullptr;
  std::map<uint32_t, Peer> peers_;
};

}  // namespace ibpmd::sim
