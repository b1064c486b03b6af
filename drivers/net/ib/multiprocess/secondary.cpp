#include "multiprocess/secondary.hpp"

#include <pthread.h>
#include <rte_alarm.h>
#include <sys/mman.h>

#include "log.hpp"
#include "multiprocess/protocol.hpp"
#include "rx/queue.hpp"
#include "tx/queue.hpp"

namespace ibpmd::driver::multiprocess {
namespace {

using namespace std::chrono_literals;

constexpr timespec kReplyPatience{2, 0};
// Bursts that are refused say why this often, and try again no sooner.
constexpr Duration kRefusalInterval = 2s;
constexpr std::chrono::microseconds kLeaseCheckInterval = 100ms;

// What this process has of a port's data path. Bursts read it without the lock, and only behind a
// gate, where the data path cannot change.
struct Attachment {
  struct Doorbell {
    std::atomic<std::uint64_t> life{0};
    void* page = nullptr;
  };

  std::atomic<std::uint64_t> life{0};  // See Snapshot.
  std::atomic<Instant> refused_until{};
  std::array<Doorbell, kMaxQueues> doorbells;
  Fd alarm;
  Fd device;
  Fd lease;
};

struct Secondary {
  std::mutex mutex;
  Fd sign_of_life;
  std::uint32_t requests = 0;
  bool watches_leases = false;
  std::array<Attachment, RTE_MAX_ETHPORTS> ports;
};

Secondary& self() {
  static auto& instance = *new Secondary;  // Lcores may outlive exit()'s destructors.
  return instance;
}

struct Reply {
  Message message;
  std::array<Fd, Message::kDescriptors> fds;
};

// With the lock.
Reply ask_primary(Message message, std::initializer_list<int> fds = {}) {
  message.serial = ++self().requests;
  rte_mp_msg request = message.with(fds);
  struct rte_mp_reply replies {};
  const int result = rte_mp_request_sync(&request, &replies, &kReplyPatience);
  const std::unique_ptr<rte_mp_msg, void (*)(void*)> packet{replies.msgs, std::free};
  if (result != 0 || replies.nb_received != 1) fail(ETIMEDOUT, "the primary does not answer");
  Reply reply{Message::in(*packet), {}};
  for (int index = 0; index < std::min<int>(packet->num_fds, reply.fds.size()); ++index) {
    reply.fds[index] = adopt(packet->fds[index]);
  }
  if (reply.message.serial != message.serial) fail(ETIMEDOUT, "the primary answers too late");
  if (const int error = reply.message.error) {
    fail(error, "the primary refuses: {}", errno_text(error));
  }
  return reply;
}

// A descriptor or a mapping would keep the kernel from closing the primary's device. If the primary
// has died, a burst may be ringing just now, so each page is replaced and not unmapped.
void let_go(Attachment& port) noexcept {
  for (const Attachment::Doorbell& doorbell : port.doorbells) {
    if (doorbell.page == nullptr) continue;
    (void)mmap(doorbell.page, getpagesize(), PROT_WRITE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS,
               -1, 0);
  }
  port.device = {};
  port.lease = {};
}

void introduce() {
  if (this_process() != Process::kPrimary) return;
  // A child must not keep its parent's queues locked or its devices open, nor use its number.
  [[maybe_unused]] static const int once = pthread_atfork(nullptr, nullptr, [] {
    for (Attachment& port : self().ports) let_go(port);
    self().sign_of_life = {};
    own_process = Process::kPrimary;
  });
  Tether tether;
  const Reply reply = ask_primary({Message::Kind::kIntroduce}, {tether.other.get()});
  self().sign_of_life = std::move(tether.own);
  own_process = reply.message.process;
}

// With the lock. It goes on for as long as any lease is held.
void watch_leases() noexcept {
  const auto check = [](void*) {
    const std::lock_guard lock{self().mutex};
    self().watches_leases = false;
    for (Attachment& port : self().ports) {
      if (port.lease) is_cut(port.lease) ? let_go(port) : watch_leases();
    }
  };
  self().watches_leases =
      self().watches_leases || rte_eal_alarm_set(kLeaseCheckInterval.count(), check, nullptr) == 0;
}

// Behind a gate.
void attach(std::uint16_t port_id, std::uint64_t life, hca::Access access) {
  Attachment& port = self().ports[port_id];
  if (port.life == life) return;
  if (access != hca::Access::kDirect) {
    fail(ENOTSUP,
         "the port is on the verbs path, whose objects belong to the primary. Make all bursts "
         "there, or use an mlx5 adapter with path=direct");
  }
  if (!memory_is_shared()) {
    fail(ENOTSUP,
         "with --legacy-mem the port's rings are in the primary's own memory. Leave that option "
         "out");
  }
  Reply reply = ask_primary({Message::Kind::kAttach, port_id});
  if (!reply.fds.back()) fail(EMFILE, "this process can open no more files: raise `ulimit -n`");
  let_go(port);
  port.alarm = std::move(reply.fds[Message::kAlarm]);
  port.device = std::move(reply.fds[Message::kDevice]);
  port.lease = std::move(reply.fds[Message::kLease]);
  Alarm::set_eventfd_of_secondary(port_id, port.alarm.get());
  port.life = life;
  watch_leases();
}

// Behind its gate.
void map_doorbell(const TxQueue& tx, std::uint64_t life) {
  attach(tx.port_id, life, tx.qp->access());
  Attachment& port = self().ports[tx.port_id];
  if (!port.device) fail(ENODEV, "the primary has ended");
  Attachment::Doorbell& doorbell = port.doorbells[tx.index];
  void* const page = mmap(nullptr, getpagesize(), PROT_WRITE, MAP_SHARED, port.device.get(),
                          tx.qp->doorbell_offset());
  if (page == MAP_FAILED) fail(errno, "cannot map the doorbell page: {}", errno_text(errno));
  if (void* const old = std::exchange(doorbell.page, page)) munmap(old, getpagesize());
  doorbell.life = life;
}

// Once for each life of the data path. A burst has no way to fail, so a failure is logged for as
// long as the application goes on trying.
template <class Work>
[[nodiscard, gnu::cold, gnu::noinline]] bool prepare(std::uint16_t port_id,
                                                     const Work& work) noexcept {
  std::atomic<Instant>& refused_until = self().ports[port_id].refused_until;
  if (Clock::now() < refused_until.load()) return false;
  const std::lock_guard lock{self().mutex};
  if (Clock::now() < refused_until.load()) return false;
  try {
    work();
    return true;
  } catch (...) {
    log(Level::kError, rte_eth_devices[port_id].data->name,
        "this secondary process cannot send or receive: {}", current_error().message);
    refused_until = Clock::now() + kRefusalInterval;
    return false;
  }
}

[[nodiscard]] bool is_introduced(std::uint16_t port_id) noexcept {
  return this_process() != Process::kPrimary || prepare(port_id, introduce);
}

// Runs `work` behind the queue's gate, which has been entered, and leaves.
template <class Work>
int with_own_doorbell(TxQueue& tx, const Work& work) noexcept {
  const Attachment::Doorbell& doorbell = self().ports[tx.port_id].doorbells[tx.index];
  const std::uint64_t life = tx.port.life;
  int result = 0;
  if (doorbell.life == life || prepare(tx.port_id, [&] { map_doorbell(tx, life); })) {
    tx.qp->ring_at(doorbell.page);
    result = work();
    tx.qp->ring_at(nullptr);
  }
  tx.gate.leave_as_secondary();
  return result;
}

[[nodiscard]] bool enter(Gate& gate) noexcept {
  return gate.enter_as_secondary() || gate.enter_when_returned();
}

}  // namespace

std::uint16_t rx_burst(void* queue, rte_mbuf** frames, std::uint16_t room) noexcept {
  auto& rx = *static_cast<RxQueue*>(queue);
  if (rx.gate.is_closed() || !is_introduced(rx.port_id) || !rx.gate.enter_as_secondary()) return 0;
  const std::uint64_t life = rx.port.life;
  const bool attached = self().ports[rx.port_id].life == life ||
                        prepare(rx.port_id, [&] { attach(rx.port_id, life, rx.qp->access()); });
  const std::uint16_t count = attached ? receive_behind_gate(rx, frames, room) : 0;
  rx.gate.leave_as_secondary();
  return count;
}

std::uint16_t tx_burst(void* queue, rte_mbuf** frames, std::uint16_t count) noexcept {
  auto& tx = *static_cast<TxQueue*>(queue);
  if (!is_introduced(tx.port_id)) return 0;
  if (!enter(tx.gate)) return send_without_qp(tx, frames, count);
  return with_own_doorbell(tx, [&] { return send_behind_gate(tx, frames, count); });
}

int tx_done_cleanup(void* queue, std::uint32_t most) noexcept {
  auto& tx = *static_cast<TxQueue*>(queue);
  if (!is_introduced(tx.port_id) || !enter(tx.gate)) return 0;
  return with_own_doorbell(tx, [&] { return tx.clean_up(most == 0 ? UINT32_MAX : most); });
}

}  // namespace ibpmd::driver::multiprocess
