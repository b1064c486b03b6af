#include "codec.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "ibpmd/ib/text.hpp"

namespace ibpmd::mad {
namespace {

using Block = std::array<std::uint8_t, 64>;

// Names come from other machines, and must never reach a terminal as escapes.
std::string printable(ByteView text) {
  std::string result;
  for (const std::uint8_t byte : text) {
    if (byte == 0) break;
    if (byte >= ' ' && byte <= '~' && byte != '\\') {
      result += static_cast<char>(byte);
    } else {
      result += fmt::format("\\x{:02x}", byte);
    }
  }
  return result;
}

std::string as_pkeys(ByteView bytes) {
  std::string result;
  for (std::size_t at = 0; at < bytes.size(); at += 2) {
    if (at != 0) result += ' ';
    result += to_string(PKey{load_be<std::uint16_t>(&bytes[at])});
  }
  return result;
}

std::string as_digits(ByteView bytes) {
  std::string result;
  for (const std::uint8_t byte : bytes) result += fmt::format("{:02x}", byte);
  return result;
}

}  // namespace

// A text that fills its field has no NUL.
void Codec::block(std::string_view name, std::string& text) {
  Block bytes{};
  std::copy_n(text.begin(), std::min(text.size(), bytes.size()), bytes.begin());
  on_block(name, Look::kText, bytes);
  text.assign(bytes.begin(), std::ranges::find(bytes, 0));
}

void Codec::block(std::string_view name, std::array<PKey, 32>& keys) {
  Block bytes{};
  for (std::size_t i = 0; i < keys.size(); ++i)
    store_be<std::uint16_t>(&bytes[2 * i], raw(keys[i]));
  on_block(name, Look::kPKeys, bytes);
  for (std::size_t i = 0; i < keys.size(); ++i)
    keys[i] = PKey{load_be<std::uint16_t>(&bytes[2 * i])};
}

std::uint64_t Encoder::on_number(const Number& field, std::uint64_t value) {
  for (unsigned left = field.bits; left > 0;) {
    if (free_bits_ == 0) {
      bytes.push_back(0);
      free_bits_ = 8;
    }
    const unsigned taken = std::min(left, free_bits_);
    left -= taken;
    free_bits_ -= taken;
    bytes.back() |= (value >> left & ((1U << taken) - 1)) << free_bits_;
  }
  return value;
}

void Encoder::on_block(std::string_view /*name*/, Look /*look*/, ByteSpan value) {
  bytes.insert(bytes.end(), value.begin(), value.end());
}

std::uint64_t Decoder::on_number(const Number& field, std::uint64_t /*value*/) {
  std::size_t at = position_;
  position_ += field.bits;
  if (ran_short()) return 0;
  std::uint64_t value = 0;
  while (at < position_) {
    const std::size_t in_byte = 8 - at % 8;
    const std::size_t taken = std::min(in_byte, position_ - at);
    value = value << taken | (bytes_[at / 8] >> (in_byte - taken) & ((1U << taken) - 1));
    at += taken;
  }
  return value;
}

void Decoder::on_block(std::string_view /*name*/, Look /*look*/, ByteSpan value) {
  const std::size_t at = position_ / 8;
  position_ += value.size() * 8;
  if (!ran_short()) std::ranges::copy(bytes_.subspan(at, value.size()), value.begin());
}

std::uint64_t Describer::on_number(const Number& field, std::uint64_t value) {
  if (field.name.empty()) return value;
  fields.push_back(
      {field.name,
       field.hex ? fmt::format("0x{:0{}x}", value, (field.bits + 3) / 4) : std::to_string(value),
       value});
  return value;
}

void Describer::on_block(std::string_view name, Look look, ByteSpan value) {
  fields.push_back({name,
                    look == Look::kGid     ? to_string(load<Gid>(value.data()))
                    : look == Look::kText  ? printable(value)
                    : look == Look::kPKeys ? as_pkeys(value)
                                           : as_digits(value),
                    std::nullopt});
}

}  // namespace ibpmd::mad
