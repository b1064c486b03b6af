#include "bench/ud_endpoint.hpp"

#include <cerrno>
#include <cstring>
#include <string_view>
#include <system_error>

namespace ibpmd::bench {
namespace {

constexpr std::uint8_t kPortNumber = 1;
constexpr std::size_t kCacheLine = 64;
// An odd number of lines, so that the buffers spread over all cache sets.
constexpr std::size_t kBufferStride = 33 * kCacheLine;
constexpr std::size_t kPage = 4096;

template <class T>
T* made(T* object, const char* step) {
  if (object == nullptr) require_verb(errno, step);
  return object;
}

ibv_context* open_without_locks(std::string_view name) {
  const Owned<ibv_device*, ibv_free_device_list> list{
      made(ibv_get_device_list(nullptr), "listing devices")};
  ibv_device** device = list.get();
  while (*device != nullptr && name != ibv_get_device_name(*device)) ++device;
  if (*device == nullptr) require_verb(ENODEV, "finding the device");
  // The only way to have no lock in ibv_poll_cq. Each open reads it anew, so net_ib's does not.
  setenv("MLX5_SINGLE_THREADED", "1", 1);
  ibv_context* context = ibv_open_device(*device);
  unsetenv("MLX5_SINGLE_THREADED");
  return made(context, "opening the device");
}

ibv_cq* create_cq(ibv_context* context, unsigned depth) {
  ibv_cq_init_attr_ex attributes{};
  attributes.cqe = depth;
  attributes.wc_flags = IBV_WC_EX_WITH_BYTE_LEN;
  attributes.comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS;
  attributes.flags = IBV_CREATE_CQ_ATTR_SINGLE_THREADED;
  return ibv_cq_ex_to_cq(made(ibv_create_cq_ex(context, &attributes), "creating a CQ"));
}

ibv_qp* create_qp(const UdEndpoint& endpoint, const UdOptions& options) {
  ibv_qp_init_attr_ex attributes{};
  attributes.qp_type = IBV_QPT_UD;
  attributes.send_cq = endpoint.send_cq.get();
  attributes.recv_cq = endpoint.receive_cq.get();
  attributes.cap = {options.depth, options.depth, 1, 1, kInlineSize};
  attributes.pd = endpoint.parent_domain.get();
  attributes.comp_mask = IBV_QP_INIT_ATTR_PD;
  if (options.extended_send) {
    attributes.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    attributes.send_ops_flags = IBV_QP_EX_WITH_SEND;
  }
  return made(ibv_create_qp_ex(endpoint.context.get(), &attributes), "creating a QP");
}

void make_ready(ibv_qp* qp) {
  ibv_qp_attr attributes{};
  attributes.port_num = kPortNumber;
  attributes.qkey = kQkey;
  const auto move_to = [&](ibv_qp_state state, int mask) {
    attributes.qp_state = state;
    require_verb(ibv_modify_qp(qp, &attributes, IBV_QP_STATE | mask), "modifying a QP");
  };
  move_to(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY);
  move_to(IBV_QPS_RTR, 0);
  move_to(IBV_QPS_RTS, IBV_QP_SQ_PSN);
}

}  // namespace

void require_verb(int error, const char* step) {
  if (error != 0) throw std::system_error{error, std::generic_category(), step};
}

UdEndpoint::UdEndpoint(const UdOptions& options) : context{open_without_locks(options.device)} {
  ibv_port_attr port{};
  require_verb(ibv_query_port(context.get(), kPortNumber, &port), "querying the port");
  require_verb(ibv_query_gid(context.get(), kPortNumber, 0, &gid), "querying the GID");
  lid = port.lid;

  pd.reset(made(ibv_alloc_pd(context.get()), "allocating a PD"));
  ibv_td_init_attr no_options{};
  thread_domain.reset(made(ibv_alloc_td(context.get(), &no_options), "allocating a TD"));
  ibv_parent_domain_init_attr domains{};
  domains.pd = pd.get();
  domains.td = thread_domain.get();
  parent_domain.reset(made(ibv_alloc_parent_domain(context.get(), &domains), "joining PD and TD"));

  const std::size_t size = (options.buffers * kBufferStride + kPage - 1) / kPage * kPage;
  memory.reset(static_cast<std::uint8_t*>(made(std::aligned_alloc(kPage, size), "allocating")));
  std::memset(memory.get(), 0, size);
  mr.reset(made(ibv_reg_mr(pd.get(), memory.get(), size, IBV_ACCESS_LOCAL_WRITE), "registering"));

  // A CQ of N entries takes a ring of 2N, so ask for one less than a power of two.
  send_cq.reset(create_cq(context.get(), options.depth - 1));
  receive_cq.reset(create_cq(context.get(), options.depth - 1));
  qp.reset(create_qp(*this, options));
  make_ready(qp.get());
}

std::uint8_t* UdEndpoint::buffer(unsigned index) const {
  return memory.get() + index * kBufferStride + (kCacheLine - kGrhSize);
}

void UdEndpoint::connect(const UdAddress& to) {
  ibv_ah_attr attributes{};
  attributes.dlid = to.lid;
  attributes.port_num = kPortNumber;
  peer.reset(made(ibv_create_ah(pd.get(), &attributes), "creating an address handle"));
  peer_qpn = to.qpn;
}

}  // namespace ibpmd::bench
