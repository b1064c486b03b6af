// One walk over an attribute's fields serves to encode, decode and describe it.
#pragma once

#include "ibpmd/mad/attributes.hpp"

namespace ibpmd::mad {

class Codec {
 public:
  template <class T>
  void number(std::string_view name, T& value, unsigned bits) {
    value = static_cast<T>(on_number({name, bits, false}, static_cast<std::uint64_t>(value)));
  }
  // A number that people read in hexadecimal.
  template <class T>
  void hex(std::string_view name, T& value, unsigned bits) {
    value = static_cast<T>(on_number({name, bits, true}, static_cast<std::uint64_t>(value)));
  }
  void reserved(unsigned bits) { on_number({"", bits, false}, 0); }

  // These start on a byte.
  void block(std::string_view name, Gid& gid) { on_block(name, Look::kGid, gid.bytes); }
  void block(std::string_view name, ByteSpan bytes) { on_block(name, Look::kBytes, bytes); }
  void block(std::string_view name, std::string& text);
  void block(std::string_view name, std::array<PKey, 32>& keys);

 protected:
  struct Number {
    std::string_view name;  // Empty for reserved bits.
    unsigned bits;
    bool hex;
  };
  enum class Look : std::uint8_t { kBytes, kGid, kText, kPKeys };

  ~Codec() = default;
  // Each gets the field's value, and leaves its new one.
  virtual std::uint64_t on_number(const Number& field, std::uint64_t value) = 0;
  virtual void on_block(std::string_view name, Look look, ByteSpan value) = 0;
};

class Encoder final : public Codec {
 public:
  Bytes bytes;

 private:
  std::uint64_t on_number(const Number& field, std::uint64_t value) override;
  void on_block(std::string_view name, Look look, ByteSpan value) override;

  unsigned free_bits_ = 0;  // In the last byte.
};

class Decoder final : public Codec {
 public:
  explicit Decoder(ByteView bytes) noexcept : bytes_{bytes} {}
  [[nodiscard]] bool ran_short() const noexcept { return position_ > bytes_.size() * 8; }

 private:
  std::uint64_t on_number(const Number& field, std::uint64_t value) override;
  void on_block(std::string_view name, Look look, ByteSpan value) override;

  ByteView bytes_;
  std::size_t position_ = 0;  // In bits.
};

class Describer final : public Codec {
 public:
  std::vector<Field> fields;

 private:
  std::uint64_t on_number(const Number& field, std::uint64_t value) override;
  void on_block(std::string_view name, Look look, ByteSpan value) override;
};

}  // namespace ibpmd::mad
