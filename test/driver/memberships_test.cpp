// When a group is left, on a host whose /sys and /proc are a folder of the test's.
#include "fabric/memberships.hpp"

#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>

#include "ibpmd/ipoib/wire/address.hpp"

namespace ibpmd::driver {
namespace {

using namespace std::chrono_literals;
using ipoib::JoinState;
using Keys = std::vector<GroupKey>;

GroupKey key_of(const char* address, JoinState state = JoinState::full) {
  return {ipoib::mgid_of(ipoib::parse_ip(address).value(), kDefaultPKey), state};
}

class Leaving : public testing::Test {
 protected:
  Leaving() {
    EXPECT_NE(mkdtemp(root.data()), nullptr);
    write("/sys/class/infiniband/mlx5_0", "");
    write("/proc/sys/net/core/netdev_max_backlog", "1000");
  }
  ~Leaving() override { std::filesystem::remove_all(root); }

  void write(const std::string& path, const std::string& text) const {
    std::filesystem::create_directories(std::filesystem::path{root + path}.parent_path());
    std::ofstream{root + path} << text;
  }

  // ib0 is on our port and ib1 on another. Each is in 224.0.0.1, and one of them in 239.1.1.1.
  void load_kernel_ipoib(const std::string& listener) const {
    const std::string prefix = "80:00:02:08:fe:80:00:00:00:00:00:00:00:02:c9:03:00:00:00:";
    write("/sys/module/ib_ipoib/refcnt", "0");
    write("/sys/class/net/ib0/address", prefix + "01\n");
    write("/sys/class/net/ib1/address", prefix + "02\n");
    write("/proc/net/dev_mcast",
          "2    eth0            1     0     01005e000001\n"
          "3    ib0             1     0     00ffffffff12401bffff00000000000000000001\n"
          "4    ib1             1     0     00ffffffff12401bffff00000000000000000001\n"
          "9    " +
              listener + "             1     0     00ffffffff12401bffff0000000000000f010101\n");
  }

  std::unique_ptr<Memberships> process(std::optional<bool> leave = {}, Guid port = kPort) const {
    auto made = std::make_unique<Memberships>(leave, port, root);
    made->on_link_up(now);
    return made;
  }

  static void join(Memberships& user, const GroupKey& key) {
    user.begin_join(key);
    EXPECT_TRUE(user.may_join(key));
    user.end_join(key, false);
  }

  bool leaves(Memberships& user, const GroupKey& key) const {
    user.give_up(key);
    const Keys sent = user.take_leaves(now);
    for (const GroupKey& each : sent) user.end_leave(each, true);
    EXPECT_EQ(user.take_leaves(now), Keys{});
    EXPECT_EQ(user.leaves_pending(), 0);
    return sent == Keys{key};
  }

  bool joins_and_leaves(const GroupKey& key, std::optional<bool> leave = {}) const {
    const auto user = process(leave);
    join(*user, key);
    return leaves(*user, key);
  }

  static constexpr Guid kPort{0x0002c90300000001};
  const GroupKey group = key_of("239.1.1.1");
  std::string root = testing::TempDir() + "ibpmd-host-XXXXXX";
  Instant now = Instant{} + 1h;
};

TEST_F(Leaving, TheLastUserOfAPortLeaves) {
  const auto first = process();
  const auto second = process();
  auto killed = process();
  const auto on_another_port = process({}, Guid{2});
  for (Memberships* user : {first.get(), second.get(), killed.get(), on_another_port.get()}) {
    join(*user, group);
  }
  killed.reset();
  EXPECT_FALSE(leaves(*first, group));
  EXPECT_TRUE(leaves(*second, group));
}

TEST_F(Leaving, ASenderAndAListenerDoNotKeepEachOthersMemberships) {
  const auto listener = process();
  join(*listener, group);
  EXPECT_TRUE(joins_and_leaves(key_of("239.1.1.1", JoinState::send_only)));
}

TEST_F(Leaving, BroadcastAllHostsAndAllNodesStay) {
  for (const char* address : {"255.255.255.255", "224.0.0.1", "ff02::1"}) {
    EXPECT_FALSE(joins_and_leaves(key_of(address))) << address;
  }
}

TEST_F(Leaving, TheKernelKeepsItsGroupsOnOurPortOnly) {
  load_kernel_ipoib("ib0");
  EXPECT_FALSE(joins_and_leaves(group));
  EXPECT_TRUE(joins_and_leaves(key_of("239.2.2.2")));
  load_kernel_ipoib("ib1");
  EXPECT_TRUE(joins_and_leaves(group));
}

TEST_F(Leaving, WithTheKernelsInterfacesHiddenOnlySendOnlyMembershipsGo) {
  load_kernel_ipoib("ib1");
  write("/proc/net/dev_mcast", "2    eth0            1     0     01005e000001\n");
  EXPECT_FALSE(joins_and_leaves(group));
  EXPECT_TRUE(joins_and_leaves(key_of("239.1.1.1", JoinState::send_only)));
}

TEST_F(Leaving, NothingGoesIfTheLocksCannotBeSeen) {
  std::filesystem::remove_all(root + "/sys/class/infiniband");
  EXPECT_FALSE(joins_and_leaves(group));
}

TEST_F(Leaving, NothingGoesFromAnotherNetworkNamespace) {
  std::filesystem::remove_all(root + "/proc/sys");
  EXPECT_FALSE(joins_and_leaves(group));
  EXPECT_TRUE(joins_and_leaves(group, true));
}

TEST_F(Leaving, TheDeviceArgumentOverridesItEitherWay) {
  EXPECT_FALSE(joins_and_leaves(group, false));
  load_kernel_ipoib("ib0");
  EXPECT_TRUE(joins_and_leaves(group, true));
}

TEST_F(Leaving, AJoinWaitsForADeleteThatIsUnderWay) {
  const auto leaver = process();
  const auto other = process();
  join(*leaver, group);
  leaver->give_up(group);
  ASSERT_EQ(leaver->take_leaves(now), Keys{group});
  for (Memberships* user : {leaver.get(), other.get()}) {
    user->begin_join(group);
    EXPECT_FALSE(user->may_join(group));
  }
  leaver->end_leave(group, true);
  EXPECT_TRUE(leaver->may_join(group) && other->may_join(group));
}

TEST_F(Leaving, ADeleteWaitsForAJoinThatIsUnderWayAndIsSparedIfThatIsRefused) {
  const auto user = process();
  for (const bool refused : {true, false}) {
    user->begin_join(group);
    user->give_up(group);
    EXPECT_EQ(user->take_leaves(now), Keys{});
    user->end_join(group, refused);
    EXPECT_EQ(user->take_leaves(now), refused ? Keys{} : Keys{group});
  }
}

TEST_F(Leaving, AResetLeavesOnlyWhatIsNotAskedForAgain) {
  const auto user = process();
  const GroupKey dropped = key_of("239.2.2.2");
  for (const GroupKey& key : {group, dropped}) {
    join(*user, key);
    user->give_up(key);
  }
  user->on_link_down();
  EXPECT_EQ(user->take_leaves(now += 1min), Keys{});
  user->on_link_up(now);
  EXPECT_EQ(user->take_leaves(now += 1s), Keys{});
  join(*user, group);
  EXPECT_EQ(user->take_leaves(now += 10s), Keys{dropped});
}

TEST_F(Leaving, AnUnansweredDeleteIsRepeatedUntilThePortStops) {
  const auto user = process();
  join(*user, group);
  user->give_up(group);
  ASSERT_EQ(user->take_leaves(now), Keys{group});
  user->end_leave(group, false);
  user->on_link_down();
  user->on_stopped();
  ASSERT_EQ(user->take_leaves(now), Keys{group});
  user->end_leave(group, false);
  EXPECT_EQ(user->take_leaves(now), Keys{});
  EXPECT_EQ(user->leaves_pending(), 0);
}

}  // namespace
}  // namespace ibpmd::driver
