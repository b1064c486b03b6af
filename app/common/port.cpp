#include "common/port.hpp"

#include <rte_errno.h>

#include <algorithm>
#include <bit>

#include "common/program.hpp"
#include "ibpmd/ib/text.hpp"

namespace ibpmd::app {
namespace {

constexpr std::uint16_t kIpoibMtu = 2044;
constexpr unsigned kPoolCache = 256;

unsigned room_for(std::uint16_t mtu) {
  constexpr unsigned kLinkHeaders = 64;
  return std::max<unsigned>(mtu + kLinkHeaders + RTE_PKTMBUF_HEADROOM, RTE_MBUF_DEFAULT_BUF_SIZE);
}

const char* hca_path_name(rte_pmd_ib_path path) {
  if (path == RTE_PMD_IB_PATH_NONE) return "none";
  return path == RTE_PMD_IB_PATH_DIRECT ? "direct" : "verbs";
}

}  // namespace

Options PortConfig::options() {
  return {{"queues", "N", "receive and send queues of a port (default 1)",
           [this](const std::string& text) { queues = to_number(text, "--queues", 1, 64); }},
          {"mtu", "BYTES", "largest IP packet (default 2044 for net_ib, else 1500)",
           [this](const std::string& text) { mtu = to_number(text, "--mtu", 256, 16000); }}};
}

Port::Port(std::uint16_t id, const PortConfig& config) : id_{id} {
  if (rte_eth_dev_is_valid_port(id) == 0) {
    fail("there is no port {}; add one before '--', such as --vdev net_ib0,ip=10.0.0.1/24", id);
  }
  try {
    adopt(config);
    configure();
    // As testpmd does, where it can: a peer need not know our MAC. net_ib is addressed by IP.
    if (!ib()) rte_eth_promiscuous_enable(id_);
    start();
  } catch (...) {
    close();
    throw;
  }
}

// Checks it, and finds a pool that is large enough. The queues may still hold mbufs of the old one.
void Port::adopt(PortConfig config) {
  const rte_eth_dev_info info = device_info();
  if (config.mtu == 0)
    config.mtu = std::min<unsigned>(ib() ? kIpoibMtu : RTE_ETHER_MTU, info.max_mtu);
  if (config.rx_queues == 0) config.rx_queues = config.queues;
  if (config.tx_queues == 0) config.tx_queues = config.queues;
  if (config.mtu > info.max_mtu) {
    fail("port {} has an MTU of {} at most, not {}", id_, info.max_mtu, config.mtu);
  }
  for (const auto& [wanted, most] :
       {std::pair{config.rx_queues, info.max_rx_queues}, {config.tx_queues, info.max_tx_queues}}) {
    if (wanted > most) fail("port {} has {} queue(s) at most, not {}", id_, most, wanted);
  }
  check(rte_eth_dev_adjust_nb_rx_tx_desc(id_, &config.rx_descriptors, &config.tx_descriptors),
        step("size the queues of"));
  config_ = config;
  // For the adapter's ring, the driver's ring behind it, and the send ring.
  const unsigned mbufs =
      2 * std::bit_ceil(config.rx_descriptors) + std::bit_ceil(config.tx_descriptors);
  if (rx_pool_ == nullptr || rx_pool_->size < pool_size(mbufs) ||
      rte_pktmbuf_data_room_size(rx_pool_) < room_for(config.mtu)) {
    rx_pool_ = add_pool(mbufs);
  }
}

void Port::reconfigure(const PortConfig& config) {
  const bool was_started = started_;
  const PortConfig before = config_;
  const rte_mempool* const old_pool = rx_pool_;
  try {
    adopt(config);
    stop();
    configure();
    if (was_started) start();
  } catch (...) {
    config_ = before;
    if (!started_) configure();
    if (was_started) start();
    throw;
  }
  if (old_pool != rx_pool_ && rte_mempool_full(old_pool) != 0) {
    std::ranges::find(pools_, old_pool, [](const auto& pool) { return pool.get(); })->reset();
  }
}

void Port::set_mac(rte_ether_addr mac) {
  check(rte_eth_dev_default_mac_addr_set(id_, &mac), step("set the MAC address of"));
  mac_ = mac;
}

Port::~Port() { close(); }

void Port::close() {
  if (started_) rte_eth_dev_stop(id_);
  rte_eth_dev_close(id_);
}

std::string Port::step(std::string_view verb) const { return fmt::format("{} port {}", verb, id_); }

rte_eth_dev_info Port::device_info() const {
  rte_eth_dev_info info{};
  check(rte_eth_dev_info_get(id_, &info), step("query"));
  return info;
}

unsigned Port::pool_size(unsigned mbufs_per_queue) const {
  const unsigned queues = std::max(config_.rx_queues, config_.tx_queues);
  return queues * (mbufs_per_queue + 2 * kPoolCache) + 2 * kPoolCache;
}

rte_mempool* Port::add_pool(unsigned mbufs_per_queue) {
  const unsigned count = pool_size(mbufs_per_queue);
  const std::string name = fmt::format("port{}_pool{}", id_, pools_.size());
  rte_mempool* const pool = rte_pktmbuf_pool_create(
      name.c_str(), count, kPoolCache, 0, room_for(config_.mtu), rte_eth_dev_socket_id(id_));
  if (pool == nullptr) {
    fail("cannot make {} mbufs for port {}: {}; give EAL more memory, such as -m 512", count, id_,
         rte_strerror(rte_errno));
  }
  return pools_.emplace_back(pool).get();
}

void Port::configure() {
  const rte_eth_dev_info info = device_info();
  rte_eth_conf conf{};
  conf.rxmode.mtu = config_.mtu;
  const std::uint64_t usual_types = RTE_ETH_RSS_IP | RTE_ETH_RSS_UDP | RTE_ETH_RSS_TCP;
  conf.rx_adv_conf.rss_conf.rss_hf =
      config_.rss_types.value_or(config_.rx_queues > 1 ? usual_types : 0) &
      info.flow_type_rss_offloads;
  if (conf.rx_adv_conf.rss_conf.rss_hf != 0) conf.rxmode.mq_mode = RTE_ETH_MQ_RX_RSS;
  if (config_.sends_chains)
    conf.txmode.offloads = RTE_ETH_TX_OFFLOAD_MULTI_SEGS & info.tx_offload_capa;
  check(rte_eth_dev_configure(id_, config_.rx_queues, config_.tx_queues, &conf), step("configure"));
  const int socket = rte_eth_dev_socket_id(id_);
  for (std::uint16_t queue = 0; queue < config_.rx_queues; ++queue) {
    check(rte_eth_rx_queue_setup(id_, queue, config_.rx_descriptors, socket, nullptr, rx_pool_),
          step("set up a receive queue of"));
  }
  for (std::uint16_t queue = 0; queue < config_.tx_queues; ++queue) {
    check(rte_eth_tx_queue_setup(id_, queue, config_.tx_descriptors, socket, nullptr),
          step("set up a send queue of"));
  }
  check(rte_eth_macaddr_get(id_, &mac_), step("read the MAC address of"));
}

void Port::start() {
  if (!started_) check(rte_eth_dev_start(id_), step("start"));
  started_ = true;
}

void Port::stop() {
  if (started_) check(rte_eth_dev_stop(id_), step("stop"));
  started_ = false;
}

void Port::reset() {
  const int result = rte_eth_dev_reset(id_);
  if (result != -ENOTSUP) started_ = false;
  check(result, step("reset"));
  configure();
  if (!ib()) rte_eth_promiscuous_enable(id_);
}

std::size_t Port::largest_frame() const {
  const auto info = ib();
  const bool known = info && info->link_mtu != 0;
  return RTE_ETHER_HDR_LEN + (known ? std::min(config_.mtu, info->link_mtu) : config_.mtu);
}

rte_eth_link Port::link() const {
  rte_eth_link state{};
  return rte_eth_link_get_nowait(id_, &state) == 0 ? state : rte_eth_link{};
}

bool Port::link_up() const { return link().link_status == RTE_ETH_LINK_UP; }

std::string Port::link_text() const {
  if (link_up()) return "up";
  const auto info = ib();
  if (!info || info->link_down_reason[0] == '\0') return "down";
  return fmt::format("down: {}", printable(info->link_down_reason));
}

void Port::require_link(Duration patience) const {
  if (!started_) fail("port {0} is stopped; use 'port start {0}'", id_);
  if (!wait_until([this] { return link_up(); }, Clock::now() + patience)) {
    fail("the link of port {} is {}", id_, link_text());
  }
}

LineRate Port::line_rate() const {
  if (const auto info = ib()) return {1e6 * info->lanes * info->lane_mbps, true};
  const std::uint32_t mbps = link().link_speed;
  return {mbps == RTE_ETH_SPEED_NUM_UNKNOWN ? 0 : 1e6 * mbps, false};
}

std::optional<rte_pmd_ib_info> Port::ib() const {
  rte_pmd_ib_info info{};
  return rte_pmd_ib_get_info(id_, &info) == 0 ? std::optional{info} : std::nullopt;
}

bool Port::simulated() const {
  const auto info = ib();
  return info && is_simulated(info->device);
}

std::vector<Ip> Port::addresses() const {
  std::vector<Ip> configured;
  if (!ib()) return configured;
  for (const auto& address : list_of(rte_pmd_ib_get_addresses, id_)) {
    if (address.configured != 0) configured.push_back(to_ip(address.ip));
  }
  return configured;
}

std::optional<Ip> Port::source_for(const Ip& destination) const {
  std::vector<Ip> usable = addresses();
  std::erase_if(usable, [&](const Ip& own) { return own.version != destination.version; });
  if (usable.empty()) return std::nullopt;
  return *std::ranges::max_element(
      usable, {}, [&](const Ip& own) { return common_prefix_bits(own, destination); });
}

Json Port::describe() const {
  std::array<char, RTE_ETH_NAME_MAX_LEN> name{};
  check(rte_eth_dev_get_name_by_port(id_, name.data()), step("name"));
  Json own = Json::array();
  for (const Ip& address : addresses()) own.append(to_string(address));
  return Json::object({{"port", id_},
                       {"name", name.data()},
                       {"driver", device_info().driver_name},
                       {"mac", to_string(mac_)},
                       {"addresses", own},
                       {"started", started_},
                       {"link", link_text()},
                       {"link_gbps", line_rate().bits_per_second / 1e9},
                       {"mtu", config_.mtu},
                       {"queues", queues()},
                       {"socket", rte_eth_dev_socket_id(id_)},
                       {"promiscuous", rte_eth_promiscuous_get(id_) == 1}});
}

Json Port::describe_ib() const {
  const auto info = ib();
  if (!info) return {};
  Json causes = Json::array();
  for (const auto& cause : info->reset_causes) {
    if (cause[0] != '\0') causes.append(cause);
  }
  return Json::object({{"port", id_},
                       {"device", info->device},
                       {"device_port", info->port_number},
                       {"simulated", is_simulated(info->device)},
                       {"state", rte_pmd_ib_state_name(info->state)},
                       {"link", link_text()},
                       {"lid", info->lid},
                       {"gid", ibpmd::to_string(load<Gid>(info->gid))},
                       {"port_guid", ibpmd::to_string(Guid{info->port_guid})},
                       {"qpn", fmt::format("{:#08x}", info->qpn)},
                       {"pkey", ibpmd::to_string(PKey{info->pkey})},
                       {"qkey", fmt::format("{:#010x}", info->qkey)},
                       {"sm_lid", info->sm_lid},
                       {"link_mtu", info->link_mtu},
                       {"lanes", info->lanes},
                       {"lane_gbps", info->lane_mbps / 1e3},
                       {"hca_path", hca_path_name(info->path)},
                       {"poller", info->poller_on_service != 0 ? "service lcore" : "inline"},
                       {"mad", info->mad_on_service != 0 ? "service lcore" : "control thread"},
                       {"resets", info->resets},
                       {"reset_causes", causes}});
}

Port::Counters Port::xstats() const {
  const std::string what = step("read the statistics of");
  const int count = check(rte_eth_xstats_get_names(id_, nullptr, 0), what);
  std::vector<rte_eth_xstat_name> names(count);
  std::vector<rte_eth_xstat> values(count);
  check(rte_eth_xstats_get_names(id_, names.data(), count), what);
  check(rte_eth_xstats_get(id_, values.data(), count), what);
  Counters counters;
  for (const rte_eth_xstat& value : values) counters[names.at(value.id).name] = value.value;
  return counters;
}

std::uint16_t Port::send(std::uint16_t queue, std::span<rte_mbuf*> packets) const {
  if (packets.empty()) return 0;
  const std::uint16_t sent = rte_eth_tx_burst(id_, queue, packets.data(), packets.size());
  if (sent < packets.size()) rte_pktmbuf_free_bulk(&packets[sent], packets.size() - sent);
  return sent;
}

rte_mbuf* Port::copy_of(ByteView frame) const {
  rte_mbuf* const packet = rte_pktmbuf_alloc(rx_pool_);
  char* const data = packet == nullptr ? nullptr : rte_pktmbuf_append(packet, frame.size());
  if (data == nullptr) {
    rte_pktmbuf_free(packet);
    return nullptr;
  }
  std::memcpy(data, frame.data(), frame.size());
  return packet;
}

bool Port::send_copy(std::uint16_t queue, ByteView frame) const {
  rte_mbuf* packet = copy_of(frame);
  return packet != nullptr && send(queue, {&packet, 1}) == 1;
}

bool is_simulated(const std::string& device) {
  const auto board = read_file("/sys/class/infiniband/" + device + "/board_id");
  return board && board->starts_with("IBPMD_SIM");
}

Ip to_ip(const rte_pmd_ib_ip& ip) {
  Ip converted{ip.version};
  std::copy_n(ip.bytes, converted.size(), converted.bytes.begin());
  return converted;
}

}  // namespace ibpmd::app
