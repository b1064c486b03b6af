// The addition to ARP and ND: whatever is accepted names only QPs that it lists, and comes back.
#include <cstdlib>

#include "ibpmd/ipoib/wire/steering.hpp"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using ibpmd::ipoib::Steering;
  const auto steering = Steering::parse({data, size});
  if (!steering) return 0;
  for (const std::uint8_t index : steering->table()) {
    if (index >= steering->qpns.size()) std::abort();
  }
  if (Steering::parse(steering->to_bytes()) != steering) std::abort();
  return 0;
}
