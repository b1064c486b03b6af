// /dev/infiniband/umadN and issmN. The daemon is their kernel, and poll() needs no help.
#include <fcntl.h>
#include <poll.h>
#include <rdma/ib_user_mad.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <unordered_set>

#include "ibpmd/sim/common/mad.hpp"
#include "ibpmd/sim/preload/files.hpp"
#include "ibpmd/sim/preload/host.hpp"

namespace ibpmd::sim {
namespace {

using protocol::Op;

class UmadNode : public File {
 public:
  // Returns the descriptor for the application.
  Fd open(Op kind, uint32_t number, int flags) {
    Client::Answer answer = daemon_.call(kind, number);
    while (answer.result == -EAGAIN && kind == Op::kOpenIssm && !(flags & O_NONBLOCK)) {
      require(poll(nullptr, 0, 10) == 0, EINTR);  // issm has one holder at a time.
      answer = daemon_.call(kind, number);
    }
    require(answer.result >= 0, -answer.result);
    may_post_ = answer.result != 0;
    node_ = object_from<protocol::NodeInfo>(answer.body);
    counted_ = kind == Op::kOpenUmad;
    own_counts().umad_files += counted_;
    fcntl(answer.fds[0].get(), F_SETFL, flags & O_NONBLOCK);
    return std::move(answer.fds[0]);
  }

  size_t read(int fd, ByteSpan buffer) override {
    for (;; wait_until_readable(fd))
      if (const size_t size = try_read(fd, buffer)) return size;
  }

  size_t write(ByteView bytes) override {
    require_device();
    if (can_post(bytes))
      require(daemon_.post(Op::kPost, bytes), EIO);
    else
      daemon_.demand(Op::kWrite, 0, bytes);
    return bytes.size();
  }

  int ioctl(unsigned long request, void* argument) override {
    if (_IOC_TYPE(request) != IB_IOCTL_MAGIC) return File::ioctl(request, argument);
    const ByteSpan bytes(static_cast<uint8_t*>(argument), argument ? _IOC_SIZE(request) : 0);
    own_counts().commands += request != IB_USER_MAD_ENABLE_PKEY;
    const Client::Answer answer = call_adapter(daemon_, Op::kIoctl, request, bytes);
    std::copy_n(answer.body.begin(), std::min(answer.body.size(), bytes.size()), bytes.begin());
    require(answer.result >= 0, -answer.result);

    const std::lock_guard lock(mutex_);
    if (request == IB_USER_MAD_ENABLE_PKEY)
      has_new_header_ = true;
    else
      agents_[object_from<uint32_t>(bytes)] = {request != IB_USER_MAD_UNREGISTER_AGENT,
                                               asks_for_rmpp(request, bytes)};
    return answer.result;
  }

  void close() override {
    call_adapter(daemon_, Op::kClose, 0, {});
    own_counts().umad_files -= counted_;
  }

 private:
  struct Agent {
    bool registered = false;
    bool rmpp_only = false;
  };

  static constexpr size_t kFirstSegment = sizeof(ib_user_mad_hdr) + mad::kSize;
  static constexpr size_t kMaxRemembered = 1 << 16;

  void require_device() const {
    require(daemon_.board().port(node_.device).registered == node_.incarnation, EIO);
  }

  static bool asks_for_rmpp(unsigned long request, ByteView argument) {
    if (request == IB_USER_MAD_REGISTER_AGENT)
      return object_from<ib_user_mad_reg_req>(argument).rmpp_version != 0;
    return request == IB_USER_MAD_REGISTER_AGENT2 &&
           object_from<ib_user_mad_reg_req2>(argument).rmpp_version != 0;
  }

  static uint64_t transaction_of(ByteView message) {
    const ByteView mad = message.subspan(sizeof(ib_user_mad_hdr));
    return uint64_t{object_from<uint32_t>(message)} << 40 | get(mad, mad::kClass) << 32 |
           get(mad, mad::kTidLow);
  }

  // Waiting for the daemon would cost each request far more than the system call that it stands
  // for. So one that the kernel could not refuse is only posted.
  bool can_post(ByteView bytes) {
    const std::lock_guard lock(mutex_);
    if (!may_post_ || !has_new_header_ || bytes.size() < sizeof(ib_user_mad_hdr) + rmpp::kHeaderEnd)
      return false;
    const auto header = object_from<ib_user_mad_hdr>(bytes);
    const ByteView mad = bytes.subspan(sizeof header);
    if (mad::is_response(mad) || pending_.contains(transaction_of(bytes))) return false;
    if (header.timeout_ms != 0 || (rmpp::is_active(mad) && get(mad, rmpp::kType) == rmpp::kData))
      pending_.insert(transaction_of(bytes));
    may_post_ = pending_.size() < kMaxRemembered;
    return header.id < agents_.size() && agents_[header.id].registered &&
           (!agents_[header.id].rmpp_only || mad::has_rmpp(mad)) && !header.grh_present &&
           mad.size() == mad::kSize &&
           (get(mad, mad::kClass) != mad::kSubnetDirected ||
            mad::starts_at(mad, node_.port_number));
  }

  // Returns 0 if no MAD has come. One that does not fit stays queued.
  size_t try_read(int fd, ByteSpan buffer) {
    const NoCancellation whole_message;
    const std::lock_guard lock(mutex_);
    require_device();
    std::array<uint8_t, sizeof(uint32_t) + kFirstSegment> start{};
    const ssize_t seen = recv(fd, start.data(), start.size(), MSG_PEEK | MSG_DONTWAIT);
    if (seen < 0 && errno == EAGAIN) return 0;
    require(seen > 0, EIO);
    const size_t size = object_from<uint32_t>(start);
    if (static_cast<size_t>(seen) < sizeof(uint32_t) + std::min(size, kFirstSegment)) return 0;
    if (size > buffer.size()) {
      // A reassembled message shows its first segment, whose header has the size that is needed.
      require(buffer.size() >= kFirstSegment, EINVAL);
      std::copy(start.begin() + sizeof(uint32_t), start.end(), buffer.begin());
      throw Errno{ENOSPC};
    }
    Bytes message(sizeof(uint32_t) + size);
    for (ByteSpan rest = message; !rest.empty();) {
      const ssize_t count = recv(fd, rest.data(), rest.size(), 0);
      require(count > 0 || (count < 0 && (errno == EAGAIN || errno == EINTR)), EIO);
      if (pollfd readable{fd, POLLIN, 0}; count < 0) poll(&readable, 1, -1);
      rest = rest.subspan(std::max<ssize_t>(count, 0));
    }
    std::copy(message.begin() + sizeof(uint32_t), message.end(), buffer.begin());
    if (has_new_header_ && (object_from<ib_user_mad_hdr>(buffer).status != 0 ||
                            mad::is_response(buffer.subspan(sizeof(ib_user_mad_hdr)))))
      pending_.erase(transaction_of(buffer));
    return size;
  }

  HostClient daemon_;
  protocol::NodeInfo node_{};
  bool counted_ = false;
  std::mutex mutex_;
  bool may_post_ = false;
  bool has_new_header_ = false;
  std::array<Agent, 32> agents_{};
  std::unordered_set<uint64_t> pending_;  // Requests that a new one might duplicate.
};

int open_node(Op kind, uint32_t number, int flags) {
  auto node = std::make_shared<UmadNode>();
  Fd fd = node->open(kind, number, flags);
  return install_file(std::move(fd), std::move(node));
}

}  // namespace

int open_umad(uint32_t number, int flags) {
  ++own_counts().commands;
  return open_node(Op::kOpenUmad, number, flags);
}

int open_issm(uint32_t number, int flags) { return open_node(Op::kOpenIssm, number, flags); }

}  // namespace ibpmd::sim
