#include "shell/fabric/codes.hpp"

#include <algorithm>
#include <bit>
#include <span>

#include "common/failure.hpp"

namespace ibpmd::shell::fabric {
namespace {

using Names = std::span<const char* const>;

constexpr std::array kLanesOfWidthBit{1U, 4U, 8U, 12U, 2U};
constexpr std::array kWidthNames{"1x", "4x", "8x", "12x", "2x"};
constexpr std::array kSpeedNames{"SDR", "DDR", "QDR", "FDR", "EDR", "HDR", "NDR", "XDR"};
constexpr std::array kLaneGbps{0.0, 2.5, 5.0, 10.0, 14.0, 25.0, 50.0, 100.0, 200.0};
// By bit. An empty name is a reserved bit.
constexpr std::array kCapabilityNames{"",
                                      "SM",
                                      "notices",
                                      "traps",
                                      "inter-packet delay",
                                      "automatic migration",
                                      "SL mapping",
                                      "M_Key in NVRAM",
                                      "P_Key in NVRAM",
                                      "LED info",
                                      "SM disabled",
                                      "system image GUID",
                                      "P_Key traps",
                                      "cable info",
                                      "extended speeds",
                                      "capability mask 2",
                                      "CM",
                                      "SNMP",
                                      "reinit",
                                      "device management",
                                      "vendor class",
                                      "directed notices",
                                      "capability notices",
                                      "boot management",
                                      "round-trip latency",
                                      "client reregistration",
                                      "local change notices",
                                      "speed and width pairs",
                                      "vendor MADs",
                                      "multicast P_Key trap suppression",
                                      "multicast table top",
                                      "hierarchy info"};

std::string name_at(std::uint64_t code, std::initializer_list<const char*> names) {
  return code < names.size() ? std::data(names)[code] : "unknown";
}

std::string names_of_bits(std::uint64_t bits, Names names) {
  app::Words found;
  for (std::size_t bit = 0; bit < names.size(); ++bit) {
    if ((bits >> bit & 1) != 0 && names[bit][0] != '\0') found.emplace_back(names[bit]);
  }
  return found.empty() ? "none" : app::join(found, ", ");
}

// The bits of `speeds` are those of kSpeedNames.
LinkModes to_modes(unsigned widths, unsigned plain, unsigned extended, unsigned extended2,
                   const mad::PortInfo& end_port) {
  constexpr unsigned kHasExtendedSpeeds = 1U << 14, kHasMask2 = 1U << 15, kHasSpeeds2 = 1U << 11;
  unsigned speeds = plain & 7;
  if ((end_port.capability_mask & kHasExtendedSpeeds) == 0) return {widths, speeds};
  speeds |= (extended & 15) << 3;
  const bool has_xdr = (end_port.capability_mask & kHasMask2) != 0 &&
                       (end_port.capability_mask2 & kHasSpeeds2) != 0 && extended2 != 0;
  return {widths, has_xdr ? speeds | 1U << 7 : speeds};
}

// Times are 4.096 microseconds times two to the power of the code.
std::string time_of(std::uint64_t code) {
  const double milliseconds = 4.096e-3 * static_cast<double>(std::uint64_t{1} << (code & 63));
  return milliseconds < 1000 ? fmt::format("{:.3g} ms", milliseconds)
                             : fmt::format("{:.3g} s", milliseconds / 1000);
}

// Codes whose JSON has only the meaning.
app::Json plain_meaning(std::string_view name, std::uint64_t code, FieldsOf owner) {
  if (name == "node_type") return name_of(mad::NodeType(code));
  if (name == "mtu" || name == "neighbor_mtu" || name == "mtu_cap") return bytes_in(Mtu(code));
  if (name != "state") return {};
  return owner == FieldsOf::kManager
             ? name_at(code, {"inactive", "discovering", "standby", "master"})
             : name_of(mad::PortState(code));
}

std::string meaning(std::string_view name, std::uint64_t code, FieldsOf owner) {
  if (name.starts_with("link_width_")) return names_of_bits(code, kWidthNames);
  if (name.starts_with("link_speed_ext2_")) return code == 0 ? "none" : "XDR";
  if (name.starts_with("link_speed_ext_")) {
    return names_of_bits(code, Names{kSpeedNames}.subspan(3, 4));
  }
  if (name.starts_with("link_speed_")) return names_of_bits(code, Names{kSpeedNames}.first(3));
  if (name == "physical_state" || name == "link_down_default_state") {
    return name_of(PhysicalState(code));
  }
  if (name == "vl_cap" || name == "operational_vls") {
    return name_at(code, {"unknown", "VL0", "VL0-1", "VL0-3", "VL0-7", "VL0-14"});
  }
  if (name == "m_key_protect_bits") {
    return name_at(code, {"anyone may read", "the key is hidden", "reading needs the key",
                          "reading needs the key"});
  }
  if (name == "capability_mask" && owner == FieldsOf::kPort) {
    return names_of_bits(code, kCapabilityNames);
  }
  if (name == "rate")
    return gbps_of(code) == 0 ? "unknown" : fmt::format("{:g} Gb/s", gbps_of(code));
  if (name.ends_with("_selector")) {
    return name_at(code, {"more than", "less than", "exactly", "the best available"});
  }
  if (name == "join_state") return name_of(mad::JoinState(code));
  if (name == "scope") {
    return code == 2    ? "link"
           : code == 5  ? "site"
           : code == 8  ? "organisation"
           : code == 14 ? "global"
                        : "unknown";
  }
  if (name == "hoq_life" || name == "life_time") return code > 19 ? "unlimited" : time_of(code);
  if (name == "lifetime" || name == "subnet_timeout" || name == "response_time") {
    return time_of(code);
  }
  return "";
}

}  // namespace

LinkRate LinkRate::parse(const std::string& text) {
  for (const unsigned lanes : kLanesOfWidthBit) {
    for (std::size_t speed = 1; speed <= kSpeedNames.size(); ++speed) {
      const LinkRate rate{lanes, static_cast<Speed>(speed)};
      if (app::lower_case(name_of(rate)) == app::lower_case(text)) return rate;
    }
  }
  app::fail("a rate is a width and a speed, such as 4xEDR or 2xNDR, not '{}'", app::excerpt(text));
}

double LinkRate::gbps() const { return lanes * kLaneGbps.at(raw(speed)); }

LinkModes LinkModes::active(const mad::PortInfo& port, const mad::PortInfo& end_port) {
  return to_modes(port.link_width_active, port.link_speed_active, port.link_speed_ext_active,
                  port.link_speed_ext2_active, end_port);
}

LinkModes LinkModes::supported(const mad::PortInfo& port, const mad::PortInfo& end_port) {
  return to_modes(port.link_width_supported, port.link_speed_supported,
                  port.link_speed_ext_supported, port.link_speed_ext2_supported, end_port);
}

LinkModes LinkModes::enabled(const mad::PortInfo& port, const mad::PortInfo& end_port) {
  constexpr unsigned kNoExtendedSpeed = 30;
  return to_modes(port.link_width_enabled, port.link_speed_enabled,
                  port.link_speed_ext_enabled == kNoExtendedSpeed ? 0 : port.link_speed_ext_enabled,
                  port.link_speed_ext2_enabled, end_port);
}

LinkRate LinkModes::best() const {
  LinkRate rate{0, Speed(std::bit_width(speeds))};
  for (std::size_t bit = 0; bit < kLanesOfWidthBit.size(); ++bit) {
    if ((widths >> bit & 1) != 0) rate.lanes = std::max(rate.lanes, kLanesOfWidthBit[bit]);
  }
  return rate;
}

std::string name_of(Speed speed) {
  return speed == Speed::kUnknown ? "unknown" : kSpeedNames.at(raw(speed) - 1);
}

std::string name_of(LinkRate rate) { return fmt::format("{}x{}", rate.lanes, name_of(rate.speed)); }

std::string name_of(mad::NodeType type) {
  return name_at(raw(type), {"unknown", "adapter", "switch", "router"});
}

std::string name_of(mad::PortState state) {
  return name_at(raw(state), {"unknown", "down", "init", "armed", "active"});
}

std::string name_of(PhysicalState state) {
  return name_at(raw(state), {"unknown", "sleep", "polling", "disabled", "training", "link up",
                              "error recovery", "test"});
}

std::string name_of(mad::JoinState state) {
  constexpr std::array kNames{"full member", "non-member", "send-only non-member",
                              "send-only full member"};
  return names_of_bits(raw(state), kNames);
}

double gbps_of(std::uint8_t rate) {
  constexpr std::array<double, 25> kGbps{0,   0,   2.5, 10,  30,  5,   20,  40,  60,
                                         80,  120, 14,  56,  112, 168, 25,  100, 200,
                                         300, 28,  50,  400, 600, 800, 1200};
  return rate < kGbps.size() ? kGbps[rate] : 0;
}

// GUIDs and masks stay text, which every reader of JSON keeps whole.
Fields fields_of(const std::vector<mad::Field>& fields, FieldsOf owner) {
  Fields result{app::Json::object(), app::Json::object()};
  const bool extended = std::ranges::any_of(fields, [](const mad::Field& field) {
    return field.name == "link_speed_ext_active" && field.number != 0;
  });
  for (const mad::Field& field : fields) {
    const std::string name{field.name};
    const std::uint64_t code = field.number.value_or(0);
    app::Json value = field.text;
    if (field.number && field.text == std::to_string(code) && code <= INT64_MAX) {
      const app::Json plain = plain_meaning(name, code, owner);
      value = plain.is_null() ? app::Json{code} : plain;
    }
    std::string words = field.number ? meaning(name, code, owner) : "";
    if (extended && name == "link_speed_active") words = "an extended speed";
    result.data.set(name, value);
    if (!words.empty()) result.data.set(name + "_text", words);
    result.words.set(name, words.empty() ? value : fmt::format("{} ({})", words, field.text));
  }
  return result;
}

}  // namespace ibpmd::shell::fabric
