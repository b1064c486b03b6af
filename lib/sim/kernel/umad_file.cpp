#include "ibpmd/sim/kernel/umad_file.hpp"

#include <endian.h>
#include <rdma/ib_user_mad.h>

#include <utility>

namespace ibpmd::sim {
namespace {

std::bitset<128> method_set(uint64_t low, uint64_t high) {
  return std::bitset<128>(high) << 64 | std::bitset<128>(low);
}

}  // namespace

UmadFile::~UmadFile() {
  for (const MadAgent* held : agents_)
    if (held) layer_.remove(held);
}

size_t UmadFile::header_size() const {
  return has_pkey_index_ ? sizeof(ib_user_mad_hdr) : sizeof(ib_user_mad_hdr_old);
}

int UmadFile::write(ByteView bytes) {
  if (bytes.size() < header_size() + rmpp::kHeaderEnd) return -EINVAL;
  auto header = object_from<ib_user_mad_hdr>(bytes.first(header_size()));
  MadAgent* sender = agent(header.id);
  if (!sender) return header.id < agents_.size() ? -EIO : -EINVAL;

  Address to{Lid{be16toh(header.lid)}, Qpn{be32toh(header.qpn) & 0xffffff},
             static_cast<uint8_t>(header.sl & 0xf), header.path_bits, header.pkey_index};
  if (header.grh_present) {
    if (header.gid_index >= kGidsPerPort || port_.gid(header.gid_index).guid() == Guid{})
      return -EINVAL;
    to.grh = {be32toh(header.flow_label) & 0xfffff, header.traffic_class, header.hop_limit,
              port_.gid(header.gid_index), load<Gid>(header.gid)};
  } else if (limits_.grh_required) {
    return -EINVAL;
  }

  header.status = ETIMEDOUT;
  const int error = sender->send({
      .to = to,
      .mad = to_bytes(bytes.subspan(header_size())),
      .timeout = std::chrono::milliseconds(header.timeout_ms),
      .retries = header.retries,
      .on_timeout = [this, header](ByteView mad_header) { enqueue_mad(header, mad_header); },
  });
  return error != 0 ? error : static_cast<int>(bytes.size());
}

void UmadFile::enqueue_mad(const ib_user_mad_hdr& header, ByteView mad) {
  Bytes message = to_bytes(bytes_of(header).first(header_size()));
  append(message, mad);
  enqueue_(message);
}

void UmadFile::on_receive(uint32_t id, const Address& from, ByteView mad) {
  ib_user_mad_hdr header{};
  header.id = id;
  header.length = static_cast<uint32_t>(header_size() + mad.size());
  header.qpn = htobe32(raw(from.qp));
  header.lid = htobe16(raw(from.lid));
  header.sl = from.sl;
  header.path_bits = from.path_bits;
  header.pkey_index = from.pkey_index;
  if (from.grh) {
    header.grh_present = 1;
    header.gid_index = port_.find_gid(from.grh->sgid).value_or(0);
    header.hop_limit = from.grh->hop_limit;
    header.traffic_class = from.grh->traffic_class;
    header.flow_label = htobe32(from.grh->flow_label);
    store(header.gid, from.grh->dgid);
  }
  enqueue_mad(header, mad);
}

int UmadFile::ioctl(uint32_t request, ByteSpan argument) {
  if (argument.size() != _IOC_SIZE(request)) return -EFAULT;
  switch (request) {
    case IB_USER_MAD_REGISTER_AGENT:
      return register_v1(argument);
    case IB_USER_MAD_REGISTER_AGENT2:
      return register_v2(argument);
    case IB_USER_MAD_UNREGISTER_AGENT:
      return remove_agent(object_from<uint32_t>(argument));
    case IB_USER_MAD_ENABLE_PKEY:
      if (layout_fixed_) return -EINVAL;
      has_pkey_index_ = true;
      return 0;
    default:
      return -ENOTTY;
  }
}

int UmadFile::register_v1(ByteSpan argument) {
  const auto wanted = object_from<ib_user_mad_reg_req>(argument);
  return add_agent({Qpn{wanted.qpn}, wanted.mgmt_class, wanted.mgmt_class_version,
                    wanted.rmpp_version, false, get<uint32_t>(wanted.oui, {0, 24}),
                    method_set(wanted.method_mask[0], wanted.method_mask[1])},
                   argument);
}

int UmadFile::register_v2(ByteSpan argument) {
  auto wanted = object_from<ib_user_mad_reg_req2>(argument);
  if (wanted.flags & ~IB_USER_MAD_REG_FLAGS_CAP) {
    wanted.flags = IB_USER_MAD_REG_FLAGS_CAP;  // Tells the caller which flags exist.
    store(argument.data(), wanted);
    return -EINVAL;
  }
  if (wanted.mgmt_class != 0 && wanted.oui > 0xffffff) return -EINVAL;
  const bool first = !layout_fixed_;
  const int result =
      add_agent({Qpn{wanted.qpn}, wanted.mgmt_class, wanted.mgmt_class_version, wanted.rmpp_version,
                 (wanted.flags & IB_USER_MAD_USER_RMPP) != 0, wanted.oui,
                 method_set(wanted.method_mask[0], wanted.method_mask[1])},
                argument);
  if (first && result == 0) has_pkey_index_ = true;
  return result;
}

int UmadFile::add_agent(const Registration& registration, ByteSpan argument) {
  auto* const slot = std::ranges::find(agents_, nullptr);
  if (slot == agents_.end()) return -ENOMEM;
  if (registration.qp == mad::kSmiQp && !limits_.has_qp0) return -EPROTONOSUPPORT;
  if (registration.qp == mad::kGsiQp && !limits_.has_qp1) return -EPROTONOSUPPORT;
  const auto id = static_cast<uint32_t>(slot - agents_.begin());
  *slot = layer_.add(registration, [this, id](const Address& from, const Bytes& mad) {
    on_receive(id, from, mad);
  });
  if (!*slot) return -EINVAL;
  layout_fixed_ = true;
  store(argument.data(), id);  // Both versions of the request start with the id.
  return 0;
}

int UmadFile::remove_agent(uint32_t id) {
  if (!agent(id)) return -EINVAL;
  layer_.remove(std::exchange(agents_[id], nullptr));
  return 0;
}

}  // namespace ibpmd::sim
