// The address handles, steering tables and memory keys that sends refer to, made and destroyed
// while bursts run.
#pragma once

#include <deque>
#include <functional>
#include <map>

#include "hca/command_thread.hpp"
#include "port_state.hpp"

namespace ibpmd::driver {

// What to add to the deadline of a command that pins so much memory.
[[nodiscard]] Duration time_to_pin(std::size_t bytes);

// Made with shared_ptr: it ends with its data path, and commands under way then find it gone.
class SendResources : public std::enable_shared_from_this<SendResources> {
 public:
  using Acquired = std::function<void(Result<ipoib::AddressHandle>)>;

  SendResources(PortState& port, CommandThread& commands, bool compact_av)
      : port_{port}, commands_{commands}, for_bursts_{share<ForBursts>(compact_av)} {}

  // What bursts read.
  [[nodiscard]] hca::Addresses& addresses() noexcept { return addresses_; }
  [[nodiscard]] const SteeringTable& steering() const noexcept { return steering_; }
  [[nodiscard]] RegionTable& regions() noexcept { return regions_; }

  // Gives one reference to the handle for a path: at once if there is one, else after a command.
  void acquire(const Path& path, Acquired done);
  void release(ipoib::AddressHandle handle);
  [[nodiscard]] ipoib::Route route(ipoib::AddressHandle handle, Qpn qpn) const noexcept {
    return addresses_.route(static_cast<std::uint32_t>(handle), qpn);
  }
  // To its first QP alone, if there is no room for another peer, or for another key and table.
  [[nodiscard]] ipoib::Route route(ipoib::AddressHandle handle,
                                   const std::shared_ptr<const ipoib::Steering>& steering);

  // For the watchdog. Nothing until there is a handle, which the first call asks for.
  [[nodiscard]] std::optional<ipoib::Route> route_to_self(const hca::PortStatus& port, Qpn qpn);

  // Registers memory that a send has missed, and destroys what no send can still be using.
  void poll(Instant now);

 private:
  // All that an address handle is made from.
  using Key =
      std::tuple<Lid, std::uint8_t, std::uint8_t, std::uint8_t, std::uint8_t, std::uint32_t, Gid>;
  struct Handle {
    std::multimap<Key, std::uint32_t>::iterator entry;
    std::uint32_t references = 0;
  };
  struct SteeredPeer {
    std::shared_ptr<const ipoib::Steering> steering;
    std::shared_ptr<const Rss> rss;
    SharedVector<Qpn> qpns;
  };
  struct ForBursts {
    explicit ForBursts(bool compact_av) : addresses{compact_av} {}
    hca::Addresses addresses;
    RegionTable regions;
    SteeringTable steering;
  };
  enum class Kind : std::uint8_t { kHandle, kRegion, kSteeredPeer };
  struct Retired {
    Instant when;
    Kind kind;
    std::uint32_t index;
  };

  [[nodiscard]] std::shared_ptr<const Rss> rss_of(const ipoib::Steering& steering);
  void retire_unused_steering(Instant now);
  void register_missed_memory();
  void destroy_retired(Instant now);
  void destroy(const Retired& retired);

  PortState& port_;
  CommandThread& commands_;
  const Shared<ForBursts> for_bursts_;
  hca::Addresses& addresses_ = for_bursts_->addresses;
  RegionTable& regions_ = for_bursts_->regions;
  std::optional<ipoib::AddressHandle> own_address_;
  Lid own_lid_{};
  std::multimap<Key, std::uint32_t> by_path_;
  std::vector<Handle> handles_;
  std::vector<std::uint32_t> free_indices_;
  std::uint32_t regions_generation_ = 0;

  SteeringTable& steering_ = for_bursts_->steering;
  std::vector<SteeredPeer> steered_;  // By number.
  std::vector<std::uint32_t> free_numbers_;
  std::map<const ipoib::Steering*, std::uint32_t> numbers_;
  std::map<Rss::Settings, std::weak_ptr<const Rss>> hashers_;  // Peers that spread alike share one.
  Instant next_steering_sweep_{};

  std::deque<Retired> retired_;
  // What was retired before this may go, once the queues in the mask have been seen to leave a
  // burst.
  Instant grace_covers_{};
  std::uint64_t queues_in_grace_ = 0;
};

}  // namespace ibpmd::driver
