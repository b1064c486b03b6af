// Makes the driver's allocations fail, one at a time.
#pragma once

#include <cstddef>

namespace ibpmd::test {

// Background threads allocate in no fixed order, so allocations are told apart by their call
// stacks. Arming it again and again, until nothing fails, fails each of them once.
class AllocationFaults {
 public:
  AllocationFaults();
  AllocationFaults(const AllocationFaults&) = delete;
  ~AllocationFaults() { disarm(); }

  // Fails the driver's next allocation from a call stack that has not failed yet.
  void arm();
  // Whether one has failed since arm().
  bool disarm();
  [[nodiscard]] std::size_t failures() const;
};

}  // namespace ibpmd::test
