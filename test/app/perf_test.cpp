#include <gtest/gtest.h>

#include <random>

#include "failure_of.hpp"
#include "perf/generator.hpp"
#include "perf/latency_histogram.hpp"
#include "perf/rate_search.hpp"
#include "perf/report.hpp"
#include "perf/tally.hpp"

namespace ibpmd::perf {
namespace {

using testing::IsSubstring;

constexpr app::LineRate kEdr{100e9, true};
constexpr app::LineRate kTenGigabitEthernet{10e9, false};

Counts counts_after(const std::vector<std::uint64_t>& sequences) {
  Tally tally;
  for (const std::uint64_t sequence : sequences) tally.count(0, sequence);
  Counts counts;
  tally.add_to(counts);
  return counts;
}

TEST(Tally, ALatePacketIsReorderedAndNotLost) {
  const Counts counts = counts_after({0, 2, 1, 3});
  EXPECT_EQ(counts.reordered, 1U);
  EXPECT_EQ(counts.lost_of(4), 0U);
}

TEST(Tally, ADuplicateDoesNotHideALoss) {
  const Counts counts = counts_after({0, 0, 2});
  EXPECT_EQ(counts.duplicated, 1U);
  EXPECT_EQ(counts.expected, 3U);
  EXPECT_EQ(counts.lost_of(3), 1U);
}

TEST(Tally, APacketOneWindowAfterAnotherIsNoDuplicateOfIt) {
  const Counts counts = counts_after({5, Tally::kWindow + 6, Tally::kWindow + 5});
  EXPECT_EQ(counts.duplicated, 0U);
  EXPECT_EQ(counts.received, 3U);
}

TEST(Tally, FlowsAreNumberedApart) {
  Tally tally;
  for (const int sequence : {0, 1, 2}) tally.count(9, sequence);
  EXPECT_TRUE(tally.count(1, 0));
  Counts counts;
  tally.add_to(counts);
  EXPECT_EQ(counts.reordered, 0U);
}

TEST(Tally, CountsWhatARandomChannelDid) {
  std::mt19937 random{1};
  std::vector<std::uint64_t> arrivals;
  std::uint64_t lost = 0, repeated = 0, swapped = 0;
  constexpr std::uint64_t kSent = 20'000;
  for (std::uint64_t first = 0; first < kSent; first += 2) {
    const unsigned fate = random() % 20;
    if (fate == 0) arrivals.insert(arrivals.end(), {first + 1}), ++lost;
    if (fate == 1) arrivals.insert(arrivals.end(), {first, first + 1, first}), ++repeated;
    if (fate == 2) arrivals.insert(arrivals.end(), {first + 1, first}), ++swapped;
    if (fate > 2) arrivals.insert(arrivals.end(), {first, first + 1});
  }
  const Counts counts = counts_after(arrivals);
  EXPECT_EQ(counts.lost_of(kSent), lost);
  EXPECT_EQ(counts.duplicated, repeated);
  EXPECT_EQ(counts.reordered, swapped);
}

TEST(LineRate, EthernetGivesTheWellKnownFigureForItsSmallestFrame) {
  const Rate all = Rate::parse("100%");
  EXPECT_NEAR(all.packets_per_second({"", {60}}, kTenGigabitEthernet, false), 14'880'952, 1);
}

TEST(LineRate, InfinibandAddsItsHeadersAndPadsToFourBytes) {
  EXPECT_EQ(kEdr.wire_bytes(14 + 2044), 2048U + 8 + 12 + 8 + 4 + 2);
  EXPECT_EQ(kEdr.wire_bytes(64), 90U);
  EXPECT_EQ(kEdr.wire_bytes(66), 90U);
  EXPECT_EQ(kEdr.wire_bytes(67), 94U);
  EXPECT_EQ(kEdr.wire_bytes(64, true), 130U);
}

TEST(Rate, IsReadInPacketsBitsOrAShare) {
  const auto pps = [](const char* text) {
    return Rate::parse(text).packets_per_second({"", {1000}}, kEdr, false);
  };
  EXPECT_DOUBLE_EQ(pps("2500"), 2500);
  EXPECT_DOUBLE_EQ(pps("1.5Mpps"), 1.5e6);
  EXPECT_DOUBLE_EQ(pps("8 Gb/s"), 1e6);
  EXPECT_DOUBLE_EQ(pps("50%"), 50e9 / 8 / 1026);
}

TEST(Rate, WhatCouldMeanTwoThingsIsRefused) {
  for (const char* text : {"10G", "1GBps", "fast", "", "0", "-5", "101%", "1,5Mpps", "1.2.3pps"}) {
    EXPECT_PRED_FORMAT2(IsSubstring, "--rate", failure_of([&] { return Rate::parse(text); }));
  }
}

TEST(Sizes, ImixIsSevenToFourToOne) {
  const auto frames = parse_sizes("IMIX", 64, 2058).at(0).frames;
  EXPECT_EQ(std::ranges::count(frames, 64), 7);
  EXPECT_EQ(std::ranges::count(frames, 590), 4);
  EXPECT_EQ(std::ranges::count(frames, 1514), 1);
}

TEST(Sizes, AllRunsFromTheSmallestFrameToThePortsLargest) {
  app::Words labels;
  for (const SizeMix& mix : parse_sizes("all", 84, 1034)) labels.push_back(mix.label);
  EXPECT_EQ(app::join(labels, " "), "84 128 256 512 1024 1034");
}

TEST(Sizes, OneOutsideThePortsRangeIsRefusedWithTheRange) {
  EXPECT_PRED_FORMAT2(IsSubstring, "from 64 to 2058, not '9000'",
                      failure_of([] { return parse_sizes("64,9000", 64, 2058); }));
}

// A sender that reaches `sender` at most, and a path that loses above `path`.
double search_result(double ceiling, double sender, double path) {
  RateSearch search{ceiling, 0.01};
  while (const auto offered = search.next()) {
    const double achieved = *offered == 0 ? sender : std::min(*offered, sender);
    search.record(achieved, achieved <= path);
  }
  return search.best();
}

TEST(RateSearch, EndsJustBelowTheRateThatLoses) {
  for (const double path : {3e4, 1.234e6, 9.9e6}) {
    EXPECT_LE(search_result(0, 1e7, path), path);
    EXPECT_GE(search_result(0, 1e7, path), 0.99 * path);
  }
}

TEST(RateSearch, NeverClaimsARateThatWasNotSent) { EXPECT_EQ(search_result(1e8, 2e6, 1e9), 2e6); }
TEST(RateSearch, KeepsToItsCeiling) { EXPECT_EQ(search_result(5e5, 2e6, 1e9), 5e5); }
TEST(RateSearch, GivesZeroWhenEveryRateLoses) { EXPECT_EQ(search_result(0, 2e6, 0), 0); }

TEST(LatencyHistogram, PercentilesAreNeverLowAndAtMostHalfAPercentHigh) {
  LatencyHistogram odd, even;
  for (int microseconds = 1; microseconds <= 100'000; ++microseconds) {
    (microseconds % 2 == 0 ? even : odd).record(microseconds);
  }
  odd.add(even);
  const app::Json figures = odd.describe();
  for (const auto& [name, exact] :
       {std::pair{"min", 1}, {"p50", 50'000}, {"p99", 99'000}, {"p99.99", 99'990}}) {
    EXPECT_GE(figures[name].number(), exact) << name;
    EXPECT_LE(figures[name].number(), 1.005 * exact) << name;
  }
}

TEST(LatencyHistogram, KeepsAValueBeyondItsRange) {
  LatencyHistogram histogram;
  EXPECT_TRUE(histogram.describe().is_null());
  histogram.record(0);
  histogram.record(5e9);
  EXPECT_EQ(histogram.describe()["p99"].number(), 5e9);
}

TEST(Schedule, PacketsMissedInAStallStayDueAtTheirOwnTimes) {
  const Schedule schedule{1000, 10};
  EXPECT_EQ(schedule.due_by(1000), 1U);
  EXPECT_EQ(schedule.due_by(1509), 51U);
  EXPECT_EQ(schedule.due_at(7), 1070U);
}

TEST(Probe, AnyFlippedBitAfterTheEthernetHeaderIsNoticed) {
  Bytes payload(40, 0x77);
  Probe{.run = 7, .flow = 3, .sequence = 99}.write(payload.data());
  const app::Endpoints ends{{}, {}, app::Ip{4, {10, 0, 0, 1}}, app::Ip{4, {10, 0, 0, 2}}};
  Bytes frame = app::make_udp_frame(ends, kFirstSourcePort, kUdpPort, payload);
  const auto accepted = [&] {
    const auto packet = app::IpFrame::parse(frame);
    return packet && Probe::read(*packet) && packet->checksums_hold();
  };
  ASSERT_TRUE(accepted());
  for (std::size_t bit = 8 * RTE_ETHER_HDR_LEN; bit < 8 * frame.size(); ++bit) {
    frame[bit / 8] ^= 1U << bit % 8;
    EXPECT_FALSE(accepted()) << bit;
    frame[bit / 8] ^= 1U << bit % 8;
  }
}

TEST(Settings, MistakesAreNamedWithTheirFix) {
  for (const auto& [line, expected] : {
           std::pair{"", "give a command"},
           {"sned", "did you mean 'send'?"},
           {"send --szie 64", "did you mean '--size'?"},
           {"send 10.0.0.2", "a peer is given with --to"},
           {"send --to", "--to needs a value"},
           {"send --to node2", "IPv4 or IPv6 address"},
           {"recv --rate 1pps", "--rate is not for recv"},
           {"send --count 5 --time 1", "not both"},
           {"send --time nan", "--time, in seconds, must be a number"},
           {"send --queues 4 --flows 2", "--flows must be at least --queues"},
           {"send --to 239.1.1.1", "--no-peer"},
           {"send --to ::2 --from 10.0.0.1", "both be IPv4"},
       }) {
    const app::Words words = app::split(line, " ");
    EXPECT_PRED_FORMAT2(IsSubstring, expected, failure_of([&] { return Settings::parse(words); }));
  }
}

std::string report_of(const char* command, const app::Json& result) {
  auto results = app::Json::array();
  results.append(result);
  return render_html(app::Json::object({{"command", command}, {"results", results}}));
}

TEST(Html, LatencyIsPlottedOnALogScale) {
  const auto latency = app::Json::object({{"min", 1.0}, {"p50", 100.0}, {"max", 10'000.0}});
  const std::string html = report_of("latency", app::Json::object({{"latency_us", latency}}));
  for (const char* height : {"234.0", "124.0", "14.0"}) {  // The bottom, the middle and the top.
    EXPECT_PRED_FORMAT2(IsSubstring, fmt::format("cy=\"{}\"", height), html);
  }
}

TEST(Html, ATrialThatFailedHasAnotherMarkThanOneThatPassed) {
  auto trials = app::Json::array();
  trials.append(app::Json::object({{"trial", 1}, {"mpps", 8.0}, {"passed", false}}));
  trials.append(app::Json::object({{"trial", 2}, {"mpps", 4.0}, {"passed", true}}));
  const std::string html = report_of("rfc2544", app::Json::object({{"trials", trials}}));
  for (const char* part : {"1: 8, failed</title></path>", "2: 4, passed</title></circle>",
                           ">fail</td>", ">pass</td>"}) {
    EXPECT_PRED_FORMAT2(IsSubstring, part, html);
  }
}

TEST(Html, TextFromOutsideIsNeverMarkup) {
  const std::string html = render_html(app::Json::object(
      {{"error", "<script>"}, {"port", app::Json::object({{"<b>", "\"><script>"}})}}));
  EXPECT_EQ(html.find("<script"), std::string::npos);
  EXPECT_EQ(html.find("<b>"), std::string::npos);
  EXPECT_PRED_FORMAT2(IsSubstring, "Failed: &#60;script&#62;", html);
}

}  // namespace
}  // namespace ibpmd::perf
