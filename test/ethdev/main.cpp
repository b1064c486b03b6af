// With --on-hugepages, runs only the tests that need some. The caller has reserved them.
#include <gtest/gtest.h>

#include <string_view>

#include "ibpmd/ib/sysfs.hpp"
#include "support/subnet.hpp"
#include "support/wait.hpp"

namespace {

// A port without `dev=` takes the first active device, and the three differ. So after a test that
// has pulled the first one's cable or reset it, the next waits for the subnet manager.
class FirstDeviceIsActive : public testing::EmptyTestEventListener {
  void OnTestStart(const testing::TestInfo&) override {
    EXPECT_TRUE(ibpmd::test::eventually([] {
      return ibpmd::read_sysfs("/sys/class/infiniband/mlx5_0/ports/1/state") == "4: ACTIVE";
    }));
  }
};

}  // namespace

int main(int argc, char** argv) {
  ibpmd::test::Setup setup{.up = {"--set", "h1:devices=3", "--set", "h1/mlx5_1:no-compact-av",
                                  "--set", "h1/mlx5_2:survives-overlong"},
                           .lcores = 2};
  GTEST_FLAG_SET(filter, "-OnHugepages.*");
  if (argc > 1 && std::string_view{argv[1]} == "--on-hugepages") {
    setup.memory = {"--in-memory"};
    GTEST_FLAG_SET(filter, "OnHugepages.*");
  }
  setup.fork_protection = argc < 2 || std::string_view{argv[1]} != "--no-fork-protection";
  testing::UnitTest::GetInstance()->listeners().Append(new FirstDeviceIsActive);
  return ibpmd::test::run_tests(argc, argv, setup);
}
