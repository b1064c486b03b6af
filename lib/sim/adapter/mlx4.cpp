// ConnectX-3, as libmlx4 and mlx4dv.h describe it.
#include <infiniband/mlx4dv.h>
#include <rdma/mlx4-abi.h>

#include "ibpmd/sim/adapter/provider.hpp"

namespace ibpmd::sim {
namespace {

class Mlx4 : public Provider {
 public:
  static constexpr unsigned kCqeSize = 64;

  Mlx4() : Provider(1) {}

  // There is no BlueFlame page, as on a virtual function.
  Bytes context_response(unsigned) override {
    return to_bytes(bytes_of(
        mlx4_ib_alloc_ucontext_resp{MLX4_USER_DEV_CAP_LARGE_CQE, 1 << 18, 0, 0, kCqeSize}));
  }

  void describe(ib_uverbs_query_device_resp& device) const override {
    device.fw_ver = 2ULL << 32 | 42 << 16 | 5000;
    device.max_qp_wr = 16351;
    device.max_sge = 32;
  }

  [[nodiscard]] size_t doorbell_page(off_t offset) const override {
    require(offset == 0, EINVAL);
    return 0;
  }

  CqLayout make_cq(ByteView driver_request, uint32_t entries, uint32_t cqn) override;
  QpLayout make_qp(ByteView driver_request, ib_uverbs_ex_create_qp& request, Qpn qpn) override;

  // All the context's QPs share one register.
  unsigned poll_register() {
    const bool rung = take_doorbell<uint32_t>(0, MLX4_SEND_DOORBELL);
    doorbells += rung;
    return rung;
  }

  uint64_t doorbells = 0;
};

// Entries have one size, and a bit in each says whose it is.
class Mlx4SendQueue : public SendQueue {
 public:
  Mlx4SendQueue(Mlx4& device, ByteView ring, size_t stride)
      : device_(device), ring_(ring), stride_(stride), entries_(ring.size() / stride) {}

  unsigned check_doorbell() override {
    const unsigned rung = device_.poll_register();
    awake_ |= std::exchange(doorbells_seen_, device_.doorbells) != device_.doorbells;
    return rung;
  }

  bool peek(SendRequest& request) override {
    if (!awake_) return false;
    const ByteView wqe = ring_.subspan((done_ & (entries_ - 1)) * stride_, stride_);
    const uint32_t first_word =
        read_doorbell_record(*reinterpret_cast<uint32_t*>(const_cast<uint8_t*>(wqe.data())));
    awake_ = (first_word >> 31 != 0) == ((done_ & entries_) != 0);
    if (!awake_) return false;

    const auto control = load<mlx4_wqe_ctrl_seg>(wqe.data());
    const auto address = load<mlx4_wqe_datagram_seg>(&wqe[sizeof control]);
    constexpr size_t kData = sizeof control + sizeof address;
    request.index = done_;
    request.opcode = static_cast<Opcode>(first_word & 0x1f);
    request.signaled = be32toh(control.srcrb_flags) & MLX4_WQE_CTRL_CQ_UPDATE;
    request.size = (control.fence_size & 0x3f) * 16;
    request.malformed =
        request.opcode != Opcode::kNop && (request.size < kData || request.size > stride_);
    if (request.malformed || request.opcode == Opcode::kNop) return true;

    request.segments = wqe.subspan(kData, request.size - kData);
    const mlx4_av& av = address.av;
    const uint32_t flow = be32toh(av.sl_tclass_flowlabel);
    request.path_bits = av.g_slid & 0x7f;
    request.gid_index = av.gid_index;
    request.header = {.dlid = Lid{be16toh(av.dlid)},
                      .sl = static_cast<uint8_t>(flow >> 28),
                      .has_grh = (av.g_slid & 0x80) != 0,
                      .solicited = (be32toh(control.srcrb_flags) & MLX4_WQE_CTRL_SOLICIT) != 0,
                      .destination_qp = Qpn{be32toh(address.dqpn) & 0xffffff},
                      .qkey = QKey{be32toh(address.qkey)},
                      .immediate = be32toh(control.imm),
                      .grh = {flow & 0xfffff,
                              static_cast<uint8_t>(flow >> 20),
                              av.hop_limit,
                              {},
                              load<Gid>(av.dgid)}};
    return true;
  }

  void pop() override { ++done_; }

  void reset() override {
    done_ = 0;
    awake_ = false;
  }

 private:
  Mlx4& device_;
  ByteView ring_;
  size_t stride_;
  uint32_t entries_;
  uint32_t done_ = 0;
  uint64_t doorbells_seen_ = 0;
  bool awake_ = false;
};

void write_mlx4_cqe(uint8_t* end, const Completion& completion, bool odd_pass) {
  constexpr size_t kSyndromeByte = 27;
  mlx4_cqe cqe{};
  cqe.vlan_my_qpn = htobe32(raw(completion.qpn));
  cqe.wqe_index = htobe16(completion.index);
  uint8_t opcode = raw(completion.opcode);
  if (completion.syndrome != Syndrome::kNone) {
    reinterpret_cast<uint8_t*>(&cqe)[kSyndromeByte] = raw(completion.syndrome);
    opcode = MLX4_CQE_OPCODE_ERROR;
  } else if (const Header* header = completion.header) {
    cqe.byte_cnt = htobe32(completion.length);
    cqe.rlid = htobe16(raw(header->slid));
    cqe.sl_vid = htobe16(header->sl << 12);
    cqe.g_mlpath_rqpn = htobe32(uint32_t{header->has_grh} << 31 | completion.path_bits << 24 |
                                raw(header->source_qp));
    cqe.immed_rss_invalid =
        htobe32(header->has_immediate ? header->immediate : completion.pkey_index);
    opcode = header->has_immediate ? MLX4_RECV_OPCODE_SEND_IMM : MLX4_RECV_OPCODE_SEND;
  }
  if (completion.is_send) opcode |= MLX4_CQE_IS_SEND_MASK;
  if (odd_pass) opcode |= MLX4_CQE_OWNER_MASK;
  std::memcpy(end - sizeof cqe, &cqe, sizeof cqe - 1);
  std::atomic_ref(end[-1]).store(opcode, std::memory_order_release);
}

CqLayout Mlx4::make_cq(ByteView driver_request, uint32_t entries, uint32_t cqn) {
  const auto request = object_from<mlx4_ib_create_cq>(driver_request);
  const ByteSpan ring(reinterpret_cast<uint8_t*>(request.buf_addr), size_t{entries} * kCqeSize);
  std::ranges::fill(ring, 0xcc);  // As Linux does. Zeros would be the host's to read.
  return {ring, kCqeSize, reinterpret_cast<uint32_t*>(request.db_addr), write_mlx4_cqe,
          to_bytes(bytes_of(mlx4_ib_create_cq_resp{cqn, 0}))};
}

QpLayout Mlx4::make_qp(ByteView driver_request, ib_uverbs_ex_create_qp& request, Qpn) {
  const auto driver = object_from<mlx4_ib_create_qp>(driver_request);
  require(request.max_recv_wr > 0 && request.max_recv_sge > 0 && driver.inl_recv_sz == 0, EINVAL);
  require(driver.log_sq_bb_count <= 14 && driver.log_sq_stride >= 6 && driver.log_sq_stride <= 10,
          EINVAL);
  request.max_recv_wr = std::bit_ceil(request.max_recv_wr);
  request.max_recv_sge = std::bit_ceil(request.max_recv_sge);
  const uint32_t receive_stride = request.max_recv_sge * sizeof(mlx4_wqe_data_seg);
  const size_t send_stride = size_t{1} << driver.log_sq_stride;
  const size_t receive_size = size_t{request.max_recv_wr} * receive_stride;
  const size_t send_size = send_stride << driver.log_sq_bb_count;

  // The ring with the larger entries comes first.
  const ByteView memory(reinterpret_cast<const uint8_t*>(driver.buf_addr),
                        receive_size + send_size);
  const bool receive_first = receive_stride > send_stride;
  return {memory,
          std::make_unique<Mlx4SendQueue>(
              *this, receive_first ? memory.last(send_size) : memory.first(send_size), send_stride),
          receive_first ? memory.first(receive_size) : memory.last(receive_size),
          receive_stride,
          reinterpret_cast<uint32_t*>(driver.db_addr),
          0,
          false,
          {}};
}

}  // namespace

std::unique_ptr<Provider> make_mlx4() { return std::make_unique<Mlx4>(); }

}  // namespace ibpmd::sim
