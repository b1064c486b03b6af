#include <gtest/gtest.h>

#include "ibpmd/ib/text.hpp"

namespace ibpmd {
namespace {

TEST(Text, AGuidReadsAsEachToolPrintsIt) {
  for (const char* text : {"0x0002c90300001234", "0002:c903:0000:1234", "0002c90300001234"}) {
    EXPECT_EQ(parse_guid(text), Guid{0x0002c90300001234}) << text;
  }
  for (const char* text : {"mlx5_0", "", "0x", "1234"}) EXPECT_FALSE(parse_guid(text)) << text;
}

TEST(Text, ANumberIsAllOfTheTextAndWithinItsLimit) {
  EXPECT_EQ(parse_number("0x8001", 0xffff), 0x8001U);
  EXPECT_EQ(parse_number("010"), 10U);
  for (const char* text : {"256", "1x", "-1", " 1"}) EXPECT_FALSE(parse_number(text, 255)) << text;
}

TEST(Text, AGidIsAPrefixAndAGuid) {
  const Gid gid = Gid::from(0xfe80ULL << 48, Guid{0x1234});
  EXPECT_EQ(to_string(gid), "fe80::1234");
  EXPECT_EQ(parse_gid("fe80::1234"), gid);
}

TEST(Types, OnlyFiveCodesNameAnMtu) {
  EXPECT_EQ(bytes_in(Mtu::k2048), 2048U);
  EXPECT_EQ(bytes_in(Mtu{0}), 0U);
  EXPECT_EQ(bytes_in(Mtu{6}), 0U);
}

}  // namespace
}  // namespace ibpmd
