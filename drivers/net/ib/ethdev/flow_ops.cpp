// rte_flow.
#include "ethdev/operations.hpp"
#include "flow/parse.hpp"

namespace ibpmd::driver {
namespace {

// `work` gets the port's state and its lifecycle. A failure goes to the caller and not to the log,
// since programs try rules out.
template <class Work>
int on_flows(rte_eth_dev* dev, rte_flow_error* error, Work work) noexcept {
  try {
    const std::shared_ptr<Port> port = Port::find(dev->data->port_id);
    if (!port) fail(ENODEV, "the port is closed");
    port->with(work);
    return 0;
  } catch (...) {
    const Error failure = current_error();
    // The caller gets only a pointer, so the text stays until this thread's next failure.
    thread_local std::array<char, 256> text;
    text[failure.message.copy(text.data(), text.size() - 1)] = '\0';
    return rte_flow_error_set(error, failure.code, RTE_FLOW_ERROR_TYPE_UNSPECIFIED, nullptr,
                              text.data());
  }
}

template <class Change>
int change_flows(rte_eth_dev* dev, rte_flow_error* error, Change change) noexcept {
  return on_flows(dev, error, [&](PortState& port, const Lifecycle& lifecycle) {
    if (lifecycle.data_path() == nullptr) return change(port);
    lifecycle.data_path()->receivers().while_paused([&] { change(port); });
  });
}

FlowRule& rule_of(const PortState& port, const rte_flow* handle) {
  FlowRule* const rule = port.flows.find(handle);
  if (rule == nullptr) fail(ENOENT, "the port has no such rule");
  return *rule;
}

int validate(rte_eth_dev* dev, const rte_flow_attr* attributes, const rte_flow_item* pattern,
             const rte_flow_action* actions, rte_flow_error* error) noexcept {
  return on_flows(dev, error, [&](PortState& port, Lifecycle&) {
    port.flows.check_room(
        *parse_flow(attributes, pattern, actions, port.rss, dev->data->nb_rx_queues));
  });
}

rte_flow* create(rte_eth_dev* dev, const rte_flow_attr* attributes, const rte_flow_item* pattern,
                 const rte_flow_action* actions, rte_flow_error* error) noexcept {
  FlowRule* rule = nullptr;
  change_flows(dev, error, [&](PortState& port) {
    rule = &port.flows.add(
        parse_flow(attributes, pattern, actions, port.rss, dev->data->nb_rx_queues), port.node);
  });
  return reinterpret_cast<rte_flow*>(rule);
}

int destroy(rte_eth_dev* dev, rte_flow* handle, rte_flow_error* error) noexcept {
  return change_flows(dev, error,
                      [=](PortState& port) { port.flows.remove(rule_of(port, handle)); });
}

int flush(rte_eth_dev* dev, rte_flow_error* error) noexcept {
  return change_flows(dev, error, [](PortState& port) { port.flows.clear(); });
}

int query(rte_eth_dev* dev, rte_flow* handle, const rte_flow_action* action, void* data,
          rte_flow_error* error) noexcept {
  return on_flows(dev, error, [=](PortState& port, Lifecycle&) {
    FlowRule& rule = rule_of(port, handle);
    if (action == nullptr || action->type != RTE_FLOW_ACTION_TYPE_COUNT || !rule.actions.count ||
        data == nullptr) {
      fail(ENOTSUP, "only the count action of a rule that has one can be queried");
    }
    auto& count = *static_cast<rte_flow_query_count*>(data);
    count.hits_set = count.bytes_set = 1;
    count.hits = count.reset != 0 ? rule.hits.exchange(0) : rule.hits.load();
    count.bytes = count.reset != 0 ? rule.bytes.exchange(0) : rule.bytes.load();
  });
}

int isolate(rte_eth_dev* dev, int on, rte_flow_error* error) noexcept {
  return change_flows(dev, error, [=](PortState& port) { port.flows.set_isolated(on != 0); });
}

}  // namespace

void add_flow_rules(eth_dev_ops& operations) {
  operations.flow_ops_get = [](rte_eth_dev*, const rte_flow_ops** found) {
    static constexpr FlowOperations kOperations{validate, create, destroy, flush, query, isolate};
    *found = reinterpret_cast<const rte_flow_ops*>(&kOperations);
    return 0;
  };
}

}  // namespace ibpmd::driver
