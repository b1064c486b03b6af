#include "shell/terminal.hpp"

#include <cmdline_parse.h>
#include <cmdline_rdline.h>
#include <poll.h>
#include <termios.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "common/program.hpp"

namespace ibpmd::shell {
namespace {

class RawInput {
 public:
  RawInput() : is_terminal_{tcgetattr(STDIN_FILENO, &saved_) == 0} {
    termios settings = saved_;
    settings.c_lflag &= ~(ICANON | ECHO | ISIG);
    settings.c_cc[VMIN] = 1;
    if (is_terminal_) tcsetattr(STDIN_FILENO, TCSANOW, &settings);
  }
  RawInput(const RawInput&) = delete;
  RawInput& operator=(const RawInput&) = delete;
  ~RawInput() {
    if (is_terminal_) tcsetattr(STDIN_FILENO, TCSANOW, &saved_);
  }

 private:
  termios saved_{};
  bool is_terminal_;
};

// A signal may go to any thread, so this looks for it rather than count on EINTR.
std::optional<char> read_key() {
  std::fflush(stdout);
  for (pollfd input{STDIN_FILENO, POLLIN, 0}; !app::terminated();) {
    if (::poll(&input, 1, 200) <= 0) continue;
    char key = 0;
    const ssize_t length = ::read(STDIN_FILENO, &key, 1);
    if (length == 1) return key;
    if (length == 0 || errno != EINTR) break;
  }
  return std::nullopt;
}

Terminal& owner_of(rdline* editor) { return *static_cast<Terminal*>(rdline_get_opaque(editor)); }

}  // namespace

Terminal::Terminal(const Grammar& grammar)
    : grammar_{grammar},
      editor_{rdline_new(
                  [](rdline*, char letter) { return std::putchar(letter); },
                  [](rdline* editor, const char* line, unsigned) { owner_of(editor).line_ = line; },
                  [](rdline* editor, const char* line, char* to, unsigned room, int* state) {
                    std::string answer;
                    const int result = owner_of(editor).complete(line, answer, *state);
                    std::snprintf(to, room, "%s", answer.c_str());
                    return result;
                  },
                  this),
              rdline_free} {
  if (!editor_) throw std::bad_alloc{};
}

std::optional<std::string> Terminal::read_line() {
  const RawInput raw_input;
  rdline_newline(editor_.get(), "ibpmd> ");
  while (const auto key = read_key()) {
    const int result = rdline_char_in(editor_.get(), *key);
    if (result == RDLINE_RES_EOF) break;
    if (result != RDLINE_RES_VALIDATED) continue;
    remember(line_);
    return line_;
  }
  std::putchar('\n');
  return std::nullopt;
}

void Terminal::remember(const std::string& line) const {
  const char* const newest = rdline_get_history_item(editor_.get(), 0);
  const bool repeated = newest != nullptr && line == std::string{newest} + "\n";
  if (!repeated && !app::split(line, " \n").empty())
    rdline_add_history(editor_.get(), line.c_str());
}

// The editor starts with a state of 0 for Tab and -1 for "?". To list choices, it calls again
// with the state that we leave, until there are none.
int Terminal::complete(std::string_view line, std::string& answer, int& state) const {
  line.remove_prefix(line.rfind(';') + 1);  // Nothing, if there is none.
  Words words = app::split(line, " ");
  std::string partial;
  if (!words.empty() && !line.ends_with(' ')) {
    partial = words.back();
    words.pop_back();
  }
  Words choices = grammar_.continuations(words);
  std::erase_if(choices, [&](const std::string& word) { return !word.starts_with(partial); });
  if (state == 0 && !choices.empty()) {
    std::string common = choices.front() + " ";
    for (const std::string& choice : choices) {
      const std::string whole = choice + " ";
      common.erase(std::ranges::mismatch(common, whole).in1, common.end());
    }
    if (common.size() > partial.size() && !common.starts_with('<')) {
      answer = common.substr(partial.size());
      return CMDLINE_PARSE_COMPLETED_BUFFER;
    }
  }
  state = std::max(state, 0);
  if (static_cast<std::size_t>(state) >= choices.size()) return CMDLINE_PARSE_COMPLETE_FINISHED;
  answer = choices[state++];
  return CMDLINE_PARSE_COMPLETE_AGAIN;
}

}  // namespace ibpmd::shell
