// The kernel's side of one open uverbs device: it answers the commands and owns what they create.
#pragma once

#include <functional>

#include "ibpmd/sim/adapter/adapter.hpp"
#include "ibpmd/sim/adapter/command.hpp"

namespace ibpmd::sim {

class VerbsContext {
 public:
  // Event queues get descriptors of their own, which outlive this one's.
  struct EventFiles {
    std::function<int(const std::shared_ptr<EventQueue>&)> open;
    std::function<std::shared_ptr<EventQueue>(int fd)> find;
  };

  VerbsContext(Adapter& adapter, const protocol::NodeInfo& device, EventFiles event_files);
  VerbsContext(const VerbsContext&) = delete;
  ~VerbsContext();

  // Throws Errno for a command that the kernel refuses before it reaches the adapter.
  [[nodiscard]] protocol::CommandKind classify(const Command& command) const;
  [[nodiscard]] bool removed() const { return removed_; }
  void execute(const Command& command);
  void* map(void* address, size_t length, int protection, int flags, off_t offset);
  [[nodiscard]] std::optional<int> doorbell_memory() const {
    return provider_ ? std::optional(provider_->doorbell_memory().get()) : std::nullopt;
  }

  [[nodiscard]] protocol::AdapterCall call() const { return {device_.device, device_.incarnation}; }
  [[nodiscard]] Tallies& tallies() const { return *ports_.front().tallies; }

  void take(const protocol::Notice& notice);
  void lose_device();
  void note_unmapped(ByteView memory);
  void notify_channels() {
    if (provider_) provider_->show_clock();
    if (!channels_.empty())
      for (auto& [handle, cq] : cqs_) cq.notify();
  }

 private:
  struct Handler {
    void (VerbsContext::*run)(const Command&);
    protocol::CommandKind kind;
  };

  struct Registration {
    explicit Registration(Tallies& tallies) : holding(tallies, Tally::mrs) {}
    Holding holding;
    uint32_t pd = 0;
  };

  using Attachment = std::pair<QueuePair*, Adapter::Group>;

  static const Handler& handler(const Command& command);
  void get_context(const Command& command);
  void query_device(const Command& command);
  void query_port(const Command& command);
  void alloc_pd(const Command& command);
  void dealloc_pd(const Command& command);
  void reg_mr(const Command& command);
  void dereg_mr(const Command& command);
  void create_channel(const Command& command);
  void create_cq(const Command& command);
  void destroy_cq(const Command& command);
  void create_qp(const Command& command);
  void modify_qp(const Command& command);
  void query_qp(const Command& command);
  void destroy_qp(const Command& command);
  void attach_mcast(const Command& command);
  void detach_mcast(const Command& command);

  [[nodiscard]] protocol::AdapterCall call_about(const Adapter::Group& group) const;
  void detach(Attachment attachment);
  void erase_qp(Qpn qpn);
  void destroy_objects();
  void release_remains(const Command& command);

  Adapter& adapter_;
  const protocol::NodeInfo device_;
  std::span<LocalPort> ports_;
  EventFiles event_files_;
  std::optional<Holding> holding_;
  bool removed_ = false;
  bool told_of_failure_ = false;
  // The handles that outlive the device, by the command that destroys each, with its events read.
  std::map<std::pair<uint32_t, uint32_t>, ib_uverbs_destroy_cq_resp> remains_;
  std::unique_ptr<Provider> provider_;
  std::shared_ptr<EventQueue> async_events_;
  std::vector<std::weak_ptr<EventQueue>> channels_;

  std::map<uint32_t, Holding> pds_;
  std::map<uint32_t, Registration> mrs_;  // By key.
  std::map<uint32_t, CompletionQueue> cqs_;
  std::map<Qpn, QueuePair> qps_;
  std::map<Attachment, Holding> attachments_;
};

}  // namespace ibpmd::sim
