// A subnet in memory, with an SA and a clock that the test advances. Its hosts are Interfaces,
// driven as the driver drives them, and scripted peers that behave as Linux does.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>

#include "frames.hpp"
#include "ibpmd/ipoib/control/interface.hpp"

namespace ibpmd::ipoib::test {

using namespace std::chrono_literals;

class Subnet;

// The fuzzers use these fakes too, so a broken contract ends the program.
void require(bool condition, const char* broken);

struct WirePacket {
  Lid slid{};
  LinkAddress from;  // With the QP that sent it.
  Lid dlid{};
  LinkAddress to;
  std::uint16_t type = 0;
  Bytes payload;
};

struct Node {
  virtual ~Node() = default;
  virtual void receive(const WirePacket& packet) = 0;

  Lid lid{};
  LinkAddress address;
  bool shares_lid = false;  // A virtual function: unicast finds it by the GID in a GRH.
  std::map<Gid, Lid> attached;
};

// The fabric's side of a packet, without translation.
struct LinuxPeer : Node {
  explicit LinuxPeer(Subnet& on) : subnet{on} {}

  void receive(const WirePacket& packet) override;
  void add_address(const IpAddress& own);
  void join(const IpAddress& group);
  void send(const Node& to, std::uint16_t type, const Bytes& payload);
  void send(const Node& to, const Bytes& packet) { send(to, type_of(packet), packet); }
  void multicast(const IpAddress& group, std::uint16_t type, const Bytes& payload);
  void broadcast_arp(unsigned operation, const IpAddress& sender, const IpAddress& target,
                     const Bytes& target_hardware = {});
  // With the connected-mode flag, as in the real captures.
  [[nodiscard]] Bytes hardware() const { return bytes_of(address, 0x80); }

  Subnet& subnet;
  std::set<IpAddress> addresses;
  std::vector<Bytes> arps;
  std::vector<Bytes> nds;
  std::vector<Bytes> packets;  // All other IP.
};

class Host final : public Node, public Link {
 public:
  Host(Subnet& subnet, const Config& config, Registry& registry);

  void attach();
  void detach();
  // As tx_burst does. An exception waits in `ring` until the subnet runs.
  Outbound::Verdict transmit(const Bytes& frame);
  Outbound::Verdict transmit(Mac destination, const Bytes& packet) {
    return transmit(ethernet(destination, mac(), packet));
  }
  void receive(const WirePacket& packet) override;
  Instant serve();

  [[nodiscard]] Mac mac() const { return interface.mac(); }
  [[nodiscard]] std::vector<Bytes> take_frames() { return std::exchange(frames, {}); }
  [[nodiscard]] std::size_t notices_with(std::string_view text) const;
  [[nodiscard]] std::string_view group_state(const IpAddress& group) const;

  void resolve_path(RequestId request, const Gid& destination) override;
  void join(RequestId request, const JoinRequest& join) override;
  void stop_receiving(const Gid& mgid) override { attached.erase(mgid); }
  void leave(const Gid& mgid, JoinState state) override;
  Route route(AddressHandle handle, Qpn qpn) override;
  // It picks the last QP, which no pin and no broadcast would name for a first peer.
  Route route(AddressHandle handle, const std::shared_ptr<const Steering>& steering) override {
    return route(handle, steering->qpns.back());
  }
  void release(AddressHandle handle) override;
  bool send(Route route, EtherType type, ByteView payload, bool for_application) override;
  void count(Drop reason) override { ++tx_drops[reason]; }
  void answer(const Waiter& waiter, std::optional<Drop> refusal) override;
  void notice(Severity severity, std::string_view text) override;

  Interface interface;
  bool is_attached = false;
  bool has_port_alone = false;  // So its leaves reach the SA.
  bool deaf = false;
  std::deque<Bytes> ring;
  // By destination, as send queue 0 keeps them.
  std::map<std::uint64_t, std::deque<Bytes>> waiting;
  // What the other queues, which a test plays itself, have been told.
  std::multimap<std::uint16_t, std::optional<Drop>> told;
  std::vector<Bytes> frames;
  std::function<void(const Bytes&)> application;  // Takes the frames instead, if set.
  std::map<Drop, std::size_t> rx_drops;
  std::map<Drop, std::size_t> tx_drops;
  std::size_t sent = 0;
  std::vector<std::string> notices;  // Without the debug ones.
  std::size_t send_room = SIZE_MAX;
  Duration service_lag{};  // Until the service sees ARP and ND that the application has had.
  std::vector<JoinRequest> joins;
  std::size_t path_queries = 0;
  std::size_t own_packets = 0;  // The driver's ARP and ND.
  std::size_t outstanding = 0;
  std::size_t most_outstanding = 0;
  std::map<AddressHandle, std::pair<Path, unsigned>> handles;  // With their references.

 private:
  void put_on_wire(Route route, EtherType type, ByteView payload);
  AddressHandle handle_for(const Path& path);
  void ask_sa(Duration extra, std::function<void(bool answered)> finish);

  Subnet& subnet_;
  std::deque<std::uint64_t> unasked_;
  std::deque<std::pair<std::uint64_t, std::optional<Drop>>> answers_;
  unsigned attachments_ = 0;
  std::map<Gid, AddressHandle> latest_handle_;
  std::uint64_t handles_made_ = 0;
};

class Subnet {
 public:
  struct Group {
    Lid mlid{};
    std::map<Gid, std::uint8_t> members;
  };

  explicit Subnet(PKey key = kDefaultPKey);
  // Ends the program if a host keeps a handle after its detach.
  ~Subnet();

  // It is up on return. `beside` shares that node's port, and `process` a registry.
  Host& add_host(std::initializer_list<std::string_view> prefixes = {}, Config config = {},
                 const Node* beside = nullptr, Registry* process = nullptr);
  LinuxPeer& add_linux(std::initializer_list<std::string_view> addresses = {});
  void set_lid(Node& node, Lid lid);
  // Forgets every membership. Linux peers join again at once, and groups get other MLIDs.
  void restart_sm();

  void run(Duration duration = 200ms);
  void later(Duration delay, std::function<void()> event);
  void carry(WirePacket packet);
  Result<Lid, Failure> add_member(const Gid& mgid, const Gid& port, JoinState state);
  void remove_member(const Gid& mgid, const Gid& port, JoinState state);

  const PKey pkey;
  Instant now{1h};
  bool sa_up = true;
  Duration sa_delay = 1ms;
  std::map<Gid, Duration> slow_paths;
  std::map<Gid, Mtu> path_mtus;
  Mtu group_mtu = Mtu::k2048;
  std::size_t max_groups = 1024;
  bool fold_solicited_groups = false;
  std::map<Gid, Lid> ports;
  std::map<Gid, Group> groups;

 private:
  void place(Node& node, const Node* beside);

  std::multimap<Instant, std::function<void()>> events_;
  std::vector<Host*> hosts_;
  std::vector<std::unique_ptr<Node>> nodes_;
  std::uint16_t next_mlid_ = 0xc001;
};

inline Mac mac_of(std::string_view ipv4) { return Mac{0x0600'0000'0000U | ip(ipv4).low32()}; }
inline Mac destination_of(const Bytes& frame) { return load_mac(&frame.at(0)); }
inline Mac source_of(const Bytes& frame) { return load_mac(&frame.at(6)); }

// What testpmd's l2fwd-like modes put in the destination.
inline constexpr Mac kAnyMac{0x0200'0000'0000};
inline constexpr Mac kStation{0x5254'0000'0001};
inline constexpr Mac kOtherStation{0x5254'0000'0002};

}  // namespace ibpmd::ipoib::test
