#include "ibpmd/sim/daemon/faults.hpp"

#include <infiniband/verbs.h>

namespace ibpmd::sim {
namespace {

using NoticeKind = protocol::Notice::Kind;

struct FaultSyntax {
  std::string_view kind;
  std::string_view arguments;
  size_t least, most;
  bool needs_adapter;
};

constexpr FaultSyntax kFaultKinds[] = {
    {"fatal", "[twice|silent] [keep-link] [MS]", 0, 3, true},
    {"wedge", "", 0, 0, true},
    {"unwedge", "", 0, 0, true},
    {"remove", "", 0, 0, true},
    {"add", "[NAME]", 0, 1, true},
    {"rename", "NAME", 1, 1, true},
    {"cq-overrun", "", 0, 0, true},
    {"stall", "[always]", 0, 1, true},
    {"link-down", "", 0, 0, false},
    {"link-up", "", 0, 0, false},
    {"degrade", "RATE", 1, 1, false},
    {"flap", "[every MS]", 0, 2, false},
    {"errors", "COUNTER N [every MS]", 2, 4, false},
    {"lid-change", "", 0, 0, true},
    {"fail-command", "N [ERRNO]", 1, 2, true},
    {"mad-delay", "MS", 1, 1, false},
    {"mad-loss", "P", 1, 1, false},
    {"sa-restrict", "", 0, 0, false},
    {"loss", "P", 1, 1, true},
    {"clear", "", 0, 0, false},
};

const FaultSyntax& check_syntax(const Words& words) {
  const auto* syntax = std::ranges::find(kFaultKinds, words.size() < 2 ? "" : words[1],
                                         [](const FaultSyntax& s) { return std::string(s.kind); });
  if (syntax == std::end(kFaultKinds)) {
    std::string kinds;
    for (const FaultSyntax& known : kFaultKinds)
      kinds += fmt::format("\n  {} {}", known.kind, known.arguments);
    fail("{}; the kinds are:{}",
         words.size() < 2 ? "give a host and a kind of fault" : "no fault '" + words[1] + "'",
         kinds);
  }
  if (words.size() - 2 < syntax->least || words.size() - 2 > syntax->most)
    fail("usage: ibpmd-sim fault HOST {} {}", syntax->kind, syntax->arguments);
  return *syntax;
}

Duration parse_milliseconds(std::string_view what, std::string_view text) {
  return std::chrono::round<Duration>(
      std::chrono::duration<double, std::milli>(parse_decimal(what, text, 3'600'000)));
}

int parse_errno(const std::string& name) {
  for (int error = 1; error <= EHWPOISON; ++error)
    if (const char* known = strerrorname_np(error); known && name == known) return error;
  fail("fail-command takes an errno's name, such as ENOMEM, not '{}'", name);
}

void check_name_is_free(const Device& device, const std::string& name) {
  check_device_name(name);
  for (const Device& other : device.host.devices)
    if ((&other != &device && other.name == name) ||
        (other.has(&PortTraits::multi_plane) && other.smi_name() == name))
      fail("{} already has a device {}", device.host.name, name);
}

}  // namespace

void Faults::inject(const Words& words, const Managers::Done& done) {
  const FaultSyntax& syntax = check_syntax(words);
  const std::string& kind = words[1];
  const Words arguments(words.begin() + 2, words.end());
  const std::string& target = words[0] == "sm" ? managers_.usual_host().name : words[0];
  if (LinkFaults::is_kind(kind) || (kind == "clear" && links_.find_switch_port(target))) {
    links_.inject(target, kind, arguments);
    return done("");
  }
  if (const Port* port = links_.find_switch_port(target))
    fail("{} is no fault of a link; give a host, or a switch such as {}", kind,
         subnet_.host_port(*port->node.port(0)).device.host.name);
  std::vector<HostPort*> ports = subnet_.find_ports(target);
  if (kind == "clear") links_.inject(target, kind, arguments);
  if (syntax.needs_adapter)
    std::erase_if(ports, [](const HostPort* port) { return port->port.node.is_switch(); });
  if (ports.empty()) fail("{} has no adapter for the fault {}", words[0], kind);
  if ((kind == "add" || kind == "rename") && !arguments.empty() &&
      &ports.front()->device != &ports.back()->device)
    fail("say which device gets the name, as in {}/{}", ports[0]->device.host.name,
         ports[0]->device.name);

  const Device* last = nullptr;
  for (HostPort* port : ports) {
    if (std::exchange(last, &port->device) != &port->device)
      inject_on_device(port->device, kind, arguments);
    inject_on_port(*port, kind, arguments);
  }
  subnet_.invalidate_routes();
  // OpenSM may have given the node up, and would look again only at its next periodic sweep.
  if ((kind == "clear" || kind == "unwedge") && subnet_.take_missed_smps()) managers_.sweep();
  if (kind == "lid-change") return managers_.restart_all(done);
  done("");
}

void Faults::inject_on_device(Device& device, const std::string& kind, const Words& arguments) {
  if (kind == "fatal") {
    fatal(device, parse_reset(arguments));
  } else if (kind == "wedge" || kind == "unwedge") {
    device.wedged = kind == "wedge";
  } else if (kind == "remove") {
    remove(device, true, false);
  } else if (kind == "add") {
    add(device, arguments.empty() ? device.name : arguments[0]);
  } else if (kind == "rename") {
    rename(device, arguments[0]);
  } else if (kind == "cq-overrun") {
    subnet_.processes().notify(device, NoticeKind::kOverrun);
  } else if (kind == "stall") {
    if (!arguments.empty() && arguments[0] != "always")
      fail("stall takes 'always' or nothing, not '{}'", arguments[0]);
    PortBoard& board = *device.ports.front().board;
    board.stalled_below = arguments.empty() ? ++board.epoch : ~0U;
  } else if (kind == "fail-command") {
    device.injected_error = arguments.size() > 1 ? parse_errno(arguments[1]) : EBUSY;
    device.commands_until_failure = parse_count(kind, arguments[0], 0, 1'000'000'000);
  } else if (kind == "clear") {
    device.wedged = false;
    device.commands_until_failure = 0;
    device.ports.front().board->stalled_below = 0;
  }
}

void Faults::inject_on_port(HostPort& port, const std::string& kind, const Words& arguments) {
  if (kind == "lid-change") {
    change_lid(port);
  } else if (kind == "mad-delay") {
    port.mad_delay = parse_milliseconds(kind, arguments[0]);
  } else if (kind == "mad-loss") {
    port.mad_loss = parse_decimal(kind, arguments[0], 1);
  } else if (kind == "sa-restrict") {
    port.sa_restricted = true;
  } else if (kind == "loss") {
    port.board->loss = parse_decimal(kind, arguments[0], 1);
  } else if (kind == "clear") {
    port.mad_delay = {};
    port.sa_restricted = false;
    port.board->loss = port.mad_loss = 0;
  }
}

Faults::Reset Faults::parse_reset(const Words& arguments) {
  Reset reset;
  const auto is_time = [](const std::string& word) {
    return !word.empty() && std::isdigit(word[0]);
  };
  const auto is_event = [](const std::string& word) { return word == "twice" || word == "silent"; };
  if (std::ranges::count_if(arguments, is_time) > 1 ||
      std::ranges::count_if(arguments, is_event) > 1)
    fail("fatal takes one time, and one of twice and silent");
  for (const std::string& word : arguments) {
    if (is_event(word))
      reset.events = word == "twice" ? 2 : 0;
    else if (word == "keep-link")
      reset.keep_link = true;
    else
      reset.time = parse_milliseconds("besides twice, silent and keep-link, fatal", word);
  }
  return reset;
}

// The firmware dies, and then the driver unregisters the device and registers it anew.
void Faults::fatal(Device& device, const Reset& reset) {
  if (device.health != Health::kWorking) return;
  const auto unregister = [this, &device, reset] {
    remove(device, reset.events == 2, reset.keep_link);
    if (reset.time == Duration{}) return add(device, device.name);
    device.reset.start(reset.time / 2, [this, &device] { add(device, device.name); });
  };
  stop_firmware(device, reset.keep_link);
  if (reset.events > 0)
    subnet_.processes().notify(device, NoticeKind::kEvent, IBV_EVENT_DEVICE_FATAL);
  if (reset.events == 0 || reset.time == Duration{}) return unregister();
  device.reset.start(reset.time / 2, unregister);
}

void Faults::stop_firmware(Device& device, bool keep_link) {
  device.health = Health::kFailed;
  device.wedged = false;  // The reset ends the commands that were waiting.
  for (HostPort& port : device.ports) {
    port.board->working = 0;
    if (keep_link) continue;
    port.port.powered = false;
    subnet_.fabric().retrain(port.port);
  }
  subnet_.invalidate_routes();
}

void Faults::remove(Device& device, bool with_event, bool keep_link) {
  device.reset.cancel();
  if (device.health == Health::kRemoved) return;
  stop_firmware(device, keep_link);
  // OpenSM would only spin on its dead descriptor.
  if (std::ranges::any_of(device.ports, [](const HostPort& port) {
        return get(port.port.info, port_info::kCapabilities) & port_info::kIsSm;
      }))
    managers_.stop(device.host);
  device.health = Health::kRemoved;
  device.qps.clear();
  device.attachments.clear();
  for (HostPort& port : device.ports) {
    port.board->registered = 0;
    for (PortFile* file : std::exchange(port.files, {})) file->revoke();
  }
  subnet_.sysfs().remove(device);
  if (with_event) subnet_.processes().notify(device, NoticeKind::kEvent, IBV_EVENT_DEVICE_FATAL);
  subnet_.processes().notify(device, NoticeKind::kRemoved);
}

void Faults::add(Device& device, const std::string& name) {
  check_name_is_free(device, name);
  if (device.health == Health::kWorking) {
    if (name == device.name) return;
    fail("{}/{} is present; remove it first", device.host.name, device.name);
  }
  remove(device, false, true);
  subnet_.processes().collect();
  for (HostPort& port : device.ports) {
    port.tallies_at_reset = subnet_.processes().tallies(port);
    if (port.port.powered) continue;
    port.port.power_on();
    port.port.counters = {};
    port.port.powered = !port.traits.ethernet;
    subnet_.port_changed(port);
  }
  device.name = name;
  device.health = Health::kWorking;
  ++device.incarnation;
  subnet_.sysfs().add(device);
  for (HostPort& port : device.ports) {
    port.board->registered = port.board->working = device.incarnation;
    if (port.port.state() == PortState::kDown) subnet_.fabric().retrain(port.port);
  }
  subnet_.invalidate_routes();
}

// As udev does, some time after the device has appeared. Nothing that is open notices.
void Faults::rename(Device& device, const std::string& name) {
  check_name_is_free(device, name);
  if (device.health == Health::kRemoved)
    fail("{}/{} is removed; use 'add {}'", device.host.name, device.name, name);
  const std::string old_name = std::exchange(device.name, name);
  subnet_.sysfs().rename(device, old_name);
}

// OpenSM remembers each port's LID for as long as it runs, so the caller restarts it.
void Faults::change_lid(HostPort& port) {
  Lid highest{};
  for (const HostPort* other : subnet_.ports())
    highest = std::max({highest, other->port.planned_lid, other->port.lid()});
  const Lid next{static_cast<uint16_t>((raw(highest) | port.port.path_mask()) + 1)};
  if (!is_unicast(next)) fail("the subnet has no higher LID left");
  port.port.planned_lid = next;
  subnet_.fabric().retrain(port.port);
}

}  // namespace ibpmd::sim
