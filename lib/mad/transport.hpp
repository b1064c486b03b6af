// What carries single MADs for the engine. UmadPort is the real one.
#pragma once

#include <array>

#include "ibpmd/mad/message.hpp"

namespace ibpmd::mad {

inline constexpr std::size_t kMadSize = 256;

struct Datagram {
  Address peer;
  std::size_t size = kMadSize;  // As received: more than kMadSize when `bytes` holds only a part.
  std::array<std::uint8_t, kMadSize> bytes{};
};

// No call may block.
class IBPMD_MAD_API Transport {
 public:
  virtual ~Transport() = default;

  // Returns 0 or an errno. The kernel drops answers that come later than `answer_within`, which
  // is zero for a MAD that expects none.
  virtual int send(const Datagram& datagram, Duration answer_within) = 0;

  // False when nothing is waiting.
  virtual bool receive(Datagram& datagram) = 0;

  // True for ever, once a send or a receive has found the device removed.
  [[nodiscard]] virtual bool gone() const noexcept = 0;
};

}  // namespace ibpmd::mad
