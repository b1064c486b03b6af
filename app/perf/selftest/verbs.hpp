// Just enough of libibverbs for experiments. Whatever the adapter refuses is thrown.
#pragma once

#include <infiniband/verbs.h>

#include <memory>

#include "perf/selftest/checks.hpp"

namespace ibpmd::perf {

template <auto Destroy>
struct Destroyer {
  void operator()(auto* object) const { Destroy(object); }
};
template <class T, auto Destroy>
using Owned = std::unique_ptr<T, Destroyer<Destroy>>;
using Context = Owned<ibv_context, ibv_close_device>;

[[nodiscard]] app::Words device_names();
// Null, with errno set, on failure.
[[nodiscard]] Context open_device(const std::string& name);

// One datagram queue pair that sends to itself, and one buffer for each direction.
class Loopback {
 public:
  static constexpr std::uint8_t kUntouched = 0xa5;
  static constexpr std::uint8_t kSent = 0x5a;

  explicit Loopback(const Adapter& adapter, std::uint32_t create_flags = 0);
  ~Loopback();

  // With `discard_rest`, a null memory region takes what does not fit.
  void post_receive(std::uint32_t length, bool discard_rest = false);

  // These return the send's status. To a group, the queue pair is attached first.
  ibv_wc_status send_to_self(std::uint32_t length, bool with_grh, bool bad_key = false);
  ibv_wc_status send_to_group(const mad::McMemberRecord& group, std::uint32_t length);

  // Nothing if no datagram completes in time.
  [[nodiscard]] std::optional<ibv_wc> receive(Duration patience = std::chrono::seconds{2}) const;
  [[nodiscard]] std::string state() const;
  [[nodiscard]] ByteView received() const { return ByteView{memory_}.first(kBufferSize); }

  // The names of the device's events since the last call.
  [[nodiscard]] app::Words take_events() const;
  // Destroys everything but the buffers.
  void close();

 private:
  static constexpr std::size_t kBufferSize = 4096;

  ibv_wc_status send(ibv_ah_attr address, Qpn qpn, std::uint32_t length, std::uint32_t key);

  const Adapter& adapter_;
  Bytes memory_;
  std::optional<mad::McMemberRecord> attached_;
  Context context_;
  Owned<ibv_pd, ibv_dealloc_pd> domain_;
  Owned<ibv_mr, ibv_dereg_mr> region_, null_region_;
  Owned<ibv_cq, ibv_destroy_cq> sends_, receives_;
  Owned<ibv_qp, ibv_destroy_qp> queue_pair_;
};

}  // namespace ibpmd::perf
