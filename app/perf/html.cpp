// The HTML report: tables, and plots as inline SVG.
#include <algorithm>
#include <cmath>

#include "perf/report.hpp"

namespace ibpmd::perf {
namespace {

using app::Json;

constexpr std::string_view kStyle = R"(
body{font:15px/1.45 system-ui,sans-serif;color:#1c2430;background:#fff;box-sizing:border-box;max-width:1100px;margin:2rem auto;padding:0 1rem}
h1{margin-bottom:.2rem}h2{margin-top:2rem;font-size:1.15rem}p.about{color:#566070;margin-top:0}
.notice{background:#fff3cd;border-left:4px solid #b58100;padding:.6rem 1rem;font-weight:600}
.scroll{overflow-x:auto;margin-bottom:1rem}table{border-collapse:collapse;font-variant-numeric:tabular-nums}
th,td{padding:.3rem .7rem;border-bottom:1px solid #dde2ea;text-align:left;vertical-align:top}
th{background:#f3f5f9}td.fail{color:#b3261e;font-weight:700}td.warn{color:#8a6100;font-weight:700}td.ok,td.pass{color:#1a7f37}
p,section td,td.text{overflow-wrap:anywhere}summary{cursor:pointer;margin:1rem 0 .5rem;font-weight:600}
.cards{display:grid;grid-template-columns:repeat(auto-fill,minmax(min(28rem,100%),1fr));gap:0 2rem}
figure{margin:1.5rem 0 0}figcaption{font-weight:600}svg{width:100%}svg text{font-size:12px;fill:#566070}
.key{margin-right:1rem;font-size:13px;white-space:nowrap}
)";

std::string escape(std::string_view text) {
  std::string escaped;
  for (const char letter : text) {
    if (std::string_view{"<>&\"'"}.find(letter) == std::string_view::npos) {
      escaped += letter;
    } else {
      escaped += fmt::format("&#{};", int{letter});
    }
  }
  return escaped;
}

app::Words headings_of(const Json& rows) {
  app::Words headings;
  if (const auto records = rows.elements(); !records.empty()) {
    for (const auto& member : records.front().members()) headings.push_back(member.first);
  }
  return headings;
}

std::string html_table(const Json& rows, const app::Words& headings) {
  constexpr std::size_t kLongestUnbroken = 40;
  if (headings.empty()) return "";
  std::string html = "<div class=scroll><table><tr>";
  for (const std::string& heading : headings) html += "<th>" + escape(heading) + "</th>";
  for (const Json& record : rows.elements()) {
    html += "\n<tr>";
    for (const std::string& heading : headings) {
      const std::string cell = record[heading].text();
      const bool may_break = heading == "from" || cell.size() > kLongestUnbroken;
      const std::string kind = heading == "verdict" ? cell : may_break ? "text" : "";
      html += fmt::format("<td{}>{}</td>", kind.empty() ? "" : " class=\"" + escape(kind) + "\"",
                          escape(cell));
    }
  }
  return html + "</table></div>\n";
}

std::string html_table(const Json& rows) { return html_table(rows, headings_of(rows)); }

// Rates and packet counts are too wide for one table. Both start with what names a run.
std::string html_results(const Json& rows) {
  const app::Words all = headings_of(rows);
  const auto first_count = std::ranges::find(all, "sent");
  if (first_count == all.end()) return html_table(rows);
  app::Words rates, counts;
  for (auto heading = all.begin(); heading != all.end(); ++heading) {
    const bool names_run = *heading == "path" || *heading == "from" || *heading == "size";
    const bool is_count = heading >= first_count && *heading != "limited by";
    if (!is_count) rates.push_back(*heading);
    if (is_count || names_run) counts.push_back(*heading);
  }
  return html_table(rows, rates) + html_table(rows, counts);
}

std::string html_fields(const std::string& title, const Json& object) {
  if (object.is_null()) return "";
  std::string html = "<section><h2>" + title + "</h2><table>";
  for (const auto& [name, value] : object.members()) {
    html += fmt::format("<tr><th>{}</th><td>{}</td>\n", escape(name), escape(value.text()));
  }
  return html + "</table></section>\n";
}

// The vertical axis: round values that cover the data, and where a value lies among them.
class Scale {
 public:
  // From zero, by the smallest round step.
  static Scale linear(double highest) {
    constexpr int kSteps = 5;
    double step = 1;
    if (highest > 0) {
      const double power = std::pow(10, std::floor(std::log10(highest / kSteps)));
      for (const double factor : {10.0, 8.0, 6.0, 5.0, 4.0, 3.0, 2.0, 1.5, 1.0}) {
        if (factor == 10 || factor * power * kSteps >= highest) step = factor * power;
      }
    }
    Scale scale;
    for (int line = 0; line <= kSteps; ++line) scale.ticks.push_back(line * step);
    return scale;
  }

  // By powers of ten, with 2 and 5 between them where there is room.
  static Scale logarithmic(double lowest, double highest) {
    constexpr double kSmallest = 0.001;
    const int first = std::floor(std::log10(std::max(lowest, kSmallest)));
    const int last = std::max<int>(first + 1, std::ceil(std::log10(std::max(highest, kSmallest))));
    Scale scale{.is_logarithmic = true};
    for (int exponent = first; exponent <= last; ++exponent) {
      const double power = std::pow(10, exponent);
      scale.ticks.push_back(power);
      if (exponent < last && last - first <= 3)
        scale.ticks.insert(scale.ticks.end(), {2 * power, 5 * power});
    }
    return scale;
  }

  // 0 at the bottom, and 1 at the top.
  [[nodiscard]] double position(double value) const {
    if (!is_logarithmic) return value / ticks.back();
    return std::log(std::max(value / ticks.front(), 1.0)) / std::log(ticks.back() / ticks.front());
  }

  bool is_logarithmic = false;
  std::vector<double> ticks{};
};

struct Point {
  std::string label;
  Json value;
  Json passed{};  // Null unless it is a trial.
};

// Values over evenly spaced labels.
class Plot {
 public:
  enum class Axis : std::uint8_t { kLinear, kLogarithmic };

  Plot(std::string title, std::string x_title, Axis axis = Axis::kLinear)
      : title_{std::move(title)}, x_{std::move(x_title)}, axis_{axis} {}

  // The longest series lends its labels to the axis.
  void add(const std::string& name, const std::vector<Point>& points) {
    const auto has_value = [](const Point& point) { return !point.value.is_null(); };
    if (std::ranges::any_of(points, has_value)) series_.push_back({name, points});
  }

  [[nodiscard]] std::string html() const {
    if (series_.empty()) return "";
    const auto& labels = std::ranges::max_element(series_, {}, [](const Series& s) {
                           return s.points.size();
                         })->points;
    const Scale scale = choose_scale();
    const auto x_of = [&](std::size_t i) { return kLeft + kWidth * (i + 0.5) / labels.size(); };
    const auto y_of = [&](double value) { return kBottom - kHeight * scale.position(value); };

    std::string svg;
    for (const double tick : scale.ticks) {
      svg +=
          fmt::format(R"(<path d="M{} {:.1f}h{}" stroke="#dde2ea"/>)", kLeft, y_of(tick), kWidth);
      svg += text(kLeft - 8, y_of(tick) + 4, "end", fmt::format("{:.8g}", tick));
    }
    for (std::size_t i = 0; i < labels.size(); i += 1 + labels.size() / 13) {
      svg += text(x_of(i), kBottom + 18, "middle", labels[i].label);
    }
    svg += text(kLeft + kWidth / 2, kBottom + 38, "middle", x_);

    std::string legend;
    for (std::size_t s = 0; s < series_.size(); ++s) {
      const char* const colour = kColours[s % kColours.size()];
      const int radius = s == 0 ? 5 : 3;  // So that an equal series does not hide the first.
      std::string line, marks;
      for (std::size_t i = 0; i < series_[s].points.size(); ++i) {
        const Point& point = series_[s].points[i];
        if (point.value.is_null()) continue;
        line += fmt::format("{:.1f},{:.1f} ", x_of(i), y_of(point.value.number()));
        marks += mark(point, x_of(i), y_of(point.value.number()), radius, colour);
      }
      svg += fmt::format(R"(<polyline points="{}" fill="none" stroke="{}" stroke-width="1.5"/>{})",
                         line, colour, marks);
      legend += fmt::format(R"(<span class=key style="color:{}">&#9679; {}</span> )", colour,
                            escape(series_[s].name));
    }
    if (!labels.front().passed.is_null()) {
      legend += "<br><span class=key>&#9679; passed</span> <span class=key>&#215; failed</span>";
    }
    return fmt::format(
        "<figure><figcaption>{0}</figcaption>{1}"
        "<svg viewBox=\"0 0 540 280\" role=img aria-label=\"{0}\">{2}</svg></figure>\n",
        escape(title_), legend, svg);
  }

 private:
  struct Series {
    std::string name;
    std::vector<Point> points;
  };

  static constexpr double kLeft = 72, kWidth = 458, kBottom = 234, kHeight = 220;
  static constexpr std::array kColours{"#0b63ce", "#d1570a", "#1a7f37", "#a626a4",
                                       "#007c89", "#b3261e", "#6b5b00", "#444c56"};

  static std::string text(double x, double y, const char* anchor, const std::string& words) {
    return fmt::format(R"(<text x="{:.1f}" y="{:.1f}" text-anchor="{}">{}</text>)", x, y, anchor,
                       escape(words));
  }

  // A dot, or a cross for a trial that failed: colour already tells the series apart.
  static std::string mark(const Point& point, double x, double y, int radius, const char* colour) {
    const bool is_trial = !point.passed.is_null();
    const std::string title =
        fmt::format("<title>{}: {}{}</title>", escape(point.label), escape(point.value.text()),
                    !is_trial                ? ""
                    : point.passed.is_true() ? ", passed"
                                             : ", failed");
    if (is_trial && !point.passed.is_true()) {
      return fmt::format(
          R"(<path class=failed d="M{:.1f} {:.1f}l10 10m0-10l-10 10" stroke="{}" stroke-width="2.5">{}</path>)",
          x - 5, y - 5, colour, title);
    }
    return fmt::format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="{}" fill="{}">{}</circle>)", x, y,
                       is_trial ? 5 : radius, colour, title);
  }

  [[nodiscard]] Scale choose_scale() const {
    double lowest = HUGE_VAL, highest = 0;
    for (const Series& series : series_) {
      for (const Point& point : series.points) {
        if (point.value.is_null()) continue;
        lowest = std::min(lowest, point.value.number());
        highest = std::max(highest, point.value.number());
      }
    }
    return axis_ == Axis::kLinear ? Scale::linear(highest) : Scale::logarithmic(lowest, highest);
  }

  std::string title_;
  std::string x_;
  Axis axis_;
  std::vector<Series> series_;
};

std::string name_of(const Json& result) {
  const std::string size = result["size"].text();
  return result["path"].is_null() ? size : result["path"].text() + " " + size;
}

// `key` of each element, over the label that `label_of` gives it.
template <class Labeller>
std::vector<Point> points_of(const Json& array, const char* key, Labeller label_of) {
  std::vector<Point> points;
  for (const Json& element : array.elements()) {
    points.push_back({label_of(element), element[key], element["passed"]});
  }
  return points;
}

std::string html_trials(const Json& results) {
  auto rows = Json::array();
  for (const Json& result : results.elements()) {
    for (const Json& trial : result["trials"].elements()) {
      rows.append(Json::object({{"size", result["size"]},
                                {"trial", trial["trial"]},
                                {"Mpps", trial["mpps"]},
                                {"sent", trial["sent"]},
                                {"received", trial["received"]},
                                {"verdict", trial["passed"].is_true() ? "pass" : "fail"}}));
    }
  }
  const std::string table = html_table(rows);
  return table.empty() ? "" : "<details><summary>Every trial</summary>" + table + "</details>\n";
}

std::string html_plots(const Json& document) {
  const Json results = document["results"];
  const auto second = [](const Json& at) { return fmt::format("{:.0f}", at["seconds"].number()); };
  const auto trial = [](const Json& at) { return at["trial"].text(); };

  Plot latency{"Round-trip time, microseconds (log scale)", "percentile", Plot::Axis::kLogarithmic};
  Plot search{"The search: rate of each trial, Mpps", "trial"};
  Plot history{"Rate over time, Mpps", "seconds"};
  history.add("received", points_of(document["intervals"], "mpps", second));
  for (const Json& result : results.elements()) {
    const std::string name = "size " + name_of(result);
    std::vector<Point> percentiles;
    for (const auto& [label, value] : result["latency_us"].members())
      percentiles.push_back({label, value});
    latency.add(name, percentiles);
    search.add(name, points_of(result["trials"], "mpps", trial));
    history.add(name, points_of(result["intervals"], "mpps", second));
  }
  if (document["command"].text() == "latency") return latency.html() + history.html();

  Plot rate{"Packet rate, Mpps", "frame size, bytes"};
  const bool receiving = !document["intervals"].is_null();
  rate.add(receiving ? "received" : "sent", points_of(results, "mpps", name_of));
  rate.add("received", points_of(results, "received_mpps", name_of));
  Plot share{"Share of line rate, %", "frame size, bytes"};
  share.add(receiving ? "received" : "sent", points_of(results, "line_rate_percent", name_of));
  return rate.html() + share.html() + search.html() + history.html();
}

}  // namespace

std::string render_html(const Json& document) {
  const std::string title = "ibpmd-perf " + escape(document["command"].text());
  std::string html = fmt::format(
      "<!doctype html>\n<html lang=en><meta charset=utf-8>"
      "<meta name=viewport content=\"width=device-width,initial-scale=1\">"
      "<link rel=icon href=\"data:,\"><title>{0}</title><style>{1}</style>\n"
      "<h1>{0}</h1><p class=about>{2}, ibpmd {3}</p>\n",
      title, kStyle, escape(document["started"].text()), escape(document["version"].text()));
  const auto notice = [&](bool applies, std::string_view words) {
    if (applies) html += "<p class=notice>" + escape(words) + "</p>\n";
  };
  notice(document["simulated"].is_true(), kSimulatedLabel);
  notice(document["interrupted"].is_true(), "Ended by a signal, such as Ctrl-C.");
  notice(!document["error"].is_null(), "Failed: " + document["error"].text());
  if (!document["findings"].is_null())
    html += "<h2>Findings</h2>" + html_table(document["findings"]);
  html += "<h2>Results</h2>" + html_results(summary_rows(document));
  html += "<div class=cards>" + html_plots(document) + "</div>\n";
  html += html_trials(document["results"]) + "<div class=cards>";
  html += html_fields("Port", document["port"]) + html_fields("InfiniBand", document["ib"]) +
          html_fields("Adapter", document["adapter"]) + html_fields("System", document["system"]);
  return html + "</div></html>\n";
}

}  // namespace ibpmd::perf
