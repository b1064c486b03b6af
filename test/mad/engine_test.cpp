#include <set>

#include "fixture.hpp"

namespace ibpmd::mad::test {
namespace {

using Transactions = EngineFixture;

TEST_F(Transactions, AnAnswerCompletesItsRequestOnceAndARepeatIsCounted) {
  ask(node_info(5));
  const Datagram sent = take();
  EXPECT_EQ(sent.peer.qpn, Qpn{0});
  EXPECT_GT(wire.last_wait, 11s) << "the kernel must wait for as long as we do";
  deliver(with_payload(answer_to(sent), 64, pattern(64)));
  deliver(answer_to(sent));
  ASSERT_EQ(replies.size(), 1U);
  EXPECT_EQ(replies[0]->payload, pattern(64));
  EXPECT_EQ(count("dropped_duplicate"), 1U);
  EXPECT_TRUE(at_rest());
}

TEST_F(Transactions, RetriesBackOffWithNewIdsAndThenTimeOut) {
  ask(node_info(5));
  std::set<std::uint32_t> tids;
  for (const Duration nominal : {1s, 2s, 4s, 4s}) {
    tids.insert(field<std::uint32_t>(take(), 12));
    const Duration gap = engine->next_deadline() - now;
    EXPECT_TRUE(replies.empty());
    wait(std::max<Duration>(gap, 0s));
    EXPECT_GE(gap, nominal * 3 / 4);
    EXPECT_LE(gap, nominal * 5 / 4);
  }
  EXPECT_EQ(tids.size(), 4U);
  EXPECT_TRUE(wire.sent.empty());
  EXPECT_EQ(failure().message, "Get(NodeInfo) to LID 5: timed out after 4 sends: no answer");
  EXPECT_EQ(to_error(failure()).code, ETIMEDOUT);
  EXPECT_EQ(count("retries"), 3U);
  EXPECT_EQ(count("timeouts"), 1U);
}

TEST_F(Transactions, HostsRetryAtDifferentTimes) {
  std::set<Instant> times;
  for (std::uint64_t guid = 0; guid < 100; ++guid) {
    limit({}, guid);
    ask(node_record(1));
    times.insert(engine->next_deadline());
  }
  EXPECT_EQ(times.size(), 100U);
  EXPECT_GT(*times.rbegin() - *times.begin(), 400ms);
}

TEST_F(Transactions, ASlowAnswerToTheFirstSendStillCounts) {
  ask(node_record(1));
  wait(5s);
  EXPECT_EQ(wire.sent.size(), 3U);
  deliver(answer_to(take()));
  EXPECT_TRUE(replies.at(0));
}

TEST_F(Transactions, TheDeadlineCoversWaitingInTheQueue) {
  for (int i = 0; i < 4; ++i) ask(node_info(5));
  ask(node_info(5), {.deadline = 100ms});
  wait(100ms);
  EXPECT_EQ(wire.sent.size(), 4U);
  ASSERT_EQ(replies.size(), 1U);
  EXPECT_EQ(failure().kind, Kind::kTimeout);
}

TEST_F(Transactions, EndlessOptionsDoNotOverflow) {
  ask(node_info(5), {Duration::max(), Duration::max(), UINT32_MAX, Duration::max()});
  wait(100h);
  EXPECT_TRUE(replies.empty());
  EXPECT_LT(wire.sent.size(), 10U);
}

TEST_F(Transactions, BusyWaitsOutTheBackOffAndFailsByName) {
  ask(node_record(1), {.retries = 1});
  deliver(answer_to(take(), 0x0001));
  EXPECT_TRUE(wire.sent.empty());
  wait(1250ms);
  deliver(answer_to(take(), 0x0001));
  EXPECT_EQ(failure().kind, Kind::kBusy);
  EXPECT_EQ(count("busy"), 2U);
}

TEST_F(Transactions, ARedirectionIsFollowedButNotForEver) {
  const Bytes target =
      encode(ClassPortInfo{.redirect_sl = 3, .redirect_lid = Lid{9}, .redirect_qpn = Qpn{77}});
  const Request request = perf::get<PortCounters>({.lid = Lid{5}}, 1).request;
  ask(request);
  deliver(with_payload(answer_to(take(), 0x0002), 64, target));
  const Datagram second = take();
  EXPECT_EQ(second.peer, (Address{Lid{9}, Qpn{77}, 3}));
  deliver(answer_to(second));
  EXPECT_TRUE(replies.at(0));

  ask(request);
  for (int i = 0; i < 5; ++i) deliver(with_payload(answer_to(take(), 0x0002), 64, target));
  EXPECT_TRUE(failure().message.ends_with("redirected too many times"));
  EXPECT_TRUE(at_rest());
}

TEST_F(Transactions, ARefusalHasTheStatusInWords) {
  ask(node_record(1));
  deliver(answer_to(take(), 0x0300));
  EXPECT_EQ(failure().status, kSaNoRecords);
  EXPECT_EQ(failure().message,
            "Get(NodeRecord) to the SA at LID 1: no record matches (status 0x0300)");
  EXPECT_EQ(to_error(failure()).code, ENOENT);
}

TEST_F(Transactions, BadMadsAreCountedAndDroppedAndTheRealAnswerStillArrives) {
  ask(node_record(1));
  const Datagram good = answer_to(take());
  const auto expect_dropped = [&](std::string_view name, auto spoil) {
    Datagram bad = good;
    spoil(bad);
    const std::uint64_t before = count(name);
    deliver(bad);
    EXPECT_EQ(count(name), before + 1) << name;
    EXPECT_TRUE(replies.empty() && wire.sent.empty()) << name;
  };
  expect_dropped("dropped_truncated", [](Datagram& mad) { mad.size = 255; });
  expect_dropped("dropped_oversized", [](Datagram& mad) { mad.size = 257; });
  expect_dropped("dropped_malformed", [](Datagram& mad) { mad.bytes[0] = 2; });
  expect_dropped("dropped_malformed", [](Datagram& mad) { mad.bytes[1] = 4; });
  expect_dropped("dropped_malformed", [](Datagram& mad) { mad.bytes[3] = 0x95; });
  expect_dropped("dropped_malformed", [](Datagram& mad) { mad.bytes[17] = 0x35; });
  expect_dropped("dropped_unsolicited", [](Datagram& mad) { mad.bytes[12] ^= 0x40; });
  expect_dropped("dropped_unsolicited", [](Datagram& mad) { mad.bytes[3] = 0x01; });
  expect_dropped("dropped_misaddressed", [](Datagram& mad) { mad.peer.lid = Lid{2}; });
  expect_dropped("dropped_misaddressed", [](Datagram& mad) { mad.peer.qpn = Qpn{2}; });
  deliver(good);
  EXPECT_TRUE(replies.at(0));
}

TEST_F(Transactions, AFloodIsTakenInBoundedSteps) {
  wire.incoming.resize(1000);
  EXPECT_LE(engine->poll(now, wire), now);
  EXPECT_EQ(count("received"), 256U);
}

TEST_F(Transactions, ImpossibleRequestsFailWithTheReasonAndAreNeverSent) {
  Request long_smp = node_info(1);
  long_smp.payload.resize(65);
  for (const Request& request :
       {node_info(0), node_info(0xc000), long_smp, smp::get<NodeInfo>(smp::Route(64, 1)).request,
        Request{.mgmt_class = Class::kPerf}, Request{.method = Method{0x81}},
        Request{.to = Address{kSmLid}, .mgmt_class = Class{0x30}}}) {
    const std::size_t before = replies.size();
    engine->submit(request, keep());
    EXPECT_EQ(replies.size(), before) << "submit() never calls back";
    wait(0s);
    ASSERT_EQ(replies.size(), before + 1);
    EXPECT_EQ(failure().kind, Kind::kInvalid);
  }
  EXPECT_TRUE(wire.sent.empty());
}

TEST_F(Transactions, APassingSendErrorIsRetriedAndALastingOneIsNot) {
  wire.send_error = ENOMEM;
  ask(node_info(5));
  wire.send_error = 0;
  wait(1250ms);
  deliver(answer_to(take()));
  EXPECT_TRUE(replies.at(0));
  wire.send_error = EPROTONOSUPPORT;
  ask(node_info(5));
  EXPECT_NE(failure().message.find("no QP 0"), std::string::npos);
}

TEST_F(Transactions, RemovalFailsEverythingAndANewTransportWorks) {
  for (int i = 0; i < 10; ++i) ask(node_info(5));
  wire.removed = true;
  wait(0s);
  ASSERT_EQ(replies.size(), 10U);
  EXPECT_EQ(failure().kind, Kind::kTransport);
  wire = {};
  ask(node_info(5));
  deliver(answer_to(take()));
  EXPECT_TRUE(replies.back());
}

TEST_F(Transactions, CancelCallsBackAtOnceAndOnlyOnce) {
  const RequestId id = ask(node_info(5));
  EXPECT_TRUE(engine->cancel(id));
  EXPECT_EQ(failure().kind, Kind::kCancelled);
  EXPECT_FALSE(engine->cancel(id));
  deliver(answer_to(take()));
  EXPECT_EQ(replies.size(), 1U);
  EXPECT_TRUE(at_rest());
}

TEST_F(Transactions, ACallbackMayCancelARequestThatEndedInTheSamePoll) {
  RequestId second{};
  engine->submit(node_info(5), [&](const auto&) { EXPECT_TRUE(engine->cancel(second)); });
  second = ask(node_info(6));
  wire.incoming = {answer_to(take()), answer_to(take())};
  wait(0s);
  ASSERT_EQ(replies.size(), 1U);
  EXPECT_EQ(failure().kind, Kind::kCancelled);
}

TEST_F(Transactions, ACallbackThatAlwaysSubmitsAgainHangsNothing) {
  Engine& same = *engine;
  int calls = 0;
  Engine::Callback again = [&](const auto&) {
    ++calls;
    same.submit(node_info(0), again);
  };
  same.submit(node_info(0), again);
  same.poll(now, wire);
  same.cancel_all();
  EXPECT_EQ(calls, 3);
  engine.reset();
}

TEST_F(Transactions, DestructionCancels) {
  ask(node_info(5));
  engine.reset();
  EXPECT_EQ(failure().kind, Kind::kCancelled);
}

using Budgets = EngineFixture;

TEST_F(Budgets, ASilentNodeHoldsFourSendsAndDelaysNobody) {
  for (int i = 0; i < 1000; ++i) engine->submit(node_info(5), keep());
  ask(node_info(6));
  ASSERT_EQ(wire.sent.size(), 5U);
  deliver(answer_to(
      *std::ranges::find(wire.sent, Lid{6}, [](const Datagram& mad) { return mad.peer.lid; })));
  EXPECT_TRUE(replies.at(0));
}

TEST_F(Budgets, ManySilentNodesFillTheWindowOnlyBriefly) {
  for (unsigned lid = 1; lid <= 100; ++lid) engine->submit(node_info(lid), keep());
  ask(node_record(1));
  EXPECT_EQ(wire.sent.size(), 65U) << "64, and the SA's, which waits for no sweep";
  wait(20ms);
  EXPECT_EQ(wire.sent.size(), 101U);
}

TEST_F(Budgets, AFullQueueRefusesOnlyItsOwnDestination) {
  limit({.max_requests = 12, .max_requests_per_destination = 10});
  for (int i = 0; i < 11; ++i) ask(node_info(5));
  ASSERT_EQ(replies.size(), 1U);
  EXPECT_EQ(failure().kind, Kind::kOverloaded);
  for (unsigned lid : {6, 7, 8}) ask(node_info(lid));
  EXPECT_EQ(count("overloaded"), 2U);
  EXPECT_EQ(engine->pending(), 12U);
}

TEST_F(Budgets, TheSaIsPacedHoweverFastItAnswers) {
  limit({.sa_requests_per_second = 100});
  for (unsigned lid = 1; lid <= 500; ++lid) engine->submit(node_record(lid), keep());
  for (int step = 0; step < 1000; ++step) {
    wait(1ms);
    while (!wire.sent.empty()) deliver(answer_to(take()));
  }
  EXPECT_EQ(replies.size(), 16U + 100U);
}

using Coalescing = EngineFixture;

TEST_F(Coalescing, EqualQueriesShareOneTransactionAndCancelApart) {
  const RequestId first = ask(node_record(1));
  ask(node_record(1));
  ask(node_record(1));
  ASSERT_EQ(wire.sent.size(), 1U);
  engine->cancel(first);
  deliver(with_payload(answer_to(take()), 56, pattern(200)));
  ASSERT_EQ(replies.size(), 3U);
  EXPECT_EQ(replies[1]->payload, pattern(200));
  EXPECT_EQ(replies[2]->payload, pattern(200));
  ask(node_record(1));
  EXPECT_EQ(wire.sent.size(), 1U) << "answers are not cached";
}

TEST_F(Coalescing, OtherFieldsOrOptionsDoNotShare) {
  ask(node_record(1));
  ask(node_record(2));
  ask(node_record(1), {.deadline = 1s});
  ask(node_record(1), {.coalesce = false});
  EXPECT_EQ(wire.sent.size(), 4U);
}

TEST_F(Coalescing, AJoinAfterALeaveIsSentAgain) {
  const Gid group = *parse_gid("ff12::1");
  const Request join = sa::join(group, {}, kDefaultPKey).request;
  ask(join);
  ask(sa::join(*parse_gid("ff12::2"), {}, kDefaultPKey).request);
  ask(join);
  EXPECT_EQ(wire.sent.size(), 2U);
  ask(sa::leave(group, {}, JoinState::kFull).request);
  ask(join);
  EXPECT_EQ(wire.sent.size(), 4U);
}

using FollowingTheSa = EngineFixture;

TEST_F(FollowingTheSa, RequestsInFlightGoToTheNewSmAtOnce) {
  ask(node_record(1));
  ask(node_info(5));
  wire.sent.clear();
  const Address standby{.lid = Lid{7}, .sl = 2, .pkey_index = 3, .grh = Grh{}};
  engine->set_sa_address(standby);
  wait(0s);
  engine->set_sa_address(standby);
  wait(0s);
  ASSERT_EQ(wire.sent.size(), 1U);
  EXPECT_EQ(wire.sent[0].peer, standby);
  deliver(answer_to(take()));
  EXPECT_TRUE(replies.at(0));
}

TEST_F(FollowingTheSa, ARestartEndsTheBackOffWithinTheBudget) {
  for (unsigned lid = 1; lid <= 20; ++lid) ask(node_record(lid));
  wait(4s);
  wire.sent.clear();
  engine->resend_to_sa();
  wait(0s);
  EXPECT_EQ(wire.sent.size(), 16U);
}

TEST_F(FollowingTheSa, ALateAnswerFromBeforeTheRestartIsNotBelieved) {
  ask(node_record(1));
  engine->resend_to_sa();
  deliver(answer_to(take()));
  EXPECT_TRUE(replies.empty());
  deliver(answer_to(take()));
  EXPECT_TRUE(replies.at(0));
}

TEST_F(FollowingTheSa, TheRefusalOfAKernelWhoseSmHasStoppedCountsAsSilence) {
  ask(sa::join(*parse_gid("ff12::1"), {}, kDefaultPKey).request, {.retries = 1});
  deliver(answer_to(take(), 0x000c));
  EXPECT_TRUE(replies.empty() && wire.sent.empty());
  wait(1250ms);
  deliver(answer_to(take(), 0x000c));
  EXPECT_EQ(failure().kind, Kind::kTimeout);
  EXPECT_NE(failure().message.find("has stopped"), std::string::npos);
}

TEST_F(FollowingTheSa, WithNoSmNothingIsSentAndTheErrorSaysSo) {
  engine->set_sa_address({});
  ask(node_record(1));
  wait(15s);
  EXPECT_TRUE(wire.sent.empty());
  EXPECT_NE(failure().message.find("no subnet manager"), std::string::npos);
}

}  // namespace
}  // namespace ibpmd::mad::test
