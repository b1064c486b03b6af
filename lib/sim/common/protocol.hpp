// What clients and the daemon say over the daemon's Unix stream socket: one reply for each request.
// Whatever a connection opened goes when the connection does.
#pragma once

#include <rdma/ib_user_verbs.h>

#include "ibpmd/sim/common/shared.hpp"

namespace ibpmd::sim {

enum class Hca : uint8_t { kMlx5, kMlx4 };

// What an adapter makes of memory that is registered with IBV_ACCESS_RELAXED_ORDERING.
enum class RelaxedOrdering : uint8_t { kIgnored, kRequired, kRefused, kBroken };

namespace protocol {

inline constexpr const char* kDirVariable = "IBPMD_SIM_DIR";
inline constexpr const char* kHostVariable = "IBPMD_SIM_HOST";
// Everything that the simulator writes lies in this folder of $IBPMD_SIM_DIR.
inline constexpr const char* kStateFolder = "/ibpmd-subnet";
inline constexpr const char* kSocketName = "daemon.sock";
inline constexpr uint32_t kMaxBody = 64U << 20;

// A result beside the negative errnos: the adapter is wedged, so ask again later.
inline constexpr int kWedged = -10000;

enum class Op : uint16_t {
  kCommand,   // Body: words, each ended by a NUL. Reply: the output, or why it failed.
  kCounters,  // Body: a host or device. Reply: Tallies.
  kCapture,   // After the reply come pcap records, until the client shuts down its side.
  kCable,     // Body: a host or port. Reply: a socket; see daemon/cable_protocol.h.
  kHello,     // Body: a host, on which the rest happens. Reply: HostInfo and the Board.

  kAttribute,  // Body: a path below class/infiniband/. Reply: its content.

  kOpenUmad,  // Argument: N of umadN. Reply: NodeInfo, and a stream of MADs, each after its size.
  kOpenIssm,
  kWrite,
  kPost,   // A kWrite that cannot fail, and so has no reply.
  kIoctl,  // Argument: the request code.
  kClose,

  kAttach,     // Reply: the process's id, its ProcessPage, and an eventfd that wakes it.
  kOpenVerbs,  // Argument: N of uverbsN. Reply: NodeInfo.
  kNotice,     // Reply: the next Notice, or EAGAIN.
  kRoute,      // Body: RouteQuery. Reply: RouteAnswer, then its Targets.
  kRing,       // Argument: a process. Reply: its pid, a ring to it, and its eventfd.
  // These take an AdapterCall.
  kAdmit,      // Argument: a CommandKind. May the adapter execute it?
  kQueryPort,  // Argument: the port number. Reply: ib_uverbs_query_port_resp.
  kAddQp,      // Reply: its number.
  kRemoveQp,   // Argument: its number.
  kAttachGroup,
  kDetachGroup,
};

struct Request {
  Op op;
  uint16_t is_repeat;  // It got kWedged before.
  uint32_t argument;
  uint32_t body_size;
};

struct Reply {
  int32_t result;  // As from a system call, with a negative errno for failure.
  uint32_t body_size;
};

struct HostInfo {
  uint32_t first_port;
};

// The device behind a node of /dev/infiniband.
struct NodeInfo {
  uint32_t device;
  uint32_t incarnation;
  Guid guid;
  uint32_t max_groups;
  uint16_t device_id;
  uint8_t port_count;
  uint8_t port_number;  // Of a umad node.
  Hca hca;
  bool enforce_memlock;
  bool write_combining;
  RelaxedOrdering relaxed_ordering;
  bool compact_av;
  bool survives_overlong;
};

enum class CommandKind : uint32_t {
  kFirmware,
  kTeardown,  // The kernel makes up a success for these when the firmware is dead.
  kClose,     // Hangs as they do, but cannot fail.
  kKernel,    // Never reaches the adapter.
};

struct AdapterCall {
  uint32_t device;
  uint32_t incarnation;
  Gid mgid{};
  Lid mlid{};
};

struct Notice {
  enum class Kind : uint32_t { kEvent, kRemoved, kOverrun, kRing };

  Kind kind;
  uint32_t device = 0;
  uint32_t incarnation = 0;
  uint32_t event = 0;  // An ibv_event_type.
  uint32_t port_number = 0;
};

// All that decides where a datagram goes.
struct RouteKey {
  uint32_t port;
  Qpn qpn;
  Lid dlid;
  PKey pkey;
  uint32_t size;  // The smallest MTU that holds the payload.

  bool operator==(const RouteKey&) const = default;
};

struct RouteQuery {
  RouteKey key;
  uint32_t slot;  // In ProcessPage::routes, counting up. 0 gives up all earlier routes.
};

struct RouteAnswer {
  Tally drop;  // Counted by the sender.
  bool leaves_port;
};

inline constexpr uint32_t kDaemonProcess = 0;
inline constexpr uint32_t kCapturePort = ~0U;

struct Target {
  uint32_t process;
  uint32_t port;
  bool looped;  // It never left the port.
};

}  // namespace protocol
}  // namespace ibpmd::sim
