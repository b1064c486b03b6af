// A port's rte_flow rules, and the search for the one that decides a datagram's fate.
#pragma once

#include <rte_hash.h>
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
  [[gnu::always_inline]] void read(const std::uint8_t* datagram, std::uint32_t length) noexcept {
    if (!read_plain(datagram, length)) [[unlikely]] {
      read_any(datagram, length);
    }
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
  // The same as read_any(), in whole words, for TCP or UDP over IPv4 that has no options and is no
  // fragment. For little-endian processors.
  [[nodiscard, gnu::always_inline]] bool read_plain(const std::uint8_t* datagram,
                                                    std::uint32_t length) noexcept {
    constexpr std::uint32_t kHeaders = ipoib::kIpoibHeaderSize + sizeof(rte_ipv4_hdr);
    constexpr std::uint64_t kIpv4 = RTE_BE16(RTE_ETHER_TYPE_IPV4);
    if (length < kHeaders + sizeof(rte_udp_hdr)) return false;
    const auto start = load<std::uint64_t>(datagram);
    const auto middle = load<std::uint64_t>(datagram + 8);  // From the IP header's packet id on.
    const std::uint64_t carried = middle >> 40 & 0xff;
    const bool tcp = carried == IPPROTO_TCP && length >= kHeaders + sizeof(rte_tcp_hdr);
    if ((start & 0xff'0000'ffff) != (std::uint64_t{RTE_IPV4_VHL_DEF} << 32 | kIpv4) ||
        (middle >> 16 & RTE_BE16(RTE_IPV4_HDR_MF_FLAG | RTE_IPV4_HDR_OFFSET_MASK)) != 0 ||
        (carried != IPPROTO_UDP && !tcp)) {
      return false;
    }
    const std::uint64_t both_ports = load<std::uint32_t>(datagram + kHeaders);
    const std::uint64_t flags = tcp ? datagram[kHeaders + offsetof(rte_tcp_hdr, tcp_flags)] : 0;
    // Not through a temporary, whose narrow stores a wide copy would wait for.
    auto* const out = reinterpret_cast<std::uint8_t*>(this);
    store(out, kIpv4 | carried << 16 | 1 << 24 | both_ports << 32);
    store(out + offsetof(FlowKey, addresses), load<std::uint64_t>(datagram + kHeaders - 8));
    std::memset(&addresses[8], 0, addresses.size() - 8);
    store(out + offsetof(FlowKey, traffic_class),
          (start >> 40 & 0xff) | (middle >> 24 & 0xff00) | flags << 16);
    macs = {};
    return true;
  }
  void read_any(const std::uint8_t* datagram, std::uint32_t length) noexcept;
  void read_ipv6(const std::uint8_t* ip, std::uint32_t length) noexcept;
  void read_ports(const std::uint8_t* ip, std::uint32_t offset, std::uint32_t length) noexcept;
};

struct FlowActions {
  bool drop = false;
  bool count = false;
  std::optional<std::uint32_t> mark;
  std::optional<std::uint8_t> queue;  // With neither this nor `rss`, the port's RSS chooses.
  Shared<Rss> rss;                    // It picks among `queues`.
  SharedVector<std::uint8_t> queues;
};

// What a packet needs of it lies in the first cache line.
struct alignas(64) FlowRule {
  // Several QPs may count at once.
  void count(std::uint32_t frame_length) noexcept {
    if (!actions.count) return;
    hits.fetch_add(1, std::memory_order_relaxed);
    bytes.fetch_add(frame_length, std::memory_order_relaxed);
  }

  std::uint64_t rank = 0;  // The priority, and then the age. The lowest wins.
  FlowActions actions;
  std::atomic<std::uint64_t> hits{0};
  std::atomic<std::uint64_t> bytes{0};
  FlowKey value{};  // Already masked.
  FlowKey mask{};
};

// One rte_hash for each mask in use, so a search costs as much with many rules as with one, and
// a rule is added without building anything anew. Change it only while no QP is being polled.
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
  using Hash = std::unique_ptr<rte_hash, void (*)(rte_hash*)>;
  struct ByValueAndRank {
    bool operator()(const FlowRule* left, const FlowRule* right) const noexcept {
      return std::pair{left->value.words(), left->rank} <
             std::pair{right->value.words(), right->rank};
    }
  };
  // The rules with one mask.
  struct Group {
    [[nodiscard]] FlowKey::Words pack(const FlowKey& key) const noexcept;
    [[nodiscard]] FlowRule* winner(const FlowKey& value) const noexcept;
    [[nodiscard]] bool enter(rte_hash& into, const FlowKey& value) const noexcept;
    void grow(int node);

    FlowKey::Words mask{};
    SharedVector<std::uint8_t> words;  // Those of the mask that are not zero, and at least one.
    std::set<FlowRule*, ByValueAndRank> rules;
    Hash hash{nullptr, rte_hash_free};  // From each value to its winner.
    std::uint32_t capacity = 0;
  };

  bool isolated_ = false;
  SharedVector<Group> groups_;
  std::map<const void*, Shared<FlowRule>> rules_;
  std::uint32_t rules_made_ = 0;
};

}  // namespace ibpmd::driver
