#include "shell/script.hpp"

#include <iconv.h>

#include <algorithm>

#include "common/failure.hpp"

namespace ibpmd::shell {
namespace {

// As Windows PowerShell and Notepad save it. A command starts with ASCII, so it needs no mark.
const char* utf16_form_of(std::string_view text) {
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) return "UTF-16";
  if (text.size() < 2 || (text[0] == '\0') == (text[1] == '\0')) return nullptr;
  return text[0] == '\0' ? "UTF-16BE" : "UTF-16LE";
}

std::string to_utf8(std::string text, const char* form) {
  std::string converted(2 * text.size(), '\0');
  char* from = text.data();
  char* to = converted.data();
  std::size_t unread = text.size();
  std::size_t room = converted.size();
  iconv_t converter = iconv_open("UTF-8", form);
  if (converter == reinterpret_cast<iconv_t>(-1)) app::fail("save the script as UTF-8");
  iconv(converter, &from, &unread, &to, &room);
  iconv_close(converter);
  if (unread != 0) app::fail("the script is neither UTF-8 nor whole UTF-16; save it as UTF-8");
  converted.resize(converted.size() - room);
  return converted;
}

std::string replaced(const std::string& text, std::string_view old, std::string_view fresh) {
  std::string result;
  std::size_t done = 0;
  for (std::size_t at = 0; (at = text.find(old, done)) != std::string::npos;
       done = at + old.size()) {
    result.append(text, done, at - done).append(fresh);
  }
  return result.append(text, done);
}

}  // namespace

std::vector<Statement> parse_script(std::string text) {
  if (const char* const form = utf16_form_of(text)) text = to_utf8(text, form);
  if (text.ends_with('\x1a')) text.pop_back();  // The end of a file, to DOS.
  // A byte-order mark, and what pasting from a web page brings: no-break and zero-width spaces.
  for (const auto& [old, fresh] : {std::pair{"\xef\xbb\xbf", ""},
                                   {"\xe2\x80\x8b", ""},
                                   {"\xc2\xa0", " "},
                                   {"\r\r\n", "\n"},
                                   {"\r\n", "\n"},
                                   {"\r", "\n"}}) {
    text = replaced(text, old, fresh);
  }
  std::vector<Statement> statements;
  for (std::size_t start = 0, number = 1; start < text.size(); ++number) {
    const std::size_t end = std::min(text.find('\n', start), text.size());
    const std::string_view line{&text[start], end - start};
    for (const std::string& command : app::split(line.substr(0, line.find('#')), ";")) {
      app::Words words = app::split(command, " \t\f\v");
      if (!words.empty()) statements.push_back({number, std::move(words)});
    }
    start = end + 1;
  }
  return statements;
}

}  // namespace ibpmd::shell
