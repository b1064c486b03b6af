#include "ibpmd/sim/adapter/adapter.hpp"

#include "ibpmd/sim/adapter/verbs_context.hpp"

namespace ibpmd::sim {
namespace {

// Short enough that one busy queue keeps neither the others nor a command waiting.
constexpr unsigned kWorkBudget = 256;

uint64_t qp_key(uint32_t device, Qpn qpn) { return uint64_t{device} << 32 | raw(qpn); }

}  // namespace

Adapter::Adapter()
    : attachment_(daemon_.demand(protocol::Op::kAttach)),
      page_(attachment_.fds[0]),
      wake_(std::move(attachment_.fds[1])),
      links_(daemon_, attachment_.result, page_.as<ProcessPage>()),
      random_(daemon_.board().seed << 16 ^ daemon_.first_port()) {
  attachment_.fds.clear();
}

std::span<LocalPort> Adapter::ports_of(const protocol::NodeInfo& device) {
  const std::span ports(&local(device.device), device.port_count);
  for (uint32_t index = device.device; LocalPort & port : ports) {
    port = {index, device.device, &daemon_.board().port(index),
            &page_.as<ProcessPage>().ports[index - daemon_.first_port()]};
    ++index;
  }
  return ports;
}

void Adapter::add(QueuePair& qp) {
  qps_.push_back(&qp);
  qps_by_number_[qp_key(qp.port().device, qp.setup().qpn)] = &qp;
}

void Adapter::remove(QueuePair& qp) {
  std::erase(qps_, &qp);
  qps_by_number_.erase(qp_key(qp.port().device, qp.setup().qpn));
}

Tallies Adapter::tallies() const {
  Tallies sum;
  for (const Tallies& port : page_.as<ProcessPage>().ports) sum.add(port);
  return sum;
}

unsigned Adapter::step() { return work(~0U, false); }
unsigned Adapter::work_a_while() { return work(kWorkBudget, true); }

unsigned Adapter::work(unsigned limit, bool may_pause) {
  take_notices();
  unsigned count = 0;
  for (RingReader& ring : inbound_) {
    count += ring.read(limit, [&](const RingRecord& record) {
      const LocalPort& port = local(record.port);
      QueuePair* qp = may_pause ? find_qp(port, record.header.destination_qp) : nullptr;
      if (qp && qp->deserves_pause()) return false;
      deliver(port, {record.header, record.payload()}, record.looped);
      return true;
    });
  }
  for (QueuePair* qp : qps_)
    count += qp->work(limit, [&](const Datagram& sent) { return transmit(qp->port(), sent); });
  links_.publish();
  for (VerbsContext* context : contexts) context->notify_channels();
  return count;
}

bool Adapter::transmit(const LocalPort& from, const Datagram& datagram) {
  const Header& header = datagram.header;
  Tallies& tallies = *from.tallies;
  if (from.board->grh_required && !header.has_grh) {
    report_violation(tallies, "QP %#x sent without the GRH that its port requires",
                     raw(header.source_qp));
    ++tallies[Tally::sent];
    ++tallies[Tally::dropped_bad_gid];
    return true;
  }
  const uint32_t size = std::bit_ceil(std::max<uint32_t>(datagram.payload.size(), 256));
  const Links::Route& route =
      links_.find({from.index, header.destination_qp, header.dlid, header.pkey, size});
  for (const Links::Hop& hop : route.hops)
    if (hop.peer && hop.peer->must_wait()) return false;

  ++tallies[Tally::sent];
  const bool lost = route.answer.leaves_port && loses(from);
  if (!lost) {
    ++route.use->packets;
    route.use->words += header.words(datagram.payload.size());
    if (route.answer.drop != Tally::none) ++tallies[route.answer.drop];
  }
  for (const Links::Hop& hop : route.hops) {
    if (lost && !hop.looped) continue;
    if (!hop.peer)
      deliver(local(hop.port), datagram, hop.looped);
    else if (!hop.peer->is_unresponsive())
      hop.peer->ring.write(hop.port, hop.looped, header, datagram.payload);
    else if (hop.port != protocol::kCapturePort)
      ++tallies[Tally::dropped_unresponsive];
  }
  return true;
}

bool Adapter::loses(const LocalPort& port) {
  const double probability = port.board->loss.load(std::memory_order_relaxed);
  if (probability == 0 || !std::bernoulli_distribution(probability)(random_)) return false;
  ++(*port.tallies)[Tally::dropped_loss];
  return true;
}

QueuePair* Adapter::find_qp(const LocalPort& port, Qpn qpn) {
  const auto found = qps_by_number_.find(qp_key(port.device, qpn));
  return found != qps_by_number_.end() && &found->second->port() == &port ? found->second : nullptr;
}

void Adapter::deliver(const LocalPort& port, const Datagram& datagram, bool looped) {
  const Header& header = datagram.header;
  if (!port.board) {  // Of a device that this process has never opened.
    ++page_.as<ProcessPage>().ports[&port - ports_.data()][Tally::dropped_no_qp];
    return;
  }
  Tallies& tallies = *port.tallies;
  if (!looped && loses(port)) return;
  if (!port.board->working) {
    ++tallies[Tally::dropped_adapter_down];
  } else if (is_multicast(header.dlid)) {
    deliver_multicast(port, datagram, looped);
  } else if (header.has_grh && !port.board->has_gid(header.grh.dgid)) {
    ++tallies[Tally::dropped_bad_gid];
  } else {
    QueuePair* qp = find_qp(port, header.destination_qp);
    ++tallies[qp ? qp->receive(datagram) : Tally::dropped_no_qp];
  }
}

void Adapter::deliver_multicast(const LocalPort& port, const Datagram& datagram, bool looped) {
  const Header& header = datagram.header;
  const auto group = groups.find({port.device, header.dlid, header.grh.dgid});
  bool taken = false;
  if (header.has_grh && header.destination_qp == kMulticastQpn && group != groups.end()) {
    for (QueuePair* qp : group->second) {
      const bool own = looped && header.source_qp == qp->setup().qpn;
      if (&qp->port() != &port || (own && qp->setup().block_own_multicast)) continue;
      ++(*port.tallies)[qp->receive(datagram)];
      taken = true;
    }
  }
  if (!taken && !looped) ++(*port.tallies)[Tally::dropped_no_qp];
}

void Adapter::take_notices() {
  while (page_.as<ProcessPage>().has_notices) {
    const Client::Answer answer = daemon_.call(protocol::Op::kNotice);
    if (answer.result < 0) return;
    const auto notice = object_from<protocol::Notice>(answer.body);
    if (notice.kind != protocol::Notice::Kind::kRing) {
      for (VerbsContext* context : contexts) context->take(notice);
      continue;
    }
    std::erase_if(inbound_, [](const RingReader& ring) { return ring.finished(); });
    try {
      inbound_.emplace_back(answer.fds[0]);
    } catch (const Errno&) {  // Its writer will find it unresponsive, and count the drops.
      continue;
    }
  }
}

void Adapter::lose_daemon() {
  for (VerbsContext* context : contexts) context->lose_device();
}

bool Adapter::prepare_to_sleep() {
  std::erase_if(inbound_, [](const RingReader& ring) { return ring.finished(); });
  return std::ranges::all_of(inbound_, &RingReader::prepare_to_sleep);
}

bool Adapter::needs_polling() const { return !std::ranges::all_of(qps_, &QueuePair::is_reset); }

void Adapter::note_unmapped(ByteView memory) {
  keys.note_unmapped(memory);
  for (VerbsContext* context : contexts) context->note_unmapped(memory);
}

}  // namespace ibpmd::sim
