// Failures in words.
#pragma once

#include <string_view>

#include "ibpmd/mad/message.hpp"

namespace ibpmd::mad {

// Puts what was asked, and of whom, before the cause. `sa` stands in for a missing address.
[[nodiscard]] Failure failure_of(const Request& request, Lid sa, Failure::Kind kind,
                                 std::string_view cause, std::uint16_t status = 0);

[[nodiscard]] std::string explain_status(Class mgmt_class, std::uint16_t status);

}  // namespace ibpmd::mad
