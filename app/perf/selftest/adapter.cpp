// What the sources leave open about an adapter, asked of the adapter itself.
#include "perf/selftest/verbs.hpp"

namespace ibpmd::perf {
namespace {

constexpr std::uint32_t kDatagramBytes = 200;
constexpr std::uint32_t kRoomy = kGrhSize + kDatagramBytes;
constexpr std::uint32_t kTooShort = kGrhSize + 64;

bool all_are(ByteView bytes, std::uint8_t value) {
  return std::ranges::all_of(bytes, [value](std::uint8_t byte) { return byte == value; });
}

std::string outcome_of(const std::optional<ibv_wc>& completion) {
  if (!completion) return "no completion";
  return fmt::format("a completion with '{}'", ibv_wc_status_str(completion->status));
}

ibv_wc loop_one_datagram(Loopback& loop, bool with_grh) {
  loop.post_receive(kRoomy);
  loop.send_to_self(kDatagramBytes, with_grh);
  const auto completion = loop.receive();
  if (!completion || completion->status != IBV_WC_SUCCESS) {
    app::fail("a datagram to ourselves gave {}", outcome_of(completion));
  }
  if (completion->byte_len != kRoomy ||
      !all_are(loop.received().subspan(kGrhSize, kDatagramBytes), Loopback::kSent)) {
    app::fail("the payload does not lie 40 bytes into the buffer, as the driver expects");
  }
  return *completion;
}

Finding check_without_grh(const Adapter& adapter) {
  if (adapter.needs_grh) return {kSkip, "this port needs a GRH on every packet"};
  Loopback loop{adapter};
  if ((loop_one_datagram(loop, false).wc_flags & IBV_WC_GRH) != 0) {
    return {kFail, "the completion claims a GRH that was not sent"};
  }
  return {kOk, all_are(loop.received().first(kGrhSize), Loopback::kUntouched)
                   ? "the first 40 bytes are left alone"
                   : "the first 40 bytes are overwritten"};
}

Finding check_with_grh(const Adapter& adapter) {
  Loopback loop{adapter};
  const bool flagged = (loop_one_datagram(loop, true).wc_flags & IBV_WC_GRH) != 0;
  if (flagged && load<Gid>(&loop.received()[offsetof(ibv_grh, dgid)]) == adapter.gid) {
    return {kOk, "the GRH is in the buffer, not in the completion"};
  }
  return {kFail, "the GRH is not in the buffer, where the driver reads a packet's group"};
}

Finding check_long_datagram(const Adapter& adapter, bool into_null_region) {
  Loopback loop{adapter};
  try {
    loop.post_receive(kTooShort, into_null_region);
  } catch (const std::exception& error) {
    if (!into_null_region) throw;
    return {kNote, error.what()};
  }
  loop.send_to_self(kDatagramBytes, false);
  const std::string outcome = outcome_of(loop.receive());
  if (!all_are(loop.received().subspan(kTooShort), Loopback::kUntouched)) {
    return {kFail, "the adapter wrote past the end of the buffer"};
  }
  return {kNote, fmt::format("{}; the QP is then in {}", outcome, loop.state())};
}

Finding check_failed_send(const Adapter& adapter) {
  Loopback loop{adapter};
  loop.post_receive(kRoomy);
  const ibv_wc_status status = loop.send_to_self(kDatagramBytes, false, /*bad_key=*/true);
  if (status == IBV_WC_SUCCESS) return {kFail, "a send with a wrong memory key succeeded"};
  const std::string receive = outcome_of(loop.receive(std::chrono::milliseconds{200}));
  return {kNote, fmt::format("a wrong key, on purpose, gives '{}'; the QP is then in {}, and its "
                             "posted receive gets {}",
                             ibv_wc_status_str(status), loop.state(), receive)};
}

bool hears_itself(const Adapter& adapter, const mad::McMemberRecord& group, std::uint32_t flags) {
  Loopback loop{adapter, flags};
  loop.post_receive(kRoomy);
  loop.send_to_group(group, kDatagramBytes);
  return loop.receive(std::chrono::milliseconds{300}).has_value();
}

}  // namespace

void check_adapter(const Adapter& adapter, Findings& findings) {
  findings.check("datagram without a GRH", [&] { return check_without_grh(adapter); });
  findings.check("datagram with a GRH", [&] { return check_with_grh(adapter); });
  findings.check("datagram longer than its buffer",
                 [&] { return check_long_datagram(adapter, false); });
  findings.check("null region behind a buffer", [&] { return check_long_datagram(adapter, true); });
  findings.check("failed send", [&] { return check_failed_send(adapter); });
}

void check_multicast_echo(const Adapter& adapter, const mad::McMemberRecord& group,
                          Findings& findings) {
  findings.check("multicast echo", [&]() -> Finding {
    const auto words = [&](std::uint32_t flags) {
      return hears_itself(adapter, group, flags) ? "hears itself" : "does not hear itself";
    };
    std::string detail = fmt::format("a QP {}; with BLOCK_SELF_MCAST_LB, ", words(0));
    try {
      detail += fmt::format("it {}", words(IBV_QP_CREATE_BLOCK_SELF_MCAST_LB));
    } catch (const std::exception& error) {
      detail += error.what();
    }
    return {kNote, detail};
  });
}

}  // namespace ibpmd::perf
