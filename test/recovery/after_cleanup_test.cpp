// A program that calls rte_eal_cleanup with a port still running on a wedged adapter.
#include "recovery/rig.hpp"

namespace ibpmd::test {
namespace {

std::optional<Instant> wedged_at;

int leave_a_port_wedged() {
  // Never destroyed: DPDK is gone by then.
  static const Pool& pool = *new Pool;
  static Port& port = *new Port{"command_ms=2000,dev=" + subject_device(), pool};
  inject("wedge");
  wedged_at = Clock::now();
  return port.link_up() ? EXIT_SUCCESS : EXIT_FAILURE;
}

TEST(AfterCleanup, TheDefaultDeadlineHeldAndAnUnwedgeTouchesNoDpdkMemory) {
  EXPECT_LT(Clock::now() - *wedged_at, kStatedDeadline);
  EXPECT_NE(process_counters().qps, 0);
  // DPDK's memory is unmapped, so freeing a quarantined mbuf would crash.
  inject("unwedge");
  EXPECT_TRUE(eventually([] { return process_counters().umad_files == 0; }));
  EXPECT_EQ(process_counters().contexts, 0);
  EXPECT_EQ(process_counters().violations, 0);
}

}  // namespace
}  // namespace ibpmd::test

int main(int argc, char** argv) {
  using namespace ibpmd::test;
  Setup setup = rig_setup("mlx5");
  // The rings are then in DPDK's memory. The caller has reserved the pages.
  if (argc == 3 && std::string_view{argv[1]} == "--huge-dir") setup.memory = {argv[1], argv[2]};
  const int status = run_on_subnet(argv, setup, leave_a_port_wedged);
  if (status != 0 || !wedged_at) return status;
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
