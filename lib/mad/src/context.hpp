// What the engine's parts share: its limits, its counters, and the poll that is running.
#pragma once

#include "ibpmd/base/backoff.hpp"
#include "ibpmd/mad/engine.hpp"
#include "wire.hpp"

namespace ibpmd::mad {

enum class Count : std::uint8_t {
  kRequests,
  kCoalesced,
  kSent,
  kReceived,
  kRetries,
  kTimeouts,
  kCancelled,
  kOverloaded,
  kRefused,
  kBusy,
  kRedirects,
  kSendErrors,
  kServed,
  kRmppResent,
  kRmppAborted,
  kTruncated,
  kOversized,
  kMalformed,
  kUnsolicited,
  kDuplicate,
  kMisaddressed,
  kNoRoom,
};

// In the order of Count.
inline constexpr auto kFreshCounters = std::to_array<Counter>({
    {"requests"},
    {"coalesced"},
    {"sent"},
    {"received"},
    {"retries"},
    {"timeouts"},
    {"cancelled"},
    {"overloaded"},
    {"refused"},
    {"busy"},
    {"redirects"},
    {"send_errors"},
    {"served"},
    {"rmpp_resent"},
    {"rmpp_aborted"},
    {"dropped_truncated"},
    {"dropped_oversized"},
    {"dropped_malformed"},
    {"dropped_unsolicited"},
    {"dropped_duplicate"},
    {"dropped_misaddressed"},
    {"dropped_no_room"},
});
static_assert(kFreshCounters.size() == raw(Count::kNoRoom) + 1);

// `now + delay`, which may be Duration::max().
[[nodiscard]] constexpr Instant after(Instant now, Duration delay) noexcept {
  return delay >= kNever - now ? kNever : now + delay;
}

struct Context {
  Context(std::uint64_t seed, const Limits& chosen) : limits{chosen}, jitter{seed} {}

  void count(Count which) noexcept { ++counters[raw(which)].value; }

  // Only during a poll. Returns 0 or an errno.
  int send(const Address& to, const Mad& mad, Duration answer_within = Duration::zero()) {
    const int error = transport->send({.peer = to, .bytes = mad.bytes}, answer_within);
    count(error == 0 ? Count::kSent : Count::kSendErrors);
    return error;
  }

  Limits limits;
  Jitter jitter;
  std::array<Counter, kFreshCounters.size()> counters = kFreshCounters;
  std::size_t reassembly_bytes = 0;
  Address sa;
  PortState port_state = PortState::kActive;
  std::uint8_t physical_state = 0;
  Instant now;
  Transport* transport = nullptr;
};

}  // namespace ibpmd::mad
