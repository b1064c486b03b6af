// Layouts of the subnet management attributes that the simulator interprets.
#pragma once

#include "ibpmd/sim/common/bits.hpp"

namespace ibpmd::sim {

enum class PortState : uint8_t { kNoChange, kDown, kInit, kArmed, kActive };
enum class PhysicalState : uint8_t { kNoChange, kSleep, kPolling, kDisabled, kTraining, kLinkUp };

namespace port_info {
constexpr Field kMKey{0, 64}, kGidPrefix{64, 64}, kLid{128, 16}, kSmLid{144, 16},
    kCapabilities{160, 32}, kMKeyLease{208, 16}, kLocalPort{224, 8}, kWidthEnabled{232, 8},
    kWidthSupported{240, 8}, kWidthActive{248, 8}, kSpeedSupported{256, 4}, kState{260, 4},
    kPhysicalState{264, 4}, kLinkDownDefault{268, 4}, kMKeyProtect{272, 2}, kLmc{277, 3},
    kSpeedActive{280, 4}, kSpeedEnabled{284, 4}, kNeighborMtu{288, 4}, kSmSl{292, 4},
    kVlCap{296, 4}, kVlHighLimit{304, 8}, kVlArbHighCap{312, 8}, kVlArbLowCap{320, 8},
    kMtuCap{332, 4}, kVlStallCount{336, 3}, kHeadOfQueueLife{339, 5}, kOperationalVls{344, 4},
    kEnforceInbound{348, 1}, kEnforceOutbound{349, 1}, kMKeyViolations{352, 16},
    kPKeyViolations{368, 16}, kQKeyViolations{384, 16}, kGuidCap{400, 8}, kClientReregister{408, 1},
    kSubnetTimeout{411, 5}, kResponseTime{419, 5}, kErrorThresholds{424, 8},
    kCapabilities2{480, 16}, kExtendedSpeedActive{496, 4}, kExtendedSpeedSupported{500, 4},
    kExtendedSpeedEnabled{507, 5}, kExtendedSpeed2Active{449, 2}, kExtendedSpeed2Supported{451, 2},
    kExtendedSpeed2Enabled{453, 3};

enum Capability : uint32_t {
  kIsSm = 1U << 1,
  kHasTraps = 1U << 3,
  kHasSlMapping = 1U << 6,
  kIsSmDisabled = 1U << 10,
  kHasSystemImageGuid = 1U << 11,
  kHasExtendedSpeeds = 1U << 14,
  kHasCapabilities2 = 1U << 15,
  kHasCapabilityNotice = 1U << 22,
  kHasClientReregister = 1U << 25,
  kHasMulticastTop = 1U << 30,
};
}  // namespace port_info

namespace node_info {
constexpr Field kBaseVersion{0, 8}, kClassVersion{8, 8}, kType{16, 8}, kPortCount{24, 8},
    kSystemGuid{32, 64}, kNodeGuid{96, 64}, kPortGuid{160, 64}, kPartitionCap{224, 16},
    kDeviceId{240, 16}, kLocalPort{288, 8}, kVendorId{296, 24};
}

namespace switch_info {
constexpr Field kLinearCap{0, 16}, kMulticastCap{32, 16}, kLinearTop{48, 16}, kDefaultPorts{64, 24},
    kLifeTime{88, 5}, kPortStateChange{93, 1}, kEnforcementCap{112, 16}, kCanEnforceInbound{128, 1},
    kCanEnforceOutbound{129, 1}, kEnhancedPort0{132, 1}, kMulticastTop{144, 16};
}

namespace notice {
constexpr Field kIsGeneric{0, 1}, kType{1, 7}, kProducer{8, 24}, kTrapNumber{32, 16},
    kIssuerLid{48, 16}, kCount{65, 15}, kTrap128Lid{80, 16}, kTrap144Lid{96, 16},
    kTrap144Capabilities{128, 32};
}

}  // namespace ibpmd::sim
