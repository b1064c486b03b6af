#include "perf/progress.hpp"

#include "perf/load.hpp"

namespace ibpmd::perf {

app::Json Volume::describe(double seconds, const app::LineRate& line) const {
  if (packets == 0 || seconds <= 0) return describe_rate(0, 0, 0, line);
  return describe_rate(packets / seconds, frame_bytes / packets, wire_bytes / packets, line);
}

std::string rate_text(const app::Json& rate) {
  std::string text = app::with_prefix(1e6 * rate["mpps"].number(), "pps") + ", " +
                     app::with_prefix(1e9 * rate["gbps"].number(), "b/s");
  const app::Json share = rate["line_rate_percent"];
  return share.is_null() ? text : fmt::format("{}, {:.2f}% of line rate", text, share.number());
}

Progress::Progress(std::FILE* out, const app::Port& port, std::string verb)
    : out_{out}, port_{port}, verb_{std::move(verb)}, simulated_{port.simulated()} {}

void Progress::line(const Volume& total, const std::string& remark) {
  const Instant now = Clock::now();
  const Volume added{total.packets - before_.packets, total.frame_bytes - before_.frame_bytes,
                     total.wire_bytes - before_.wire_bytes};
  auto interval = app::Json::object({{"seconds", app::in_seconds(now - start_)}});
  interval.merge(added.describe(app::in_seconds(now - last_), port_.line_rate()));
  intervals_.append(interval);
  before_ = total;
  last_ = now;
  if (out_ == nullptr) return;
  fmt::print(out_, "{:5.0f} s  {} {}{}{}{}\n", interval["seconds"].number(), verb_,
             rate_text(interval), remark, port_.link_up() ? "" : ", link " + port_.link_text(),
             simulated_ ? " (simulated)" : "");
}

}  // namespace ibpmd::perf
