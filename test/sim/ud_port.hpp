// A UD queue pair made with plain verbs. Failures throw.
#pragma once

#include <infiniband/verbs.h>

#include <optional>
#include <string>
#include <vector>

namespace ibpmd::sim::test {

inline constexpr uint32_t kQKey = 0x0b1b, kGrh = 40, kSlot = 4096 + kGrh;

// Where stream() puts its number. tshark takes what comes before it for an EtherType.
inline constexpr size_t kNumberOffset = 4;

struct UdOptions {
  unsigned device = 0;
  uint8_t port = 1;
  uint16_t pkey_index = 0;
  unsigned depth = 64;
  uint32_t slot = kSlot;  // The size of each buffer.
  unsigned cq_depth = 0;  // Twice the depth unless given.
};

struct Destination {
  uint16_t lid;
  uint32_t qpn;
  std::optional<ibv_gid> gid{};
  uint32_t qkey = kQKey;
};

class UdPort {
 public:
  explicit UdPort(const UdOptions& options = {});
  UdPort(const UdPort&) = delete;
  ~UdPort();

  [[nodiscard]] ibv_port_attr port() const;
  [[nodiscard]] Destination address() const { return {port().lid, qp->qp_num}; }
  [[nodiscard]] ibv_qp_state state() const;

  // Receive buffers are taken in turn, and a completion's wr_id is the buffer's address.
  void post_receives(unsigned count, std::optional<uint32_t> size = {});
  void aim(const Destination& to);
  void send(std::string_view payload, unsigned flags = IBV_SEND_SIGNALED);
  void send(ibv_sge segment, unsigned flags = IBV_SEND_SIGNALED);
  // Sends `count` numbered datagrams, as fast as the send queue takes them.
  void stream(unsigned count, uint32_t size = 64);

  static std::vector<ibv_wc> poll(ibv_cq* cq);
  static std::string payload(const ibv_wc& completion);
  // The events that wait, acknowledged.
  std::vector<ibv_event_type> events() const;

  ibv_context* context = nullptr;
  ibv_pd* pd = nullptr;
  ibv_mr* mr = nullptr;
  ibv_cq* send_cq = nullptr;
  ibv_cq* receive_cq = nullptr;
  ibv_qp* qp = nullptr;

 private:
  UdOptions options_;
  std::vector<char> memory_;
  std::vector<ibv_ah*> handles_;
  Destination to_{};
  size_t receives_ = 0, sends_ = 0;
};

}  // namespace ibpmd::sim::test
