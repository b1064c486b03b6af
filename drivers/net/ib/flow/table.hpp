// A port's rte_flow rules, and the search for the one that decides a datagram's fate.
#pragma once

#include <rte_fbk_hash.h>
#include <rte_tcp.h>
#include <rte_udp.h>

#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>

#include "hca/rings.hpp"
#include "ibpmd/ipoib/fast/fast_path.hpp"
#include "memory/shared.hpp"
#include "rx/rss.hpp"

namespace ibpmd::driver {

// All that a rule can look at, in network order. What a datagram lacks is zero. A mask has the same
// form. Fields that are matched together share a word, since a search hashes only masked words.
struct alignas(8) FlowKey {
  static constexpr std::size_t kWords = 8;
  using Words = std::array<std::uint64_t, kWords>;

  // `datagram` starts at the IPoIB header, and `length` bytes of it are at hand.
  void read(const std::uint8_t* datagram, std::uint32_t length) noexcept;
  // The same for four that are TCP or UDP over IPv4, have no options and are no fragments. False,
  // with nothing read, if any is not. It looks at 40 bytes of each, whatever their lengths.
  [[nodiscard, gnu::always_inline]] static bool read_four(
      FlowKey* keys, const Four<const std::uint8_t*>& datagrams, U32x4 lengths) noexcept {
    constexpr std::uint32_t kHeaders = ipoib::kIpoibHeaderSize + sizeof(rte_ipv4_hdr);
    constexpr std::uint32_t kIpv4 = RTE_BE16(RTE_ETHER_TYPE_IPV4);
    constexpr std::uint32_t kFragment = RTE_BE16(RTE_IPV4_HDR_MF_FLAG | RTE_IPV4_HDR_OFFSET_MASK);
    const auto [ether_types, starts, ids, protocols] = word_quads_at(datagrams, 0);
    const U32x4 protocol = protocols & kEach<0xff00>;
    const U32x4 is_tcp = where_equal(protocol, kEach<IPPROTO_TCP << 8>);
    const U32x4 shortest = kEach<kHeaders + sizeof(rte_udp_hdr)> +
                           (is_tcp & kEach<sizeof(rte_tcp_hdr) - sizeof(rte_udp_hdr)>);
    if (!is_zero((ether_types ^ kEach<kIpv4>) << 16 | (starts ^ kEach<RTE_IPV4_VHL_DEF>) << 24 |
                 (ids & kEach<kFragment << 16>) | (~is_tcp & (protocol ^ kEach<IPPROTO_UDP << 8>)) |
                 where_greater(shortest, lengths))) {
      return false;
    }
    const U32x4 firsts = protocol << 8 | kEach<kIpv4 | 1 << 24>;
    const U32x4 flags = words_at(datagrams, kHeaders + offsetof(rte_tcp_hdr, data_off)) & is_tcp;
    const U32x4 details =
        (starts >> 8 & kEach<0xff>) | (protocols & kEach<0xff>) << 8 | (flags & kEach<0xff00>) << 8;
#pragma GCC unroll 4
    for (int lane = 0; lane < 4; ++lane) {
      auto* const out = reinterpret_cast<std::uint8_t*>(keys + lane);
      const auto tuple = load<U32x4>(datagrams[lane] + kHeaders - 12);
      store(out, shuffle<4, 3, 1, 2>(tuple, in_each_lane(firsts[lane])));
      store(out + 16, U32x4{});
      store(out + 32, U32x4{0, 0, details[lane], 0});
      store(out + 48, U32x4{});
    }
    return true;
  }
  // Those of the frame that the datagram will become.
  void read_macs(const ipoib::FastPath& fast_path, const std::uint8_t* datagram,
                 std::uint32_t length, const hca::Completion& completion) noexcept;

  [[nodiscard]] Words words() const noexcept { return std::bit_cast<Words>(*this); }

  std::uint16_t ether_type;
  std::uint8_t protocol;
  std::uint8_t has_ports;  // 1 for TCP and UDP, unless it is a fragment.
  std::array<std::uint8_t, 4> ports;
  std::array<std::uint8_t, 32> addresses;  // The source, and right after it the destination.
  std::uint8_t traffic_class;
  std::uint8_t hop_limit;
  std::uint8_t tcp_flags;
  std::array<std::uint8_t, 5> unused;
  std::array<std::uint8_t, 16> macs;  // The destination, the source, and four zeros.

 private:
  void read_ipv6(const std::uint8_t* ip, std::uint32_t length) noexcept;
  void read_ports(const std::uint8_t* ip, std::uint32_t offset, std::uint32_t length) noexcept;
};

static_assert(offsetof(FlowKey, addresses) == 8 && offsetof(FlowKey, traffic_class) == 40 &&
              sizeof(FlowKey) == 64);

struct FlowActions {
  bool drop = false;
  bool count = false;
  std::optional<std::uint32_t> mark;
  std::optional<std::uint8_t> queue;  // With neither this nor `rss`, the port's RSS chooses.
  Shared<Rss> rss;                    // It picks among `queues`.
  SharedVector<std::uint8_t> queues;
};

// What a packet needs of it lies in the first two cache lines.
struct alignas(64) FlowRule {
  // Several QPs may count at once.
  void count(std::uint32_t frame_length) noexcept {
    if (!actions.count) return;
    hits.fetch_add(1, std::memory_order_relaxed);
    bytes.fetch_add(frame_length, std::memory_order_relaxed);
  }

  std::uint64_t rank = 0;    // The priority, and then the age. The lowest wins.
  FlowRule* next = nullptr;  // By rank, among those with its mask and its signature.
  FlowActions actions;
  FlowKey value{};  // Already masked.
  FlowKey mask{};
  std::atomic<std::uint64_t> hits{0};
  std::atomic<std::uint64_t> bytes{0};
  std::uint32_t signature = 0;  // A hash of the value.
  std::uint16_t number = 0;
};

// One hash table for each mask in use, so a search costs as much with many rules as with one, and a
// rule is added without building anything anew. It is DPDK's rte_fbk_hash, from a signature to a
// rule's number: rte_hash takes over twice as long. Change it only while no QP is being polled.
class FlowTable {
 public:
  static constexpr std::size_t kMostRules = 1U << 16;
  static constexpr std::size_t kMostMasks = 64;

  // Throws if the rule is one too many.
  void check_room(const FlowRule& rule) const;
  // `rank` is still the priority alone. If it throws, nothing has changed.
  FlowRule& add(Shared<FlowRule> rule, int node);
  void remove(const FlowRule& rule) noexcept;
  void clear() noexcept;
  [[nodiscard]] FlowRule* find(const void* handle) const noexcept;
  void set_isolated(bool isolated) noexcept { isolated_ = isolated; }
  // One more than the highest that a rule names.
  [[nodiscard]] unsigned queues_needed() const noexcept;

  [[nodiscard]] bool is_isolated() const noexcept { return isolated_; }
  [[nodiscard]] bool is_in_use() const noexcept { return isolated_ || !groups_.empty(); }
  [[nodiscard]] bool looks_at_macs() const noexcept;
  // For a batch at most. Null where no rule matches.
  void look_up(std::span<const FlowKey> keys, FlowRule** rules) const noexcept;

 private:
  using Hash = std::unique_ptr<rte_fbk_hash_table, void (*)(rte_fbk_hash_table*)>;
  struct BySignatureAndRank {
    bool operator()(const FlowRule* left, const FlowRule* right) const noexcept {
      return std::pair{left->signature, left->rank} < std::pair{right->signature, right->rank};
    }
  };
  // The rules with one mask.
  struct Group {
    void add(FlowRule& rule, int node);
    void remove(FlowRule& rule) noexcept;
    void grow(int node);
    [[nodiscard]] FlowRule* ahead_of(FlowRule& rule) const noexcept;

    FlowKey::Words mask{};
    SharedVector<std::uint8_t> words;  // The first two of the mask, and others that are not zero.
    std::set<FlowRule*, BySignatureAndRank> rules;
    Hash hash{nullptr, rte_fbk_hash_free};  // It leads to the first rule with each signature.
  };

  void look_up_in(const Group& group, const auto& words, std::span<const FlowKey> keys,
                  FlowRule** rules) const noexcept;

  bool isolated_ = false;
  SharedVector<Group> groups_;
  std::map<const void*, Shared<FlowRule>> rules_;
  SharedVector<FlowRule*> numbered_;  // With nulls where rules have gone.
  std::uint32_t rules_made_ = 0;
};

}  // namespace ibpmd::driver
