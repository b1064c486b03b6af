#include <gtest/gtest.h>

#include "app/failure_of.hpp"
#include "ibpmd/cli/files.hpp"
#include "ibpmd/cli/numbers.hpp"
#include "ibpmd/cli/options.hpp"

namespace ibpmd::cli {
namespace {

using namespace std::string_literals;

TEST(Numbers, APaddedNumberIsRefusedWhereItsTwoReadingsDiffer) {
  const auto lid = [](const char* text) { return to_number(text, "LID", 1, 0xbfff); };
  EXPECT_EQ(lid("10"), 10U);
  EXPECT_EQ(lid("0x0010"), 16U);
  EXPECT_EQ(lid("0007"), 7U);
  EXPECT_EQ(failure_of([&] { return lid("0010"); }),
            "LID: 0010 could be hexadecimal or decimal: write 0x0010 if it is hexadecimal, or 10 "
            "if it is decimal");
  EXPECT_TRUE(failure_of([&] { return lid("002a"); }).ends_with("write 0x002a"));
  EXPECT_TRUE(failure_of([&] { return lid("1e3"); }).ends_with("from 1 to 49151, not '1e3'"));
  EXPECT_EQ(to_count("010", "port", 1, 254), 10U);
}

TEST(Numbers, AKeyIsNeverReadInABaseThatWasNotMeant) {
  for (unsigned key = 1; key <= 0xffff; key += key < 300 ? 1 : 37) {
    for (const std::string& typed :
         {fmt::format("{:x}", key), fmt::format("{:04X}", key), fmt::format("{}", key)}) {
      const std::string outcome = failure_of([&] { EXPECT_EQ(to_key(typed, "key", 0xffff), key); });
      EXPECT_TRUE(outcome == "no failure" || outcome.find("write 0x" + typed) != outcome.npos);
    }
    EXPECT_EQ(to_key(fmt::format("{:#x}", key), "key"), key);
  }
  EXPECT_TRUE(failure_of([] { return to_pkey("0x8000", "P"); }).starts_with("P must be a P_Key"));
}

TEST(Numbers, ALongWordIsNotEchoedWhole) {
  EXPECT_LT(failure_of([] { return to_number(std::string(100'000, '9'), "N", 0, 9); }).size(),
            150U);
}

std::string parsed(const Words& arguments) {
  std::string seen;
  const auto note = [&seen](const std::string& value) { seen += "<" + value + ">"; };
  const std::string outcome = failure_of([&] {
    const Words rest = parse_options(arguments,
                                     {{"json", "FILE", "", note},
                                      {"quiet", "", "", note},
                                      {"command", "C", "", note, 'c', true}},
                                     "hint");
    seen += join(rest, " ");
  });
  return outcome == "no failure" ? seen : outcome;
}

TEST(Options, ValuesFollowOrAreAttached) {
  EXPECT_EQ(parsed({"a", "--json", "-", "-c", "x", "--command=--y", "--quiet", "-"}),
            "<-><x><--y><>a -");
}

TEST(Options, NothingIsDroppedOrTakenForSomethingElse) {
  for (const Words& words : {Words{"--json"}, {"--json", "--quiet"}, {"--json", ""}, {"--json="}}) {
    EXPECT_EQ(parsed(words), "--json needs a value: FILE");
  }
  EXPECT_EQ(parsed({"--json=a", "--json=b"}), "--json is given twice, as 'a' and 'b'; keep one");
  EXPECT_EQ(parsed({"--quiet=no"}), "--quiet takes no value");
  EXPECT_EQ(parsed({"--js", "a"}), "unknown option '--js'; did you mean '--json'?");
  EXPECT_EQ(parsed({"--frobnicate"}), "unknown option '--frobnicate'; hint");
}

TEST(Files, TextIsDecodedAndNotTakenByteByByte) {
  // In UTF-16 the two bytes of U+3B0A are a line feed and a semicolon.
  EXPECT_EQ(decode_text("\xff\xfe#\0\n;\xe9\0\r\0\n\0"s), "#\xe3\xac\x8a\xc3\xa9\n");
  EXPECT_EQ(decode_text("\xf0\x9f\x98\x80 caf\xe9\n"), "\xf0\x9f\x98\x80 caf\xef\xbf\xbd\n");
  EXPECT_EQ(decode_text("\x1b[1mbold"), "\x1b[1mbold");
  EXPECT_EQ(decode_text(""), "");
}

TEST(Files, OnlyReturnsAndLineFeedsEndALine) {
  EXPECT_EQ(decode_text("a\r\rb\r\nc\xe2\x80\xa8z\vy\n"), "a\n\nb\nc z y\n");
}

TEST(Files, AFileWithoutEndIsRefusedWithTheLimit) {
  EXPECT_EQ(failure_of([] { return load_text("/dev/zero"); }),
            "/dev/zero is larger than the limit of 64 MiB");
}

}  // namespace
}  // namespace ibpmd::cli
