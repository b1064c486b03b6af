// A send queue's registered memory, for packets that the adapter cannot fetch from where they are.
#pragma once

#include <cstdint>
#include <optional>

#include "hca/rings.hpp"

namespace ibpmd::driver {

// Space is given back in the order in which it was taken. The size is a power of two.
class CopyBuffer {
 public:
  using Mark = std::uint32_t;

  CopyBuffer(ByteSpan memory, std::uint32_t lkey) noexcept
      : memory_{memory.data()}, size_{static_cast<std::uint32_t>(memory.size())}, lkey_{lkey} {}

  // A packet never wraps, which can waste the room of one more.
  [[nodiscard]] static std::uint64_t room_for(std::uint64_t count, std::uint32_t longest) noexcept {
    return (count + 1) * rounded(longest);
  }
  [[nodiscard]] std::uint32_t size() const noexcept { return size_; }
  [[nodiscard]] std::uint32_t room() const noexcept { return size_ - (head_ - tail_); }

  // There must be room_for() it.
  [[nodiscard]] std::uint8_t* take(std::uint32_t length) noexcept {
    if (const std::uint32_t to_end = size_ - head_ % size_; to_end < length) head_ += to_end;
    std::uint8_t* const start = memory_ + head_ % size_;
    head_ += rounded(length);
    return start;
  }
  [[nodiscard]] hca::Sge sge(const std::uint8_t* data, std::uint32_t length) const noexcept {
    return {data, length, lkey_};
  }

  [[nodiscard]] Mark mark() const noexcept { return head_; }
  void release_until(Mark mark) noexcept { tail_ = mark; }
  // Takes back what was taken after `mark`; with nothing, all that has not been released.
  void rewind(std::optional<Mark> mark) noexcept { head_ = mark.value_or(tail_); }

 private:
  static std::uint32_t rounded(std::uint32_t length) noexcept { return (length + 63) & ~63U; }

  std::uint8_t* memory_;
  std::uint32_t size_;
  std::uint32_t lkey_;
  std::uint32_t head_ = 0;
  std::uint32_t tail_ = 0;
};

}  // namespace ibpmd::driver
