// Finds the simple frames of one IP version at the start of a burst, four at a time.
#pragma once

#include "ibpmd/ipoib/fast/four_at_once.hpp"
#include "tx/simple_mbufs.hpp"

namespace ibpmd::driver {

class SimpleFrames {
 public:
  struct Summary {
    std::size_t count;  // A multiple of four, up to a batch.
    std::uint32_t bytes;
    std::uint32_t longest;  // Of the payloads.
    bool have_one_mac;      // There are some, and all have the same destination.
  };

  template <ipoib::Family Version>
  [[nodiscard, gnu::always_inline]] Summary gather(const SimpleMbufs& simple,
                                                   rte_mbuf* const* mbufs,
                                                   std::size_t count) noexcept {
    using ipoib::kEthernetHeaderSize;
    static_assert(kEthernetHeaderSize + ipoib::FourAtOnce::kPeek <= SimpleMbufs::kReadable);
    const std::size_t most = std::min(count, frames_.size()) / 4 * 4;
    std::size_t index = 0;
    U32x4 bytes{};
    U32x4 longest{};
    // The bits that any frame has set at its start, and those that all have.
    U64x2 any{};
    U64x2 all = ~U64x2{};
    for (; index != most; index += 4) {
      const auto four = four_of([&](int lane) -> const rte_mbuf* { return mbufs[index + lane]; });
      U32x4 lengths;
      if (!simple.takes_four(four, lengths)) [[unlikely]] {
        break;
      }
      const auto frames =
          four_of([&](int lane) { return rte_pktmbuf_mtod(four[lane], const std::uint8_t*); });
      const U32x4 payloads = lengths - kEach<kEthernetHeaderSize>;
      if (!is_zero(ipoib::FourAtOnce::check_outbound<Version>(frames, payloads))) [[unlikely]] {
        break;
      }
#pragma GCC unroll 4
      for (int lane = 0; lane < 4; ++lane) {
        frames_[index + lane] = frames[lane];
        any |= load<U64x2>(frames[lane]);
        all &= load<U64x2>(frames[lane]);
      }
      store(&payloads_[index], payloads);
      bytes += lengths;
      longest = larger_of(longest, payloads);
    }
    constexpr std::uint64_t kMac = big_endian(~std::uint64_t{0xffff});
    return {index, sum_of(bytes), largest_of(longest), ((any ^ all)[0] & kMac) == 0};
  }

  [[nodiscard]] const std::uint8_t* frame(std::size_t index) const noexcept {
    return frames_[index];
  }
  // The length after the Ethernet header.
  [[nodiscard]] std::size_t payload(std::size_t index) const noexcept { return payloads_[index]; }

 private:
  std::array<const std::uint8_t*, hca::kMaxBatch> frames_;
  alignas(16) std::array<std::uint32_t, hca::kMaxBatch> payloads_;
};

}  // namespace ibpmd::driver
