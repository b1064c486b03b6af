#include "ibpmd/sim/daemon/cable.hpp"

#include <fcntl.h>
#include <sys/socket.h>

#include "ibpmd/sim/daemon/cable_protocol.h"
#include "ibpmd/sim/fabric/wire.hpp"

namespace ibpmd::sim {
namespace {

constexpr size_t kCableBacklog = 16U << 20;
// Two kernels number their agents on this port. As mlx4 does for its virtual functions, we tell
// their transactions apart by the top byte of the TID, which Linux leaves zero.
constexpr Field kTidOwner{mad::kTid.offset, 8};
constexpr unsigned kGuestTids = 0xff;

static_assert(CABLE_PKEYS == kPKeysPerPort);

// The guest's kernel moves the hop pointer at its own end of the route, and so does the fabric. The
// cable takes one of the two steps back.
bool is_directed_smp(const Packet& packet) {
  return packet.is_smp() && get(packet.payload, mad::kClass) == mad::kSubnetDirected;
}

}  // namespace

Processes::Result Cables::plug(const std::string& target) {
  const std::vector<HostPort*> ports = subnet_.find_ports(target);
  if (ports.empty() || ports[0]->traits.ethernet || ports[0]->device.host.is_switch())
    fail("{} has no InfiniBand adapter port for a guest", target);
  HostPort* const port = ports[0];
  if (port->tenant) fail("{} has a guest already; use another host", target);

  std::array<int, 2> ends{};
  require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) == 0, EMFILE);
  fcntl(ends[0], F_SETFL, O_NONBLOCK);
  Processes::Result result{};
  result.fds.emplace_back(ends[1]);
  cables_.try_emplace(port, subnet_, *port, Fd(ends[0]), [this, port] { cables_.erase(port); });
  return result;
}

Cables::Cable::Cable(Subnet& subnet, HostPort& port, Fd socket, Loop::Action on_end)
    : subnet_(subnet),
      port_(port),
      stream_(subnet.loop(), std::move(socket), [this, on_end = std::move(on_end)] {
        take_input();
        if (stream_.ended()) on_end();
      }) {
  subnet_.set_tenant(port_, this);
  Cable::port_changed(false);
}

Cables::Cable::~Cable() { subnet_.set_tenant(port_, nullptr); }

void Cables::Cable::receive(const Packet& packet) {
  if (stream_.backlog() > kCableBacklog) {
    ++port_.tallies[Tally::dropped_unresponsive];
  } else if (!packet.is_mad() || !mad::is_response(packet.payload)) {
    send_message(wire::encode(packet.header, packet.payload));
  } else if (get(packet.payload, kTidOwner) == kGuestTids) {
    Bytes response = packet.payload;
    put(response, kTidOwner, 0);
    if (is_directed_smp(packet)) put(response, mad::kHopPointer, 1);
    send_message(wire::encode(packet.header, response));
  }
}

void Cables::Cable::port_changed(bool client_reregister) {
  const Port& port = port_.port;
  reregistrations_ += client_reregister;
  cable_port_report report{CABLE_PORT_REPORT,
                           raw(port.state()),
                           raw(port.mtu()),
                           get<uint8_t>(port.info, port_info::kSmSl),
                           big_endian(raw(port.lid())),
                           big_endian(get<uint16_t>(port.info, port_info::kSmLid)),
                           big_endian(port.gid(0).prefix()),
                           big_endian(raw(port.guid())),
                           big_endian(reregistrations_),
                           {}};
  for (unsigned index = 0; index < port.pkey_count(); ++index)
    report.pkeys[index] = big_endian(raw(port.pkey(index)));
  send_message(bytes_of(report));
}

void Cables::Cable::take_input() {
  ByteView rest = stream_.input;
  while (rest.size() >= 2) {
    const size_t size = load_be<uint16_t>(rest.data());
    if (rest.size() - 2 < size) break;
    std::optional<Packet> packet = wire::decode(rest.subspan(2, size));
    if (packet && (!packet->is_mad() || packet->payload.size() == mad::kSize))
      transmit(std::move(*packet));
    else
      ++port_.tallies[Tally::violations];
    rest = rest.subspan(2 + size);
  }
  stream_.input = to_bytes(rest);
}

void Cables::Cable::transmit(Packet packet) {
  if (packet.is_mad() && !mad::is_response(packet.payload))
    put(packet.payload, kTidOwner, kGuestTids);
  if (is_directed_smp(packet)) put(packet.payload, mad::kHopPointer, 0);
  if (packet.is_multicast()) receive(packet);  // An adapter echoes it.
  subnet_.inject(port_, std::move(packet));
}

void Cables::Cable::send_message(ByteView message) {
  stream_.send(bytes_of(big_endian(static_cast<uint16_t>(message.size()))));
  stream_.send(message);
}

}  // namespace ibpmd::sim
