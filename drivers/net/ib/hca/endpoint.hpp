// One UD queue pair, ready to use, with everything that only it needs. Every call here can block.
#pragma once

#include <map>

#include "hca/addresses.hpp"
#include "hca/device.hpp"

namespace ibpmd::driver::hca {

struct EndpointShape {
  Access access = Access::kVerbs;
  std::uint16_t pkey_index = 0;
  std::uint32_t send_entries = 0;  // Powers of two. 0 for a QP that does not go that way.
  std::uint32_t receive_entries = 0;
  std::uint32_t receive_sges = 1;
  std::uint32_t copy_bytes = 0;         // The size of the send queue's buffer.
  ibv_comp_channel* channel = nullptr;  // For the receive CQ's events.
  bool is_trial = false;
};

class Endpoint {
 public:
  Endpoint(const Device& device, const EndpointShape& shape);

  [[nodiscard]] const QueueView& send_queue() const noexcept { return send_; }
  [[nodiscard]] const QueueView& receive_queue() const noexcept { return receive_; }

  // Once nobody polls: ends reception, and returns how many datagrams nobody has read.
  [[nodiscard]] std::uint32_t stop_receiving() noexcept;

  void set_qkey(QKey qkey);
  // Replaces the attachment that the group had under another MLID.
  void attach(const Gid& group, Lid mlid);
  void detach(const Gid& group) noexcept { attachments_.erase(group); }

 private:
  class Attachment {
   public:
    Attachment(ibv_qp* qp, const Gid& group, Lid mlid);
    Attachment(const Attachment&) = delete;
    ~Attachment();
    [[nodiscard]] Lid mlid() const noexcept { return mlid_; }

   private:
    ibv_qp* qp_;
    ibv_gid group_;
    Lid mlid_;
  };

  void make_buffers(const Device& device, const EndpointShape& shape);
  void make_thread_domain(const Device& device, Access access);
  void map_rings(const EndpointShape& shape);
  void make_queue_pair(const Device& device, const EndpointShape& shape);
  void make_ready(std::uint8_t port, std::uint16_t pkey_index);

  // In the order in which they depend on each other, so that they die in the reverse.
  MemoryRegion region_;
  ProtectionDomain ring_domain_;  // For the direct path.
  ThreadDomain thread_domain_;
  ProtectionDomain parent_domain_;
  CompletionQueue send_completions_;
  CompletionQueue receive_completions_;
  QueuePair queue_pair_;
  std::map<Gid, Attachment> attachments_;

  QueueView send_;
  QueueView receive_;
};

// Whether a QP is the self-check's, which makes some fail on purpose.
[[nodiscard]] inline bool is_trial(const ibv_qp* qp) noexcept { return qp->qp_context != nullptr; }

[[nodiscard]] AddressView view_of(const Device& device, const AddressHandle& handle);

}  // namespace ibpmd::driver::hca
