#include <gtest/gtest.h>

#include "failure_of.hpp"
#include "shell/echo.hpp"
#include "shell/grammar.hpp"
#include "shell/script.hpp"

namespace ibpmd::shell {
namespace {

using namespace std::string_literals;

class GrammarTest : public testing::Test {
 protected:
  GrammarTest() {
    for (const char* syntax : {"show port info|stats [PORT] [json]", "show neighbours", "start",
                               "stop", "ping ADDRESS [count N] [port PORT]"}) {
      grammar_.add({syntax, "help", {}});
    }
    grammar_.offer("PORT", {"all", "0"});
  }

  Arguments parse(const char* line) { return grammar_.match(app::split(line, " ")).arguments; }
  std::string complaint(const char* line) {
    return failure_of([&] { return parse(line); });
  }
  std::string after(const char* line) {
    return app::join(grammar_.continuations(app::split(line, " ")), " ");
  }

  Grammar grammar_;
};

TEST_F(GrammarTest, WordsReachTheCommandByName) {
  const Arguments ping = parse("ping ::1 port 0 count 5");
  EXPECT_EQ(ping["ADDRESS"], "::1");
  EXPECT_EQ(ping.number("count", 1, 9), 5U);
  EXPECT_EQ(parse("ping ::1 count 010").number("count", 1, 99), 10U);
  const Arguments show = parse("show port stats json");
  EXPECT_EQ(show["choice"], "stats");
  EXPECT_TRUE(show.has("json"));
  EXPECT_FALSE(show.has("PORT"));
}

TEST_F(GrammarTest, AMistypedCommandSuggestsTheNearest) {
  for (const auto& [typed, meant] : {std::pair{"strat", "start"},
                                     {"shwo prot stat 0", "show port stats 0"},
                                     {"show neighbors", "show neighbours"},
                                     {"show neigh", "show neighbours"},
                                     {"PING 10.0.0.2", "ping 10.0.0.2"}}) {
    EXPECT_EQ(complaint(typed), "unknown command '"s + typed + "'; did you mean '" + meant + "'?");
  }
}

TEST_F(GrammarTest, WithNothingNearTheChoicesAreListed) {
  EXPECT_EQ(complaint("frobnicate"), "unknown command 'frobnicate'; 'help' lists them");
  EXPECT_EQ(complaint("show port"), "'show port' needs one of: info, stats");
  EXPECT_TRUE(complaint("show zebras").ends_with("comes one of: port, neighbours"));
}

TEST_F(GrammarTest, WrongArgumentsShowTheUsage) {
  const std::string usage = "; usage: ping ADDRESS [count N] [port PORT]";
  EXPECT_EQ(complaint("ping"), "ADDRESS is missing" + usage);
  EXPECT_EQ(complaint("ping ::1 count"), "'count' needs a value" + usage);
  EXPECT_EQ(complaint("ping ::1 count 1 count 2"), "unexpected 'count'" + usage);
}

TEST_F(GrammarTest, CompletionKnowsKeywordsValuesAndOptions) {
  EXPECT_EQ(after(""), "show start stop ping");
  EXPECT_EQ(after("show port info"), "all 0 json");
  EXPECT_EQ(after("show port info json"), "");
  EXPECT_EQ(after("ping"), "<ADDRESS>");
  EXPECT_EQ(after("ping ::1 count 3"), "port");
  EXPECT_EQ(after("ping ::1 port"), "all 0");
  EXPECT_EQ(after("nonsense"), "");
}

TEST_F(GrammarTest, AValueMayComeBeforeAKeyword) {
  for (const char* syntax :
       {"show port PORT macs", "set promisc PORT on|off", "start tx_first [N]"}) {
    grammar_.add({syntax, "help", {}});
  }
  EXPECT_EQ(parse("show port 3 macs")["PORT"], "3");
  EXPECT_EQ(parse("set promisc all off")["choice"], "off");
  EXPECT_EQ(parse("start tx_first 4")["N"], "4");
  EXPECT_EQ(after("show port"), "info stats all 0");
  EXPECT_TRUE(complaint("shwo port 0 mac").ends_with("did you mean 'show port 0 macs'?"));
  EXPECT_TRUE(complaint("show port stat 0").ends_with("did you mean 'show port stats 0'?"));
}

TEST_F(GrammarTest, AnotherProgramsCommandIsReferredToIt) {
  grammar_.refer({"flow", "show"}, "try the other");
  EXPECT_EQ(complaint("flow list"), "unknown command 'flow list'; try the other");
  EXPECT_TRUE(complaint("show zebras").ends_with("neighbours (try the other)"));
  EXPECT_TRUE(complaint("strat").ends_with("did you mean 'start'?"));
}

std::string statements_in(const std::string& text) {
  std::string listed;
  for (const Statement& statement : parse_script(text)) {
    listed += std::to_string(statement.line) + ":" + app::join(statement.words, "_") + " ";
  }
  return listed;
}

std::string as_utf16(const std::string& ascii, bool big_end_first) {
  std::string wide;
  for (const char letter : ascii) wide += big_end_first ? "\0"s + letter : letter + "\0"s;
  return wide;
}

TEST(Script, DoubleQuotesMakeOneWord) {
  EXPECT_EQ(statements_in("trace \"MF0;a #1\" json; stop # \"x\nsa \"b;c\nd\""),
            "1:trace_MF0;a #1_json 1:stop 2:sa_\"b 2:c 3:d\" ");
}

TEST(Script, ReadsTheSameHoweverItWasSaved) {
  const std::string windows = "# note\r\n\r\nshow ib; start\r\nstop\r\n";
  for (const std::string& text :
       {"# note\n\nshow ib; start\nstop"s, windows, "\xef\xbb\xbf" + windows, windows + "\x1a",
        "# note\r\rshow ib; start\rstop\r"s, "\xff\xfe" + as_utf16(windows, false),
        "\xfe\xff" + as_utf16(windows, true), as_utf16(windows, false), as_utf16(windows, true),
        "# note\r\r\n\r\r\nshow\fib; st\xe2\x80\x8b"
        "art\r\r\nstop"s,
        "# caf\xe9; quit\n \t\n\tshow\xc2\xa0ib ;;start; # why\nstop  \n\n"s}) {
    EXPECT_EQ(statements_in(text), "3:show_ib 3:start 4:stop ") << app::printable(text);
  }
}

TEST(Script, HalfACharacterSpoilsItsWordAndDoesNotShortenIt) {
  EXPECT_EQ(statements_in("\xff\xfes\0t"s), "1:s\xef\xbf\xbd ");
}

TEST(Script, OnlyTheWordsOfACommandCountTowardsItsLimit) {
  const std::string filler(100'000, ' '), word(kLongestCommand, 'x');
  EXPECT_EQ(statements_in(filler + word + "#" + std::string(100'000, 'y')), "1:" + word + " ");
  EXPECT_EQ(
      failure_of([&] { return Statements("start\n\n stop; " + word + " z", "a.cmd"); }),
      "a.cmd:3: the command '" + word.substr(0, 60) + "...' has 1025 bytes, and the limit is 1024");
}

TEST(Output, NoNameCanSteerATerminal) {
  auto rows = app::Json::array();
  rows.append(app::Json::object({{"name", "\x1b[2J\x9b\n"}, {"lid", 7}}));
  EXPECT_EQ(app::as_table(rows), "name             lid\n\\x1b[2J\\x9b\\x0a  7\n");
  EXPECT_EQ(rows.dump(), R"([{"name": "\\x1b[2J\\x9b\\x0a", "lid": 7}])");
}

TEST(Echo, ARequestTurnsIntoItsReplyInBothFamilies) {
  for (const auto& [from, to] : {std::pair{"10.0.0.1", "10.0.0.2"}, {"fd00::1", "fd00::2"}}) {
    const app::Endpoints ends{
        {{2, 0, 0, 0, 0, 1}}, {}, app::Ip::parse(from, ""), app::Ip::parse(to, "")};
    Bytes frame = make_echo_request(ends, {0x1234, 7}, 33);
    const app::IpFrame packet = app::IpFrame::parse(frame).value();
    EXPECT_FALSE(read_echo_reply(packet));
    ASSERT_TRUE(answer_echo(packet, {{2, 0, 0, 0, 0, 2}}));
    EXPECT_EQ(read_echo_reply(packet).value().sequence, 7);
    EXPECT_EQ(packet.endpoints().destination, ends.source);
    EXPECT_EQ(app::to_string(packet.endpoints().destination_mac), "02:00:00:00:00:01");
    EXPECT_FALSE(answer_echo(packet, {})) << "a reply is never answered";
  }
}

TEST(IpFrame, ATruncatedFrameIsNeverRead) {
  const app::Ip address = app::Ip::parse("fd00::1", "");
  const Bytes whole = make_echo_request({{}, {}, address, address}, {}, 20);
  for (auto end = whole.begin(); end != whole.end(); ++end) {
    Bytes part{whole.begin(), end};
    EXPECT_FALSE(app::IpFrame::parse(part));
    EXPECT_FALSE(answer_arp(part, {}));
  }
}

}  // namespace
}  // namespace ibpmd::shell
