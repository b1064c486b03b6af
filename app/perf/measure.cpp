#include "perf/measure.hpp"

#include "common/program.hpp"
#include "perf/rate_search.hpp"
#include "perf/responder.hpp"
#include "perf/sender.hpp"

namespace ibpmd::perf {
namespace {

app::Endpoints choose_endpoints(const Settings& settings, const app::Port& port) {
  const bool infiniband = port.ib().has_value();
  if (infiniband && !settings.to) app::fail("name the peer, such as --to 10.0.0.2");
  // Between Ethernet ports any addresses do. These are the ones set aside for benchmarks.
  const bool ipv6 = settings.to.value_or(settings.from.value_or(app::Ip{})).version == 6;
  const app::Ip to = settings.to.value_or(app::Ip::parse(ipv6 ? "2001:2::2" : "198.18.0.2", ""));
  const auto from = settings.from ? settings.from : port.source_for(to);
  if (infiniband && !from) {
    app::fail("port {} has no IPv{} address to be answered at; give it one, such as ip={}",
              port.id(), to.version, ipv6 ? "fd00::1/64" : "10.0.0.1/24");
  }
  if (std::ranges::count(port.addresses(), to) > 0) {
    app::fail("{} is this port's own address; --to names the peer", to_string(to));
  }
  return {port.mac(), settings.to_mac.value_or(app::default_mac_for(to)),
          from.value_or(app::Ip::parse(ipv6 ? "2001:2::1" : "198.18.0.1", "")), to};
}

void require_answer(const app::Json& result) {
  if (result["received"].is_null() && result["peer"].text() != "none") {
    app::fail("the peer stopped answering, so the loss is not known");
  }
}

app::Json search_rate(const Settings& settings, const Sender& sender, Load load, std::FILE* out) {
  RateSearch search{load.packets_per_second, settings.resolution_percent / 100};
  auto trials = app::Json::array();
  auto best = app::Json::object({{"size", load.mix.label}, {"mpps", 0.0}, {"gbps", 0.0}});
  bool lost_any = false;
  for (int number = 1; search.next(); ++number) {
    load.packets_per_second = search.next().value();
    const app::Json result = sender.run(load);
    if (app::interrupted()) break;  // A trial that was cut short proves nothing.
    require_answer(result);
    const double sent = result["sent"].number();
    const double missing = sent - result["received"].number();
    const bool passed = sent > 0 && 100 * missing <= settings.tolerated_loss_percent * sent;
    if (passed && result["mpps"].number() > best["mpps"].number()) best = result;
    lost_any |= !passed;
    search.record(1e6 * result["mpps"].number(), passed);
    trials.append(app::Json::object({{"trial", number},
                                     {"mpps", result["mpps"]},
                                     {"sent", result["sent"]},
                                     {"received", result["received"]},
                                     {"passed", passed}}));
    fmt::print(out, "size {}, trial {}: {}; lost {:.0f} of {:.0f}: {}\n", load.mix.label, number,
               rate_text(result), missing, sent, passed ? "pass" : "fail");
  }
  const bool at_ceiling =
      settings.rate.value > 0 && search.best() >= 0.99 * load.packets_per_second;
  best.set("limited_by", search.next() ? "interruption"
                         : lost_any    ? "loss"
                         : at_ceiling  ? "--rate"
                                       : "sender");
  best.set("trials", trials);
  return best;
}

}  // namespace

void run_sender(const Settings& settings, app::Port& port, Report& report) {
  const bool searching = settings.command == "rfc2544";
  const bool timing = settings.command == "latency";
  const app::Endpoints ends = choose_endpoints(settings, port);
  const std::size_t smallest = smallest_frame(ends.destination.version);
  const auto mixes = parse_sizes(settings.sizes.empty() ? std::to_string(smallest) : settings.sizes,
                                 smallest, port.largest_frame());
  const Sender sender{port, {ends, settings.has_peer, settings.patience, report.console()}};
  const Rate rate = timing && settings.rate.value == 0 ? Rate{10'000} : settings.rate;
  report.set("from", to_string(ends.source));
  report.set("to", to_string(ends.destination));

  for (const SizeMix& mix : mixes) {
    if (app::interrupted()) break;
    const Load load{mix,
                    rate.packets_per_second(mix, port.line_rate(), ends.destination.is_multicast()),
                    settings.time.value_or(std::chrono::seconds{searching ? 2 : 10}),
                    settings.count,
                    settings.flows,
                    timing};
    fmt::print(report.console(), "Sending to {}, size {}\n", to_string(ends.destination),
               mix.label);
    const app::Json result =
        searching ? search_rate(settings, sender, load, report.console()) : sender.run(load);
    report.add_result(result);
    if (app::interrupted()) break;
    if (!searching) require_answer(result);
    if (searching && result["mpps"].number() == 0) {
      app::fail("every rate lost packets at size {}; allow some with --max-loss", mix.label);
    }
    if (settings.has_peer && result["received"].number() == 0) {
      app::fail("the peer answers, but no packet of size {} arrived; is a path's MTU smaller?",
                mix.label);
    }
  }
}

void run_responder(const Settings& settings, const app::Port& port, Report& report) {
  Responder responder{port, settings.command == "reflect"};
  Progress progress{report.console(), port, "received"};
  const auto collect = [&] {
    for (const app::Json& result : responder.take_results()) {
      report.add_result(result);
      fmt::print(report.console(), "Run from {}: received {} of {}, lost {}; {}\n",
                 result["from"].text(), result["received"].text(), result["sent"].text(),
                 result["lost"].text(), rate_text(result));
    }
    return false;
  };
  const app::Json addresses = port.describe()["addresses"];
  if (port.ib() && addresses.elements().empty()) {
    app::fail("port {} has no address to be reached at; give it one, such as ip=10.0.0.2/24",
              port.id());
  }
  fmt::print(report.console(), "Listening{}; Ctrl-C ends\n",
             port.ib() ? " on " + addresses.text() : "");

  const Instant end = settings.time ? Clock::now() + *settings.time : kNever;
  for (std::uint64_t seen = 0;;) {
    app::wait_until(collect, std::min(end, progress.next_line()));
    if (app::interrupted() || Clock::now() >= end) break;
    const Volume volume = responder.volume();
    if (std::exchange(seen, volume.packets) == volume.packets) {
      progress.skip();
    } else {
      progress.line(volume, fmt::format(", {} lost so far", responder.lost_so_far()));
    }
  }
  responder.stop();
  collect();
  if (responder.volume().packets == 0) fmt::print(report.console(), "No test packets arrived.\n");
  for (const auto& [name, value] : responder.describe_other_traffic().members()) {
    report.set(name, value);
  }
  auto counters = app::Json::object();
  for (const auto& [name, value] : port.xstats()) {
    if (value != 0) counters.set(name, value);
  }
  report.set("port_counters", counters);
  report.set("intervals", progress.intervals());
}

}  // namespace ibpmd::perf
