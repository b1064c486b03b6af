#include "arguments.hpp"

#include <filesystem>
#include <set>

#include "ibpmd/sim/fabric/topology.hpp"

namespace ibpmd::sim {

const std::string_view kUsage = R"(usage: ibpmd-sim COMMAND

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
  --hosts N                  hosts on one switch (2)
  --devices N, --ports N     devices on each host, and ports on each device (1, 1)
  --topology FILE            the subnet, as ibnetdiscover prints it
  --partitions FILE          OpenSM's partitions file
  --hca mlx5|mlx4            the kind of adapter (mlx5)
  --device-name NAME         each host's first device (mlx5_0)
  --rate RATE                of each link, such as 4xEDR or NDR
  --set TARGET:PROPERTY,...  devices=N, ports=N, ethernet, down, forbidden, no-umad,
                             umad-forbidden, no-issm, no-qp0, grh-required, mtu=BYTES,
                             max-groups=N
  --enforce-memlock          hold registered memory to `ulimit -l`, even for root
  --seed N                   for loss and mad-loss (1)
  --no-sm                    start no subnet manager
  --sm-host HOST             where OpenSM runs (the first switch, s1)
  --standby-sm HOST          run a second OpenSM there
  --sm-option KEY=VALUE      a line for OpenSM's configuration file

Kinds of fault:
  fatal [twice|silent] [keep-link] [MS]    reset the adapter, with no completions
  wedge, unwedge                           commands hang
  remove, add [NAME]                       the device goes, and returns
  cq-overrun                               every completion queue overruns
  stall [always]                           completions stop, with no event
  link-down, link-up, lid-change
  fail-command N [ERRNO]                   the Nth command from now fails
  mad-delay MS, mad-loss P, loss P         P is from 0 to 1
  clear                                    ends wedge, stall, fail-command, delay and loss
)";

namespace {

// Takes "--name value" and "--name=value" alike.
class OptionReader {
 public:
  explicit OptionReader(const Words& words) : words_(words) {}

  bool next() {
    if (attached_) fail("{} takes no value", name);
    if (at_ == words_.size()) return false;
    name = words_[at_++];
    if (const size_t equals = name.find('=');
        name.starts_with("--") && equals != std::string::npos) {
      attached_ = name.substr(equals + 1);
      name.resize(equals);
    }
    return true;
  }

  std::string value() {
    if (attached_) return *std::exchange(attached_, std::nullopt);
    if (at_ == words_.size()) fail("{} needs a value", name);
    return words_[at_++];
  }

  [[nodiscard]] Words rest() const { return {words_.begin() + at_, words_.end()}; }

  std::string name;

 private:
  const Words& words_;
  size_t at_ = 0;
  std::optional<std::string> attached_;
};

Hca parse_hca(const std::string& text) {
  if (text != "mlx5" && text != "mlx4") fail("--hca is mlx5 or mlx4, not '{}'", text);
  return text == "mlx5" ? Hca::kMlx5 : Hca::kMlx4;
}

LinkRate parse_rate(const std::string& text) {
  const auto rate = LinkRate::parse(text);
  if (!rate)
    fail("--rate is SDR, DDR, QDR, FDR, EDR, HDR or NDR, with a width if not 4x; not '{}'", text);
  return *rate;
}

std::string parse_sm_option(std::string text) {
  const size_t separator = text.find_first_of("= ");
  if (separator == std::string::npos)
    fail("--sm-option takes KEY=VALUE, such as consolidate_ipv6_snm_req=TRUE, not '{}'", text);
  text[separator] = ' ';
  return text;
}

std::string parse_path(OptionReader& reader) {
  const std::string path = reader.value();
  if (path.empty()) fail("{} needs a file name", reader.name);
  return std::filesystem::absolute(path);
}

}  // namespace

UpCommand parse_up(const Words& words) {
  UpCommand command;
  UpOptions& options = command.options;
  std::set<std::string> given;
  for (OptionReader reader(words); reader.next(); given.insert(reader.name)) {
    const std::string& name = reader.name;
    if (name == "--hosts")
      options.hosts = parse_count(name, reader.value(), 1, 16000);
    else if (name == "--devices")
      options.devices = parse_count(name, reader.value(), 0, kMaxHostPorts);
    else if (name == "--ports")
      options.ports = parse_count(name, reader.value(), 1, kMaxAdapterPorts);
    else if (name == "--topology")
      options.topology = parse_path(reader);
    else if (name == "--partitions")
      options.partitions = parse_path(reader);
    else if (name == "--hca")
      options.hca = parse_hca(reader.value());
    else if (name == "--device-name")
      check_device_name(options.device_name = reader.value());
    else if (name == "--rate")
      options.rate = parse_rate(reader.value());
    else if (name == "--set")
      options.settings.push_back(reader.value());
    else if (name == "--enforce-memlock")
      options.enforce_memlock = true;
    else if (name == "--seed")
      options.seed = parse_count(name, reader.value(), 0, ~0ULL);
    else if (name == "--no-sm")
      command.start_sm = false;
    else if (name == "--sm-host")
      options.sm_host = reader.value();
    else if (name == "--standby-sm")
      command.standby_host = reader.value();
    else if (name == "--sm-option")
      options.sm_options.push_back(parse_sm_option(reader.value()));
    else
      fail("up has no option '{}'; see ibpmd-sim --help", name);
  }
  for (const auto& [one, other] : {std::pair{"--topology", "--hosts"},
                                   {"--topology", "--devices"},
                                   {"--topology", "--ports"},
                                   {"--no-sm", "--standby-sm"}})
    if (given.contains(one) && given.contains(other)) fail("give {} or {}, not both", one, other);
  return command;
}

Words parse_sm(const Words& words) {
  OptionReader reader(words);
  if (!reader.next() ||
      !std::set<std::string>{"start", "stop", "restart", "reload"}.contains(reader.name))
    fail("sm takes start, stop, restart or reload");
  const std::string action = reader.name;
  const bool starts = action.ends_with("start");
  Words request{"sm", action, "", ""};
  while (reader.next()) {
    if (starts && reader.name == "--") {
      for (const std::string& word : reader.rest()) request.push_back(word);
      break;
    }
    if (starts && reader.name == "--priority")
      request[3] = std::to_string(parse_count(reader.name, reader.value(), 0, 15));
    else if (action != "reload" && request[2].empty() && !reader.name.starts_with('-'))
      request[2] = reader.name;
    else
      fail("sm {} does not take '{}'; see ibpmd-sim --help", action, reader.name);
  }
  return request;
}

}  // namespace ibpmd::sim
