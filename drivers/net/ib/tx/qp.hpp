// A send QP, which owns its ring: turns frames into WQEs, and frees what completed WQEs held.
#pragma once

#include <memory>

#include "hca/addresses.hpp"
#include "ibpmd/ipoib/fast/fast_path.hpp"
#include "memory/regions.hpp"
#include "tx/offloads.hpp"
#include "tx/slots.hpp"
#include "tx/steering.hpp"

namespace ibpmd::driver {

struct TxQpSetup {
  hca::Access access;
  Simd simd;
  bool no_chains;  // See RunConfig.
  hca::QueueView queue;
  int node;
  const ipoib::FastPath& fast_path;
  const hca::Addresses& addresses;
  const SteeringTable& steering;
  RegionTable& regions;
  Counters& counters;
  Counter& in_flight;  // For other threads: WQEs that have not been seen to complete.
  hca::CompletionFault& fault;
};

// For one thread at a time. It never writes to an mbuf, so those may be shared.
// Its methods pass on to the class for its kind of ring. A vtable would be one process's alone.
class TxQp : public OnNode {
 public:
  // WQEs, counted from the first ever.
  struct Progress {
    std::uint32_t posted = 0;
    std::uint32_t completed = 0;
  };

  [[nodiscard]] static std::unique_ptr<TxQp> make(const TxQpSetup& setup);
  static void operator delete(TxQp* qp, std::destroying_delete_t) noexcept;
  using OnNode::operator delete;  // For a constructor that throws.

  // These free mbufs, so they are for the application's calls alone.

  // A whole burst on the simple path. If it takes fewer frames, the caller must commit().
  [[nodiscard]] std::uint16_t send_simple(rte_mbuf** frames, std::uint16_t count) noexcept;
  // Frees the mbufs of up to `most` completed WQEs, and returns how many those were.
  std::uint32_t release(std::uint32_t most = UINT32_MAX) noexcept {
    return slots_.release(poll().completed, most, copies_);
  }

  // These write WQEs, and count their frames as sent. Routes must have been through steer().

  // The simple path for as many frames as it takes, with a thorough search for their routes.
  [[nodiscard]] std::uint16_t post_simple(rte_mbuf** frames, std::uint16_t count) noexcept;
  // Points at the payload, in one WQE. False if it takes too many SGEs, or is not registered.
  [[nodiscard]] bool post_chain(rte_mbuf* chain, const ipoib::Outbound& outbound) noexcept;
  // Sends a copy of each frame's headers, and points at its payload where that is possible. There
  // must be room to copy them whole.
  void post_offloaded(rte_mbuf* chain, const OffloadedFrames& frames,
                      const ipoib::Outbound& outbound) noexcept;
  // `payload` has just been taken from copies(). `frame_length` is 0 for the driver's own packets.
  void post_copy(ipoib::Route route, std::uint16_t ether_type, ByteView payload,
                 std::uint32_t frame_length) noexcept;
  // Rings the doorbell. `signal`: something waits for every WQE so far to complete.
  void commit(bool signal) noexcept;

  // `head` is the first kOutboundPeek bytes of the frame.
  [[nodiscard]] ipoib::Outbound steer(ipoib::Outbound outbound,
                                      const std::uint8_t* head) const noexcept {
    outbound.route = steering_.steer(
        outbound.route, head,
        std::min(outbound.length, ipoib::kOutboundPeek - ipoib::kEthernetHeaderSize));
    return outbound;
  }
  [[nodiscard]] std::uint32_t room() noexcept;
  [[nodiscard]] CopyBuffer& copies() noexcept { return copies_; }
  [[nodiscard]] bool has_room_to_copy(std::uint32_t count, std::uint32_t longest) noexcept {
    return count <= room() && CopyBuffer::room_for(count, longest) <= copies_.room();
  }

  // Reads the CQ, and frees nothing.
  Progress poll() noexcept;
  // For the service: frees the completed WQEs, and moves their mbufs to `sent`.
  void set_aside(SentMbufs& sent) noexcept { slots_.set_aside(poll().completed, copies_, sent); }
  // Once nobody sends any more: the same for every WQE. Frames that have not completed count as
  // lost instead of sent.
  void retire(SentMbufs& sent) noexcept;

  [[nodiscard]] hca::Access access() const noexcept { return access_; }
  [[nodiscard]] Simd simd() const noexcept { return simd_; }

  // These three are for secondary processes, and so for the direct path.

  // Of the doorbell's page, in the uverbs file.
  [[nodiscard]] off_t doorbell_offset() const noexcept { return doorbell_offset_; }
  // Where the calling process has mapped that page. Null for the primary.
  void ring_at(void* page) noexcept;
  // After one has died in a burst. What it had committed is sent, and the rest is forgotten.
  void repair() noexcept;

  // For any thread.
  [[nodiscard]] std::uint64_t mbufs_held() const noexcept { return slots_.mbufs_held(); }

 protected:
  explicit TxQp(const TxQpSetup& setup)
      : access_{setup.access},
        simd_{setup.simd},
        counters_{setup.counters},
        steering_{setup.steering},
        slots_{setup.node, setup.queue.entries},
        copies_{setup.queue.buffer, setup.queue.lkey},
        doorbell_offset_{setup.queue.direct_qp.uar_mmap_offset} {}

  const hca::Access access_;
  const Simd simd_;
  Counters& counters_;
  const SteeringTable& steering_;
  TxSlots slots_;
  CopyBuffer copies_;
  const off_t doorbell_offset_;
};

}  // namespace ibpmd::driver
