// The log type pmd.net.ib. Not for the command thread, which may outlive DPDK.
#pragma once

#include <fmt/core.h>
#include <rte_log.h>

#include <string_view>

namespace ibpmd::driver {

enum class Level : std::uint32_t {
  kError = RTE_LOG_ERR,
  kWarning = RTE_LOG_WARNING,
  kNotice = RTE_LOG_NOTICE,
  kInfo = RTE_LOG_INFO,
  kDebug = RTE_LOG_DEBUG,
};

void write_log(Level level, std::string_view port, fmt::string_view format,
               fmt::format_args arguments) noexcept;

template <class... Arguments>
void log(Level level, std::string_view port, fmt::format_string<Arguments...> format,
         Arguments&&... arguments) noexcept {
  write_log(level, port, format, fmt::make_format_args(arguments...));
}

}  // namespace ibpmd::driver
