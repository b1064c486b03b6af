// Copies of packets on their way from one data-path thread to the service.
#pragma once

#include <optional>

#include "hca/rings.hpp"
#include "ibpmd/ipoib/fast/fast_path.hpp"
#include "memory/dpdk_memory.hpp"

namespace ibpmd::driver {

inline constexpr std::uint32_t kLongestFrame = ipoib::kEthernetHeaderSize + ipoib::kLongestPayload;

// A lockless ring of records of any length. It holds no mbufs, so waiting packets cost the
// application none.
class ExceptionRing {
  static constexpr unsigned kCell = 64;

 public:
  // A send queue asks when the frames that it holds for a destination may go.
  struct Question {
    std::uint64_t destination = 0;
    std::uint32_t frame_length = 0;  // Of the frame whose head is in the record. 0 for no question.
  };
  struct Record {
    Question question;
    ipoib::Arrival arrival;  // For a datagram. Nothing, for a frame.
    std::uint32_t length = 0;
    std::array<std::uint8_t, RTE_ALIGN_CEIL(kLongestFrame + 28, kCell) - 28> bytes;

    [[nodiscard]] bool is_question() const noexcept { return question.frame_length != 0; }
    [[nodiscard]] ByteView view() const noexcept { return {bytes.data(), length}; }
  };

  explicit ExceptionRing(int node, unsigned kibibytes = 256)
      : ring_{make_ring(node, kCell, kibibytes * 1024 / kCell - 1)} {}

  // False when it is full.
  [[nodiscard]] bool push(const Record& record) noexcept;
  // False when it is empty.
  [[nodiscard]] bool pop(Record& record) noexcept;
  // After the producer has died.
  void undo_push() noexcept { undo_enqueue(*ring_); }
  [[nodiscard]] bool empty() const noexcept { return entries_in(*ring_) == 0; }

 private:
  static_assert(sizeof(Record) % kCell == 0);

  SpscRing ring_;
};

// Copies part of a chain, whose lengths have been checked.
inline void copy_out(const rte_mbuf* chain, std::uint32_t offset, std::uint32_t length,
                     std::uint8_t* out) noexcept {
  const void* found = rte_pktmbuf_read(chain, offset, length, out);
  if (found != out) std::memcpy(out, found, length);
}

}  // namespace ibpmd::driver
