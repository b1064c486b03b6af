// What the ports of one process share. Each Interface may run on a thread of its own.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

#include "ibpmd/base/pages.hpp"
#include "ibpmd/ipoib/wire/address.hpp"

namespace ibpmd::ipoib {

class Partition;

// A process has one. It need not outlive the interfaces that were made with it.
class Registry {
 public:
  using Hash = std::uint64_t (*)(const IpAddress&) noexcept;

  // All that the fast path reads goes in `pages`, which must give zeros. IPv6 neighbours get their
  // MACs from `hash`. Null means hash_of(), whose address holds in this process alone.
  explicit Registry(std::pmr::memory_resource& pages = fresh_pages(), Hash hash = nullptr);

  [[nodiscard]] std::pmr::memory_resource& pages() const noexcept { return pages_; }
  [[nodiscard]] std::shared_ptr<Partition> partition(PKey pkey);

 private:
  friend class Partition;
  struct Shared {
    std::mutex mutex;  // Guards every partition too. Nothing blocks while holding it.
    std::map<std::uint16_t, std::weak_ptr<Partition>> partitions;
  };

  std::shared_ptr<Shared> shared_;
  std::pmr::memory_resource& pages_;
  Hash hash_;
};

}  // namespace ibpmd::ipoib
