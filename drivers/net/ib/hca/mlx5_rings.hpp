// The direct path: writes mlx5 WQEs and reads completions without libmlx5. The layouts
// are those of <infiniband/mlx5dv.h>; each barrier is where libmlx5 has one.
#pragma once

#include <rte_atomic.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "hca/addresses.hpp"
#include "multiprocess/process.hpp"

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

// The datagrams in a receive CQ, from where its doorbell record says that it has been read.
[[nodiscard]] inline std::uint32_t count_unread(const mlx5dv_cq& cq) noexcept {
  const std::uint32_t first = big_endian(*cq.dbrec);
  for (std::uint32_t at = first;; ++at) {
    const std::uint8_t op_own =
        opcode_and_owner(static_cast<const mlx5_cqe64*>(cq.buf)[at & (cq.cqe_cnt - 1)]);
    if (!is_ours(op_own, (at & cq.cqe_cnt) != 0) || op_own >> 4 == MLX5_CQE_RESP_ERR) {
      return at - first;
    }
  }
}

}  // namespace mlx5

// A WQE takes one block if it has the compact address vector and at most one pointer, and else two.
// The ring has two blocks for each entry.
class Mlx5SendRing {
  static constexpr std::size_t kBlock = MLX5_SEND_WQE_BB;
  // A WQE's size is in units of 16 bytes.
  static constexpr unsigned kUnit = 16;
  static constexpr unsigned kBlockNumberShift = 40;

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
      static_assert(kInlineLeadIn + kMaxInlinePayload == kBlock);
      const std::size_t inlined = kIpoibHeaderSize + length;
      after_address<Level>(route, [&](unsigned units) {
        std::uint8_t* const data = entry_ + units * kUnit;
        copy_64<Level>(data, payload - kInlineLeadIn);
        store_be<std::uint32_t>(data, MLX5_INLINE_SEG + inlined);
        store(data + sizeof(mlx5_wqe_inl_data_seg), header);
        finish(units + (sizeof(mlx5_wqe_inl_data_seg) + inlined + kUnit - 1) / kUnit, 2);
      });
    }

    template <Simd Level>
    [[gnu::always_inline]] void post(Destination route, IpoibHeader header,
                                     std::span<const Sge> sges) noexcept {
      after_address<Level>(route, [&](unsigned units) {
        std::uint8_t* data = entry_ + units * kUnit;
        store(data, std::array{big_endian(MLX5_INLINE_SEG + kIpoibHeaderSize), raw(header)});
        for (const Sge& sge : sges) mlx5::write_pointer(data += kUnit, sge);
        units += 1 + sges.size();
        finish(units, units * kUnit > kBlock ? 2 : 1);
      });
    }

    // An entry that sends nothing, to carry a request for a completion.
    void post_nop() noexcept {
      constexpr std::uint64_t kToNop = std::uint64_t{MLX5_OPCODE_SEND ^ MLX5_OPCODE_NOP} << 32;
      std::memset(entry_, 0, sizeof(mlx5_wqe_ctrl_seg));
      control_ ^= kToNop;
      finish(1, 1);
      control_ ^= kToNop;
    }

   private:
    friend Mlx5SendRing;

    // Writes the second half of the control segment and the address vector, and calls `rest` with
    // the size so far.
    template <Simd Level, class Rest>
    [[gnu::always_inline]] void after_address(ipoib::Route route, const Rest& rest) noexcept {
      std::uint8_t* const vector = entry_ + sizeof(mlx5_wqe_ctrl_seg);
      constexpr std::size_t kGlobalPart = offsetof(mlx5_wqe_av, reserved0);
      static_assert(kGlobalPart == kUnit && kGlobalPart + 32 == sizeof(mlx5_wqe_av));
      store(entry_ + sizeof control_, flags_and_qkey_);
      if (Addresses::is_compact(route)) [[likely]] {
        store(vector + offsetof(mlx5_wqe_av, dqp_dct), route);
        return rest(2);
      }
      const mlx5_wqe_av* const stored = &ring_->addresses_.vector_of(route);
      store(vector + offsetof(mlx5_wqe_av, dqp_dct), route);
      store(vector + offsetof(mlx5_wqe_av, stat_rate_sl),
            load<std::uint32_t>(&stored->stat_rate_sl));
      copy_32<Level>(vector + kGlobalPart, stored->reserved0);
      rest(4);
    }

    [[gnu::always_inline]] void finish(std::uint64_t units, unsigned blocks) noexcept {
      store_be<std::uint64_t>(entry_, control_ + units);
      control_ += ring_->block_steps_[blocks - 1];
      last_ = std::exchange(entry_, entry_ + blocks * kBlock);
    }

    U64x2 flags_and_qkey_;  // The control segment's second half, and the vector's first word.
    std::uint8_t* entry_;
    std::uint8_t* last_;
    std::uint64_t control_;  // Its first half, in host order: block, opcode and QPN.
    const Mlx5SendRing* ring_;
  };

  Mlx5SendRing(const QueueView& queue, const Addresses& addresses, CompletionFault& fault) noexcept
      : blocks_{static_cast<std::uint8_t*>(queue.direct_qp.sq.buf)},
        first_control_{std::uint64_t{MLX5_OPCODE_SEND} << 32 | raw(queue.qpn) << 8},
        addresses_{addresses},
        cqes_{static_cast<const mlx5_cqe64*>(queue.direct_cq.buf)},
        cq_record_{queue.direct_cq.dbrec},
        send_record_{&queue.direct_qp.dbrec[MLX5_SND_DBR]},
        doorbell_{static_cast<std::uint8_t*>(queue.direct_qp.bf.reg)},
        signalled_ends_{queue.buffer.data() + queue.buffer.size()},
        fault_{fault},
        entry_mask_{queue.entries - 1},
        block_mask_{queue.direct_qp.sq.wqe_cnt - 1},
        doorbell_size_{queue.direct_qp.bf.size},
        cq_size_{queue.direct_cq.cqe_cnt},
        primary_doorbell_{doorbell_},
        doorbell_in_page_{reinterpret_cast<std::uintptr_t>(doorbell_) % getpagesize()} {}

  [[nodiscard]] static constexpr std::uint32_t max_inline() noexcept { return kMaxInlinePayload; }
  // Entries, counted from the first ever.
  [[nodiscard]] std::uint32_t written() const noexcept { return written_; }

  // How many entries the next run may have, if the ring has room: at least one.
  [[nodiscard]] std::uint32_t longest_run() const noexcept {
    return std::max(((~head_ & block_mask_) + 1) / 2, 1U);
  }
  [[nodiscard]] Run begin_run() noexcept {
    Run run;
    run.flags_and_qkey_ = U64x2{0, big_endian(std::uint64_t{raw(addresses_.qkey())} << 32)};
    run.entry_ = is_at_last_block() ? straddler_.data() : block(head_);
    run.last_ = last_;
    run.control_ = first_control_ | std::uint64_t{head_} << kBlockNumberShift;
    run.ring_ = this;
    return run;
  }
  void end_run(const Run& run, std::uint32_t entries) noexcept {
    const auto end = static_cast<std::uint16_t>(run.control_ >> kBlockNumberShift);
    written_ += entries;
    keep_store_order();
    last_ = run.last_;
    if (is_at_last_block() && entries != 0) [[unlikely]] {
      std::memcpy(last_ = block(head_), straddler_.data(), kBlock);
      if ((end & block_mask_) != 0) std::memcpy(blocks_, &straddler_[kBlock], kBlock);
    }
    head_ = end;
  }

  // Rings the doorbell for the entries written since the last call, of which there are some.
  void commit(bool signal) noexcept {
    const auto doorbell = load<std::uint64_t>(last_);
    if (signal) {
      last_[offsetof(mlx5_wqe_ctrl_seg, fm_ce_se)] = MLX5_WQE_CTRL_CQ_UPDATE;
      store(signalled_end(signalled_), written_);
      keep_store_order();
      ++signalled_;
    }
    auto* const target = reinterpret_cast<std::uint64_t*>(doorbell_ + doorbell_offset_);
    doorbell_offset_ ^= doorbell_size_;
    rte_io_wmb();
    mlx5::write_record(*send_record_, head_);
    mlx5::flush_writes();
    __atomic_store_n(target, doorbell, __ATOMIC_RELEASE);
    mlx5::flush_writes();
  }

  // How many entries, counted from the first ever, the adapter has finished with.
  [[nodiscard]] std::uint32_t completed() noexcept {
    const std::uint32_t before = consumed_;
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
    }
    if (consumed_ == before) return completed_;
    rte_io_rmb();
    // Each signalled WQE has one CQE, which stands for all earlier WQEs too.
    completed_ = load<std::uint32_t>(signalled_end(consumed_ - 1));
    mlx5::write_record(*cq_record_, consumed_ & 0xffffff);
    return completed_;
  }

  // What completed() last returned.
  [[nodiscard]] std::uint32_t seen_completed() const noexcept { return completed_; }

  // `page` is where a secondary process has mapped the doorbell's page. Null for the primary.
  void ring_at(void* page) noexcept {
    doorbell_ =
        page != nullptr ? static_cast<std::uint8_t*>(page) + doorbell_in_page_ : primary_doorbell_;
  }

  // After its user has died at any instruction. Entries from `committed` on are taken back, and a
  // commit that was under way is finished. Returns up to which entry CQEs will come.
  [[nodiscard]] std::uint32_t repair(std::uint32_t committed) noexcept {
    ring_at(nullptr);
    const auto last_signalled = [&] { return load<std::uint32_t>(signalled_end(signalled_ - 1)); };
    // With more CQEs to come, that word has been used again, and `completed_` is right.
    if (signalled_ - consumed_ < entry_mask_) {
      completed_ = load<std::uint32_t>(signalled_end(consumed_ - 1));
    }
    mlx5::write_record(*cq_record_, consumed_ & 0xffffff);
    const std::uint32_t announced = big_endian(*send_record_);
    if (std::exchange(written_, committed) != committed) {
      head_ = announced;
      last_ = nullptr;
    } else if (last_ != nullptr) {
      commit(head_ != announced && last_signalled() != written_);
    }
    return last_signalled();
  }

 private:
  [[nodiscard]] std::uint8_t* block(std::uint32_t number) const noexcept {
    return blocks_ + std::size_t{number & block_mask_} * kBlock;
  }
  [[nodiscard]] bool is_at_last_block() const noexcept { return (~head_ & block_mask_) == 0; }
  // What written() was when the WQE of that CQE was committed.
  [[nodiscard]] std::uint8_t* signalled_end(std::uint32_t cqe) const noexcept {
    return signalled_ends_ + (cqe & entry_mask_) * sizeof written_;
  }

  std::uint8_t* blocks_;
  std::uint8_t* last_ = nullptr;  // The newest WQE.
  std::uint64_t first_control_;
  // Not constants, which x86 would load anew for each packet: they do not fit an instruction.
  std::array<std::uint64_t, 2> block_steps_{1ULL << kBlockNumberShift, 2ULL << kBlockNumberShift};
  const Addresses& addresses_;
  const mlx5_cqe64* cqes_;
  __be32* cq_record_;
  __be32* send_record_;
  std::uint8_t* doorbell_;
  std::uint8_t* signalled_ends_;
  CompletionFault& fault_;
  std::uint32_t entry_mask_;
  std::uint32_t block_mask_;
  std::uint32_t head_ = 0;  // The next block, in the adapter's 16 bits.
  std::uint32_t written_ = 0;
  std::uint32_t doorbell_size_;
  std::uint32_t doorbell_offset_ = 0;
  std::uint32_t cq_size_;
  std::uint32_t signalled_ = 0;
  std::uint32_t consumed_ = 0;
  std::uint32_t completed_ = 0;
  std::uint8_t* const primary_doorbell_;
  const std::size_t doorbell_in_page_;
  // A WQE that starts in the ring's last block is put together here, since it may wrap.
  std::array<std::uint8_t, 2 * kBlock> straddler_{};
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

    // In ticks of the adapter's clock.
    [[nodiscard]] std::uint64_t timestamp(std::size_t index) const noexcept {
      return big_endian<std::uint64_t>(cqes_[index].timestamp);
    }

   private:
    friend Mlx5ReceiveRing;
    static constexpr std::uint32_t kGrhFlags = 3U << 28;
    const mlx5_cqe64* cqes_;
  };

  // Consecutive entries that do not wrap.
  class Batch {
   public:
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
      : cqes_{static_cast<mlx5_cqe64*>(queue.direct_cq.buf)},
        entries_{static_cast<mlx5_wqe_data_seg*>(queue.direct_qp.rq.buf)},
        cq_record_{queue.direct_cq.dbrec},
        receive_record_{&queue.direct_qp.dbrec[MLX5_RCV_DBR]},
        cq_doorbell_{static_cast<std::uint8_t*>(queue.direct_cq.cq_uar) + MLX5_CQ_DOORBELL},
        fault_{fault},
        cqn_{queue.direct_cq.cqn},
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
      if (accept_overlong(cqes_[next - cqes_])) continue;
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

  struct Position {
    std::uint32_t consumed;
    std::uint32_t posted;  // WQEs from there on.
  };
  // After its user has died at any instruction: goes by what the adapter has been told.
  [[nodiscard]] Position repair() noexcept {
    consumed_ = big_endian(*cq_record_);
    const std::uint32_t posted = (big_endian(*receive_record_) - consumed_) & 0xffff;
    posted_ = consumed_ + posted;
    return {consumed_, posted};
  }

  // Asks for an event at the next CQE. `events` is how many the CQ has raised. libmlx5 cannot do
  // this, since it does not know how far the CQ has been read.
  [[nodiscard]] bool arm(std::uint32_t events) noexcept {
    const std::uint32_t request = (events & 3) << 28 | MLX5_CQ_DB_REQ_NOT | (consumed_ & 0xffffff);
    constexpr unsigned kArmRecord = 1;
    mlx5::write_record(cq_record_[kArmRecord], request);
    mlx5::flush_writes();
    __atomic_store_n(reinterpret_cast<std::uint64_t*>(cq_doorbell_),
                     big_endian(std::uint64_t{request} << 32 | cqn_), __ATOMIC_RELEASE);
    mlx5::flush_writes();
    return true;
  }

 private:
  // Makes an ordinary completion of one for a datagram that was too long. If that has stopped the
  // QP, the next CQE says so.
  [[gnu::cold, gnu::noinline]] static bool accept_overlong(mlx5_cqe64& cqe) noexcept {
    rte_io_rmb();
    if (load<mlx5_err_cqe>(&cqe).syndrome != MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR) return false;
    cqe.byte_cnt = big_endian(kOverlong);
    return true;
  }

  mlx5_cqe64* cqes_;
  mlx5_wqe_data_seg* entries_;
  __be32* cq_record_;
  __be32* receive_record_;
  std::uint8_t* cq_doorbell_;
  CompletionFault& fault_;
  std::uint32_t cqn_;
  std::uint32_t size_;
  std::uint32_t cq_size_;
  std::uint32_t stride_;
  std::uint32_t posted_ = 0;
  std::uint32_t consumed_ = 0;
};

}  // namespace ibpmd::driver::hca
