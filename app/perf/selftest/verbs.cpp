#include "perf/selftest/verbs.hpp"

#include <poll.h>

#include "common/program.hpp"

namespace ibpmd::perf {
namespace {

using DeviceList = Owned<ibv_device*, ibv_free_device_list>;

template <class T>
T* created(T* object, std::string_view step) {
  if (object == nullptr) app::fail("cannot {}: {}", step, std::strerror(errno));
  return object;
}

// Some adapters require relaxed ordering.
ibv_mr* register_either_way(ibv_pd* domain, ByteSpan memory) {
  const auto with = [&](unsigned ordering) {
    return ibv_reg_mr_iova2(domain, memory.data(), memory.size(),
                            reinterpret_cast<std::uintptr_t>(memory.data()),
                            IBV_ACCESS_LOCAL_WRITE | ordering);
  };
  ibv_mr* const strict = with(0);
  return strict != nullptr ? strict : with(IBV_ACCESS_RELAXED_ORDERING);
}

std::optional<ibv_wc> next_completion(ibv_cq* queue, Duration patience) {
  ibv_wc completion{};
  int polled = 0;
  app::wait_until([&] { return (polled = ibv_poll_cq(queue, 1, &completion)) != 0; },
                  Clock::now() + patience);
  if (polled < 0) app::fail("cannot poll a completion queue");
  return polled == 0 ? std::nullopt : std::optional{completion};
}

}  // namespace

app::Words device_names() {
  int count = 0;
  const DeviceList list{ibv_get_device_list(&count)};
  app::Words names;
  for (int i = 0; list && i < count; ++i) names.emplace_back(ibv_get_device_name(list.get()[i]));
  return names;
}

Context open_device(const std::string& name) {
  int count = 0;
  const DeviceList list{ibv_get_device_list(&count)};
  for (int i = 0; list && i < count; ++i) {
    if (name == ibv_get_device_name(list.get()[i])) return Context{ibv_open_device(list.get()[i])};
  }
  errno = ENODEV;
  return nullptr;
}

Loopback::Loopback(const Adapter& adapter, std::uint32_t create_flags)
    : adapter_{adapter}, memory_(kBufferSize, kUntouched), context_{open_device(adapter.device)} {
  memory_.resize(2 * kBufferSize, kSent);
  ibv_context* const context = created(context_.get(), "open the adapter");
  domain_.reset(created(ibv_alloc_pd(context), "allocate a protection domain"));
  region_.reset(created(register_either_way(domain_.get(), memory_), "register memory"));
  for (auto* const queue : {&sends_, &receives_}) {
    queue->reset(created(ibv_create_cq(context, 16, nullptr, nullptr, 0), "create a CQ"));
  }
  ibv_qp_init_attr_ex shape{};
  shape.send_cq = sends_.get();
  shape.recv_cq = receives_.get();
  shape.cap = {.max_send_wr = 4,
               .max_recv_wr = 4,
               .max_send_sge = 1,
               .max_recv_sge = 2,
               .max_inline_data = 0};
  shape.qp_type = IBV_QPT_UD;
  shape.sq_sig_all = 1;
  shape.pd = domain_.get();
  shape.create_flags = create_flags;
  shape.comp_mask = IBV_QP_INIT_ATTR_PD | (create_flags != 0 ? IBV_QP_INIT_ATTR_CREATE_FLAGS : 0);
  queue_pair_.reset(created(ibv_create_qp_ex(context, &shape), "create a queue pair"));

  ibv_qp_attr attributes{};
  attributes.pkey_index = adapter.pkey_index;
  attributes.port_num = adapter.port;
  attributes.qkey = raw(adapter.broadcast.qkey);
  const auto move_to = [&](ibv_qp_state state, int mask) {
    attributes.qp_state = state;
    app::check(-ibv_modify_qp(queue_pair_.get(), &attributes, IBV_QP_STATE | mask),
               "start a queue pair");
  };
  move_to(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY);
  move_to(IBV_QPS_RTR, 0);
  move_to(IBV_QPS_RTS, IBV_QP_SQ_PSN);
}

Loopback::~Loopback() { close(); }

void Loopback::close() {
  if (const auto group = std::exchange(attached_, std::nullopt)) {
    const auto gid = load<ibv_gid>(&group->mgid);
    ibv_detach_mcast(queue_pair_.get(), &gid, raw(group->mlid));
  }
  queue_pair_.reset();
  receives_.reset();
  sends_.reset();
  null_region_.reset();
  region_.reset();
  domain_.reset();
  context_.reset();
}

void Loopback::post_receive(std::uint32_t length, bool discard_rest) {
  std::array<ibv_sge, 2> pieces{
      {{reinterpret_cast<std::uintptr_t>(memory_.data()), length, region_->lkey}}};
  if (discard_rest) {
    null_region_.reset(created(ibv_alloc_null_mr(domain_.get()), "allocate a null region"));
    pieces[1] = {0, kBufferSize, null_region_->lkey};
  }
  ibv_recv_wr request{0, nullptr, pieces.data(), discard_rest ? 2 : 1};
  ibv_recv_wr* refused = nullptr;
  app::check(-ibv_post_recv(queue_pair_.get(), &request, &refused), "post a receive");
}

ibv_wc_status Loopback::send_to_self(std::uint32_t length, bool with_grh, bool bad_key) {
  ibv_ah_attr address{};
  address.dlid = raw(adapter_.lid);
  address.is_global = with_grh || adapter_.needs_grh ? 1 : 0;
  address.grh.dgid = load<ibv_gid>(&adapter_.gid);
  return send(address, Qpn{queue_pair_->qp_num}, length, region_->lkey ^ (bad_key ? 0x7700ff : 0));
}

ibv_wc_status Loopback::send_to_group(const mad::McMemberRecord& group, std::uint32_t length) {
  ibv_ah_attr address{};
  address.dlid = raw(group.mlid);
  address.is_global = 1;
  address.grh.dgid = load<ibv_gid>(&group.mgid);
  app::check(-ibv_attach_mcast(queue_pair_.get(), &address.grh.dgid, address.dlid),
             "attach to a group");
  attached_ = group;
  return send(address, kMulticastQpn, length, region_->lkey);
}

ibv_wc_status Loopback::send(ibv_ah_attr address, Qpn qpn, std::uint32_t length,
                             std::uint32_t key) {
  address.port_num = adapter_.port;
  address.sl = adapter_.broadcast.sl;
  address.grh.hop_limit = 1;
  const Owned<ibv_ah, ibv_destroy_ah> handle{
      created(ibv_create_ah(domain_.get(), &address), "create an address handle")};
  ibv_sge piece{reinterpret_cast<std::uintptr_t>(&memory_[kBufferSize]), length, key};
  ibv_send_wr request{};
  request.sg_list = &piece;
  request.num_sge = 1;
  request.opcode = IBV_WR_SEND;
  request.wr.ud = {handle.get(), raw(qpn), raw(adapter_.broadcast.qkey)};
  ibv_send_wr* refused = nullptr;
  app::check(-ibv_post_send(queue_pair_.get(), &request, &refused), "post a send");
  const auto completion = next_completion(sends_.get(), std::chrono::seconds{5});
  if (!completion) app::fail("a send did not complete");
  return completion->status;
}

std::optional<ibv_wc> Loopback::receive(Duration patience) const {
  return next_completion(receives_.get(), patience);
}

std::string Loopback::state() const {
  constexpr std::array kStates{"RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR", "unknown"};
  ibv_qp_attr attributes{};
  ibv_qp_init_attr shape{};
  app::check(-ibv_query_qp(queue_pair_.get(), &attributes, IBV_QP_STATE, &shape), "query a QP");
  return kStates.at(std::min<std::size_t>(attributes.qp_state, kStates.size() - 1));
}

app::Words Loopback::take_events() const {
  app::Words names;
  pollfd waiting{context_->async_fd, POLLIN, 0};
  ibv_async_event event{};
  while (::poll(&waiting, 1, 0) == 1 && ibv_get_async_event(context_.get(), &event) == 0) {
    names.emplace_back(ibv_event_type_str(event.event_type));
    ibv_ack_async_event(&event);
  }
  return names;
}

}  // namespace ibpmd::perf
