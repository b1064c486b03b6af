// What a packet costs in a secondary process, against the same loop in the primary. It needs
// hugepages, so `./run bench` leaves it out: docs/benchmarks.md has the command.
#include <fmt/core.h>
#include <rte_cycles.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>

#include "ibpmd/sim/control.h"
#include "support/port.hpp"
#include "support/subnet.hpp"

namespace ibpmd::test {
namespace {

constexpr unsigned kRound = 128;
constexpr unsigned kRounds = 4000;

// Forwards a round on port 0, and returns the cycles that it took.
std::uint64_t forward(std::uint16_t burst) {
  std::array<rte_mbuf*, 32> mbufs{};
  const std::uint64_t start = rte_rdtsc_precise();
  for (std::uint16_t count = 0; (count = rte_eth_rx_burst(0, 0, mbufs.data(), burst)) != 0;) {
    for (rte_mbuf* mbuf : std::span{mbufs}.first(count)) {
      auto* const header = rte_pktmbuf_mtod(mbuf, rte_ether_hdr*);
      std::swap(header->src_addr, header->dst_addr);
    }
    if (rte_eth_tx_burst(0, 0, mbufs.data(), count) != count) throw std::runtime_error{"refused"};
  }
  return rte_rdtsc_precise() - start;
}

// The primary says over a socket how long the bursts of each round are.
int serve(int argc, char** argv) {
  if (rte_eal_init(argc, argv) < 0) return 1;
  for (std::uint16_t burst = 0; read(STDIN_FILENO, &burst, sizeof burst) == sizeof burst;) {
    const std::uint64_t cycles = forward(burst);
    if (write(STDIN_FILENO, &cycles, sizeof cycles) != sizeof cycles) return 1;
  }
  return rte_eal_cleanup();
}

class Secondary {
 public:
  explicit Secondary(const std::string& lcores) {
    std::array<int, 2> ends{};
    socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data());
    const std::string_view folder = rte_eal_get_runtime_dir();
    Words words{"/proc/self/exe", "--proc-type=secondary",
                "--no-pci",       "-dlibrte_net_ib.so",
                "--lcores",       lcores,
                "--file-prefix",  std::string{folder.substr(folder.rfind('/') + 1)}};
    std::vector<char*> arguments;
    for (std::string& word : words) arguments.push_back(word.data());
    arguments.push_back(nullptr);
    posix_spawn_file_actions_t actions{};
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
    posix_spawn(&pid_, arguments.front(), &actions, nullptr, arguments.data(), environ);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    socket_ = ends[0];
  }
  Secondary(const Secondary&) = delete;
  ~Secondary() {
    close(socket_);
    waitpid(pid_, nullptr, 0);
  }

  [[nodiscard]] std::uint64_t forward(std::uint16_t burst) const {
    std::uint64_t cycles = 0;
    if (write(socket_, &burst, sizeof burst) < 0 || read(socket_, &cycles, sizeof cycles) <= 0) {
      throw std::runtime_error{"the secondary process has ended"};
    }
    return cycles;
  }

 private:
  pid_t pid_ = 0;
  int socket_ = -1;
};

int measure() {
  // Both on one CPU, in turns, so that they meet the same caches.
  const int cpu = sched_getcpu();
  const Pool pool;
  const Pool peer_pool;
  Port port{"ip=10.0.0.1/24,id=1,path=direct,poller=inline,watchdog_ms=0", pool};
  Port peer{"ip=10.0.0.2/24,id=2,watchdog_ms=0", peer_pool};
  const Flow inward{.from = "10.0.0.2", .to = "10.0.0.1"};
  establish(peer, port, inward);
  establish(port, peer, {.from = "10.0.0.1", .to = "10.0.0.2"});
  const Secondary secondary{fmt::format("1@{}", cpu)};
  cpu_set_t only{};
  CPU_SET(cpu, &only);
  sched_setaffinity(0, sizeof only, &only);
  (void)secondary.forward(1);
  ibpmd_sim_pause();

  const std::vector<Frame> frames = udp_frames(inward, kRound);
  for (const std::uint16_t burst : {32, 1}) {
    std::array<std::vector<std::uint64_t>, 2> cycles;
    for (unsigned round = 0; round < 2 * kRounds; ++round) {
      peer.send(frames);
      ibpmd_sim_step();
      // In pairs, of which the second counts: the first warms that process's lcore cache.
      const bool in_secondary = round / 2 % 2 != 0;
      const std::uint64_t taken = in_secondary ? secondary.forward(burst) : forward(burst);
      if (round % 2 != 0) cycles[in_secondary].push_back(taken);
      ibpmd_sim_step();
      (void)peer.receive_udp(kRound);
    }
    const auto median_ns = [](std::vector<std::uint64_t>& all) {
      std::ranges::sort(all);
      return 1e9 * all[all.size() / 2] / rte_get_tsc_hz() / kRound;
    };
    fmt::print("bursts of {}: {:.1f} ns for each packet in the primary, {:.1f} in a secondary\n",
               burst, median_ns(cycles[0]), median_ns(cycles[1]));
  }
  ibpmd_sim_resume();
  return 0;
}

}  // namespace
}  // namespace ibpmd::test

int main(int argc, char** argv) {
  if (argc > 1 && argv[1] == std::string_view{"--proc-type=secondary"}) {
    return ibpmd::test::serve(argc, argv);
  }
  return ibpmd::test::run_on_subnet(argv, {.memory = {}}, ibpmd::test::measure);
}
