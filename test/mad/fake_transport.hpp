// A transport that is two queues.
#pragma once

#include <cerrno>
#include <deque>
#include <stdexcept>

#include "ibpmd/mad/engine.hpp"

namespace ibpmd::mad::test {

struct FakeTransport final : Transport {
  int send(const Datagram& datagram, Duration answer_within) override {
    if (removed) return EIO;
    if (send_error != 0) return send_error;
    sent.push_back(datagram);
    last_wait = answer_within;
    waits += answer_within > Duration::zero() ? 1 : 0;
    return 0;
  }

  bool receive(Datagram& datagram) override {
    if (incoming.empty()) return false;
    datagram = incoming.front();
    incoming.pop_front();
    return true;
  }

  [[nodiscard]] bool gone() const noexcept override { return removed; }

  std::deque<Datagram> sent;
  std::deque<Datagram> incoming;
  Duration last_wait{};
  unsigned waits = 0;  // Sends for which the kernel would await an answer.
  int send_error = 0;
  bool removed = false;
};

inline std::uint64_t counter(const Engine& engine, std::string_view name) {
  for (const Counter& each : engine.counters()) {
    if (each.name == name) return each.value;
  }
  throw std::invalid_argument{"no such counter"};
}

// No two segments of it are alike.
inline Bytes pattern(std::size_t size) {
  Bytes bytes(size);
  for (std::size_t i = 0; i < size; ++i) bytes[i] = static_cast<std::uint8_t>(i * 7 + i / 251);
  return bytes;
}

}  // namespace ibpmd::mad::test
