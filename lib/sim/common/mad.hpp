// The headers that all management datagrams share.
#pragma once

#include "ibpmd/sim/common/datagram.hpp"

namespace ibpmd::sim::mad {

constexpr size_t kSize = 256;
constexpr size_t kHeaderSize = 24;
constexpr QKey kGsiQkey{0x80010000};
constexpr Qpn kSmiQp{0}, kGsiQp{1};

constexpr Field kBaseVersion{0, 8}, kClass{8, 8}, kClassVersion{16, 8}, kMethod{24, 8},
    kStatus{32, 16}, kTid{64, 64}, kTidHigh{64, 32}, kTidLow{96, 32}, kAttribute{128, 16},
    kModifier{160, 32}, kVendorOui{296, 24};

enum Class : uint8_t {
  kSubnetLidRouted = 0x01,
  kSubnetAdmin = 0x03,
  kPerformance = 0x04,
  kSubnetDirected = 0x81,
};

enum Method : uint8_t {
  kGet = 0x01,
  kSet = 0x02,
  kTrap = 0x05,
  kTrapRepress = 0x07,
  kGetTable = 0x12,
  kResponseBit = 0x80,
  kGetResponse = 0x81,
};

enum Status : uint16_t {
  kOk = 0,
  kBadVersion = 0x04,
  kUnsupportedAttribute = 0x0c,
  kInvalidField = 0x1c
};

// Only in directed-route SMPs, where they take bits from the status and class-specific fields.
constexpr Field kReturning{32, 1}, kHopPointer{48, 8}, kHopCount{56, 8}, kDrSlid{256, 16},
    kDrDlid{272, 16};
constexpr size_t kInitialPath = 128, kReturnPath = 192, kMaxHops = 63;

constexpr bool is_subnet_class(unsigned cls) {
  return cls == kSubnetLidRouted || cls == kSubnetDirected;
}
constexpr bool is_oui_class(unsigned cls) { return cls >= 0x30 && cls <= 0x4f; }

// Where the data of an RMPP class starts; each segment repeats all bytes before it. 0 for other
// classes.
constexpr size_t rmpp_data_offset(unsigned cls) {
  if (cls == kSubnetAdmin) return 56;
  if (cls == 0x06 || cls == 0x10 || cls == 0x12) return 64;  // device management and admin, boot
  return is_oui_class(cls) ? 40 : 0;
}

inline bool has_rmpp(ByteView mad) { return rmpp_data_offset(get<unsigned>(mad, kClass)) != 0; }

inline bool is_response(ByteView mad) {
  const auto method = get(mad, kMethod);
  return (method & kResponseBit) || method == kTrapRepress;
}

inline bool is_get_or_set(ByteView mad) {
  return get(mad, kMethod) == kGet || get(mad, kMethod) == kSet;
}

// Whether an adapter's port may start this directed-route request on its way.
inline bool starts_at(ByteView smp, unsigned port_number) {
  const auto hops = get(smp, kHopCount);
  return hops <= kMaxHops && !get(smp, kReturning) && get(smp, kHopPointer) == 0 &&
         get<Lid>(smp, kDrSlid) == kPermissiveLid && get<Lid>(smp, kDrDlid) == kPermissiveLid &&
         (hops == 0 || port_number == 0 || smp[kInitialPath + 1] == port_number);
}

inline Bytes make(Class cls, unsigned class_version, Method method, unsigned attribute,
                  uint64_t tid) {
  Bytes mad(kSize);
  put(mad, kBaseVersion, 1);
  put(mad, kClass, cls);
  put(mad, kClassVersion, class_version);
  put(mad, kMethod, method);
  put(mad, kAttribute, attribute);
  put(mad, kTid, tid);
  return mad;
}

inline void turn_into_response(ByteSpan mad, Status status) {
  put(mad, kMethod, kGetResponse);
  put(mad, kStatus, status);
  if (get(mad, kClass) == kSubnetDirected) put(mad, kReturning, 1);
}

}  // namespace ibpmd::sim::mad

namespace ibpmd::sim::rmpp {

constexpr size_t kHeaderEnd = 36;
constexpr size_t kPayloadSize = mad::kSize - kHeaderEnd;  // includes the class's own header

constexpr Field kVersion{192, 8}, kType{200, 8}, kLast{213, 1}, kFirst{214, 1}, kActive{215, 1},
    kStatus{216, 8}, kSegment{224, 32}, kPayloadLength{256, 32}, kWindowLast{256, 32};

enum Type : uint8_t { kData = 1, kAck = 2, kStop = 3, kAbort = 4 };

enum Status : uint8_t {
  kNormal = 0,
  kTotalTimeTooLong = 118,
  kBadFirstSegment = 120,
  kBadType = 121,
  kWindowTooSmall = 122,
  kSegmentTooBig = 123,
  kIllegalStatus = 124,
  kUnsupportedVersion = 125,
};

inline bool is_active(ByteView mad) { return mad::has_rmpp(mad) && get(mad, kActive); }

}  // namespace ibpmd::sim::rmpp
