#include "ibpmd/sim/adapter/queue_pair.hpp"

#include <linux/capability.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cinttypes>

namespace ibpmd::sim {
namespace {

constexpr uint32_t kControlledQKey = 0x80000000, kInlineSegment = 0x80000000;
constexpr size_t kSegmentSize = 16;  // Length, key and address.
constexpr unsigned kPrefetchAhead = 4;
constexpr std::chrono::microseconds kDryPause{250};

struct Transition {
  ibv_qp_state from, to;
  uint32_t required, optional;
};

// What Linux allows for UD, except the drain state SQD. RESET and ERR are handled apart.
constexpr Transition kTransitions[] = {
    {IBV_QPS_RESET, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY, 0},
    {IBV_QPS_INIT, IBV_QPS_INIT, 0, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY},
    {IBV_QPS_INIT, IBV_QPS_RTR, 0, IBV_QP_PKEY_INDEX | IBV_QP_QKEY},
    {IBV_QPS_RTR, IBV_QPS_RTS, IBV_QP_SQ_PSN, IBV_QP_CUR_STATE | IBV_QP_QKEY},
    {IBV_QPS_RTS, IBV_QPS_RTS, 0, IBV_QP_CUR_STATE | IBV_QP_QKEY},
    {IBV_QPS_SQE, IBV_QPS_RTS, 0, IBV_QP_CUR_STATE | IBV_QP_QKEY},
};

bool has_net_raw() {
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
  std::array<__user_cap_data_struct, 2> sets{};
  return syscall(SYS_capget, &header, sets.data()) == 0 &&
         (sets[0].effective & CAP_TO_MASK(CAP_NET_RAW));
}

bool is_allowed(ibv_qp_state from, ibv_qp_state to, uint32_t attributes) {
  if (to == IBV_QPS_RESET) return attributes == 0;
  if (to == IBV_QPS_ERR) return attributes == 0 && from != IBV_QPS_RESET;
  for (const Transition& t : kTransitions)
    if (t.from == from && t.to == to) return (attributes & ~t.optional) == t.required;
  return false;
}

// A length of 0 means 2 GiB.
size_t pointer_length(const uint8_t* segment) {
  const auto length = load_be<uint32_t>(segment);
  return length != 0 ? length : size_t{1} << 31;
}

}  // namespace

QueuePair::QueuePair(Setup setup, MemoryKeys& keys)
    : setup_(std::move(setup)),
      keys_(keys),
      holding_(*setup_.ports.front().tallies, Tally::qps),
      port_(&setup_.ports.front()),
      epoch_(port_->board->epoch) {
  holding_.pin(setup_.layout.memory, setup_.enforce_memlock);
}

QueuePair::~QueuePair() { setup_.async_events->take_back(&events_read_); }

void QueuePair::modify(const ib_uverbs_modify_qp& request) {
  const uint32_t mask = request.attr_mask;
  require(!(mask & IBV_QP_STATE) || request.qp_state <= IBV_QPS_ERR, EINVAL);
  const auto next = mask & IBV_QP_STATE ? static_cast<ibv_qp_state>(request.qp_state) : state_;
  require(is_allowed(state_, next, mask & ~IBV_QP_STATE), EINVAL);
  require(!(mask & IBV_QP_PORT) || request.port_num - 1U < setup_.ports.size(), EINVAL);
  require(!(mask & IBV_QP_PKEY_INDEX) || request.pkey_index < kPKeysPerPort, EINVAL);
  require(!(mask & IBV_QP_QKEY) || !(request.qkey & kControlledQKey) || has_net_raw(), EPERM);

  if (mask & IBV_QP_PORT) port_ = &setup_.ports[request.port_num - 1];
  if (mask & IBV_QP_PKEY_INDEX) pkey_index_ = request.pkey_index;
  if (mask & IBV_QP_QKEY) qkey_ = QKey{request.qkey};
  if (mask & IBV_QP_SQ_PSN) psn_ = request.sq_psn;
  if (next == IBV_QPS_RESET) {
    setup_.layout.send_queue->reset();
    dry_at_ = receives_done_ = receives_posted_ = 0;
  }
  state_ = next;
}

ib_uverbs_query_qp_resp QueuePair::query() const {
  ib_uverbs_query_qp_resp response{};
  response.qp_state = response.cur_qp_state = state_;
  response.qkey = raw(qkey_);
  response.pkey_index = pkey_index_;
  response.port_num = port_ - setup_.ports.data() + 1;
  response.sq_psn = psn_ & 0xffffff;
  response.path_mtu = IBV_MTU_4096;
  return response;
}

Syndrome QueuePair::prepare_send() {
  fetched_ = 0;
  Header& header = request_.header;
  header.has_immediate = request_.opcode == Opcode::kSendWithImmediate;
  if (request_.opcode == Opcode::kNop && !request_.malformed) return Syndrome::kNone;
  if (request_.malformed || (request_.opcode != Opcode::kSend && !header.has_immediate) ||
      (header.has_grh && request_.gid_index >= kGidsPerPort)) {
    report_violation(tallies(), "QP %#x: send request %u is stale or malformed", raw(setup_.qpn),
                     request_.index);
    return Syndrome::kOperation;
  }
  if (request_.has_compact_av && !setup_.compact_av) return Syndrome::kOperation;
  const PortBoard& board = *port_->board;
  header.slid = static_cast<Lid>(raw(board.lid) | (request_.path_bits & board.path_mask));
  header.pkey = board.pkeys[pkey_index_];
  header.source_qp = setup_.qpn;
  header.psn = psn_;
  if (raw(header.qkey) & kControlledQKey) header.qkey = qkey_;
  if (header.has_grh) header.grh.sgid = board.gids[request_.gid_index];
  return gather();
}

// Inline data and pointers may follow each other in any order.
Syndrome QueuePair::gather() {
  length_ = 0;
  for (ByteView rest = request_.segments; !rest.empty();) {
    const auto first_word = load_be<uint32_t>(rest.data());
    const bool is_inline = first_word & kInlineSegment;
    const size_t length = is_inline ? first_word & 0x3ff : pointer_length(rest.data());
    const size_t size =
        is_inline ? round_up(sizeof first_word + length, kSegmentSize) : kSegmentSize;
    if (size > rest.size()) {
      report_violation(tallies(), "QP %#x: inline data runs past its request", raw(setup_.qpn));
      return Syndrome::kOperation;
    }
    if (length_ + length > port_->board->mtu) {
      report_violation(tallies(),
                       "QP %#x: a send of %zu bytes or more exceeds the port's MTU of %u",
                       raw(setup_.qpn), length_ + length, port_->board->mtu);
      return Syndrome::kLength;
    }
    Syndrome syndrome = Syndrome::kNone;
    if (const uint8_t* source = is_inline ? rest.data() + sizeof first_word
                                          : reach(rest.data(), length, false, syndrome))
      std::memcpy(payload_.data() + length_, source, length);
    else
      std::memset(payload_.data() + length_, 0, length);
    if (syndrome != Syndrome::kNone) return syndrome;
    length_ += length;
    if (!is_inline) fetched_ += length;
    rest = rest.subspan(size);
  }
  return Syndrome::kNone;
}

uint8_t* QueuePair::reach(const uint8_t* segment, size_t length, bool write, Syndrome& syndrome) {
  const auto key = load_be<uint32_t>(segment + 4);
  const auto address = load_be<uint64_t>(segment + 8);
  MemoryKeys::Fault fault{};
  uint8_t* memory = keys_.translate(setup_.pd, key, address, length, write, fault);
  if (fault == MemoryKeys::Fault::kNone) return memory;
  if (fault == MemoryKeys::Fault::kBadKey) syndrome = Syndrome::kProtection;
  report_violation(tallies(), "QP %#x: %s of %zu bytes at %#" PRIx64 " with key %#x: %s",
                   raw(setup_.qpn), write ? "write" : "read", length, address, key,
                   fault == MemoryKeys::Fault::kBadKey ? "the key does not allow it"
                                                       : "unmapped since it was registered");
  return nullptr;
}

void QueuePair::complete_send(Syndrome syndrome) {
  const bool failed = syndrome != Syndrome::kNone;
  tallies()[Tally::wqe_bytes] += request_.size;
  tallies()[Tally::send_wqe_bytes] += round_up(request_.size, 64);
  if (!failed) tallies()[Tally::payload_bytes] += fetched_;
  setup_.layout.send_queue->pop();
  ++psn_;
  if (failed || request_.signaled) setup_.send_cq->push(blank_completion(true, syndrome));
  if (failed && state_ == IBV_QPS_RTS)
    state_ = setup_.layout.send_error_stops_receives ? IBV_QPS_ERR : IBV_QPS_SQE;
}

Tally QueuePair::receive(const Datagram& datagram) {
  const Header& header = datagram.header;
  if (!is_alive()) return Tally::dropped_adapter_down;
  const bool ready = state_ == IBV_QPS_RTR || state_ == IBV_QPS_RTS || state_ == IBV_QPS_SQE;
  if (!ready || setup_.receive_cq->broken()) return Tally::dropped_no_qp;
  if (!pkeys_match(header.pkey, port_->board->pkeys[pkey_index_])) return Tally::dropped_bad_pkey;
  if (header.qkey != qkey_) return Tally::dropped_bad_qkey;
  if (!has_receive_request()) return Tally::dropped_no_buffer;

  Completion completion = blank_completion(false, scatter(datagram));
  completion.header = &header;
  completion.length = kGrhSize + datagram.payload.size();
  completion.path_bits = is_multicast(header.dlid) ? 0 : raw(header.dlid) & port_->board->path_mask;
  completion.pkey_index = pkey_index_;
  ++receives_done_;
  tallies()[Tally::wqe_bytes] += setup_.layout.receive_stride;
  setup_.receive_cq->push(completion);
  if (completion.syndrome == Syndrome::kNone) return Tally::received;
  if (completion.syndrome != Syndrome::kLength || !setup_.survives_overlong) state_ = IBV_QPS_ERR;
  return Tally::dropped_receive_error;
}

bool QueuePair::deserves_pause() {
  if (state_ < IBV_QPS_RTR || state_ == IBV_QPS_ERR || !is_alive() || has_receive_request())
    return false;
  const Instant now = Clock::now();
  if (std::exchange(dry_at_, receives_done_) != receives_done_) dry_until_ = now + kDryPause;
  return now < dry_until_;
}

bool QueuePair::has_receive_request() {
  const QpLayout& layout = setup_.layout;
  const auto waiting = [this] { return static_cast<uint16_t>(receives_posted_ - receives_done_); };
  if (waiting() != 0) return true;
  if (layout.receive_ring.empty()) return false;
  receives_posted_ = read_doorbell_record(*layout.receive_record);
  if (size_t{waiting()} * layout.receive_stride > layout.receive_ring.size())
    report_violation(tallies(), "QP %#x: %u receives are posted, more than its ring holds",
                     raw(setup_.qpn), waiting());
  return waiting() != 0;
}

// Writes the 40 bytes for the GRH, and then the payload.
Syndrome QueuePair::scatter(const Datagram& datagram) {
  std::array<uint8_t, kGrhSize> grh;
  if (datagram.header.has_grh)
    datagram.header.write_grh(grh.data(), datagram.payload.size());
  else
    grh.fill(0xdb);  // Undefined on hardware. Poison shows up a driver that reads it.

  const QpLayout& layout = setup_.layout;
  const auto request = [&](uint64_t number) {
    return &layout.receive_ring[number * layout.receive_stride & (layout.receive_ring.size() - 1)];
  };
  // Waiting for a cold buffer would be most of the cost of a small datagram.
  if (static_cast<uint16_t>(receives_posted_ - receives_done_) > kPrefetchAhead) {
    const auto later = load_be<uint64_t>(request(receives_done_ + kPrefetchAhead) + 8);
    for (const size_t offset : {0, 64, 128})
      __builtin_prefetch(reinterpret_cast<const void*>(later + offset), 1);
  }
  const uint8_t* segment = request(receives_done_);
  ByteView head = grh, tail = datagram.payload;
  for (const uint8_t* end = segment + layout.receive_stride;
       segment != end && load_be<uint32_t>(segment + 4) != kEndOfListKey; segment += kSegmentSize) {
    const size_t length = std::min(head.size() + tail.size(), pointer_length(segment));
    const size_t from_head = std::min(length, head.size());
    Syndrome syndrome = Syndrome::kNone;
    if (uint8_t* target = reach(segment, length, true, syndrome)) {
      std::memcpy(target, head.data(), from_head);
      std::memcpy(target + from_head, tail.data(), length - from_head);
    }
    head = head.subspan(from_head);
    tail = tail.subspan(length - from_head);
    if (syndrome != Syndrome::kNone || (head.empty() && tail.empty())) return syndrome;
  }
  return Syndrome::kLength;
}

Completion QueuePair::blank_completion(bool is_send, Syndrome syndrome) const {
  return {is_send,
          syndrome,
          is_send ? request_.index : static_cast<uint16_t>(receives_done_),
          setup_.qpn,
          setup_.layout.user_index,
          is_send ? request_.opcode : Opcode::kNop};
}

// Enters the error state if a CQ has overrun, and flushes what an error state no longer executes.
unsigned QueuePair::handle_errors() {
  if ((setup_.send_cq->broken() || setup_.receive_cq->broken()) && state_ != IBV_QPS_ERR) {
    state_ = IBV_QPS_ERR;
    setup_.async_events->push(setup_.user_handle, IBV_EVENT_QP_FATAL, &events_read_);
  }
  if (state_ != IBV_QPS_ERR && state_ != IBV_QPS_SQE) return 0;
  unsigned flushed = 0;
  for (; setup_.layout.send_queue->peek(request_); ++flushed) complete_send(Syndrome::kFlushed);
  for (; state_ == IBV_QPS_ERR && has_receive_request(); ++flushed, ++receives_done_)
    setup_.receive_cq->push(blank_completion(false, Syndrome::kFlushed));
  return flushed;
}

void QueuePair::note_unmapped(ByteView memory) {
  unmapped_ |= overlap(memory, setup_.layout.memory) ||
               overlap(memory, bytes_of(*setup_.layout.receive_record));
}

}  // namespace ibpmd::sim
