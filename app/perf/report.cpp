#include "perf/report.hpp"

#include <rte_version.h>
#include <sys/utsname.h>

#include <ctime>

#include "common/program.hpp"

namespace ibpmd::perf {
namespace {

std::string utc_now() {
  const std::time_t now = std::time(nullptr);
  std::tm parts{};
  std::array<char, 32> text{};
  std::strftime(text.data(), text.size(), "%FT%TZ", gmtime_r(&now, &parts));
  return text.data();
}

app::Json describe_system() {
  utsname system{};
  uname(&system);
  return app::Json::object(
      {{"dpdk", rte_version()}, {"kernel", system.release}, {"machine", system.machine}});
}

}  // namespace

Report::Output::Output(std::string name) : path{std::move(name)} {
  if (path.empty()) return;
  file = path == "-" ? decltype(file){stdout, std::fflush}
                     : decltype(file){std::fopen(path.c_str(), "we"), std::fclose};
  if (!file) app::fail("cannot write {}: {}", path, std::strerror(errno));
}

void Report::Output::write(const std::string& text) {
  if (std::fputs(text.c_str(), file.get()) < 0 || std::fflush(file.get()) != 0) {
    app::fail("cannot write {}: {}", path, std::strerror(errno));
  }
}

Report::Report(const Settings& settings)
    : json_{settings.json_path},
      html_{settings.html_path},
      console_{json_.path == "-" || html_.path == "-" ? stderr : stdout},
      document_{app::Json::object({{"format_version", kFormatVersion},
                                   {"version", IBPMD_VERSION},
                                   {"command", settings.command},
                                   {"started", utc_now()},
                                   {"simulated", false},
                                   {"interrupted", false},
                                   {"error", {}},
                                   {"system", describe_system()},
                                   {"results", app::Json::array()}})} {}

void Report::label_simulated() {
  if (!document_["simulated"].is_true()) fmt::print(console_, "{}\n", kSimulatedLabel);
  set("simulated", true);
}

void Report::describe_port(const app::Port& port) {
  if (port.simulated()) label_simulated();
  const app::Json about = port.describe();
  const app::Json ib = port.describe_ib();
  set("port", about);
  set("ib", ib);
  fmt::print(console_, "Port {}: {}, {} Gb/s, MTU {}, {} queue(s){}\n", port.id(),
             about["name"].text(), about["link_gbps"].text(), about["mtu"].text(), port.queues(),
             ib.is_null() ? ""
                          : fmt::format(", {} LID {}, {} path", ib["device"].text(),
                                        ib["lid"].text(), ib["hca_path"].text()));
}

void Report::finish() {
  set("interrupted", app::interrupted());
  if (const app::Json rows = summary_rows(document_); !rows.elements().empty()) {
    fmt::print(console_, "\n{}", app::as_table(rows));
    if (document_["simulated"].is_true()) fmt::print(console_, "{}\n", kSimulatedLabel);
  }
  if (json_.file) json_.write(document_.dump(true) + "\n");
  if (html_.file) html_.write(render_html(document_));
}

app::Json summary_rows(const app::Json& document) {
  using Columns = std::vector<std::pair<const char*, const char*>>;
  const std::string command = document["command"].text();
  Columns columns{{"path", "path"},
                  {"from", "from"},
                  {"size", "size"},
                  {"mpps", "Mpps"},
                  {"gbps", "Gb/s"},
                  {"line_rate_percent", "% of line"},
                  {"cycles_per_packet", "cycles/packet"},
                  {"sent", "sent"},
                  {"received", "received"},
                  {"lost", "lost"},
                  {"loss_percent", "% lost"},
                  {"reordered", "reordered"},
                  {"duplicated", "duplicated"},
                  {"corrupt", "corrupt"},
                  {"limited_by", "limited by"}};
  if (command == "latency") {
    columns = {{"size", "size"}, {"mpps", "Mpps"}, {"received", "samples"}, {"lost", "lost"}};
  }
  const std::vector<app::Json> results = document["results"].elements();
  std::erase_if(columns, [&](const auto& column) {
    return std::ranges::all_of(
        results, [&](const app::Json& result) { return result[column.first].is_null(); });
  });
  auto rows = app::Json::array();
  for (const app::Json& result : results) {
    auto row = app::Json::object();
    for (const auto& [key, heading] : columns) row.set(heading, result[key]);
    for (const auto& [name, value] : result["latency_us"].members()) row.set(name + " us", value);
    rows.append(row);
  }
  return rows;
}

}  // namespace ibpmd::perf
