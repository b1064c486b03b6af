#include "flow/table.hpp"

#include <unistd.h>

#include <algorithm>

#include "failure.hpp"
#include "ipv6_payload.hpp"

namespace ibpmd::driver {
namespace {

std::uint32_t signature_of(const std::uint64_t* words, std::size_t count) noexcept {
  std::uint64_t mixed = 0;
  for (const std::uint64_t word : std::span{words, count}) {
    mixed = (std::rotl(mixed, 32) ^ word) * 0x9e37'79b9'7f4a'7c15;
  }
  return (mixed ^ mixed >> 32) * 0x9e37'79b9'7f4a'7c15 >> 32;
}

}  // namespace

[[gnu::noinline]] void FlowKey::read_any(const std::uint8_t* datagram,
                                         std::uint32_t length) noexcept {
  *this = {};
  if (length < ipoib::kIpoibHeaderSize) return;
  ether_type = load<std::uint16_t>(datagram);
  const std::uint8_t* const ip = datagram + ipoib::kIpoibHeaderSize;
  length -= ipoib::kIpoibHeaderSize;
  if (ether_type != RTE_BE16(RTE_ETHER_TYPE_IPV4) || length < sizeof(rte_ipv4_hdr)) {
    return read_ipv6(ip, length);
  }
  protocol = ip[offsetof(rte_ipv4_hdr, next_proto_id)];
  traffic_class = ip[offsetof(rte_ipv4_hdr, type_of_service)];
  hop_limit = ip[offsetof(rte_ipv4_hdr, time_to_live)];
  std::memcpy(addresses.data(), ip + offsetof(rte_ipv4_hdr, src_addr), 8);
  const auto fragment = load_be<std::uint16_t>(ip + offsetof(rte_ipv4_hdr, fragment_offset));
  if ((fragment & (RTE_IPV4_HDR_MF_FLAG | RTE_IPV4_HDR_OFFSET_MASK)) != 0) return;
  read_ports(ip, (ip[0] & RTE_IPV4_HDR_IHL_MASK) * RTE_IPV4_IHL_MULTIPLIER, length);
}

void FlowKey::read_ports(const std::uint8_t* ip, std::uint32_t offset,
                         std::uint32_t length) noexcept {
  const bool tcp = protocol == IPPROTO_TCP && offset + sizeof(rte_tcp_hdr) <= length;
  if (!tcp && (protocol != IPPROTO_UDP || offset + sizeof(rte_udp_hdr) > length)) return;
  has_ports = 1;
  std::memcpy(ports.data(), ip + offset, ports.size());
  if (tcp) tcp_flags = ip[offset + offsetof(rte_tcp_hdr, tcp_flags)];
}

void FlowKey::read_ipv6(const std::uint8_t* ip, std::uint32_t length) noexcept {
  if (ether_type != RTE_BE16(RTE_ETHER_TYPE_IPV6) || length < sizeof(rte_ipv6_hdr)) return;
  const Ipv6Payload payload = find_ipv6_payload(ip, length);
  protocol = payload.protocol;
  traffic_class = load_be<std::uint16_t>(ip) >> 4;
  hop_limit = ip[offsetof(rte_ipv6_hdr, hop_limits)];
  std::memcpy(addresses.data(), ip + offsetof(rte_ipv6_hdr, src_addr), addresses.size());
  read_ports(ip, payload.offset, length);
}

void FlowKey::read_macs(const ipoib::FastPath& fast_path, const std::uint8_t* datagram,
                        std::uint32_t length, const hca::Completion& completion) noexcept {
  constexpr std::uint32_t kEnough = 1024;
  std::array<std::uint8_t, kGrhSize + kEnough> copy;
  length = std::min(length, kEnough);
  std::memcpy(copy.data(), datagram - kGrhSize, kGrhSize + length);
  std::uint8_t* const start = copy.data() + kGrhSize;
  const ipoib::Arrival arrival{completion.slid, completion.has_grh, completion.source};
  if (fast_path.inbound(start, completion.length - kGrhSize, length, arrival).length == 0) return;
  std::memcpy(macs.data(), start - ipoib::kFrameLead, ipoib::kEtherTypeAt);
}

FlowKey::Words FlowTable::Group::pack(const FlowKey& key) const noexcept {
  FlowKey::Words packed{};
  for (std::size_t at = 0; at < words.size(); ++at) packed[at] = key.words()[words[at]];
  return packed;
}

FlowRule* FlowTable::Group::winner(const FlowKey& value) const noexcept {
  FlowRule lowest;
  lowest.value = value;
  const auto found = rules.lower_bound(&lowest);
  return found != rules.end() && (*found)->value.words() == value.words() ? *found : nullptr;
}

// False if the hash has no room. With no rule for the value, it takes the value out.
bool FlowTable::Group::enter(rte_hash& into, const FlowKey& value) const noexcept {
  const FlowKey::Words packed = pack(value);
  const std::uint32_t signature = signature_of(packed.data(), words.size());
  FlowRule* const rule = winner(value);
  return (rule != nullptr ? rte_hash_add_key_with_hash_data(&into, packed.data(), signature, rule)
                          : rte_hash_del_key_with_hash(&into, packed.data(), signature)) >= 0;
}

void FlowTable::Group::grow(int node) {
  static std::atomic<unsigned> made{0};
  const std::string name = fmt::format("net_ib{:x}.{:x}", getpid(), made++);
  rte_hash_parameters parameters{};
  parameters.name = name.c_str();
  parameters.entries = std::max(4 * capacity, 64U);
  // rte_hash compares multiples of 16 bytes with vectors.
  parameters.key_len = RTE_ALIGN_CEIL(words.size(), 2) * sizeof(std::uint64_t);
  parameters.extra_flag = RTE_HASH_EXTRA_FLAGS_EXT_TABLE;
  Hash larger{nullptr, rte_hash_free};
  for (const int where : {node, SOCKET_ID_ANY}) {
    parameters.socket_id = where;
    if (!larger) larger.reset(rte_hash_create(&parameters));
  }
  if (!larger) fail(ENOMEM, "there is no DPDK memory for more rules: add hugepages, or raise -m");
  for (const FlowRule* rule : rules) (void)enter(*larger, rule->value);
  hash = std::move(larger);
  capacity = parameters.entries;
}

void FlowTable::check_room(const FlowRule& rule) const {
  if (rules_.size() == kMostRules) fail(ENOSPC, "a port takes {} rules at most", kMostRules);
  if (groups_.size() == kMostMasks &&
      std::ranges::count(groups_, rule.mask.words(), &Group::mask) == 0) {
    fail(ENOSPC, "a port's rules may have {} different masks at most", kMostMasks);
  }
}

FlowRule& FlowTable::add(Shared<FlowRule> owned, int node) {
  check_room(*owned);
  FlowRule& rule = *owned;
  rule.rank = rule.rank << 32 | ++rules_made_;
  rules_.emplace(&rule, std::move(owned));
  try {
    auto group = std::ranges::find(groups_, rule.mask.words(), &Group::mask);
    if (group == groups_.end()) {
      Group fresh;
      fresh.mask = rule.mask.words();
      for (std::uint8_t word = 0; word < FlowKey::kWords; ++word) {
        if (word == 0 || fresh.mask[word] != 0) fresh.words.push_back(word);
      }
      fresh.grow(node);
      group = groups_.insert(groups_.end(), std::move(fresh));
    }
    if (2 * group->rules.size() >= group->capacity) group->grow(node);
    group->rules.insert(&rule);
    // An extendable table that is half full has room.
    (void)group->enter(*group->hash, rule.value);
  } catch (...) {
    remove(rule);
    throw;
  }
  return rule;
}

void FlowTable::remove(const FlowRule& rule) noexcept {
  const auto owner = rules_.find(&rule);
  const auto group = std::ranges::find(groups_, rule.mask.words(), &Group::mask);
  if (group != groups_.end()) {
    if (group->rules.erase(owner->second.get()) != 0) (void)group->enter(*group->hash, rule.value);
    if (group->rules.empty()) groups_.erase(group);
  }
  rules_.erase(owner);
}

void FlowTable::clear() noexcept {
  groups_.clear();
  rules_.clear();
}

FlowRule* FlowTable::find(const void* handle) const noexcept {
  const auto found = rules_.find(handle);
  return found == rules_.end() ? nullptr : found->second.get();
}

unsigned FlowTable::queues_needed() const noexcept {
  unsigned needed = 0;
  for (const auto& [handle, rule] : rules_) {
    if (rule->actions.queue) needed = std::max(needed, *rule->actions.queue + 1U);
    for (const unsigned queue : rule->actions.queues) needed = std::max(needed, queue + 1);
  }
  return needed;
}

bool FlowTable::looks_at_macs() const noexcept {
  constexpr std::size_t kFirstWord = offsetof(FlowKey, macs) / sizeof(std::uint64_t);
  return std::ranges::any_of(groups_,
                             [](const Group& group) { return group.words.back() >= kFirstWord; });
}

void FlowTable::look_up(std::span<const FlowKey> keys, FlowRule** rules) const noexcept {
  static_assert(hca::kMaxBatch <= RTE_HASH_LOOKUP_BULK_MAX);
  std::fill_n(rules, keys.size(), nullptr);
  if (keys.empty()) return;
  alignas(16) std::array<FlowKey::Words, hca::kMaxBatch> packed;
  std::array<const void*, hca::kMaxBatch> pointers;
  std::array<hash_sig_t, hca::kMaxBatch> signatures;
  std::array<void*, hca::kMaxBatch> found;
  for (const Group& group : groups_) {
    const auto pack_all = [&](const auto count) {
      std::array<std::uint8_t, FlowKey::kWords> words{};
      FlowKey::Words masks{};
      for (std::size_t at = 0; at < count; ++at)
        masks[at] = group.mask[words[at] = group.words[at]];
      for (std::size_t index = 0; index < keys.size(); ++index) {
        for (std::size_t at = 0; at < count + count % 2; ++at) {
          packed[index][at] =
              load<std::uint64_t>(byte_at(&keys[index], words[at] * sizeof masks[0])) & masks[at];
        }
        pointers[index] = packed[index].data();
        signatures[index] = signature_of(packed[index].data(), count);
      }
    };
    // Two words hold a 5-tuple of IPv4, and as a constant they unroll.
    group.words.size() == 2 ? pack_all(std::integral_constant<std::size_t, 2>{})
                            : pack_all(group.words.size());
    std::uint64_t hits = 0;
    rte_hash_lookup_with_hash_bulk_data(group.hash.get(), pointers.data(), signatures.data(),
                                        keys.size(), &hits, found.data());
    for (; hits != 0; hits &= hits - 1) {
      FlowRule*& best = rules[std::countr_zero(hits)];
      auto* const rule = static_cast<FlowRule*>(found[std::countr_zero(hits)]);
      __builtin_prefetch(rule);
      if (best == nullptr || rule->rank < best->rank) best = rule;
    }
  }
}

}  // namespace ibpmd::driver
