// The kernel's MAD device for one port, through libibumad.
#pragma once

#include <memory>

#include "ibpmd/mad/attributes.hpp"
#include "ibpmd/mad/transport.hpp"

namespace ibpmd::mad {

// A class whose requests this program answers. Each method has one owner on a port.
struct Service {
  Class mgmt_class{};
  std::uint8_t class_version = 1;
  std::uint32_t oui = 0;  // Vendor classes 0x30 to 0x4f only.
  std::vector<Method> methods{Method::kGet, Method::kSet};
};

struct UmadConfig {
  std::string device{};  // Such as "mlx5_0". Empty: the first usable one, active ports first.
  unsigned port = 0;     // 0: likewise.
  bool smps = false;     // Ask for QP 0, which virtual functions lack: see can_send_smps().
  bool reports = false;  // Ask for the SA's Reports: see receives_reports().
  std::vector<Service> services{};
};

// What the kernel knows of a local port.
struct LocalPort {
  std::string device;
  unsigned number = 0;
  bool active = false;
  Lid lid{};
  Gid gid;
  Address sa;  // Its LID is 0 until an SM has configured the port.
  PortState state = PortState::kDown;
  std::uint8_t physical_state = 0;
  std::uint32_t mbps = 0;  // The link's nominal rate.
};

// Where the SA is, given what ibv_query_port() and the port's P_Key table say. Pass the subnet
// prefix only for a port with IBV_QPF_GRH_REQUIRED.
[[nodiscard]] IBPMD_MAD_API Address sa_address(Lid sm_lid, std::uint8_t sm_sl,
                                               std::span<const PKey> pkey_table,
                                               std::optional<std::uint64_t> grh_prefix = {});

// open(), query() and the destructor can sleep in the kernel without limit, so call them on a
// thread that can be abandoned, as Client does. Nothing else blocks.
class IBPMD_MAD_API UmadPort : public Transport {
 public:
  // An error names the device node that is missing or forbidden, and the fix.
  [[nodiscard]] static Result<std::unique_ptr<UmadPort>> open(const UmadConfig& config);

  // Readable when receive() has something, and always ready once the device is gone.
  [[nodiscard]] virtual int fd() const noexcept = 0;
  // False if not asked for, or refused. SMPs then fail with kTransport; all else works.
  [[nodiscard]] virtual bool can_send_smps() const noexcept = 0;
  // False if not asked for, or another process on this port has them. Do not subscribe then.
  [[nodiscard]] virtual bool receives_reports() const noexcept = 0;
  // May run while another thread sends and receives.
  [[nodiscard]] virtual Result<LocalPort> query() const = 0;
  // Whether all that the port sends needs a GRH. That shows with its first request to the SA.
  [[nodiscard]] virtual bool requires_grh() const noexcept = 0;
};

}  // namespace ibpmd::mad
