// What the parts of an Interface share.
#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <optional>

#include "ibpmd/base/backoff.hpp"
#include "ibpmd/ipoib/fast/tables.hpp"
#include "ibpmd/ipoib/partition.hpp"
#include "ibpmd/ipoib/wire/arp.hpp"
#include "ibpmd/ipoib/wire/nd.hpp"

namespace ibpmd::ipoib {

using namespace std::chrono_literals;

// Each has its own allowance of log lines, so that a flood of one does not hide another.
enum class Topic : std::uint8_t { link, joined, join_failed, resolved, unresolved, conflict, full };

// Something to send, without its link header.
struct Datagram {
  EtherType type{};
  ByteView payload;
  bool own = false;  // Made by the driver, so its loss is not one of the application's.
  // Instead of a payload: a queue has the packets, and sends them itself.
  std::optional<Waiter> waiter{};
};

struct Context {
  // How soon to try again when the link's send queue is full.
  static constexpr Duration kCongestionPause = 200us;
  // Timers that one part handles in one poll.
  static constexpr unsigned kPollBudget = 256;

  Context(const Config& configuration, Link& beneath, Registry& registry)
      : config{configuration},
        link{beneath},
        partition{registry.partition(config.pkey)},
        fast{make_in<Tables>(registry.pages(), config, *partition, registry.pages())},
        jitter{raw(default_mac(config.port_guid, config.pkey, config.id))} {}

  [[nodiscard]] RequestId new_request() noexcept { return RequestId{++requests}; }
  [[nodiscard]] bool is_up() const noexcept { return link_mtu != 0; }
  // With the receive QP of that pin. Broadcasts carry the first.
  [[nodiscard]] LinkAddress own_address(unsigned pin = 0) const {
    return {steering ? steering->qpns[pin % steering->qpns.size()] : attachment.receive_qpn,
            attachment.gid};
  }
  [[nodiscard]] bool is_own_address(const LinkAddress& address) const {
    return address == own_address() || (steering && address.gid == attachment.gid &&
                                        std::ranges::count(steering->qpns, address.qpn) != 0);
  }

  // Whatever carries our link address carries our steering too, where the link has room for it.
  [[nodiscard]] Bytes with_steering(const IpoibArp& arp) const {
    const auto fixed = arp.to_bytes();
    Bytes packet = steering ? steering->to_bytes() : Bytes{};
    if (fixed.size() + packet.size() > link_mtu) packet.clear();
    packet.resize(fixed.size() + packet.size());
    std::shift_right(packet.begin(), packet.end(), fixed.size());
    store(packet.data(), fixed);
    return packet;
  }
  [[nodiscard]] Bytes with_steering(Bytes nd) const {
    if (steering) add_steering_option(nd, steering->to_bytes(), link_mtu);
    return nd;
  }

  void drop(const Datagram& datagram, Drop reason) {
    if (datagram.waiter) {
      // A queue keeps its packets while the link is down, and asks again afterwards.
      link.answer(*datagram.waiter,
                  reason == Drop::link_down ? std::nullopt : std::optional{reason});
    } else if (!datagram.own) {
      link.count(reason);
    }
  }

  // False if it must wait for room in the send queue.
  [[nodiscard]] bool transmit(const Datagram& datagram, Route route, std::uint32_t limit) {
    if (datagram.waiter) {
      link.answer(*datagram.waiter, std::nullopt);
      return true;
    }
    if (datagram.payload.size() > limit) {
      drop(datagram, Drop::over_path_mtu);
      return true;
    }
    const bool sent = link.send(route, datagram.type, datagram.payload, !datagram.own);
    congested |= !sent;
    return sent;
  }

  // Eight lines at once, then one in ten seconds.
  template <class... Args>
  void notice(Topic topic, Severity severity, fmt::format_string<Args...> format, Args&&... args) {
    constexpr Duration kInterval = 10s;
    Instant& spent_until = notices_spent_until[raw(topic)];
    if (spent_until > now + 7 * kInterval) return;
    spent_until = std::max(spent_until, now) + kInterval;
    link.notice(severity, fmt::format(format, std::forward<Args>(args)...));
  }

  Config config;
  Link& link;
  const std::shared_ptr<Partition> partition;
  const InPages<Tables> fast;
  Jitter jitter;
  Instant now;
  Duration ran{};         // Without the time in which the process was paused.
  Attachment attachment;  // The latest, also after a detach.
  std::optional<Steering> steering;
  bool attached = false;
  bool loops_back = false;
  std::uint32_t link_mtu = 0;      // Zero while the link is down.
  bool congested = false;          // A send was refused since this poll began.
  bool sa_away = false;            // The last request to end had no answer.
  bool missed_broadcasts = false;  // The broadcast group was lost, and has been joined again.
  std::size_t backlog_bytes = 0;
  std::size_t waiters = 0;
  std::uint64_t requests = 0;
  std::array<Instant, raw(Topic::full) + 1> notices_spent_until{};
};

}  // namespace ibpmd::ipoib
