// The port's presence on the subnet: its MAD engine, and its IPoIB interface on the current QPs.
#pragma once

#include "control/watchdog.hpp"
#include "fabric/fabric_link.hpp"

namespace ibpmd::driver {

// Only the holder of the port's control lock calls it.
class Network {
 public:
  Network(PortState& port, CommandThread& commands, Guid guid, PKey pkey);
  ~Network();

  // Only while there is no data path. What the application has set carries over.
  void move_to_partition(PKey pkey);

  // The application's receive filter.
  void set_mac(ipoib::Mac mac);
  void set_has_more_macs(bool has);
  void set_promiscuous(bool on);
  void set_all_multicast(bool on);
  void set_multicast_macs(std::vector<ipoib::Mac> macs);

  // Follows the port. `path` is null unless there are QPs that fit its state.
  void follow(const hca::OpenPort& port, DataPath* path, bool reregister, Instant now);
  // Call it before the data path goes.
  void drop_data_path(Instant now);

  // Does what is due, and returns when to call again. `readable`: a MAD is waiting.
  Instant poll(Instant now, mad::UmadPort& mad, bool readable, DataPath* data_path);
  [[nodiscard]] bool is_congested() const noexcept { return link_.is_congested(); }
  [[nodiscard]] bool is_stalled() const noexcept { return stalled_; }
  // For a port that has stopped. poll() sends the leaves, which count as cleanups until they end.
  void leave_groups() { link_.leave_groups(); }
  [[nodiscard]] std::size_t cleanups_pending() const noexcept { return link_.cleanups_pending(); }

  [[nodiscard]] ipoib::Interface& interface() const noexcept { return *interface_; }
  [[nodiscard]] mad::Engine& engine() noexcept { return engine_; }
  // For a started port whose link is down, with the fix.
  [[nodiscard]] std::string why_not_joined(const hca::PortStatus& status,
                                           std::optional<PKey> partition) const;

 private:
  void attach(const hca::OpenPort& port, DataPath& path, Instant now);
  void detach(Instant now);
  void on_subnet_change(const hca::OpenPort& port);
  void take_datagrams(DataPath& data_path, Instant now);
  void take_frames(Instant now);
  void follow_receivers(const Receivers& receivers, Instant now);
  void tell_steering(const Receivers& receivers, Instant now);
  void loop_back(DataPath& data_path);
  void watch(DataPath& data_path, Instant now);

  PortState& port_;
  CommandThread& commands_;
  mad::Engine engine_;
  FabricLink link_;
  std::unique_ptr<ipoib::Interface> interface_;

  bool has_more_macs_ = false;
  bool promiscuous_ = false;
  bool all_multicast_ = false;
  std::vector<ipoib::Mac> multicast_macs_;

  std::optional<hca::PortStatus> attached_as_;
  bool subscribed_ = false;
  std::uint64_t rss_changes_ = 0;
  std::optional<ipoib::Route> loop_;

  std::optional<Watchdog> watchdog_;
  bool stalled_ = false;
  std::uint64_t rx_bursts_ = 0;
  std::uint64_t arrivals_lost_ = 0;
};

}  // namespace ibpmd::driver
