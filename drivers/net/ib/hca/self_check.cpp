#include "hca/self_check.hpp"

#include <numeric>
#include <thread>

#include "hca/endpoint.hpp"
#include "hca/mlx5_rings.hpp"
#include "ibpmd/base/stopwatch.hpp"

namespace ibpmd::driver::hca {
namespace {

using namespace std::chrono_literals;

struct Shape {
  std::string_view name;
  unsigned sges;  // 0 for inline.
  bool with_grh;
};

constexpr std::array<Shape, 5> kShapes{{{"inline", 0, false},
                                        {"one pointer", 1, false},
                                        {"two pointers", 2, false},
                                        {"three pointers", 3, false},
                                        {"a GRH", 1, true}}};

// Small, so that the datagrams go round every ring, the CQs included.
constexpr std::uint32_t kCheckEntries = 8;
constexpr unsigned kRounds = 2 * kCheckEntries + 1;
constexpr std::uint32_t kSgeLength = 70;
// The payloads are at the start of the send queue's buffer, and the receive buffers after them.
constexpr std::uint32_t kArea = 512;
// Each receive is split here, as the scratch buffer and scattered receive split them.
constexpr std::uint32_t kFirstPart = 128;
constexpr IpoibHeader kHeader = ipoib_header(kExperimentalEtherType);
constexpr Duration kPatience = 1500ms;

class SelfCheck {
 public:
  SelfCheck(const Device& device, const PortStatus& status, std::uint16_t pkey_index,
            bool compact_av)
      : endpoint_{device,
                  {Access::kDirect, pkey_index, kCheckEntries, kCheckEntries, 2,
                   kArea * (1 + kCheckEntries), nullptr, true}},
        queue_{endpoint_.send_queue()},
        lid_{status.lid},
        always_grh_{device.identity().requires_grh},
        addresses_{compact_av},
        sends_{queue_, addresses_, fault_},
        receives_{endpoint_.receive_queue(),
                  std::array{Sge{nullptr, kFirstPart, queue_.lkey},
                             Sge{nullptr, kArea - kFirstPart, queue_.lkey}},
                  fault_} {
    for (const bool with_grh : {false, true}) {
      handles_[with_grh] = device.make_address({.dgid = status.gid, .dlid = lid_}, with_grh);
      addresses_.set(with_grh, view_of(device, handles_[with_grh]));
    }
    std::iota(queue_.buffer.begin(), queue_.buffer.begin() + kArea, std::uint8_t{1});
    const auto batch = receives_.vacant(kCheckEntries);
    for (unsigned entry = 0; entry < batch.size; ++entry) {
      batch.set_address(entry, 0, receive_area(entry));
      batch.set_address(entry, 1, receive_area(entry) + kFirstPart);
    }
    receives_.post(batch);
  }

  std::optional<std::string> run() {
    for (unsigned round = 0; round < kRounds; ++round) {
      for (const Shape& shape : kShapes) write([&](auto& run) { post(run, shape, round); });
      if (round % 2 == 1) write([](auto& run) { run.post_nop(); });
      sends_.commit(true);
      for (const Shape& shape : kShapes) {
        if (const auto problem = receive(shape, round)) {
          return fmt::format("a datagram with {} {}", shape.name, *problem);
        }
      }
      if (!await([&] { return sends_.completed() == sends_.written(); })) {
        return "a send " + silence();
      }
    }
    return std::nullopt;
  }

  // After run(), on a link whose MTU is above kArea. Whether a datagram arrives behind one that is
  // too long, which may be dropped or complete in error.
  bool survives_overlong() {
    const Sge overlong{queue_.buffer.data(), kArea, queue_.lkey};
    write([&](auto& run) {
      run.template post<Simd::kPortable>(addresses_.route(0, queue_.qpn), kHeader, {&overlong, 1});
    });
    write([&](auto& run) { post(run, kShapes[1], 0); });
    sends_.commit(true);
    auto batch = receives_.vacant(0);
    if (!await([&] { return (batch = receives_.completed(1)).size == 1; })) return false;
    if (batch.completions.one(0).length == kOverlong) {
      ++received_;
      receives_.repost(batch);
    }
    return !receive(kShapes[1], 0);
  }

 private:
  template <class Post>
  void write(const Post& post_one) {
    Mlx5SendRing::Run run = sends_.begin_run();
    post_one(run);
    sends_.end_run(run, 1);
  }

  [[nodiscard]] std::uint8_t* receive_area(unsigned entry) const {
    return &queue_.buffer[kArea * (1 + entry % kCheckEntries)];
  }

  // Each round has other bytes, so that a stale buffer does not pass.
  [[nodiscard]] ByteView payload_of(const Shape& shape, unsigned round) const {
    return queue_.buffer.subspan(kInlineLeadIn + round, shape.sges == 0 ? kMaxInlinePayload - round
                                                                        : shape.sges * kSgeLength);
  }

  void post(Mlx5SendRing::Run& run, const Shape& shape, unsigned round) const {
    const ipoib::Route route = addresses_.route(shape.with_grh, queue_.qpn);
    const ByteView payload = payload_of(shape, round);
    if (shape.sges == 0) {
      return run.post_inline<Simd::kPortable>(route, kHeader, payload.data(), payload.size());
    }
    std::array<Sge, kMaxSendSges> sges;
    for (unsigned index = 0; index < shape.sges; ++index) {
      sges[index] = {&payload[index * kSgeLength], kSgeLength, queue_.lkey};
    }
    run.post<Simd::kPortable>(route, kHeader, std::span{sges}.first(shape.sges));
  }

  std::optional<std::string> receive(const Shape& shape, unsigned round) {
    auto batch = receives_.vacant(0);
    if (!await([&] { return (batch = receives_.completed(1)).size == 1; })) return silence();
    const Completion completion = batch.completions.one(0);
    const std::uint8_t* datagram = receive_area(received_++) + kGrhSize;
    const ByteView payload = payload_of(shape, round);
    if (completion.length != kGrhSize + kIpoibHeaderSize + payload.size()) {
      return "arrived with another length";
    }
    if (completion.slid != lid_ || completion.source != queue_.qpn ||
        completion.has_grh != (shape.with_grh || always_grh_)) {
      return "arrived with another sender";
    }
    if (load_be<std::uint32_t>(datagram) != std::uint32_t{kExperimentalEtherType} << 16 ||
        !std::equal(payload.begin(), payload.end(), datagram + kIpoibHeaderSize)) {
      return "arrived with other bytes";
    }
    receives_.repost(batch);
    return std::nullopt;
  }

  template <class Condition>
  bool await(const Condition& condition) {
    for (Stopwatch waited;;) {
      const bool expired = waited.read(Clock::now()) > kPatience;
      if (condition()) return true;
      (void)sends_.completed();  // A failed send shows only there.
      if (expired || fault_.get().kind != CompletionFault::Kind::kNone) return false;
      std::this_thread::sleep_for(20us);
    }
  }

  [[nodiscard]] std::string silence() const {
    const CompletionFault::Value fault = fault_.get();
    return fault.kind == CompletionFault::Kind::kNone
               ? "did not complete"
               : fmt::format("failed with syndrome {:#x}", fault.code);
  }

  std::array<AddressHandle, 2> handles_;  // Without and with a GRH.
  Endpoint endpoint_;
  const QueueView& queue_;
  Lid lid_;
  bool always_grh_;
  Addresses addresses_;
  CompletionFault fault_;
  Mlx5SendRing sends_;
  Mlx5ReceiveRing receives_;
  unsigned received_ = 0;
};

// A limited member cannot talk to itself. Any partition will do for a check.
std::optional<std::uint16_t> loopback_pkey_index(const PortStatus& status) {
  const auto full = std::ranges::find_if(
      status.pkeys, [](PKey key) { return is_full_member(key) && partition_of(key) != 0; });
  if (full == status.pkeys.end()) return std::nullopt;
  return full - status.pkeys.begin();
}

constexpr const char* kCannotLoopBack =
    "the port is a full member of no partition, so it cannot send to itself";

// Through verbs, so that it serves both paths. What relaxed ordering could break is that a
// datagram's bytes are in memory by the time its completion is, so they are compared at once.
class OrderingCheck {
 public:
  OrderingCheck(const Device& device, const PortStatus& status, std::uint16_t pkey_index)
      : self_{device.make_address({.dgid = status.gid, .dlid = status.lid}, false)},
        endpoint_{device,
                  {.pkey_index = pkey_index,
                   .send_entries = kCheckEntries,
                   .receive_entries = kCheckEntries,
                   .copy_bytes = 2 * kArea}} {}

  std::optional<std::string> run() {
    const auto sent = endpoint_.send_queue().buffer.first(kLength);
    const auto arrived = endpoint_.send_queue().buffer.subspan(kArea, kGrhSize + kLength);
    for (unsigned round = 0; round < kRounds; ++round) {
      std::iota(sent.begin(), sent.end(), static_cast<std::uint8_t>(round));
      post(sent, arrived);
      if (!completes(endpoint_.receive_queue().cq)) return "a datagram did not arrive";
      if (!std::ranges::equal(sent, arrived.subspan(kGrhSize))) {
        return "a completion came before its datagram's bytes";
      }
      if (!completes(endpoint_.send_queue().cq)) return "a send did not complete";
    }
    return std::nullopt;
  }

 private:
  static constexpr std::size_t kLength = 256;  // The smallest MTU.

  void post(ByteView sent, ByteView arrived) const {
    const QueueView& queue = endpoint_.send_queue();
    const auto sge_of = [&](ByteView bytes) {
      return ibv_sge{reinterpret_cast<std::uintptr_t>(bytes.data()),
                     static_cast<std::uint32_t>(bytes.size()), queue.lkey};
    };
    ibv_sge target = sge_of(arrived);
    ibv_recv_wr receive{0, nullptr, &target, 1};
    ibv_recv_wr* refused_receive = nullptr;
    done(ibv_post_recv(queue.qp, &receive, &refused_receive), "post a receive");
    ibv_sge source = sge_of(sent);
    ibv_send_wr send{};
    send.sg_list = &source;
    send.num_sge = 1;
    send.opcode = IBV_WR_SEND;
    send.send_flags = IBV_SEND_SIGNALED;
    send.wr.ud = {self_.get(), raw(queue.qpn), 0};
    ibv_send_wr* refused_send = nullptr;
    done(ibv_post_send(queue.qp, &send, &refused_send), "post a send");
  }

  // It spins at first, so as to look at the bytes as soon as a burst could.
  static bool completes(ibv_cq* queue) {
    Stopwatch stopwatch;
    for (ibv_wc completion{};;) {
      const Duration waited = stopwatch.read(Clock::now());
      const int polled = ibv_poll_cq(queue, 1, &completion);
      if (polled != 0) return polled > 0 && completion.status == IBV_WC_SUCCESS;
      if (waited > kPatience) return false;
      if (waited > 20us) std::this_thread::sleep_for(20us);
    }
  }

  AddressHandle self_;
  Endpoint endpoint_;
};

}  // namespace

std::optional<std::string> check_relaxed_ordering(const Device& device, const PortStatus& status) {
  const auto pkey_index = loopback_pkey_index(status);
  if (!pkey_index) return kCannotLoopBack;
  try {
    return OrderingCheck{device, status, *pkey_index}.run();
  } catch (const OrderingRefused&) {
    return "the adapter refuses it";
  }
}

std::optional<std::string> check_direct_path(const Device& device, const PortStatus& status,
                                             DirectOptions& options) {
  const auto pkey_index = loopback_pkey_index(status);
  if (!pkey_index) return kCannotLoopBack;
  try {
    for (;; options.compact_av = false) {
      SelfCheck check{device, status, *pkey_index, options.compact_av};
      if (auto problem = check.run()) {
        if (options.compact_av) continue;
        return problem;
      }
      options.overlong_is_harmless = options.overlong_is_harmless &&
                                     bytes_in(status.active_mtu) > kArea &&
                                     check.survives_overlong();
      return std::nullopt;
    }
  } catch (const Failure& failure) {
    if (failure.code() != ENOTSUP) throw;  // Rings of another shape are nothing to the verbs path.
    return failure.what();
  }
}

}  // namespace ibpmd::driver::hca
