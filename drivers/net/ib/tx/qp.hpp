// Turns frames into work requests on one send QP. It never writes to an mbuf.
#pragma once

#include "counters.hpp"
#include "exception_ring.hpp"
#include "hca/addresses.hpp"
#include "memory/quarantine.hpp"
#include "memory/regions.hpp"

namespace ibpmd::driver {

struct TxQpSetup {
  hca::Access access;
  Simd simd;
  bool no_chains;  // See RunConfig.
  hca::QueueView queue;
  bool shared;  // The service sends through it too.
  int node;
  const ipoib::FastPath& fast_path;
  const hca::Addresses& addresses;
  RegionTable& regions;
  ExceptionRing* exceptions;  // Null for the service's own.
  Counters& counters;
  hca::CompletionFault& fault;
};

// For one thread at a time, unless it is shared. Each mbuf belongs to its ring slot, so none
// depends on a completion to come home.
class TxQp : public OnNode {
 public:
  enum class Outcome : std::uint8_t { kSent, kFull, kBusy };
  // Entries, counted from the first ever.
  struct Progress {
    std::uint32_t posted = 0;
    std::uint32_t completed = 0;
  };

  [[nodiscard]] static std::unique_ptr<TxQp> make(const TxQpSetup& setup);
  virtual ~TxQp() = default;

  // Takes frames until the ring is full. Each is sent, handed to the service, or counted.
  [[nodiscard]] virtual std::uint16_t send(rte_mbuf** frames, std::uint16_t count) noexcept = 0;
  // For the service. It always asks for a completion.
  [[nodiscard]] virtual Outcome send_copy(ipoib::Route route, std::uint16_t ether_type,
                                          ByteView payload) noexcept = 0;
  // Frees the mbufs of completed entries.
  virtual Progress reclaim() noexcept = 0;
  // The same for up to `most` packets, the unsignalled tail too, for which it waits a moment.
  [[nodiscard]] virtual std::uint32_t clean_up(std::uint32_t most) noexcept = 0;

  // For any thread.
  [[nodiscard]] virtual std::uint64_t mbufs_held() const noexcept = 0;
  // Once nobody sends any more.
  virtual void surrender(Quarantine& quarantine) noexcept = 0;
};

}  // namespace ibpmd::driver
