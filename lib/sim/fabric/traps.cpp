#include "ibpmd/sim/fabric/traps.hpp"

#include "ibpmd/sim/common/mad.hpp"

namespace ibpmd::sim {
namespace {

constexpr unsigned kNoticeAttribute = 0x02, kUrgent = 1, kInformational = 4;
constexpr std::chrono::seconds kRepeatInterval{1};

}  // namespace

void Traps::link_changed(Port& switch_port0) {
  put(start(switch_port0, 128, kUrgent), notice::kTrap128Lid, switch_port0.lid());
  send(switch_port0);
}

void Traps::capabilities_changed(Port& port) {
  const ByteSpan data = start(port, 144, kInformational);
  put(data, notice::kTrap144Lid, port.lid());
  put(data, notice::kTrap144Capabilities, get(port.info, port_info::kCapabilities));
  send(port);
}

void Traps::repress(Port& port, ByteView smp) {
  const auto found = pending_.find(&port);
  if (found != pending_.end() && get(found->second.smp, mad::kTid) == get(smp, mad::kTid))
    pending_.erase(found);
}

ByteSpan Traps::start(Port& port, unsigned number, unsigned type) {
  Bytes& smp = pending_.try_emplace(&port, scheduler_).first->second.smp;
  smp = mad::make(mad::kSubnetLidRouted, 1, mad::kTrap, kNoticeAttribute, ++last_tid_);
  const ByteSpan data = ByteSpan(smp).subspan(64, kBlockSize);
  put(data, notice::kIsGeneric, 1);
  put(data, notice::kType, type);
  put(data, notice::kProducer, port.node.type);
  put(data, notice::kTrapNumber, number);
  put(data, notice::kIssuerLid, port.lid());
  // OpenSM stops sweeping for a trap that it has had ten times unchanged.
  put(data, notice::kCount, last_tid_);
  return data;
}

void Traps::send(Port& port) {
  const Lid sm_lid = get<Lid>(port.info, port_info::kSmLid);
  if (sm_lid == Lid{}) {  // no manager has been here yet, and its first sweep will see the change
    pending_.erase(&port);
    return;
  }
  Pending& trap = pending_.at(&port);
  fabric_.send(port, {.header = {.slid = port.lid(), .dlid = sm_lid}, .payload = trap.smp});
  trap.repeat.start(kRepeatInterval, [this, &port] { send(port); });
}

}  // namespace ibpmd::sim
