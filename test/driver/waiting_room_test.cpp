// Who gets room to wait, and for how long a queue pushes back, on a clock that the test sets.
#include "tx/waiting_room.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <map>
#include <memory>
#include <numeric>
#include <random>

namespace ibpmd::driver {
namespace {

using namespace std::chrono_literals;
using Verdict = WaitingRoom::Admission::Verdict;
using ipoib::Drop;

// Between the bytes of a frame that are checked: one in every cell.
constexpr std::size_t kStride = 127;

class Waiting : public testing::Test {
 protected:
  Verdict offer(std::uint64_t key, std::uint32_t length = 1514, bool heard = false) {
    const auto [verdict, destination] = room->admit({key, heard, 1, length}, now);
    if (verdict != Verdict::kHold) return verdict;
    Bytes frame(length);
    for (std::size_t at = 4; at < length; at += kStride)
      frame[at] = static_cast<std::uint8_t>(at + held);
    store(frame.data(), held++);
    room->push(*destination, frame, now);
    while (auto* due = room->first_due()) room->on_asked(*due);
    return verdict;
  }

  unsigned fill(std::uint64_t key) {
    unsigned count = 0;
    while (offer(key) == Verdict::kHold) ++count;
    return count;
  }

  // The numbers of its frames, which must be whole.
  std::vector<std::uint32_t> drain(std::uint64_t key) {
    std::vector<std::uint32_t> numbers;
    for (auto* destination = room->find(key); destination != nullptr && !destination->empty();) {
      Bytes frame(room->length_of(*destination));
      room->read(*destination, 0, frame);
      numbers.push_back(load<std::uint32_t>(room->head_of(*destination)));
      for (std::size_t at = 4; at < frame.size(); at += kStride) {
        EXPECT_EQ(frame[at], static_cast<std::uint8_t>(at + numbers.back()));
      }
      room->pop(*destination);
    }
    return numbers;
  }

  // Offers a frame for a new host every millisecond, and returns for how long that was refused.
  Duration scan_for(Duration time) {
    Duration refused{};
    for (const Duration end = now + time; now < end; now += 1ms) {
      for (unsigned burst = 0; burst < 8; ++burst, ++scanned) {
        if (offer(scanned, 200) != Verdict::kPushBack) continue;
        refused += 1ms;
        break;
      }
    }
    return refused;
  }

  [[nodiscard]] std::uint64_t dropped(Drop reason) const {
    return counters.outbound_drops[raw(reason)].get();
  }

  Counters counters;
  std::unique_ptr<WaitingRoom> room = std::make_unique<WaitingRoom>(counters);
  Duration now = 1h;
  std::uint32_t held = 0;
  std::uint64_t scanned = 1000;
};

TEST_F(Waiting, AFullRoomPushesBackAndDropsNothing) {
  const unsigned count = fill(1);
  EXPECT_GT(count, 300);
  EXPECT_EQ(offer(1), Verdict::kPushBack);
  room->on_answer(1, std::nullopt);
  EXPECT_EQ(room->first_due(), room->find(1));
  const auto numbers = drain(1);
  EXPECT_EQ(numbers.size(), count);
  EXPECT_TRUE(std::ranges::is_sorted(numbers));
  EXPECT_TRUE(room->empty());
  EXPECT_EQ(dropped(Drop::backlog_full), 0);
}

TEST_F(Waiting, EveryDestinationHoldsItsFirstFewWhateverAFloodHolds) {
  fill(1);
  for (std::uint64_t key = 2; key < 20; ++key) {
    for (unsigned frame = 0; frame < 4; ++frame) EXPECT_EQ(offer(key, 2058), Verdict::kHold);
  }
  EXPECT_EQ(dropped(Drop::backlog_full), 0);
}

TEST_F(Waiting, ASilentDestinationStopsPushingBackAndGivesItsRoomToANewOne) {
  const unsigned most = fill(1);
  now += WaitingRoom::kLongestSilence;
  EXPECT_EQ(offer(1), Verdict::kDropped);
  EXPECT_EQ(fill(2), most);
  EXPECT_EQ(drain(1).size(), 10) << "it keeps its first few";
  EXPECT_EQ(dropped(Drop::backlog_full), 1 + most - 10);
}

TEST_F(Waiting, AFailedDestinationIsDeadUntilItIsHeard) {
  const unsigned most = fill(1);
  room->on_answer(1, Drop::unresolved);
  EXPECT_EQ(dropped(Drop::unresolved), most);
  fill(1);
  EXPECT_EQ(offer(1), Verdict::kDropped);
  EXPECT_EQ(offer(1, 1514, true), Verdict::kPushBack);
}

TEST_F(Waiting, AFailureIsForgottenWhenNothingIsSent) {
  offer(1);
  room->on_answer(1, Drop::unresolved);
  now += WaitingRoom::kMemory + 1ms;
  fill(1);
  EXPECT_EQ(offer(1), Verdict::kPushBack);
}

TEST_F(Waiting, PushesBackForHalfASecondInAnyTen) {
  std::deque<Duration> seconds;
  Duration in_all{};
  for (unsigned second = 0; second < 25; ++second) {
    seconds.push_back(scan_for(1s));
    in_all += seconds.back();
    if (seconds.size() > 10) seconds.pop_front();
    EXPECT_LE(std::reduce(seconds.begin(), seconds.end()), WaitingRoom::kPushBackBudget + 2ms);
  }
  EXPECT_GE(in_all, 2 * WaitingRoom::kPushBackBudget);
}

TEST_F(Waiting, AScanOfDeadHostsTakesNoRoomFromALiveOne) {
  scan_for(2s);
  for (unsigned frame = 0; frame < 300; ++frame) EXPECT_EQ(offer(1), Verdict::kHold);
  scan_for(5ms);
  EXPECT_EQ(drain(1).size(), 300);
}

TEST_F(Waiting, OneThatWasHeardWaitsItsTurnWhileOthersMayStillAnswer) {
  while (offer(scanned++) == Verdict::kHold) continue;
  EXPECT_EQ(offer(1, 1514, true), Verdict::kPushBack);
  EXPECT_EQ(dropped(Drop::backlog_full), 0);
  now += WaitingRoom::kLongestSilence;
  EXPECT_EQ(offer(1, 1514, true), Verdict::kHold);
}

TEST_F(Waiting, OneThatWasHeardNeverGivesWay) {
  EXPECT_EQ(offer(1, 64, true), Verdict::kHold);
  scan_for(2s);
  EXPECT_EQ(drain(1).size(), 1);
}

TEST_F(Waiting, AnswersThatBringNoRouteLeadToRelaying) {
  offer(1);
  for (unsigned round = 0; round < 3; ++round) {
    EXPECT_FALSE(room->find(1)->is_relayed());
    room->on_answer(1, std::nullopt);
    room->on_asked(*room->first_due());
  }
  EXPECT_TRUE(room->find(1)->is_relayed());
}

TEST_F(Waiting, EveryFrameThatWasHeldLeavesInOrderOrIsCounted) {
  std::mt19937 random{1};
  std::map<std::uint64_t, std::uint32_t> latest;
  std::uint64_t sent = 0;
  std::uint64_t refused = 0;
  for (unsigned move = 0; move < 60'000; ++move, now += 200us) {
    const std::uint64_t key = random() % 3 == 0 ? random() % 4 : random() % 5000;
    if (const unsigned kind = random() % 400; kind == 0) {
      room->on_answer(key, Drop::unresolved);
    } else if (kind < 4) {
      for (const std::uint32_t number : drain(key)) {
        EXPECT_LE(std::exchange(latest[key], number), number);
        ++sent;
      }
    } else {
      refused += offer(key, 60 + random() % (random() % 8 == 0 ? 4000 : 100), key % 7 == 0) ==
                 Verdict::kDropped;
    }
  }
  const unsigned left = room->clear();
  EXPECT_EQ(held + refused, sent + left + dropped(Drop::unresolved) + dropped(Drop::backlog_full));
  EXPECT_TRUE(room->empty());
  EXPECT_GT(fill(1), 300) << "every cell is free again";
}

}  // namespace
}  // namespace ibpmd::driver
