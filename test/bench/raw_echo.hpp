// A hand-written UD echo loop, with no IPoIB and no mbufs. It has net_ib's policy: one doorbell for
// each burst, one signalled send in 64, receives posted 32 at a time, small datagrams inline.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "bench/fabric_peer.hpp"
#include "bench/subject.hpp"
#include "bench/ud_endpoint.hpp"

namespace ibpmd::bench {

inline constexpr unsigned kSignalEvery = 64;
inline constexpr unsigned kRefillBatch = 32;

struct Received {
  std::uint8_t* buffer;  // The GRH comes first.
  std::uint32_t length;  // Of the datagram after it.

  [[nodiscard]] std::uint8_t* datagram() const { return buffer + kGrhSize; }
  [[nodiscard]] bool goes_inline() const { return length <= kInlineSize; }
};

// `Queues` is how the loop reaches the adapter. Its calls are inlined:
//   unsigned poll(Received* into, unsigned most);
//   void post_receives(std::uint8_t* const* buffers);            kRefillBatch of them
//   void send(std::span<const Received> burst, unsigned first);  `first` counts earlier sends
//   unsigned reap();                                             signalled sends now complete
template <class Queues>
class RawEcho final : public Subject {
 public:
  explicit RawEcho(const Workload& workload)
      : workload_{workload},
        peer_{workload},
        endpoint_{{.device = kSubjectDevice,
                   .depth = workload.depth,
                   .buffers = 2 * workload.depth,
                   .extended_send = Queues::kExtendedSend}},
        queues_{connected(endpoint_, peer_)},
        spare_(2 * workload.depth),
        top_{spare_.data()},
        in_flight_(workload.depth),
        unposted_{workload.depth - kRefillBatch} {
    for (unsigned index = 2 * workload.depth; index-- > 0;) *top_++ = endpoint_.buffer(index);
    refill();
  }

  void load() override { peer_.load(); }

  void forward(unsigned packets) override {
    std::array<Received, kBurst> burst;
    for (unsigned done = 0, empty = 0; done < packets && empty < kEmptyPolls;) {
      const unsigned count = queues_.poll(burst.data(), workload_.burst);
      if (count == 0) {
        ++empty;
        continue;
      }
      if (sent_ - reaped_ >= workload_.depth / 2) reclaim();
      queues_.send({burst.data(), count}, sent_);
      retire({burst.data(), count});
      refill();
      done += count;
    }
  }

  bool check() override {
    return peer_.check([this] { forward(workload_.round); });
  }

  [[nodiscard]] std::string label() const override { return Queues::label(); }

 private:
  static UdEndpoint& connected(UdEndpoint& endpoint, FabricPeer& peer) {
    endpoint.connect(peer.address());
    peer.connect(endpoint.address());
    return endpoint;
  }

  // A buffer that went inline is spare at once. The others wait for their send's completion.
  void retire(std::span<const Received> burst) {
    const unsigned mask = workload_.depth - 1;
    std::uint8_t** top = top_;
    unsigned sent = sent_;
    for (const Received& received : burst) {
      if (received.goes_inline()) {
        *top++ = received.buffer;
      } else {
        in_flight_[held_++ & mask] = {received.buffer, sent};
      }
      ++sent;
    }
    top_ = top;
    sent_ = sent;
    unposted_ += burst.size();
  }

  void reclaim() {
    const unsigned mask = workload_.depth - 1;
    const unsigned reaped = reaped_ += queues_.reap() * kSignalEvery;
    std::uint8_t** top = top_;
    unsigned released = released_;
    while (released != held_ && static_cast<int>(in_flight_[released & mask].send - reaped) < 0) {
      *top++ = in_flight_[released++ & mask].buffer;
    }
    top_ = top;
    released_ = released;
  }

  void refill() {
    for (; unposted_ >= kRefillBatch; unposted_ -= kRefillBatch) {
      top_ -= kRefillBatch;
      queues_.post_receives(top_);
    }
  }

  struct InFlight {
    std::uint8_t* buffer;
    unsigned send;
  };

  Workload workload_;
  FabricPeer peer_;
  UdEndpoint endpoint_;
  Queues queues_;
  PausedDevices paused_;
  std::vector<std::uint8_t*> spare_;  // A stack, so that the warmest buffer is used next.
  std::uint8_t** top_;
  std::vector<InFlight> in_flight_;
  unsigned held_ = 0, released_ = 0;  // Entries put into and taken from in_flight_.
  unsigned sent_ = 0, reaped_ = 0;
  unsigned unposted_;
};

[[nodiscard]] constexpr bool is_signalled(unsigned send) {
  return send % kSignalEvery == kSignalEvery - 1;
}

}  // namespace ibpmd::bench
