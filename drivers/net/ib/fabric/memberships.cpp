#include "fabric/memberships.hpp"

#include "ibpmd/ipoib/wire/address.hpp"

namespace ibpmd::driver {
namespace {

constexpr std::size_t kLeaveWindow = 16;
// Time enough to ask for every group that is still wanted.
constexpr std::chrono::seconds kRejoinTime{10};

// Every IPoIB user of the port needs these, also those that we cannot see.
bool is_everyones_group(const Gid& mgid) {
  const PKey pkey{load_be<std::uint16_t>(&mgid.bytes[4])};
  return mgid == ipoib::broadcast_mgid(pkey) ||
         mgid == ipoib::mgid_of(ipoib::all_nodes(ipoib::Family::ipv4), pkey) ||
         mgid == ipoib::mgid_of(ipoib::all_nodes(ipoib::Family::ipv6), pkey);
}

}  // namespace

void Memberships::begin_join(const GroupKey& key) {
  Entry& entry = entries_[key];
  if (!std::exchange(entry.wanted, true)) users_.hold(key);
  ++entry.joins;
  due_.cancel(key);
}

bool Memberships::may_join(const GroupKey& key) const {
  const Entry& entry = entries_.at(key);
  return !entry.leaving && (entry.granted || !users_.is_being_left(key));
}

void Memberships::end_join(const GroupKey& key, bool refused) {
  Entry& entry = entries_.at(key);
  --entry.joins;
  entry.granted |= !refused;
  if (!entry.wanted && !due_.contains(key)) schedule(key);
}

void Memberships::give_up(const GroupKey& key) {
  const auto found = entries_.find(key);
  if (found != entries_.end() && std::exchange(found->second.wanted, false)) {
    schedule(key);
  }
}

void Memberships::on_link_up(Instant now) {
  if (std::exchange(state_, State::kLinkUp) != State::kLinkUp) schedule_unwanted(now + kRejoinTime);
}

void Memberships::on_stopped() {
  state_ = State::kStopped;
  schedule_unwanted(Instant{});
}

// A close gets here too, and cannot fail.
void Memberships::schedule(const GroupKey& key, Instant when) noexcept {
  try {
    due_.set(key, when);
  } catch (const std::bad_alloc&) {
    due_.cancel(key);  // It stays until the link comes up or the port stops.
  }
}

void Memberships::schedule_unwanted(Instant when) noexcept {
  for (const auto& [key, entry] : entries_) {
    if (!entry.wanted && !entry.leaving) schedule(key, when);
  }
}

std::vector<GroupKey> Memberships::take_leaves(Instant now) {
  std::vector<GroupKey> leaves;
  // Read once for a batch, and only if it matters.
  std::optional<std::optional<std::set<Gid>>> kernel;
  const auto is_needed_by_others = [&](const GroupKey& key) {
    if (users_.is_held(key)) return true;
    // The kernel does not use JoinState 4.
    if (key.state == ipoib::JoinState::send_only) return false;
    if (is_everyones_group(key.mgid)) return true;
    try {
      if (!kernel) kernel = users_.kernel_groups();
    } catch (const std::bad_alloc&) {
      return true;
    }
    return !*kernel || (*kernel)->contains(key.mgid);
  };
  while (state_ != State::kLinkDown && leaving_ < kLeaveWindow) {
    if (due_.next_deadline() > now) break;
    leaves.reserve(kLeaveWindow);  // So that nothing below can fail halfway.
    const std::optional<GroupKey> key = due_.take_expired(now);
    if (!key) break;
    Entry& entry = entries_.at(*key);
    if (entry.joins != 0 || entry.leaving) continue;  // Their end brings it back.
    // In this order: of two that let go at once, one must find that it is the last, and one that
    // comes later must find that we are leaving.
    users_.begin_leaving(*key);
    users_.let_go(*key);
    if (entry.granted && (leave_ ? *leave_ : !is_needed_by_others(*key))) {
      leaves.push_back(*key);
      entry.leaving = true;
      ++leaving_;
    } else {
      forget(*key);
    }
  }
  return leaves;
}

void Memberships::end_leave(const GroupKey& key, bool answered) {
  Entry& entry = entries_.at(key);
  entry.leaving = false;
  entry.granted = !answered;
  --leaving_;
  users_.end_leaving(key);
  if (entry.wanted) return;
  // A stopped port gives each one try.
  if (state_ == State::kStopped) entry.granted = false;
  schedule(key);
}

void Memberships::forget(const GroupKey& key) {
  users_.end_leaving(key);
  entries_.erase(key);
}

}  // namespace ibpmd::driver
