// The peer to beat: libibverbs at its best. Requests are built once and chained, no lock is taken,
// and the classic and extended calls race each other, for sending and for polling.
#include <algorithm>
#include <map>
#include <stdexcept>
#include <tuple>
#include <utility>

#include "bench/raw_echo.hpp"
#include "bench/timing.hpp"

namespace ibpmd::bench {
namespace {

template <bool ExtendedSend, bool ExtendedPoll>
class VerbsQueues {
 public:
  static constexpr bool kExtendedSend = ExtendedSend;

  static std::string label() {
    return std::string{ExtendedSend ? "ibv_wr_send" : "ibv_post_send"} + ", " +
           (ExtendedPoll ? "ibv_next_poll" : "ibv_poll_cq");
  }

  explicit VerbsQueues(UdEndpoint& endpoint)
      : qp_{endpoint.qp.get()},
        extended_qp_{ExtendedSend ? ibv_qp_to_qp_ex(qp_) : nullptr},
        receive_cq_{endpoint.receive_cq.get()},
        send_cq_{endpoint.send_cq.get()},
        peer_{endpoint.peer.get()},
        peer_qpn_{endpoint.peer_qpn},
        lkey_{endpoint.mr->lkey} {
    for (unsigned i = 0; i < kRefillBatch; ++i) {
      receive_pieces_[i] = {0, kReceiveSize, lkey_};
      receives_[i] = {0, i + 1 < kRefillBatch ? &receives_[i + 1] : nullptr, &receive_pieces_[i],
                      1};
    }
    for (unsigned i = 0; i < kBurst; ++i) {
      send_pieces_[i].lkey = lkey_;
      sends_[i].next = sends_.data() + i + 1;
      sends_[i].opcode = IBV_WR_SEND;
      sends_[i].sg_list = &send_pieces_[i];
      sends_[i].num_sge = 1;
      sends_[i].wr.ud = {peer_, peer_qpn_, kQkey};
    }
  }

  unsigned poll(Received* into, unsigned most) {
    if constexpr (ExtendedPoll) {
      auto* cq = reinterpret_cast<ibv_cq_ex*>(receive_cq_);
      ibv_poll_cq_attr no_options{};
      if (ibv_start_poll(cq, &no_options) != 0) return 0;
      unsigned count = 0;
      do {
        into[count++] = received(cq->status, cq->wr_id, ibv_wc_read_byte_len(cq));
      } while (count < most && ibv_next_poll(cq) == 0);
      ibv_end_poll(cq);
      return count;
    } else {
      const int count = std::max(ibv_poll_cq(receive_cq_, most, completions_.data()), 0);
      for (int i = 0; i < count; ++i) {
        into[i] = received(completions_[i].status, completions_[i].wr_id, completions_[i].byte_len);
      }
      return count;
    }
  }

  void post_receives(std::uint8_t* const* buffers) {
    for (unsigned i = 0; i < kRefillBatch; ++i) {
      receives_[i].wr_id = receive_pieces_[i].addr = reinterpret_cast<std::uintptr_t>(buffers[i]);
    }
    ibv_recv_wr* refused = nullptr;
    if (const int error = ibv_post_recv(qp_, receives_.data(), &refused)) {
      require_verb(error, "posting receives");
    }
  }

  void send(std::span<const Received> burst, unsigned first) {
    if (const int error = ExtendedSend ? send_extended(burst, first) : send_classic(burst, first)) {
      require_verb(error, "posting sends");
    }
  }

  unsigned reap() { return std::max(ibv_poll_cq(send_cq_, kBurst, completions_.data()), 0); }

 private:
  static Received received(ibv_wc_status status, std::uint64_t id, std::uint32_t length) {
    if (status != IBV_WC_SUCCESS) [[unlikely]] {
      throw std::runtime_error{ibv_wc_status_str(status)};
    }
    auto* buffer = reinterpret_cast<std::uint8_t*>(id);
    if (length <= kGrhSize + kInlineSize) __builtin_prefetch(buffer + kGrhSize);
    return {buffer, length - kGrhSize};
  }

  int send_classic(std::span<const Received> burst, unsigned number) {
    for (std::size_t i = 0; i < burst.size(); ++i) {
      send_pieces_[i].addr = reinterpret_cast<std::uintptr_t>(burst[i].datagram());
      send_pieces_[i].length = burst[i].length;
      sends_[i].send_flags = (burst[i].goes_inline() ? IBV_SEND_INLINE : 0) |
                             (is_signalled(number++) ? IBV_SEND_SIGNALED : 0);
    }
    ibv_send_wr& last = sends_[burst.size() - 1];
    ibv_send_wr* const after_last = std::exchange(last.next, nullptr);
    ibv_send_wr* refused = nullptr;
    const int error = ibv_post_send(qp_, sends_.data(), &refused);
    last.next = after_last;
    return error;
  }

  int send_extended(std::span<const Received> burst, unsigned number) {
    ibv_qp_ex* const qp = extended_qp_;
    ibv_wr_start(qp);
    for (const Received& packet : burst) {
      qp->wr_flags = is_signalled(number++) ? IBV_SEND_SIGNALED : 0;
      ibv_wr_send(qp);
      ibv_wr_set_ud_addr(qp, peer_, peer_qpn_, kQkey);
      if (packet.goes_inline()) {
        ibv_wr_set_inline_data(qp, packet.datagram(), packet.length);
      } else {
        ibv_wr_set_sge(qp, lkey_, reinterpret_cast<std::uintptr_t>(packet.datagram()),
                       packet.length);
      }
    }
    return ibv_wr_complete(qp);
  }

  ibv_qp* qp_;
  ibv_qp_ex* extended_qp_;
  ibv_cq* receive_cq_;
  ibv_cq* send_cq_;
  ibv_ah* peer_;
  std::uint32_t peer_qpn_;
  std::uint32_t lkey_;
  std::array<ibv_wc, kBurst> completions_{};
  std::array<ibv_sge, kRefillBatch> receive_pieces_{};
  std::array<ibv_recv_wr, kRefillBatch> receives_{};
  std::array<ibv_sge, kBurst> send_pieces_{};
  std::array<ibv_send_wr, kBurst> sends_{};
};

using Maker = SubjectPtr (*)(const Workload&);

template <bool ExtendedSend, bool ExtendedPoll>
SubjectPtr verbs_variant(const Workload& workload) {
  return std::make_unique<RawEcho<VerbsQueues<ExtendedSend, ExtendedPoll>>>(workload);
}

Maker fastest_variant(const Workload& workload) {
  constexpr unsigned kHeats = 4;
  constexpr unsigned kPatienceInHeat = 6;
  constexpr unsigned kPacketsInHeat = 32768;
  Maker fastest = nullptr;
  double best = 0;
  for (unsigned heat = 0; heat < kHeats; ++heat) {
    for (const Maker make : {verbs_variant<false, false>, verbs_variant<false, true>,
                             verbs_variant<true, false>, verbs_variant<true, true>}) {
      const SubjectPtr subject = make(workload);
      RoundTimer timer{*subject, workload};
      for (unsigned done = 0; done < kPacketsInHeat; done += workload.round) timer.run_round();
      if (const double cost = timer.finish(kPatienceInHeat).ns_per_packet;
          fastest == nullptr || cost < best) {
        fastest = make;
        best = cost;
      }
    }
  }
  return fastest;
}

}  // namespace

SubjectPtr raw_verbs(const Workload& workload) {
  static std::map<std::tuple<unsigned, unsigned, unsigned>, Maker> chosen;
  Maker& make = chosen[{workload.frame_size, workload.burst, workload.depth}];
  if (make == nullptr) make = fastest_variant(workload);
  return make(workload);
}

}  // namespace ibpmd::bench
