// Runs a test or benchmark program on a host of its own private subnet, with EAL initialised.
//
//   int main(int argc, char** argv) {
//     return ibpmd::test::run_tests(argc, argv, {.up = {"--hosts", "3"}});
//   }
#pragma once

#include <functional>
#include <string>
#include <vector>

namespace ibpmd::test {

using Words = std::vector<std::string>;

struct Setup {
  Words up{};                                  // Options of `ibpmd-sim up`.
  std::string host = "h1";                     // Where the program runs.
  unsigned lcores = 1;                         // Each may use any CPU.
  Words memory = {"--no-huge", "-m", "1024"};  // Untouched pages cost nothing.
  Words wrapper{};  // A command to run the program under, such as valgrind.
  // With it libibverbs reads /proc/self/smaps for each queue, which is most of what a start costs.
  bool fork_protection = true;
  Words eal{};  // More EAL arguments.
};

// Brings the subnet up, runs this program again under `ibpmd-sim exec`, and takes the subnet down
// however that ends. The second run calls `body` between rte_eal_init and rte_eal_cleanup.
// $IBPMD_TEST_LOG sets the driver's log level, such as "debug".
int run_on_subnet(char** argv, const Setup& setup, const std::function<int()>& body);

// The same, with GoogleTest as the body.
int run_tests(int argc, char** argv, const Setup& setup = {});

// Runs an ibpmd-sim command on this subnet, as sim({"fault", "h1", "fatal"}), and returns its
// standard output. Throws when it fails.
std::string sim(const Words& arguments);

}  // namespace ibpmd::test
