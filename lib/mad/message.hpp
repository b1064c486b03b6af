// What is asked of a manager or an agent, and what comes back.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "ibpmd/base/bytes.hpp"
#include "ibpmd/base/result.hpp"
#include "ibpmd/base/time.hpp"
#include "ibpmd/ib/types.hpp"

#define IBPMD_MAD_API __attribute__((visibility("default")))

namespace ibpmd::mad {

// Any other value is a valid class or method too.
enum class Class : std::uint8_t {
  kSmp = 0x01,
  kSa = 0x03,
  kPerf = 0x04,
  kDirectedSmp = 0x81,
};

enum class Method : std::uint8_t {
  kGet = 0x01,
  kSet = 0x02,
  kSend = 0x03,
  kReport = 0x06,
  kGetTable = 0x12,
  kDelete = 0x15,
};

struct Grh {
  Gid gid;                     // The other port's.
  std::uint8_t gid_index = 0;  // Ours.
  std::uint8_t hop_limit = 0;
  std::uint8_t traffic_class = 0;
  std::uint32_t flow_label = 0;

  bool operator==(const Grh&) const = default;
};

// The other end of a management datagram.
struct Address {
  Lid lid{};
  Qpn qpn{1};  // SMPs go to QP 0, whatever this says.
  std::uint8_t sl = 0;
  std::uint8_t path_bits = 0;
  std::uint16_t pkey_index = 0;
  std::optional<Grh> grh{};

  bool operator==(const Address&) const = default;
};

struct Request {
  // Nothing means the SA, wherever it is at the time of each send: see Engine::set_sa_address().
  std::optional<Address> to{};
  Class mgmt_class = Class::kSa;
  std::uint8_t class_version = 0;  // 0 picks the usual one: 2 for the SA, else 1.
  Method method = Method::kGet;
  std::uint16_t attribute = 0;
  std::uint32_t modifier = 0;
  std::uint64_t key = 0;              // The M_Key of an SMP, or the SM_Key for the SA.
  std::uint64_t component_mask = 0;   // SA only.
  std::uint32_t oui = 0;              // Vendor classes 0x30 to 0x4f only.
  std::vector<std::uint8_t> route{};  // Directed SMPs only: the port to leave by at each hop.
  Bytes payload{};                    // What follows the class's headers. RMPP carries a long one.

  bool operator==(const Request&) const = default;
};

struct Response {
  Address from;
  std::uint32_t modifier = 0;
  std::size_t record_size = 0;  // SA only: the distance between the records of a table.
  Bytes payload;                // What follows the class's headers, reassembled.
};

// Failure::status for the SA's refusals.
inline constexpr std::uint16_t kSaNoResources = 0x0100;
inline constexpr std::uint16_t kSaInvalidRequest = 0x0200;
inline constexpr std::uint16_t kSaNoRecords = 0x0300;
inline constexpr std::uint16_t kSaTooManyRecords = 0x0400;
inline constexpr std::uint16_t kSaInvalidGid = 0x0500;
inline constexpr std::uint16_t kSaTooFewComponents = 0x0600;
inline constexpr std::uint16_t kSaDenied = 0x0700;

struct Failure {
  enum class Kind : std::uint8_t {
    kTimeout,     // No answer, or no SM to ask.
    kCancelled,   // By cancel(), cancel_all() or closing.
    kRefused,     // The answer has a bad `status`.
    kBusy,        // Still BUSY at the last attempt.
    kOverloaded,  // Too many requests are waiting; this one was never sent.
    kInvalid,     // The request cannot be sent as it is.
    kMalformed,   // The answer makes no sense.
    kTooLarge,    // The answer is over Limits::max_message_size.
    kAborted,     // The other end gave up an RMPP transfer; `status` is RMPP's.
    kTransport,   // The local device refuses, or is gone.
  };

  Kind kind = Kind::kTimeout;
  std::uint16_t status = 0;
  std::string message;  // For the user: what was asked, of whom, and what went wrong.
};

// With the nearest errno: ETIMEDOUT, ECANCELED, EREMOTEIO (ENOENT for no records), and so on.
[[nodiscard]] IBPMD_MAD_API Error to_error(const Failure& failure);

template <class T>
using Reply = Result<T, Failure>;

// A request, and how to read its answer. sa.hpp, smp.hpp and perf.hpp make these.
template <class T>
struct Query {
  using Callback = std::function<void(Reply<T>)>;

  Request request;
  std::function<Reply<T>(const Response&)> read;
};

// An answer to any earlier send still counts, so a peer that is only slow is heard in the end.
struct Options {
  Duration timeout = std::chrono::seconds{1};      // The first wait. It doubles, with jitter,
  Duration max_timeout = std::chrono::seconds{4};  // up to this.
  unsigned retries = 3;
  Duration deadline = std::chrono::seconds{60};  // For everything: queueing, retries and RMPP.
  // Share the transaction of an SA request under way that is equal, and has equal options.
  bool coalesce = true;
};

}  // namespace ibpmd::mad
