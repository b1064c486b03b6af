// The burst functions take no blocking lock, make no system call and allocate nothing but mbufs.
// This program stands between them and the C library, DPDK's heap and the kernel, and counts.
#include <dlfcn.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <rte_malloc.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <functional>
#include <mutex>
#include <thread>

#include "ethdev/fixture.hpp"
#include "ibpmd/base/fd.hpp"
#include "support/subnet.hpp"

namespace {

thread_local bool watched = false;
std::atomic<bool> watching = false;
std::atomic<unsigned> allocations = 0;
std::atomic<unsigned> locks = 0;
std::atomic<unsigned> system_calls = 0;

}  // namespace

// Every one of these takes at most four integers or pointers, and returns one.
#define IBPMD_COUNT_CALLS(function, counter)                                                     \
  extern "C" long counted_##function(long, long, long, long) asm(#function);                     \
  __attribute__((no_sanitize("address", "undefined"))) long counted_##function(long a, long b,   \
                                                                               long c, long d) { \
    static long (*real)(long, long, long, long) = nullptr;                                       \
    if (real == nullptr) real = reinterpret_cast<decltype(real)>(dlsym(RTLD_NEXT, #function));   \
    if (watched) ++(counter);                                                                    \
    return real(a, b, c, d);                                                                     \
  }

IBPMD_COUNT_CALLS(pthread_mutex_lock, locks)
IBPMD_COUNT_CALLS(pthread_rwlock_rdlock, locks)
IBPMD_COUNT_CALLS(pthread_rwlock_wrlock, locks)
IBPMD_COUNT_CALLS(rte_mcfg_mem_read_lock, locks)
IBPMD_COUNT_CALLS(rte_malloc, allocations)
IBPMD_COUNT_CALLS(rte_malloc_socket, allocations)
IBPMD_COUNT_CALLS(rte_zmalloc, allocations)
IBPMD_COUNT_CALLS(rte_zmalloc_socket, allocations)

#ifdef __SANITIZE_ADDRESS__
extern "C" void __sanitizer_malloc_hook(const volatile void*, std::size_t) {
  if (watched) ++allocations;
}
#else
IBPMD_COUNT_CALLS(malloc, allocations)
IBPMD_COUNT_CALLS(calloc, allocations)
IBPMD_COUNT_CALLS(realloc, allocations)
IBPMD_COUNT_CALLS(aligned_alloc, allocations)
IBPMD_COUNT_CALLS(posix_memalign, allocations)
#endif

namespace ibpmd::test {
namespace {

// Counts what `call` does, within run_observed().
auto watch(auto call) {
  watching = watched = true;
  const auto result = call();
  watching = watched = false;
  return result;
}

// Has every later system call of this thread wait for an answer on the descriptor.
int report_system_calls() {
  sock_filter report = BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_USER_NOTIF);
  const sock_fprog program{1, &report};
  prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
  return static_cast<int>(
      syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER, &program));
}

// Runs `body` on a thread of its own. False if the kernel cannot report its system calls.
bool run_observed(const std::function<void()>& body) {
  allocations = locks = system_calls = 0;
  std::atomic<int> descriptor = 0;
  std::thread thread{[&] {
    descriptor = report_system_calls();
    if (descriptor > 0) body();
  }};
  while (descriptor == 0) std::this_thread::yield();
  const Fd listener{descriptor};
  pollfd event{.fd = listener.get(), .events = POLLIN, .revents = 0};
  while (descriptor > 0 && poll(&event, 1, -1) != 0 && (event.revents & POLLHUP) == 0) {
    seccomp_notif call{};
    if (ioctl(listener.get(), SECCOMP_IOCTL_NOTIF_RECV, &call) != 0) continue;
    // A burst that leaves work for a control thread that dozes writes to its eventfd.
    const bool wakes_service = call.data.nr == SYS_write && call.data.args[2] == sizeof(eventfd_t);
    // One that finds the service sending for its queue waits for it.
    const bool awaits_service = call.data.nr == SYS_clock_nanosleep;
    if (watching && !wakes_service && !awaits_service) ++system_calls;
    seccomp_notif_resp answer{call.id, 0, 0, SECCOMP_USER_NOTIF_FLAG_CONTINUE};
    ioctl(listener.get(), SECCOMP_IOCTL_NOTIF_SEND, &answer);
  }
  thread.join();
  return descriptor > 0;
}

constexpr const char* kNoSeccomp = "this kernel does not report system calls through seccomp";

TEST(FastPathWatch, SeesLocksAllocationsAndSystemCalls) {
  const bool observed = run_observed([] {
    watch([] {
      std::mutex mutex;
      const std::scoped_lock lock{mutex};
      rte_free(rte_malloc(nullptr, 64, 0));
      return Frame(getppid() % 7 + 1).size();
    });
  });
  if (!observed) GTEST_SKIP() << kNoSeccomp;
  EXPECT_GE(locks, 1);
  EXPECT_GE(allocations, 2);
  EXPECT_GE(system_calls, 1);
}

IBPMD_ON_EACH_PATH(FastPath);

TEST_P(FastPath, TakesNoLockMakesNoSystemCallAndAllocatesOnlyMbufs) {
  for (const std::uint16_t queues : {1, 4}) {
    PortOptions options = with_rss(queues);
    options.conf.rxmode.offloads |= RTE_ETH_RX_OFFLOAD_CHECKSUM;
    options.conf.txmode.offloads = RTE_ETH_TX_OFFLOAD_TCP_TSO | RTE_ETH_TX_OFFLOAD_MULTI_SEGS;
    connect(options, options);
    const Packet tcp{.protocol = IPPROTO_TCP, .payload = Frame(3000)};
    const auto exchange = [&](std::uint32_t round) {
      // Inline, by pointer, segmented, to a new neighbour, to nobody, and too long.
      std::array mbufs = {pool.mbuf(udp_frame(flow, round)),
                          pool.mbuf(udp_frame(flow, round, 1400)),
                          pool.mbuf(tcp.frame()),
                          pool.mbuf(udp_frame({.from = "fd00::1", .to = "fd00::2"}, round)),
                          pool.mbuf(udp_frame({.from = flow.from, .to = "10.0.0.99"}, round)),
                          pool.mbuf(udp_frame(flow, round, 5000))};
      tcp.ask_for_offloads(mbufs[2], 1000);
      const std::uint64_t wanted = receiver->stats().ipackets + 6;
      std::span<rte_mbuf*> unsent = mbufs;
      ASSERT_TRUE(eventually([&] {
        unsent = unsent.subspan(
            watch([&] { return rte_eth_tx_burst(sender->id(), 0, unsent.data(), unsent.size()); }));
        for (std::uint16_t queue = 0; queue < queues; ++queue) {
          std::array<rte_mbuf*, 32> arrived{};
          rte_pktmbuf_free_bulk(arrived.data(), watch([&] {
                                  return rte_eth_rx_burst(receiver->id(), queue, arrived.data(),
                                                          arrived.size());
                                }));
        }
        return unsent.empty() && receiver->stats().ipackets >= wanted;
      })) << sender->describe()
          << receiver->describe();
    };
    const bool observed = run_observed([&] {
#ifdef __SANITIZE_ADDRESS__
      // The sanitizer maps memory when a thread first uses a library's thread-local variables.
      exchange(0);
      system_calls = 0;
#endif
      for (std::uint32_t round = 0; round < 200 && !HasFailure(); ++round) exchange(round);
    });
    if (!observed) GTEST_SKIP() << kNoSeccomp;
    EXPECT_EQ(locks, 0);
    EXPECT_EQ(allocations, 0);
    EXPECT_EQ(system_calls, 0);
    TearDown();
  }
}

}  // namespace
}  // namespace ibpmd::test

int main(int argc, char** argv) { return ibpmd::test::run_tests(argc, argv); }
