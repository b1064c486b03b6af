#include "ibpmd/sim/daemon/captures.hpp"

#include "ibpmd/sim/fabric/wire.hpp"

namespace ibpmd::sim {
namespace {

constexpr size_t kCaptureBacklog = 16U << 20;
// Less than senders have with the daemon, which would otherwise lose more than the capture.
constexpr std::chrono::seconds kCapturePatience{1};

}  // namespace

void Captures::add(Stream& stream) {
  const pid_t pid = peer_of(stream.fd()).pid;
  stream.send(wire::capture_header());
  readers_.emplace(&stream, Reader{pid, {pid, kCapturePatience}});
}

void Captures::remove(Stream& stream) {
  const auto entry = readers_.extract(&stream);
  if (entry && entry.mapped().missed != 0) missed_[entry.mapped().pid] = entry.mapped().missed;
}

bool Captures::are_behind() {
  return std::ranges::any_of(readers_, [](auto& entry) {
    return entry.first->backlog() > kCaptureBacklog &&
           entry.second.watch.is_worth_waiting(entry.first->bytes_taken());
  });
}

void Captures::write(const Header& header, ByteView payload) {
  if (empty()) return;
  const Bytes record =
      wire::capture_record(wire::encode(header, payload), std::chrono::system_clock::now());
  for (auto& [stream, reader] : readers_) {
    if (stream->backlog() <= kCaptureBacklog ||
        reader.watch.is_worth_waiting(stream->bytes_taken()))
      stream->send(record);
    else
      ++reader.missed;
  }
}

uint64_t Captures::take_missed(pid_t pid) {
  const auto entry = missed_.extract(pid);
  return entry ? entry.mapped() : 0;
}

}  // namespace ibpmd::sim
