#include "rx/rss.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "ipv6_payload.hpp"

namespace ibpmd::driver {
namespace {

// The key of Microsoft's RSS specification, which most NICs start with.
constexpr std::array<std::uint8_t, Rss::kKeySize> kDefaultRssKey = {
    0x6d, 0x5a, 0x56, 0xda, 0x25, 0x5b, 0x0e, 0xc2, 0x41, 0x67, 0x25, 0x3d, 0x43, 0xa3,
    0x8f, 0xb0, 0xd0, 0xca, 0x2b, 0xcb, 0xae, 0x7b, 0x30, 0xb4, 0x77, 0xcb, 0x2d, 0xa3,
    0x80, 0x30, 0xf2, 0x0c, 0x6a, 0x42, 0xb7, 0x3b, 0xbe, 0xac, 0x01, 0xfa};

// The RSS types of one IP version.
struct RssFamily {
  std::uint64_t any, fragment, tcp, udp, sctp, other;
};
constexpr RssFamily kRssIpv4{.any = RTE_ETH_RSS_IPV4,
                             .fragment = RTE_ETH_RSS_FRAG_IPV4,
                             .tcp = RTE_ETH_RSS_NONFRAG_IPV4_TCP,
                             .udp = RTE_ETH_RSS_NONFRAG_IPV4_UDP,
                             .sctp = RTE_ETH_RSS_NONFRAG_IPV4_SCTP,
                             .other = RTE_ETH_RSS_NONFRAG_IPV4_OTHER};
constexpr RssFamily kRssIpv6{.any = RTE_ETH_RSS_IPV6 | RTE_ETH_RSS_IPV6_EX,
                             .fragment = RTE_ETH_RSS_FRAG_IPV6,
                             .tcp = RTE_ETH_RSS_NONFRAG_IPV6_TCP | RTE_ETH_RSS_IPV6_TCP_EX,
                             .udp = RTE_ETH_RSS_NONFRAG_IPV6_UDP | RTE_ETH_RSS_IPV6_UDP_EX,
                             .sctp = RTE_ETH_RSS_NONFRAG_IPV6_SCTP,
                             .other = RTE_ETH_RSS_NONFRAG_IPV6_OTHER};

// Calls `visit` with each bit of Settings::hash_types, and the RSS types that it stands for.
void for_each_hash_type(const auto& visit) {
  for (const bool ipv6 : {false, true}) {
    const RssFamily& family = ipv6 ? kRssIpv6 : kRssIpv4;
    std::uint16_t bit = ipv6 ? 0x100 : 1;
    for (const std::uint64_t types :
         {family.any, family.fragment, family.tcp, family.udp, family.sctp, family.other}) {
      visit(std::exchange(bit, bit << 1), types);
    }
  }
}

Status check_reta_size(std::uint16_t size) {
  if (size == Rss::kRetaSize) return {};
  return Error{EINVAL, fmt::format("the RSS table has {} entries, not {}: use reta_size from "
                                   "rte_eth_dev_info_get",
                                   Rss::kRetaSize, size)};
}

// Calls visit(index, queue) for each entry that the masks select.
void for_selected_reta_entries(auto* groups, auto visit) {
  for (unsigned index = 0; index < Rss::kRetaSize; ++index) {
    auto& group = groups[index / RTE_ETH_RETA_GROUP_SIZE];
    const unsigned bit = index % RTE_ETH_RETA_GROUP_SIZE;
    if ((group.mask >> bit & 1) != 0) visit(index, group.reta[bit]);
  }
}

}  // namespace

Rss::Rss(Toeplitz::Method method) noexcept : toeplitz_{method} { set_key(kDefaultRssKey.data()); }

Rss::Rss(const Settings& settings) noexcept {
  std::uint64_t all_types = 0;
  for_each_hash_type([&](std::uint16_t bit, std::uint64_t types) {
    if ((settings.hash_types & bit) != 0) all_types |= types;
  });
  set_types(all_types);
  set_key(settings.key.data());
  std::copy(settings.table.begin(), settings.table.end(), reta_.begin());
}

Rss::Settings Rss::settings() const noexcept {
  Settings settings{key_, 0, {}};
  for_each_hash_type([&](std::uint16_t bit, std::uint64_t types) {
    if ((types_.load(std::memory_order_relaxed) & types) != 0) settings.hash_types |= bit;
  });
  std::ranges::copy(reta_, settings.table.begin());
  return settings;
}

Status Rss::configure(const rte_eth_rss_conf& conf, unsigned queues) {
  if (queues > UINT8_MAX + 1) {
    return Error{EINVAL, fmt::format("RSS cannot spread over {} queues", queues)};
  }
  if (Status updated = update(conf); !updated) return updated;
  if (conf.rss_key == nullptr) set_key(kDefaultRssKey.data());
  queues_ = std::max(queues, 1U);
  for (unsigned index = 0; index < kRetaSize; ++index) {
    reta_[index].store(index % queues_, std::memory_order_relaxed);
  }
  return {};
}

Status Rss::update(const rte_eth_rss_conf& conf) {
  if (const std::uint64_t unknown = conf.rss_hf & ~kHashTypes) {
    return Error{EINVAL, fmt::format("RSS types {:#x} are not supported: choose among {:#x}",
                                     unknown, kHashTypes)};
  }
  if (conf.rss_key != nullptr) {
    // Programs older than the length field leave it 0, and mean 40 bytes.
    if (conf.rss_key_len != kKeySize && conf.rss_key_len != 0) {
      return Error{EINVAL,
                   fmt::format("an RSS key has {} bytes, not {}", kKeySize, conf.rss_key_len)};
    }
    set_key(conf.rss_key);
  }
  set_types(conf.rss_hf);
  return {};
}

void Rss::query(rte_eth_rss_conf& conf) const {
  if (conf.rss_key != nullptr) {
    const std::uint8_t room = conf.rss_key_len == 0 ? kKeySize : conf.rss_key_len;
    std::copy_n(key_.begin(), std::min(room, kKeySize), conf.rss_key);
  }
  conf.rss_key_len = kKeySize;
  conf.rss_hf = types_.load(std::memory_order_relaxed);
}

Status Rss::update_reta(const rte_eth_rss_reta_entry64* groups, std::uint16_t size) {
  if (Status checked = check_reta_size(size); !checked) return checked;
  std::uint16_t highest = 0;
  for_selected_reta_entries(
      groups, [&](unsigned, std::uint16_t queue) { highest = std::max(highest, queue); });
  if (highest >= queues_) {
    return Error{EINVAL, fmt::format("the RSS table names queue {}, but the port has {} queues",
                                     highest, queues_)};
  }
  for_selected_reta_entries(groups, [&](unsigned index, std::uint16_t queue) {
    reta_[index].store(queue, std::memory_order_relaxed);
  });
  return {};
}

Status Rss::query_reta(rte_eth_rss_reta_entry64* groups, std::uint16_t size) const {
  if (Status checked = check_reta_size(size); !checked) return checked;
  for_selected_reta_entries(groups, [&](unsigned index, std::uint16_t& queue) {
    queue = reta_[index].load(std::memory_order_relaxed);
  });
  return {};
}

Rss::Hash Rss::hash_ipv6(const std::uint8_t* ip, std::uint32_t length) const noexcept {
  if (length < sizeof(rte_ipv6_hdr)) return {};
  const Ipv6Payload payload = find_ipv6_payload(ip, length);
  return hash_fields<32>(ipv6_fields_[payload.protocol].load(std::memory_order_relaxed),
                         ip + offsetof(rte_ipv6_hdr, src_addr), ip, payload.offset, length);
}

void Rss::set_types(std::uint64_t types) noexcept {
  const auto fields_of = [types](const RssFamily& family, unsigned protocol) {
    const auto choose = [&](std::uint64_t type, Fields fields) {
      if ((types & type) != 0) return fields;
      return (types & family.any) != 0 ? Fields::addresses : Fields::none;
    };
    switch (protocol) {
      case IPPROTO_TCP:
        return choose(family.tcp, Fields::addresses_and_ports);
      case IPPROTO_UDP:
        return choose(family.udp, Fields::addresses_and_ports);
      case IPPROTO_SCTP:
        return choose(family.sctp, Fields::addresses_and_ports);
      case IPPROTO_FRAGMENT:
        return choose(family.fragment, Fields::addresses);
      default:
        return choose(family.other, Fields::addresses);
    }
  };
  for (unsigned protocol = 0; protocol < ipv4_fields_.size(); ++protocol) {
    ipv4_fields_[protocol].store(fields_of(kRssIpv4, protocol), std::memory_order_relaxed);
    ipv6_fields_[protocol].store(fields_of(kRssIpv6, protocol), std::memory_order_relaxed);
  }
  types_.store(types, std::memory_order_relaxed);
}

void Rss::set_key(const std::uint8_t* key) noexcept {
  std::copy_n(key, kKeySize, key_.begin());
  toeplitz_.set_key(key_);
}

}  // namespace ibpmd::driver
