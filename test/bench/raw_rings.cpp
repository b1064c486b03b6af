// The floor: the same echo loop on bare mlx5 rings, with the barriers that hardware needs.
#include <infiniband/mlx5dv.h>
#include <rte_atomic.h>

#include <cstring>
#include <stdexcept>

#include "bench/raw_echo.hpp"

namespace ibpmd::bench {
namespace {

// Every request takes two blocks, so none wraps round the ring's end.
struct SendRequest {
  mlx5_wqe_ctrl_seg control;
  mlx5_wqe_av address;
  union {
    mlx5_wqe_data_seg pointer;
    struct {
      std::uint32_t length;
      std::uint8_t bytes[kInlineSize];
    } inlined;
  };
};
constexpr unsigned kBlocksPerRequest = 2;
constexpr unsigned kSegmentSize = 16;
static_assert(sizeof(SendRequest) == kBlocksPerRequest * MLX5_SEND_WQE_BB);

class CompletionRing {
 public:
  explicit CompletionRing(const mlx5dv_cq& cq)
      : entries_{static_cast<mlx5_cqe64*>(cq.buf)}, size_{cq.cqe_cnt}, record_{cq.dbrec} {
    if (cq.cqe_size != sizeof(mlx5_cqe64)) throw std::runtime_error{"CQEs are not of 64 bytes"};
  }

  // Calls `take` with each of at most `most` new entries, and returns how many there were.
  template <class Take>
  unsigned consume(unsigned most, std::uint8_t opcode, Take take) {
    const std::uint32_t first = next_;
    const std::uint32_t size = size_;
    const mlx5_cqe64* const entries = entries_;
    unsigned count = 0;
    for (; count < most; ++count) {
      const mlx5_cqe64& entry = entries[(first + count) & (size - 1)];
      const std::uint8_t state = __atomic_load_n(&entry.op_own, __ATOMIC_RELAXED);
      const bool parity = ((first + count) & size) != 0;
      if ((state & 0xf1) != (opcode << 4 | parity)) break;  // Errors too: check() then fails.
      rte_io_rmb();
      take(count, entry);
    }
    next_ = first + count;
    __atomic_thread_fence(__ATOMIC_RELEASE);
    *record_ = big_endian(next_ & 0xffffff);
    return count;
  }

 private:
  const mlx5_cqe64* entries_;
  std::uint32_t size_;
  volatile std::uint32_t* record_;
  std::uint32_t next_ = 0;
};

template <class Layout, auto Member, class Object>
Layout layout_of(Object* object, std::uint64_t type) {
  Layout layout{};
  mlx5dv_obj request{};
  request.*Member = {object, &layout};
  require_verb(mlx5dv_init_obj(&request, type), "reading an mlx5 layout");
  return layout;
}

class RingQueues {
 public:
  static constexpr bool kExtendedSend = false;
  static std::string label() { return {}; }

  explicit RingQueues(UdEndpoint& endpoint)
      : qp_{layout_of<mlx5dv_qp, &mlx5dv_obj::qp>(endpoint.qp.get(), MLX5DV_OBJ_QP)},
        receive_cq_{
            layout_of<mlx5dv_cq, &mlx5dv_obj::cq>(endpoint.receive_cq.get(), MLX5DV_OBJ_CQ)},
        send_cq_{layout_of<mlx5dv_cq, &mlx5dv_obj::cq>(endpoint.send_cq.get(), MLX5DV_OBJ_CQ)},
        receives_{static_cast<mlx5_wqe_data_seg*>(qp_.rq.buf)},
        sends_{static_cast<SendRequest*>(qp_.sq.buf)},
        address_{*layout_of<mlx5dv_ah, &mlx5dv_obj::ah>(endpoint.peer.get(), MLX5DV_OBJ_AH).av},
        qpn_{endpoint.qp->qp_num},
        lkey_{big_endian(endpoint.mr->lkey)},
        posted_(qp_.rq.wqe_cnt) {
    if (qp_.rq.stride != sizeof(mlx5_wqe_data_seg)) throw std::runtime_error{"wide receives"};
    address_.key.qkey.qkey = big_endian(kQkey);
    address_.dqp_dct = big_endian<std::uint32_t>(endpoint.peer_qpn | MLX5_EXTENDED_UD_AV);
    for (unsigned slot = 0; slot < qp_.rq.wqe_cnt; ++slot) {
      receives_[slot] = {big_endian(kReceiveSize), lkey_, 0};
    }
  }

  unsigned poll(Received* into, unsigned most) {
    const unsigned first = taken_;
    const unsigned mask = qp_.rq.wqe_cnt - 1;
    std::uint8_t* const* const posted = posted_.data();
    const unsigned count =
        receive_cq_.consume(most, MLX5_CQE_RESP_SEND, [=](unsigned i, const mlx5_cqe64& entry) {
          into[i] = {posted[(first + i) & mask], big_endian(entry.byte_cnt) - kGrhSize};
          if (into[i].goes_inline()) __builtin_prefetch(into[i].datagram());
        });
    taken_ = first + count;
    return count;
  }

  void post_receives(std::uint8_t* const* buffers) {
    const unsigned first = given_ & (qp_.rq.wqe_cnt - 1);
    for (unsigned i = 0; i < kRefillBatch; ++i) {
      posted_[first + i] = buffers[i];
      receives_[first + i].addr = big_endian(reinterpret_cast<std::uint64_t>(buffers[i]));
    }
    given_ += kRefillBatch;
    rte_io_wmb();
    qp_.dbrec[MLX5_RCV_DBR] = big_endian(given_ & 0xffff);
  }

  void send(std::span<const Received> burst, unsigned number) {
    const mlx5_wqe_av address = address_;
    const unsigned mask = qp_.sq.wqe_cnt / kBlocksPerRequest - 1;
    const std::uint32_t qpn = qpn_;
    SendRequest* const ring = sends_;
    SendRequest* request = nullptr;
    for (const Received& packet : burst) {
      request = &ring[number & mask];
      request->address = address;
      unsigned size = offsetof(SendRequest, pointer);
      if (packet.goes_inline()) {
        request->inlined.length = big_endian<std::uint32_t>(packet.length | MLX5_INLINE_SEG);
        std::memcpy(request->inlined.bytes, packet.datagram(), kInlineSize);
        size += sizeof request->inlined.length + packet.length + kSegmentSize - 1;
      } else {
        request->pointer = {big_endian(packet.length), lkey_,
                            big_endian(reinterpret_cast<std::uint64_t>(packet.datagram()))};
        size += sizeof request->pointer;
      }
      mlx5dv_set_ctrl_seg(&request->control, number * kBlocksPerRequest, MLX5_OPCODE_SEND, 0, qpn,
                          is_signalled(number) ? MLX5_WQE_CTRL_CQ_UPDATE : 0, size / kSegmentSize,
                          0, 0);
      ++number;
    }
    ring_doorbell(number * kBlocksPerRequest, load<std::uint64_t>(request));
  }

  unsigned reap() {
    return send_cq_.consume(kBurst, MLX5_CQE_REQ, [](unsigned, const mlx5_cqe64&) {});
  }

 private:
  void ring_doorbell(std::uint32_t blocks, std::uint64_t last_request) {
    rte_io_wmb();
    qp_.dbrec[MLX5_SND_DBR] = big_endian(blocks & 0xffff);
    rte_wmb();
    *reinterpret_cast<volatile std::uint64_t*>(static_cast<char*>(qp_.bf.reg) + register_half_) =
        last_request;
    rte_wmb();
    register_half_ ^= qp_.bf.size;
  }

  mlx5dv_qp qp_;
  CompletionRing receive_cq_;
  CompletionRing send_cq_;
  mlx5_wqe_data_seg* receives_;
  SendRequest* sends_;
  mlx5_wqe_av address_;
  std::uint32_t qpn_;
  std::uint32_t lkey_;  // Big-endian.
  std::vector<std::uint8_t*> posted_;
  unsigned given_ = 0, taken_ = 0;
  unsigned register_half_ = 0;
};

// Two loops that share nothing but the adapter.
class TwoLoops final : public Subject {
 public:
  explicit TwoLoops(const Workload& workload)
      : first_{half_of(workload)}, second_{half_of(workload)} {
    if (workload.two_cores) other_.emplace();
  }

  void load() override {
    first_.load();
    second_.load();
  }
  void forward(unsigned packets) override {
    const std::function<void()> second = [&] { second_.forward(packets / 2); };
    const std::function<void()> first = [&] { first_.forward(packets / 2); };
    other_ ? other_->run(second, first) : (first(), second());
  }
  bool check() override {
    const bool first = first_.check();
    return second_.check() && first;
  }

 private:
  static Workload half_of(Workload workload) {
    workload.round /= 2;
    workload.steers = false;
    return workload;
  }

  RawEcho<RingQueues> first_;
  RawEcho<RingQueues> second_;
  std::optional<OtherCore> other_;
};

}  // namespace

SubjectPtr raw_rings_two_queues(const Workload& workload) {
  return std::make_unique<TwoLoops>(workload);
}

SubjectPtr raw_rings(const Workload& workload) {
  return std::make_unique<RawEcho<RingQueues>>(workload);
}

}  // namespace ibpmd::bench
