// The far end for every InfiniBand subject: the least IPoIB host that can load one and check it.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "bench/other_core.hpp"
#include "bench/subject.hpp"
#include "bench/traffic.hpp"
#include "bench/ud_endpoint.hpp"
#include "ibpmd/ipoib/wire/steering.hpp"

namespace ibpmd::bench {

// While one exists, the simulated adapters work only when they are stepped.
struct PausedDevices {
  PausedDevices();
  PausedDevices(const PausedDevices&) = delete;
  PausedDevices& operator=(const PausedDevices&) = delete;
  ~PausedDevices();
};

class FabricPeer {
 public:
  using Work = std::function<void()>;

  explicit FabricPeer(const Workload& workload);

  [[nodiscard]] UdAddress address() const { return endpoint_.address(); }
  void connect(const UdAddress& subject) { endpoint_.connect(subject); }

  // In the name of every neighbour, asks for the subject's address. They all have this one link
  // address. `run_subject` lets the subject poll.
  void introduce_neighbours(const Work& run_subject);
  // Has one packet echoed to every neighbour.
  void greet(const Work& run_subject);

  // As Subject::load and Subject::check. `run_subject` is for a round that is not complete.
  void load(const Work& between_bursts = [] {});
  bool check(const Work& run_subject);

  // Gives `take` every IPv4 packet that has come, instead of checking it against a round.
  void collect(const std::function<void(ByteView)>& take);

 private:
  void step();
  [[nodiscard]] std::uint32_t qpn_for(ByteView packet) const;
  void send(std::uint16_t ether_type, ByteView payload, std::uint32_t qpn = 0);
  void send_nd(bool solicitation);
  void on_ipv6(ByteView packet);
  void send_arp(std::uint16_t operation, std::uint32_t from_ip, ByteView to_hardware = {});
  void send_greeting(std::uint32_t from_ip);
  void ask_from_each(const std::function<void(std::uint32_t)>& ask, const Work& run_subject);
  void on_ipv4(ByteView packet);
  void on_arp(ByteView arp);
  void post_receive(unsigned index);
  void exchange();

  Workload workload_;
  Traffic traffic_;
  UdEndpoint endpoint_;
  unsigned sent_ = 0;
  std::vector<bool> answered_;
  std::vector<std::uint32_t> pins_;  // The QPN that each neighbour was told.
  std::optional<ipoib::Steering> steering_;
  std::function<void(ByteView)> collector_;
  std::optional<OtherCore> device_core_;
};

}  // namespace ibpmd::bench
