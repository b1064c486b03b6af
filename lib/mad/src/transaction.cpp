#include "transaction.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "failure.hpp"
#include "ibpmd/mad/diagnosis.hpp"

namespace ibpmd::mad {
namespace {

using Kind = Failure::Kind;

constexpr std::size_t kMaxLiveAttempts = 32;
constexpr unsigned kMaxRedirects = 4;
// The kernel keeps a send until it is answered or this is over, and cannot be told to drop it.
constexpr Duration kLongestKernelWait = std::chrono::seconds{60};
// Our timers run late when the caller polls late, and the kernel's do not.
constexpr Duration kKernelWaitMargin = std::chrono::seconds{1};

bool may_pass(int send_error) noexcept {
  return send_error == EAGAIN || send_error == EINTR || send_error == ENOMEM ||
         send_error == ENOBUFS;
}

std::string explain_send_error(int error, Class mgmt_class) {
  if (error == EPROTONOSUPPORT && is_smp(mgmt_class)) {
    return "this port cannot send SMPs: either they were not asked for when it was opened, or it "
           "has no QP 0. On a virtual function, ask the SA instead. On a multi-plane adapter, "
           "make its SMI device with 'rdma dev add smi0 type SMI parent DEVICE', and allow access "
           "to that device's umad nodes";
  }
  return fmt::format("the umad device refuses to send it: {}{}",
                     std::generic_category().message(error),
                     error == EINVAL ? "; does this port require a GRH?" : "");
}

// A directed SMP comes back from the permissive LID, and an SMP from no particular QP.
bool comes_from(const Address& from, const Address& asked, Class mgmt_class) noexcept {
  if (mgmt_class == Class::kDirectedSmp) return true;
  return from.lid == asked.lid && (is_smp(mgmt_class) || from.qpn == asked.qpn);
}

// Linux refuses a Get or a Set that no process has asked to receive. So a host whose SM has stopped
// is not silent, and what it says must not pass for the SA's verdict.
bool means_no_sa(const Request& request, std::uint16_t status) noexcept {
  constexpr std::uint16_t kUnsupportedAttribute = 0x000c;
  const bool settable = request.attribute == McMemberRecord::kId ||
                        request.attribute == InformInfo::kId ||
                        request.attribute == ServiceRecord::kId;
  return status == kUnsupportedAttribute && !request.to &&
         (request.method == Method::kGet || (request.method == Method::kSet && settable));
}

}  // namespace

std::uint32_t Tids::take(RequestId owner) {
  for (;;) {
    const auto tid = static_cast<std::uint32_t>(first_ + taken_++);
    if (owners_.try_emplace(tid, owner).second) return tid;
  }
}

std::optional<RequestId> Tids::owner_of(std::uint32_t tid) const {
  const auto found = owners_.find(tid);
  return found == owners_.end() ? std::nullopt : std::optional{found->second};
}

Transaction::Transaction(Context& context, Tids& tids, RequestId id, Request request,
                         const Options& options)
    : context_{context}, tids_{tids}, id_{id}, request_{std::move(request)}, options_{options} {
  constexpr Duration kLongestTimeout = std::chrono::hours{24};  // Keeps the doubling in range.
  options_.timeout = std::min(options_.timeout, kLongestTimeout);
  options_.max_timeout = std::clamp(options_.max_timeout, options_.timeout, kLongestTimeout);
}

Transaction::~Transaction() {
  for (const Attempt& attempt : attempts_) tids_.release(attempt.tid);
}

Transaction::Outcome Transaction::send() {
  const Duration wait = backoff(options_.timeout, options_.max_timeout, sends_++);
  resend_at_ = context_.now + context_.jitter.around(wait);
  const Address to = destination();
  if (to.lid == Lid{0}) {
    trouble_ = failure(Kind::kTimeout, "no subnet manager has configured this port; start one");
    return std::nullopt;
  }
  trouble_.reset();
  return transmit(to);
}

// Each send has a new ID, because the kernel refuses one that it still waits on.
Transaction::Outcome Transaction::transmit(const Address& to) {
  if (attempts_.size() == kMaxLiveAttempts) forget(attempts_.front().tid);
  attempts_.push_back({tids_.take(id_), to});
  const Mad mad = to_mad(request_, attempts_.back().tid);
  const bool answered = expects_answer(request_.method);
  const bool segmented = request_.payload.size() > payload_room(request_.mgmt_class);
  const Duration answer_within = answered ? kernel_wait(segmented) : Duration::zero();
  int error = 0;
  if (segmented) {
    sender_ = std::make_unique<rmpp::Sender>(context_, to, mad, request_.payload, answer_within);
    error = sender_->start();
  } else {
    error = context_.send(to, mad, answer_within);
    if (error == 0 && !answered) return Response{to, request_.modifier, 0, {}};
  }
  if (error == 0) return std::nullopt;
  trouble_ = failure(Kind::kTransport, explain_send_error(error, request_.mgmt_class));
  return may_pass(error) ? Outcome{} : Outcome{*trouble_};
}

// For as long as an answer would still count, and little longer: until then the send uses up one of
// the few that the kernel lets an agent have unanswered.
Duration Transaction::kernel_wait(bool segmented) const noexcept {
  Duration wait = deadline_ - context_.now;
  if (!segmented) {
    const std::size_t waits_left = std::size_t{options_.retries} + 2 - sends_;
    const auto count = static_cast<Duration::rep>(std::min(waits_left, kMaxLiveAttempts));
    wait = std::min(wait, options_.max_timeout * count * 5 / 4 + kKernelWaitMargin);
  }
  return std::clamp(wait, Duration{1}, kLongestKernelWait);
}

Transaction::Outcome Transaction::on_timer() {
  const bool overdue = context_.now >= deadline_;
  if (overdue || context_.now >= resend_at_) {
    if (const auto last_word = farewell()) context_.send(last_word->peer, Mad{last_word->bytes});
    if (overdue) return silence();
    end_transfer();
    return retry();
  }
  if (sender_) return on_sender_progress(sender_->on_timer());
  if (receiver_) return on_broken_transfer(receiver_->on_timer().failure);
  return std::nullopt;
}

Transaction::Outcome Transaction::retry() {
  if (sends_ > options_.retries) return silence();
  context_.count(Count::kRetries);
  return send();
}

Failure Transaction::silence() {
  // SMPs need only a link, and all else an active port.
  const auto inactive = diagnose_port(context_.port_state, context_.physical_state);
  if (inactive && (!is_smp(request_.mgmt_class) || context_.port_state < PortState::kInit)) {
    trouble_ = failure(Kind::kTimeout, inactive->text());
  }
  if (!trouble_) {
    const char* const cause = receiver_ || sender_ ? "the RMPP transfer was too slow"
                              : sends_ == 0        ? "earlier requests kept it waiting too long"
                                                   : "no answer";
    trouble_ = failure(Kind::kTimeout, fmt::format("timed out after {} {}: {}", sends_,
                                                   sends_ == 1 ? "send" : "sends", cause));
  }
  if (trouble_->kind == Kind::kTimeout) context_.count(Count::kTimeouts);
  return *trouble_;
}

void Transaction::start_over() noexcept {
  if (resend_at_ == kNever && sends_ == 0) return;  // It is still waiting for its turn.
  // What the old SM said, such as a multicast LID, need not hold under the new one.
  end_transfer();
  while (!attempts_.empty()) forget(attempts_.back().tid);
  sends_ = 0;
  redirects_ = 0;
  redirected_.reset();
  resend_at_ = Instant{};
}

Transaction::Outcome Transaction::on_mad(const Mad& mad, const Address& from) {
  const Attempt attempt =
      *std::ranges::find(attempts_, static_cast<std::uint32_t>(mad.tid()), &Attempt::tid);
  if (!comes_from(from, attempt.to, request_.mgmt_class)) {
    context_.count(Count::kMisaddressed);
    return std::nullopt;
  }
  if (!answers_request(mad)) {
    context_.count(Count::kMalformed);
    return std::nullopt;
  }
  if (rmpp::is_active(mad)) return on_rmpp(mad, attempt);
  if (request_.mgmt_class == Class::kSa && request_.method == Method::kGetTable &&
      mad.status() == 0) {
    context_.count(Count::kMalformed);
    return failure(Kind::kMalformed, "the table came without RMPP, so its length is unknown");
  }
  return on_answer(mad, attempt, {mad.payload().begin(), mad.payload().end()});
}

bool Transaction::answers_request(const Mad& mad) const noexcept {
  if (mad.mgmt_class() != request_.mgmt_class) return false;
  const Method method = request_.method;
  // Other methods, such as the SA's GetTraceTable, may be answered with another attribute.
  if (method != Method::kGet && method != Method::kSet && method != Method::kGetTable &&
      method != Method::kDelete) {
    return true;
  }
  if (mad.method() != answer_method(method) && mad.method() != (raw(method) | kResponseBit)) {
    return false;
  }
  return mad.attribute() == request_.attribute || (mad.status() & kStatusRedirect) != 0;
}

Transaction::Outcome Transaction::on_rmpp(const Mad& mad, const Attempt& attempt) {
  if (const rmpp::Code code = rmpp::check(mad); code != rmpp::Code::kNormal) {
    context_.count(Count::kMalformed);
    context_.count(Count::kRmppAborted);
    context_.send(attempt.to, rmpp::refusal_for(mad, code));
    return on_broken_transfer(code);
  }
  const rmpp::Header header = rmpp::header_of(mad);
  if (header.type == rmpp::Type::kData) return on_segment(mad, attempt);
  if (header.type != rmpp::Type::kAck) {
    context_.count(Count::kRmppAborted);
    return failure(
        Kind::kAborted,
        fmt::format("the other end {} the transfer (RMPP status {})",
                    header.type == rmpp::Type::kStop ? "stopped" : "aborted", raw(header.code)),
        raw(header.code));
  }
  if (sender_ && attempt.tid == attempts_.back().tid) {
    return on_sender_progress(sender_->on_ack(header));
  }
  context_.count(Count::kDuplicate);
  return std::nullopt;
}

Transaction::Outcome Transaction::on_segment(const Mad& mad, const Attempt& attempt) {
  if (!receiver_) {
    if (!rmpp::header_of(mad).first) {
      context_.count(Count::kMalformed);  // The first window holds segment 1 alone.
      return std::nullopt;
    }
    keep_only(attempt);
    sender_.reset();
    trouble_.reset();
    receiver_ = std::make_unique<rmpp::Receiver>(context_, attempt.to, mad);
    resend_at_ = kNever;
  }
  const rmpp::Progress progress = receiver_->on_data(mad);
  if (!progress.done) return on_broken_transfer(progress.failure);
  const auto finished = std::move(receiver_);
  return on_answer(finished->headers(), attempt, finished->take_payload());
}

Transaction::Outcome Transaction::on_sender_progress(rmpp::Progress progress) {
  if (progress.failure != rmpp::Code::kNormal) return on_broken_transfer(progress.failure);
  if (!progress.done) {
    if (sender_->heard_from_peer()) resend_at_ = kNever;  // The transfer keeps its own time.
    return std::nullopt;
  }
  sender_.reset();
  if (!expects_answer(request_.method)) return Response{destination(), request_.modifier, 0, {}};
  resend_at_ = context_.now + backoff(options_.timeout, options_.max_timeout, sends_);
  return std::nullopt;
}

Transaction::Outcome Transaction::on_broken_transfer(rmpp::Code code) {
  if (code == rmpp::Code::kNormal) return std::nullopt;
  if (code == rmpp::Code::kNoResources) {
    return failure(
        Kind::kTooLarge,
        fmt::format("the answer is over the limit of {} bytes, or of {} for all answers "
                    "at once; ask for less, or raise the limit",
                    context_.limits.max_message_size, context_.limits.max_reassembly_bytes));
  }
  if (code != rmpp::Code::kTooSlow && code != rmpp::Code::kTooManyRetries) {
    return failure(Kind::kMalformed,
                   fmt::format("the other end broke RMPP's rules (RMPP status {})", raw(code)),
                   raw(code));
  }
  end_transfer();
  trouble_ = failure(Kind::kTimeout, "timed out: the RMPP transfer stopped half way");
  return retry();
}

Transaction::Outcome Transaction::on_answer(const Mad& headers, const Attempt& attempt,
                                            Bytes payload) {
  const std::uint16_t status = headers.status();
  if (status == 0) return to_response(headers, attempt.to, std::move(payload));
  const bool no_sa = means_no_sa(request_, status);
  if (!no_sa && (status & (kStatusBusy | kStatusRedirect)) == 0) {
    context_.count(Count::kRefused);
    return failure(Kind::kRefused, explain_status(request_.mgmt_class, status), status);
  }
  const bool latest = attempt.tid == attempts_.back().tid;
  if (latest) end_transfer();
  forget(attempt.tid);
  if (!no_sa && (status & kStatusBusy) == 0) {
    // An older attempt's redirection has been overtaken, and the latest will get its own.
    return latest ? on_redirect(payload, attempt.to) : std::nullopt;
  }
  // Asking again at once would only keep it busy, so the back-off runs its course.
  if (!no_sa) context_.count(Count::kBusy);
  trouble_ = no_sa
                 ? failure(Kind::kTimeout,
                           "the subnet manager there has stopped, or lacks this attribute", status)
                 : failure(Kind::kBusy, "it is busy; try again later", status);
  if (latest && resend_at_ == kNever) resend_at_ = context_.now + options_.timeout;
  return latest && sends_ > options_.retries ? Outcome{silence()} : Outcome{};
}

Transaction::Outcome Transaction::on_redirect(ByteView payload, const Address& from) {
  const auto target = decode<ClassPortInfo>(payload);
  if (!target || !is_unicast(target->redirect_lid) || target->redirect_qpn == Qpn{0}) {
    return failure(Kind::kRefused, "redirected, but not to a LID and a QP", kStatusRedirect);
  }
  if (++redirects_ > kMaxRedirects) {
    return failure(Kind::kRefused, "redirected too many times", kStatusRedirect);
  }
  context_.count(Count::kRedirects);
  redirected_ = from;
  redirected_->lid = target->redirect_lid;
  redirected_->qpn = target->redirect_qpn;
  redirected_->sl = target->redirect_sl;
  if (target->redirect_gid != Gid{}) {
    redirected_->grh = Grh{.gid = target->redirect_gid,
                           .hop_limit = 0xff,
                           .traffic_class = target->redirect_traffic_class,
                           .flow_label = target->redirect_flow_label};
  }
  sends_ = 0;
  return send();
}

Address Transaction::destination() const {
  if (redirected_) return *redirected_;
  Address to = request_.to.value_or(context_.sa);
  if (is_smp(request_.mgmt_class)) to.qpn = Qpn{0};
  if (request_.mgmt_class == Class::kDirectedSmp) to.lid = kPermissiveLid;
  return to;
}

Instant Transaction::next_deadline() const noexcept {
  return std::min({deadline_, resend_at_, sender_ ? sender_->next_deadline() : kNever,
                   receiver_ ? receiver_->next_deadline() : kNever});
}

Failure Transaction::failure(Kind kind, std::string_view cause, std::uint16_t status) const {
  return failure_of(request_, context_.sa.lid, kind, cause, status);
}

std::optional<Datagram> Transaction::farewell() const {
  if (!sender_ && !receiver_) return std::nullopt;
  const Mad mad = sender_ ? sender_->abort(rmpp::Code::kTooSlow)
                          : rmpp::refusal_for(receiver_->headers(), rmpp::Code::kNoResources);
  return Datagram{.peer = attempts_.back().to, .bytes = mad.bytes};
}

void Transaction::keep_only(const Attempt& attempt) {
  for (const Attempt& other : attempts_) {
    if (other.tid != attempt.tid) tids_.release(other.tid);
  }
  attempts_ = {attempt};
}

void Transaction::forget(std::uint32_t tid) {
  tids_.release(tid);
  std::erase_if(attempts_, [tid](const Attempt& attempt) { return attempt.tid == tid; });
}

// What is left of a transfer must not be taken for the start of another.
void Transaction::end_transfer() noexcept {
  if (sender_ || receiver_) forget(attempts_.back().tid);
  sender_.reset();
  receiver_.reset();
}

}  // namespace ibpmd::mad
