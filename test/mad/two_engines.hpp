// Two engines that ask and serve each other over a bad network. A string of bytes decides every
// event, so seeded tests and the fuzzer share it. A broken promise throws std::logic_error.
#pragma once

#include <algorithm>
#include <array>
#include <map>

#include "fake_transport.hpp"

namespace ibpmd::mad::test {

class TwoEngines {
 public:
  TwoEngines(ByteView script, bool may_corrupt) : script_{script}, may_corrupt_{may_corrupt} {
    for (Host& host : hosts_) {
      host.engine.set_sa_address({.lid = peer_of(host).lid});
      for (const Class mgmt_class : {kVendor, Class::kSa, Class::kPerf}) {
        host.engine.serve(mgmt_class, [this](const Request& request) { return serve(request); });
      }
    }
  }

  // Returns how many requests succeeded with an answer of several segments.
  unsigned run() {
    while (!script_.empty()) step(hosts_[next() % 2]);
    // From here on the network is dead, and everything must end by itself.
    closing_ = true;
    for (Host& host : hosts_) {
      host.wire.removed = false;
      for (int polls = 0; host.engine.poll(now_, host.wire) != kNever; ++polls) {
        require(polls < 100000, "it never comes to rest");
        now_ = std::max(now_, host.engine.next_deadline());
        host.wire.sent.clear();
      }
      require(host.engine.pending() == 0 && host.open.empty(), "a request never ended");
    }
    return long_answers_;
  }

 private:
  static constexpr Class kVendor{0x33};
  static constexpr Duration kDeadline = std::chrono::seconds{30};
  static constexpr Limits kLimits{.max_requests = 24,
                                  .max_requests_per_destination = 12,
                                  .in_flight_to_sa = 3,
                                  .in_flight = 6,
                                  .max_message_size = 40000,
                                  .max_reassembly_bytes = 100000};

  struct Host {
    explicit Host(Lid own) : lid{own} {}
    Lid lid;
    FakeTransport wire;
    std::map<unsigned, RequestId> open;
    Engine engine{raw(lid), kLimits};
  };

  static void require(bool promise, const char* what) {
    if (!promise) throw std::logic_error{what};
  }

  unsigned next() {
    if (script_.empty()) return 0;
    const unsigned byte = script_.front();
    script_ = script_.subspan(1);
    return byte;
  }

  std::size_t next_size() {
    const std::size_t size = next();
    return size < 100 ? size : size < 250 ? (size - 100) * 12 : (size - 249) * 7000;
  }

  Host& peer_of(const Host& host) { return hosts_[&host == hosts_.data() ? 1 : 0]; }

  // A single MAD is padded, so only a longer message keeps its length.
  void check_payload(const Bytes& payload, std::size_t size) const {
    if (corrupted_) return;
    const Bytes expected = pattern(size);
    require(payload.size() >= size && (size <= 216 || payload.size() == size) &&
                std::equal(expected.begin(), expected.end(), payload.begin()),
            "a message arrived changed");
  }

  // The modifier says how long the request is, and how long its answer shall be.
  [[nodiscard]] Answer serve(const Request& request) const {
    check_payload(request.payload, request.modifier >> 16);
    const bool busy = request.attribute == 1;
    return {static_cast<std::uint16_t>(busy), pattern(request.modifier & 0xffff)};
  }

  void submit(Host& host) {
    constexpr std::array kClasses{kVendor, kVendor, Class::kSa, Class::kPerf, Class::kDirectedSmp};
    constexpr std::array kMethods{Method::kGet, Method::kSet, Method::kGetTable, Method::kSend};
    Request request{.mgmt_class = kClasses.at(next() % kClasses.size()),
                    .method = kMethods.at(next() % kMethods.size()),
                    .attribute = static_cast<std::uint16_t>(next() % 16),
                    .oui = 1,
                    .payload = pattern(next() % 2 == 0 ? 0 : next_size())};
    if (request.mgmt_class != Class::kSa) request.to = Address{peer_of(host).lid};
    const std::size_t wanted = request.method == Method::kSend ? 0 : next_size();
    request.modifier = static_cast<std::uint32_t>(request.payload.size() << 16 | wanted);
    const unsigned serial = ++submitted_;
    const unsigned afterwards = next() % 8;
    const auto done = [this, &host, serial, wanted, afterwards](const Reply<Response>& reply) {
      require(host.open.erase(serial) == 1, "a request ended twice");
      if (reply) check_payload(reply->payload, wanted);
      if (reply && wanted > 216) ++long_answers_;
      if (afterwards == 1 && !closing_ && !script_.empty()) submit(host);
      if (afterwards == 2) cancel(host);
    };
    host.open[serial] =
        host.engine.submit(request, done, {.retries = next() % 4, .deadline = kDeadline});
  }

  void cancel(Host& host) {
    if (host.open.empty()) return;
    const auto [serial, id] = *std::next(host.open.begin(), next() % host.open.size());
    require(host.engine.cancel(id) && !host.open.contains(serial), "cancel did not call back");
  }

  // Moves what `host` has sent to its peer.
  void carry(Host& host, std::size_t count) {
    Host& peer = peer_of(host);
    for (; count > 0 && !host.wire.sent.empty(); --count) {
      peer.wire.incoming.push_back(host.wire.sent.front());
      peer.wire.incoming.back().peer.lid = host.lid;
      host.wire.sent.pop_front();
    }
    peer.engine.poll(now_, peer.wire);
  }

  void disturb(std::deque<Datagram>& queue) {
    if (queue.empty()) return;
    const auto chosen = queue.begin() + next() % queue.size();
    const unsigned how = next() % (may_corrupt_ ? 8 : 3);
    if (how == 0) queue.erase(chosen);
    if (how == 1) queue.push_back(Datagram{*chosen});
    if (how == 2) std::swap(*chosen, queue.front());
    if (how < 3) return;
    corrupted_ = true;
    if (how == 3) chosen->size = next() * 2;
    const unsigned at = next();
    chosen->bytes.at(how == 4 ? at : how == 5 ? at % 24 : 24 + at % 12) = next();
  }

  void step(Host& host) {
    using namespace std::chrono_literals;
    const unsigned event = next() % 64;
    if (event < 8) return submit(host);
    if (event < 30) return carry(host, 200);
    if (event < 36) return carry(host, next() % 8);
    if (event < 52) return disturb(host.wire.sent);
    if (event < 58) now_ += next() * 2ms;
    if (event == 58) now_ += next() * 50ms;
    if (event == 59) cancel(host);
    if (event == 60) host.engine.resend_to_sa();
    if (event == 61 && next() < 32) host.engine.cancel_all();
    host.wire.removed = event == 62 && next() < 32;
    host.wire.send_error = event == 63 ? (next() < 64 ? EINVAL : EAGAIN) : 0;
    host.engine.poll(now_, host.wire);
    host.wire.removed = false;
    host.wire.send_error = 0;
    require(host.engine.pending() == host.open.size(), "pending() is wrong");
    if (host.wire.sent.size() > 1000) host.wire.sent.resize(1000);
  }

  ByteView script_;
  bool may_corrupt_;
  bool corrupted_ = false;
  bool closing_ = false;
  unsigned submitted_ = 0;
  unsigned long_answers_ = 0;
  Instant now_ = Instant{} + std::chrono::hours{1};
  std::array<Host, 2> hosts_{Host{Lid{1}}, Host{Lid{2}}};
};

}  // namespace ibpmd::mad::test
