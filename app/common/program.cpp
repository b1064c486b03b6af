#include "common/program.hpp"

#include <rte_devargs.h>
#include <rte_eal.h>
#include <rte_errno.h>
#include <rte_ethdev.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdio>
#include <thread>

#include "common/failure.hpp"

namespace ibpmd::app {
namespace {

std::atomic<bool> interrupt_seen;
std::atomic<bool> termination_seen;

void catch_signals() {
  struct sigaction action {};
  action.sa_handler = [](int number) {
    (number == SIGINT ? interrupt_seen : termination_seen) = true;
  };
  for (const int number : {SIGINT, SIGTERM}) sigaction(number, &action, nullptr);
}

// EAL only logs a virtual device that fails its probe, and the ports' numbers would then shift.
std::optional<std::string> failed_virtual_port() {
  for (const rte_devargs* device = rte_devargs_next("vdev", nullptr); device != nullptr;
       device = rte_devargs_next("vdev", device)) {
    std::uint16_t port = 0;
    if (std::string_view{device->name}.starts_with("net_") &&
        rte_eth_dev_get_port_by_name(device->name, &port) != 0) {
      return device->name;
    }
  }
  return std::nullopt;
}

}  // namespace

int run_program(int argc, char** argv, const std::string& name, const std::string& help,
                const std::function<int(const CommandLine&)>& body) {
  const Words arguments{argv + 1, argv + argc};
  const auto given = [&](const char* flag) { return std::ranges::count(arguments, flag) > 0; };
  if (given("--help") || given("-h")) {
    fmt::print("{}{}\n{}", help,
               describe_options({{"help", "", "show this text", {}, 'h'},
                                 {"version", "", "show the version", {}}}),
               "Common EAL arguments:\n"
               "  --vdev net_ib0,ip=10.0.0.1/24  an InfiniBand port, and its address\n"
               "  --no-pci                       leave PCI devices to the kernel\n"
               "  --no-huge -m 256               run without hugepages\n"
               "  --no-shconf                    run beside other DPDK programs\n"
               "  -l 0-3 -s 0x2                  lcores, and those among them for services\n");
    return 0;
  }
  if (given("--version")) {
    fmt::print("{} {}\n", name, IBPMD_VERSION);
    return 0;
  }
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  catch_signals();
  try {
    return body(split_command_line(arguments));
  } catch (const std::exception& error) {
    std::fflush(stdout);
    std::fprintf(stderr, "%s: %s\n", name.c_str(), error.what());
    return 1;
  }
}

bool interrupted() { return interrupt_seen || termination_seen; }
bool terminated() { return termination_seen; }
void forget_interrupt() { interrupt_seen = false; }

bool wait_until(const std::function<bool()>& done, Instant deadline) {
  constexpr Duration kPause = std::chrono::milliseconds{10};
  while (!done()) {
    const Instant now = Clock::now();
    if (now >= deadline || interrupted()) return false;
    std::this_thread::sleep_for(std::min(kPause, deadline - now));
  }
  return true;
}

bool sleep_until(Instant deadline) {
  wait_until([] { return false; }, deadline);
  return !interrupted();
}

// The user's own --log-level comes later, and so wins.
Eal::Eal(const Words& arguments)
    : arguments_{program_invocation_short_name, "--log-level=lib.eal:warning",
                 "--log-level=lib.telemetry:error"} {
  arguments_.insert(arguments_.end(), arguments.begin(), arguments.end());
  std::vector<char*> pointers;
  for (std::string& argument : arguments_) pointers.push_back(argument.data());
  const int count = static_cast<int>(pointers.size());
  pointers.push_back(nullptr);
  const int used = rte_eal_init(count, pointers.data());
  if (used < 0 && rte_errno == EINVAL) {
    fail("EAL refuses its arguments; this program's own go after '--'");
  }
  if (used < 0) {
    fail(
        "EAL did not start: see its messages above. Without hugepages, pass --no-huge -m 256; "
        "beside another DPDK program, pass --no-shconf or --file-prefix NAME");
  }
  const auto failed = failed_virtual_port();
  if (used + 1 == count && !failed) return;
  rte_eal_cleanup();
  if (failed) fail("{} could not be probed: see the message above", *failed);
  fail("'{}' is no argument of EAL's; this program's own go after '--'", pointers[used + 1]);
}

Eal::~Eal() { rte_eal_cleanup(); }

}  // namespace ibpmd::app
