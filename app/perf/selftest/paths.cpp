// Two net_ib ports on the one adapter port, each on its own HCA path, against each other.
#include "common/program.hpp"
#include "perf/responder.hpp"
#include "perf/selftest/test_port.hpp"
#include "perf/selftest/verbs.hpp"
#include "perf/sender.hpp"

namespace ibpmd::perf {
namespace {

using namespace std::chrono_literals;

constexpr const char* kTestGroup = "239.255.85.21";

struct Side {
  Side(const Settings& settings, const Adapter& adapter, unsigned side, std::string hca_path)
      : path{std::move(hca_path)},
        device{adapter, side, fmt::format("path={},group={}", path, kTestGroup)},
        port{device.port_id(),
             {.mtu = static_cast<std::uint16_t>(bytes_in(adapter.broadcast.mtu) - 4)}},
        sender{port,
               {endpoints(port, adapter, side, test_address(adapter, 1 - side)), true,
                settings.patience}},
        group_sender{port, {endpoints(port, adapter, side, kTestGroup), false}} {
    port.require_link(settings.patience);
  }

  std::string path;
  TestDevice device;
  app::Port port;
  Sender sender;
  Sender group_sender;
};

Finding judge(const app::Json& result, const std::string& what) {
  const auto count = [&](const char* name) { return result[name].number(); };
  if (count("sent") > 0 && count("received") == count("sent") &&
      count("duplicated") + count("corrupt") + count("reordered") == 0) {
    return {kOk, fmt::format("{} packets {}", result["sent"].text(), what)};
  }
  return {kFail,
          fmt::format("of {} packets, {} arrived: {} corrupt, {} reordered, {} duplicated",
                      result["sent"].text(), result["received"].text(), result["corrupt"].text(),
                      result["reordered"].text(), result["duplicated"].text()),
          "attach this report to a bug; if only the direct path fails, use path=verbs"};
}

// Every length is a different work request: inline or not, and wrapping the ring anywhere.
Finding check_every_size(const Side& from, const Side& to) {
  // Few enough for any ring on the way to hold, so that a slow host loses none.
  constexpr std::size_t kAtOnce = 250;
  const Responder responder{to.port, true};
  const std::size_t largest = from.port.largest_frame();
  for (std::size_t size = smallest_frame(4); size <= largest;) {
    SizeMix mix{"every", {}};
    while (size <= largest && mix.frames.size() < kAtOnce) mix.frames.push_back(size++);
    const Load load{.mix = mix, .packets_per_second = 4000, .count = mix.frames.size()};
    if (Finding finding = judge(from.sender.run(load), ""); finding.verdict != kOk) return finding;
  }
  return {kOk, fmt::format("packets of every size up to {} came back intact", largest)};
}

Finding check_group(const Side& from, const Side& to) {
  Responder other{to.port, false};
  (void)from.group_sender.run({.mix = {"64", {64}}, .packets_per_second = 1000, .count = 100});
  app::wait_until([&] { return other.volume().packets >= 100; }, Clock::now() + 2s);
  other.stop();
  const auto results = other.take_results();
  if (results.empty()) return {kFail, "nothing reached the other queue pair on this port"};
  return judge(results.front(), "reached the other queue pair on this port");
}

Finding measure_speed(const Settings& settings, const Side& from, const Side& to, Report& report) {
  const Responder responder{to.port, false};
  app::Words rates;
  double corrupt = 0;
  for (const std::size_t size : {smallest_frame(4), from.port.largest_frame()}) {
    const SizeMix mix{std::to_string(size), {static_cast<std::uint16_t>(size)}};
    app::Json result = from.sender.run({.mix = mix, .time = settings.time.value_or(1s)});
    result.set("path", from.path);
    report.add_result(result);
    corrupt += result["corrupt"].number();
    rates.push_back(fmt::format("{} bytes: {} sent, {} received", size,
                                app::with_prefix(1e6 * result["mpps"].number(), "pps"),
                                app::with_prefix(1e6 * result["received_mpps"].number(), "pps")));
  }
  if (corrupt > 0) return {kFail, fmt::format("{} packets were corrupted under load", corrupt)};
  return {kNote, app::join(rates, "; ")};
}

Finding after_reset(const Side& side, const Side& peer, const rte_pmd_ib_info& before,
                    const std::string& story) {
  const rte_pmd_ib_info after = side.port.ib().value();
  const Responder responder{peer.port, true};
  const auto word = [](bool same) { return same ? "the same" : "a new"; };
  const Load load{.mix = {"64", {64}}, .packets_per_second = 1000, .count = 100};
  return judge(side.sender.run(load),
               fmt::format("came back afterwards; {}, with {} LID and {} QPN", story,
                           word(after.lid == before.lid), word(after.qpn == before.qpn)));
}

Finding check_port_reset(const Settings& settings, Side& side, const Side& peer) {
  const rte_pmd_ib_info before = side.port.ib().value();
  const Instant start = Clock::now();
  side.port.reset();
  side.port.start();
  side.port.require_link(settings.patience);
  return after_reset(side, peer, before,
                     fmt::format("it took {:.2f} s", app::in_seconds(Clock::now() - start)));
}

Finding observe_adapter_reset(const Settings& settings, const Adapter& adapter, const Side& side,
                              const Side& peer, const Report& report) {
  if (!settings.reset_window) {
    return {kSkip, "only you can reset the adapter: pass --await-reset SECONDS to observe that"};
  }
  const rte_pmd_ib_info before = side.port.ib().value();
  Loopback witness{adapter};
  witness.post_receive(2048);
  fmt::print(report.console(), "Reset {} now, as with mlxfwreset.\n", adapter.device);
  const Instant deadline = Clock::now() + *settings.reset_window;
  const auto recovering = [&] {
    const rte_pmd_ib_info now = side.port.ib().value();
    return now.state != RTE_PMD_IB_STATE_RUNNING || now.resets != before.resets;
  };
  if (!app::wait_until(recovering, deadline)) return {kFail, "no reset was seen in time"};

  const Instant start = Clock::now();
  const app::Words events = witness.take_events();
  witness.close();
  const Duration closing = Clock::now() - start;
  const Bytes when_closed{witness.received().begin(), witness.received().end()};
  const auto recovered = [&](const Side& one) { return one.port.ib().value().resets > 0; };
  app::wait_until([&] { return recovered(side) && recovered(peer); }, deadline + settings.patience);
  for (const Side* one : {&side, &peer}) one->port.require_link(*settings.reset_window);
  if (!std::ranges::equal(when_closed, witness.received())) {
    return {kFail, "the adapter wrote to a buffer after its queue pair was destroyed"};
  }
  return after_reset(
      side, peer, before,
      fmt::format("events: {}; closing took {:.2f} s, and no buffer was written after it; "
                  "recovery took {:.2f} s",
                  events.empty() ? "none" : app::join(events, ", "), app::in_seconds(closing),
                  app::in_seconds(Clock::now() - start)));
}

}  // namespace

void check_paths(const Settings& settings, const Adapter& adapter, Findings& findings,
                 Report& report) {
  std::array<std::optional<Side>, 2> sides;
  const auto start = [&](unsigned side, const std::string& path) {
    const app::Port& port = sides.at(side).emplace(settings, adapter, side, path).port;
    return Finding{kOk, "the link is up, at " + port.describe()["link_gbps"].text() + " Gb/s"};
  };
  if (!findings.check("verbs path", [&] { return start(0, "verbs"); })) return;
  findings.check("direct path", [&] {
    return adapter.mlx5 ? start(1, "direct") : Finding{kSkip, "it is for mlx5 adapters only"};
  });
  if (!adapter.mlx5) findings.check("second port", [&] { return start(1, "verbs"); });
  if (!sides[1]) return;

  for (unsigned side = 0; side < (adapter.mlx5 ? 2 : 1); ++side) {
    const Side& from = *sides.at(side);
    const Side& to = *sides.at(1 - side);
    const std::string way = from.path + " to " + to.path;
    if (!findings.check(way, [&] { return check_every_size(from, to); })) continue;
    findings.check("multicast, " + way, [&] { return check_group(from, to); });
    findings.check(
        "speed, " + way, [&] { return measure_speed(settings, from, to, report); },
        2 * settings.time.value_or(1s));
  }
  findings.check("port reset", [&] { return check_port_reset(settings, *sides[1], *sides[0]); });
  findings.check(
      "adapter reset",
      [&] { return observe_adapter_reset(settings, adapter, *sides[0], *sides[1], report); },
      3 * settings.reset_window.value_or(0s));
}

}  // namespace ibpmd::perf
