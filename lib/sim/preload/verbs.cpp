// /dev/infiniband/uverbsN, and the event descriptors that its commands make.
#include <fcntl.h>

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
    require(refusal == 0, refusal);
    context_->execute(command);
    if (command.id() == IB_USER_VERBS_CMD_MODIFY_QP) device_.wake();
    return bytes.size();
  }

  void* map(void* address, size_t length, int protection, int flags, off_t offset) override {
    require(!is_inherited(), EACCES);
    const DeviceThread::Access adapter(device_);
    return context_->map(address, length, protection, flags, offset);
  }

  void close() override { admit(protocol::CommandKind::kClose); }

 private:
  int admit(protocol::CommandKind kind) {
    return call_adapter(device_.daemon(), protocol::Op::kAdmit, raw(kind),
                        bytes_of(context_->call()))
        .result;
  }

  DeviceThread& device_;
  VerbsContext* context_;
};

}  // namespace

int open_verbs(uint32_t number) {
  Fd character_device(open("/dev/null", O_RDWR | O_CLOEXEC));
  require(bool{character_device}, EMFILE);
  return install_file(std::move(character_device), std::make_shared<VerbsFile>(number));
}

}  // namespace ibpmd::sim
