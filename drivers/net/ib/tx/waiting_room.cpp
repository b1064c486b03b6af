#include "tx/waiting_room.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>

namespace ibpmd::driver {

WaitingRoom::WaitingRoom(Counters& counters) noexcept : counters_{counters} {
  std::iota(next_cell_.begin(), next_cell_.end(), 1);
  for (Destination& destination : destinations_) destination.AgeLink::move_before(vacant_);
}

std::size_t WaitingRoom::bucket_of(std::uint64_t key) noexcept {
  return ipoib::hash_words(0, key) % kDestinations;
}

WaitingRoom::Destination* WaitingRoom::find(std::uint64_t key) const noexcept {
  Destination* found = buckets_[bucket_of(key)];
  while (found != nullptr && found->key_ != key) found = found->next_in_bucket_;
  return found;
}

bool WaitingRoom::is_hopeless(const Destination& destination, Duration now) noexcept {
  return !destination.heard_ &&
         (destination.failure_ || now - destination.silent_since_ >= kLongestSilence);
}

bool WaitingRoom::has_hope(Duration now) const noexcept {
  return !empty() && std::ranges::any_of(destinations_, [now](const Destination& destination) {
    return !destination.empty() && !is_hopeless(destination, now);
  });
}

WaitingRoom::Admission WaitingRoom::admit(const Request& request, Duration now) noexcept {
  Destination* const destination = find_or_add(request, now);
  if (destination == nullptr ||
      !make_room(*destination, request.frames * cells_for(request.longest), now)) {
    return refuse(request, destination, now);
  }
  if (request.key == refused_key_) charge_push_back(now);
  return {Admission::Verdict::kHold, destination};
}

WaitingRoom::Destination* WaitingRoom::find_or_add(const Request& request, Duration now) noexcept {
  Destination* destination = find(request.key);
  if (destination != nullptr && destination->empty() && now - destination->last_used_ > kMemory) {
    forget(*std::exchange(destination, nullptr));
  }
  if (destination == nullptr) {
    if (!vacant_.is_linked()) {
      Destination* victim = find_victim(nullptr, 0, may_push_back(now), now);
      if (victim == nullptr) return nullptr;
      counters_.drop_outbound(ipoib::Drop::backlog_full, truncate(*victim, 0));
    }
    destination = static_cast<Destination*>(vacant_.next);
    forget(*destination);
    destination->key_ = request.key;
    destination->next_in_bucket_ = std::exchange(buckets_[bucket_of(request.key)], destination);
    destination->silent_since_ = now;
  }
  destination->last_used_ = now;
  if (request.heard) {
    destination->heard_ = true;
    destination->failure_.reset();
  }
  if (destination->empty()) {
    destination->AgeLink::move_before(vacant_);
  } else if (request.heard) {
    destination->AgeLink::unlink();
  }
  return destination;
}

// For one that is empty.
void WaitingRoom::forget(Destination& destination) noexcept {
  Destination** link = &buckets_[bucket_of(destination.key_)];
  while (*link != nullptr && *link != &destination) link = &(*link)->next_in_bucket_;
  if (*link != nullptr) *link = destination.next_in_bucket_;
  destination.fruitless_answers_ = 0;
  destination.asked_ = destination.heard_ = false;
  destination.failure_.reset();
  destination.AgeLink::move_before(*vacant_.next);
}

bool WaitingRoom::make_room(const Destination& destination, unsigned cells, Duration now) noexcept {
  const unsigned more_own =
      std::min(cells, kOwnCells - std::min<unsigned>(destination.cells_, kOwnCells));
  for (;;) {
    const bool lacks_own = own_cells_ + more_own > kCells / 2;
    if (!lacks_own && excess_cells_ + cells - more_own <= kCells / 2) return true;
    // Waiting costs nobody a frame, so that comes first.
    const bool hopeless = is_hopeless(destination, now);
    if (hopeless && !lacks_own) return false;
    const bool only_hopeless = hopeless || may_push_back(now);
    const unsigned kept = lacks_own ? 0 : kOwnCells;
    Destination* const victim = find_victim(&destination, kept, only_hopeless, now);
    if (victim == nullptr) return false;
    counters_.drop_outbound(victim->failure_.value_or(ipoib::Drop::backlog_full),
                            truncate(*victim, kept));
  }
}

// The longest silent that holds more than `kept_cells`, if it has been silent longer than the
// asker.
WaitingRoom::Destination* WaitingRoom::find_victim(const Destination* asker, unsigned kept_cells,
                                                   bool only_hopeless, Duration now) noexcept {
  for (AgeLink* link = silent_.next; link != &silent_; link = link->next) {
    auto* const candidate = static_cast<Destination*>(link);
    if (candidate == asker || (only_hopeless && !is_hopeless(*candidate, now))) break;
    if (candidate->cells_ > kept_cells) return candidate;
  }
  return nullptr;
}

WaitingRoom::Admission WaitingRoom::refuse(const Request& request, const Destination* destination,
                                           Duration now) noexcept {
  if ((destination == nullptr || !is_hopeless(*destination, now)) && may_push_back(now)) {
    charge_push_back(now);
    last_refusal_ = now;
    refused_key_ = request.key;
    return {Admission::Verdict::kPushBack};
  }
  last_refusal_.reset();
  const auto failure = destination != nullptr ? destination->failure_ : std::nullopt;
  counters_.drop_outbound(failure.value_or(ipoib::Drop::backlog_full), request.frames);
  return {Admission::Verdict::kDropped};
}

// For the time since the last refusal, once.
void WaitingRoom::charge_push_back(Duration now) noexcept {
  // An application that comes back only much later was not waiting for us.
  constexpr Duration kLongestRetry = std::chrono::milliseconds{100};
  const Duration since = std::exchange(last_refusal_, std::nullopt).value_or(now);
  spent_[second_ % spent_.size()] += std::min(now - since, kLongestRetry);
}

bool WaitingRoom::may_push_back(Duration now) noexcept {
  const std::int64_t second = std::chrono::floor<std::chrono::seconds>(now).count();
  second_ = std::max(second_, second - std::ssize(spent_));
  while (second_ < second) spent_[++second_ % spent_.size()] = {};
  return std::reduce(spent_.begin(), spent_.end()) < kPushBackBudget;
}

void WaitingRoom::push(Destination& destination, ByteView frame, Duration now) noexcept {
  if (destination.empty()) {
    if (destination.heard_) {
      destination.AgeLink::unlink();
    } else {
      destination.AgeLink::move_before(is_hopeless(destination, now) ? *silent_.next : silent_);
    }
    if (!destination.asked_) destination.DueLink::move_before(due_);
  }
  (destination.empty() ? destination.first_ : next_cell_[destination.last_]) = free_;
  lengths_[free_] = static_cast<std::uint16_t>(frame.size());
  for (std::size_t offset = 0; offset < frame.size(); offset += kCellSize) {
    destination.last_ = std::exchange(free_, next_cell_[free_]);
    std::memcpy(cells_[destination.last_].data(), &frame[offset],
                std::min<std::size_t>(kCellSize, frame.size() - offset));
  }
  set_cells(destination, destination.cells_ + cells_for(frame.size()));
  ++frames_;
}

void WaitingRoom::read(const Destination& destination, std::uint32_t offset,
                       ByteSpan out) const noexcept {
  for (std::uint16_t cell = destination.first_; !out.empty(); cell = next_cell_[cell], offset = 0) {
    const std::size_t size = std::min<std::size_t>(kCellSize - offset, out.size());
    std::memcpy(out.data(), &cells_[cell][offset], size);
    out = out.subspan(size);
  }
}

void WaitingRoom::pop(Destination& destination) noexcept {
  const unsigned cells = cells_for(length_of(destination));
  free_cells(destination.first_, cells);
  set_cells(destination, destination.cells_ - cells);
  --frames_;
  last_refusal_.reset();
  if (destination.empty() && !destination.is_relayed()) forget(destination);
}

// Keeps the oldest frames that fit `kept_cells`, and returns how many others there were.
unsigned WaitingRoom::truncate(Destination& destination, unsigned kept_cells) noexcept {
  unsigned kept = 0;
  std::uint16_t cell = destination.first_;
  while (kept != destination.cells_ && kept + cells_for(lengths_[cell]) <= kept_cells) {
    for (unsigned left = cells_for(lengths_[cell]); left != 0; --left, ++kept) {
      destination.last_ = std::exchange(cell, next_cell_[cell]);
    }
  }
  unsigned frames = 0;
  for (unsigned left = destination.cells_ - kept; left != 0; ++frames) {
    const unsigned cells = cells_for(lengths_[cell]);
    free_cells(cell, cells);
    left -= cells;
  }
  set_cells(destination, kept);
  frames_ -= frames;
  return frames;
}

// Leaves `first` at the cell after them.
void WaitingRoom::free_cells(std::uint16_t& first, unsigned count) noexcept {
  for (; count != 0; --count) {
    const std::uint16_t cell = std::exchange(first, next_cell_[first]);
    next_cell_[cell] = std::exchange(free_, cell);
  }
}

void WaitingRoom::set_cells(Destination& destination, unsigned cells) noexcept {
  const unsigned before = std::exchange(destination.cells_, cells);
  const unsigned more_own = std::min(cells, kOwnCells) - std::min(before, kOwnCells);
  own_cells_ += more_own;
  excess_cells_ += cells - before - more_own;
  if (cells != 0) return;
  destination.DueLink::unlink();
  destination.AgeLink::move_before(vacant_);
}

WaitingRoom::Destination* WaitingRoom::first_due() const noexcept {
  return due_.is_linked() ? static_cast<Destination*>(due_.next) : nullptr;
}

void WaitingRoom::on_asked(Destination& destination) noexcept {
  destination.asked_ = true;
  destination.DueLink::unlink();
}

void WaitingRoom::on_answer(std::uint64_t key, std::optional<ipoib::Drop> refusal) noexcept {
  Destination* const destination = find(key);
  if (destination == nullptr || !std::exchange(destination->asked_, false)) return;
  if (refusal) {
    destination->failure_ = refusal;
    destination->heard_ = false;
    destination->fruitless_answers_ = 0;
    counters_.drop_outbound(*refusal, truncate(*destination, 0));
  } else if (destination->empty()) {
    forget(*destination);
  } else {
    ++destination->fruitless_answers_;
    destination->DueLink::move_before(due_);
  }
}

void WaitingRoom::ask_again() noexcept {
  for (Destination& destination : destinations_) {
    destination.asked_ = false;
    destination.fruitless_answers_ = 0;
    if (!destination.empty()) destination.DueLink::move_before(due_);
  }
}

unsigned WaitingRoom::clear() noexcept {
  unsigned frames = 0;
  for (Destination& destination : destinations_) {
    frames += truncate(destination, 0);
    forget(destination);
  }
  last_refusal_.reset();
  spent_ = {};
  return frames;
}

}  // namespace ibpmd::driver
