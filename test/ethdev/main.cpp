// With --on-hugepages, runs only the tests that need some. The caller has reserved them.
#include <gtest/gtest.h>

#include <string_view>

#include "support/subnet.hpp"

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
  return ibpmd::test::run_tests(argc, argv, setup);
}
