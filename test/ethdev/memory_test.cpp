// Every kind of memory that an mbuf can point to.
#include <rte_dev.h>
#include <rte_malloc.h>
#include <sys/mman.h>

#include <cstring>

#include "ethdev/fixture.hpp"

namespace ibpmd::test {
namespace {

constexpr std::size_t kExternalSize = 1 << 16;

class MemoryKinds : public OnEachPath {
 protected:
  // Returns how many bytes the adapter fetched through pointers.
  std::uint64_t expect_arrival(rte_mbuf* mbuf) {
    const Frame frame = frame_of(mbuf);
    const std::uint64_t before = adapter_counters().payload_bytes;
    sender->send({&mbuf, 1});
    EXPECT_EQ(without_macs(receiver->receive_udp(1).at(0)), without_macs(frame));
    return adapter_counters().payload_bytes - before;
  }

  // Sends a frame that lies at `buffer`, and waits until the driver lets go of it.
  void send_from(void* buffer, std::uint32_t sequence) {
    const Frame frame = udp_frame(flow, sequence, 1400);
    std::memcpy(buffer, frame.data(), frame.size());
    released = false;
    shared.free_cb = [](void*, void* flag) { *static_cast<std::atomic<bool>*>(flag) = true; };
    shared.fcb_opaque = &released;
    rte_mbuf_ext_refcnt_set(&shared, 1);
    rte_mbuf* mbuf = rte_pktmbuf_alloc(pool.get());
    rte_pktmbuf_attach_extbuf(mbuf, buffer, reinterpret_cast<rte_iova_t>(buffer), 2048, &shared);
    rte_pktmbuf_append(mbuf, frame.size());
    expect_arrival(mbuf);
    EXPECT_TRUE(eventually([&] {
      rte_eth_tx_done_cleanup(sender->id(), 0, 0);
      return released.load();
    }));
  }

  rte_mbuf_ext_shared_info shared{};
  std::atomic<bool> released = false;
};
INSTANTIATE_TEST_SUITE_P(, MemoryKinds, testing::Values("direct", "verbs"),
                         [](const auto& path) { return path.param; });

TEST_P(MemoryKinds, SeveralPoolsCreatedAfterTheStartShareAQueue) {
  connect();
  const std::array<Pool, 3> later = {Pool{{.mbufs = 63}}, Pool{{.mbufs = 63}}, Pool{{.mbufs = 63}}};
  for (unsigned sequence = 0; sequence < 30; ++sequence) {
    expect_arrival(later[sequence % later.size()].mbuf(udp_frame(flow, sequence, 1400)));
  }
  sender.reset();
}

TEST_P(MemoryKinds, ClonesAreSentAndTheirOriginalIsUntouched) {
  connect();
  const Frame frame = udp_frame(flow, 1, 1400);
  const Mbuf original{pool.mbuf(frame)};
  for (int i = 0; i < 3; ++i) expect_arrival(rte_pktmbuf_clone(original.get(), pool.get()));
  sender.reset();
  EXPECT_EQ(frame_of(original.get()), frame);
  EXPECT_EQ(rte_mbuf_refcnt_read(original.get()), 1);
}

TEST_P(MemoryKinds, ExternalBuffersAreSentFromDpdksHeapAndFromUnregisteredMemory) {
  connect();
  const std::unique_ptr<void, void (*)(void*)> in_heap{rte_malloc(nullptr, 2048, 0), rte_free};
  send_from(in_heap.get(), 1);
  send_from(Frame(2048).data(), 2);
}

TEST_P(MemoryKinds, MappedExternalMemoryIsRegisteredUntilItIsUnmapped) {
  connect();
  rte_eth_dev_info info{};
  ASSERT_EQ(rte_eth_dev_info_get(sender->id(), &info), 0);
  void* area = nullptr;
  for (std::uint32_t round = 0; round < 2; ++round) {  // New pages at one address.
    area = mmap(area, kExternalSize, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    const auto iova = reinterpret_cast<rte_iova_t>(area);
    const std::uint64_t regions = adapter_counters().mrs;
    ASSERT_EQ(rte_extmem_register(area, kExternalSize, nullptr, 0, getpagesize()), 0);
    ASSERT_EQ(rte_dev_dma_map(info.device, area, iova, kExternalSize), 0);
    EXPECT_TRUE(eventually([&] {
      send_from(area, round);
      return adapter_counters().mrs > regions;
    }));
    send_from(area, round);
    ASSERT_EQ(rte_dev_dma_unmap(info.device, area, iova, kExternalSize), 0);
    ASSERT_EQ(rte_extmem_unregister(area, kExternalSize), 0);
    munmap(area, kExternalSize);
    EXPECT_TRUE(eventually([&] { return adapter_counters().mrs == regions; }));
  }
}

TEST_P(MemoryKinds, CleanupReturnsAWholeSmallPoolWithItsUnsignalledTail) {
  connect();
  const Pool small{{.mbufs = 45}};
  for (unsigned round = 0; round < 3; ++round) {
    std::vector<rte_mbuf*> mbufs;
    for (const Frame& frame : udp_frames(flow, 45, 1400)) mbufs.push_back(small.mbuf(frame));
    sender->send(std::span{mbufs}.first(44));
    sender->send(std::span{mbufs}.last(1));
    receiver->receive_udp(45);
    EXPECT_TRUE(eventually([&] {
      EXPECT_GE(rte_eth_tx_done_cleanup(sender->id(), 0, 0), 0);
      return small.in_use() == 0;
    }));
  }
  sender.reset();
}

using OnHugepages = PortPair;

TEST_F(OnHugepages, PagesThatArePluggedAndUnpluggedAreFollowed) {
  connect();
  const std::uint64_t locked = adapter_counters().locked_bytes;
  for (std::uint32_t round = 0; round < 5; ++round) {
    {
      const Pool plugged{{.mbufs = 16383}};
      std::vector<rte_mbuf*> mbufs;
      for (const Frame& frame : udp_frames(flow, 16383, 600)) mbufs.push_back(plugged.mbuf(frame));
      const auto send_from_all_over = [&] {
        for (std::size_t index = 0; index < mbufs.size(); index += 500) {
          rte_mbuf_refcnt_update(mbufs[index], 1);
          sender->send(std::span{mbufs}.subspan(index, 1));
          EXPECT_EQ(intact_sequence(receiver->receive_udp(1).at(0)), index);
        }
      };
      send_from_all_over();
      EXPECT_TRUE(
          eventually([&] { return adapter_counters().locked_bytes > locked + (30 << 20); }));
      send_from_all_over();
      rte_pktmbuf_free_bulk(mbufs.data(), mbufs.size());
      ASSERT_TRUE(eventually([&] {
        rte_eth_tx_done_cleanup(sender->id(), 0, 0);
        return plugged.in_use() == 0;
      }));
    }
    EXPECT_TRUE(eventually([&] { return adapter_counters().locked_bytes < locked + (9 << 20); }));
    expect_traffic();
  }
}

}  // namespace
}  // namespace ibpmd::test
