#include "flow/parse.hpp"

#include <algorithm>

#include "counters.hpp"
#include "failure.hpp"

namespace ibpmd::driver {
namespace {

// Where a field of an item goes in the key.
struct Field {
  std::size_t in_item;
  std::size_t in_key;
  std::size_t size;
};

struct ItemForm {
  rte_flow_item_type type;
  unsigned layer;
  std::size_t size;            // Of its header.
  std::size_t default_from;    // DPDK's default mask covers the bytes from here
  std::size_t default_to;      // up to here.
  std::vector<Field> implied;  // `in_item` is the value of one byte.
  std::vector<Field> fields;
  std::string_view field_names;
};

constexpr std::size_t kType = offsetof(FlowKey, ether_type);
constexpr std::size_t kProtocol = offsetof(FlowKey, protocol);
constexpr std::size_t kHasPorts = offsetof(FlowKey, has_ports);
constexpr std::size_t kAddresses = offsetof(FlowKey, addresses);
constexpr std::size_t kHopLimit = offsetof(FlowKey, hop_limit);
constexpr Field kPorts{0, offsetof(FlowKey, ports), 4};

const ItemForm& form_of(rte_flow_item_type type) {
  static const std::array<ItemForm, 5> forms{{
      {RTE_FLOW_ITEM_TYPE_ETH,
       2,
       RTE_ETHER_HDR_LEN,
       0,
       12,
       {},
       {{0, offsetof(FlowKey, macs), 12}, {12, kType, 2}},
       "Ethernet: the addresses and the type"},
      {RTE_FLOW_ITEM_TYPE_IPV4,
       3,
       sizeof(rte_ipv4_hdr),
       12,
       20,
       {{0x08, kType, 1}, {0x00, kType + 1, 1}},
       {{1, offsetof(FlowKey, traffic_class), 1},
        {8, kHopLimit, 1},
        {9, kProtocol, 1},
        {12, kAddresses, 8}},
       "IPv4: the addresses, the protocol, the type of service and the time to live"},
      {RTE_FLOW_ITEM_TYPE_IPV6,
       3,
       sizeof(rte_ipv6_hdr),
       8,
       40,
       {{0x86, kType, 1}, {0xdd, kType + 1, 1}},
       {{6, kProtocol, 1}, {7, kHopLimit, 1}, {8, kAddresses, 32}},
       "IPv6: the addresses, the protocol, the traffic class and the hop limit"},
      {RTE_FLOW_ITEM_TYPE_UDP,
       4,
       sizeof(rte_udp_hdr),
       0,
       4,
       {{IPPROTO_UDP, kProtocol, 1}, {1, kHasPorts, 1}},
       {kPorts},
       "UDP: the ports"},
      {RTE_FLOW_ITEM_TYPE_TCP,
       4,
       sizeof(rte_tcp_hdr),
       0,
       4,
       {{IPPROTO_TCP, kProtocol, 1}, {1, kHasPorts, 1}},
       {kPorts, {13, offsetof(FlowKey, tcp_flags), 1}},
       "TCP: the ports and the flags"},
  }};
  const auto found = std::ranges::find(forms, type, &ItemForm::type);
  if (found == forms.end())
    fail(ENOTSUP, "the pattern items that are supported are eth, ipv4, ipv6, udp and tcp");
  return *found;
}

void require(FlowRule& rule, std::size_t at, std::uint8_t value, std::uint8_t mask) {
  std::uint8_t& known_value = reinterpret_cast<std::uint8_t*>(&rule.value)[at];
  std::uint8_t& known_mask = reinterpret_cast<std::uint8_t*>(&rule.mask)[at];
  if (((known_value ^ value) & known_mask & mask) != 0) {
    fail(EINVAL, "no packet can match: a type or protocol field contradicts the item after it");
  }
  known_value |= value & mask;
  known_mask |= mask;
}

// What an item has after its header, in one word: `has_vlan`, or IPv6's extension headers.
bool masks_flags(const ItemForm& form, const rte_flow_item& item) {
  if (item.mask == nullptr) return false;
  if (form.type == RTE_FLOW_ITEM_TYPE_ETH) {
    // No frame has a tag, so asking for none is asking for nothing.
    return (static_cast<const rte_flow_item_eth*>(item.mask)->has_vlan &
            static_cast<const rte_flow_item_eth*>(item.spec)->has_vlan) != 0;
  }
  return form.type == RTE_FLOW_ITEM_TYPE_IPV6 &&
         load<std::uint32_t>(byte_at(item.mask, form.size)) != 0;
}

void read_item(const ItemForm& form, const rte_flow_item& item, FlowRule& rule) {
  for (const Field& field : form.implied) require(rule, field.in_key, field.in_item, 0xff);
  if (item.spec == nullptr) return;
  const auto* const spec = static_cast<const std::uint8_t*>(item.spec);
  Bytes mask(form.size);
  if (item.mask != nullptr) {
    std::memcpy(mask.data(), item.mask, form.size);
  } else {
    std::fill(mask.begin() + form.default_from, mask.begin() + form.default_to, 0xff);
  }
  for (std::size_t at = 0; item.last != nullptr && at < form.size; ++at) {
    const std::uint8_t last = *byte_at(item.last, at);
    if (last != 0 && ((last ^ spec[at]) & mask[at]) != 0) {
      fail(ENOTSUP, "ranges are not supported: use masks");
    }
  }
  if (form.type == RTE_FLOW_ITEM_TYPE_IPV6) {
    require(rule, offsetof(FlowKey, traffic_class), load_be<std::uint16_t>(spec) >> 4,
            load_be<std::uint16_t>(mask.data()) >> 4);
    mask[0] &= 0xf0;
    mask[1] &= 0x0f;
  }
  for (const Field& field : form.fields) {
    for (std::size_t at = 0; at < field.size; ++at) {
      require(rule, field.in_key + at, spec[field.in_item + at],
              std::exchange(mask[field.in_item + at], 0));
    }
  }
  if (masks_flags(form, item) || mask != Bytes(form.size)) {
    fail(ENOTSUP, "the mask covers a field that is not supported; those that are, for {}",
         form.field_names);
  }
}

void read_pattern(const rte_flow_item* item, FlowRule& rule) {
  for (unsigned layer = 0; item->type != RTE_FLOW_ITEM_TYPE_END; ++item) {
    if (item->type == RTE_FLOW_ITEM_TYPE_VOID) continue;
    const ItemForm& form = form_of(item->type);
    if (std::exchange(layer, form.layer) >= form.layer) {
      fail(ENOTSUP, "a pattern has one item of each layer at most, from the lowest up: no tunnels");
    }
    read_item(form, *item, rule);
  }
}

template <class Settings>
const Settings& settings_of(const rte_flow_action& action) {
  if (action.conf == nullptr) fail(EINVAL, "a queue, rss or mark action needs its configuration");
  return *static_cast<const Settings*>(action.conf);
}

std::uint8_t checked_queue(unsigned index, unsigned queues) {
  if (index >= queues)
    fail(EINVAL, "there is no queue {}: the port has {} for receiving", index, queues);
  return index;
}

void read_rss(const rte_flow_action_rss& given, const Rss& port_rss, unsigned queues,
              FlowActions& actions) {
  if (given.level > 1 || (given.func != RTE_ETH_HASH_FUNCTION_DEFAULT &&
                          given.func != RTE_ETH_HASH_FUNCTION_TOEPLITZ)) {
    fail(ENOTSUP, "an rss action hashes the outer headers, with Toeplitz's function");
  }
  if (given.queue_num > kMaxQueues)
    fail(EINVAL, "an rss action takes {} queues at most", kMaxQueues);
  for (unsigned at = 0; at < (given.queue_num != 0 ? given.queue_num : queues); ++at) {
    actions.queues.push_back(checked_queue(given.queue_num != 0 ? given.queue[at] : at, queues));
  }
  std::array<std::uint8_t, Rss::kKeySize> key{};
  rte_eth_rss_conf conf{};
  conf.rss_key = key.data();
  conf.rss_key_len = key.size();
  port_rss.query(conf);
  if (given.key_len != 0 && given.key != nullptr) {
    if (given.key_len != key.size())
      fail(EINVAL, "an RSS key has {} bytes, not {}", key.size(), given.key_len);
    std::copy_n(given.key, key.size(), key.begin());
  }
  if (given.types != 0) conf.rss_hf = given.types;
  if (conf.rss_hf == 0) conf.rss_hf = RTE_ETH_RSS_IP;
  if ((conf.rss_hf & ~Rss::kHashTypes) != 0) {
    fail(ENOTSUP,
         "the hash types that are supported are ip, tcp, udp and sctp, each with both directions' "
         "fields");
  }
  actions.rss = share<Rss>();
  value_or_throw(actions.rss->configure(conf, std::max<std::size_t>(actions.queues.size(), 1)));
  if (actions.queues.empty())
    fail(EINVAL, "configure the port's receive queues before an rss action");
}

FlowActions read_actions(const rte_flow_action* action, const Rss& port_rss, unsigned queues) {
  FlowActions actions;
  const auto check_one_fate = [&] {
    if (actions.drop || actions.queue || actions.rss)
      fail(ENOTSUP, "a rule has one of queue, rss and drop at most");
  };
  for (; action->type != RTE_FLOW_ACTION_TYPE_END; ++action) {
    switch (action->type) {
      case RTE_FLOW_ACTION_TYPE_VOID:
        break;
      case RTE_FLOW_ACTION_TYPE_QUEUE:
        check_one_fate();
        actions.queue = checked_queue(settings_of<rte_flow_action_queue>(*action).index, queues);
        break;
      case RTE_FLOW_ACTION_TYPE_RSS:
        check_one_fate();
        read_rss(settings_of<rte_flow_action_rss>(*action), port_rss, queues, actions);
        break;
      case RTE_FLOW_ACTION_TYPE_DROP:
        check_one_fate();
        actions.drop = true;
        break;
      case RTE_FLOW_ACTION_TYPE_MARK:
        actions.mark = settings_of<rte_flow_action_mark>(*action).id;
        break;
      case RTE_FLOW_ACTION_TYPE_COUNT:
        actions.count = true;
        break;
      default:
        fail(ENOTSUP, "the actions that are supported are queue, rss, drop, mark and count");
    }
  }
  return actions;
}

}  // namespace

Shared<FlowRule> parse_flow(const rte_flow_attr* attributes, const rte_flow_item* pattern,
                            const rte_flow_action* actions, const Rss& port_rss, unsigned queues) {
  if (attributes == nullptr || pattern == nullptr || actions == nullptr) {
    fail(EINVAL, "a rule needs attributes, a pattern and actions");
  }
  if (attributes->ingress == 0 || attributes->egress != 0 || attributes->transfer != 0 ||
      attributes->group != 0) {
    fail(ENOTSUP, "only ingress rules in group 0 are supported");
  }
  auto rule = share<FlowRule>();
  rule->rank = attributes->priority;
  read_pattern(pattern, *rule);
  rule->actions = read_actions(actions, port_rss, queues);
  return rule;
}

}  // namespace ibpmd::driver
