#include <gtest/gtest.h>

#include <algorithm>
#include <span>
#include <string_view>

#include "support/subnet.hpp"

namespace ibpmd::test {

int run_tests(int argc, char** argv, const Setup& setup) {
  const auto run_all = [&] {
    testing::InitGoogleTest(&argc, argv);
    return RUN_ALL_TESTS();
  };
  const bool runs_nothing = std::ranges::any_of(std::span(argv, argc), [](std::string_view word) {
    return word == "--gtest_list_tests" || word == "--help";
  });
  return runs_nothing ? run_all() : run_on_subnet(argv, setup, run_all);
}

}  // namespace ibpmd::test
