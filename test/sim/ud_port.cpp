#include "sim/ud_port.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <cstring>
#include <stdexcept>
#include <system_error>

namespace ibpmd::sim::test {
namespace {

void check_verb(int error, const char* step) {
  if (error != 0) throw std::system_error(error, std::generic_category(), step);
}

template <class T>
T* made(T* object, const char* step) {
  check_verb(object ? 0 : errno ? errno : EINVAL, step);
  return object;
}

ibv_context* open_device(unsigned index) {
  ibv_device** devices = made(ibv_get_device_list(nullptr), "list");
  ibv_context* context = nullptr;
  errno = ENODEV;
  for (ibv_device** device = devices; *device; ++device)
    if ((*device)->dev_name == "uverbs" + std::to_string(index)) context = ibv_open_device(*device);
  const int error = errno;
  ibv_free_device_list(devices);
  check_verb(context ? 0 : error, "open");
  return context;
}

}  // namespace

UdPort::UdPort(const UdOptions& options)
    : context(open_device(options.device)),
      options_(options),
      memory_(2 * options.depth * options.slot) {
  fcntl(context->async_fd, F_SETFL, O_NONBLOCK);
  const unsigned cq_depth = options.cq_depth ? options.cq_depth : 2 * options.depth;
  pd = made(ibv_alloc_pd(context), "PD");
  mr = made(ibv_reg_mr(pd, memory_.data(), memory_.size(), IBV_ACCESS_LOCAL_WRITE), "MR");
  send_cq = made(ibv_create_cq(context, cq_depth, nullptr, nullptr, 0), "CQ");
  receive_cq = made(ibv_create_cq(context, cq_depth, nullptr, nullptr, 0), "CQ");
  ibv_qp_init_attr wanted{};
  wanted.send_cq = send_cq;
  wanted.recv_cq = receive_cq;
  wanted.cap = {options.depth, options.depth, 2, 2, 128};
  wanted.qp_type = IBV_QPT_UD;
  qp = made(ibv_create_qp(pd, &wanted), "QP");

  ibv_qp_attr change{};
  change.port_num = options.port;
  change.pkey_index = options.pkey_index;
  change.qkey = kQKey;
  for (const auto& [state, mask] :
       {std::pair<ibv_qp_state, int>{IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY},
        {IBV_QPS_RTR, 0},
        {IBV_QPS_RTS, IBV_QP_SQ_PSN}}) {
    change.qp_state = state;
    check_verb(ibv_modify_qp(qp, &change, IBV_QP_STATE | mask), "modify");
  }
}

// Closing destroys whatever a failed call has left.
UdPort::~UdPort() {
  for (ibv_ah* handle : handles_) ibv_destroy_ah(handle);
  if (qp) ibv_destroy_qp(qp);
  ibv_destroy_cq(send_cq);
  ibv_destroy_cq(receive_cq);
  ibv_dereg_mr(mr);
  ibv_dealloc_pd(pd);
  ibv_close_device(context);
}

ibv_port_attr UdPort::port() const {
  ibv_port_attr attributes{};
  check_verb(ibv_query_port(context, options_.port, &attributes), "query port");
  return attributes;
}

ibv_qp_state UdPort::state() const {
  ibv_qp_attr attributes{};
  ibv_qp_init_attr initial{};
  check_verb(ibv_query_qp(qp, &attributes, IBV_QP_STATE, &initial), "query QP");
  return attributes.qp_state;
}

void UdPort::post_receives(unsigned count, std::optional<uint32_t> size) {
  for (; count > 0; --count) {
    const auto address =
        reinterpret_cast<uintptr_t>(&memory_[receives_++ % options_.depth * options_.slot]);
    ibv_sge segment{address, size.value_or(options_.slot), mr->lkey};
    ibv_recv_wr request{address, nullptr, &segment, 1}, *refused = nullptr;
    check_verb(ibv_post_recv(qp, &request, &refused), "post receive");
  }
}

void UdPort::aim(const Destination& to) {
  ibv_ah_attr path{};
  path.dlid = to.lid;
  path.port_num = options_.port;
  path.is_global = to.gid.has_value();
  path.grh.dgid = to.gid.value_or(ibv_gid{});
  handles_.push_back(made(ibv_create_ah(pd, &path), "AH"));
  to_ = to;
}

void UdPort::send(std::string_view payload, unsigned flags) {
  char* buffer = &memory_[(options_.depth + sends_++ % options_.depth) * options_.slot];
  payload.copy(buffer, payload.size());
  send({reinterpret_cast<uintptr_t>(buffer), static_cast<uint32_t>(payload.size()), mr->lkey},
       flags);
}

void UdPort::send(ibv_sge segment, unsigned flags) {
  ibv_send_wr request{}, *refused = nullptr;
  request.sg_list = &segment;
  request.num_sge = 1;
  request.opcode = IBV_WR_SEND;
  request.send_flags = flags;
  request.wr.ud = {handles_.back(), to_.qpn, to_.qkey};
  check_verb(ibv_post_send(qp, &request, &refused), "post send");
}

void UdPort::stream(unsigned count, uint32_t size) {
  const unsigned batch = options_.depth / 4;
  std::string numbered(size, 'x');
  for (unsigned sent = 0, batches = 0; sent < count || batches > 0;) {
    for (; sent < count && batches < 4; ++sent) {
      const bool ends_batch = (sent + 1) % batch == 0 || sent + 1 == count;
      std::memcpy(numbered.data() + kNumberOffset, &sent, sizeof sent);
      send(numbered, ends_batch ? IBV_SEND_SIGNALED : 0);
      batches += ends_batch;
    }
    const std::vector<ibv_wc> done = poll(send_cq);
    for (const ibv_wc& completion : done) check_verb(completion.status ? EIO : 0, "send");
    batches -= done.size();
    if (done.empty()) usleep(20);
  }
}

std::vector<ibv_wc> UdPort::poll(ibv_cq* cq) {
  std::vector<ibv_wc> completions;
  for (ibv_wc batch[32];;) {
    const int count = ibv_poll_cq(cq, std::size(batch), batch);
    check_verb(count < 0 ? EIO : 0, "poll");
    completions.insert(completions.end(), batch, batch + count);
    if (count < 32) return completions;
  }
}

std::string UdPort::payload(const ibv_wc& completion) {
  check_verb(completion.status ? EIO : 0, ibv_wc_status_str(completion.status));
  return {reinterpret_cast<const char*>(completion.wr_id) + kGrh, completion.byte_len - kGrh};
}

std::vector<ibv_event_type> UdPort::events() const {
  std::vector<ibv_event_type> types;
  for (ibv_async_event event{}; ibv_get_async_event(context, &event) == 0;) {
    types.push_back(event.event_type);
    ibv_ack_async_event(&event);
  }
  return types;
}

}  // namespace ibpmd::sim::test
