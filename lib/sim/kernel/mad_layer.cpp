#include "ibpmd/sim/kernel/mad_layer.hpp"

namespace ibpmd::sim {
namespace {

constexpr unsigned kClassLimit = 0x50, kClassVersionLimit = 0x83;

bool is_valid(const Registration& wanted) {
  const unsigned cls = wanted.mgmt_class;
  if (wanted.qp > mad::kGsiQp || wanted.rmpp_version > 1) return false;
  if (cls == 0) return !wanted.user_rmpp;
  if ((cls >= kClassLimit && cls != mad::kSubnetDirected) ||
      wanted.class_version >= kClassVersionLimit)
    return false;
  if (mad::is_oui_class(cls) && wanted.oui == 0) return false;
  if (wanted.rmpp_version != 0 && mad::rmpp_data_offset(cls) == 0) return false;
  return mad::is_subnet_class(cls) == (wanted.qp == mad::kSmiQp);
}

bool serves(const Registration& agent, uint64_t cls, uint64_t version, uint64_t oui) {
  return cls != 0 && agent.mgmt_class == cls && agent.class_version == version &&
         (!mad::is_oui_class(agent.mgmt_class) || agent.oui == oui);
}

}  // namespace

MadAgent* MadLayer::add(const Registration& wanted, MadAgent::Receive receive) {
  if (!is_valid(wanted)) return nullptr;
  for (const auto& [tid_high, agent] : agents_) {
    const Registration& held = agent.registration();
    if (serves(held, wanted.mgmt_class, wanted.class_version, wanted.oui) &&
        (held.methods & wanted.methods).any())
      return nullptr;
  }
  const uint32_t tid_high = ++last_tid_high_;
  return &agents_
              .try_emplace(tid_high, fabric_, scheduler_, port_, wanted, tid_high,
                           std::move(receive))
              .first->second;
}

void MadLayer::remove(const MadAgent* agent) {
  std::erase_if(agents_, [agent](const auto& entry) { return &entry.second == agent; });
}

bool MadLayer::receive(const Packet& packet, uint16_t pkey_index) {
  MadAgent* agent = find_agent(packet.payload);
  if (!agent) return false;
  const Header back = port_.reply_header(packet.header);
  const auto path_bits = static_cast<uint8_t>(raw(back.slid) & port_.path_mask());
  Address from{back.dlid, back.destination_qp, back.sl, path_bits, pkey_index};
  if (back.has_grh) from.grh = back.grh;
  agent->receive(from, packet.payload);
  return true;
}

MadAgent* MadLayer::find_agent(ByteView mad) {
  if (mad::is_response(mad)) {
    const auto found = agents_.find(get<uint32_t>(mad, mad::kTidHigh));
    return found != agents_.end() ? &found->second : nullptr;
  }
  for (auto& [tid_high, agent] : agents_) {
    const Registration& held = agent.registration();
    if (serves(held, get(mad, mad::kClass), get(mad, mad::kClassVersion),
               get(mad, mad::kVendorOui)) &&
        held.methods[get(mad, mad::kMethod)])
      return &agent;
  }
  return nullptr;
}

}  // namespace ibpmd::sim
