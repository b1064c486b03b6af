#include "log.hpp"

#include <algorithm>
#include <array>

namespace ibpmd::driver {
namespace {

RTE_LOG_REGISTER(log_type, pmd.net.ib, NOTICE)

}  // namespace

void write_log(Level level, std::string_view port, fmt::string_view format,
               fmt::format_args arguments) noexcept {
  const auto dpdk_level = static_cast<std::uint32_t>(level);
  if (!rte_log_can_log(log_type, dpdk_level)) return;
  // On the stack, so that running out of memory can be logged too.
  std::array<char, 1024> line;
  const auto end = fmt::vformat_to_n(line.data(), line.size(), format, arguments);
  rte_log(dpdk_level, log_type, "%.*s: %.*s\n", static_cast<int>(port.size()), port.data(),
          static_cast<int>(std::min(end.size, line.size())), line.data());
}

}  // namespace ibpmd::driver
