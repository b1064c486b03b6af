// `ibpmd-sim fault`: what goes wrong with adapters, as Linux's drivers report it.
#pragma once

#include "ibpmd/sim/daemon/link_faults.hpp"
#include "ibpmd/sim/daemon/managers.hpp"

namespace ibpmd::sim {

class Faults {
 public:
  Faults(Subnet& subnet, Managers& managers) : subnet_(subnet), managers_(managers) {}

  // `words` are the target, the kind and its arguments.
  void inject(const Words& words, const Managers::Done& done);

 private:
  struct Reset {
    unsigned events = 1;
    bool keep_link = false;
    Duration time = std::chrono::milliseconds(20);
  };

  void inject_on_device(Device& device, const std::string& kind, const Words& arguments);
  void inject_on_port(HostPort& port, const std::string& kind, const Words& arguments);
  static Reset parse_reset(const Words& arguments);
  void fatal(Device& device, const Reset& reset);
  void stop_firmware(Device& device, bool keep_link);
  void remove(Device& device, bool with_event, bool keep_link);
  void add(Device& device, const std::string& name);
  void rename(Device& device, const std::string& name);
  void change_lid(HostPort& port);

  Subnet& subnet_;
  Managers& managers_;
  LinkFaults links_{subnet_};
};

}  // namespace ibpmd::sim
