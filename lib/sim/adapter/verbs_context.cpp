#include "ibpmd/sim/adapter/verbs_context.hpp"

#include <sys/mman.h>

namespace ibpmd::sim {
namespace {

using protocol::CommandKind;
using protocol::Op;

constexpr uint32_t kMaxCqEntries = 1 << 22;
constexpr uint32_t kKnownAccess = ((IBV_ACCESS_HUGETLB << 1) - 1) | IB_UVERBS_ACCESS_OPTIONAL_RANGE;
constexpr uint32_t kRemoteChanges = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;

template <class Objects>
auto& object(Objects& objects, typename Objects::key_type handle) {
  const auto found = objects.find(handle);
  require(found != objects.end(), EINVAL);
  return found->second;
}

// A classic request is the start of the extended one, behind a response address.
template <class Classic, class Extended>
Extended widened_request(const Command& command) {
  if (command.extended()) return command.request<Extended>();
  const auto classic = command.request<Classic>();
  return object_from<Extended>(
      bytes_of(classic).subspan(sizeof classic.response, offsetof(Extended, comp_mask)));
}

}  // namespace

VerbsContext::VerbsContext(Adapter& adapter, const protocol::NodeInfo& device,
                           EventFiles event_files)
    : adapter_(adapter),
      device_(device),
      ports_(adapter.ports_of(device)),
      event_files_(std::move(event_files)) {
  holding_.emplace(tallies(), Tally::contexts);
  adapter_.contexts.push_back(this);
}

VerbsContext::~VerbsContext() {
  destroy_objects();
  std::erase(adapter_.contexts, this);
}

const VerbsContext::Handler& VerbsContext::handler(const Command& command) {
  using enum CommandKind;
  using Self = VerbsContext;
  constexpr uint32_t kExtended = IB_USER_VERBS_CMD_FLAG_EXTENDED;
  // There is no create_ah: on InfiniBand both libraries make address handles without the kernel.
  static constexpr std::pair<uint32_t, Handler> kHandlers[] = {
      {IB_USER_VERBS_CMD_GET_CONTEXT, {&Self::get_context, kFirmware}},
      {IB_USER_VERBS_CMD_QUERY_DEVICE, {&Self::query_device, kFirmware}},
      {IB_USER_VERBS_CMD_QUERY_DEVICE | kExtended, {&Self::query_device, kFirmware}},
      {IB_USER_VERBS_CMD_QUERY_PORT, {&Self::query_port, kFirmware}},
      {IB_USER_VERBS_CMD_ALLOC_PD, {&Self::alloc_pd, kFirmware}},
      {IB_USER_VERBS_CMD_DEALLOC_PD, {&Self::dealloc_pd, kTeardown}},
      {IB_USER_VERBS_CMD_REG_MR, {&Self::reg_mr, kFirmware}},
      {IB_USER_VERBS_CMD_DEREG_MR, {&Self::dereg_mr, kTeardown}},
      {IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL, {&Self::create_channel, kKernel}},
      {IB_USER_VERBS_CMD_CREATE_CQ, {&Self::create_cq, kFirmware}},
      {IB_USER_VERBS_CMD_CREATE_CQ | kExtended, {&Self::create_cq, kFirmware}},
      {IB_USER_VERBS_CMD_DESTROY_CQ, {&Self::destroy_cq, kTeardown}},
      {IB_USER_VERBS_CMD_CREATE_QP, {&Self::create_qp, kFirmware}},
      {IB_USER_VERBS_CMD_CREATE_QP | kExtended, {&Self::create_qp, kFirmware}},
      {IB_USER_VERBS_CMD_MODIFY_QP, {&Self::modify_qp, kFirmware}},
      {IB_USER_VERBS_CMD_QUERY_QP, {&Self::query_qp, kFirmware}},
      {IB_USER_VERBS_CMD_DESTROY_QP, {&Self::destroy_qp, kTeardown}},
      {IB_USER_VERBS_CMD_ATTACH_MCAST, {&Self::attach_mcast, kFirmware}},
      {IB_USER_VERBS_CMD_DETACH_MCAST, {&Self::detach_mcast, kTeardown}},
  };
  for (const auto& [id, found] : kHandlers)
    if (id == command.id()) return found;
  throw Errno{EOPNOTSUPP};
}

CommandKind VerbsContext::classify(const Command& command) const {
  if (command.id() == IB_USER_VERBS_CMD_GET_CONTEXT && device_.hca == Hca::kMlx5)
    require(!mlx5_wants_devx(command.driver_part<ib_uverbs_get_context>()), EOPNOTSUPP);
  if (command.id() == IB_USER_VERBS_CMD_MODIFY_QP) {
    const auto request = command.request<ib_uverbs_modify_qp>();
    if ((request.attr_mask & IBV_QP_STATE) &&
        (request.qp_state == IBV_QPS_ERR || request.qp_state == IBV_QPS_RESET))
      return CommandKind::kTeardown;
  }
  return handler(command).kind;
}

void VerbsContext::execute(const Command& command) {
  if (removed_) return release_remains(command);
  require((provider_ == nullptr) == (command.id() == IB_USER_VERBS_CMD_GET_CONTEXT), EINVAL);
  (this->*handler(command).run)(command);
}

void* VerbsContext::map(void* address, size_t length, int protection, int flags, off_t offset) {
  require(!removed_, EIO);
  require(provider_ && length == page_size(), EINVAL);
  void* mapping = mmap(address, length, protection, flags, provider_->doorbell_memory().get(),
                       static_cast<off_t>(provider_->doorbell_page(offset) * page_size()));
  require(mapping != MAP_FAILED, ENOMEM);
  return mapping;
}

void VerbsContext::take(const protocol::Notice& notice) {
  using Kind = protocol::Notice::Kind;
  if (notice.device != device_.device || notice.incarnation != device_.incarnation) return;
  if (notice.kind == Kind::kRemoved) return lose_device();
  if (notice.kind == Kind::kEvent && async_events_) {
    async_events_->push(notice.port_number, notice.event);
    told_of_failure_ |= notice.event == IBV_EVENT_DEVICE_FATAL;
  }
  if (notice.kind == Kind::kOverrun)
    for (auto& [handle, cq] : cqs_) cq.overrun();
}

// Linux does not wait for us: it destroys the objects, and keeps only their handles.
void VerbsContext::lose_device() {
  removed_ = true;
  for (const auto& [qpn, qp] : qps_)
    remains_[{IB_USER_VERBS_CMD_DESTROY_QP, raw(qpn)}].async_events_reported = qp.events_read();
  for (const auto& [cqn, cq] : cqs_)
    remains_[{IB_USER_VERBS_CMD_DESTROY_CQ, cqn}] = cq.events_read();
  for (const auto& [key, mr] : mrs_) remains_[{IB_USER_VERBS_CMD_DEREG_MR, key}] = {};
  for (const auto& [handle, pd] : pds_) remains_[{IB_USER_VERBS_CMD_DEALLOC_PD, handle}] = {};
  destroy_objects();
  // After DEVICE_FATAL the descriptor only goes quiet. Linux has no removal without that event.
  if (async_events_ && !told_of_failure_) async_events_->shut();
  for (const auto& channel : channels_)
    if (const auto open = channel.lock()) open->shut();
}

// Of a removed device's commands, only those that destroy a handle still work.
void VerbsContext::release_remains(const Command& command) {
  const auto take = [&](uint32_t handle) {
    const auto found = remains_.extract({command.id(), handle});
    require(!found.empty(), EINVAL);
    return found.mapped();
  };
  switch (command.id()) {
    case IB_USER_VERBS_CMD_DESTROY_QP:
      return command.reply(ib_uverbs_destroy_qp_resp{
          take(command.request<ib_uverbs_destroy_qp>().qp_handle).async_events_reported});
    case IB_USER_VERBS_CMD_DESTROY_CQ:
      return command.reply(take(command.request<ib_uverbs_destroy_cq>().cq_handle));
    case IB_USER_VERBS_CMD_DEREG_MR:
      take(command.request<ib_uverbs_dereg_mr>().mr_handle);
      return;
    case IB_USER_VERBS_CMD_DEALLOC_PD:
      take(command.request<ib_uverbs_dealloc_pd>().pd_handle);
      return;
    default:
      throw Errno{EIO};
  }
}

void VerbsContext::note_unmapped(ByteView memory) {
  for (auto& [qpn, qp] : qps_) qp.note_unmapped(memory);
  for (auto& [handle, cq] : cqs_) cq.note_unmapped(memory);
}

void VerbsContext::destroy_objects() {
  while (!attachments_.empty()) detach(attachments_.begin()->first);
  while (!qps_.empty()) erase_qp(qps_.begin()->first);
  for (const auto& [key, registration] : mrs_) adapter_.keys.remove(key);
  cqs_.clear();
  mrs_.clear();
  pds_.clear();
}

void VerbsContext::get_context(const Command& command) {
  auto provider = device_.hca == Hca::kMlx5 ? make_mlx5(device_.write_combining) : make_mlx4();
  auto events = std::make_shared<EventQueue>(EventQueue::Kind::kAsync);
  ib_uverbs_get_context_resp response{};
  response.async_fd = event_files_.open(events);
  response.num_comp_vectors = 1;
  command.reply(response, provider->context_response(ports_.size()));
  provider_ = std::move(provider);
  async_events_ = std::move(events);
}

void VerbsContext::query_device(const Command& command) {
  ib_uverbs_ex_query_device_resp response{};
  ib_uverbs_query_device_resp& device = response.base;
  device.node_guid = device.sys_image_guid = big_endian(raw(device_.guid));
  device.vendor_id = 0x02c9;  // The IEEE OUI, not the PCI vendor.
  device.vendor_part_id = device_.device_id;
  device.device_cap_flags =
      IBV_DEVICE_BAD_PKEY_CNTR | IBV_DEVICE_BAD_QKEY_CNTR | IBV_DEVICE_PORT_ACTIVE_EVENT;
  device.max_mr_size = ~0ULL;
  device.page_size_cap = ~(page_size() - 1);
  device.max_qp = device.max_cq = device.max_mr = device.max_pd = 1 << 17;
  device.max_ah = INT32_MAX;
  device.max_cqe = kMaxCqEntries - 1;
  device.max_mcast_grp = device_.max_groups;
  device.max_mcast_qp_attach = 240;
  device.max_total_mcast_qp_attach = device.max_mcast_grp * device.max_mcast_qp_attach;
  device.max_pkeys = kPKeysPerPort;
  device.phys_port_cnt = ports_.size();
  provider_->describe(device);
  response.device_cap_flags_ex = device.device_cap_flags;
  command.reply_either(response);
}

void VerbsContext::query_port(const Command& command) {
  const auto number = command.request<ib_uverbs_query_port>().port_num;
  command.reply(object_from<ib_uverbs_query_port_resp>(
      adapter_.daemon().demand(Op::kQueryPort, number, bytes_of(call())).body));
}

void VerbsContext::alloc_pd(const Command& command) {
  ib_uverbs_alloc_pd_resp response{};
  response.pd_handle = adapter_.next_handle();
  command.reply(response, bytes_of(response.pd_handle));
  pds_.try_emplace(response.pd_handle, tallies(), Tally::pds);
}

void VerbsContext::dealloc_pd(const Command& command) {
  const uint32_t pd = command.request<ib_uverbs_dealloc_pd>().pd_handle;
  for (const auto& [key, mr] : mrs_) require(mr.pd != pd, EBUSY);
  for (const auto& [qpn, qp] : qps_) require(qp.setup().pd != pd, EBUSY);
  require(pds_.erase(pd), EINVAL);
}

void VerbsContext::reg_mr(const Command& command) {
  const auto request = command.request<ib_uverbs_reg_mr>();
  const ByteSpan memory(reinterpret_cast<uint8_t*>(request.start), request.length);
  const bool writable = request.access_flags & IBV_ACCESS_LOCAL_WRITE;
  require(pds_.contains(request.pd_handle) && request.start + request.length > request.start,
          EINVAL);
  require((request.start ^ request.hca_va) % page_size() == 0, EINVAL);
  require(!(request.access_flags & IBV_ACCESS_ON_DEMAND), EOPNOTSUPP);
  require(!(request.access_flags & ~kKnownAccess), EINVAL);
  require(writable || !(request.access_flags & kRemoteChanges), EINVAL);
  using enum RelaxedOrdering;
  const bool relaxed = request.access_flags & IBV_ACCESS_RELAXED_ORDERING;
  require(device_.relaxed_ordering != (relaxed ? kRefused : kRequired), EINVAL);

  ib_uverbs_reg_mr_resp response{};
  const uint32_t key = adapter_.keys.add({request.pd_handle, memory, request.hca_va, writable,
                                          relaxed && device_.relaxed_ordering == kBroken});
  response.mr_handle = response.lkey = response.rkey = key;
  try {
    Registration& registration = mrs_.try_emplace(key, tallies()).first->second;
    registration.pd = request.pd_handle;
    registration.holding.pin(memory, device_.enforce_memlock);
    require(is_accessible(memory, writable), EFAULT);
  } catch (const Errno&) {
    mrs_.erase(key);
    adapter_.keys.remove(key);
    throw;
  }
  command.reply(response);
}

void VerbsContext::dereg_mr(const Command& command) {
  const uint32_t key = command.request<ib_uverbs_dereg_mr>().mr_handle;
  require(mrs_.erase(key), EINVAL);
  adapter_.keys.remove(key);
}

void VerbsContext::create_channel(const Command& command) {
  const auto channel = std::make_shared<EventQueue>(EventQueue::Kind::kCompletion);
  std::erase_if(channels_, [](const auto& old) { return old.expired(); });
  channels_.push_back(channel);
  command.reply(
      ib_uverbs_create_comp_channel_resp{static_cast<uint32_t>(event_files_.open(channel))});
}

void VerbsContext::create_cq(const Command& command) {
  const auto request = widened_request<ib_uverbs_create_cq, ib_uverbs_ex_create_cq>(command);
  require(request.cqe < kMaxCqEntries && request.comp_vector == 0, EINVAL);
  std::shared_ptr<EventQueue> channel;
  if (request.comp_channel >= 0) {
    channel = event_files_.find(request.comp_channel);
    require(channel && channel->kind() == EventQueue::Kind::kCompletion, EBADF);
  }
  const uint32_t cqn = adapter_.next_handle(), entries = std::bit_ceil(request.cqe + 1);
  const CqLayout layout =
      provider_->make_cq(command.driver_part<ib_uverbs_create_cq>(), entries, cqn);
  cqs_.try_emplace(cqn,
                   CompletionQueue::Setup{layout, request.user_handle,
                                          (request.flags & IB_UVERBS_CQ_FLAGS_IGNORE_OVERRUN) != 0,
                                          device_.enforce_memlock, async_events_, channel},
                   tallies());
  ib_uverbs_ex_create_cq_resp response{};
  response.base.cq_handle = cqn;
  response.base.cqe = entries - 1;
  command.reply_either(response, layout.response);
}

void VerbsContext::destroy_cq(const Command& command) {
  const uint32_t cqn = command.request<ib_uverbs_destroy_cq>().cq_handle;
  const CompletionQueue& cq = object(cqs_, cqn);
  for (const auto& [qpn, qp] : qps_)
    require(qp.setup().send_cq != &cq && qp.setup().receive_cq != &cq, EBUSY);
  command.reply(cq.events_read());
  cqs_.erase(cqn);
}

void VerbsContext::create_qp(const Command& command) {
  auto request = widened_request<ib_uverbs_create_qp, ib_uverbs_ex_create_qp>(command);
  require(request.qp_type == IBV_QPT_UD && !request.is_srq, EOPNOTSUPP);
  require(!(request.create_flags & ~IBV_QP_CREATE_BLOCK_SELF_MCAST_LB), EOPNOTSUPP);
  require(pds_.contains(request.pd_handle), EINVAL);

  const Qpn qpn{
      static_cast<uint32_t>(adapter_.daemon().demand(Op::kAddQp, 0, bytes_of(call())).result)};
  try {
    QueuePair::Setup setup{
        .layout = provider_->make_qp(command.driver_part<ib_uverbs_create_qp>(), request, qpn),
        .qpn = qpn,
        .user_handle = request.user_handle,
        .pd = request.pd_handle,
        .ports = ports_,
        .incarnation = device_.incarnation,
        .block_own_multicast = (request.create_flags & IBV_QP_CREATE_BLOCK_SELF_MCAST_LB) != 0,
        .enforce_memlock = device_.enforce_memlock,
        .compact_av = device_.compact_av,
        .survives_overlong = device_.survives_overlong,
        .send_cq = &object(cqs_, request.send_cq_handle),
        .receive_cq = &object(cqs_, request.recv_cq_handle),
        .async_events = async_events_,
    };
    adapter_.add(qps_.try_emplace(qpn, std::move(setup), adapter_.keys).first->second);
  } catch (const Errno&) {
    adapter_.daemon().call(Op::kRemoveQp, raw(qpn), bytes_of(call()));
    throw;
  }
  ib_uverbs_ex_create_qp_resp response{};
  response.base.qp_handle = response.base.qpn = raw(qpn);
  response.base.max_send_wr = request.max_send_wr;
  response.base.max_recv_wr = request.max_recv_wr;
  response.base.max_send_sge = request.max_send_sge;
  response.base.max_recv_sge = request.max_recv_sge;
  response.base.max_inline_data = request.max_inline_data;
  command.reply_either(response, qps_.at(qpn).setup().layout.response);
}

void VerbsContext::modify_qp(const Command& command) {
  const auto request = command.request<ib_uverbs_modify_qp>();
  object(qps_, Qpn{request.qp_handle}).modify(request);
}

void VerbsContext::query_qp(const Command& command) {
  command.reply(object(qps_, Qpn{command.request<ib_uverbs_query_qp>().qp_handle}).query());
}

void VerbsContext::destroy_qp(const Command& command) {
  const Qpn qpn{command.request<ib_uverbs_destroy_qp>().qp_handle};
  const QueuePair& qp = object(qps_, qpn);
  for (const auto& [attachment, holding] : attachments_) require(attachment.first != &qp, EBUSY);
  command.reply(ib_uverbs_destroy_qp_resp{qp.events_read()});
  erase_qp(qpn);
}

void VerbsContext::erase_qp(Qpn qpn) {
  adapter_.remove(qps_.at(qpn));
  qps_.erase(qpn);
  if (!removed_) adapter_.daemon().call(Op::kRemoveQp, raw(qpn), bytes_of(call()));
}

protocol::AdapterCall VerbsContext::call_about(const Adapter::Group& group) const {
  return {device_.device, device_.incarnation, group.mgid, group.mlid};
}

void VerbsContext::attach_mcast(const Command& command) {
  const auto request = command.request<ib_uverbs_attach_mcast>();
  QueuePair* qp = &object(qps_, Qpn{request.qp_handle});
  const Adapter::Group group{device_.device, Lid{request.mlid}, load<Gid>(request.gid)};
  require(group.mgid.is_multicast() && is_multicast(group.mlid), EINVAL);
  if (attachments_.contains({qp, group})) return;
  adapter_.daemon().demand(Op::kAttachGroup, 0, bytes_of(call_about(group)));
  attachments_.try_emplace({qp, group}, tallies(), Tally::attachments);
  adapter_.groups[group].push_back(qp);
}

void VerbsContext::detach_mcast(const Command& command) {
  const auto request = command.request<ib_uverbs_detach_mcast>();
  const Attachment attachment{&object(qps_, Qpn{request.qp_handle}),
                              {device_.device, Lid{request.mlid}, load<Gid>(request.gid)}};
  require(attachments_.contains(attachment), EINVAL);
  detach(attachment);
}

void VerbsContext::detach(Attachment attachment) {
  const auto& [qp, group] = attachment;
  attachments_.erase(attachment);
  std::erase(adapter_.groups[group], qp);
  if (adapter_.groups[group].empty()) adapter_.groups.erase(group);
  if (!removed_) adapter_.daemon().call(Op::kDetachGroup, 0, bytes_of(call_about(group)));
}

}  // namespace ibpmd::sim
