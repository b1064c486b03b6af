// Opens what a simulated host has below /dev/infiniband and /sys/class/infiniband*.
// These return a descriptor, or throw Errno.
#pragma once

#include <cstdint>
#include <string>

namespace ibpmd::sim {

int open_verbs(uint32_t number);
int open_umad(uint32_t number, int flags);
int open_issm(uint32_t number, int flags);

// Whether the process is on a simulated host, and the path is one that the simulator provides.
bool is_redirected(const char* path) noexcept;
std::string redirect(const char* path);
// `read_once` is for a reader whose read() the simulator does not see.
int open_redirected(const char* path, int flags, bool read_once);

}  // namespace ibpmd::sim
