#include "devargs.hpp"

#include <gtest/gtest.h>

namespace ibpmd::driver {
namespace {

using namespace std::chrono_literals;

std::string complaint_about(std::string_view text) {
  try {
    (void)parse_devargs(text);
    return "accepted";
  } catch (const Failure& failure) {
    return failure.what();
  }
}

TEST(Devargs, EveryKeyIsOptional) {
  const Devargs devargs = parse_devargs("");
  EXPECT_FALSE(devargs.pkey || devargs.path || devargs.choice.guid || devargs.single_qp);
  EXPECT_EQ(devargs.poller, PollerMode::kAuto);
  EXPECT_EQ(devargs.removal, 1min);
  EXPECT_EQ(devargs.leave_groups, std::nullopt);
}

TEST(Devargs, EveryKeyIsRead) {
  const Devargs devargs = parse_devargs(
      "dev=mlx5_1,port=2,pkey=0x8001,ip=10.0.0.1/24,ip=fd00::1/64,gw=10.0.0.254,group=ff05::2,"
      "path=verbs,poller=inline,single_qp=1,id=255,leave_groups=1,traps=1,command_ms=5,"
      "watchdog_ms=0,removal_ms=7,reset_limit=0,relaxed_ordering=0,");
  EXPECT_EQ(devargs.choice.device, "mlx5_1");
  EXPECT_EQ(devargs.choice.port, 2);
  EXPECT_EQ(devargs.pkey, PKey{0x8001});
  ASSERT_EQ(devargs.ipoib.addresses.size(), 2U);
  EXPECT_EQ(to_string(devargs.ipoib.addresses[1]), "fd00::1/64");
  EXPECT_EQ(to_string(devargs.ipoib.gateways.at(0)), "10.0.0.254");
  EXPECT_EQ(to_string(devargs.ipoib.groups.at(0)), "ff05::2");
  EXPECT_EQ(devargs.path, hca::Access::kVerbs);
  EXPECT_EQ(devargs.poller, PollerMode::kInline);
  EXPECT_TRUE(devargs.single_qp && devargs.leave_groups == true && devargs.traps);
  EXPECT_EQ(devargs.ipoib.id, 255);
  EXPECT_EQ(devargs.command_deadline, 5ms);
  EXPECT_EQ(devargs.watchdog, 0ms);
  EXPECT_EQ(devargs.removal, 7ms);
  EXPECT_EQ(devargs.reset_limit, 0U);
  EXPECT_EQ(devargs.relaxed_ordering, false);
}

TEST(Devargs, ADeviceMayBeNamedByItsPortGuid) {
  const hca::PortChoice choice = parse_devargs("dev=0x0002c90300001234").choice;
  EXPECT_EQ(choice.guid, Guid{0x0002c90300001234});
  EXPECT_EQ(choice.device, "");
}

TEST(Devargs, AddressesAreNotLimitedToWhatKvargsHolds) {
  std::string text;
  for (unsigned host = 1; host <= 100; ++host) text += fmt::format("ip=10.0.0.{}/24,", host);
  EXPECT_EQ(parse_devargs(text).ipoib.addresses.size(), 100U);
}

TEST(Devargs, ABadValueIsQuotedWithWhatIsExpected) {
  for (const std::string text :
       {"dev=", "dev=0xzz", "port=0", "port=one", "pkey=0", "pkey=0x8000", "pkey=0x10000",
        "ip=10.0.0.1", "ip=10.0.0.1/33", "ip=224.0.0.1/8", "gw=ff02::1", "group=10.0.0.1",
        "path=fast", "poller=", "single_qp=yes", "id=256", "id=-1", "command_ms=0",
        "relaxed_ordering=on"}) {
    EXPECT_TRUE(complaint_about(text).starts_with("bad device argument " + text + ": expected "))
        << complaint_about(text);
  }
}

TEST(Devargs, ANumberInAnUnclearBaseIsRefusedWithBothSpellings) {
  EXPECT_EQ(complaint_about("pkey=0010"),
            "bad device argument pkey=0010: 0010 could be hexadecimal or decimal: write 0x0010 if "
            "it is hexadecimal, or 0xa if it is decimal");
  EXPECT_TRUE(complaint_about("pkey=8002").ends_with("or 0x1f42 if it is decimal"));
  EXPECT_TRUE(complaint_about("pkey=800a").ends_with("write 0x800a"));
  EXPECT_TRUE(complaint_about("id=010").ends_with("or 10 if it is decimal"));
  EXPECT_EQ(parse_devargs("pkey=32769").pkey, PKey{0x8001});
}

TEST(Devargs, AnUnknownOrRepeatedKeyIsNamed) {
  EXPECT_TRUE(complaint_about("pky=1").starts_with("unknown device argument 'pky'; the known"));
  EXPECT_TRUE(complaint_about("id=1,id=2").starts_with("device argument id= is given twice"));
}

}  // namespace
}  // namespace ibpmd::driver
