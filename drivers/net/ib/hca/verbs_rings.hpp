// The portable path: the members of mlx5_rings.hpp, through the verbs that every provider has.
#pragma once

#include <rte_cycles.h>

#include <algorithm>
#include <array>

#include "hca/addresses.hpp"

namespace ibpmd::driver::hca {

[[nodiscard]] inline ibv_sge to_verbs(const Sge& sge) noexcept {
  return {reinterpret_cast<std::uintptr_t>(sge.data), sge.length, sge.lkey};
}

class VerbsSendRing {
 public:
  // Verbs has no request that sends nothing, so an unsignalled tail could never be reclaimed.
  // The last entry of every burst asks for a completion instead.
  static constexpr std::uint32_t kSignalEvery = 1;
  static constexpr bool kPollsThroughProvider = true;

 private:
  struct alignas(64) Request {
    ibv_send_wr work;
    std::array<std::uint8_t, kInlineLeadIn + kMaxInlinePayload> inlined;
  };

 public:
  class Run {
   public:
    // The bytes of ibv_send_wr::wr.ud.
    using Destination = U64x2;
    [[nodiscard, gnu::always_inline]] Destination destination(ipoib::Route route) const noexcept {
      static_assert(sizeof ibv_send_wr{}.wr.ud == sizeof(Destination));
      const std::array numbers{Addresses::qpn_of(route), qkey_};
      return Destination{reinterpret_cast<std::uintptr_t>(ring_->addresses_.view_of(route).handle),
                         std::bit_cast<std::uint64_t>(numbers)};
    }

    // Joined here, because the provider calls memcpy() for each SGE.
    template <Simd Level>
    [[gnu::always_inline]] void post_inline(Destination to, IpoibHeader header,
                                            const std::uint8_t* payload,
                                            std::size_t length) noexcept {
      static_assert(sizeof Request::inlined == 64);
      std::uint8_t* const joined = request_->inlined.data();
      copy_64<Level>(joined, payload - kInlineLeadIn);
      finish(to, header, joined + kInlineLeadIn - kIpoibHeaderSize, kIpoibHeaderSize + length, 1,
             IBV_SEND_INLINE);
    }

    // Verbs cannot mix inline data and pointers, so the header comes from registered memory.
    template <Simd>
    [[gnu::always_inline]] void post(Destination to, IpoibHeader header,
                                     std::span<const Sge> sges) noexcept {
      std::ranges::transform(sges, list_ + 1, to_verbs);
      list_->lkey = ring_->lkey_;
      finish(to, header, header_, kIpoibHeaderSize, 1 + sges.size(), 0);
    }

   private:
    friend VerbsSendRing;

    [[gnu::always_inline]] void finish(Destination to, IpoibHeader header, std::uint8_t* first_sge,
                                       std::uint32_t length, std::size_t sges,
                                       unsigned flags) noexcept {
      Request& request = *request_++;
      header_ += kIpoibHeaderSize;
      store(&request.work.wr.ud, to);
      store(first_sge, header);
      request.work.sg_list = list_;
      list_->addr = reinterpret_cast<std::uintptr_t>(first_sge);
      list_->length = length;
      list_ += sges;
      static_assert(offsetof(ibv_send_wr, opcode) == offsetof(ibv_send_wr, num_sge) + 4 &&
                    offsetof(ibv_send_wr, send_flags) == offsetof(ibv_send_wr, num_sge) + 8 &&
                    offsetof(ibv_send_wr, imm_data) == offsetof(ibv_send_wr, num_sge) + 12);
      store(reinterpret_cast<std::uint8_t*>(&request.work) + offsetof(ibv_send_wr, num_sge),
            U32x4{static_cast<std::uint32_t>(sges), IBV_WR_SEND, flags, 0});
    }

    Request* request_;
    ibv_sge* list_;
    std::uint8_t* header_;
    const VerbsSendRing* ring_;
    std::uint32_t qkey_;
  };

  VerbsSendRing(const QueueView& queue, const Addresses& addresses, CompletionFault& fault) noexcept
      : qp_{queue.qp},
        cq_{queue.cq},
        headers_{queue.buffer.data() + queue.buffer.size()},
        addresses_{addresses},
        fault_{fault},
        lkey_{queue.lkey},
        mask_{queue.entries - 1},
        max_inline_{
            std::clamp(queue.max_inline, kIpoibHeaderSize, kIpoibHeaderSize + kMaxInlinePayload) -
            kIpoibHeaderSize} {
    ibv_send_wr* next = nullptr;
    for (auto request = requests_.rbegin(); request != requests_.rend(); ++request) {
      request->work.next = std::exchange(next, &request->work);
    }
  }
  VerbsSendRing(const VerbsSendRing&) = delete;

  [[nodiscard]] std::uint32_t max_inline() const noexcept { return max_inline_; }
  [[nodiscard]] std::uint32_t written() const noexcept { return written_; }

  [[nodiscard]] std::uint32_t longest_run() const noexcept {
    return std::min(kMaxBatch - waiting_ % kMaxBatch, (~written_ & mask_) + 1);
  }
  [[nodiscard]] Run begin_run() noexcept {
    if (waiting_ == kMaxBatch) [[unlikely]] {
      submit(true);  // Signalled, since the run may turn out to be empty.
    }
    Run run;
    run.request_ = &requests_[waiting_];
    run.list_ = &lists_[waiting_ * (1 + kMaxSendSges)];
    run.header_ = headers_ + (written_ & mask_) * kIpoibHeaderSize;
    run.ring_ = this;
    run.qkey_ = raw(addresses_.qkey());
    return run;
  }
  void end_run(const Run&, std::uint32_t entries) noexcept {
    written_ += entries;
    waiting_ += entries;
  }

  void commit(bool signal) noexcept {
    if (waiting_ != 0) submit(signal);
  }

  [[nodiscard]] std::uint32_t completed() noexcept {
    std::array<ibv_wc, 16> completions;
    int count = 0;
    do {
      count = ibv_poll_cq(cq_, completions.size(), completions.data());
      if (count < 0) fault_.raise(CompletionFault::Kind::kPollFailed, true, EIO);
      for (int index = 0; index < count; ++index) {
        const ibv_wc& completion = completions[index];
        if (completion.status == IBV_WC_SUCCESS) [[likely]] {
          completed_ = static_cast<std::uint32_t>(completion.wr_id);
        } else {
          fault_.raise(CompletionFault::Kind::kStatus, true, completion.status);
        }
      }
    } while (count == static_cast<int>(completions.size()));
    return completed_;
  }

  [[nodiscard]] std::uint32_t seen_completed() const noexcept { return completed_; }

 private:
  void submit(bool signal) noexcept {
    ibv_send_wr& last = requests_[std::exchange(waiting_, 0) - 1].work;
    last.wr_id = written_;
    if (signal) last.send_flags |= IBV_SEND_SIGNALED;
    ibv_send_wr* const rest = std::exchange(last.next, nullptr);
    ibv_send_wr* refused = nullptr;
    if (const int error = ibv_post_send(qp_, &requests_[0].work, &refused)) [[unlikely]] {
      fault_.raise(CompletionFault::Kind::kRefusedPost, true, error);
    }
    last.next = rest;
  }

  ibv_qp* qp_;
  ibv_cq* cq_;
  std::uint8_t* headers_;
  const Addresses& addresses_;
  CompletionFault& fault_;
  std::uint32_t lkey_;
  std::uint32_t mask_;
  std::uint32_t max_inline_;
  std::uint32_t written_ = 0;
  std::uint32_t waiting_ = 0;  // Written, but not given to the provider yet.
  std::uint32_t completed_ = 0;
  std::array<Request, kMaxBatch> requests_{};
  // Those of a run are packed, to take few cache lines.
  std::array<ibv_sge, (1 + kMaxSendSges) * kMaxBatch> lists_{};
};

class VerbsReceiveRing {
 public:
  static constexpr bool kCopiesCompletions = true;

  class Completions {
   public:
    [[nodiscard, gnu::always_inline]] Completion one(std::size_t index) const noexcept {
      const ibv_wc& completion = first_[index];
      return {completion.byte_len, Lid{completion.slid}, Qpn{completion.src_qp},
              (completion.wc_flags & IBV_WC_GRH) != 0};
    }

    // For little-endian processors.
    [[nodiscard, gnu::always_inline]] FourCompletions four(std::size_t first) const noexcept {
      const auto four = four_of([&](int lane) { return first_ + first + lane; });
      static_assert(offsetof(ibv_wc, slid) == offsetof(ibv_wc, wc_flags) + 6);
      const auto [flags, pkeys_and_slids] = word_pairs_at(four, offsetof(ibv_wc, wc_flags));
      return {words_at(four, offsetof(ibv_wc, byte_len)), pkeys_and_slids >> 16,
              flags & kEach<IBV_WC_GRH>};
    }

    // ibv_poll_cq() does not give the adapter's.
    [[nodiscard]] static std::uint64_t timestamp(std::size_t) noexcept { return rte_rdtsc(); }

   private:
    friend VerbsReceiveRing;
    const ibv_wc* first_;
  };

  class Batch {
   public:
    void set_address(std::size_t index, unsigned sge, const void* data) const noexcept {
      ring_->requests_[index].list[sge].addr = reinterpret_cast<std::uintptr_t>(data);
    }
    void set_lkey(unsigned index, unsigned sge, std::uint32_t lkey) const noexcept {
      ring_->requests_[index].list[sge].lkey = lkey;
    }

    Completions completions;
    unsigned size;

   private:
    friend VerbsReceiveRing;
    VerbsReceiveRing* ring_;
  };

  VerbsReceiveRing(const QueueView& queue, std::span<const Sge> layout,
                   CompletionFault& fault) noexcept
      : qp_{queue.qp}, cq_{queue.cq}, fault_{fault} {
    ibv_recv_wr* next = nullptr;
    for (auto request = requests_.rbegin(); request != requests_.rend(); ++request) {
      request->work.next = std::exchange(next, &request->work);
      request->work.sg_list = request->list.data();
      request->work.num_sge = static_cast<int>(layout.size());
      std::ranges::transform(layout, request->list.begin(), to_verbs);
    }
  }
  VerbsReceiveRing(const VerbsReceiveRing&) = delete;

  [[nodiscard]] Batch vacant(unsigned count) noexcept {
    Batch batch;
    batch.size = count;
    batch.completions.first_ = completions_.data();
    batch.ring_ = this;
    return batch;
  }

  void post(const Batch& batch) noexcept {
    ibv_recv_wr& last = requests_[batch.size - 1].work;
    ibv_recv_wr* const rest = std::exchange(last.next, nullptr);
    ibv_recv_wr* refused = nullptr;
    if (const int error = ibv_post_recv(qp_, &requests_[0].work, &refused)) [[unlikely]] {
      fault_.raise(CompletionFault::Kind::kRefusedPost, false, error);
    }
    last.next = rest;
  }

  [[nodiscard]] Batch completed(unsigned limit) noexcept {
    // The provider has consumed the failed completion, so later ones would be out of step.
    if (stopped_) [[unlikely]] {
      return vacant(0);
    }
    const int count = ibv_poll_cq(cq_, static_cast<int>(limit), completions_.data());
    if (count < 0) [[unlikely]] {
      return stop(0, CompletionFault::Kind::kPollFailed, EIO);
    }
    static_assert(IBV_WC_SUCCESS == 0);
    int good = 0;
    for (; good + 4 <= count; good += 4) {
      const ibv_wc* const four = &completions_[good];
      if ((four[0].status | four[1].status | four[2].status | four[3].status) != 0) break;
    }
    for (; good < count; ++good) {
      if (completions_[good].status != IBV_WC_SUCCESS) [[unlikely]] {
        return stop(good, CompletionFault::Kind::kStatus, completions_[good].status);
      }
    }
    return vacant(count);
  }

  void consume(const Batch&) noexcept {}
  void repost(const Batch& batch) noexcept { post(batch); }
  [[nodiscard]] bool arm(std::uint32_t) noexcept { return ibv_req_notify_cq(cq_, 0) == 0; }

 private:
  struct alignas(64) Request {
    ibv_recv_wr work;
    std::array<ibv_sge, kMaxReceiveSges> list;
  };

  Batch stop(unsigned good, CompletionFault::Kind kind, unsigned code) noexcept {
    stopped_ = true;
    fault_.raise(kind, false, code);
    return vacant(good);
  }

  ibv_qp* qp_;
  ibv_cq* cq_;
  CompletionFault& fault_;
  bool stopped_ = false;
  std::array<ibv_wc, kMaxBatch> completions_{};
  std::array<Request, kMaxBatch> requests_{};
};

}  // namespace ibpmd::driver::hca
