// An engine whose clock and peers the test plays. MADs are built here by offset, with no help
// from the library.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>

#include "fake_transport.hpp"
#include "ibpmd/ib/text.hpp"
#include "ibpmd/mad/perf.hpp"
#include "ibpmd/mad/sa.hpp"
#include "ibpmd/mad/smp.hpp"

namespace ibpmd::mad::test {

using namespace std::chrono_literals;
using Kind = Failure::Kind;

inline constexpr Lid kSmLid{1};

template <std::unsigned_integral T>
T field(const Datagram& mad, std::size_t offset) {
  return load_be<T>(&mad.bytes.at(offset));
}

inline Datagram answer_to(Datagram mad, std::uint16_t status = 0) {
  mad.bytes[3] = mad.bytes[3] == 0x02 ? 0x81 : mad.bytes[3] | 0x80;
  store_be<std::uint16_t>(&mad.bytes[4], status);
  store_be<std::uint32_t>(&mad.bytes[8], 0x2a);  // The kernel's half of the ID.
  return mad;
}

inline Datagram with_payload(Datagram mad, std::size_t offset, ByteView payload) {
  std::ranges::copy(payload, &mad.bytes.at(offset));
  return mad;
}

inline Request node_info(unsigned lid) {
  return smp::get<NodeInfo>(Lid{static_cast<std::uint16_t>(lid)}).request;
}

inline Request node_record(unsigned lid) {
  return sa::get(NodeRecord{.lid = Lid{static_cast<std::uint16_t>(lid)}}, NodeRecord::kLid).request;
}

class EngineFixture : public testing::Test {
 protected:
  EngineFixture() { limit({}); }

  void limit(const Limits& limits, std::uint64_t seed = 1) {
    engine = std::make_unique<Engine>(seed, limits);
    engine->set_sa_address({.lid = kSmLid});
  }

  Engine::Callback keep() {
    return [this](Reply<Response> reply) { replies.push_back(std::move(reply)); };
  }

  RequestId ask(Request request, const Options& options = {}) {
    const RequestId id = engine->submit(std::move(request), keep(), options);
    wait(0s);
    return id;
  }

  // Polls at each deadline on the way, and at no other time.
  void wait(Duration duration) {
    const Instant end = now + duration;
    for (Instant next = engine->poll(now, wire); next <= end; next = engine->poll(now, wire)) {
      now = std::max(now, next);
    }
    now = end;
  }

  void deliver(const Datagram& datagram) {
    wire.incoming.push_back(datagram);
    wait(0s);
  }

  Datagram take() {
    if (wire.sent.empty()) throw std::logic_error{"nothing was sent"};
    const Datagram first = wire.sent.front();
    wire.sent.pop_front();
    return first;
  }

  // The result of `query` when its answer has this payload.
  template <class T>
  Reply<T> answered(const Query<T>& query, std::size_t offset, const Bytes& payload) {
    ask(query.request);
    deliver(with_payload(answer_to(take()), offset, payload));
    return query.read(*replies.back());
  }

  [[nodiscard]] const Failure& failure() const { return replies.at(replies.size() - 1).error(); }
  [[nodiscard]] std::uint64_t count(std::string_view name) const { return counter(*engine, name); }
  [[nodiscard]] bool at_rest() const {
    return engine->pending() == 0 && engine->next_deadline() == kNever;
  }

  Instant now = Instant{} + 1h;
  FakeTransport wire;
  std::vector<Reply<Response>> replies;
  std::unique_ptr<Engine> engine;
};

}  // namespace ibpmd::mad::test
