#include "shell/fabric/names.hpp"

#include <algorithm>

#include "ibpmd/ib/text.hpp"
#include "ibpmd/mad/sa.hpp"
#include "shell/fabric/discovery.hpp"

namespace ibpmd::shell::fabric {
namespace {

// Descriptions are like "web-7 mlx5_0" and "MF0;leaf-3:MQM9700/U1".
bool has_words(const std::string& description, const std::string& words) {
  const auto is_boundary = [&](std::size_t at) {
    return at >= description.size() ||
           std::string_view{" ;:/"}.find(description[at]) != std::string_view::npos;
  };
  for (std::size_t at = 0; (at = description.find(words, at)) != std::string::npos; ++at) {
    if ((at == 0 || is_boundary(at - 1)) && is_boundary(at + words.size())) return true;
  }
  return false;
}

bool consists_of(std::string_view text, std::string_view letters) {
  return !text.empty() && text.find_first_not_of(letters) == std::string_view::npos;
}

// As ibnetdiscover and smpquery write it: 0 is here, and 0,1 is next.
mad::smp::Route parse_route(const std::string& text) {
  if (text != "0" && !text.starts_with("0,")) {
    app::fail("a directed route starts with 0, for this node, as 0,1,3 does");
  }
  mad::smp::Route route;
  for (const std::string& hop : app::split(text.substr(1), ",")) {
    route.push_back(app::to_count(hop, "a port of a route", 1, 254));
  }
  return route;
}

// A LID has at most four hexadecimal digits.
std::optional<Guid> guid_in(const std::string& text) {
  constexpr std::size_t kLongestLid = 6;
  if (const auto gid = parse_gid(text)) return gid->guid();
  return text.size() > kLongestLid ? parse_guid(text) : std::nullopt;
}

class Directory {
 public:
  void add(Target target, const std::string& description) {
    targets_.push_back(std::move(target));
    descriptions_.push_back(description);
  }

  [[nodiscard]] std::optional<Target> find(const std::string& text) const {
    const std::vector<std::size_t> found = matches(text);
    if (found.empty()) return std::nullopt;
    if (found.size() == 1) return targets_[found[0]];
    constexpr std::size_t kMostListed = 8;
    app::Words choices;
    for (const std::size_t index : std::span{found}.first(std::min(found.size(), kMostListed))) {
      choices.push_back(fmt::format("\"{}\" (LID {}, GUID {})", descriptions_[index],
                                    raw(targets_[index].lid),
                                    to_string(targets_[index].info->port_guid)));
    }
    app::fail("'{}' fits {} ports: {}{}; give a LID, a GUID, or the whole name in double quotes",
              text, found.size(), app::join(choices, ", "),
              found.size() > kMostListed ? " and more" : "");
  }

  [[noreturn]] void reject(const std::string& text) const {
    if (guid_in(text)) app::fail("no port that can be reached has the GUID of {}", text);
    app::Words words;
    for (const std::string& description : descriptions_) {
      for (std::string& word : app::split(app::lower_case(description), " ;:/"))
        words.push_back(std::move(word));
    }
    const auto meant = app::nearest(text, words);
    app::fail("no node that can be reached is named '{}'; {}", app::excerpt(text),
              meant ? "did you mean '" + *meant + "'?" : "'show fabric' lists them");
  }

 private:
  [[nodiscard]] std::vector<std::size_t> matches(const std::string& text) const {
    const auto guid = guid_in(text);
    if (!guid) return match_name(text, descriptions_);
    std::vector<std::size_t> found;
    for (const auto field : {&mad::NodeInfo::port_guid, &mad::NodeInfo::node_guid}) {
      for (std::size_t i = 0; i < targets_.size(); ++i) {
        if (*targets_[i].info.*field == *guid) found.push_back(i);
      }
      if (!found.empty()) break;
    }
    return found;
  }

  std::vector<Target> targets_;
  app::Words descriptions_;
};

Target look_up(Connection& connection, const std::string& text) {
  if (connection.has_sa()) {
    if (const auto records = connection.try_ask(mad::sa::table<mad::NodeRecord>())) {
      Directory listed;
      for (const auto& record : *records)
        listed.add({record.lid, {}, record.info}, record.description);
      if (const auto target = listed.find(text)) return *target;
    }
  }
  Directory swept;
  const Map map = discover(connection);
  for (const Port* end : map.end_ports) {
    Target target{end->lid, {}, end->node->info};
    if (!map.from_sa && end->sma.health != Health::kSilent) target.route = end->route;
    target.info->port_guid = end->guid;
    target.info->local_port = end->number;
    swept.add(target, end->node->description);
  }
  const auto target = swept.find(text);
  if (!target) swept.reject(text);
  return *target;
}

}  // namespace

std::vector<std::size_t> match_name(const std::string& name, const app::Words& descriptions) {
  std::vector<std::size_t> whole, partial;
  const std::string words = app::lower_case(name);
  for (std::size_t i = 0; i < descriptions.size() && !name.empty(); ++i) {
    if (descriptions[i] == name) whole.push_back(i);
    if (has_words(app::lower_case(descriptions[i]), words)) partial.push_back(i);
  }
  return whole.empty() ? partial : whole;
}

Target find_node(Connection& connection, const std::string& text) {
  if (text == "0" || (consists_of(text, "0123456789,") && text.find(',') != std::string::npos)) {
    return {.route = parse_route(text)};
  }
  const bool is_number =
      consists_of(text, "0123456789") || text.starts_with("0x") || text.starts_with("0X");
  if (!is_number || guid_in(text)) return look_up(connection, text);
  return {.lid = Lid(app::to_number(text, "a LID", 1, raw(kFirstMulticastLid) - 1))};
}

Target find_node_with_lid(Connection& connection, const std::string& text) {
  Target target = find_node(connection, text);
  if (target.route && !target.info) {
    target.info = connection.ask(target.smp<mad::NodeInfo>());
    target.lid = connection.ask(target.smp<mad::PortInfo>()).lid;
  }
  if (!is_unicast(target.lid)) app::fail("{} has no LID yet; is a subnet manager running?", text);
  return target;
}

}  // namespace ibpmd::shell::fabric
