#include "hca/endpoint.hpp"

#include "hca/mlx5_rings.hpp"
#include "ibpmd/ib/text.hpp"

namespace ibpmd::driver::hca {
namespace {

constexpr std::size_t kScratchSize = 4160;  // A GRH and the longest datagram, in whole cache lines.

// `ring_domain` is null on the verbs path.
CompletionQueue make_completion_queue(const Device& device, ibv_pd* ring_domain,
                                      std::uint32_t entries, ibv_comp_channel* channel) {
  constexpr std::string_view kStep = "create a completion queue";
  if (ring_domain == nullptr) {
    return CompletionQueue{made(
        ibv_create_cq(device.context(), static_cast<int>(entries), nullptr, channel, 0), kStep)};
  }
  ibv_cq_init_attr_ex attributes{};
  attributes.cqe = entries;
  attributes.channel = channel;
  attributes.comp_mask = IBV_CQ_INIT_ATTR_MASK_PD;
  attributes.parent_domain = ring_domain;
  mlx5dv_cq_init_attr direct{};  // Or else the environment would choose the size of an entry.
  direct.comp_mask = MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE;
  direct.cqe_size = sizeof(mlx5_cqe64);
  return CompletionQueue{
      ibv_cq_ex_to_cq(made(mlx5dv_create_cq(device.context(), &attributes, &direct), kStep))};
}

// On the direct path it has libmlx5 take rings and doorbell records from us.
ProtectionDomain make_parent_domain(const Device& device, Access access, ibv_td* thread) {
  ibv_parent_domain_init_attr parent{};
  parent.pd = device.domain();
  parent.td = thread;
  if (access == Access::kDirect) {
    parent.comp_mask =
        IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT;
    parent.pd_context = const_cast<Device*>(&device);
    parent.alloc = [](ibv_pd*, void* owner, std::size_t size, std::size_t alignment,
                      std::uint64_t) -> void* {
      try {
        return size != 0 ? static_cast<const Device*>(owner)->allocate(size, alignment) : nullptr;
      } catch (...) {
        errno = ENOMEM;
        return nullptr;
      }
    };
    parent.free = [](ibv_pd*, void*, void*, std::uint64_t) {};
  }
  return ProtectionDomain{
      made(ibv_alloc_parent_domain(device.context(), &parent), "allocate a parent domain")};
}

void expose_rings(QueueView& queue) {
  mlx5dv_obj objects{};
  queue.direct_qp.comp_mask = MLX5DV_QP_MASK_UAR_MMAP_OFFSET;
  objects.qp = {queue.qp, &queue.direct_qp};
  objects.cq = {queue.cq, &queue.direct_cq};
  done(mlx5dv_init_obj(&objects, MLX5DV_OBJ_QP | MLX5DV_OBJ_CQ), "map the mlx5 rings");
}

}  // namespace

Endpoint::Endpoint(const Device& device, const EndpointShape& shape) {
  make_buffers(device, shape);
  if (shape.access == Access::kDirect)
    ring_domain_ = make_parent_domain(device, shape.access, nullptr);
  make_thread_domain(device, shape.access);
  // A QP that fails completes every entry, signalled or not, so each CQ has room for them all.
  if (shape.send_entries != 0) {
    send_completions_ =
        make_completion_queue(device, ring_domain_.get(), shape.send_entries, nullptr);
  }
  if (shape.receive_entries != 0) {
    receive_completions_ =
        make_completion_queue(device, ring_domain_.get(), shape.receive_entries, shape.channel);
  }
  make_queue_pair(device, shape);
  // Before Linux 5.7 a thread domain's doorbell page can be mapped only once, and libmlx5 gives 0
  // as its offset. A secondary process could not ring it.
  if (memory_is_shared() && thread_domain_ && send_.direct_qp.sq.buf != nullptr &&
      send_.direct_qp.uar_mmap_offset == 0) {
    queue_pair_.reset();
    parent_domain_.reset();
    thread_domain_.reset();
    make_queue_pair(device, shape);
  }
  make_ready(device.identity().port, shape.pkey_index);
}

void Endpoint::map_rings(const EndpointShape& shape) {
  if (shape.send_entries != 0) expose_rings(send_);
  if (shape.receive_entries != 0) expose_rings(receive_);
  if (send_.direct_qp.sq.wqe_cnt < 2 * shape.send_entries ||
      receive_.direct_qp.rq.wqe_cnt != shape.receive_entries ||
      (shape.receive_entries != 0 &&
       receive_.direct_qp.rq.stride !=
           std::bit_ceil(shape.receive_sges) * sizeof(mlx5_wqe_data_seg))) {
    fail(ENOTSUP,
         "libmlx5 sized the rings in a way that the direct path does not know; use "
         "path=verbs");
  }
}

void Endpoint::make_buffers(const Device& device, const EndpointShape& shape) {
  const std::size_t size = kScratchSize + shape.copy_bytes + shape.send_entries * kIpoibHeaderSize;
  std::uint8_t* const start = device.allocate(size);
  region_ = device.register_memory(start, size, true);
  receive_.buffer = {start, kScratchSize};
  send_.buffer = {start + kScratchSize, shape.copy_bytes};
  receive_.lkey = send_.lkey = region_->lkey;
}

// It gives the QP a doorbell register of its own, and lets the provider leave out its locks. There
// is none on a host without write combining, and neither path needs one: the provider then locks,
// and the direct path rings with one 8-byte store, which QPs may make to a register that they
// share.
void Endpoint::make_thread_domain(const Device& device, Access access) {
  ibv_td_init_attr thread{};
  ibv_td* domain = ibv_alloc_td(device.context(), &thread);
  if (domain == nullptr) return;
  thread_domain_.reset(domain);
  parent_domain_ = make_parent_domain(device, access, domain);
}

void Endpoint::make_queue_pair(const Device& device, const EndpointShape& shape) {
  ibv_qp_init_attr attributes{};
  attributes.qp_type = IBV_QPT_UD;
  attributes.qp_context = shape.is_trial ? this : nullptr;
  attributes.send_cq = (send_completions_ ? send_completions_ : receive_completions_).get();
  attributes.recv_cq = (receive_completions_ ? receive_completions_ : send_completions_).get();
  // Not every adapter takes an empty queue.
  attributes.cap = {.max_send_wr = std::max(shape.send_entries, 1U),
                    .max_recv_wr = std::max(shape.receive_entries, 1U),
                    .max_send_sge = 1 + kMaxSendSges,
                    .max_recv_sge = shape.receive_sges,
                    .max_inline_data = kIpoibHeaderSize + kMaxInlinePayload};
  ibv_pd* domain = (parent_domain_ ? parent_domain_ : ring_domain_).get();
  if (domain == nullptr) domain = device.domain();
  ibv_qp* qp = ibv_create_qp(domain, &attributes);
  if (qp == nullptr && errno == EINVAL && shape.access == Access::kVerbs) {
    attributes.cap.max_inline_data = 0;  // No call tells whether an adapter can send inline.
    qp = ibv_create_qp(domain, &attributes);
  }
  queue_pair_.reset(made(qp, "create a queue pair"));

  send_.qp = receive_.qp = qp;
  send_.qpn = receive_.qpn = Qpn{qp->qp_num};
  send_.cq = send_completions_.get();
  send_.entries = shape.send_entries;
  send_.max_inline = attributes.cap.max_inline_data;
  receive_.cq = receive_completions_.get();
  receive_.entries = shape.receive_entries;
  if (shape.access == Access::kDirect) map_rings(shape);
}

void Endpoint::make_ready(std::uint8_t port, std::uint16_t pkey_index) {
  ibv_qp_attr attributes{};
  attributes.port_num = port;
  attributes.pkey_index = pkey_index;
  const auto enter = [&](ibv_qp_state state, int fields, std::string_view step) {
    attributes.qp_state = state;
    done(ibv_modify_qp(queue_pair_.get(), &attributes, IBV_QP_STATE | fields), step);
  };
  enter(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY, "initialise a queue pair");
  enter(IBV_QPS_RTR, 0, "make a queue pair ready to receive");
  enter(IBV_QPS_RTS, IBV_QP_SQ_PSN, "make a queue pair ready to send");
}

std::uint32_t Endpoint::stop_receiving() noexcept {
  if (receive_.cq == nullptr) return 0;
  ibv_qp_attr attributes{};
  attributes.qp_state = IBV_QPS_ERR;
  ibv_modify_qp(queue_pair_.get(), &attributes, IBV_QP_STATE);  // If it fails, none arrives.
  if (receive_.direct_cq.buf != nullptr) return mlx5::count_unread(receive_.direct_cq);
  std::uint32_t count = 0;
  for (ibv_wc completion{};
       ibv_poll_cq(receive_.cq, 1, &completion) == 1 && completion.status == IBV_WC_SUCCESS;) {
    ++count;
  }
  return count;
}

void Endpoint::set_qkey(QKey qkey) {
  ibv_qp_attr attributes{};
  attributes.qp_state = IBV_QPS_RTS;
  attributes.qkey = raw(qkey);
  const int error = ibv_modify_qp(queue_pair_.get(), &attributes, IBV_QP_STATE | IBV_QP_QKEY);
  if (error == EPERM) {
    fail(error, "the partition's Q_Key {:#x} is a controlled one: run with CAP_NET_RAW", raw(qkey));
  }
  done(error, "set a queue pair's Q_Key");
}

void Endpoint::attach(const Gid& group, Lid mlid) {
  const auto attached = attachments_.find(group);
  if (attached != attachments_.end() && attached->second.mlid() != mlid) detach(group);
  attachments_.try_emplace(group, queue_pair_.get(), group, mlid);
}

Endpoint::Attachment::Attachment(ibv_qp* qp, const Gid& group, Lid mlid)
    : qp_{qp}, group_{load<ibv_gid>(&group)}, mlid_{mlid} {
  const int error = ibv_attach_mcast(qp_, &group_, raw(mlid_));
  if (error == ENOMEM) {
    fail(ENOSPC, "cannot attach to group {}: the adapter has no more groups", to_string(group));
  }
  // Nothing may throw after a success: the QP could then never be destroyed.
  if (error != 0) fail_step("attach to group " + to_string(group), error);
}

Endpoint::Attachment::~Attachment() {
  insist([this] {
    const int error = ibv_detach_mcast(qp_, &group_, raw(mlid_));
    return error == EIO ? 0 : error;  // A removed device has taken its attachments with it.
  });
}

AddressView view_of(const Device& device, const AddressHandle& handle) {
  if (!device.identity().is_mlx5) return {handle.get(), nullptr};
  mlx5dv_ah direct{};
  mlx5dv_obj objects{};
  objects.ah = {handle.get(), &direct};
  done(mlx5dv_init_obj(&objects, MLX5DV_OBJ_AH), "read an mlx5 address vector");
  return {handle.get(), direct.av};
}

}  // namespace ibpmd::driver::hca
