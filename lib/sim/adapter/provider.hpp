// What differs between mlx5 and mlx4: doorbells, ring formats, and the driver parts of commands.
#pragma once

#include <unistd.h>

#include <memory>

#include "ibpmd/sim/common/protocol.hpp"
#include "ibpmd/sim/common/system.hpp"

namespace ibpmd::sim {

inline constexpr size_t kMaxWqeSize = 1024;

// The host's, which on Arm can be 16 or 64 KiB.
inline size_t page_size() { return getpagesize(); }

// Both adapters use these codes.
enum class Syndrome : uint8_t {
  kNone = 0,
  kLength = 1,
  kOperation = 2,
  kProtection = 4,
  kFlushed = 5
};
enum class Opcode : uint8_t { kNop = 0, kSend = 0x0a, kSendWithImmediate = 0x0b };

inline uint32_t read_doorbell_record(uint32_t& record) {
  return big_endian(std::atomic_ref(record).load(std::memory_order_acquire));
}

struct SendRequest {
  uint16_t index;
  Opcode opcode;
  bool signaled;
  bool malformed;
  bool has_compact_av;
  uint8_t path_bits;
  uint8_t gid_index;
  Header header;      // The fields that the request decides.
  ByteView segments;  // Inline data and pointers.
  size_t size;
};

class SendQueue {
 public:
  virtual ~SendQueue() = default;

  // Returns how often the host has rung since the last call.
  virtual unsigned check_doorbell() = 0;
  // Reads the oldest request that a doorbell has announced. It stays until pop().
  virtual bool peek(SendRequest& request) = 0;
  virtual void pop() = 0;
  virtual void reset() = 0;
};

struct Completion {
  bool is_send;
  Syndrome syndrome;
  uint16_t index;
  Qpn qpn;
  uint32_t user_index;
  Opcode opcode = Opcode::kNop;    // Of a send.
  const Header* header = nullptr;  // Of a datagram that was received.
  uint32_t length = 0;
  uint8_t path_bits = 0;
  uint16_t pkey_index = 0;
};

struct CqLayout {
  ByteSpan ring;
  uint32_t entry_size;
  uint32_t* doorbell_record;
  // Writes the entry that ends at `end`, its ownership bit last.
  void (*write)(uint8_t* end, const Completion& completion, bool odd_pass);
  Bytes response;
};

struct QpLayout {
  ByteView memory;  // Both rings.
  std::unique_ptr<SendQueue> send_queue;
  ByteView receive_ring;
  uint32_t receive_stride;
  uint32_t* receive_record;
  uint32_t user_index;  // libmlx5 finds the QP of a completion by this.
  bool send_error_stops_receives;
  Bytes response;
};

// One for each open context.
class Provider {
 public:
  virtual ~Provider() = default;

  virtual Bytes context_response(unsigned port_count) = 0;
  virtual void describe(ib_uverbs_query_device_resp& device) const = 0;
  // Which part of doorbell_memory() an mmap() of the device means.
  [[nodiscard]] virtual size_t doorbell_page(off_t offset) const = 0;
  virtual CqLayout make_cq(ByteView driver_request, uint32_t entries, uint32_t cqn) = 0;
  // May round the capacities up.
  virtual QpLayout make_qp(ByteView driver_request, ib_uverbs_ex_create_qp& request, Qpn qpn) = 0;

  // After each pass of the adapter: no timestamp so far is later than what the host can read.
  virtual void show_clock() {}

  [[nodiscard]] const Fd& doorbell_memory() const { return memory_; }

 protected:
  explicit Provider(size_t pages)
      : memory_(make_shared_memory(pages * page_size())), pages_(memory_) {}

  // True if the host has written there since the last call. No doorbell is all zeros.
  template <class Word>
  bool take_doorbell(size_t page, size_t offset) {
    std::atomic_ref word(*reinterpret_cast<Word*>(page_at(page) + offset));
    return word.load(std::memory_order_relaxed) != 0 && word.exchange(0) != 0;
  }

  uint8_t* page_at(size_t page) { return &pages_.as<uint8_t>() + page * page_size_; }

 private:
  const size_t page_size_ = page_size();
  Fd memory_;
  Mapping pages_;
};

std::unique_ptr<Provider> make_mlx5(bool write_combining);
std::unique_ptr<Provider> make_mlx4();
// libmlx5 asks for DEVX first, and when that is refused it asks again without.
bool mlx5_wants_devx(ByteView driver_request);

}  // namespace ibpmd::sim
