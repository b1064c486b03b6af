#include "recovery/rig.hpp"

// --hca=mlx4 runs the tests on a ConnectX-3, which has only the verbs path.
int main(int argc, char** argv) {
  const bool mlx4 = std::ranges::count(std::span(argv, argc), std::string_view{"--hca=mlx4"}) != 0;
  return ibpmd::test::run_tests(argc, argv, ibpmd::test::rig_setup(mlx4 ? "mlx4" : "mlx5"));
}
