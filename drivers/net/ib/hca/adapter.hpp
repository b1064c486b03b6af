// Everything that a port has on its adapter. It belongs to the command thread, and every call here
// can block without limit. Other threads get plain pointers, valid until they ask for their end.
#pragma once

#include <list>

#include "hca/endpoint.hpp"
#include "hca/self_check.hpp"
#include "ibpmd/mad/umad.hpp"
#include "memory/regions.hpp"

namespace ibpmd::driver::hca {

struct OpenPort {
  Identity identity;
  PortStatus status;
  ibv_context* context;
  mad::UmadPort* mad;
};

struct PortReading {
  PortStatus status;
  std::optional<std::uint32_t> out_of_buffer;
};

struct ReceivePlan {
  std::uint32_t entries = 0;
  std::uint32_t mbufs = 0;  // In each WQE.
  bool holds_any_datagram = false;
};

struct QueuePlan {
  std::optional<PKey> pkey;
  std::optional<Access> access;          // Nothing for the best that works.
  std::optional<bool> relaxed_ordering;  // Likewise.
  bool check_direct_path = true;  // And relaxed ordering. If not, the last choice of that stands.
  bool single_qp = false;
  bool may_compact_av = true;
  bool may_omit_scratch = true;
  std::vector<ReceivePlan> receive;
  std::vector<std::uint32_t> send_entries;
  std::vector<Extent> receive_memory;
};

struct BuiltQueues {
  PortReading port;
  // What the QPs were made for. Nothing while the port is not active in the partition: they then
  // only prove that QPs can be had, and have to be made again.
  std::optional<PKeyEntry> pkey;
  Access access = Access::kVerbs;
  std::string why_not_direct;
  std::string why_not_relaxed;
  bool compact_av = false;
  std::vector<QueueView> receive;  // Their `buffer` is empty if their WQEs need no scratch SGE.
  ibv_comp_channel* channel = nullptr;  // Non-blocking, for the events of their CQs.
  std::vector<QueueView> send;
  std::optional<QueueView> service;  // Nothing with single_qp.
  std::vector<Region> receive_regions;
  int device_fd = -1;  // For secondary processes to map doorbell pages from.
};

class Adapter {
 public:
  // These two leave nothing behind if they throw. Once a port has been open, open() finds that one
  // again, under whatever name, and ignores `choice`.
  [[nodiscard]] OpenPort open(const PortChoice& choice, bool wants_reports);
  [[nodiscard]] BuiltQueues build_queues(const QueuePlan& plan);

  struct Teardown {
    // False if the adapter may reach the buffers until close_device(), because it is suspect or has
    // refused to let go of something.
    bool released = false;
    std::uint64_t unread = 0;  // Datagrams that arrived after the last poll.
  };
  [[nodiscard]] Teardown destroy_queues(bool suspect) noexcept;
  void close_device() noexcept;
  // Apart, because this can hang on a slow peer when the adapter itself is well.
  void close_mad() noexcept { mad_.reset(); }

  [[nodiscard]] PortReading query(bool with_pkeys);
  [[nodiscard]] std::optional<std::uint32_t> out_of_buffer() const;

  // These need the queues.
  [[nodiscard]] AddressView add_address(std::uint32_t index, const Path& path, bool with_grh);
  void remove_address(std::uint32_t index);
  [[nodiscard]] std::uint32_t add_region(std::uint32_t slot, const Extent& extent);
  void remove_region(std::uint32_t slot);
  void set_qkey(QKey qkey);
  void attach(const Gid& group, Lid mlid);
  void detach(const Gid& group);

 private:
  struct Queues {
    std::vector<MemoryRegion> receive_regions;
    std::map<std::uint32_t, MemoryRegion> send_regions;
    std::vector<AddressHandle> addresses;
    CompletionChannel channel;
    std::list<Endpoint> endpoints;  // The first attaches to groups.
  };

  // What a reset does not change.
  struct Guids {
    Guid node;
    Guid port;
  };

  [[nodiscard]] Device find_again() const;
  [[nodiscard]] bool answers() noexcept;
  [[nodiscard]] Device& device();
  [[nodiscard]] Queues& queues();
  void choose_ordering(const QueuePlan& plan, BuiltQueues& built);
  void choose_access(const QueuePlan& plan, BuiltQueues& built);

  std::optional<Guids> guids_;
  bool relaxed_ordering_ = false;
  DirectOptions direct_options_;  // As the last self-check found.
  // They die in the reverse order, also when the port has long been closed.
  std::unique_ptr<mad::UmadPort> mad_;
  std::optional<Device> device_;
  std::unique_ptr<Queues> queues_;
};

}  // namespace ibpmd::driver::hca
