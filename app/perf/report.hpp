// One run of the program: lines for the terminal as it goes, and the files at its end.
#pragma once

#include <cstdio>
#include <memory>

#include "perf/settings.hpp"

namespace ibpmd::perf {

class Report {
 public:
  static constexpr int kFormatVersion = 1;

  // Opens the files at once, so that a bad path costs no measurement.
  explicit Report(const Settings& settings);

  // For people. It is standard error when a file goes to standard output.
  [[nodiscard]] std::FILE* console() const { return console_; }

  void set(const std::string& name, const app::Json& value) { document_.set(name, value); }
  void label_simulated();
  void describe_port(const app::Port& port);
  void add_result(const app::Json& result) { document_["results"].append(result); }

  // Prints the summary and writes the files.
  void finish();

 private:
  struct Output {
    std::string path;
    std::unique_ptr<std::FILE, int (*)(std::FILE*)> file{nullptr, std::fclose};

    explicit Output(std::string name);
    void write(const std::string& text);
  };

  Output json_;
  Output html_;
  std::FILE* console_;
  app::Json document_;
};

// A report's results as the rows of its summary, with figures rounded for reading.
[[nodiscard]] app::Json summary_rows(const app::Json& document);

// A page that needs no other file and no script.
[[nodiscard]] std::string render_html(const app::Json& document);

inline constexpr std::string_view kSimulatedLabel =
    "SIMULATED: these figures come from ibpmd-sim, and say nothing about real hardware.";

}  // namespace ibpmd::perf
