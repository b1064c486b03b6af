// For tests that link the driver, and so can call rte_pmd_ib.h.
#pragma once

#include <arpa/inet.h>
#include <rte_pmd_ib.h>

#include <algorithm>

#include "support/port.hpp"

namespace ibpmd::test {

// Until this holds, frames from `address` can have the source MAC of a stranger. A sender that has
// overheard `port` waits only 250 ms for the service there to answer its introduction.
inline bool gets_to_know(const Port& port, const std::string& address) {
  const auto is_it = [&](const rte_pmd_ib_neighbour& neighbour) {
    std::array<char, INET6_ADDRSTRLEN> text{};
    inet_ntop(neighbour.ip.version == 4 ? AF_INET : AF_INET6, neighbour.ip.bytes, text.data(),
              text.size());
    return neighbour.lid != 0 && address == text.data();
  };
  return eventually([&] {
    std::array<rte_pmd_ib_neighbour, 64> known{};
    return rte_pmd_ib_get_neighbours(port.id(), known.data(), known.size()) > 0 &&
           std::ranges::any_of(known, is_it);
  });
}

}  // namespace ibpmd::test
