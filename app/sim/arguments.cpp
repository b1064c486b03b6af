#include "arguments.hpp"

#include <filesystem>
#include <set>

#include "ibpmd/cli/options.hpp"
#include "ibpmd/sim/fabric/topology.hpp"

namespace ibpmd::sim {

namespace {

constexpr std::string_view kCommands = R"(usage: ibpmd-sim COMMAND

Simulates an InfiniBand subnet beneath libibverbs and libibumad, managed by OpenSM.
Its state is in the folder $IBPMD_SIM_DIR, so several can run at once.

  up [OPTIONS]               start a subnet, and return when its SA answers
  exec HOST -- COMMAND       become COMMAND, on that host (h1, h2, ...)
  status [--json]            show hosts, LIDs, groups and live adapter resources
  capture FILE               write every packet for Wireshark, until interrupted
  fault TARGET KIND          break HOST, HOST/DEVICE, HOST/DEVICE/PORT, sm or all
  sm start|stop|restart [HOST] [--priority N] [-- OPENSM-ARGUMENTS]
  sm reload                  read the partitions file again
  down                       stop the subnet

Options of up:
)";

constexpr std::string_view kFaults = R"(
Kinds of fault:
  fatal [twice|silent] [keep-link] [MS]    reset the adapter, with no completions
  wedge, unwedge                           commands hang
  remove, add [NAME]                       the device goes, and returns
  cq-overrun                               every completion queue overruns
  stall [always]                           completions stop, with no event
  link-down, link-up, lid-change
  degrade RATE, flap [every MS]            of any link, such as s1/3; RATE is 1x, FDR or 1xFDR
  errors COUNTER N [every MS]              raise a counter, such as SymbolErrorCounter
  rename NAME                              udev renames the device
  sa-restrict                              for `sm`: the SA drops most table queries
  fail-command N [ERRNO]                   the Nth command from now fails
  mad-delay MS, mad-loss P, loss P         P is from 0 to 1
  clear                                    ends wedge, stall, fail-command, delay and loss
)";

constexpr std::string_view kHint = "see ibpmd-sim --help";

Hca parse_hca(const std::string& text) {
  if (text != "mlx5" && text != "mlx4") fail("--hca is mlx5 or mlx4, not '{}'", text);
  return text == "mlx5" ? Hca::kMlx5 : Hca::kMlx4;
}

LinkRate parse_rate(const std::string& text) {
  const auto rate = LinkRate::parse(text);
  if (!rate)
    fail("--rate is SDR, DDR, QDR, FDR, EDR, HDR, NDR or XDR, with a width if not 4x; not '{}'",
         text);
  return *rate;
}

std::string parse_sm_option(std::string text) {
  const size_t separator = text.find_first_of("= ");
  if (separator == std::string::npos)
    fail("--sm-option takes KEY=VALUE, such as consolidate_ipv6_snm_req=TRUE, not '{}'", text);
  text[separator] = ' ';
  return text;
}

cli::Options up_options(UpCommand& command) {
  using Text = const std::string&;
  UpOptions& up = command.options;
  return {
      {"hosts", "N", "hosts on one switch (2)",
       [&](Text text) { up.hosts = cli::to_number(text, "--hosts", 1, 16000); }},
      {"devices", "N", "devices on each host (1)",
       [&](Text text) { up.devices = cli::to_number(text, "--devices", 0, kMaxHostPorts); }},
      {"ports", "N", "ports on each device (1)",
       [&](Text text) { up.ports = cli::to_number(text, "--ports", 1, kMaxAdapterPorts); }},
      {"topology", "FILE", "the subnet, as ibnetdiscover prints it",
       [&](Text path) { up.topology = std::filesystem::absolute(path); }},
      {"partitions", "FILE", "OpenSM's partitions file",
       [&](Text path) { up.partitions = std::filesystem::absolute(path); }},
      {"hca", "mlx5|mlx4", "the kind of adapter (mlx5)",
       [&](Text text) { up.hca = parse_hca(text); }},
      {"device-name", "NAME", "each host's first device (mlx5_0)",
       [&](Text name) { check_device_name(up.device_name = name); }},
      {"rate", "RATE", "of each link, such as 4xEDR or NDR",
       [&](Text text) { up.rate = parse_rate(text); }},
      {"set", "TARGET:PROPERTY",
       "devices=N, ports=N, ethernet, down, forbidden, no-umad,\n"
       "umad-forbidden, no-issm, no-qp0, grh-required, mtu=BYTES,\n"
       "max-groups=N, no-write-combining, multi-plane,\n"
       "no-compact-av, survives-overlong,\n"
       "relaxed-ordering=HOW; commas join several",
       [&](Text text) { up.settings.push_back(text); }, 0, true},
      {"enforce-memlock", "", "hold registered memory to `ulimit -l`, even for root",
       [&](Text) { up.enforce_memlock = true; }},
      {"seed", "N", "for loss and mad-loss (1)",
       [&](Text text) { up.seed = cli::to_number(text, "--seed", 0, UINT64_MAX); }},
      {"no-sm", "", "start no subnet manager", [&](Text) { command.start_sm = false; }},
      {"sm-host", "HOST", "where OpenSM runs (the first switch, s1)",
       [&](Text host) { up.sm_host = host; }},
      {"standby-sm", "HOST", "run a second OpenSM there",
       [&](Text host) { command.standby_host = host; }},
      {"sm-option", "KEY=VALUE", "a line for OpenSM's configuration file",
       [&](Text text) { up.sm_options.push_back(parse_sm_option(text)); }, 0, true},
  };
}

}  // namespace

std::string usage() {
  UpCommand unused;
  return fmt::format("{}{}{}", kCommands, cli::describe_options(up_options(unused)), kFaults);
}

UpCommand parse_up(const Words& words) {
  UpCommand command;
  std::set<std::string> given;
  cli::Options options = up_options(command);
  for (cli::Option& option : options) {
    option.take = [&given, name = option.name, take = option.take](const std::string& text) {
      given.insert(name);
      take(text);
    };
  }
  if (const Words rest = cli::parse_options(words, options, kHint); !rest.empty())
    cli::fail("up takes only options, not '{}'; {}", cli::excerpt(rest.front()), kHint);
  for (const auto& [one, other] : {std::pair{"topology", "hosts"},
                                   {"topology", "devices"},
                                   {"topology", "ports"},
                                   {"no-sm", "standby-sm"}})
    if (given.contains(one) && given.contains(other))
      fail("give --{} or --{}, not both", one, other);
  return command;
}

Words parse_sm(const Words& words) {
  const auto divider = std::ranges::find(words, "--");
  std::string priority;
  const cli::Option priority_option{"priority", "N", "", [&](const std::string& text) {
                                      priority =
                                          std::to_string(cli::to_number(text, "--priority", 0, 15));
                                    }};
  const Words own = cli::parse_options({words.begin(), divider}, {priority_option}, kHint);
  if (own.empty() || !std::set<std::string>{"start", "stop", "restart", "reload"}.contains(own[0]))
    fail("sm takes start, stop, restart or reload");
  const std::string& action = own[0];
  const auto refuse = [&](std::string_view word) {
    cli::fail("sm {} does not take '{}'; {}", action, cli::excerpt(word), kHint);
  };
  if (const size_t most = action == "reload" ? 1 : 2; own.size() > most) refuse(own[most]);
  if (!action.ends_with("start") && (!priority.empty() || divider != words.end()))
    refuse(priority.empty() ? "--" : "--priority");

  Words request{"sm", action, own.size() > 1 ? own[1] : "", priority};
  if (divider != words.end()) request.insert(request.end(), divider + 1, words.end());
  return request;
}

Words parse_operands(const Words& words) { return cli::parse_options(words, {}, kHint); }

}  // namespace ibpmd::sim
