// The headers of a MAD: the common one, and each class's own.
#pragma once

#include "ibpmd/mad/transport.hpp"

namespace ibpmd::mad {

inline constexpr std::uint8_t kResponseBit = 0x80;
inline constexpr std::uint16_t kStatusBusy = 0x0001;
inline constexpr std::uint16_t kStatusRedirect = 0x0002;
inline constexpr std::size_t kCommonHeaderSize = 24;
inline constexpr std::size_t kRmppHeaderEnd = 36;
inline constexpr std::size_t kMaxHops = 63;

[[nodiscard]] constexpr bool is_smp(Class mgmt_class) noexcept {
  return mgmt_class == Class::kSmp || mgmt_class == Class::kDirectedSmp;
}
[[nodiscard]] constexpr bool has_oui(Class mgmt_class) noexcept {
  return raw(mgmt_class) >= 0x30 && raw(mgmt_class) <= 0x4f;
}
[[nodiscard]] bool has_rmpp(Class mgmt_class) noexcept;
// Where the payload starts, and how much of it one MAD holds.
[[nodiscard]] std::size_t payload_offset(Class mgmt_class) noexcept;
[[nodiscard]] std::size_t payload_room(Class mgmt_class) noexcept;

[[nodiscard]] bool expects_answer(Method method) noexcept;
[[nodiscard]] std::uint8_t answer_method(Method method) noexcept;

// One whole MAD. Every offset is inside it, so nothing here can read out of bounds.
struct Mad {
  std::array<std::uint8_t, kMadSize> bytes{};

  template <std::unsigned_integral T, std::size_t Offset>
  [[nodiscard]] T get() const noexcept {
    static_assert(Offset + sizeof(T) <= kMadSize);
    return load_be<T>(&bytes[Offset]);
  }
  template <std::unsigned_integral T, std::size_t Offset>
  void set(std::type_identity_t<T> value) noexcept {
    static_assert(Offset + sizeof(T) <= kMadSize);
    store_be<T>(&bytes[Offset], value);
  }

  [[nodiscard]] std::uint8_t base_version() const noexcept { return bytes[0]; }
  [[nodiscard]] Class mgmt_class() const noexcept { return Class{bytes[1]}; }
  [[nodiscard]] std::uint8_t class_version() const noexcept { return bytes[2]; }
  [[nodiscard]] std::uint8_t method() const noexcept { return bytes[3]; }
  [[nodiscard]] bool is_response() const noexcept { return (method() & kResponseBit) != 0; }
  // A directed SMP keeps its direction in the top bit.
  [[nodiscard]] std::uint16_t status() const noexcept {
    return get<std::uint16_t, 4>() & (mgmt_class() == Class::kDirectedSmp ? 0x7fffU : 0xffffU);
  }
  [[nodiscard]] std::uint64_t tid() const noexcept { return get<std::uint64_t, 8>(); }
  [[nodiscard]] std::uint16_t attribute() const noexcept { return get<std::uint16_t, 16>(); }
  [[nodiscard]] std::uint32_t modifier() const noexcept { return get<std::uint32_t, 20>(); }
  [[nodiscard]] ByteView payload() const noexcept {
    return ByteView{bytes}.subspan(payload_offset(mgmt_class()), payload_room(mgmt_class()));
  }

  void set_method(std::uint8_t method) noexcept { bytes[3] = method; }
  void set_status(std::uint16_t status) noexcept { set<std::uint16_t, 4>(status); }
  // Takes what fits, and pads with zeros.
  void set_payload(ByteView payload) noexcept;
};

// Why the request cannot be sent, or nothing.
[[nodiscard]] std::optional<std::string> check_request(const Request& request,
                                                       std::size_t max_message_size);
// With the start of the payload. The request has passed check_request().
[[nodiscard]] Mad to_mad(const Request& request, std::uint32_t tid) noexcept;
[[nodiscard]] Request to_request(const Mad& headers, const Address& from, Bytes payload);
[[nodiscard]] Response to_response(const Mad& headers, const Address& from, Bytes payload);

}  // namespace ibpmd::mad
