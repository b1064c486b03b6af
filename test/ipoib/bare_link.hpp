// An Interface with nothing around it.
#pragma once

#include "fixture.hpp"

namespace ibpmd::ipoib::test {

// Answers every request at once and keeps nothing, so that it does not count in a measurement.
// A route is a LID and a QPN.
struct BareLink final : Link {
  BareLink() { attach(Qpn{2}); }

  void attach(Qpn qpn) {
    own = {qpn, Gid::from(0xfe80ULL << 48, Guid{1})};
    interface.attach({own.gid, Lid{1}, qpn, {}, Mtu::k4096}, now);
    serve();
  }

  void resolve_path(RequestId request, const Gid& gid) override {
    answers.emplace_back([=, this] {
      const auto lid = static_cast<Lid>(raw(gid.guid()));
      interface.on_path(request, ResolvedPath{{gid, lid, Mtu::k2048}, AddressHandle{raw(lid)}},
                        now);
    });
  }
  void join(RequestId request, const JoinRequest& join) override {
    answers.emplace_back([=, this] {
      interface.on_join(request, Membership{{join.mgid, kFirstMulticastLid, Mtu::k2048}}, now);
    });
  }
  void stop_receiving(const Gid&) override {}
  void leave(const Gid&, JoinState) override {}
  Route route(AddressHandle handle, Qpn qpn) override {
    return Route{raw(handle) << 24 | raw(qpn)};
  }
  Route route(AddressHandle handle, const std::shared_ptr<const Steering>& steering) override {
    return route(handle, steering->qpns.front());
  }
  void release(AddressHandle) override {}
  bool send(Route, EtherType, ByteView, bool) override { return true; }
  void count(Drop) override {}
  void answer(const Waiter&, std::optional<Drop>) override {}
  void notice(Severity, std::string_view) override {}

  void serve() {
    while (interface.poll(now) <= now || !answers.empty()) {
      for (const auto& answer : std::exchange(answers, {})) answer();
    }
  }

  // The neighbour announces itself, the application sends to it, and it answers our solicitation.
  void meet(std::uint32_t address, std::uint16_t lid, std::uint32_t qpn) {
    store_be<std::uint32_t>(&announcement[12], qpn);
    store_be<std::uint16_t>(&announcement[30], lid);
    store_be<std::uint32_t>(&announcement[32], address);
    interface.on_control(announcement, {Lid{lid}, true, Qpn{qpn}}, now);
    store_be<std::uint32_t>(&frame[2], address);
    interface.on_outbound(frame, now);
    serve();
    Bytes reply = announcement;
    store_be<std::uint16_t>(&reply[10], 2);
    std::ranges::copy(bytes_of(own), &reply[36]);
    interface.on_control(reply, {Lid{lid}, false, Qpn{qpn}}, now);
    serve();
  }

  Registry process;
  Interface interface { {}, *this, process };
  Instant now{1h};
  LinkAddress own;
  std::vector<std::function<void()>> answers;
  Bytes announcement =
      cat({be16(kArp), be16(0),
           arp(1, cat({Bytes(4), hex("fe80"), Bytes(14)}), ip("1.1.1.1"), ip("1.1.1.1"))});
  Bytes frame = ethernet(mac_of("0.0.0.0"), kStation, udp(ip("1.1.1.1"), ip("1.1.1.2")));
};

}  // namespace ibpmd::ipoib::test
