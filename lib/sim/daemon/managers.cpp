#include "ibpmd/sim/daemon/managers.hpp"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>
#include <filesystem>

#include "ibpmd/sim/daemon/environment.hpp"

namespace ibpmd::sim {
namespace {

using namespace std::chrono_literals;

constexpr Duration kStartLimit = 120s, kProbeInterval = 5ms, kSurveyTimeout = 2s,
                   kSweepReminder = 1s;
constexpr unsigned kSmInfoAttribute = 0x20, kSaClassPortInfo = 0x01, kMemberRecord = 0x38;
constexpr Field kSmState{(64 + 20) * 8 + 4, 4}, kMKeyOfSmp{24 * 8, 64}, kSaKey{36 * 8, 64},
    kSaRecordWords{44 * 8, 16};
constexpr Field kMemberQKey{256, 32}, kMemberMlid{288, 16}, kMemberMtu{306, 6},
    kMemberPKey{320, 16}, kMemberJoinState{388, 4};
constexpr unsigned kSmStandby = 2, kSmMaster = 3, kMainPriority = 8;

// A standby takes over in about 3 s. The rest keeps OpenSM away from the machine's own files.
constexpr std::string_view kSmDefaults =
    "sminfo_polling_timeout 1000\npolling_retry_number 2\nforce_log_flush TRUE\n"
    "log_max_size 16\nsingle_thread TRUE\nqos_policy_file /dev/null\n"
    "prefix_routes_file /dev/null\n";

void add_groups(ByteView table, std::map<Gid, Managers::Group>& groups) {
  if (table.empty()) return;
  const size_t stride = get(table, kSaRecordWords) * 8;
  if (stride < kMemberJoinState.end_byte() || get(table, mad::kStatus) != 0) return;
  for (size_t at = mad::rmpp_data_offset(mad::kSubnetAdmin); at + stride <= table.size();
       at += stride) {
    const ByteView record = table.subspan(at, stride);
    Managers::Group& group = groups[load<Gid>(record.data())];
    group.mlid = get<Lid>(record, kMemberMlid);
    group.pkey = get<PKey>(record, kMemberPKey);
    group.qkey = get<QKey>(record, kMemberQKey);
    group.mtu = get<Mtu>(record, kMemberMtu);
    if (const auto member = load<Gid>(&record[sizeof(Gid)]); member.guid() != Guid{})
      group.members.emplace_back(member, get<unsigned>(record, kMemberJoinState));
  }
}

}  // namespace

struct Managers::Manager {
  Manager(HostPort& host_port, Scheduler& scheduler) : port(host_port), probe(scheduler) {}

  // What it has written to a file since the mark.
  [[nodiscard]] std::string news(const char* file, size_t mark) const {
    const std::string text = read_text(folder + file);
    return text.substr(mark <= text.size() ? mark : 0);
  }

  HostPort& port;
  Launch launch;
  std::string folder;
  pid_t pid = 0;
  unsigned state = 0;
  Timer probe;
  Instant give_up;
  size_t log_mark = 0;
  std::vector<Done> waiting;
};

Managers::Managers(Subnet& subnet) : subnet_(subnet) {}

// OpenSM can hang, deaf to SIGTERM, when its fabric goes first.
Managers::~Managers() {
  while (!running_.empty()) stop(*running_.begin()->first);
}

Host& Managers::usual_host() {
  if (!subnet_.options().sm_host.empty()) return subnet_.find_host(subnet_.options().sm_host);
  const auto first_switch = std::ranges::find_if(subnet_.hosts(), &Host::is_switch);
  return first_switch != subnet_.hosts().end() ? *first_switch : subnet_.hosts().front();
}

void Managers::start(Host& host, const Launch& launch, Done done) {
  if (running_.contains(&host)) {
    if (launch.priority || !launch.arguments.empty())
      fail("OpenSM already runs on {}; use `sm restart` to change its options", host.name);
    running_[&host]->waiting.push_back(std::move(done));
    running_[&host]->give_up = Clock::now() + kStartLimit;
    if (running_[&host]->waiting.size() == 1) await_ready(running_[&host]);
    return;
  }
  const std::vector<HostPort*> ports = subnet_.find_ports(host.name);
  const auto port = std::ranges::find_if(ports, [](const HostPort* p) {
    return p->has_issm() && !p->traits.umad_forbidden && p->port.state() > PortState::kDown;
  });
  if (port == ports.end())
    fail("OpenSM cannot run on {}: it needs a port with a link, QP0, umad and issm", host.name);

  Launch& remembered = last_launch_[&host];
  if (launch.priority) remembered.priority = launch.priority;
  if (!launch.arguments.empty()) remembered.arguments = launch.arguments;
  const auto manager = std::make_shared<Manager>(**port, subnet_.loop().scheduler());
  manager->launch = remembered;
  if (!remembered.priority) manager->launch.priority = &host == &usual_host() ? kMainPriority : 0;
  manager->folder = subnet_.folder() + "/opensm-" + host.name;
  subnet_.sysfs().publish(host);
  write_partitions();
  write_configuration(*manager);
  spawn(*manager);
  running_[&host] = manager;
  manager->waiting.push_back(std::move(done));
  manager->give_up = Clock::now() + kStartLimit;
  await_ready(manager);
}

// OpenSM gets a copy, because it takes no byte-order mark or carriage return.
void Managers::write_partitions() {
  const std::string& source = subnet_.options().partitions;
  write_text(subnet_.folder() + "/partitions.new",
             source.empty() ? "Default=0x7fff,ipoib:ALL=full;\n" : cli::load_text(source) + "\n");
  std::filesystem::rename(subnet_.folder() + "/partitions.new",
                          subnet_.folder() + "/partitions.conf");
}

void Managers::write_configuration(const Manager& manager) {
  std::filesystem::remove_all(manager.folder);
  std::filesystem::create_directory(manager.folder);
  std::string configuration(kSmDefaults), lids;
  for (const std::string& line : subnet_.options().sm_options) configuration += line + "\n";
  write_text(manager.folder + "/opensm.conf", configuration);
  for (const HostPort* port : subnet_.ports())
    lids += fmt::format("{0:#018x} {1:#06x} {2:#06x}\n\n", raw(port->port.guid()),
                        raw(port->port.planned_lid),
                        raw(port->port.planned_lid) + port->port.planned_lid_count() - 1);
  write_text(manager.folder + "/guid2lid", lids);
  for (const char* file : {"/opensm.log", "/output"}) write_text(manager.folder + file, "");
}

void Managers::spawn(Manager& manager) {
  Words command{"opensm",
                "-F",
                "opensm.conf",
                "-f",
                "opensm.log",
                "-P",
                "../partitions.conf",
                "-g",
                fmt::format("{:#x}", raw(manager.port.port.guid())),
                "-p",
                std::to_string(*manager.launch.priority)};
  command.insert(command.end(), manager.launch.arguments.begin(), manager.launch.arguments.end());
  manager.pid = fork();
  if (manager.pid < 0) fail("cannot start OpenSM: {}", std::strerror(errno));
  if (manager.pid != 0) return;

  prctl(PR_SET_PDEATHSIG, SIGKILL);
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  if (chdir(manager.folder.c_str()) != 0) _exit(127);
  const int output = open("output", O_WRONLY | O_APPEND | O_CLOEXEC);
  for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) dup2(output, stream);
  for (const char* variable : {"OSM_CACHE_DIR", "OSM_TMP_DIR"}) setenv(variable, ".", 1);
  const char* path = getenv("PATH");
  setenv("PATH", fmt::format("{}:/usr/sbin:/usr/local/sbin", path ? path : "").c_str(), 1);
  unsetenv("LD_PRELOAD");
  become_on_host(manager.port.device.host.name, subnet_.options().preload, command);
  dprintf(STDERR_FILENO, "cannot run opensm: %s. Install the package opensm.", strerror(errno));
  _exit(127);
}

void Managers::stop(Host& host) {
  const auto entry = running_.extract(&host);
  if (!entry) return;
  Manager& manager = *entry.mapped();
  kill(manager.pid, SIGKILL);
  waitpid(manager.pid, nullptr, 0);
  manager.pid = 0;
  finish(manager, "OpenSM was stopped before it was ready");
}

void Managers::reap() {
  std::erase_if(running_, [this](const auto& entry) {
    Manager& manager = *entry.second;
    if (waitpid(manager.pid, nullptr, WNOHANG) <= 0) return false;
    manager.pid = 0;
    const std::string output = manager.news("/output", 0);
    finish(manager,
           fmt::format("OpenSM ended; see {}/opensm.log. It said:\n{}", manager.folder,
                       output.substr(output.size() - std::min<size_t>(output.size(), 600))));
    return true;
  });
}

void Managers::finish(Manager& manager, std::string error) {
  manager.probe.cancel();
  if (error.empty()) {
    const std::string log = manager.news("/opensm.log", manager.log_mark);
    if (const size_t at = log.find("PARSE ERROR"); at != std::string::npos)
      error = fmt::format("OpenSM cannot read {}: {}", subnet_.options().partitions,
                          log.substr(at, log.find('\n', at) - at));
  }
  for (const Done& done : std::exchange(manager.waiting, {})) done(error);
}

// Asks from the manager's own port, through an agent that lasts for one transaction.
void Managers::ask(HostPort& port, Bytes mad, Duration timeout, Answer answer) {
  const auto mad_class = get<uint8_t>(mad, mad::kClass);
  const bool is_sa = mad_class == mad::kSubnetAdmin;
  const auto agent = std::make_shared<MadAgent*>();
  const auto complete = [this, &port, agent, then = std::move(answer)](const Bytes& reply) {
    subnet_.loop().defer([&port, agent, then, reply] {
      if (!*agent) return;
      port.mads.remove(std::exchange(*agent, nullptr));
      then(reply);
    });
  };
  const Qpn qp = is_sa ? mad::kGsiQp : mad::kSmiQp;
  *agent =
      port.mads.add({qp, mad_class, get<uint8_t>(mad, mad::kClassVersion), is_sa, false, 0, {}},
                    [complete](const Address&, const Bytes& reply) { complete(reply); });
  const Address to{.lid = is_sa ? port.port.lid() : kPermissiveLid,
                   .qp = qp,
                   .pkey_index = port.port.match_pkey(kDefaultPKey).value_or(0)};
  (*agent)->send({to, std::move(mad), timeout, 0, [complete](ByteView) { complete({}); }});
}

void Managers::ask_state(const std::shared_ptr<Manager>& manager, Duration timeout,
                         Loop::Action then) {
  Bytes smp = mad::make(mad::kSubnetDirected, 1, mad::kGet, kSmInfoAttribute, 1);
  for (const Field field : {mad::kDrSlid, mad::kDrDlid}) put(smp, field, kPermissiveLid);
  put(smp, kMKeyOfSmp, get(manager->port.port.info, port_info::kMKey));
  ask(manager->port, smp, timeout, [manager, next = std::move(then)](ByteView reply) {
    if (!reply.empty()) manager->state = get<unsigned>(reply, kSmState);
    next();
  });
}

bool Managers::is_due_to_take_over(const Manager& manager) const {
  return running_.size() > 1 && std::ranges::all_of(running_, [&](const auto& other) {
           return other.second.get() == &manager ||
                  other.second->launch.priority < manager.launch.priority;
         });
}

// The SA is silent until the first sweep has ended, and by then its groups exist.
void Managers::await_ready(const std::shared_ptr<Manager>& manager) {
  const auto again = [this, manager] {
    if (manager->waiting.empty()) return;
    if (Clock::now() > manager->give_up)
      return finish(*manager,
                    "OpenSM did not become ready; see " + manager->folder + "/opensm.log");
    manager->probe.start(kProbeInterval, [this, manager] { await_ready(manager); });
  };
  const Duration timeout = 10ms + 2 * manager->port.mad_delay;
  ask_state(manager, timeout, [=, this] {
    if (manager->waiting.empty()) return;
    if (manager->state == kSmStandby && !is_due_to_take_over(*manager)) return finish(*manager, "");
    if (manager->state != kSmMaster) return again();
    ask(manager->port, mad::make(mad::kSubnetAdmin, 2, mad::kGet, kSaClassPortInfo, 1), timeout,
        [=, this](ByteView reply) {
          if (reply.empty() || get(reply, mad::kStatus) != 0) return again();
          if (!manager->waiting.empty()) finish(*manager, "");
        });
  });
}

std::shared_ptr<Managers::Manager> Managers::master() {
  std::shared_ptr<Manager> found;
  for (const auto& [host, manager] : running_) {
    const Port& port = manager->port.port;
    if (!found || get<Lid>(port.info, port_info::kSmLid) == port.lid()) found = manager;
  }
  return found;
}

void Managers::sweep() {
  // Until it is ready it has no handler, and the signal would end it.
  if (const auto manager = master(); manager && manager->state != 0) kill(manager->pid, SIGHUP);
}

void Managers::reload(Done done) {
  const auto manager = master();
  if (!manager) fail("no OpenSM runs; `ibpmd-sim sm start` starts one");
  if (!manager->waiting.empty()) fail("OpenSM is still starting or reloading; try again");
  write_partitions();
  manager->waiting.push_back(std::move(done));
  manager->give_up = Clock::now() + kStartLimit;
  sweep_and_wait(manager, 2);  // The first to end may have begun before the file was written.
}

void Managers::sweep_and_wait(const std::shared_ptr<Manager>& manager, unsigned sweeps) {
  if (sweeps == 0) return finish(*manager, "");
  manager->log_mark = manager->news("/opensm.log", 0).size();
  sweep();
  await_sweep(manager, sweeps, Clock::now() + kSweepReminder);
}

void Managers::await_sweep(const std::shared_ptr<Manager>& manager, unsigned sweeps,
                           Instant remind) {
  const std::string log = manager->news("/opensm.log", manager->log_mark);
  if (log.find("SUBNET UP") != std::string::npos || log.find("Errors during") != std::string::npos)
    return sweep_and_wait(manager, sweeps - 1);
  if (Clock::now() > manager->give_up)
    return finish(*manager,
                  "OpenSM did not finish its sweep; see " + manager->folder + "/opensm.log");
  if (Clock::now() > remind) {  // A signal that comes just before it sleeps does not wake it.
    sweep();
    remind = Clock::now() + kSweepReminder;
  }
  manager->probe.start(kProbeInterval, [=, this] { await_sweep(manager, sweeps, remind); });
}

void Managers::restart_all(const Done& done) {
  std::vector<Host*> hosts;
  for (const auto& [host, manager] : running_) hosts.push_back(host);
  if (hosts.empty()) return done("");
  // The master goes first, and those that stand by find it there.
  std::swap(hosts.front(), *std::ranges::find(hosts, &master()->port.device.host));
  for (Host* host : hosts) stop(*host);
  start(*hosts.front(), {}, [this, hosts, done](const std::string& error) {
    for (size_t i = 1; i < hosts.size() && error.empty(); ++i) {
      try {
        start(*hosts[i], {}, [](const std::string&) {});
      } catch (const std::runtime_error& failure) {
        return done(failure.what());
      }
    }
    done(error);
  });
}

void Managers::survey(std::function<void(const Survey&)> done) {
  // The answer leaves when the last question has let go of it.
  const std::shared_ptr<Survey> survey(new Survey, [then = std::move(done)](const Survey* whole) {
    then(*whole);
    delete whole;
  });
  for (const auto& entry : running_) {
    ask_state(entry.second, kSurveyTimeout, [this, survey, manager = entry.second] {
      const bool is_master = manager->state == kSmMaster;
      survey->managers.push_back({&manager->port, manager->pid,
                                  is_master                      ? "master"
                                  : manager->state == kSmStandby ? "standby"
                                                                 : "starting"});
      if (!is_master) return;
      // Without the key the SA hides the members, and with it the groups that have none.
      for (const uint64_t key : std::set<uint64_t>{0, subnet_.options().sm_settings.sa_key}) {
        Bytes query = mad::make(mad::kSubnetAdmin, 2, mad::kGetTable, kMemberRecord, 1);
        put(query, kSaKey, key);
        ask(manager->port, query, kSurveyTimeout,
            [survey](ByteView table) { add_groups(table, survey->groups); });
      }
    });
  }
}

}  // namespace ibpmd::sim
