// What IPoIB needs from the InfiniBand port beneath it.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ibpmd/base/result.hpp"
#include "ibpmd/ib/types.hpp"
#include "ibpmd/ipoib/drop.hpp"
#include "ibpmd/ipoib/wire/headers.hpp"
#include "ibpmd/ipoib/wire/steering.hpp"

namespace ibpmd::ipoib {

// These two are the link's to define. IPoIB only stores them and hands them back.
enum class AddressHandle : std::uint64_t {};
enum class Route : std::uint64_t {};  // All that a send needs to know of its destination.

// Pairs a result with its request. Never reused.
enum class RequestId : std::uint64_t {};

// A send queue that holds packets for one destination, and has asked when they may go.
struct Waiter {
  std::uint64_t destination = 0;  // FastPath::destination_of() them.
  std::uint16_t queue = 0;
};

// The port and queue pairs that the interface runs on.
struct Attachment {
  Gid gid;
  Lid lid{};
  Qpn receive_qpn{};
  std::vector<Qpn> other_qpns;  // All others of ours, which receive or send. At most 128.
  Mtu port_mtu = Mtu::k4096;
};

// The bits of an MCMemberRecord's JoinState.
enum class JoinState : std::uint8_t { full = 1, send_only = 4 };

// A joined group. In `path`, the DGID is the MGID and the DLID the MLID.
struct Membership {
  Path path;
  QKey qkey{};
  AddressHandle handle{};
};

struct JoinRequest {
  Gid mgid;
  JoinState state = JoinState::full;
  // The broadcast group, whose Q_Key, MTU, rate, SL, traffic class, flow label and hop limit the
  // request must carry. Absent when joining the broadcast group itself, which we never create.
  std::optional<Membership> like;
};

struct ResolvedPath {
  Path path;
  AddressHandle handle{};
};

struct Failure {
  enum class Kind : std::uint8_t {
    no_answer,  // The SA timed out or is busy, or the request could not be sent.
    refused,    // The SA answered: no such path or group, or not for this port.
    exhausted,  // The SM has no MLID left, or the adapter no attachment or address handle.
  };
  Kind kind = Kind::no_answer;
  std::string detail;  // For the log.
};

using PathResult = Result<ResolvedPath, Failure>;
using JoinResult = Result<Membership, Failure>;

enum class Severity : std::uint8_t { debug, info, warning };

// No call may block, or call back into the Interface.
class Link {
 public:
  virtual ~Link() = default;

  // Each request ends later in one call of Interface::on_path() or on_join(), unless the interface
  // is detached first: then it must not be reported. Every result that succeeds carries one
  // reference to its handle, and an unchanged Path should give the same handle.
  virtual void resolve_path(RequestId request, const Gid& destination) = 0;
  // Joins are repeated. A full one also attaches the receive QP, unless it is attached with that
  // MLID already. For the broadcast group, set the Q_Key on the QPs before reporting.
  virtual void join(RequestId request, const JoinRequest& join) = 0;

  // Detaches the receive QP from the group, if it is attached. The SA is not told.
  virtual void stop_receiving(const Gid& mgid) = 0;
  // We no longer need what join() asked for, whether or not it was granted. The port has one
  // membership for all of its users, so the link decides whether to delete it at the SA.
  virtual void leave(const Gid& mgid, JoinState state) = 0;

  [[nodiscard]] virtual Route route(AddressHandle handle, Qpn qpn) = 0;
  // The same for a peer whose QP depends on the packet. Routes for a Steering are in use for as
  // long as anybody else holds the pointer.
  [[nodiscard]] virtual Route route(AddressHandle handle,
                                    const std::shared_ptr<const Steering>& steering) = 0;
  // Gives back one reference. Bursts that are under way may still hold its routes.
  virtual void release(AddressHandle handle) = 0;

  // Copies the payload, and sends it after an IPoIB header. False if the queue is full.
  // `for_application`: it came from Interface::on_outbound(), and is not the driver's own ARP or
  // ND.
  [[nodiscard]] virtual bool send(Route route, EtherType type, ByteView payload,
                                  bool for_application) = 0;

  // A frame that was given to Interface::on_outbound() will not be sent.
  virtual void count(Drop reason) = 0;
  // Ends an Interface::on_waiting(). Without a refusal the queue should ask the fast path again.
  virtual void answer(const Waiter& waiter, std::optional<Drop> refusal) = 0;
  // A line for the log. These are rate-limited already.
  virtual void notice(Severity severity, std::string_view text) = 0;
};

}  // namespace ibpmd::ipoib
