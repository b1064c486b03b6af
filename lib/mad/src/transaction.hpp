// One request on the wire: its sends, and what to make of each MAD that comes back.
#pragma once

#include <memory>
#include <unordered_map>

#include "rmpp.hpp"

namespace ibpmd::mad {

// Which request each live transaction ID belongs to. Only the low half is ours: the kernel
// overwrites the other.
class Tids {
 public:
  explicit Tids(std::uint32_t first) noexcept : first_{first} {}

  [[nodiscard]] std::uint32_t take(RequestId owner);
  void release(std::uint32_t tid) { owners_.erase(tid); }
  [[nodiscard]] std::optional<RequestId> owner_of(std::uint32_t tid) const;
  [[nodiscard]] bool was_taken(std::uint32_t tid) const noexcept { return tid - first_ < taken_; }

 private:
  std::unordered_map<std::uint32_t, RequestId> owners_;
  std::uint32_t first_;
  std::uint64_t taken_ = 0;
};

class Transaction {
 public:
  // Nothing while the transaction goes on.
  using Outcome = std::optional<Reply<Response>>;

  Transaction(Context& context, Tids& tids, RequestId id, Request request, const Options& options);
  Transaction(const Transaction&) = delete;
  Transaction& operator=(const Transaction&) = delete;
  ~Transaction();

  // Starts the deadline. The first send may have to wait for the destination's budget.
  void admit() noexcept { deadline_ = after(context_.now, options_.deadline); }
  [[nodiscard]] Outcome send();
  // `mad` is a response with one of this transaction's IDs.
  [[nodiscard]] Outcome on_mad(const Mad& mad, const Address& from);
  [[nodiscard]] Outcome on_timer();
  // Makes the next timer send at once, with all retries restored. Earlier sends no longer count.
  void start_over() noexcept;

  [[nodiscard]] Instant next_deadline() const noexcept;
  [[nodiscard]] const Request& request() const noexcept { return request_; }
  [[nodiscard]] Failure failure(Failure::Kind kind, std::string_view cause,
                                std::uint16_t status = 0) const;
  // What tells the peer to stop, if an RMPP transfer is under way.
  [[nodiscard]] std::optional<Datagram> farewell() const;

 private:
  struct Attempt {
    std::uint32_t tid;
    Address to;
  };

  [[nodiscard]] Address destination() const;
  [[nodiscard]] bool answers_request(const Mad& mad) const noexcept;
  [[nodiscard]] Outcome transmit(const Address& to);
  [[nodiscard]] Duration kernel_wait(bool segmented) const noexcept;
  [[nodiscard]] Outcome retry();
  [[nodiscard]] Outcome on_rmpp(const Mad& mad, const Attempt& attempt);
  [[nodiscard]] Outcome on_segment(const Mad& mad, const Attempt& attempt);
  [[nodiscard]] Outcome on_sender_progress(rmpp::Progress progress);
  [[nodiscard]] Outcome on_broken_transfer(rmpp::Code code);
  [[nodiscard]] Outcome on_answer(const Mad& headers, const Attempt& attempt, Bytes payload);
  [[nodiscard]] Outcome on_redirect(ByteView payload, const Address& from);
  [[nodiscard]] Failure silence();
  void keep_only(const Attempt& attempt);
  void forget(std::uint32_t tid);
  void end_transfer() noexcept;

  Context& context_;
  Tids& tids_;
  RequestId id_;
  Request request_;
  Options options_;
  Instant deadline_ = kNever;
  Instant resend_at_ = kNever;
  unsigned sends_ = 0;
  unsigned redirects_ = 0;
  std::optional<Address> redirected_;
  std::vector<Attempt> attempts_;   // Those that may still be answered, oldest first.
  std::optional<Failure> trouble_;  // A better last word than "no answer".
  // At most one at a time, for the last attempt.
  std::unique_ptr<rmpp::Sender> sender_;
  std::unique_ptr<rmpp::Receiver> receiver_;
};

}  // namespace ibpmd::mad
