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
class TxQp : public OnNode {
 public:
  // WQEs, counted from the first ever.
  struct Progress {
    std::uint32_t posted = 0;
    std::uint32_t completed = 0;
  };

  [[nodiscard]] static std::unique_ptr<TxQp> make(const TxQpSetup& setup);
  virtual ~TxQp() = default;

  // These free mbufs, so they are for the application's calls alone.

  // A whole burst on the simple path. If it takes fewer frames, the caller must commit().
  [[nodiscard]] virtual std::uint16_t send_simple(rte_mbuf** frames,
                                                  std::uint16_t count) noexcept = 0;
  // Frees the mbufs of up to `most` completed WQEs, and returns how many those were.
  std::uint32_t release(std::uint32_t most = UINT32_MAX) noexcept {
    return slots_.release(poll().completed, most, copies_);
  }

  // These write WQEs, and count their frames as sent. Routes must have been through steer().

  // The simple path for as many frames as it takes, with a thorough search for their routes.
  [[nodiscard]] virtual std::uint16_t post_simple(rte_mbuf** frames,
                                                  std::uint16_t count) noexcept = 0;
  // Points at the payload, in one WQE. False if it takes too many SGEs, or is not registered.
  [[nodiscard]] virtual bool post_chain(rte_mbuf* chain,
                                        const ipoib::Outbound& outbound) noexcept = 0;
  // Sends a copy of each frame's headers, and points at its payload where that is possible. There
  // must be room to copy them whole.
  virtual void post_offloaded(rte_mbuf* chain, const OffloadedFrames& frames,
                              const ipoib::Outbound& outbound) noexcept = 0;
  // `payload` has just been taken from copies(). `frame_length` is 0 for the driver's own packets.
  virtual void post_copy(ipoib::Route route, std::uint16_t ether_type, ByteView payload,
                         std::uint32_t frame_length) noexcept = 0;
  // Rings the doorbell. `signal`: something waits for every WQE so far to complete.
  virtual void commit(bool signal) noexcept = 0;

  // `head` is the first kOutboundPeek bytes of the frame.
  [[nodiscard]] ipoib::Outbound steer(ipoib::Outbound outbound,
                                      const std::uint8_t* head) const noexcept {
    outbound.route = steering_.steer(
        outbound.route, head,
        std::min(outbound.length, ipoib::kOutboundPeek - ipoib::kEthernetHeaderSize));
    return outbound;
  }
  [[nodiscard]] virtual std::uint32_t room() const noexcept = 0;
  [[nodiscard]] CopyBuffer& copies() noexcept { return copies_; }
  [[nodiscard]] bool has_room_to_copy(std::uint32_t count, std::uint32_t longest) const noexcept {
    return count <= room() && CopyBuffer::room_for(count, longest) <= copies_.room();
  }

  // Reads the CQ, and frees nothing.
  virtual Progress poll() noexcept = 0;
  // For the service: frees the completed WQEs, and moves their mbufs to `sent`.
  void set_aside(SentMbufs& sent) noexcept { slots_.set_aside(poll().completed, copies_, sent); }
  // Once nobody sends any more: the same for every WQE. Frames that have not completed count as
  // lost instead of sent.
  void retire(SentMbufs& sent) noexcept;

  // For any thread.
  [[nodiscard]] std::uint64_t mbufs_held() const noexcept { return slots_.mbufs_held(); }

 protected:
  explicit TxQp(const TxQpSetup& setup)
      : counters_{setup.counters},
        steering_{setup.steering},
        slots_{setup.node, setup.queue.entries},
        copies_{setup.queue.buffer, setup.queue.lkey} {}

  Counters& counters_;
  const SteeringTable& steering_;
  TxSlots slots_;
  CopyBuffer copies_;
};

}  // namespace ibpmd::driver
