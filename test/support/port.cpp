#include "support/port.hpp"

#include <fmt/core.h>
#include <rte_dev.h>
#include <rte_errno.h>

#include <algorithm>
#include <array>
#include <stdexcept>

namespace ibpmd::test {
namespace {

constexpr std::size_t kBurst = 32;

// A device whose port was closed keeps its name until it is unplugged, so ethdev cannot say.
std::vector<std::string> names_in_use;

std::string free_name(const std::string& driver) {
  for (unsigned index = 0;; ++index) {
    std::string name = driver + std::to_string(index);
    std::uint16_t id = 0;
    if (std::ranges::count(names_in_use, name) == 0 &&
        rte_eth_dev_get_port_by_name(name.c_str(), &id) != 0) {
      return name;
    }
  }
}

// On a busy machine the simulated adapter can be slow enough to look wedged or stalled.
std::string with_patience(std::string devargs) {
  for (const std::string key : {"command_ms=", "watchdog_ms="}) {
    if (devargs.find(key) == std::string::npos)
      devargs += (devargs.empty() ? "" : ",") + key + "60000";
  }
  return devargs;
}

}  // namespace

Port::Port(const std::string& devargs, const std::string& driver) : name_{free_name(driver)} {
  const std::string arguments = driver == "net_ib" ? with_patience(devargs) : devargs;
  check(rte_eal_hotplug_add("vdev", name_.c_str(), arguments.c_str()), "probing");
  check(rte_eth_dev_get_port_by_name(name_.c_str(), &id_), "finding the port");
  names_in_use.push_back(name_);
}

Port::Port(const std::string& devargs, const Pool& pool, const PortOptions& options)
    : Port{devargs} {
  configure(pool, options);
  start();
  wait_link();
}

void Port::check(int result, const char* step) const {
  if (result < 0) {
    throw std::runtime_error{fmt::format("{}: {}: {}", name_, step, rte_strerror(-result))};
  }
}

void Port::configure(const Pool& pool, const PortOptions& options) {
  pool_ = &pool;
  rx_queues_ = options.rx_queues;
  check(rte_eth_dev_configure(id_, options.rx_queues, options.tx_queues, &options.conf),
        "configuring");
  for (std::uint16_t queue = 0; queue < options.rx_queues; ++queue) {
    check(rte_eth_rx_queue_setup(id_, queue, options.rx_descriptors, SOCKET_ID_ANY, nullptr,
                                 pool.get()),
          "setting a receive queue up");
  }
  for (std::uint16_t queue = 0; queue < options.tx_queues; ++queue) {
    check(rte_eth_tx_queue_setup(id_, queue, options.tx_descriptors, SOCKET_ID_ANY, nullptr),
          "setting a send queue up");
  }
  if (options.promiscuous) check(rte_eth_promiscuous_enable(id_), "going promiscuous");
}

void Port::start() { check(rte_eth_dev_start(id_), "starting"); }

void Port::stop() { check(rte_eth_dev_stop(id_), "stopping"); }

void Port::wait_link(bool up) const {
  if (!eventually([&] { return link_up() == up; })) {
    check(-ETIMEDOUT, up ? "waiting for the link" : "waiting for the link to go down");
  }
}

void Port::close() noexcept {
  if (std::erase(names_in_use, name_) == 0) return;
  if (std::uint16_t id = 0; rte_eth_dev_get_port_by_name(name_.c_str(), &id) == 0) {
    rte_eth_dev_stop(id);
    rte_eth_dev_close(id);
  }
  rte_eal_hotplug_remove("vdev", name_.c_str());
  name_.clear();
}

Mac Port::mac() const {
  rte_ether_addr address{};
  check(rte_eth_macaddr_get(id_, &address), "reading the MAC address");
  return std::to_array(address.addr_bytes);
}

bool Port::link_up() const {
  rte_eth_link link{};
  check(rte_eth_link_get_nowait(id_, &link), "reading the link");
  return link.link_status == RTE_ETH_LINK_UP;
}

rte_eth_stats Port::stats() const {
  rte_eth_stats stats{};
  check(rte_eth_stats_get(id_, &stats), "reading statistics");
  return stats;
}

std::map<std::string, std::uint64_t> Port::xstats() const {
  const int count = rte_eth_xstats_get_names(id_, nullptr, 0);
  check(count, "counting xstats");
  std::vector<rte_eth_xstat_name> names(count);
  std::vector<rte_eth_xstat> values(count);
  check(rte_eth_xstats_get_names(id_, names.data(), count), "naming xstats");
  check(rte_eth_xstats_get(id_, values.data(), count), "reading xstats");
  std::map<std::string, std::uint64_t> all;
  for (const rte_eth_xstat& xstat : values) all[names.at(xstat.id).name] = xstat.value;
  return all;
}

std::uint64_t Port::xstat(const std::string& name) const {
  const auto all = xstats();
  if (!all.contains(name)) check(-ENOENT, name.c_str());
  return all.at(name);
}

std::string Port::describe() const {
  std::string text = name_ + ":";
  for (const auto& [name, value] : xstats()) {
    if (value != 0) text += fmt::format(" {}={}", name, value);
  }
  return text;
}

void Port::send(std::span<rte_mbuf*> mbufs, std::uint16_t queue) {
  const bool taken = eventually([&] {
    mbufs = mbufs.subspan(rte_eth_tx_burst(id_, queue, mbufs.data(), mbufs.size()));
    return mbufs.empty();
  });
  if (taken) return;
  rte_pktmbuf_free_bulk(mbufs.data(), mbufs.size());
  throw std::runtime_error{fmt::format("the send queue stays full; {}", describe())};
}

void Port::send(std::span<const Frame> frames, std::uint16_t queue) {
  while (!frames.empty()) {
    std::array<rte_mbuf*, kBurst> mbufs{};
    const std::size_t count = std::min(kBurst, frames.size());
    for (std::size_t i = 0; i < count; ++i) mbufs[i] = pool_->mbuf(frames[i]);
    send(std::span{mbufs}.first(count), queue);
    frames = frames.subspan(count);
  }
}

std::vector<Frame> Port::poll(std::uint16_t queue) {
  std::array<rte_mbuf*, kBurst> mbufs{};
  std::vector<Frame> frames(rte_eth_rx_burst(id_, queue, mbufs.data(), kBurst));
  for (std::size_t i = 0; i < frames.size(); ++i) frames[i] = frame_of(mbufs[i]);
  rte_pktmbuf_free_bulk(mbufs.data(), frames.size());
  return frames;
}

std::vector<Frame> Port::receive_udp(std::size_t count, std::uint16_t queue) {
  std::vector<Frame> frames;
  const auto enough = [&] {
    while (frames.size() < count) {
      std::vector<Frame> burst = poll(queue);
      if (burst.empty()) return false;
      for (Frame& frame : burst) {
        if (is_udp(frame)) frames.push_back(std::move(frame));
      }
    }
    return true;
  };
  if (eventually(enough)) return frames;
  throw std::runtime_error{
      fmt::format("{} of {} frames arrived; {}", frames.size(), count, describe())};
}

void establish(Port& from, Port& to, const Flow& flow) {
  const Instant deadline = Clock::now() + kPatience;
  // Order is kept, so once the latest probe is here no earlier one can follow.
  for (std::uint32_t probe = 0xffff0000; Clock::now() < deadline; ++probe) {
    from.send(udp_frame(flow, probe));
    const auto arrived = [&] {
      return std::ranges::any_of(
          to.poll(), [&](const Frame& frame) { return intact_sequence(frame) == probe; });
    };
    if (eventually(arrived, std::chrono::milliseconds{250})) return;
  }
  throw std::runtime_error{fmt::format("nothing gets from {} to {}; {}; {}", flow.from, flow.to,
                                       from.describe(), to.describe())};
}

}  // namespace ibpmd::test
