// InfiniBand's codes, in words.
#pragma once

#include "common/json.hpp"
#include "ibpmd/mad/attributes.hpp"

namespace ibpmd::shell::fabric {

enum class PhysicalState : std::uint8_t { kSleep = 1, kPolling, kDisabled, kTraining, kLinkUp };
enum class Speed : std::uint8_t { kUnknown, kSdr, kDdr, kQdr, kFdr, kEdr, kHdr, kNdr, kXdr };

struct LinkRate {
  unsigned lanes = 0;
  Speed speed{};

  // From "4xNDR". Fails with a message for the user.
  [[nodiscard]] static LinkRate parse(const std::string& text);
  // As the SA counts it.
  [[nodiscard]] double gbps() const;
};

// Sets of widths and speeds. On a switch only port 0, the end port, says which fields are valid.
struct LinkModes {
  unsigned widths = 0, speeds = 0;

  [[nodiscard]] static LinkModes active(const mad::PortInfo& port, const mad::PortInfo& end_port);
  [[nodiscard]] static LinkModes supported(const mad::PortInfo& port,
                                           const mad::PortInfo& end_port);
  [[nodiscard]] static LinkModes enabled(const mad::PortInfo& port, const mad::PortInfo& end_port);

  [[nodiscard]] LinkModes operator&(LinkModes other) const {
    return {widths & other.widths, speeds & other.speeds};
  }
  [[nodiscard]] LinkRate best() const;
};

[[nodiscard]] std::string name_of(Speed speed);
[[nodiscard]] std::string name_of(LinkRate rate);
[[nodiscard]] std::string name_of(mad::NodeType type);
[[nodiscard]] std::string name_of(mad::PortState state);
[[nodiscard]] std::string name_of(PhysicalState state);
[[nodiscard]] std::string name_of(mad::JoinState state);
// Of the rate code of a path or a group. 0 if it has no meaning.
[[nodiscard]] double gbps_of(std::uint8_t rate);

// An attribute's fields. In `data` a code keeps its number, and NAME_text has it in words.
struct Fields {
  app::Json data, words;
};
enum class FieldsOf : std::uint8_t { kOther, kPort, kManager };
[[nodiscard]] Fields fields_of(const std::vector<mad::Field>& fields, FieldsOf owner);

template <class Attribute>
[[nodiscard]] Fields fields_of(const Attribute& attribute) {
  constexpr bool kIsPort =
      std::is_same_v<Attribute, mad::PortInfo> || std::is_same_v<Attribute, mad::PortInfoRecord>;
  constexpr bool kIsManager = std::is_same_v<Attribute, mad::SmInfo>;
  return fields_of(mad::describe(attribute), kIsPort      ? FieldsOf::kPort
                                             : kIsManager ? FieldsOf::kManager
                                                          : FieldsOf::kOther);
}

}  // namespace ibpmd::shell::fabric
