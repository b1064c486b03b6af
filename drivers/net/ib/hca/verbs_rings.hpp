// The portable path: the members of mlx5_rings.hpp, through the verbs that every provider has.
#pragma once

#include <algorithm>
#include <array>

#include "hca/addresses.hpp"

namespace ibpmd::driver::hca {

[[nodiscard]] inline ibv_sge to_sge(const Piece& piece) noexcept {
  return {reinterpret_cast<std::uintptr_t>(piece.data), piece.length, piece.lkey};
}

class VerbsSendRing {
 public:
  // Verbs has no request that sends nothing, so an unsignalled tail could never be reclaimed.
  // The last entry of every burst asks for a completion instead.
  static constexpr std::uint32_t kSignalEvery = 1;

 private:
  struct alignas(64) Request {
    ibv_send_wr work;
    std::array<ibv_sge, 1 + kMaxSendPieces> list;
    std::array<std::uint8_t, kInlineLeadIn + kMaxInlinePayload> inlined;
  };

 public:
  class Run {
   public:
    // Joined here, because the provider calls memcpy() for each piece.
    [[gnu::always_inline]] void post_inline(ipoib::Route route, std::uint16_t ether_type,
                                            const std::uint8_t* payload,
                                            std::uint32_t length) noexcept {
      Request& request = *request_;
      std::memcpy(request.inlined.data(), payload - kInlineLeadIn, request.inlined.size());
      std::uint8_t* const header = &request.inlined[kInlineLeadIn - kIpoibHeaderSize];
      finish(route, ether_type, header, kIpoibHeaderSize + length, 1, IBV_SEND_INLINE);
    }

    // Verbs cannot mix inline data and pointers, so the header comes from registered memory.
    [[gnu::always_inline]] void post(ipoib::Route route, std::uint16_t ether_type,
                                     std::span<const Piece> pieces) noexcept {
      std::ranges::transform(pieces, &request_->list[1], to_sge);
      finish(route, ether_type, header_, kIpoibHeaderSize, 1 + pieces.size(), 0);
    }

   private:
    friend VerbsSendRing;

    [[gnu::always_inline]] void finish(ipoib::Route route, std::uint16_t ether_type,
                                       std::uint8_t* header, std::uint32_t length,
                                       std::size_t pieces, unsigned flags) noexcept {
      Request& request = *request_++;
      header_ += kIpoibHeaderSize;
      request.work.wr.ud = {addresses_->view_of(route).handle, Addresses::qpn_of(route), qkey_};
      store_ipoib_header(header, ether_type);
      request.list[0].addr = reinterpret_cast<std::uintptr_t>(header);
      request.list[0].length = length;
      request.work.num_sge = static_cast<int>(pieces);
      request.work.send_flags = flags;
    }

    Request* request_;
    std::uint8_t* header_;
    const Addresses* addresses_;
    std::uint32_t qkey_;
  };

  VerbsSendRing(const QueueView& queue, const Addresses& addresses, CompletionFault& fault) noexcept
      : qp_{queue.qp},
        cq_{queue.cq},
        headers_{queue.buffer.data() + queue.buffer.size()},
        addresses_{addresses},
        fault_{fault},
        mask_{queue.entries - 1},
        max_inline_{
            std::clamp(queue.max_inline, kIpoibHeaderSize, kIpoibHeaderSize + kMaxInlinePayload) -
            kIpoibHeaderSize} {
    ibv_send_wr* next = nullptr;
    for (auto request = requests_.rbegin(); request != requests_.rend(); ++request) {
      request->work.next = std::exchange(next, &request->work);
      request->work.opcode = IBV_WR_SEND;
      request->work.sg_list = request->list.data();
      request->list[0] = {0, kIpoibHeaderSize, queue.lkey};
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
    run.header_ = headers_ + (written_ & mask_) * kIpoibHeaderSize;
    run.addresses_ = &addresses_;
    run.qkey_ = raw(addresses_.qkey());
    return run;
  }
  void end_run(std::uint32_t entries) noexcept {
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
  std::uint32_t mask_;
  std::uint32_t max_inline_;
  std::uint32_t written_ = 0;
  std::uint32_t waiting_ = 0;  // Written, but not given to the provider yet.
  std::uint32_t completed_ = 0;
  std::array<Request, kMaxBatch> requests_{};
};

class VerbsReceiveRing {
 public:
  class Batch {
   public:
    [[nodiscard]] Completion completion(std::size_t index) const noexcept {
      const ibv_wc& completion = ring_->completions_[index];
      return {completion.byte_len, Lid{completion.slid}, Qpn{completion.src_qp},
              (completion.wc_flags & IBV_WC_GRH) != 0};
    }

    void set_address(std::size_t index, unsigned piece, const void* data) const noexcept {
      ring_->requests_[index].list[piece].addr = reinterpret_cast<std::uintptr_t>(data);
    }
    void set_lkey(unsigned index, unsigned piece, std::uint32_t lkey) const noexcept {
      ring_->requests_[index].list[piece].lkey = lkey;
    }

    unsigned size;

   private:
    friend VerbsReceiveRing;
    VerbsReceiveRing* ring_;
  };

  VerbsReceiveRing(const QueueView& queue, std::span<const Piece> layout,
                   CompletionFault& fault) noexcept
      : qp_{queue.qp}, cq_{queue.cq}, fault_{fault} {
    ibv_recv_wr* next = nullptr;
    for (auto request = requests_.rbegin(); request != requests_.rend(); ++request) {
      request->work.next = std::exchange(next, &request->work);
      request->work.sg_list = request->list.data();
      request->work.num_sge = static_cast<int>(layout.size());
      std::ranges::transform(layout, request->list.begin(), to_sge);
    }
  }
  VerbsReceiveRing(const VerbsReceiveRing&) = delete;

  [[nodiscard]] Batch vacant(unsigned count) noexcept {
    Batch batch;
    batch.size = count;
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
    for (int index = 0; index < count; ++index) {
      const ibv_wc_status status = completions_[index].status;
      if (status != IBV_WC_SUCCESS) [[unlikely]] {
        return stop(index, CompletionFault::Kind::kStatus, status);
      }
    }
    return vacant(count);
  }

  void repost(const Batch& batch) noexcept { post(batch); }

 private:
  struct alignas(64) Request {
    ibv_recv_wr work;
    std::array<ibv_sge, kMaxReceivePieces> list;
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
