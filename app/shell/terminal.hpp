// The prompt: testpmd's line editor, with our completion.
#pragma once

#include <memory>
#include <optional>

#include "shell/grammar.hpp"

struct rdline;

namespace ibpmd::shell {

class Terminal {
 public:
  explicit Terminal(const Grammar& grammar);

  // Nothing after Ctrl-D, a hang-up or SIGTERM. The terminal is raw only inside this call, so
  // Ctrl-C clears the line here, and is a signal to a command.
  [[nodiscard]] std::optional<std::string> read_line();

 private:
  int complete(std::string_view line, std::string& answer, int& state) const;
  void remember(const std::string& line) const;

  const Grammar& grammar_;
  std::unique_ptr<rdline, void (*)(rdline*)> editor_;
  std::string line_;
};

}  // namespace ibpmd::shell
