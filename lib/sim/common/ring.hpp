// Datagrams from one process to another, in shared memory. With one writer and one reader there is
// no lock that a stopped or killed process could hold.
#pragma once

#include <sys/eventfd.h>

#include "ibpmd/sim/common/shared.hpp"
#include "ibpmd/sim/common/system.hpp"

namespace ibpmd::sim {

// The payload follows it.
struct RingRecord {
  uint32_t port;
  uint16_t length;
  bool looped;
  Header header;

  [[nodiscard]] ByteView payload() const {
    return {reinterpret_cast<const uint8_t*>(this + 1), length};
  }
  static size_t size_for(size_t length) { return round_up(sizeof(RingRecord) + length, 16); }
};

struct Ring {
  static constexpr size_t kCapacity = 1 << 19;

  alignas(64) std::atomic<uint64_t> written;  // In bytes, like `read`.
  alignas(64) std::atomic<uint64_t> read;
  alignas(64) std::atomic<bool> reader_sleeps;
  std::atomic<bool> closed;  // One of the two processes has ended.
  // A record starts within the capacity, and runs past it instead of wrapping.
  alignas(64) std::array<uint8_t, kCapacity + sizeof(RingRecord) + kMaxPayload> bytes;

  RingRecord& at(uint64_t position) {
    return *reinterpret_cast<RingRecord*>(&bytes[position % kCapacity]);
  }
};

class RingWriter {
 public:
  RingWriter(const Fd& memory, Fd wake)
      : mapping_(memory),
        wake_(std::move(wake)),
        written_(ring().written),
        published_(written_),
        read_(ring().read) {}

  [[nodiscard]] bool closed() const { return ring().closed; }
  [[nodiscard]] uint64_t reader_position() const { return read_; }

  // Is there room for a datagram to each port of the reader's host, and one for a capture?
  bool has_room() {
    constexpr size_t kReserve = (kMaxHostPorts + 1) * (sizeof(RingRecord) + kMaxPayload + 16);
    if (written_ - read_ <= Ring::kCapacity - kReserve) return true;
    read_ = ring().read.load(std::memory_order_acquire);
    return written_ - read_ <= Ring::kCapacity - kReserve;
  }

  void write(uint32_t port, bool looped, const Header& header, ByteView payload) {
    RingRecord& record = ring().at(written_);
    record = {port, static_cast<uint16_t>(payload.size()), looped, header};
    std::copy(payload.begin(), payload.end(), reinterpret_cast<uint8_t*>(&record + 1));
    written_ += RingRecord::size_for(payload.size());
  }

  void publish() {
    if (std::exchange(published_, written_) == written_) return;
    ring().written = written_;
    if (ring().reader_sleeps && ring().reader_sleeps.exchange(false)) eventfd_write(wake_.get(), 1);
  }

 private:
  [[nodiscard]] Ring& ring() const { return mapping_.as<Ring>(); }

  Mapping mapping_;
  Fd wake_;
  uint64_t written_;
  uint64_t published_;
  uint64_t read_;
};

class RingReader {
 public:
  explicit RingReader(const Fd& memory) : mapping_(memory) {}

  // Offers up to `limit` records to `take`, which returns false to leave one in the ring.
  template <class Take>
  unsigned read(unsigned limit, Take take) {
    const uint64_t written = ring().written.load(std::memory_order_acquire);
    uint64_t position = ring().read.load(std::memory_order_relaxed);
    unsigned count = 0;
    for (; position != written && count < limit && take(ring().at(position)); ++count)
      position += RingRecord::size_for(ring().at(position).length);
    if (count != 0) ring().read.store(position, std::memory_order_release);
    return count;
  }

  // Asks to be woken by the next record. False if one is there already.
  bool prepare_to_sleep() {
    ring().reader_sleeps = true;
    return empty();
  }

  [[nodiscard]] bool finished() const { return ring().closed && empty(); }
  void close() { ring().closed = true; }

 private:
  [[nodiscard]] bool empty() const { return ring().written == ring().read; }
  [[nodiscard]] Ring& ring() const { return mapping_.as<Ring>(); }

  Mapping mapping_;
};

}  // namespace ibpmd::sim
