// ConnectX-5, as libmlx5 and mlx5dv.h describe it.
#include <infiniband/mlx5dv.h>
#include <rdma/mlx5-abi.h>

#include "ibpmd/base/cache_line.hpp"
#include "ibpmd/base/time.hpp"
#include "ibpmd/sim/adapter/memory.hpp"
#include "ibpmd/sim/adapter/provider.hpp"

namespace ibpmd::sim {
namespace {

// The adapter's clock counts nanoseconds. Reading the host's for each CQE would double a pass's
// cost.
std::atomic<uint64_t> core_clock{1};

class Mlx5 : public Provider {
 public:
  static constexpr unsigned kRegisterSize = 512;
  static constexpr unsigned kRegistersPerPage = 2;  // Of four; libmlx5 leaves two unused.
  static constexpr unsigned kStaticPages = 8;
  static constexpr unsigned kDynamicPages = 248;  // For thread domains.
  static constexpr unsigned kClockPage = kStaticPages + kDynamicPages;
  static constexpr unsigned kMaxDepth = 1 << 15;

  explicit Mlx5(bool write_combining)
      : Provider(kClockPage + 1), write_combining_(write_combining) {}

  Bytes context_response(unsigned port_count) override;
  void describe(ib_uverbs_query_device_resp& device) const override;
  [[nodiscard]] size_t doorbell_page(off_t offset) const override;
  CqLayout make_cq(ByteView driver_request, uint32_t entries, uint32_t cqn) override;
  QpLayout make_qp(ByteView driver_request, ib_uverbs_ex_create_qp& request, Qpn qpn) override;

  void show_clock() override {
    core_clock = std::chrono::nanoseconds{Clock::now().time_since_epoch()}.count();
    std::atomic_ref(*reinterpret_cast<uint64_t*>(page_at(kClockPage))) = htobe64(core_clock);
  }

  // Adds to the page's count of doorbells, and returns how many were new. They do not say for
  // which QP they are, because one may overwrite another before the device looks.
  unsigned poll_page(unsigned page) {
    constexpr unsigned kFirstRegister = 0x800;
    unsigned rung = 0;
    for (unsigned half = 0; half < 2 * kRegistersPerPage; ++half)
      rung += take_doorbell<uint64_t>(page, kFirstRegister + half * kRegisterSize / 2);
    doorbells[page] += rung;
    return rung;
  }

  std::array<uint64_t, kStaticPages + kDynamicPages> doorbells{};

 private:
  const bool write_combining_;
  unsigned registers_given_ = 0;
};

class Mlx5SendQueue : public SendQueue {
 public:
  Mlx5SendQueue(Mlx5& device, unsigned page, ByteView ring, uint32_t& record, Qpn qpn)
      : device_(device), page_(page), ring_(ring), record_(record), qpn_(qpn) {
    Mlx5SendQueue::reset();
  }

  unsigned check_doorbell() override {
    const unsigned rung = device_.poll_page(page_);
    if (std::exchange(doorbells_seen_, device_.doorbells[page_]) != device_.doorbells[page_])
      posted_ = read_doorbell_record(record_);
    return rung;
  }

  bool peek(SendRequest& request) override {
    const size_t waiting = static_cast<uint16_t>(posted_ - done_);
    if (waiting == 0 || ring_.empty()) return false;
    const size_t start = done_ * kBlock & (ring_.size() - 1);
    const auto control = load<mlx5_wqe_ctrl_seg>(&ring_[start]);
    const size_t size = (be32toh(control.qpn_ds) & 0x3f) * 16;
    blocks_ = std::clamp<size_t>(round_up(size, kBlock) / kBlock, 1, waiting);
    request.index = done_;
    request.opcode = static_cast<Opcode>(be32toh(control.opmod_idx_opcode));
    request.signaled = control.fm_ce_se & MLX5_WQE_CTRL_CQ_UPDATE;
    request.size = size;
    // A stale, half-written or overwritten entry.
    request.malformed = Qpn{be32toh(control.qpn_ds) >> 8} != qpn_ ||
                        static_cast<uint16_t>(be32toh(control.opmod_idx_opcode) >> 8) != done_ ||
                        size == 0 || size > blocks_ * kBlock || waiting * kBlock > ring_.size();
    if (request.malformed || request.opcode == Opcode::kNop) return true;

    ByteView wqe = ring_.subspan(start);
    if (wqe.size() < std::max(size, kBlock)) {
      std::copy(wqe.begin(), wqe.end(), unwrapped_.begin());
      std::copy_n(ring_.begin(), size - wqe.size(), unwrapped_.begin() + wqe.size());
      wqe = unwrapped_;
    }
    request.header.solicited = control.fm_ce_se & MLX5_WQE_CTRL_SOLICITED;
    request.header.immediate = be32toh(control.imm);
    const size_t data = sizeof control + read_address(&wqe[sizeof control], request);
    request.malformed = data > size;
    if (!request.malformed) request.segments = wqe.subspan(data, size - data);
    return true;
  }

  void pop() override { done_ += blocks_; }

  void reset() override {
    posted_ = done_ = 0;
    doorbells_seen_ = device_.doorbells[page_];
  }

 private:
  static constexpr size_t kBlock = MLX5_SEND_WQE_BB;

  // Returns the size of the address vector: 48 bytes, or 16 in the compact form without a GRH.
  static size_t read_address(const uint8_t* from, SendRequest& request) {
    const auto av = load<mlx5_wqe_av>(from);
    const bool extended = be32toh(av.dqp_dct) & MLX5_EXTENDED_UD_AV;
    const uint32_t global = be32toh(av.grh_gid_fl);
    Header& header = request.header;
    header.qkey = QKey{be32toh(av.key.qkey.qkey)};
    header.destination_qp = Qpn{be32toh(av.dqp_dct) & 0xffffff};
    header.sl = av.stat_rate_sl & 0xf;
    header.dlid = Lid{be16toh(av.rlid)};
    header.has_grh = extended && (global >> 30 & 1);
    request.has_compact_av = !extended;
    request.path_bits = av.fl_mlid & 0x7f;
    request.gid_index = global >> 20;
    if (header.has_grh)
      header.grh = {global & 0xfffff, av.tclass, av.hop_limit, {}, load<Gid>(av.rgid)};
    return extended ? sizeof av : offsetof(mlx5_wqe_av, reserved0);
  }

  Mlx5& device_;
  unsigned page_;
  ByteView ring_;
  uint32_t& record_;
  Qpn qpn_;
  uint64_t doorbells_seen_ = 0;
  uint16_t posted_ = 0;  // In 64-byte blocks, like done_.
  uint16_t done_ = 0;
  size_t blocks_ = 0;
  std::array<uint8_t, kMaxWqeSize> unwrapped_{};
};

void write_mlx5_cqe(uint8_t* end, const Completion& completion, bool odd_pass) {
  mlx5_cqe64 cqe{};
  cqe.srqn_uidx = htobe32(completion.user_index);
  cqe.sop_drop_qpn = htobe32(uint32_t{raw(completion.opcode)} << 24 | raw(completion.qpn));
  cqe.wqe_counter = htobe16(completion.index);
  uint8_t opcode = MLX5_CQE_REQ;
  if (completion.syndrome != Syndrome::kNone) {
    reinterpret_cast<uint8_t*>(&cqe)[offsetof(mlx5_err_cqe, syndrome)] = raw(completion.syndrome);
    opcode = completion.is_send ? MLX5_CQE_REQ_ERR : MLX5_CQE_RESP_ERR;
  } else if (const Header* header = completion.header) {
    cqe.timestamp = htobe64(core_clock.load(std::memory_order_relaxed));
    cqe.byte_cnt = htobe32(completion.length);
    cqe.slid = htobe16(raw(header->slid));
    cqe.ml_path = completion.path_bits;
    cqe.flags_rqpn = htobe32(header->has_grh << 28 | header->sl << 24 | raw(header->source_qp));
    cqe.imm_inval_pkey = htobe32(header->has_immediate ? header->immediate : completion.pkey_index);
    opcode = header->has_immediate ? MLX5_CQE_RESP_SEND_IMM : MLX5_CQE_RESP_SEND;
  }
  std::memcpy(end - sizeof cqe, &cqe, sizeof cqe - 1);
  std::atomic_ref(end[-1]).store(opcode << 4 | odd_pass, std::memory_order_release);
}

Bytes Mlx5::context_response(unsigned port_count) {
  mlx5_ib_alloc_ucontext_resp context{};
  context.response_length = sizeof context;
  context.num_ports = port_count;
  context.qp_tab_size = 1 << 18;
  context.cache_line_size = kCacheLineSize;
  context.cqe_version = 1;
  context.max_sq_desc_sz = kMaxWqeSize;
  context.max_rq_desc_sz = 512;
  context.max_send_wqebb = context.max_recv_wr = kMaxDepth;
  // With tot_bfregs at 0, libmlx5 would ask for its doorbell pages by ioctl.
  context.tot_bfregs = kStaticPages * kRegistersPerPage;
  context.num_dyn_bfregs = kDynamicPages * kRegistersPerPage;
  context.bf_reg_size = write_combining_ ? kRegisterSize : 0;
  context.log_uar_size = std::countr_zero(page_size());
  context.num_uars_per_page = 1;
  context.comp_mask = MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_DUMP_FILL_MKEY |
                      MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_CORE_CLOCK_OFFSET;
  context.dump_fill_mkey = kNullKey;
  return to_bytes(bytes_of(context));
}

void Mlx5::describe(ib_uverbs_query_device_resp& device) const {
  device.fw_ver = 16ULL << 32 | 35 << 16 | 1000;
  device.max_qp_wr = kMaxDepth;
  device.max_sge = 30;
  // The real one says so too, and then ignores the request on an ordinary UD QP.
  device.device_cap_flags |= IBV_DEVICE_UD_IP_CSUM;
}

size_t Mlx5::doorbell_page(off_t offset) const {
  const size_t command = offset / page_size() >> 8, index = offset / page_size() & 0xff;
  if (command == MLX5_IB_MMAP_CORE_CLOCK) return kClockPage;
  const bool dynamic = command == MLX5_IB_MMAP_ALLOC_WC;
  require(dynamic || command == MLX5_IB_MMAP_REGULAR_PAGE || command == MLX5_IB_MMAP_NC_PAGE ||
              command == MLX5_IB_MMAP_WC_PAGE,
          EINVAL);
  require(write_combining_ || !(dynamic || command == MLX5_IB_MMAP_WC_PAGE), EPERM);
  require(index < (dynamic ? kDynamicPages : kStaticPages), EINVAL);
  return dynamic ? kStaticPages + index : index;
}

CqLayout Mlx5::make_cq(ByteView driver_request, uint32_t entries, uint32_t cqn) {
  const auto request = object_from<mlx5_ib_create_cq>(driver_request);
  require(request.cqe_size == 64 || request.cqe_size == 128, EINVAL);
  require(!request.cqe_comp_en, EOPNOTSUPP);
  return {{reinterpret_cast<uint8_t*>(request.buf_addr), size_t{entries} * request.cqe_size},
          request.cqe_size,
          reinterpret_cast<uint32_t*>(request.db_addr),
          write_mlx5_cqe,
          to_bytes(bytes_of(mlx5_ib_create_cq_resp{cqn, 0}))};
}

QpLayout Mlx5::make_qp(ByteView driver_request, ib_uverbs_ex_create_qp&, Qpn qpn) {
  const auto request = object_from<mlx5_ib_create_qp>(driver_request);
  require(!(request.flags & MLX5_QP_FLAG_SIGNATURE), EOPNOTSUPP);
  mlx5_ib_create_qp_resp response{};
  unsigned page = kStaticPages + request.bfreg_index / kRegistersPerPage;
  if (!(request.flags & MLX5_QP_FLAG_BFREG_INDEX)) {
    // The lock-free registers go first, as in Linux. Register 0 has no BlueFlame buffer.
    constexpr unsigned kLast = kStaticPages * kRegistersPerPage - 1;
    const unsigned number = kLast - registers_given_++ % kLast;
    page = number / kRegistersPerPage;
    response.bfreg_index = page * 4 + number % kRegistersPerPage;
  }
  require(page < doorbells.size(), EINVAL);

  const size_t receive_size = size_t{request.rq_wqe_count} << request.rq_wqe_shift;
  const ByteView memory(reinterpret_cast<const uint8_t*>(request.buf_addr),
                        receive_size + size_t{request.sq_wqe_count} * MLX5_SEND_WQE_BB);
  auto* records = reinterpret_cast<uint32_t*>(request.db_addr);
  return {memory,
          std::make_unique<Mlx5SendQueue>(*this, page, memory.subspan(receive_size),
                                          records[MLX5_SND_DBR], qpn),
          memory.first(receive_size),
          1U << request.rq_wqe_shift,
          &records[MLX5_RCV_DBR],
          request.uidx,
          true,  // No source says whether it is SQE or ERR, so take the harsher.
          to_bytes(bytes_of(response))};
}

}  // namespace

std::unique_ptr<Provider> make_mlx5(bool write_combining) {
  return std::make_unique<Mlx5>(write_combining);
}

bool mlx5_wants_devx(ByteView driver_request) {
  return object_from<mlx5_ib_alloc_ucontext_req_v2>(driver_request).flags & MLX5_IB_ALLOC_UCTX_DEVX;
}

}  // namespace ibpmd::sim
