#include "ibpmd/sim/fabric/topology_file.hpp"

#include <strings.h>

#include <charconv>

#include "ibpmd/ib/number_base.hpp"
#include "ibpmd/sim/fabric/topology.hpp"

namespace ibpmd::sim {
namespace {

// Takes one line apart from the left, passing over blanks.
class LineScanner {
 public:
  explicit LineScanner(std::string_view line) : rest_(line) {}

  bool take(std::string_view word) {
    skip_blanks();
    if (rest_.size() < word.size() || strncasecmp(rest_.data(), word.data(), word.size()) != 0)
      return false;
    rest_.remove_prefix(word.size());
    return true;
  }

  void expect(std::string_view word) {
    if (!take(word)) unexpected(fmt::format("'{}'", word));
  }

  uint64_t number(std::string_view what, int base = 10) {
    skip_blanks();
    if (base == 16) take("0x");
    uint64_t value = 0;
    const auto [end, error] = std::from_chars(rest_.begin(), rest_.end(), value, base);
    if (error != std::errc()) unexpected(what);
    rest_ = {end, rest_.end()};
    return value;
  }

  std::string_view quoted(std::string_view what) {
    if (!take("\"")) unexpected(what);
    return take_until(rest_.find('"'));
  }

  // ibnetdiscover does not escape a quote in a description, but little can follow the last.
  std::string_view description() {
    expect("\"");
    const size_t last = rest_.rfind('"');
    LineScanner after(rest_.substr(last + 1));
    const bool ends_there =
        after.at_end() || after.take("base") || after.take("enhanced") || after.take("(scp)");
    return take_until(ends_there ? last : rest_.find('"'));
  }

  // Empty at the end of the line. All from the first quote to the last is one word.
  std::string_view word() {
    const size_t end = at('"') ? rest_.rfind('"') + 1 : rest_.find_first_of(" \t");
    const std::string_view found = rest_.substr(0, end);
    rest_.remove_prefix(found.size());
    return found;
  }

  bool at(char c) {
    skip_blanks();
    return rest_.starts_with(c);
  }

  bool at_digit() {
    skip_blanks();
    return !rest_.empty() && rest_[0] >= '0' && rest_[0] <= '9';
  }

  bool at_end() { return at('#') || rest_.empty(); }
  [[nodiscard]] std::string_view rest() const { return rest_; }

  [[noreturn]] void unexpected(std::string_view what) const {
    if (rest_.empty()) fail("expected {} at the end of the line", what);
    fail("expected {} at '{}'", what, cli::excerpt(rest_));
  }

 private:
  void skip_blanks() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t"), rest_.size()));
  }

  std::string_view take_until(size_t quote) {
    if (quote == std::string_view::npos) fail("a closing quote is missing");
    const std::string_view text = rest_.substr(0, quote);
    rest_.remove_prefix(quote + 1);
    return text;
  }

  std::string_view rest_;
};

// libibmad and libibumad write "ibwarn: ...", and libibnetdisc "src/query_smp.c:228; ...".
bool is_warning(LineScanner line) {
  const std::string_view first = line.word();
  return first == "ibwarn:" || (first.ends_with(';') && first.find(".c:") != first.npos);
}

// What --grouping and --show add.
bool is_heading(LineScanner line) {
  return std::ranges::any_of(std::array{"Chassis", "Non-Chassis", "Hostname:", "DR path"},
                             [&line](const char* start) { return line.take(start); });
}

void refuse_other_listing(LineScanner line) {
  const std::string_view first = line.word();
  const char* listing = nullptr;
  if ((first == "CA" || first == "SW" || first == "RT") && line.at_digit()) {
    line.word();
    if (line.at_digit()) listing = "`ibnetdiscover --ports`";
  } else if (first == "CA:" || first == "Switch:") {
    listing = "iblinkinfo";
  } else if ((first == "Ca" || first == "Switch") && line.at(':')) {
    listing = "`ibnetdiscover --list`";
  }
  if (listing)
    fail("this is from {}, which leaves too much out; save what plain `ibnetdiscover` prints",
         listing);
}

class RecordReader {
 public:
  RecordReader(const std::string& file_name, Changes& changes)
      : file_name_(file_name), changes_(changes) {}

  std::vector<NodeRecord> read(std::string_view text) try {
    while (!text.empty()) {
      const std::string_view line = text.substr(0, text.find('\n'));
      text.remove_prefix(std::min(line.size() + 1, text.size()));
      ++line_;
      read_line(LineScanner(line));
    }
    if (warnings_ != 0)
      changes_.add("{} has {} warning(s) of ibnetdiscover's, so nodes may be missing from it",
                   file_name_, warnings_);
    return std::move(nodes_);
  } catch (const std::runtime_error& error) {
    cli::fail("{}:{}: {}", file_name_, line_, error.what());
  }

 private:
  void note(const std::string& change) { changes_.add("{}:{}: {}", file_name_, line_, change); }

  void read_line(LineScanner line) {
    if (line.at_end() || is_heading(line)) return;
    if (is_warning(line)) {
      ++warnings_;
      return;
    }
    refuse_other_listing(line);
    if (line.take("switchguid") || line.take("caguid") || line.take("rtguid") ||
        line.take("routerguid")) {
      next_.guid = Guid{read_value(line, 64)};
      if (line.take("(") && !line.at_end()) read_port0_guid(line);
    } else if (line.take("sysimgguid")) {
      next_.system_guid = Guid{read_value(line, 64)};
    } else if (line.take("vendid")) {
      next_.vendor_id = read_value(line, 24);
    } else if (line.take("devid")) {
      next_.device_id = read_value(line, 16);
    } else if (line.take("Switch")) {
      return read_node(NodeType::kSwitch, line);
    } else if (line.take("Ca") || line.take("Hca")) {
      return read_node(NodeType::kAdapter, line);
    } else if (line.take("Rt")) {
      return read_node(std::nullopt, line);
    } else if (line.at('[')) {
      return read_cable(line);
    } else {
      line.unexpected("Switch, Ca, Hca, [PORT], a GUID line or a # comment");
    }
    if (!line.at_end()) note(fmt::format("'{}' is ignored", cli::excerpt(line.rest())));
  }

  uint64_t read_value(LineScanner& line, unsigned bits) {
    line.expect("=");
    const uint64_t value = line.number("a hexadecimal number", 16);
    const uint64_t kept = value & UINT64_MAX >> (64 - bits);
    if (kept != value)
      note(fmt::format("{:#x} has more than {} bits, and becomes {:#x}", value, bits, kept));
    return kept;
  }

  void read_port0_guid(LineScanner& line) {
    const std::string_view digits = line.rest().substr(0, line.rest().find(')'));
    const auto guid = parse_number((digits.starts_with("0x") ? "" : "0x") + std::string(digits));
    if (!guid) return;
    next_.port0.guid = Guid{*guid};
    line.take(digits);
    line.take(")");
  }

  void read_node(std::optional<NodeType> type, LineScanner& line) {
    const unsigned limit = type == NodeType::kAdapter ? kMaxAdapterPorts : kMaxSwitchPorts;
    const uint64_t ports = line.number("the number of ports");
    if (ports < 1 || ports > limit) fail("give 1 to {} ports, not {}", limit, ports);
    size_.add(type.value_or(NodeType::kAdapter), ports);

    NodeRecord& node = nodes_.emplace_back(std::exchange(next_, {}));
    node.line = line_;
    node.type = type;
    node.port_count = ports;
    node.id = line.quoted("the node's id in quotes");
    if (!line.at_end()) line.unexpected("a # comment or nothing");
    if (line.take("#") && line.at('"')) node.description = line.description();
    for (auto word = line.word(); !word.empty() && word[0] != '"'; word = line.word()) {
      if (word == "base" && line.take("port 0")) node.enhanced_port0 = false;
      read_address(word, line, node.port0);
    }
  }

  static PortRecord read_port(LineScanner& line) {
    PortRecord port;
    line.expect("[");
    port.number = line.number("a port number");
    line.expect("]");
    if (line.take("[ext")) {
      line.number("a port number");
      line.expect("]");
    }
    if (line.take("(")) {
      port.guid = Guid{line.number("a port GUID", 16)};
      line.expect(")");
    }
    return port;
  }

  void read_cable(LineScanner& line) {
    if (nodes_.empty()) fail("a [PORT] line must follow a Switch or Ca line");
    if (++cables_ > kMaxPorts) fail("there are more [PORT] lines than the limit of {}", kMaxPorts);
    CableRecord& cable = nodes_.back().cables.emplace_back();
    cable.line = line_;
    cable.near = read_port(line);
    cable.far_id = line.quoted("the far node's id in quotes");
    cable.far = read_port(line);
    if (line.take("w=")) {
      const uint64_t lanes = line.number("a width");
      cable.rate.lanes = std::min<uint64_t>(lanes, UINT8_MAX);
      if (!cable.rate.width_code()) fail("a link is 1, 2, 4, 8 or 12 lanes wide");
    }
    PortRecord* subject = &cable.near;  // Until the far node's description.
    for (bool in_comment = false;;) {
      in_comment |= line.take("#");
      const std::string_view word = line.word();
      if (word.empty()) return;
      if (word[0] == '"') {
        subject = &cable.far;
      } else if (!read_address(word, line, *subject) && !read_rate(word, cable.rate)) {
        // --full adds the codes of speed, width and virtual lanes. Only the last says more.
        if (!in_comment || (word.starts_with("v=") && word != "v=4"))
          note(fmt::format("'{}' is ignored", cli::excerpt(word)));
      }
    }
  }

  // False unless `word` is "lid" or "lmc", and a number follows.
  bool read_address(std::string_view word, LineScanner& line, PortRecord& port) {
    if ((word != "lid" && word != "lmc") || !line.at_digit()) return false;
    const std::string_view typed = line.word();
    const std::string_view digits =
        typed.substr(0, typed.find_first_not_of("0123456789abcdefABCDEFxX"));
    const auto value = parse_number(digits);
    if (!value)
      note(fmt::format("'{} {}' is ignored", word, cli::excerpt(typed)));
    else if (digits != typed || unclear_base(digits, UINT16_MAX, UsualBase::kDecimal))
      note(fmt::format("'{} {}' is read as decimal {}", word, cli::excerpt(typed), *value));
    std::optional<uint64_t>& field = word == "lid" ? port.lid : port.lmc;
    if (!field) field = value;
    return true;
  }

  // False unless `word` starts like "4x".
  bool read_rate(std::string_view word, LinkRate& rate) {
    const size_t digits = word.find_first_not_of("0123456789");
    if (digits == 0 || digits > 2 || std::tolower(word[digits]) != 'x' || word[0] == '0')
      return false;
    if (const auto known = LinkRate::parse(word))
      rate = *known;
    else
      note(fmt::format("the rate {} is not simulated, so the link gets that of --rate",
                       cli::excerpt(word)));
    return true;
  }

  const std::string& file_name_;
  Changes& changes_;
  std::vector<NodeRecord> nodes_;
  NodeRecord next_;  // From the lines that come before a node's own.
  SubnetSize size_;
  unsigned line_ = 0, cables_ = 0, warnings_ = 0;
};

}  // namespace

std::vector<NodeRecord> read_records(std::string_view text, const std::string& file_name,
                                     Changes& changes) {
  return RecordReader(file_name, changes).read(text);
}

}  // namespace ibpmd::sim
