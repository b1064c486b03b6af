// /dev/infiniband/uverbsN, and the event descriptors that its commands make.
#include <fcntl.h>
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/ib_user_ioctl_verbs.h>
#include <rdma/rdma_user_ioctl_cmds.h>

#include "ibpmd/sim/adapter/verbs_context.hpp"
#include "ibpmd/sim/preload/device_thread.hpp"
#include "ibpmd/sim/preload/files.hpp"
#include "ibpmd/sim/preload/host.hpp"

namespace ibpmd::sim {
namespace {

class EventFile : public File {
 public:
  EventFile(DeviceThread& device, std::shared_ptr<EventQueue> events)
      : queue(std::move(events)), device_(device) {}

  size_t read(int fd, ByteSpan buffer) override {
    require(!is_inherited(), EACCES);
    for (;; wait_until_readable(fd)) {
      const DeviceThread::Access adapter(device_);
      adapter->take_notices();
      if (const size_t size = queue->read(buffer)) return size;
    }
  }

  const std::shared_ptr<EventQueue> queue;

 private:
  DeviceThread& device_;
};

class VerbsFile : public File {
 public:
  explicit VerbsFile(uint32_t number) : device_(DeviceThread::get()) {
    const DeviceThread::Access adapter(device_);
    const auto node = object_from<protocol::NodeInfo>(
        device_.daemon().demand(protocol::Op::kOpenVerbs, number).body);
    const auto open_events = [&device = device_](const std::shared_ptr<EventQueue>& queue) {
      return install_file(queue->descriptor_for_user(), std::make_shared<EventFile>(device, queue));
    };
    const auto find_events = [](int fd) {
      const auto file = std::dynamic_pointer_cast<EventFile>(find_file(fd));
      return file ? file->queue : nullptr;
    };
    context_ = new VerbsContext(*adapter, node, {open_events, find_events});
    is_mlx5_ = node.hca == Hca::kMlx5;
    has_ioctls_ = node.relaxed_ordering != RelaxedOrdering::kIgnored;
  }

  // A forked child leaves its parent's context alone.
  ~VerbsFile() override {
    if (is_inherited()) return;
    const DeviceThread::Access adapter(device_);
    delete context_;
  }

  size_t write(ByteView bytes) override {
    const Command command(bytes);
    if (is_inherited()) {
      report_violation(context_->tallies(), "a forked child used its parent's device (command %u)",
                       command.id());
      throw Errno{EACCES};
    }
    const protocol::CommandKind kind = context_->classify(command);
    ++own_counts().commands;
    const int refusal = -admit(kind);
    const DeviceThread::Access adapter(device_);
    adapter->take_notices();  // So that whoever sees a failure can also read the event for it.
    require(refusal == 0 || context_->removed(), refusal);
    context_->execute(command);
    if (command.id() == IB_USER_VERBS_CMD_MODIFY_QP) device_.wake();
    return bytes.size();
  }

  // libibverbs passes IBV_ACCESS_RELAXED_ORDERING on only if it has made the context by ioctl. For
  // any other method it falls back to write().
  int ioctl(unsigned long request, void* argument) override {
    if (request != RDMA_VERBS_IOCTL || !has_ioctls_) return File::ioctl(request, argument);
    auto& call = *static_cast<ib_uverbs_ioctl_hdr*>(argument);
    if (call.object_id == UVERBS_OBJECT_DEVICE && call.method_id == UVERBS_METHOD_GET_CONTEXT) {
      get_context(call);
    } else {
      require(call.object_id == UVERBS_OBJECT_ASYNC_EVENT && async_fd_ >= 0, EPROTONOSUPPORT);
      attribute(call, UVERBS_ATTR_ASYNC_EVENT_ALLOC_FD_HANDLE).data_s64 =
          std::exchange(async_fd_, -1);
    }
    return 0;
  }

  void* map(void* address, size_t length, int protection, int flags, off_t offset) override {
    require(!is_inherited(), EACCES);
    const DeviceThread::Access adapter(device_);
    return context_->map(address, length, protection, flags, offset);
  }

  // With it that process can map the static doorbell pages, whose offsets are their own numbers.
  int descriptor_to_pass(int fd) override {
    const DeviceThread::Access adapter(device_);
    return context_->doorbell_memory().value_or(fd);
  }

  void close() override { admit(protocol::CommandKind::kClose); }

 private:
  static ib_uverbs_attr& attribute(ib_uverbs_ioctl_hdr& call, uint16_t id) {
    const std::span<ib_uverbs_attr> all(&call.attrs[0], call.num_attrs);
    const auto found = std::ranges::find(all, id, &ib_uverbs_attr::attr_id);
    require(found != all.end(), EPROTONOSUPPORT);
    return *found;
  }

  static ByteSpan pointed_at(const ib_uverbs_attr& pointer) {
    return {reinterpret_cast<uint8_t*>(pointer.data), pointer.len};
  }

  // Rewrites it as the classic command.
  void get_context(ib_uverbs_ioctl_hdr& call) {
    const ByteSpan driver_response = pointed_at(attribute(call, UVERBS_ATTR_UHW_OUT));
    const ByteView driver_request =
        is_mlx5_ ? pointed_at(attribute(call, UVERBS_ATTR_UHW_IN)) : ByteView{};
    Bytes response(sizeof(ib_uverbs_get_context_resp) + driver_response.size());
    const size_t size =
        sizeof(ib_uverbs_cmd_hdr) + sizeof(ib_uverbs_get_context) + driver_request.size();
    Bytes command = to_bytes(
        bytes_of(ib_uverbs_cmd_hdr{IB_USER_VERBS_CMD_GET_CONTEXT, static_cast<uint16_t>(size / 4),
                                   static_cast<uint16_t>(response.size() / 4)}));
    append(command, bytes_of(reinterpret_cast<uint64_t>(response.data())));
    append(command, driver_request);
    write(command);

    const auto core = object_from<ib_uverbs_get_context_resp>(response);
    std::copy(response.begin() + sizeof core, response.end(), driver_response.begin());
    store(pointed_at(attribute(call, UVERBS_ATTR_GET_CONTEXT_NUM_COMP_VECTORS)).data(),
          core.num_comp_vectors);
    store(pointed_at(attribute(call, UVERBS_ATTR_GET_CONTEXT_CORE_SUPPORT)).data(),
          uint64_t{IB_UVERBS_CORE_SUPPORT_OPTIONAL_MR_ACCESS});
    async_fd_ = static_cast<int>(core.async_fd);
  }

  int admit(protocol::CommandKind kind) {
    return call_adapter(device_.daemon(), protocol::Op::kAdmit, raw(kind),
                        bytes_of(context_->call()))
        .result;
  }

  DeviceThread& device_;
  VerbsContext* context_;
  bool has_ioctls_;
  bool is_mlx5_;
  int async_fd_ = -1;  // From the making of the context until the library asks for it.
};

}  // namespace

int open_verbs(uint32_t number) {
  Fd character_device(open("/dev/null", O_RDWR | O_CLOEXEC));
  require(bool{character_device}, EMFILE);
  return install_file(std::move(character_device), std::make_shared<VerbsFile>(number));
}

}  // namespace ibpmd::sim
