// Receive-side scaling in software: which queue a datagram belongs to.
#pragma once

#include <netinet/in.h>
#include <rte_ethdev.h>
#include <rte_ip.h>

#include <array>
#include <atomic>
#include <cstdint>

#include "ibpmd/base/bytes.hpp"
#include "ibpmd/base/result.hpp"
#include "rx/toeplitz.hpp"

namespace ibpmd::driver {

// One control thread may change the settings while pollers call hash() and queue_of().
// A refused change changes nothing.
class Rss {
 public:
  static constexpr std::uint8_t kKeySize = Toeplitz::kKeySize;
  static constexpr std::uint16_t kRetaSize = 512;
  static constexpr std::uint64_t kHashTypes =
      RTE_ETH_RSS_IP | RTE_ETH_RSS_TCP | RTE_ETH_RSS_UDP | RTE_ETH_RSS_SCTP;

  struct Hash {
    std::uint32_t value = 0;
    std::uint32_t valid = 0;  // Not bool, which GCC packs beside the value with many shifts.
  };

  // Off: no hash is valid, and everything belongs to queue 0.
  explicit Rss(Toeplitz::Method method = Toeplitz::best_method()) noexcept;

  // All that decides a packet's place, with the hash types as ipoib::Steering has them.
  struct Settings {
    std::array<std::uint8_t, kKeySize> key;
    std::uint16_t hash_types;
    std::array<std::uint8_t, kRetaSize> table;

    auto operator<=>(const Settings&) const = default;
  };
  explicit Rss(const Settings& settings) noexcept;
  [[nodiscard]] Settings settings() const noexcept;

  // Spreads the table evenly over the queues. No key means the default one; no types mean off.
  Status configure(const rte_eth_rss_conf& conf, unsigned queues);
  // No key means the present one.
  Status update(const rte_eth_rss_conf& conf);
  void query(rte_eth_rss_conf& conf) const;
  Status update_reta(const rte_eth_rss_reta_entry64* groups, std::uint16_t size);
  Status query_reta(rte_eth_rss_reta_entry64* groups, std::uint16_t size) const;

  [[nodiscard]] bool enabled() const noexcept {
    return types_.load(std::memory_order_relaxed) != 0;
  }

  // `datagram` starts at the IPoIB header. Fragments hash by their addresses alone.
  [[nodiscard]] Hash hash(const std::uint8_t* datagram,
                          std::uint32_t contiguous_length) const noexcept {
    if (contiguous_length < kIpoibHeader) [[unlikely]] {
      return {};
    }
    return hash(load_be<std::uint16_t>(datagram), datagram + kIpoibHeader,
                contiguous_length - kIpoibHeader);
  }
  [[nodiscard]] Hash hash(std::uint16_t ether_type, const std::uint8_t* ip,
                          std::uint32_t length) const noexcept {
    if (ether_type != RTE_ETHER_TYPE_IPV4 || length < sizeof(rte_ipv4_hdr)) [[unlikely]] {
      return ether_type == RTE_ETHER_TYPE_IPV6 ? hash_ipv6(ip, length) : Hash{};
    }
    const bool fragment = (load<std::uint16_t>(ip + offsetof(rte_ipv4_hdr, fragment_offset)) &
                           RTE_BE16(RTE_IPV4_HDR_MF_FLAG | RTE_IPV4_HDR_OFFSET_MASK)) != 0;
    const unsigned protocol =
        fragment ? unsigned{IPPROTO_FRAGMENT} : ip[offsetof(rte_ipv4_hdr, next_proto_id)];
    return hash_fields<8>(ipv4_fields_[protocol].load(std::memory_order_relaxed),
                          ip + offsetof(rte_ipv4_hdr, src_addr), ip,
                          (ip[0] & RTE_IPV4_HDR_IHL_MASK) * RTE_IPV4_IHL_MULTIPLIER, length);
  }

  class FourAtOnce;

  [[nodiscard]] std::uint16_t queue_of(Hash hash) const noexcept {
    return hash.valid ? reta_[hash.value % kRetaSize].load(std::memory_order_relaxed) : 0;
  }

 private:
  static constexpr std::uint32_t kIpoibHeader = 4;

  enum class Fields : std::uint8_t { none, addresses, addresses_and_ports };
  // By IP protocol. IPPROTO_FRAGMENT stands for every fragment.
  using FieldsByProtocol = std::array<std::atomic<Fields>, 256>;

  template <unsigned AddressBytes>
  [[nodiscard]] Hash hash_fields(Fields fields, const std::uint8_t* addresses,
                                 const std::uint8_t* ip, std::uint32_t ports_offset,
                                 std::uint32_t length) const noexcept {
    std::uint32_t ports = 0;
    if (fields == Fields::addresses_and_ports && ports_offset + sizeof ports <= length) [[likely]] {
      ports = load<std::uint32_t>(ip + ports_offset);
    } else if (fields == Fields::none) {
      return {};
    }
    return {toeplitz_.hash<AddressBytes>(addresses, ports), 1};
  }

  [[nodiscard, gnu::pure]] Hash hash_ipv6(const std::uint8_t* ip,
                                          std::uint32_t length) const noexcept;
  void set_types(std::uint64_t types) noexcept;
  void set_key(const std::uint8_t* key) noexcept;

  FieldsByProtocol ipv4_fields_{};
  FieldsByProtocol ipv6_fields_{};
  std::array<std::atomic<std::uint8_t>, kRetaSize> reta_{};
  std::atomic<std::uint64_t> types_{0};
  Toeplitz toeplitz_;

  std::array<std::uint8_t, kKeySize> key_{};
  unsigned queues_ = 1;
};

#ifdef IBPMD_X86_VECTORS
// The same results as hash(), for much less, where four datagrams are TCP or UDP over IPv4, have
// no options and are no fragments. It reads the settings once, so make one for each batch.
class Rss::FourAtOnce {
 public:
  using Datagrams = Four<const std::uint8_t*>;
  // Up to the ports. The caller checks this. Four more bytes are read, which any mbuf has.
  static constexpr std::uint32_t kShortest = kIpoibHeader + sizeof(rte_ipv4_hdr) + 4;

  explicit FourAtOnce(const Rss& rss) noexcept : toeplitz_{rss.toeplitz_} {
    const std::uint64_t types = rss.types_.load(std::memory_order_relaxed);
    const bool tcp = (types & RTE_ETH_RSS_NONFRAG_IPV4_TCP) != 0;
    const bool udp = (types & RTE_ETH_RSS_NONFRAG_IPV4_UDP) != 0;
    possible_ = toeplitz_.method() == Toeplitz::Method::carryless && (tcp || udp);
    one_ = start(RTE_ETHER_TYPE_IPV4, RTE_IPV4_VHL_DEF, 0, tcp ? IPPROTO_TCP : IPPROTO_UDP);
    other_ = start(RTE_ETHER_TYPE_IPV4, RTE_IPV4_VHL_DEF, 0, udp ? IPPROTO_UDP : IPPROTO_TCP);
  }

  // `ether_type_mask` is 0 for IPv4 that starts four bytes after other bytes than an IPoIB header.
  [[nodiscard, gnu::always_inline]] bool takes(
      const Datagrams& datagrams, std::uint16_t ether_type_mask = 0xffff) const noexcept {
    // The two patterns differ in one byte, so each byte may match either.
    const auto difference = [&](unsigned index) {
      const auto fields = load<__m128i>(datagrams[index]);
      return _mm_min_epu8(fields ^ one_, fields ^ other_);
    };
    constexpr std::uint16_t kFragment = RTE_IPV4_HDR_MF_FLAG | RTE_IPV4_HDR_OFFSET_MASK;
    return possible_ &&
           _mm_testz_si128(difference(0) | difference(1) | difference(2) | difference(3),
                           start(ether_type_mask, 0xff, kFragment, 0xff)) != 0;
  }

  template <Simd Level>
  [[nodiscard, gnu::always_inline]] U32x4 hash(const Datagrams& datagrams) const noexcept {
    return std::bit_cast<U32x4>(
        toeplitz_.hash_four<Level>(datagrams, kIpoibHeader + offsetof(rte_ipv4_hdr, src_addr)));
  }

 private:
  // The first 16 bytes of a datagram, with every other field 0.
  [[nodiscard]] static __m128i start(std::uint16_t ether_type, int version_and_length,
                                     std::uint16_t fragment, int protocol) noexcept {
    return _mm_setr_epi16(big_endian(ether_type), 0, version_and_length, 0, 0, big_endian(fragment),
                          protocol << 8, 0);
  }

  const Toeplitz& toeplitz_;
  __m128i one_;
  __m128i other_;
  bool possible_;
};
#endif

}  // namespace ibpmd::driver
