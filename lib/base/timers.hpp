// At most one deadline for each key, in order of expiry.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <utility>

#include "ibpmd/base/time.hpp"

namespace ibpmd {

template <class Key>
class Timers {
 public:
  // Replaces the key's earlier deadline, if it had one.
  void set(const Key& key, Instant deadline) {
    cancel(key);
    deadline_of_.emplace(key, deadline);
    in_order_.emplace(deadline, key);
  }

  // The same, unless the key is due sooner already.
  void bring_forward(const Key& key, Instant deadline) {
    const auto found = deadline_of_.find(key);
    if (found == deadline_of_.end() || deadline < found->second) set(key, deadline);
  }

  void cancel(const Key& key) {
    if (const auto node = deadline_of_.extract(key)) in_order_.erase({node.mapped(), key});
  }

  // Removes and returns the key that expired first.
  [[nodiscard]] std::optional<Key> take_expired(Instant now) {
    if (in_order_.empty() || next_deadline() > now) return std::nullopt;
    Key key = in_order_.begin()->second;
    cancel(key);
    return key;
  }

  [[nodiscard]] Instant next_deadline() const noexcept {
    return in_order_.empty() ? kNever : in_order_.begin()->first;
  }

  [[nodiscard]] bool contains(const Key& key) const { return deadline_of_.contains(key); }
  [[nodiscard]] std::size_t size() const noexcept { return in_order_.size(); }

 private:
  std::map<Key, Instant> deadline_of_;
  std::set<std::pair<Instant, Key>> in_order_;
};

}  // namespace ibpmd
