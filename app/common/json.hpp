// Every result is built once, as JSON. Text, tables and HTML are views of it.
#pragma once

#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "common/text.hpp"

struct json_t;

namespace ibpmd::app {

// A handle: copies share their value. Strings are made printable on the way in.
class Json {
 public:
  using Member = std::pair<std::string, Json>;

  Json() = default;  // null
  Json(bool value);
  Json(double value);
  Json(std::string_view text);
  Json(const char* text) : Json{std::string_view{text}} {}
  Json(const std::string& text) : Json{std::string_view{text}} {}
  template <std::integral T>
  Json(T value) : Json{integer(static_cast<std::int64_t>(value))} {}
  template <class T>
  Json(const std::optional<T>& value) : Json{value ? Json{*value} : Json{}} {}

  Json(const Json& other);
  Json& operator=(Json other) noexcept;
  ~Json();

  [[nodiscard]] static Json object(std::initializer_list<Member> members = {});
  [[nodiscard]] static Json array();

  void set(const std::string& key, const Json& value);
  void merge(const Json& other);
  void append(const Json& value);

  [[nodiscard]] bool is_null() const;
  [[nodiscard]] bool is_array() const;
  [[nodiscard]] bool is_object() const;
  // Null if there is no such member.
  [[nodiscard]] Json operator[](const std::string& key) const;
  [[nodiscard]] std::vector<Member> members() const;
  [[nodiscard]] std::vector<Json> elements() const;
  [[nodiscard]] double number() const;
  [[nodiscard]] bool is_true() const;

  // On one line, for people: "yes", "-" for null, an array with commas.
  [[nodiscard]] std::string text() const;
  [[nodiscard]] std::string dump(bool indented = false) const;

 private:
  [[nodiscard]] static Json integer(std::int64_t value);
  [[nodiscard]] static Json adopt(json_t* value);

  json_t* value_ = nullptr;
};

// "name: value" lines, with nested objects indented.
[[nodiscard]] std::string as_fields(const Json& object, std::size_t indent = 0);

// An array of objects under headings. By default the columns are the first row's members.
[[nodiscard]] std::string as_table(const Json& rows, Words columns = {});

}  // namespace ibpmd::app
