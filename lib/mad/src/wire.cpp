#include "wire.hpp"

#include <fmt/core.h>

#include <algorithm>

namespace ibpmd::mad {
namespace {

constexpr std::size_t kSmpKeyAt = 24;
constexpr std::size_t kSmpDataSize = 64;
constexpr std::size_t kHopCountAt = 7;
constexpr std::size_t kDirectedLidsAt = 32;
constexpr std::size_t kFirstHopAt = 129;  // Entry 0 of the path is unused.
constexpr std::size_t kSaKeyAt = 36;
constexpr std::size_t kRecordSizeAt = 44;
constexpr std::size_t kComponentMaskAt = 48;
constexpr std::size_t kOuiAt = 36;
constexpr std::uint32_t kOuiMask = 0xffffff;

// Device management, device administration and boot information.
constexpr bool is_device_class(Class mgmt_class) noexcept {
  return raw(mgmt_class) == 0x06 || raw(mgmt_class) == 0x10 || raw(mgmt_class) == 0x12;
}

}  // namespace

bool has_rmpp(Class mgmt_class) noexcept {
  return mgmt_class == Class::kSa || has_oui(mgmt_class) || is_device_class(mgmt_class);
}

std::size_t payload_offset(Class mgmt_class) noexcept {
  if (mgmt_class == Class::kSa) return 56;
  if (has_oui(mgmt_class)) return 40;
  if (is_smp(mgmt_class) || mgmt_class == Class::kPerf || is_device_class(mgmt_class)) return 64;
  return kCommonHeaderSize;
}

std::size_t payload_room(Class mgmt_class) noexcept {
  return is_smp(mgmt_class) ? kSmpDataSize : kMadSize - payload_offset(mgmt_class);
}

bool expects_answer(Method method) noexcept {
  constexpr Method kTrap{0x05};
  constexpr Method kTrapRepress{0x07};
  return method != Method::kSend && method != kTrap && method != kTrapRepress;
}

std::uint8_t answer_method(Method method) noexcept {
  return raw(method == Method::kSet ? Method::kGet : method) | kResponseBit;
}

void Mad::set_payload(ByteView payload) noexcept {
  const ByteSpan room =
      ByteSpan{bytes}.subspan(payload_offset(mgmt_class()), payload_room(mgmt_class()));
  std::ranges::fill(room, 0);
  std::ranges::copy(payload.first(std::min(payload.size(), room.size())), room.begin());
}

std::optional<std::string> check_request(const Request& request, std::size_t max_message_size) {
  const Class mgmt_class = request.mgmt_class;
  const bool directed = mgmt_class == Class::kDirectedSmp;
  if (raw(mgmt_class) == 0) return "there is no management class 0";
  if ((raw(request.method) & kResponseBit) != 0) return "the method is that of a response";
  if (!request.to && mgmt_class != Class::kSa) return "only a request for the SA needs no address";
  if (request.to && !directed && !is_unicast(request.to->lid)) {
    return "a unicast LID is from 1 to 49151";
  }
  if (request.to && request.to->sl > 15) return "an SL is from 0 to 15";
  if (!directed && !request.route.empty()) return "only a directed SMP takes a route";
  if (request.route.size() > kMaxHops) return fmt::format("a route has at most {} hops", kMaxHops);
  if (has_oui(mgmt_class) && (request.oui == 0 || request.oui > kOuiMask)) {
    return "this vendor class needs a 24-bit OUI";
  }
  const std::size_t limit = has_rmpp(mgmt_class) ? max_message_size : payload_room(mgmt_class);
  if (request.payload.size() > limit) {
    return fmt::format("the payload has {} bytes, and the limit is {}", request.payload.size(),
                       limit);
  }
  return std::nullopt;
}

Mad to_mad(const Request& request, std::uint32_t tid) noexcept {
  const Class mgmt_class = request.mgmt_class;
  const std::uint8_t usual_version = mgmt_class == Class::kSa ? 2 : 1;
  Mad mad;
  mad.bytes[0] = 1;
  mad.bytes[1] = raw(mgmt_class);
  mad.bytes[2] = request.class_version != 0 ? request.class_version : usual_version;
  mad.set_method(raw(request.method));
  mad.set<std::uint64_t, 8>(tid);
  mad.set<std::uint16_t, 16>(request.attribute);
  mad.set<std::uint32_t, 20>(request.modifier);
  if (is_smp(mgmt_class)) mad.set<std::uint64_t, kSmpKeyAt>(request.key);
  if (has_oui(mgmt_class)) mad.set<std::uint32_t, kOuiAt>(request.oui);
  if (mgmt_class == Class::kSa) {
    mad.set<std::uint64_t, kSaKeyAt>(request.key);
    mad.set<std::uint64_t, kComponentMaskAt>(request.component_mask);
  }
  if (mgmt_class == Class::kDirectedSmp) {
    mad.bytes[kHopCountAt] = static_cast<std::uint8_t>(request.route.size());
    mad.set<std::uint32_t, kDirectedLidsAt>(0xffffffff);  // Permissive: directed at both ends.
    std::ranges::copy(request.route, mad.bytes.begin() + kFirstHopAt);
  }
  mad.set_payload(request.payload);
  return mad;
}

Request to_request(const Mad& headers, const Address& from, Bytes payload) {
  Request request{.to = from,
                  .mgmt_class = headers.mgmt_class(),
                  .class_version = headers.class_version(),
                  .method = Method{headers.method()},
                  .attribute = headers.attribute(),
                  .modifier = headers.modifier(),
                  .payload = std::move(payload)};
  if (has_oui(request.mgmt_class)) request.oui = headers.get<std::uint32_t, kOuiAt>() & kOuiMask;
  if (request.mgmt_class == Class::kSa) {
    request.key = headers.get<std::uint64_t, kSaKeyAt>();
    request.component_mask = headers.get<std::uint64_t, kComponentMaskAt>();
  }
  return request;
}

Response to_response(const Mad& headers, const Address& from, Bytes payload) {
  const bool from_sa = headers.mgmt_class() == Class::kSa;
  const std::size_t record_size = from_sa ? headers.get<std::uint16_t, kRecordSizeAt>() * 8U : 0;
  return {from, headers.modifier(), record_size, std::move(payload)};
}

}  // namespace ibpmd::mad
