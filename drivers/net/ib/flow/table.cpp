#include "flow/table.hpp"

#include <unistd.h>

#include <algorithm>

#include "failure.hpp"
#include "ipv6_payload.hpp"

namespace ibpmd::driver {
namespace {

[[gnu::always_inline]] inline std::uint64_t word_of(const FlowKey& key, std::size_t word) noexcept {
  return load<std::uint64_t>(byte_at(&key, word * sizeof(std::uint64_t)));
}

[[gnu::always_inline]] inline std::uint32_t signature_of(const FlowKey& key,
                                                         const FlowKey::Words& mask,
                                                         const auto& words) noexcept {
  std::uint64_t mixed = 0;
  for (const std::size_t word : words) {
    mixed = (std::rotl(mixed, 32) ^ (word_of(key, word) & mask[word])) * 0x9e37'79b9'7f4a'7c15;
  }
  return (mixed ^ mixed >> 32) * 0x9e37'79b9'7f4a'7c15 >> 32;
}

// Not through the table's hash function, whose address is the primary process's alone.
std::uint32_t bucket_of(const rte_fbk_hash_table& hash, std::uint32_t signature) noexcept {
  return (signature & hash.bucket_mask) << hash.bucket_shift;
}

// False if the signature is new, and its bucket is full.
bool lead_to(rte_fbk_hash_table& hash, const FlowRule& rule) noexcept {
  return rte_fbk_hash_add_key_with_bucket(&hash, rule.signature, rule.number,
                                          bucket_of(hash, rule.signature)) == 0;
}

}  // namespace

[[gnu::noinline]] void FlowKey::read(const std::uint8_t* datagram, std::uint32_t length) noexcept {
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

[[gnu::noinline]] void FlowKey::read_macs(const ipoib::FastPath& fast_path,
                                          const std::uint8_t* datagram, std::uint32_t length,
                                          const hca::Completion& completion) noexcept {
  constexpr std::uint32_t kEnough = 1024;
  std::array<std::uint8_t, kGrhSize + kEnough> copy;
  length = std::min(length, kEnough);
  std::memcpy(copy.data(), datagram - kGrhSize, kGrhSize + length);
  std::uint8_t* const start = copy.data() + kGrhSize;
  const ipoib::Arrival arrival{completion.slid, completion.has_grh, completion.source};
  if (fast_path.inbound(start, completion.length - kGrhSize, length, arrival).length == 0) return;
  std::memcpy(macs.data(), start - ipoib::kFrameLead, ipoib::kEtherTypeAt);
}

// Null if it is the first with its signature.
FlowRule* FlowTable::Group::ahead_of(FlowRule& rule) const noexcept {
  auto found = rules.lower_bound(&rule);
  return found != rules.begin() && (*--found)->signature == rule.signature ? *found : nullptr;
}

void FlowTable::Group::add(FlowRule& rule, int node) {
  rule.signature = signature_of(rule.value, mask, words);
  const auto behind = std::next(rules.insert(&rule).first);
  if (behind != rules.end() && (*behind)->signature == rule.signature) rule.next = *behind;
  if (FlowRule* const ahead = ahead_of(rule)) {
    ahead->next = &rule;
    return;
  }
  // With two buckets for each signature, most are the first in theirs.
  const bool is_crowded = !hash || (2 * hash->used_entries > hash->bucket_mask &&
                                    hash->entries < RTE_FBK_HASH_ENTRIES_MAX);
  if (is_crowded || !lead_to(*hash, rule)) grow(node);
}

void FlowTable::Group::remove(FlowRule& rule) noexcept {
  if (rules.erase(&rule) == 0 || !hash) return;
  if (FlowRule* const ahead = ahead_of(rule)) {
    ahead->next = rule.next;
  } else if (rule.next != nullptr) {
    (void)lead_to(*hash, *rule.next);
  } else {
    rte_fbk_hash_delete_key_with_bucket(hash.get(), rule.signature,
                                        bucket_of(*hash, rule.signature));
  }
}

// Once the table is as large as DPDK allows, its buckets grow instead.
void FlowTable::Group::grow(int node) {
  static std::atomic<unsigned> made{0};
  rte_fbk_hash_params parameters{};
  parameters.entries = hash ? hash->entries : 128;
  parameters.entries_per_bucket = hash ? hash->entries_per_bucket : 8;
  for (;;) {
    (parameters.entries < RTE_FBK_HASH_ENTRIES_MAX ? parameters.entries
                                                   : parameters.entries_per_bucket) *= 2;
    const std::string name = fmt::format("net_ib{:x}.{:x}", getpid(), made++);
    parameters.name = name.c_str();
    Hash larger{nullptr, rte_fbk_hash_free};
    for (const int where : {node, SOCKET_ID_ANY}) {
      parameters.socket_id = where;
      if (!larger) larger.reset(rte_fbk_hash_create(&parameters));
    }
    if (!larger) fail(ENOMEM, "there is no DPDK memory for more rules: add hugepages, or raise -m");
    // Backwards, so that the first of each signature stays.
    const auto fits = [&](const FlowRule* rule) { return lead_to(*larger, *rule); };
    if (!std::all_of(rules.rbegin(), rules.rend(), fits)) continue;
    hash = std::move(larger);
    return;
  }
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
    const auto place = numbered_.size() < rules_.size() ? numbered_.insert(numbered_.end(), nullptr)
                                                        : std::ranges::find(numbered_, nullptr);
    *place = &rule;
    rule.number = place - numbered_.begin();
    auto group = std::ranges::find(groups_, rule.mask.words(), &Group::mask);
    if (group == groups_.end()) {
      Group fresh;
      fresh.mask = rule.mask.words();
      for (std::uint8_t word = 0; word < FlowKey::kWords; ++word) {
        if (word < 2 || fresh.mask[word] != 0) fresh.words.push_back(word);
      }
      group = groups_.insert(groups_.end(), std::move(fresh));
    }
    group->add(rule, node);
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
    group->remove(*owner->second);
    if (group->rules.empty()) groups_.erase(group);
  }
  if (rule.number < numbered_.size() && numbered_[rule.number] == &rule) {
    numbered_[rule.number] = nullptr;
  }
  rules_.erase(owner);
}

void FlowTable::clear() noexcept {
  groups_.clear();
  rules_.clear();
  numbered_.clear();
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

// In three passes, so that the cache misses of each overlap.
[[gnu::always_inline]] inline void FlowTable::look_up_in(const Group& group, const auto& words,
                                                         std::span<const FlowKey> keys,
                                                         FlowRule** rules) const noexcept {
  const FlowKey::Words mask = group.mask;
  const rte_fbk_hash_table& hash = *group.hash;
  std::array<std::uint32_t, hca::kMaxBatch> signatures;
  for (std::size_t index = 0; index < keys.size(); ++index) {
    signatures[index] = signature_of(keys[index], mask, words);
    __builtin_prefetch(&hash.t[bucket_of(hash, signatures[index])]);
  }
  std::array<FlowRule*, hca::kMaxBatch> firsts;
  for (std::size_t index = 0; index < keys.size(); ++index) {
    const int number = rte_fbk_hash_lookup_with_bucket(&hash, signatures[index],
                                                       bucket_of(hash, signatures[index]));
    firsts[index] = number < 0 ? nullptr : numbered_[number];
    if (number < 0) continue;
    __builtin_prefetch(firsts[index]);
    __builtin_prefetch(&firsts[index]->value);
  }
  for (std::size_t index = 0; index < keys.size(); ++index) {
    for (FlowRule* rule = firsts[index]; rule != nullptr; rule = rule->next) {
      std::uint64_t differences = 0;
      for (const std::size_t word : words) {
        differences |= (word_of(keys[index], word) & mask[word]) ^ word_of(rule->value, word);
      }
      if (differences != 0) continue;
      if (rules[index] == nullptr || rule->rank < rules[index]->rank) rules[index] = rule;
      break;
    }
  }
}

[[gnu::noinline]] void FlowTable::look_up(std::span<const FlowKey> keys,
                                          FlowRule** rules) const noexcept {
  std::fill_n(rules, keys.size(), nullptr);
  for (const Group& group : groups_) {
    // Two words hold a 5-tuple of IPv4, and as constants they unroll.
    group.words.size() == 2 ? look_up_in(group, std::array<std::uint8_t, 2>{0, 1}, keys, rules)
                            : look_up_in(group, group.words, keys, rules);
  }
}

}  // namespace ibpmd::driver
