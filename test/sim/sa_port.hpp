// SA requests through plain libibumad.
#pragma once

#include <infiniband/umad.h>
#include <infiniband/umad_sa.h>
#include <infiniband/umad_sa_mcm.h>
#include <infiniband/verbs.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <stdexcept>
#include <vector>

namespace ibpmd::sim::test {

inline constexpr ibv_gid kBroadcast{
    {0xff, 0x12, 0x40, 0x1b, 0xff, 0xff, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 0xff, 0xff}};

// One agent for the SA.
struct SaPort {
  explicit SaPort(uint32_t flags = 0) : fd(umad_open_port(nullptr, 0)) {
    umad_reg_attr wanted{UMAD_CLASS_SUBN_ADM, UMAD_SA_CLASS_VERSION, flags, {}, 0, 1};
    if (umad_register2(fd, &wanted, &agent) != 0 || umad_get_port(nullptr, 0, &port) != 0)
      throw std::runtime_error("cannot open umad");
  }

  umad_sa_packet& mad() { return *static_cast<umad_sa_packet*>(umad_get_mad(buffer.data())); }

  void prepare(uint8_t method, uint16_t attribute) {
    std::ranges::fill(buffer, 0);
    mad().mad_hdr = {1, UMAD_CLASS_SUBN_ADM, 2, method, 0, 0, htobe64(7), htobe16(attribute), 0, 0};
    umad_set_addr(buffer.data(), port.sm_lid, 1, 0, UMAD_QKEY);
  }

  // These return 0 or an errno.
  int send(int timeout_ms = 20000) {
    return umad_send(fd, agent, buffer.data(), 256, timeout_ms, 0) == 0 ? 0 : errno;
  }
  int receive(int room = 256) {
    length = room;
    return umad_recv(fd, buffer.data(), &length, 30000) >= 0 ? umad_status(buffer.data()) : errno;
  }

  void join_broadcast() {
    prepare(UMAD_METHOD_SET, UMAD_SA_ATTR_MCMEMBER_REC);
    mad().comp_mask = htobe64(0x10083);
    auto& record = *reinterpret_cast<umad_sa_mcmember_record*>(mad().data);
    std::memcpy(record.mgid, &kBroadcast, 16);
    std::memcpy(record.portgid, &port.gid_prefix, 8);
    std::memcpy(record.portgid + 8, &port.port_guid, 8);
    record.pkey = 0xffff;
    record.scope_state = 1;
    if (send() != 0 || receive() != 0 || mad().mad_hdr.status != 0)
      throw std::runtime_error("join");
  }

  int fd;
  uint32_t agent = 0;
  umad_port_t port{};
  int length = 0;
  std::vector<uint64_t> buffer = std::vector<uint64_t>(8192);
};

}  // namespace ibpmd::sim::test
