// An open /dev/infiniband/umadN: the kernel's ABI version 5.
#pragma once

#include "ibpmd/sim/kernel/mad_layer.hpp"

struct ib_user_mad_hdr;

namespace ibpmd::sim {

class UmadFile {
 public:
  struct Limits {
    bool has_qp0;
    bool has_qp1;
    bool grh_required;
  };

  // `enqueue` gets what one read() returns.
  UmadFile(MadLayer& layer, const Port& port, Limits limits, std::function<void(ByteView)> enqueue)
      : layer_(layer), port_(port), limits_(limits), enqueue_(std::move(enqueue)) {}
  UmadFile(const UmadFile&) = delete;
  ~UmadFile();

  // These return what the system call would, or a negative errno.
  int write(ByteView bytes);
  int ioctl(uint32_t request, ByteSpan argument);

 private:
  [[nodiscard]] size_t header_size() const;
  void enqueue_mad(const ib_user_mad_hdr& header, ByteView mad);
  void on_receive(uint32_t id, const Address& from, ByteView mad);
  int register_v1(ByteSpan argument);
  int register_v2(ByteSpan argument);
  int add_agent(const Registration& registration, ByteSpan argument);
  int remove_agent(uint32_t id);
  [[nodiscard]] MadAgent* agent(uint32_t id) const {
    return id < agents_.size() ? agents_[id] : nullptr;
  }

  MadLayer& layer_;
  const Port& port_;
  Limits limits_;
  std::function<void(ByteView)> enqueue_;
  std::array<MadAgent*, 32> agents_{};
  bool has_pkey_index_ = false;
  bool layout_fixed_ = false;  // By the first registration.
};

}  // namespace ibpmd::sim
