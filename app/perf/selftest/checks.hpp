// The parts of the self-test, in the order in which they run.
#pragma once

#include "ibpmd/mad/client.hpp"
#include "ibpmd/mad/diagnosis.hpp"
#include "perf/selftest/findings.hpp"

namespace ibpmd::perf {

// The port under test.
struct Adapter {
  std::string device;
  std::uint8_t port = 0;
  Lid lid{};
  Gid gid;
  PKey pkey{};
  std::uint16_t pkey_index = 0;
  bool needs_grh = false;
  bool mlx5 = false;
  Mtu active_mtu{};
  mad::McMemberRecord broadcast;
};

// Nothing if the other parts cannot run.
[[nodiscard]] std::optional<Adapter> check_setup(const Settings& settings,
                                                 const app::Words& eal_arguments,
                                                 Findings& findings, Report& report);

// Through libibverbs alone, on queue pairs of its own.
void check_adapter(const Adapter& adapter, Findings& findings);
void check_multicast_echo(const Adapter& adapter, const mad::McMemberRecord& group,
                          Findings& findings);

// Asks the SA whatever more it takes to name the cause.
[[nodiscard]] Finding explain_failed_join(mad::Client& client, const Adapter& adapter,
                                          const mad::Request& join, const mad::Failure& failure);

// With a multicast group of its own, so that no other membership of the port is touched.
void check_manager(const Adapter& adapter, Findings& findings);

// Through two net_ib ports. Needs EAL.
void check_paths(const Settings& settings, const Adapter& adapter, Findings& findings,
                 Report& report);
void measure_rates(const Settings& settings, const Adapter& adapter, Findings& findings);

}  // namespace ibpmd::perf
