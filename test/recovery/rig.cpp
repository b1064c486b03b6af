#include "recovery/rig.hpp"

#include <fmt/core.h>
#include <rte_malloc.h>
#include <rte_service.h>

#include <filesystem>
#include <mutex>

namespace ibpmd::test {
namespace {

std::string hca_in_use = "mlx5";

std::mutex log_mutex;
std::string log_text;

ssize_t append_to_log(void*, const char* bytes, std::size_t size) {
  constexpr std::size_t kKept = 32'000;
  const std::lock_guard lock{log_mutex};
  if (log_text.size() > 2 * kKept) log_text.erase(0, kKept);
  log_text.append(bytes, size);
  return static_cast<ssize_t>(size);
}

// ethdev keeps a callback after its port has closed, so one callback serves every test.
struct Listening {
  std::mutex mutex;
  std::optional<std::uint16_t> port_id;
  Words heard;
  Events::Reaction reaction;
} listening;

const std::map<rte_eth_event_type, std::string> kEventWords{
    {RTE_ETH_EVENT_ERR_RECOVERING, "recovering"},
    {RTE_ETH_EVENT_RECOVERY_SUCCESS, "recovered"},
    {RTE_ETH_EVENT_RECOVERY_FAILED, "failed"},
    {RTE_ETH_EVENT_INTR_RMV, "removed"},
    {RTE_ETH_EVENT_INTR_LSC, "link"},
};

int hear(std::uint16_t port_id, rte_eth_event_type event, void*, void*) {
  std::unique_lock lock{listening.mutex};
  if (listening.port_id != port_id) return 0;
  if (const Events::Reaction reaction = listening.reaction) {
    lock.unlock();
    reaction(kEventWords.at(event));
    lock.lock();
  }
  listening.heard.push_back(kEventWords.at(event));
  return 0;
}

std::uint64_t entries_in(const char* folder) {
  return std::distance(std::filesystem::directory_iterator{folder}, {});
}

// The first port makes what lasts as long as the process, such as the simulator's thread.
void warm_up() {
  const Pool pool;
  const Port first{"dev=" + subject_device(), pool}, second{peer_devargs(), pool};
  const Events events{first.id()};
  inject("cq-overrun");
  EXPECT_TRUE(events.await("recovered"));
}

}  // namespace

Setup rig_setup(const std::string& hca) {
  hca_in_use = hca;
  return {.up = {"--devices", "2", "--hca", hca}, .fork_protection = false};
}

std::string subject_device() { return hca_in_use + "_0"; }
std::string peer_device() { return hca_in_use + "_1"; }
std::string peer_devargs() { return "ip=10.0.0.2/24,path=verbs,dev=" + peer_device(); }

void inject(const std::string& fault, const std::string& device) {
  if (ibpmd_sim_fault(fmt::format("h1/{} {}", device, fault).c_str()) != 0) {
    throw std::runtime_error{"the simulator refuses the fault " + fault};
  }
}

ibpmd_sim_counters counters_of(const std::string& device) {
  ibpmd_sim_counters counters{};
  EXPECT_EQ(ibpmd_sim_read_counters(("h1/" + device).c_str(), &counters), 0);
  return counters;
}

ibpmd_sim_counters process_counters() {
  ibpmd_sim_counters counters{};
  EXPECT_EQ(ibpmd_sim_read_counters(nullptr, &counters), 0);
  return counters;
}

rte_pmd_ib_info info_of(const Port& port) {
  rte_pmd_ib_info info{};
  EXPECT_EQ(rte_pmd_ib_get_info(port.id(), &info), 0);
  return info;
}

Holdings holdings() {
  const ibpmd_sim_counters counters = process_counters();
  rte_malloc_socket_stats heap{};
  rte_malloc_get_socket_stats(static_cast<int>(rte_socket_id()), &heap);
  // From DPDK 23.11 on, any look-up of a port makes this, and releasing the last port frees it.
  const unsigned ethdevs_own = rte_memzone_lookup("rte_eth_dev_data") != nullptr ? 1 : 0;
  return {{"dpdk_allocations", heap.alloc_count - ethdevs_own},
          {"descriptors", entries_in("/proc/self/fd")},
          {"threads", entries_in("/proc/self/task")},
#define IBPMD_HOLDING(name) {#name, counters.name},
          IBPMD_SIM_RESOURCES(IBPMD_HOLDING)};
}

Log::Log() {
  static FILE* const stream = fopencookie(nullptr, "w", {nullptr, append_to_log, nullptr, nullptr});
  clear();
  rte_openlog_stream(stream);
}

Log::~Log() {
  rte_openlog_stream(stderr);
  constexpr std::size_t kShown = 3000;
  const std::string all = text();
  if (!testing::Test::HasFailure()) return;
  fmt::print(stderr, "The log ends:\n{}", all.substr(all.size() - std::min(all.size(), kShown)));
}

std::string Log::text() {
  const std::lock_guard lock{log_mutex};
  return log_text;
}

bool Log::has(std::string_view words) { return text().find(words) != std::string::npos; }

void Log::clear() {
  const std::lock_guard lock{log_mutex};
  log_text.clear();
}

Events::Events(std::uint16_t port_id) : port_id_{port_id} {
  for (const auto& [event, word] : kEventWords) {
    EXPECT_EQ(rte_eth_dev_callback_register(RTE_ETH_ALL, event, hear, nullptr), 0);
  }
  const std::lock_guard lock{listening.mutex};
  listening.port_id = port_id;
  listening.heard.clear();
}

Events::~Events() {
  const std::lock_guard lock{listening.mutex};
  if (listening.port_id == port_id_) listening.port_id.reset();
  listening.reaction = {};
}

void Events::react(Reaction reaction) {
  const std::lock_guard lock{listening.mutex};
  listening.reaction = std::move(reaction);
}

std::size_t Events::count(const std::string& event) const {
  const std::lock_guard lock{listening.mutex};
  return std::ranges::count(listening.heard, event);
}

bool Events::await(const std::string& event, std::size_t times) const {
  return eventually([&] { return count(event) >= times; });
}

Words Events::story() const {
  const std::lock_guard lock{listening.mutex};
  Words story = listening.heard;
  std::erase(story, "link");
  return story;
}

void Events::clear() {
  const std::lock_guard lock{listening.mutex};
  listening.heard.clear();
}

ServiceRunner::ServiceRunner(const std::string& port_name) {
  std::array<std::uint32_t, 2> ids{};
  EXPECT_EQ(rte_service_get_by_name((port_name + "_poller").c_str(), &ids[0]), 0);
  EXPECT_EQ(rte_service_get_by_name((port_name + "_mad").c_str(), &ids[1]), 0);
  for (const std::uint32_t id : ids) rte_service_runstate_set(id, 1);
  thread_ = std::jthread{[ids](const std::stop_token& stop) {
    ASSERT_EQ(rte_thread_register(), 0);
    while (!stop.stop_requested()) {
      for (const std::uint32_t id : ids) rte_service_run_iter_on_app_lcore(id, 1);
      std::this_thread::sleep_for(200us);
    }
    rte_thread_unregister();
  }};
}

void Rig::SetUp() {
  static std::once_flag warm;
  std::call_once(warm, warm_up);
  Log::clear();
  before_ = holdings();
  violations_before_ = process_counters().violations;
  pool = std::make_unique<Pool>();
  peer_pool = std::make_unique<Pool>();
}

void Rig::TearDown() {
  ibpmd_sim_resume();
  inject("clear");
  inject("add");
  events.reset();
  port.reset();
  peer.reset();
  services_.reset();
  // A command thread that was abandoned clears up in its own time.
  (void)eventually([&] { return holdings()["threads"] <= before_["threads"]; }, 10s);
  pool.reset();
  peer_pool.reset();
  auto after = holdings();
  // A thread is still listed for a moment after it has been joined, so there can be fewer now.
  after["threads"] = std::max(after["threads"], before_["threads"]);
  EXPECT_EQ(after, before_);
  EXPECT_EQ(process_counters().violations, violations_before_);
}

std::string Rig::devargs(const std::string& more) {
  return fmt::format("dev={},ip=10.0.0.1/24,path={},poller={}{}{}", subject_device(),
                     GetParam().path, GetParam().poller, more.empty() ? "" : ",", more);
}

PortOptions Rig::options() {
  PortOptions options;
  options.conf.intr_conf.lsc = options.conf.intr_conf.rmv = 1;
  return options;
}

void Rig::bring_up(const std::string& more_devargs, const PortOptions& port_options) {
  port = std::make_unique<Port>(devargs(more_devargs), *pool, port_options);
  start_peer();
  expect_traffic_both_ways();
  events = std::make_unique<Events>(port->id());
}

void Rig::start_peer() {
  services_.reset();
  if (GetParam().poller == "service") services_ = std::make_unique<ServiceRunner>(port->name());
  peer = std::make_unique<Port>(peer_devargs(), *peer_pool);
}

bool Rig::reaches(rte_pmd_ib_state state) const {
  return eventually([&] { return info_of(*port).state == state; });
}

bool Rig::is_well() const {
  return info_of(*port).state == RTE_PMD_IB_STATE_RUNNING && port->link_up();
}

void Rig::expect_traffic_both_ways() {
  port->wait_link();
  // First, so that the peer has nothing but our announcement to go by.
  establish(*peer, *port, kInward);
  establish(*port, *peer, kOutward);
}

}  // namespace ibpmd::test
