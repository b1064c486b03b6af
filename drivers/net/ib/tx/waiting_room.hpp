// Copies of the frames that a send queue has taken for destinations with no route yet, and the
// policy for when there is no more room. It reads no clock: `now` is the time for which the
// link has been up.
#pragma once

#include <array>
#include <cstdint>

#include "counters.hpp"
#include "ibpmd/base/time.hpp"
#include "ibpmd/ipoib/fast/fast_path.hpp"

namespace ibpmd::driver {

// Half of the room is for each destination's first few frames, and half for the rest. So neither a
// scan of dead hosts nor a flood to one takes all. Frames of the longest silent give way.
class WaitingRoom {
 public:
  // A frame's first cell holds all that the fast path reads.
  static constexpr unsigned kCellSize = ipoib::kOutboundPeek;
  static constexpr unsigned kCells = 8192;
  static constexpr unsigned kOwnCells = 128;
  static constexpr unsigned kDestinations = 2048;
  // Past the second solicitation, a destination is more likely dead than slow.
  static constexpr Duration kLongestSilence = std::chrono::milliseconds{400};
  // Pushing back holds up the frames behind too. So it is rationed, in any kBudgetSeconds.
  static constexpr Duration kPushBackBudget = std::chrono::milliseconds{500};
  static constexpr unsigned kBudgetSeconds = 10;
  // A destination that nothing is sent to for this long is new again.
  static constexpr Duration kMemory = std::chrono::minutes{1};

 private:
  // An element of a circular list, or its head.
  template <int List>
  struct Link {
    Link() = default;
    Link(const Link&) = delete;
    [[nodiscard]] bool is_linked() const noexcept { return next != this; }
    void unlink() noexcept {
      previous->next = next;
      next->previous = previous;
      previous = next = this;
    }
    void move_before(Link& other) noexcept {
      if (&other == this) return;
      unlink();
      previous = other.previous;
      next = &other;
      previous->next = other.previous = this;
    }
    Link* previous = this;
    Link* next = this;
  };
  using DueLink = Link<0>;
  using AgeLink = Link<1>;

 public:
  class Destination : DueLink, AgeLink {
   public:
    [[nodiscard]] std::uint64_t key() const noexcept { return key_; }
    [[nodiscard]] bool empty() const noexcept { return cells_ == 0; }
    // The service has a route that the fast path has no place for, so it must send the frames.
    [[nodiscard]] bool is_relayed() const noexcept { return fruitless_answers_ >= 3; }

   private:
    friend WaitingRoom;
    std::uint64_t key_ = 0;
    Destination* next_in_bucket_ = nullptr;
    Duration silent_since_{};
    Duration last_used_{};
    std::uint16_t first_ = 0;
    std::uint16_t last_ = 0;
    std::uint16_t cells_ = 0;
    std::uint8_t fruitless_answers_ = 0;
    bool asked_ = false;
    bool heard_ = false;
    std::optional<ipoib::Drop> failure_;  // It counts as dead.
  };

  struct Request {
    std::uint64_t key;
    bool heard;  // See ipoib::Outbound.
    unsigned frames;
    std::uint32_t longest;
  };
  struct Admission {
    enum class Verdict : std::uint8_t { kHold, kPushBack, kDropped } verdict;
    Destination* destination = nullptr;  // To push() the frames to.
  };

  // It counts what it drops.
  explicit WaitingRoom(Counters& counters) noexcept;

  [[nodiscard]] bool empty() const noexcept { return own_cells_ == 0; }
  [[nodiscard]] unsigned frames() const noexcept { return frames_; }
  [[nodiscard]] Destination* find(std::uint64_t key) const noexcept;
  // Whether it holds frames for a destination that may well answer.
  [[nodiscard]] bool has_hope(Duration now) const noexcept;

  // Makes room for all of the frames, or for none.
  [[nodiscard]] Admission admit(const Request& request, Duration now) noexcept;
  void push(Destination& destination, ByteView frame, Duration now) noexcept;

  // The oldest frame: its first kCellSize bytes, its length, and part of it.
  [[nodiscard]] const std::uint8_t* head_of(const Destination& destination) const noexcept {
    return cells_[destination.first_].data();
  }
  [[nodiscard]] std::uint32_t length_of(const Destination& destination) const noexcept {
    return lengths_[destination.first_];
  }
  void read(const Destination& destination, std::uint32_t offset, ByteSpan out) const noexcept;
  void pop(Destination& destination) noexcept;

  // One whose frames should be looked up again. It stays due until it is empty or asked for.
  [[nodiscard]] Destination* first_due() const noexcept;
  void on_asked(Destination& destination) noexcept;
  void on_routed(Destination& destination) noexcept { destination.fruitless_answers_ = 0; }
  void on_answer(std::uint64_t key, std::optional<ipoib::Drop> refusal) noexcept;
  // For when answers may have been lost.
  void ask_again() noexcept;

  // Forgets everything, and returns how many frames that were.
  [[nodiscard]] unsigned clear() noexcept;

 private:
  [[nodiscard]] static unsigned cells_for(std::uint32_t length) noexcept {
    return (length + kCellSize - 1) / kCellSize;
  }
  [[nodiscard]] static std::size_t bucket_of(std::uint64_t key) noexcept;
  [[nodiscard]] static bool is_hopeless(const Destination& destination, Duration now) noexcept;

  [[nodiscard]] Destination* find_or_add(const Request& request, Duration now) noexcept;
  void forget(Destination& destination) noexcept;
  [[nodiscard]] bool make_room(const Destination& destination, unsigned cells,
                               Duration now) noexcept;
  [[nodiscard]] Destination* find_victim(const Destination* asker, unsigned kept_cells,
                                         bool only_hopeless, Duration now) noexcept;
  [[nodiscard]] unsigned truncate(Destination& destination, unsigned kept_cells) noexcept;
  void free_cells(std::uint16_t& first, unsigned count) noexcept;
  void set_cells(Destination& destination, unsigned cells) noexcept;

  [[nodiscard]] bool may_push_back(Duration now) noexcept;
  void charge_push_back(Duration now) noexcept;
  [[nodiscard]] Admission refuse(const Request& request, const Destination* destination,
                                 Duration now) noexcept;

  Counters& counters_;
  unsigned frames_ = 0;
  unsigned own_cells_ = 0;
  unsigned excess_cells_ = 0;
  std::uint16_t free_ = 0;
  DueLink due_;
  AgeLink silent_;  // Those with frames that have not been heard, the longest silent first.
  AgeLink vacant_;  // Those without frames, the least worth remembering first.

  std::optional<Duration> last_refusal_;  // While it is pushing back.
  std::uint64_t refused_key_ = 0;
  std::int64_t second_ = 0;
  std::array<Duration, kBudgetSeconds + 1> spent_{};  // In each of the last seconds.

  std::array<Destination*, kDestinations> buckets_{};
  std::array<Destination, kDestinations> destinations_;
  std::array<std::uint16_t, kCells> next_cell_{};
  std::array<std::uint16_t, kCells> lengths_{};  // At each frame's first cell.
  std::array<std::array<std::uint8_t, kCellSize>, kCells> cells_;
};

}  // namespace ibpmd::driver
