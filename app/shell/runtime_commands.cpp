// DPDK itself: who runs where, and how full the rings and pools are.
#include <rte_memzone.h>
#include <rte_ring.h>
#include <rte_service.h>

#include "shell/session.hpp"

namespace ibpmd::shell {
namespace {

void add_services_of(unsigned lcore, app::Json& work) {
  // Numbers are reused but not packed, so count the ones that exist.
  for (std::uint32_t id = 0, found = 0; found < rte_service_get_count() && id < 256; ++id) {
    const char* const name = rte_service_get_name(id);
    if (name == nullptr) continue;
    ++found;
    if (rte_service_map_lcore_get(id, lcore) == 1) work.append(name);
  }
}

Output show_lcores(const Session& session) {
  const app::Json streams =
      session.forwarding ? session.forwarding->describe_streams() : app::Json{};
  auto rows = app::Json::array();
  for (unsigned lcore = 0; lcore < RTE_MAX_LCORE; ++lcore) {
    const rte_lcore_role_t role = rte_eal_lcore_role(lcore);
    if (role != ROLE_RTE && role != ROLE_SERVICE) continue;
    const bool is_main = lcore == rte_get_main_lcore();
    auto cpus = app::Json::array();
    const rte_cpuset_t allowed = rte_lcore_cpuset(lcore);
    for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
      if (CPU_ISSET(cpu, &allowed)) cpus.append(cpu);
    }
    auto work = app::Json::array();
    if (is_main) work.append("shell");
    if (role == ROLE_SERVICE) add_services_of(lcore, work);
    for (const app::Json& stream : streams.elements()) {
      if (stream["lcore"].number() != lcore) continue;
      work.append(
          fmt::format("port {} queue {}", stream["rx_port"].text(), stream["queue"].text()));
    }
    rows.append(app::Json::object({{"lcore", lcore},
                                   {"role", role == ROLE_SERVICE ? "service"
                                            : is_main            ? "main"
                                                                 : "worker"},
                                   {"socket", rte_lcore_to_socket_id(lcore)},
                                   {"cpus", cpus},
                                   {"work", work}}));
  }
  return as_rows(rows);
}

app::Json ring_row(const char* kind, const std::string& name, unsigned size,
                   const app::Json& used) {
  return app::Json::object({{"kind", kind}, {"name", name}, {"size", size}, {"used", used}});
}

void add_queues_of(const app::Port& port, app::Json& rows) {
  const app::PortConfig& config = port.config();
  for (std::uint16_t queue = 0; queue < std::max(config.rx_queues, config.tx_queues); ++queue) {
    const std::string name = fmt::format("port {} queue {}", port.id(), queue);
    rte_eth_rxq_info rx{};
    rte_eth_txq_info tx{};
    if (queue < config.rx_queues && rte_eth_rx_queue_info_get(port.id(), queue, &rx) == 0) {
      const int used = port.started() ? rte_eth_rx_queue_count(port.id(), queue) : -1;
      rows.append(ring_row("rx", name, rx.nb_desc, used < 0 ? app::Json{} : used));
    }
    if (queue >= config.tx_queues || rte_eth_tx_queue_info_get(port.id(), queue, &tx) != 0)
      continue;
    unsigned used = 0;
    for (std::uint16_t slot = 0; port.started() && slot < tx.nb_desc; ++slot) {
      if (rte_eth_tx_descriptor_status(port.id(), queue, slot) == RTE_ETH_TX_DESC_FULL) ++used;
    }
    rows.append(ring_row("tx", name, tx.nb_desc, used));
  }
}

Output show_rings(Session& session) {
  auto rows = app::Json::array();
  // Only the thread that has a queue may look into it.
  if (session.forwarding) session.forwarding->pause();
  for (const app::Port& port : session.ports) add_queues_of(port, rows);
  if (session.forwarding) session.forwarding->resume();

  rte_memzone_walk(
      [](const rte_memzone* zone, void* list) {
        const std::string_view name = zone->name;
        if (!name.starts_with(RTE_RING_MZ_PREFIX) ||
            name.starts_with(RTE_RING_MZ_PREFIX RTE_MEMPOOL_MZ_PREFIX)) {
          return;
        }
        const auto* const ring = static_cast<const rte_ring*>(zone->addr);
        static_cast<app::Json*>(list)->append(
            ring_row("ring", ring->name, rte_ring_get_capacity(ring), rte_ring_count(ring)));
      },
      &rows);
  rte_mempool_walk(
      [](rte_mempool* pool, void* list) {
        static_cast<app::Json*>(list)->append(
            ring_row("pool", pool->name, pool->size, rte_mempool_in_use_count(pool)));
      },
      &rows);
  return as_rows(rows);
}

Output dump_pools(const Arguments& arguments) {
  if (!arguments.has("NAME")) {
    rte_mempool_list_dump(stdout);
    return {};
  }
  rte_mempool* const pool = rte_mempool_lookup(arguments["NAME"].c_str());
  if (pool == nullptr)
    app::fail("there is no pool '{}'; 'show rings' lists them", arguments["NAME"]);
  rte_mempool_dump(stdout, pool);
  return {};
}

}  // namespace

void add_runtime_commands(Grammar& grammar, Session& session) {
  const auto lcores = [&session](const Arguments&) { return show_lcores(session); };
  grammar.add({"show lcores [json]", "each lcore's role, services and queues", lcores});
  grammar.add({"show config cores [json]", "the same", lcores});
  grammar.add({"dump_mempool [NAME]", "DPDK's own account of its pools", dump_pools});
  grammar.add({"show rings [json]", "how full the queues, rings and pools are",
               [&session](const Arguments&) { return show_rings(session); }});
}

}  // namespace ibpmd::shell
