// The direct path: writes mlx5 WQEs and reads completions without libmlx5. The layouts
// are those of <infiniband/mlx5dv.h>; each barrier is where libmlx5 has one.
#pragma once

#include <rte_atomic.h>

#include <algorithm>
#include <array>

#include "hca/addresses.hpp"

namespace ibpmd::driver::hca {

namespace mlx5 {

// The adapter writes this byte last. Its low bit flips on each pass over the ring.
[[nodiscard]] inline std::uint8_t opcode_and_owner(const mlx5_cqe64& cqe) noexcept {
#ifdef __SANITIZE_THREAD__
  return __atomic_load_n(&cqe.op_own, __ATOMIC_ACQUIRE);  // It does not know rte_io_rmb().
#else
  return __atomic_load_n(&cqe.op_own, __ATOMIC_RELAXED);
#endif
}

[[nodiscard]] inline bool is_ours(std::uint8_t op_own, std::uint8_t pass) noexcept {
  return (op_own & MLX5_CQE_OWNER_MASK) == pass && op_own >> 4 != MLX5_CQE_INVALID;
}

// Orders stores against the doorbell register, which is write-combining, and pushes them out. On
// Arm rte_wmb() is a DMB, which only orders; rdma-core's mmio_flush_writes() is a DSB.
inline void flush_writes() noexcept {
#ifdef __aarch64__
  asm volatile("dsb st" ::: "memory");
#else
  rte_wmb();
#endif
}

inline void write_record(__be32& record, std::uint32_t value) noexcept {
  __atomic_store_n(&record, big_endian(value), __ATOMIC_RELEASE);
}

[[gnu::cold, gnu::noinline]] inline void report(CompletionFault& fault, const mlx5_cqe64& cqe,
                                                bool sending) noexcept {
  rte_io_rmb();
  fault.raise(CompletionFault::Kind::kSyndrome, sending, load<mlx5_err_cqe>(&cqe).syndrome);
}

inline void write_pointer(void* segment, const Sge& sge) noexcept {
  static_assert(offsetof(mlx5_wqe_data_seg, lkey) == offsetof(mlx5_wqe_data_seg, byte_count) + 4);
  auto* pointer = static_cast<mlx5_wqe_data_seg*>(segment);
  store_be<std::uint64_t>(pointer, std::uint64_t{sge.length} << 32 | sge.lkey);
  store_be<std::uint64_t>(&pointer->addr, reinterpret_cast<std::uintptr_t>(sge.data));
}

}  // namespace mlx5

// Every entry takes two blocks, so none wraps and an entry's place follows from its number.
class Mlx5SendRing {
 public:
  // Asking for a completion costs the adapter a write to the host, so only few do.
  static constexpr std::uint32_t kSignalEvery = 32;
  static constexpr bool kPollsThroughProvider = false;

  // Writes consecutive entries that do not wrap. Lives in registers during a burst.
  class Run {
   public:
    // What a route gives to each request. Here it has been built already.
    using Destination = ipoib::Route;
    [[nodiscard]] static Destination destination(ipoib::Route route) noexcept { return route; }

    template <Simd Level>
    [[gnu::always_inline]] void post_inline(Destination route, IpoibHeader header,
                                            const std::uint8_t* payload,
                                            std::size_t length) noexcept {
      static_assert(kInlineLeadIn + kMaxInlinePayload == MLX5_SEND_WQE_BB);
      const std::size_t inlined = kIpoibHeaderSize + length;
      std::uint8_t* const data = entry_ + MLX5_SEND_WQE_BB;
      write_address<Level>(route);
      copy_64<Level>(data, payload - kInlineLeadIn);
      store_be<std::uint32_t>(data, MLX5_INLINE_SEG + inlined);
      store(data + sizeof(mlx5_wqe_inl_data_seg), header);
      finish((sizeof(mlx5_wqe_inl_data_seg) + inlined + 15) / 16);
    }

    template <Simd Level>
    [[gnu::always_inline]] void post(Destination route, IpoibHeader header,
                                     std::span<const Sge> sges) noexcept {
      std::uint8_t* data = entry_ + MLX5_SEND_WQE_BB;
      write_address<Level>(route);
      store(data, std::array{big_endian(MLX5_INLINE_SEG + kIpoibHeaderSize), raw(header)});
      for (const Sge& sge : sges) mlx5::write_pointer(data += 16, sge);
      finish(1 + sges.size());
    }

    // An entry that sends nothing, to carry a request for a completion.
    void post_nop() noexcept {
      constexpr std::uint64_t kToNop = std::uint64_t{MLX5_OPCODE_SEND ^ MLX5_OPCODE_NOP} << 32;
      for (unsigned block = 0; block < 2; ++block) {
        std::memset(entry_, 0, sizeof(mlx5_wqe_ctrl_seg));
        store_be<std::uint64_t>(entry_, (control_ ^ kToNop) - kAddressUnits + 1);
        control_ += kNextBlock;
        entry_ += MLX5_SEND_WQE_BB;
      }
    }

   private:
    friend Mlx5SendRing;
    static constexpr std::uint64_t kNextBlock = std::uint64_t{1} << 40;
    // The control segment and the address vector, in the 16-byte units of a request's size.
    static constexpr unsigned kAddressUnits = MLX5_SEND_WQE_BB / 16;

    // The first block, but for the first half of its control segment.
    template <Simd Level>
    [[gnu::always_inline]] void write_address(ipoib::Route route) noexcept {
      std::uint8_t* const vector = entry_ + sizeof(mlx5_wqe_ctrl_seg);
      constexpr std::size_t kGlobalPart = offsetof(mlx5_wqe_av, reserved0);
      static_assert(kGlobalPart + 32 == sizeof(mlx5_wqe_av));
      store(entry_ + sizeof control_, flags_and_qkey_);
      if (Addresses::is_self_contained(route)) [[likely]] {
        store(vector + offsetof(mlx5_wqe_av, dqp_dct), route);
        clear_32<Level>(vector + kGlobalPart);
        return;
      }
      const mlx5_wqe_av* const stored = ring_->addresses_.view_of(route).vector;
      store_be<std::uint32_t>(vector + offsetof(mlx5_wqe_av, dqp_dct),
                              Addresses::qpn_of(route) | MLX5_EXTENDED_UD_AV);
      store(vector + offsetof(mlx5_wqe_av, stat_rate_sl),
            load<std::uint32_t>(&stored->stat_rate_sl));
      copy_32<Level>(vector + kGlobalPart, stored->reserved0);
    }

    // `units` is the size of the data.
    [[gnu::always_inline]] void finish(std::uint64_t units) noexcept {
      store_be<std::uint64_t>(entry_, control_ + units);
      control_ += ring_->next_entry_;
      entry_ += 2 * MLX5_SEND_WQE_BB;
    }

    U64x2 flags_and_qkey_;  // The control segment's second half, and the vector's first word.
    std::uint8_t* entry_;
    std::uint64_t control_;  // Its first half, in host order: block, opcode, QPN and size.
    const Mlx5SendRing* ring_;
  };

  Mlx5SendRing(const QueueView& queue, const Addresses& addresses, CompletionFault& fault) noexcept
      : blocks_{static_cast<std::uint8_t*>(queue.direct_qp.sq.buf)},
        first_control_{std::uint64_t{MLX5_OPCODE_SEND} << 32 | raw(queue.qpn) << 8 |
                       Run::kAddressUnits},
        addresses_{addresses},
        cqes_{static_cast<const mlx5_cqe64*>(queue.direct_cq.buf)},
        cq_record_{queue.direct_cq.dbrec},
        send_record_{&queue.direct_qp.dbrec[MLX5_SND_DBR]},
        doorbell_{static_cast<std::uint8_t*>(queue.direct_qp.bf.reg)},
        fault_{fault},
        block_mask_{queue.direct_qp.sq.wqe_cnt - 1},
        doorbell_size_{queue.direct_qp.bf.size},
        cq_size_{queue.direct_cq.cqe_cnt} {}

  [[nodiscard]] static constexpr std::uint32_t max_inline() noexcept { return kMaxInlinePayload; }
  // Entries, counted from the first ever.
  [[nodiscard]] std::uint32_t written() const noexcept { return written_; }

  // How many entries the next run may have, if the ring has room: at least one.
  [[nodiscard]] std::uint32_t longest_run() const noexcept {
    return ((~(2 * written_) & block_mask_) + 1) / 2;
  }
  [[nodiscard]] Run begin_run() const noexcept {
    Run run;
    run.flags_and_qkey_ = U64x2{0, big_endian(std::uint64_t{raw(addresses_.qkey())} << 32)};
    run.entry_ = block(2 * written_);
    run.control_ = first_control_ + (2 * written_ & 0xffff) * Run::kNextBlock;
    run.ring_ = this;
    return run;
  }
  void end_run(std::uint32_t entries) noexcept { written_ += entries; }

  // Rings the doorbell for the entries written since the last call, of which there are some.
  void commit(bool signal) noexcept {
    const std::uint32_t end = 2 * written_;
    std::uint8_t* last = block(end - 2);
    if (last[3] == MLX5_OPCODE_NOP) [[unlikely]] {
      last = block(end - 1);
    }
    const auto doorbell = load<std::uint64_t>(last);
    if (signal) last[offsetof(mlx5_wqe_ctrl_seg, fm_ce_se)] = MLX5_WQE_CTRL_CQ_UPDATE;
    auto* const target = reinterpret_cast<std::uint64_t*>(doorbell_ + doorbell_offset_);
    doorbell_offset_ ^= doorbell_size_;
    rte_io_wmb();
    mlx5::write_record(*send_record_, end & 0xffff);
    mlx5::flush_writes();
    __atomic_store_n(target, doorbell, __ATOMIC_RELEASE);
    mlx5::flush_writes();
  }

  // How many entries, counted from the first ever, the adapter has finished with.
  [[nodiscard]] std::uint32_t completed() noexcept {
    const mlx5_cqe64* newest = nullptr;
    for (;; ++consumed_) {
      const mlx5_cqe64& cqe = cqes_[consumed_ & (cq_size_ - 1)];
      const std::uint8_t pass = (consumed_ & cq_size_) != 0;
      const std::uint8_t op_own = mlx5::opcode_and_owner(cqe);
      if (op_own != (MLX5_CQE_REQ << 4 | pass)) {
        if (!mlx5::is_ours(op_own, pass)) break;
        if (op_own >> 4 != MLX5_CQE_REQ) {
          mlx5::report(fault_, cqe, true);
          break;
        }
      }
      newest = &cqe;
    }
    if (newest == nullptr) return completed_;
    rte_io_rmb();
    // It names its entry's first block, in 16 bits, and stands for all earlier entries too.
    const auto blocks =
        static_cast<std::uint16_t>(big_endian(newest->wqe_counter) - 2 * completed_);
    completed_ += blocks / 2U + 1;
    mlx5::write_record(*cq_record_, consumed_ & 0xffffff);
    return completed_;
  }

  // What completed() last returned.
  [[nodiscard]] std::uint32_t seen_completed() const noexcept { return completed_; }

 private:
  [[nodiscard]] std::uint8_t* block(std::uint32_t number) const noexcept {
    return blocks_ + std::size_t{number & block_mask_} * MLX5_SEND_WQE_BB;
  }

  std::uint8_t* blocks_;
  std::uint64_t first_control_;
  // Not a constant, which x86 would load anew for each packet: it does not fit an instruction.
  std::uint64_t next_entry_ = 2 * Run::kNextBlock;
  const Addresses& addresses_;
  const mlx5_cqe64* cqes_;
  __be32* cq_record_;
  __be32* send_record_;
  std::uint8_t* doorbell_;
  CompletionFault& fault_;
  std::uint32_t block_mask_;
  std::uint32_t written_ = 0;
  std::uint32_t doorbell_size_;
  std::uint32_t doorbell_offset_ = 0;
  std::uint32_t cq_size_;
  std::uint32_t consumed_ = 0;
  std::uint32_t completed_ = 0;
};

// WQEs complete in order, so one number gives the place in both the work queue and the CQ, whose
// size is a multiple of it.
class Mlx5ReceiveRing {
 public:
  // Completions are read where the adapter writes them, so only before consume().
  static constexpr bool kCopiesCompletions = false;

  // Those of a batch.
  class Completions {
   public:
    [[nodiscard, gnu::always_inline]] Completion one(std::size_t index) const noexcept {
      const mlx5_cqe64& cqe = cqes_[index];
      const std::uint32_t flags_and_qpn = big_endian(cqe.flags_rqpn);
      return {big_endian(cqe.byte_cnt), Lid{big_endian(cqe.slid)}, Qpn{flags_and_qpn & 0xffffff},
              (cqe.flags_rqpn & big_endian(kGrhFlags)) != 0};
    }

    [[nodiscard, gnu::always_inline]] FourCompletions four(std::size_t first) const noexcept {
      const auto cqes = four_of([&](int lane) { return cqes_ + first + lane; });
      static_assert(offsetof(mlx5_cqe64, flags_rqpn) == offsetof(mlx5_cqe64, slid) + 2);
      const U32x4 slids_and_flags = big_endian(words_at(cqes, offsetof(mlx5_cqe64, slid)));
      return {big_endian(words_at(cqes, offsetof(mlx5_cqe64, byte_cnt))), slids_and_flags >> 16,
              slids_and_flags & kEach<(kGrhFlags >> 16)>};
    }

   private:
    friend Mlx5ReceiveRing;
    static constexpr std::uint32_t kGrhFlags = 3U << 28;
    const mlx5_cqe64* cqes_;
  };

  // Consecutive entries that do not wrap.
  class Batch {
   public:
    // For a ring whose entries have two SGEs, of which the second never changes.
    void set_only_address(std::size_t index, const void* data) const noexcept {
      entries_[index * 2].addr = big_endian<std::uint64_t>(reinterpret_cast<std::uintptr_t>(data));
    }
    void set_address(std::size_t index, unsigned sge, const void* data) const noexcept {
      entries_[index * stride_ + sge].addr =
          big_endian<std::uint64_t>(reinterpret_cast<std::uintptr_t>(data));
    }
    void set_lkey(unsigned index, unsigned sge, std::uint32_t lkey) const noexcept {
      entries_[index * stride_ + sge].lkey = big_endian(lkey);
    }

    Completions completions;
    unsigned size;

   private:
    friend Mlx5ReceiveRing;
    std::uint32_t stride_;
    mlx5_wqe_data_seg* entries_;
  };

  // Every entry starts as a copy of `layout`.
  Mlx5ReceiveRing(const QueueView& queue, std::span<const Sge> layout,
                  CompletionFault& fault) noexcept
      : cqes_{static_cast<const mlx5_cqe64*>(queue.direct_cq.buf)},
        entries_{static_cast<mlx5_wqe_data_seg*>(queue.direct_qp.rq.buf)},
        cq_record_{queue.direct_cq.dbrec},
        receive_record_{&queue.direct_qp.dbrec[MLX5_RCV_DBR]},
        fault_{fault},
        size_{queue.entries},
        cq_size_{queue.direct_cq.cqe_cnt},
        stride_{queue.direct_qp.rq.stride / static_cast<std::uint32_t>(sizeof *entries_)} {
    const Sge end_of_list{nullptr, 0, MLX5_INVALID_LKEY};
    for (std::uint32_t at = 0; at < size_ * stride_; ++at) {
      const std::uint32_t sge = at % stride_;
      mlx5::write_pointer(&entries_[at], sge < layout.size() ? layout[sge] : end_of_list);
    }
  }

  // The next `count` WQEs to post, which must be vacant and not reach past the ring's end.
  [[nodiscard]] Batch vacant(unsigned count) const noexcept {
    Batch batch;
    batch.size = count;
    batch.stride_ = stride_;
    batch.completions.cqes_ = &cqes_[consumed_ & (cq_size_ - 1)];
    batch.entries_ = &entries_[(posted_ & (size_ - 1)) * stride_];
    return batch;
  }

  void post(const Batch& batch) noexcept {
    posted_ += batch.size;
    rte_io_wmb();
    mlx5::write_record(*receive_record_, posted_ & 0xffff);
  }

  // The oldest completed entries: at most `limit`, which must not reach past the ring's end.
  [[nodiscard]] Batch completed(unsigned limit) noexcept {
    Batch batch = vacant(0);
    const std::uint8_t pass = (consumed_ & cq_size_) != 0;
    const std::uint8_t received = MLX5_CQE_RESP_SEND << 4 | pass;
    const mlx5_cqe64* const end = batch.completions.cqes_ + limit;
    const mlx5_cqe64* next = batch.completions.cqes_;
    const auto is_new = [&](int lane) { return mlx5::opcode_and_owner(next[lane]) == received; };
    for (const mlx5_cqe64* const fours_end = next + (limit & ~3U); next != fours_end; next += 4) {
      if (!is_new(0) || !is_new(1) || !is_new(2) || !is_new(3)) break;
    }
    for (; next != end; ++next) {
      const std::uint8_t op_own = mlx5::opcode_and_owner(*next);
      if (op_own == received) [[likely]] {
        continue;
      }
      if (!mlx5::is_ours(op_own, pass)) break;
      // Any peer may add immediate data or ask for an event. IPoIB ignores both.
      if (op_own >> 4 == MLX5_CQE_RESP_SEND || op_own >> 4 == MLX5_CQE_RESP_SEND_IMM) continue;
      mlx5::report(fault_, *next, false);
      break;
    }
    rte_io_rmb();
    batch.size = next - batch.completions.cqes_;
    return batch;
  }

  // Frees the batch's CQEs. Do so before its WQEs are posted again, so that the CQ cannot overrun.
  void consume(const Batch& batch) noexcept {
    consumed_ += batch.size;
    mlx5::write_record(*cq_record_, consumed_ & 0xffffff);
  }
  // While no other WQE is vacant.
  void repost(const Batch& batch) noexcept {
    consume(batch);
    post(batch);
  }

 private:
  const mlx5_cqe64* cqes_;
  mlx5_wqe_data_seg* entries_;
  __be32* cq_record_;
  __be32* receive_record_;
  CompletionFault& fault_;
  std::uint32_t size_;
  std::uint32_t cq_size_;
  std::uint32_t stride_;
  std::uint32_t posted_ = 0;
  std::uint32_t consumed_ = 0;
};

}  // namespace ibpmd::driver::hca
