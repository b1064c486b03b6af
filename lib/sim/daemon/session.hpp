// What one connection does on a host: the kernel's side of its sysfs, umad and verbs calls.
#pragma once

#include "ibpmd/sim/daemon/subnet.hpp"
#include "ibpmd/sim/kernel/umad_file.hpp"

namespace ibpmd::sim {

class Session : PortFile {
 public:
  using Result = Processes::Result;

  Session(Subnet& subnet, Host& host, pid_t pid) : subnet_(subnet), host_(host), pid_(pid) {}
  Session(const Session&) = delete;
  ~Session() override;

  // May throw Errno.
  Result execute(const protocol::Request& request, ByteView body);

 private:
  void revoke() override;
  Result execute_on_file(const protocol::Request& request, ByteView body);
  Result execute_for_process(const protocol::Request& request, ByteView body);
  Result execute_on_adapter(const protocol::Request& request, ByteView body);
  Result read_attribute(const protocol::Request& request, std::string_view path);
  HostPort& port_of_node(uint32_t number);
  Result open_umad(HostPort& port, bool via_smi);
  Result open_issm(HostPort& port);
  Result open_verbs(uint32_t number);
  Result opened(HostPort& port);
  Bytes describe(const HostPort& port);
  Result query_port(const HostPort& port);

  Subnet& subnet_;
  Host& host_;
  pid_t pid_;
  std::optional<Processes::Id> process_;
  HostPort* port_ = nullptr;  // Of the open umad or issm node.
  std::optional<Stream> mads_;
  std::optional<UmadFile> umad_;
};

}  // namespace ibpmd::sim
