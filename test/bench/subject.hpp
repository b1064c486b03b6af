// What is measured, and the rig around it that is not.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

namespace ibpmd::bench {

// The subject's adapter, and that of the peer which loads it and checks what comes back.
inline constexpr const char* kSubjectDevice = "mlx5_0";
inline constexpr const char* kPeerDevice = "mlx5_1";

inline constexpr unsigned kBurst = 32;
// A subject gives up on a round after so many polls that find nothing.
inline constexpr unsigned kEmptyPolls = 4;

struct Workload {
  unsigned frame_size = 64;
  unsigned burst = kBurst;
  unsigned neighbours = 1;  // Packets come from each in turn, and go back to it.
  // Packets between two steps of the device: a multiple of every batch size, so that all rounds
  // do the same work, and enough to make reading the clock negligible.
  unsigned round = 128;
  unsigned depth = 512;    // Descriptors in each ring.
  bool remote = false;     // The device is stepped on the other core.
  bool two_cores = false;  // For subjects with two queues: each has a core.
  // For net_ib.
  bool ipv6 = false;
  bool checksums = false;
  bool steers = false;  // The peer sends each flow to the QP of its queue.
  unsigned rules = 0;
  bool fast_free = true;
  std::uint16_t simd_bits = 256;
};

class Subject {
 public:
  virtual ~Subject() = default;

  // Makes a round of packets wait to be received.
  virtual void load() = 0;
  // The timed part: receives `packets` of them and sends them on.
  virtual void forward(unsigned packets) = 0;
  // Throws unless the whole round came back intact. False if that took more than forward() did,
  // as when an ARP frame got among the packets, so that the round's time must not count.
  virtual bool check() = 0;

  // Called now and then while a loaded round is kept waiting.
  virtual void stay_awake() {}
  // Which variant was chosen, for the report.
  [[nodiscard]] virtual std::string label() const { return {}; }
};

using SubjectPtr = std::unique_ptr<Subject>;

SubjectPtr net_ib_direct(const Workload& workload);
SubjectPtr net_ib_verbs(const Workload& workload);
SubjectPtr raw_verbs(const Workload& workload);
SubjectPtr raw_rings(const Workload& workload);
SubjectPtr net_memif(const Workload& workload);
SubjectPtr net_null(const Workload& workload);
// net_ib_direct, with only its rte_eth_tx_burst timed.
SubjectPtr net_ib_sending(const Workload& workload);
// The two halves of net_ib_direct with a poller lcore and RSS. The other half is not timed.
SubjectPtr poller_stage(const Workload& workload);
SubjectPtr queue_stage(const Workload& workload);
// With two queues, each of which gets half of a round.
SubjectPtr net_ib_two_queues(const Workload& workload);
SubjectPtr raw_rings_two_queues(const Workload& workload);
// One queue, and its poller on the other core.
SubjectPtr net_ib_with_poller(const Workload& workload);
// A round is the segments of some TCP packets of 64 KiB. The second only sums their payload.
SubjectPtr net_ib_tso(const Workload& workload);
SubjectPtr checksum_only(const Workload& workload);

// How packets divide among 8 QPs.
struct Spread {
  double busiest;  // Against an even share.
  double crossed;  // The share that arrived on another queue's QP.
};
Spread spread_of_steered_flows(unsigned flows);
Spread spread_of_pinned_peers(unsigned peers);

// Bytes that a started net_ib port with so many resolved neighbours uses, mbufs aside.
std::size_t net_ib_memory(unsigned neighbours);

}  // namespace ibpmd::bench
