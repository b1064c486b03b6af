#include "fixture.hpp"

namespace ibpmd::mad::test {
namespace {

constexpr std::uint8_t kData = 1, kAck = 2, kStop = 3, kAbort = 4;

// Type, status, segment and length.
using Rmpp = std::tuple<int, int, std::uint32_t, std::uint32_t>;

Rmpp rmpp_of(const Datagram& mad) {
  return {mad.bytes[25], mad.bytes[27], field<std::uint32_t>(mad, 28),
          field<std::uint32_t>(mad, 32)};
}

Datagram with_rmpp(Datagram mad, const Rmpp& header, int flags = 1) {
  mad.bytes[24] = 1;
  mad.bytes[25] = std::get<0>(header);
  mad.bytes[26] = flags;
  mad.bytes[27] = std::get<1>(header);
  store_be<std::uint32_t>(&mad.bytes[28], std::get<2>(header));
  store_be<std::uint32_t>(&mad.bytes[32], std::get<3>(header));
  return mad;
}

// Plays an SA that sends a table of NodeRecords.
class RmppReceiver : public EngineFixture {
 protected:
  RequestId ask_for(std::size_t records, const Options& options = {}) {
    table = pattern(records * 112);
    segments = std::max<std::size_t>(1, (table.size() + 199) / 200);
    const RequestId id = ask(sa::table<NodeRecord>().request, options);
    request = take();
    return id;
  }

  [[nodiscard]] Datagram segment(std::uint32_t number) const {
    const ByteView rest = ByteView{table}.subspan((number - 1) * 200);
    const bool first = number == 1;
    const bool last = number == segments;
    const std::size_t length = last ? rest.size() + 20 : first ? table.size() + 20 * segments : 0;
    Datagram mad = with_rmpp(answer_to(request), {kData, 0, number, length},
                             1 | (first ? 2 : 0) | (last ? 4 : 0));
    mad.bytes[45] = table.empty() ? 0 : 112 / 8;
    return with_payload(mad, 56, rest.first(std::min<std::size_t>(rest.size(), 200)));
  }

  void deliver_segments(std::uint32_t from, std::uint32_t to) {
    for (; from <= to; ++from) deliver(segment(from));
  }

  Bytes table;
  std::uint32_t segments = 0;
  Datagram request;
};

TEST_F(RmppReceiver, TablesOfEverySmallSizeArriveWhole) {
  for (std::size_t records = 0; records <= 30; ++records) {
    ask_for(records);
    deliver_segments(1, segments);
    EXPECT_EQ(replies.back()->payload, table);
    EXPECT_EQ(sa::read_table<NodeRecord>(*replies.back())->size(), records);
    EXPECT_EQ(wire.sent.back().bytes[3], 0x12);
    EXPECT_EQ(rmpp_of(wire.sent.back()), (Rmpp{kAck, 0, segments, segments + 128}));
    EXPECT_EQ(wire.last_wait, 0s) << "the kernel must not wait for an answer to an ACK";
    wire.sent.clear();
    wait(2ms);
  }
}

TEST_F(RmppReceiver, TheWindowSlidesBeforeItCloses) {
  ask_for(622);
  deliver_segments(1, segments);
  for (std::uint32_t number : {1, 65, 129, 193, 257, 321, 349}) {
    EXPECT_EQ(rmpp_of(take()), (Rmpp{kAck, 0, number, number + 128}));
  }
  EXPECT_EQ(replies.at(0)->payload, table);
}

TEST_F(RmppReceiver, ReorderedAndRepeatedSegmentsMakeTheSameTable) {
  ask_for(10);
  for (std::uint32_t number : {1, 6, 4, 4, 1, 3, 5, 2}) deliver(segment(number));
  EXPECT_EQ(replies.at(0)->payload, table);
  EXPECT_EQ(count("dropped_duplicate"), 2U);
}

TEST_F(RmppReceiver, SegmentsBeyondTheWindowAreNotKept) {
  ask_for(622);
  for (std::uint32_t number : {2, 1, 130}) deliver(segment(number));
  EXPECT_EQ(count("dropped_malformed"), 2U);
}

TEST_F(RmppReceiver, ALostAckIsSentAgain) {
  ask_for(10);
  deliver_segments(1, 3);
  wire.sent.clear();
  wait(100ms);
  EXPECT_EQ(rmpp_of(take()), (Rmpp{kAck, 0, 3, 131}));
}

TEST_F(RmppReceiver, ATransferThatStopsHalfWayIsAbortedAndAskedForAgain) {
  ask_for(10, {.retries = 1});
  deliver_segments(1, 3);
  wait(10s);
  EXPECT_EQ(rmpp_of(wire.sent.at(wire.sent.size() - 2)), (Rmpp{kAbort, 118, 0, 0}));
  request = wire.sent.back();
  deliver_segments(1, 3);
  wait(10s);
  EXPECT_TRUE(failure().message.ends_with("stopped half way"));
  EXPECT_TRUE(at_rest());
}

TEST_F(RmppReceiver, ASenderThatDripsMeetsTheDeadline) {
  ask_for(622);
  for (std::uint32_t number = 1; number <= 7; ++number) {
    deliver(segment(number));
    wait(9s);
  }
  EXPECT_EQ(failure().kind, Kind::kTimeout);
  EXPECT_EQ(std::get<0>(rmpp_of(wire.sent.back())), kStop);
}

TEST_F(RmppReceiver, CancelStopsTheSenderAndLateSegmentsLeaveNoState) {
  limit({.max_reassembly_bytes = 349 * 256});  // One table's worth, so a leak would show.
  const RequestId id = ask_for(622);
  deliver_segments(1, 100);
  wire.sent.clear();
  engine->cancel(id);
  EXPECT_EQ(failure().kind, Kind::kCancelled);
  wait(0s);
  EXPECT_EQ(rmpp_of(take()), (Rmpp{kStop, 1, 0, 0}));
  deliver_segments(101, 190);
  deliver(segment(1));
  EXPECT_EQ(wire.sent.size(), 1U);
  EXPECT_TRUE(at_rest());

  wire.sent.clear();
  ask_for(622);
  deliver_segments(1, segments);
  EXPECT_EQ(replies.at(1)->payload, table);
}

TEST_F(RmppReceiver, ARepeatedLastSegmentIsAcknowledgedAfterTheEnd) {
  ask_for(2);
  deliver_segments(1, 2);
  wire.sent.clear();
  deliver(segment(2));
  EXPECT_EQ(rmpp_of(take()), (Rmpp{kAck, 0, 2, 2}));
  EXPECT_EQ(replies.size(), 1U);
}

TEST_F(RmppReceiver, OfTwoAnswersToARetriedRequestOnlyOneIsRead) {
  ask_for(10);
  wait(1250ms);
  const Datagram retry = take();
  deliver(segment(1));
  const Datagram original = std::exchange(request, retry);
  deliver(segment(1));
  EXPECT_EQ(std::get<0>(rmpp_of(wire.sent.back())), kStop);
  request = original;
  deliver_segments(2, segments);
  EXPECT_EQ(replies.at(0)->payload, table);
}

TEST_F(RmppReceiver, BrokenRulesAbortWithTheirCodeAndNeverGiveAShortTable) {
  const auto expect_abort = [&](int code, auto spoil) {
    ask_for(10);
    deliver_segments(1, 2);
    Datagram bad = segment(3);
    spoil(bad);
    deliver(bad);
    EXPECT_EQ(rmpp_of(wire.sent.back()), (Rmpp{kAbort, code, 0, 0}));
    EXPECT_EQ(failure().status, code);
    EXPECT_TRUE(at_rest());
    wire.sent.clear();
  };
  expect_abort(119, [](Datagram& mad) { mad = with_rmpp(mad, {kData, 0, 3, 68}, 5); });
  expect_abort(119, [](Datagram& mad) { mad = with_rmpp(mad, {kData, 0, 3, 221}, 5); });
  expect_abort(119, [](Datagram& mad) { mad = with_rmpp(mad, {kData, 0, 3, 19}, 5); });
  expect_abort(120, [](Datagram& mad) { mad.bytes[26] |= 2; });
  expect_abort(121, [](Datagram& mad) { mad.bytes[25] = 9; });
  expect_abort(124, [](Datagram& mad) { mad.bytes[27] = 1; });
  expect_abort(125, [](Datagram& mad) { mad.bytes[24] = 2; });
}

TEST_F(RmppReceiver, TheSendersAbortEndsTheRequest) {
  ask_for(10);
  deliver(segment(1));
  deliver(with_rmpp(answer_to(request), {kAbort, 126, 0, 0}));
  EXPECT_EQ(failure().kind, Kind::kAborted);
  EXPECT_EQ(failure().status, 126);
}

TEST_F(RmppReceiver, TheSizeLimitHoldsWhetherOrNotTheLengthIsAnnounced) {
  limit({.max_message_size = 1120});
  ask_for(10);
  deliver_segments(1, segments);
  EXPECT_TRUE(replies.back());
  wire.sent.clear();
  ask_for(11);
  deliver(segment(1));
  EXPECT_EQ(failure().kind, Kind::kTooLarge);
  EXPECT_EQ(rmpp_of(take()), (Rmpp{kStop, 1, 0, 0}));
  ask_for(11);
  deliver(with_rmpp(segment(1), {kData, 0, 1, 0}, 3));
  deliver_segments(2, 6);
  ASSERT_EQ(replies.size(), 3U);
  EXPECT_EQ(failure().kind, Kind::kTooLarge);
}

TEST_F(RmppReceiver, ATableWithoutRmppIsAnError) {
  ask_for(1);
  deliver(answer_to(request));
  EXPECT_EQ(failure().kind, Kind::kMalformed);
}

constexpr Class kVendor{0x30};

class RmppSender : public EngineFixture {
 protected:
  // Each segment holds 216 bytes.
  void send_segments(std::size_t count) {
    ask({.to = Address{Lid{5}},
         .mgmt_class = kVendor,
         .oui = 0x123456,
         .payload = pattern(count * 216 - 16)},
        {.retries = 0});
    first = take();
  }

  void acknowledge(std::uint32_t number, std::uint32_t window) {
    deliver(with_rmpp(answer_to(first), {kAck, 0, number, window}));
  }

  Datagram first;
};

TEST_F(RmppSender, KeepsToTheWindowAndThenTurnsTheDirection) {
  send_segments(5);
  EXPECT_EQ(rmpp_of(first), (Rmpp{kData, 0, 1, 5 * 220 - 16}));
  EXPECT_TRUE(wire.sent.empty());
  acknowledge(1, 3);
  EXPECT_EQ(wire.sent.size(), 2U);
  acknowledge(3, 70);
  EXPECT_EQ(rmpp_of(wire.sent.back()), (Rmpp{kData, 0, 5, 220 - 16}));
  acknowledge(5, 70);
  EXPECT_EQ(rmpp_of(wire.sent.back()), (Rmpp{kAck, 0, 0, 1}));
  deliver(with_rmpp(answer_to(first), {}, 0));
  EXPECT_TRUE(replies.at(0));
}

// Linux drops an answer of one MAD unless a send waits for it, and each ACK ends one such wait.
TEST_F(RmppSender, AWaitIsLeftForTheAnswerOnceTheLastSegmentIsOut) {
  for (std::uint32_t count = 2; count <= 12; ++count) {
    limit({});
    wire = {};
    send_segments(count);
    const unsigned ended_by_first_ack = wire.waits;
    acknowledge(1, 65);
    const auto [type, status, segment, length] = rmpp_of(wire.sent.back());
    EXPECT_EQ(std::pair(type, segment), std::pair(int{kData}, count)) << "nothing may follow it";
    EXPECT_GE(wire.waits - ended_by_first_ack, 2U) << "for the last ACK and the answer: " << count;
  }
}

TEST_F(RmppSender, ResendsFromTheLastAckAndGivesUpInTheEnd) {
  send_segments(5);
  acknowledge(1, 65);
  acknowledge(3, 65);
  acknowledge(2, 65);
  wire.sent.clear();
  wait(100ms);
  ASSERT_EQ(wire.sent.size(), 2U);
  EXPECT_EQ(std::get<2>(rmpp_of(take())), 4U);
  wait(10s);
  EXPECT_EQ(rmpp_of(wire.sent.back()), (Rmpp{kAbort, 126, 0, 0}));
  EXPECT_EQ(failure().kind, Kind::kTimeout);
}

TEST_F(RmppSender, AHugeWindowCausesNoHugeBurst) {
  send_segments(1000);
  acknowledge(1, UINT32_MAX);
  EXPECT_EQ(wire.sent.size(), 128U);
}

TEST_F(RmppSender, AnAckOfWhatWasNotSentAborts) {
  send_segments(5);
  acknowledge(2, 65);
  EXPECT_EQ(rmpp_of(take()), (Rmpp{kAbort, 123, 0, 0}));
  EXPECT_EQ(failure().kind, Kind::kMalformed);
}

TEST_F(RmppSender, AStopEndsTheRequest) {
  send_segments(5);
  deliver(with_rmpp(answer_to(first), {kStop, 1, 0, 0}));
  EXPECT_EQ(failure().kind, Kind::kAborted);
}

using Serving = RmppSender;

TEST_F(Serving, AnAnswerKeepsTheRequestsIdAndGoesBackToItsSender) {
  engine->serve(kVendor, [](const Request& request) {
    EXPECT_EQ(request.oui, 0x123456U);
    return Answer{0x0100, {static_cast<std::uint8_t>(request.modifier)}};
  });
  ask({.to = Address{Lid{5}},
       .mgmt_class = kVendor,
       .method = Method::kSet,
       .modifier = 42,
       .oui = 0x123456});
  const Datagram request = take();
  deliver(request);
  const Datagram answer = take();
  EXPECT_EQ(answer.peer, request.peer);
  EXPECT_EQ(answer.bytes[3], 0x81);
  EXPECT_EQ(field<std::uint16_t>(answer, 4), 0x0100);
  EXPECT_EQ(field<std::uint64_t>(answer, 8), field<std::uint64_t>(request, 8));
  EXPECT_EQ(answer.bytes[40], 42);
}

TEST_F(Serving, OnePeersUnfinishedRequestsAreBoundedAndExpire) {
  engine->serve(kVendor, [](const Request&) { return Answer{}; });
  send_segments(5);
  engine->cancel_all();
  for (int i = 0; i < 100; ++i) {
    first.bytes[8] = i;
    deliver(first);
  }
  EXPECT_EQ(count("dropped_no_room"), 100U - 16U);
  first.peer.lid = Lid{6};
  deliver(first);
  EXPECT_EQ(std::get<0>(rmpp_of(wire.sent.back())), kAck);
  wait(10s);
  EXPECT_TRUE(at_rest());
}

}  // namespace
}  // namespace ibpmd::mad::test
