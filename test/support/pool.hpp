// An mbuf pool that knows whether every mbuf is home.
#pragma once

#include <rte_mbuf.h>

#include <cstdint>
#include <span>

#include "support/frames.hpp"

namespace ibpmd::test {

struct PoolOptions {
  unsigned mbufs = 4095;
  unsigned cache = 0;
  std::uint16_t buffer_size = RTE_MBUF_DEFAULT_BUF_SIZE;
  // Back to back, as on hugepages. On small pages DPDK otherwise gives each mbuf a page, which puts
  // every header in the same few cache sets.
  bool packed = false;
  bool single_threaded = false;  // For one producer and one consumer.
  // With operations of its own, which fail the test on any thread but the application's.
  bool guarded = false;
};

// Declare it before the ports that use it. Its destructor fails the running test, or else the
// program, when an mbuf is still out or came home twice.
class Pool {
 public:
  explicit Pool(const PoolOptions& options = {});
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool();

  // Makes the caller one of the application's threads, as the maker of a pool is.
  static void admit_this_thread();

  [[nodiscard]] rte_mempool* get() const { return pool_; }
  [[nodiscard]] unsigned in_use() const { return rte_mempool_in_use_count(pool_); }
  // Every mbuf is in the pool exactly once. Call it only while no other thread uses the pool.
  [[nodiscard]] bool all_home() const;
  // For a test that frees the pool with mbufs out on purpose.
  void allow_missing_mbufs() { checked_ = false; }

  // A copy of `frame`, chained if it is longer than a buffer. Throws when the pool is empty.
  [[nodiscard]] rte_mbuf* mbuf(std::span<const std::uint8_t> frame) const;

 private:
  rte_mempool* pool_;
  bool checked_ = true;
};

// The bytes of every segment.
Frame frame_of(const rte_mbuf* mbuf);

}  // namespace ibpmd::test
