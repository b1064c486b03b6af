// Why a port is not active and why a join failed, in words for the user.
#pragma once

#include "ibpmd/mad/attributes.hpp"

namespace ibpmd::mad {

struct Diagnosis {
  std::string cause;
  std::string fix;

  [[nodiscard]] std::string text() const { return cause + "; " + fix; }
};

// Takes PortInfo's two states, which verbs and sysfs show too. Nothing for an active port.
[[nodiscard]] IBPMD_MAD_API std::optional<Diagnosis> diagnose_port(PortState state,
                                                                   std::uint8_t physical_state);

// For a port whose table has no entry for the partition.
[[nodiscard]] IBPMD_MAD_API Diagnosis diagnose_partition(PKey wanted, Guid port,
                                                         std::span<const PKey> pkey_table);

// What a port's link runs at. A group that asks for more of either does not admit it.
struct LinkLimits {
  Mtu mtu{};
  std::uint32_t mbps = 0;  // The nominal rate, such as 56000 for 4xFDR.
};

// The SA has one status for every mismatch between a port and a group. To tell which it is, ask
// this after such a failure. Nothing if the failure needs no further question.
[[nodiscard]] IBPMD_MAD_API std::optional<Query<McMemberRecord>> question_after(
    const Request& join, const Failure& failure);

// `group` is the answer to that question, if there was one.
[[nodiscard]] IBPMD_MAD_API Diagnosis
diagnose_join(const Request& join, const Failure& failure, const LinkLimits& link,
              const std::optional<Reply<McMemberRecord>>& group);

}  // namespace ibpmd::mad
