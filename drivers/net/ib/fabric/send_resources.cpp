#include "fabric/send_resources.hpp"

#include "log.hpp"

namespace ibpmd::driver {
namespace {

// Lets the adapter finish the sends that were posted. Far longer than a switch holds a packet.
constexpr std::chrono::seconds kRetirement{1};

// As Linux has it: within a subnet the SA gives a hop limit of 0.
bool needs_grh(const Path& path) { return path.hop_limit > 0 || is_multicast(path.dlid); }

// For fork(), libibverbs rounds a region to the size of its pages, once when it is registered and
// once when it is released. By then the hugepages may be gone, and the two must still agree.
Extent whole_pages_of(const Extent& extent) {
  const rte_memseg_list* list = rte_mem_virt2memseg_list(reinterpret_cast<void*>(extent.start));
  if (list == nullptr) return extent;
  const std::uintptr_t start = RTE_ALIGN_FLOOR(extent.start, list->page_sz);
  return {start, RTE_ALIGN_CEIL(extent.start + extent.size, list->page_sz) - start};
}

}  // namespace

Duration time_to_pin(std::size_t bytes) {
  constexpr std::size_t kBytesPerMillisecond = 128 * 1024;
  return std::chrono::milliseconds{bytes / kBytesPerMillisecond};
}

void SendResources::acquire(const Path& path, Acquired done) {
  const Key key{path.dlid,      path.sl,         path.rate, path.traffic_class,
                path.hop_limit, path.flow_label, path.dgid};
  if (const auto known = by_path_.find(key); known != by_path_.end()) {
    ++handles_[known->second].references;
    return done(ipoib::AddressHandle{known->second});
  }
  if (free_indices_.empty()) {
    if (handles_.size() == hca::Addresses::kCapacity) {
      return done(Error{ENOSPC, "there is no room for another address handle"});
    }
    free_indices_.push_back(handles_.size());
    handles_.emplace_back();
  }
  const std::uint32_t index = free_indices_.back();
  free_indices_.pop_back();
  commands_.run(
      "creating an address handle",
      [=](hca::Adapter& adapter) { return adapter.add_address(index, path, needs_grh(path)); },
      [alive = weak_from_this(), key, index,
       done = std::move(done)](Result<hca::AddressView> view) {
        const auto self = alive.lock();
        if (!self) return;
        if (!view) {
          self->free_indices_.push_back(index);
          return done(view.error());
        }
        self->addresses_.set(index, *view);
        self->handles_[index] = {self->by_path_.emplace(key, index), 1};
        done(ipoib::AddressHandle{index});
      });
}

void SendResources::release(ipoib::AddressHandle handle) {
  const auto index = static_cast<std::uint32_t>(handle);
  if (--handles_[index].references != 0) return;
  by_path_.erase(handles_[index].entry);
  retired_.push_back({Clock::now(), Kind::kHandle, index});
}

ipoib::Route SendResources::route(ipoib::AddressHandle handle,
                                  const std::shared_ptr<const ipoib::Steering>& steering) {
  auto known = numbers_.find(steering.get());
  if (known == numbers_.end()) {
    std::shared_ptr<const Rss> rss = rss_of(*steering);
    if (!rss || (free_numbers_.empty() && steered_.size() == SteeringTable::kCapacity)) {
      return route(handle, steering->qpns.front());
    }
    SharedVector<Qpn> qpns = shared_copy(steering->qpns);
    if (free_numbers_.empty()) {
      steered_.emplace_back();
      free_numbers_.push_back(steered_.size() - 1);
    }
    known = numbers_.emplace(steering.get(), free_numbers_.back()).first;
    free_numbers_.pop_back();
    steering_.set(known->second, *rss, qpns.data());
    steered_[known->second] = {steering, std::move(rss), std::move(qpns)};
  }
  return addresses_.steered_route(static_cast<std::uint32_t>(handle), known->second);
}

std::shared_ptr<const Rss> SendResources::rss_of(const ipoib::Steering& steering) {
  constexpr std::size_t kMostHashers = 128;  // Of 38 KiB each.
  const Rss::Settings settings{steering.key, steering.hash_types, steering.table()};
  if (hashers_.size() >= kMostHashers && !hashers_.contains(settings)) {
    std::erase_if(hashers_, [](const auto& entry) { return entry.second.expired(); });
    if (hashers_.size() >= kMostHashers) return nullptr;
  }
  std::weak_ptr<const Rss>& shared = hashers_[settings];
  std::shared_ptr<const Rss> rss = shared.lock();
  if (!rss) shared = rss = share<Rss>(settings);
  return rss;
}

void SendResources::retire_unused_steering(Instant now) {
  if (now < next_steering_sweep_) return;
  next_steering_sweep_ = now + kRetirement;
  std::erase_if(numbers_, [&](const auto& entry) {
    if (steered_[entry.second].steering.use_count() != 1) return false;
    retired_.push_back({now, Kind::kSteeredPeer, entry.second});
    return true;
  });
}

std::optional<ipoib::Route> SendResources::route_to_self(const hca::PortStatus& port, Qpn qpn) {
  const auto replace_with = [this](std::optional<ipoib::AddressHandle> handle) {
    if (const auto old = std::exchange(own_address_, handle)) release(*old);
  };
  if (std::exchange(own_lid_, port.lid) != port.lid) {
    replace_with(std::nullopt);
    acquire({.dgid = port.gid, .dlid = port.lid},
            [this, replace_with](const Result<ipoib::AddressHandle>& handle) {
              if (handle) return replace_with(*handle);
              own_lid_ = {};
            });
  }
  return own_address_ ? std::optional{route(*own_address_, qpn)} : std::nullopt;
}

void SendResources::poll(Instant now) {
  register_missed_memory();
  const std::uint32_t generation = regions_.generation();
  if (std::exchange(regions_generation_, generation) != generation) {
    for (const std::uint32_t slot : regions_.take_forgotten()) {
      retired_.push_back({now, Kind::kRegion, slot});
    }
  }
  retire_unused_steering(now);
  destroy_retired(now);
}

void SendResources::register_missed_memory() {
  const auto reservation = regions_.reserve_missed();
  if (!reservation) return;
  const std::uint32_t slot = reservation->slot;
  const Extent extent = whole_pages_of(reservation->extent);
  commands_.run(
      "registering memory", [=](hca::Adapter& adapter) { return adapter.add_region(slot, extent); },
      [alive = weak_from_this(), slot](Result<std::uint32_t> lkey) {
        const auto self = alive.lock();
        if (!self) return;
        if (!lkey) {
          log(Level::kWarning, self->port_.name, "packets are copied: {}", lkey.error().message);
        }
        self->regions_.publish(slot, lkey ? std::optional{*lkey} : std::nullopt);
        --self->regions_generation_;  // The memory may have gone meanwhile, so look again.
      },
      time_to_pin(extent.size));
}

void SendResources::destroy_retired(Instant now) {
  if (retired_.empty()) return;
  if (retired_.front().when > grace_covers_) {
    if (retired_.front().when > now - kRetirement) return;
    grace_covers_ = now - kRetirement;
    queues_in_grace_ = set_of_first(port_.run.tx_queues);
  }
  // A thread that was preempted in a burst can hold a route for any length of time.
  for (unsigned index = 0; index < port_.run.tx_queues; ++index) {
    if (port_.queues.tx[index]->gate.is_empty()) queues_in_grace_ &= ~set_of_one(index);
  }
  while (queues_in_grace_ == 0 && !retired_.empty() && retired_.front().when <= grace_covers_) {
    destroy(retired_.front());
    retired_.pop_front();
  }
}

// Commands run in order, so the index can be given out again at once.
void SendResources::destroy(const Retired& retired) {
  const std::uint32_t index = retired.index;
  if (retired.kind == Kind::kSteeredPeer) {
    free_numbers_.push_back(index);
    steered_[index] = {};
  } else if (retired.kind == Kind::kRegion) {
    commands_.run("deregistering memory",
                  [=](hca::Adapter& adapter) { adapter.remove_region(index); });
    regions_.release(index);
  } else {
    commands_.run("destroying an address handle",
                  [=](hca::Adapter& adapter) { adapter.remove_address(index); });
    free_indices_.push_back(index);
  }
}

}  // namespace ibpmd::driver
