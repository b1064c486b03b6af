// The primary's side of bursts in secondary processes: it answers them, and knows which are alive.
#pragma once

#include <optional>

#include "multiprocess/protocol.hpp"

namespace ibpmd::driver::multiprocess {

// Call it at each probe. Throws.
void answer_secondaries();

// Lets secondary processes attach to a data path, for as long as it lives. The descriptors must
// outlast it.
class Offer {
 public:
  Offer(std::uint16_t port_id, int alarm, int device);
  Offer(const Offer&) = delete;
  ~Offer();

 private:
  const std::uint16_t port_id_;
};

// Waits, without limit, until no secondary holds the device of an offer that has ended. Only then
// does closing it end the objects that the adapter has refused to destroy.
void wait_until_let_go(std::uint16_t port_id) noexcept;

// Of those that have made a burst.
struct Census {
  std::size_t alive = 0;
  std::uint64_t deaths = 0;
};
// It makes no system call while none is alive.
[[nodiscard]] Census take_census() noexcept;
// By the last census.
[[nodiscard]] bool is_dead(Process process) noexcept;

}  // namespace ibpmd::driver::multiprocess
