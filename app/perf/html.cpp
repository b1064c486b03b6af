// The HTML report: tables, and plots as inline SVG.
#include <cmath>

#include "perf/report.hpp"

namespace ibpmd::perf {
namespace {

using app::Json;

constexpr std::string_view kStyle = R"(
body{font:15px/1.45 system-ui,sans-serif;color:#1c2430;background:#fff;max-width:70rem;margin:2rem auto;padding:0 1rem}
h1{margin-bottom:.2rem}h2{margin-top:2rem;font-size:1.15rem}p.about{color:#566070;margin-top:0}
.notice{background:#fff3cd;border-left:4px solid #b58100;padding:.6rem 1rem;font-weight:600}
.scroll{overflow-x:auto}table{border-collapse:collapse;font-variant-numeric:tabular-nums}
th,td{padding:.3rem .7rem;border-bottom:1px solid #dde2ea;text-align:left;vertical-align:top}
th{background:#f3f5f9}td.fail{color:#b3261e;font-weight:700}td.warn{color:#8a6100;font-weight:700}td.ok{color:#1a7f37}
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

std::string html_table(const Json& rows) {
  const auto records = rows.elements();
  if (records.empty()) return "";
  std::string html = "<div class=scroll><table><tr>";
  const auto headings = records.front().members();
  for (const auto& heading : headings) html += "<th>" + escape(heading.first) + "</th>";
  for (const Json& record : records) {
    html += "\n<tr>";
    for (const auto& heading : headings) {
      const std::string cell = escape(record[heading.first].text());
      html +=
          fmt::format("<td{}>{}</td>", heading.first == "verdict" ? " class=" + cell : "", cell);
    }
  }
  return html + "</table></div>\n";
}

std::string html_fields(const std::string& title, const Json& object) {
  if (object.is_null()) return "";
  std::string html = "<section><h2>" + title + "</h2><table>";
  for (const auto& [name, value] : object.members()) {
    html += fmt::format("<tr><th>{}</th><td>{}</td>\n", escape(name), escape(value.text()));
  }
  return html + "</table></section>\n";
}

// Values over evenly spaced labels, from zero up.
class Plot {
 public:
  Plot(std::string title, std::string x_title) : title_{std::move(title)}, x_{std::move(x_title)} {}

  // Points are pairs of a label and a value. The longest series lends its labels to the axis.
  void add(const std::string& name, const std::vector<Json::Member>& points) {
    const auto has_value = [](const Json::Member& point) { return !point.second.is_null(); };
    if (std::ranges::any_of(points, has_value)) series_.push_back({name, points});
  }

  [[nodiscard]] std::string html() const {
    if (series_.empty()) return "";
    const auto& labels = std::ranges::max_element(series_, {}, [](const Series& s) {
                           return s.points.size();
                         })->points;
    const double step = grid_step();
    const auto x_of = [&](std::size_t i) { return kLeft + kWidth * (i + 0.5) / labels.size(); };
    const auto y_of = [&](double value) { return kBottom - kHeight * value / (step * kGridLines); };

    std::string svg;
    for (int line = 0; line <= kGridLines; ++line) {
      svg += fmt::format(R"(<path d="M{} {:.1f}h{}" stroke="#dde2ea"/>)", kLeft, y_of(line * step),
                         kWidth);
      svg += text(kLeft - 8, y_of(line * step) + 4, "end", fmt::format("{:g}", line * step));
    }
    for (std::size_t i = 0; i < labels.size(); i += 1 + labels.size() / 13) {
      svg += text(x_of(i), kBottom + 18, "middle", labels[i].first);
    }
    svg += text(kLeft + kWidth / 2, kBottom + 38, "middle", x_);

    std::string legend;
    for (std::size_t s = 0; s < series_.size(); ++s) {
      const char* const colour = kColours[s % kColours.size()];
      const int radius = s == 0 ? 5 : 3;  // So that an equal series does not hide the first.
      std::string line;
      for (std::size_t i = 0; i < series_[s].points.size(); ++i) {
        const auto& [label, value] = series_[s].points[i];
        if (value.is_null()) continue;
        line += fmt::format("{:.1f},{:.1f} ", x_of(i), y_of(value.number()));
        svg += fmt::format(
            R"(<circle cx="{:.1f}" cy="{:.1f}" r="{}" fill="{}"><title>{}: {}</title></circle>)",
            x_of(i), y_of(value.number()), radius, colour, escape(label), value.text());
      }
      svg += fmt::format(R"(<polyline points="{}" fill="none" stroke="{}" stroke-width="2"/>)",
                         line, colour);
      legend += fmt::format(R"(<span class=key style="color:{}">&#9679; {}</span> )", colour,
                            escape(series_[s].name));
    }
    return fmt::format(
        "<figure><figcaption>{0}</figcaption>{1}"
        "<svg viewBox=\"0 0 540 280\" role=img aria-label=\"{0}\">{2}</svg></figure>\n",
        escape(title_), legend, svg);
  }

 private:
  struct Series {
    std::string name;
    std::vector<Json::Member> points;
  };

  static constexpr double kLeft = 64, kWidth = 466, kBottom = 234, kHeight = 220;
  static constexpr int kGridLines = 5;
  static constexpr std::array kColours{"#0b63ce", "#d1570a", "#1a7f37", "#a626a4",
                                       "#007c89", "#b3261e", "#6b5b00", "#444c56"};

  static std::string text(double x, double y, const char* anchor, const std::string& words) {
    return fmt::format(R"(<text x="{:.1f}" y="{:.1f}" text-anchor="{}">{}</text>)", x, y, anchor,
                       escape(words));
  }

  // The smallest round step whose lines cover every value.
  [[nodiscard]] double grid_step() const {
    double highest = 0;
    for (const Series& series : series_) {
      for (const auto& point : series.points) highest = std::max(highest, point.second.number());
    }
    if (highest <= 0) return 1;
    const double power = std::pow(10, std::floor(std::log10(highest / kGridLines)));
    for (const double factor : {1.0, 1.5, 2.0, 3.0, 4.0, 5.0, 6.0, 8.0}) {
      if (factor * power * kGridLines >= highest) return factor * power;
    }
    return 10 * power;
  }

  std::string title_;
  std::string x_;
  std::vector<Series> series_;
};

std::string name_of(const Json& result) {
  const std::string size = result["size"].text();
  return result["path"].is_null() ? size : result["path"].text() + " " + size;
}

// `key` of each element, over the label that `label_of` gives it.
template <class Labeller>
std::vector<Json::Member> points_of(const Json& array, const char* key, Labeller label_of) {
  std::vector<Json::Member> points;
  for (const Json& element : array.elements()) points.emplace_back(label_of(element), element[key]);
  return points;
}

std::string html_plots(const Json& document) {
  const Json results = document["results"];
  const auto second = [](const Json& at) { return fmt::format("{:.0f}", at["seconds"].number()); };
  const auto trial = [](const Json& at) { return at["trial"].text(); };

  Plot latency{"Round-trip time, microseconds", "percentile"};
  Plot search{"The search: rate of each trial, Mpps", "trial"};
  Plot history{"Rate over time, Mpps", "seconds"};
  history.add("received", points_of(document["intervals"], "mpps", second));
  for (const Json& result : results.elements()) {
    const std::string name = "size " + name_of(result);
    latency.add(name, result["latency_us"].members());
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
  html += "<h2>Results</h2>" + html_table(summary_rows(document));
  html += "<div class=cards>" + html_plots(document) + "</div>\n<div class=cards>";
  html += html_fields("Port", document["port"]) + html_fields("InfiniBand", document["ib"]) +
          html_fields("Adapter", document["adapter"]) + html_fields("System", document["system"]);
  return html + "</div></html>\n";
}

}  // namespace ibpmd::perf
