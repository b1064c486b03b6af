#include "multiprocess/primary.hpp"

#include <map>
#include <mutex>
#include <thread>

#include "log.hpp"

namespace ibpmd::driver::multiprocess {
namespace {

// EAL's channel has one thread. It must not wait for a port's control lock, whose holder may be
// allocating hugepages, and so waiting for that thread.
struct Directory {
  struct Offered {
    int alarm;
    int device;
    std::optional<Tether> lease{};
  };

  void forget_returned_leases() noexcept {
    std::erase_if(ended_leases, [](const auto& entry) { return is_cut(entry.second); });
  }

  std::mutex mutex;
  std::map<std::uint16_t, Offered> offers;
  std::multimap<std::uint16_t, Fd> ended_leases;  // By port, until every holder has let go.
  std::map<Process, Fd> alive;
  Process newest = Process::kPrimary;
  std::uint64_t deaths = 0;
};

Directory& directory() {
  static auto& instance = *new Directory;  // EAL's thread outlives exit()'s destructors.
  return instance;
}

// With the directory's lock.
rte_mp_msg reply_to(Message message, Fd& received) {
  Directory& known = directory();
  if (message.kind == Message::Kind::kIntroduce) {
    if (!received) fail(EMFILE, "a secondary process's descriptor has not arrived");
    message.process = known.newest = Process{raw(known.newest) + 1};
    known.alive.emplace(message.process, std::move(received));
    return message.with({});
  }
  const auto found = known.offers.find(message.port_id);
  if (found == known.offers.end()) fail(ENODEV, "a secondary process wants a port that is down");
  auto& [alarm, device, lease] = found->second;
  if (!lease) {
    known.forget_returned_leases();
    lease.emplace();
  }
  return message.with({alarm, device, lease->other.get()});
}

int on_request(const rte_mp_msg* request, const void* peer) noexcept {
  Fd received = request->num_fds > 0 ? adopt(request->fds[0]) : Fd{};
  Message message = Message::in(*request);
  const std::lock_guard lock{directory().mutex};
  rte_mp_msg reply{};
  try {
    reply = reply_to(message, received);
  } catch (...) {
    const Error error = current_error();
    log(Level::kError, "net_ib", "{}", error.message);
    message.error = error.code;
    reply = message.with({});
  }
  return rte_mp_reply(&reply, static_cast<const char*>(peer));
}

}  // namespace

void answer_secondaries() {
  (void)directory();
  // ENOTSUP: EAL was told that there will be none.
  if (rte_mp_action_register(kAction.data(), on_request) != 0 && rte_errno != EEXIST &&
      rte_errno != ENOTSUP) {
    fail(rte_errno, "cannot listen for secondary processes: {}", errno_text(rte_errno));
  }
}

Offer::Offer(std::uint16_t port_id, int alarm, int device) : port_id_{port_id} {
  const std::lock_guard lock{directory().mutex};
  directory().offers.insert_or_assign(port_id, Directory::Offered{alarm, device});
}

Offer::~Offer() {
  const std::lock_guard lock{directory().mutex};
  auto offer = directory().offers.extract(port_id_);
  std::optional<Tether>& lease = offer.mapped().lease;
  if (!lease) return;
  shutdown(lease->own.get(), SHUT_WR);
  try {
    directory().ended_leases.emplace(port_id_, std::move(lease->own));
  } catch (const std::bad_alloc&) {
    return;
  }
}

void wait_until_let_go(std::uint16_t port_id) noexcept {
  constexpr unsigned kLooksInASecond = 100;
  for (unsigned looks = 0;; std::this_thread::sleep_for(std::chrono::milliseconds{10})) {
    const std::lock_guard lock{directory().mutex};
    directory().forget_returned_leases();
    if (!directory().ended_leases.contains(port_id)) return;
    if (++looks == kLooksInASecond) {
      log(Level::kWarning, "net_ib",
          "port {} cannot close its device while a secondary process holds it: resume or end the "
          "one that is stopped",
          port_id);
    }
  }
}

Census take_census() noexcept {
  Directory& known = directory();
  const std::lock_guard lock{known.mutex};
  known.deaths +=
      std::erase_if(known.alive, [](const auto& entry) { return is_cut(entry.second); });
  return {known.alive.size(), known.deaths};
}

bool is_dead(Process process) noexcept {
  if (process <= Process::kPrimary) return false;
  const std::lock_guard lock{directory().mutex};
  return !directory().alive.contains(process);
}

}  // namespace ibpmd::driver::multiprocess
