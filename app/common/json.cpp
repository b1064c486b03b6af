#include "common/json.hpp"

#include <fmt/core.h>
#include <jansson.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <memory>

namespace ibpmd::app {

Json::Json(bool value) : value_{json_boolean(value)} {}
Json::Json(double value) : value_{json_real(value)} {}  // Null for what JSON cannot say, as NaN.
Json::Json(std::string_view text) : value_{json_string(printable(text).c_str())} {}
Json::Json(const Json& other) : value_{json_incref(other.value_)} {}
Json::~Json() { json_decref(value_); }

Json& Json::operator=(Json other) noexcept {
  std::swap(value_, other.value_);
  return *this;
}

Json Json::adopt(json_t* value) {
  Json json;
  json.value_ = value;
  return json;
}

Json Json::integer(std::int64_t value) { return adopt(json_integer(value)); }
Json Json::array() { return adopt(json_array()); }

Json Json::object(std::initializer_list<Member> members) {
  Json json = adopt(json_object());
  for (const Member& member : members) json.set(member.first, member.second);
  return json;
}

void Json::set(const std::string& key, const Json& value) {
  json_object_set(value_, printable(key).c_str(), value.is_null() ? json_null() : value.value_);
}

void Json::merge(const Json& other) { json_object_update(value_, other.value_); }

void Json::append(const Json& value) {
  json_array_append(value_, value.is_null() ? json_null() : value.value_);
}

bool Json::is_null() const { return value_ == nullptr || json_is_null(value_); }
bool Json::is_array() const { return json_is_array(value_); }
bool Json::is_object() const { return json_is_object(value_); }
bool Json::is_true() const { return json_is_true(value_); }
double Json::number() const { return json_number_value(value_); }

Json Json::operator[](const std::string& key) const {
  return adopt(json_incref(json_object_get(value_, key.c_str())));
}

std::vector<Json::Member> Json::members() const {
  std::vector<Member> all;
  for (void* at = json_object_iter(value_); at != nullptr; at = json_object_iter_next(value_, at)) {
    all.emplace_back(json_object_iter_key(at), adopt(json_incref(json_object_iter_value(at))));
  }
  return all;
}

std::vector<Json> Json::elements() const {
  std::vector<Json> all(json_array_size(value_));
  for (std::size_t i = 0; i < all.size(); ++i) {
    all[i] = adopt(json_incref(json_array_get(value_, i)));
  }
  return all;
}

std::string Json::text() const {
  if (is_null()) return "-";
  if (json_is_string(value_)) return json_string_value(value_);
  if (json_is_boolean(value_)) return is_true() ? "yes" : "no";
  if (json_is_integer(value_)) return std::to_string(json_integer_value(value_));
  if (json_is_real(value_)) {
    return std::abs(number()) >= 1000 ? fmt::format("{:.0f}", number())
                                      : fmt::format("{:.4g}", number());
  }
  Words parts;
  for (const Json& element : elements()) parts.push_back(element.text());
  for (const Member& member : members()) parts.push_back(member.first + " " + member.second.text());
  return parts.empty() ? "-" : join(parts, ", ");
}

std::string Json::dump(bool indented) const {
  if (is_null()) return "null";
  const std::size_t flags =
      JSON_ENCODE_ANY | JSON_REAL_PRECISION(9) | JSON_INDENT(indented ? 2 : 0);
  const std::unique_ptr<char, decltype(&std::free)> text{json_dumps(value_, flags), std::free};
  if (!text) throw std::bad_alloc{};
  return text.get();
}

std::string as_fields(const Json& object, std::size_t indent) {
  const auto members = object.members();
  std::size_t width = 0;
  for (const auto& member : members) width = std::max(width, member.first.size() + 1);
  std::string text;
  for (const auto& [name, value] : members) {
    text.append(indent, ' ');
    if (value.is_object() && !value.members().empty()) {
      text += name + ":\n" + as_fields(value, indent + 2);
    } else {
      text += fmt::format("{:{}} {}\n", name + ":", width, value.text());
    }
  }
  return text;
}

std::string as_table(const Json& rows, Words columns) {
  const auto records = rows.elements();
  if (records.empty()) return "(none)\n";
  if (columns.empty()) {
    for (const auto& member : records.front().members()) columns.push_back(member.first);
  }
  std::vector<Words> lines{columns};
  for (const Json& record : records) {
    Words& cells = lines.emplace_back();
    for (const std::string& column : columns) cells.push_back(record[column].text());
  }
  std::vector<std::size_t> widths(columns.size());
  for (const Words& cells : lines) {
    for (std::size_t i = 0; i < cells.size(); ++i) widths[i] = std::max(widths[i], cells[i].size());
  }
  std::string text;
  for (Words& cells : lines) {
    for (std::size_t i = 0; i + 1 < cells.size(); ++i) cells[i].resize(widths[i], ' ');
    text += join(cells, "  ") + "\n";
  }
  return text;
}

}  // namespace ibpmd::app
