#include "ibpmd/mad/engine.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <deque>
#include <map>

#include "failure.hpp"
#include "ibpmd/mad/attributes.hpp"
#include "scheduler.hpp"
#include "server.hpp"
#include "transaction.hpp"

namespace ibpmd::mad {
namespace {

// For each poll, so that a flood cannot keep the caller from its other work.
constexpr unsigned kMaxReceives = 256;
constexpr unsigned kMaxStarts = 256;

// Equal for the requests that may share a transaction; empty for one that may not.
std::string sharing_key(const Request& request, const Options& options) {
  const bool repeatable = request.method == Method::kGet || request.method == Method::kGetTable ||
                          request.method == Method::kSet;
  if (!options.coalesce || request.to || !repeatable ||
      request.payload.size() > payload_room(Class::kSa)) {
    return {};
  }
  const Mad mad = to_mad(request, 0);
  return fmt::format("{} {} {} {} ", options.timeout.count(), options.max_timeout.count(),
                     options.deadline.count(), options.retries)
      .append(mad.bytes.begin(), mad.bytes.end());
}

}  // namespace

// Callbacks run only where no transaction is in use, so they may submit and cancel at will.
class __attribute__((visibility("hidden"))) Engine::Core {
 public:
  Core(std::uint64_t seed, const Limits& limits)
      : context{seed, limits},
        tids_{static_cast<std::uint32_t>(context.jitter.below(Duration{UINT32_MAX}).count())} {}

  RequestId submit(Request request, Callback done, const Options& options);
  bool cancel(RequestId id);
  void cancel_all();
  void resend_to_sa();
  void poll(Instant now, Transport& transport);
  [[nodiscard]] Instant next_deadline() const noexcept;
  [[nodiscard]] std::size_t pending() const noexcept { return callers_.size(); }

  Context context;
  Server server{context};

 private:
  struct Caller {
    Callback done;
    RequestId job{};
  };

  // A transaction, under the ID of its first caller.
  struct Job {
    std::unique_ptr<Transaction> transaction;
    std::set<RequestId> callers;
    std::string sharing_key;
  };

  struct Completion {
    std::set<RequestId> callers;
    Reply<Response> reply;
  };

  [[nodiscard]] std::optional<Failure> refuse(const Request& request, const Options& options);
  void admit();
  void receive();
  void dispatch(const Datagram& datagram);
  void turn_away(const Mad& mad, const Address& from);
  void settle(RequestId id, Transaction::Outcome outcome);
  void retire(RequestId id);
  void fail_all();
  void complete();

  Tids tids_;
  Scheduler scheduler_{context.limits};
  std::uint64_t last_id_ = 0;
  std::map<RequestId, Caller> callers_;
  std::map<RequestId, Job> jobs_;
  RequestId last_admitted_{};
  std::unordered_map<std::string, RequestId> shared_reads_;
  std::unordered_map<std::string, RequestId> shared_writes_;
  Timers<RequestId> timers_;
  std::deque<Completion> completions_;
  std::vector<Datagram> farewells_;
  std::optional<std::pair<std::uint32_t, Instant>> last_stopped_;
  bool more_to_receive_ = false;
};

RequestId Engine::Core::submit(Request request, Callback done, const Options& options) {
  const RequestId id{++last_id_};
  context.count(Count::kRequests);
  std::optional<Failure> refusal = refuse(request, options);
  Caller& caller = callers_[id] = {std::move(done), id};
  if (refusal) {
    completions_.push_back({{id}, std::move(*refusal)});
    return id;
  }
  std::string key = sharing_key(request, options);
  const bool reads = request.method == Method::kGet || request.method == Method::kGetTable;
  auto& shared = reads ? shared_reads_ : shared_writes_;
  if (const auto found = shared.find(key); found != shared.end()) {
    context.count(Count::kCoalesced);
    caller.job = found->second;
    jobs_.at(caller.job).callers.insert(id);
    return id;
  }
  // Joins commute. Any other write may undo an earlier one, which a repeat must then not ride on.
  const bool joins = request.method == Method::kSet && request.attribute == McMemberRecord::kId;
  if (!reads && !joins && request.mgmt_class == Class::kSa) shared_writes_.clear();
  const Destination destination = destination_of(request);
  try {
    jobs_[id] = {
        std::make_unique<Transaction>(context, tids_, id, std::move(request), options), {id}, key};
    if (!key.empty()) shared.emplace(key, id);
    scheduler_.add(destination, id);
  } catch (const std::bad_alloc&) {
    shared.erase(key);
    jobs_.erase(id);
    callers_.erase(id);
    throw;
  }
  return id;
}

std::optional<Failure> Engine::Core::refuse(const Request& request, const Options& options) {
  std::optional<std::string> mistake = check_request(request, context.limits.max_message_size);
  if (options.timeout <= Duration::zero() || options.deadline <= Duration::zero()) {
    mistake = "the timeout and the deadline must be above zero";
  }
  if (mistake) return failure_of(request, context.sa.lid, Failure::Kind::kInvalid, *mistake);
  if (callers_.size() < context.limits.max_requests &&
      scheduler_.has_room(destination_of(request))) {
    return std::nullopt;
  }
  context.count(Count::kOverloaded);
  return failure_of(request, context.sa.lid, Failure::Kind::kOverloaded,
                    "too many requests are waiting; try again when some have ended");
}

bool Engine::Core::cancel(RequestId id) {
  const auto caller = callers_.extract(id);
  if (!caller) return false;
  context.count(Count::kCancelled);
  Failure failure{Failure::Kind::kCancelled, 0, "cancelled"};
  if (const auto found = jobs_.find(caller.mapped().job); found != jobs_.end()) {
    Job& job = found->second;
    failure = job.transaction->failure(failure.kind, failure.message);
    job.callers.erase(id);
    if (job.callers.empty()) {
      if (const auto farewell = job.transaction->farewell()) farewells_.push_back(*farewell);
      retire(found->first);
    }
  }
  if (caller.mapped().done) caller.mapped().done(std::move(failure));
  return true;
}

void Engine::Core::cancel_all() {
  const RequestId last{last_id_};
  while (!callers_.empty() && callers_.begin()->first <= last) cancel(callers_.begin()->first);
}

void Engine::Core::resend_to_sa() {
  for (auto& [id, job] : jobs_) {
    if (job.transaction->request().to || id > last_admitted_) continue;
    job.transaction->start_over();
    timers_.set(id, job.transaction->next_deadline());
  }
}

void Engine::Core::poll(Instant now, Transport& transport) {
  context.now = now;
  context.transport = &transport;
  for (const Datagram& farewell : std::exchange(farewells_, {})) {
    context.send(farewell.peer, Mad{farewell.bytes});
  }
  receive();
  server.on_timers();
  while (const auto id = timers_.take_expired(now)) {
    settle(*id, jobs_.at(*id).transaction->on_timer());
  }
  complete();
  admit();
  for (unsigned started = 0; started < kMaxStarts; ++started) {
    if (transport.gone()) fail_all();
    const auto id = scheduler_.next(now);
    if (!id) break;
    settle(*id, jobs_.at(*id).transaction->send());
  }
  complete();
  context.transport = nullptr;
}

void Engine::Core::admit() {
  for (auto job = jobs_.upper_bound(last_admitted_); job != jobs_.end(); ++job) {
    job->second.transaction->admit();
    timers_.set(job->first, job->second.transaction->next_deadline());
    last_admitted_ = job->first;
  }
}

void Engine::Core::receive() {
  Datagram datagram;
  unsigned received = 0;
  for (; received < kMaxReceives && context.transport->receive(datagram); ++received) {
    dispatch(datagram);
  }
  more_to_receive_ = received == kMaxReceives;
}

void Engine::Core::dispatch(const Datagram& datagram) {
  context.count(Count::kReceived);
  if (datagram.size < kMadSize) return context.count(Count::kTruncated);
  if (datagram.size > kMadSize) return context.count(Count::kOversized);
  const Mad mad{datagram.bytes};
  if (mad.base_version() != 1) return context.count(Count::kMalformed);
  if (!mad.is_response()) return server.on_mad(mad, datagram.peer);
  const auto tid = static_cast<std::uint32_t>(mad.tid());
  if (const auto id = tids_.owner_of(tid)) {
    return settle(*id, jobs_.at(*id).transaction->on_mad(mad, datagram.peer));
  }
  if (!tids_.was_taken(tid)) return context.count(Count::kUnsolicited);
  context.count(Count::kDuplicate);
  turn_away(mad, datagram.peer);
}

// Lets the sender of a transfer that nobody awaits finish, and keeps no state for it.
void Engine::Core::turn_away(const Mad& mad, const Address& from) {
  if (!rmpp::is_active(mad) || rmpp::check(mad) != rmpp::Code::kNormal) return;
  const rmpp::Header header = rmpp::header_of(mad);
  if (header.type != rmpp::Type::kData || !is_unicast(from.lid)) return;
  const std::pair stopped{static_cast<std::uint32_t>(mad.tid()), context.now};
  if (header.last) {
    context.send(from, rmpp::ack_for(mad, header.segment, header.segment));
  } else if (std::exchange(last_stopped_, stopped) != stopped) {
    context.send(from, rmpp::refusal_for(mad, rmpp::Code::kNoResources));
  }
}

void Engine::Core::settle(RequestId id, Transaction::Outcome outcome) {
  Job& job = jobs_.at(id);
  if (!outcome) return timers_.set(id, job.transaction->next_deadline());
  completions_.push_back({std::move(job.callers), std::move(*outcome)});
  retire(id);
}

void Engine::Core::retire(RequestId id) {
  const auto job = jobs_.extract(id);
  for (auto* shared : {&shared_reads_, &shared_writes_}) {
    const auto found = shared->find(job.mapped().sharing_key);
    if (found != shared->end() && found->second == id) shared->erase(found);
  }
  scheduler_.remove(destination_of(job.mapped().transaction->request()), id);
  timers_.cancel(id);
}

void Engine::Core::fail_all() {
  while (!jobs_.empty()) {
    const auto& [id, job] = *jobs_.begin();
    settle(id, job.transaction->failure(Failure::Kind::kTransport,
                                        "the device has been removed or reset; open it again"));
  }
}

// Only those that had ended on entry: a callback may submit something that is refused at once.
void Engine::Core::complete() {
  for (std::size_t left = completions_.size(); left > 0; --left) {
    Completion completion = std::move(completions_.front());
    completions_.pop_front();
    for (const RequestId id : completion.callers) {
      const auto caller = callers_.extract(id);
      if (!caller || !caller.mapped().done) continue;
      if (id == *completion.callers.rbegin()) {
        caller.mapped().done(std::move(completion.reply));
        break;
      }
      caller.mapped().done(completion.reply);
    }
  }
}

Instant Engine::Core::next_deadline() const noexcept {
  const bool unadmitted = !jobs_.empty() && jobs_.rbegin()->first > last_admitted_;
  if (unadmitted || more_to_receive_ || !completions_.empty() || !farewells_.empty()) return {};
  return std::min({timers_.next_deadline(), scheduler_.next_deadline(), server.next_deadline()});
}

Engine::Engine(std::uint64_t seed, const Limits& limits)
    : core_{std::make_unique<Core>(seed, limits)} {}

// A callback that always submits again must not keep the destructor from returning.
Engine::~Engine() {
  constexpr unsigned kMaxRounds = 64;
  for (unsigned round = 0; round < kMaxRounds && pending() > 0; ++round) cancel_all();
}

RequestId Engine::submit(Request request, Callback done, const Options& options) {
  return core_->submit(std::move(request), std::move(done), options);
}

bool Engine::cancel(RequestId id) { return core_->cancel(id); }

void Engine::cancel_all() { core_->cancel_all(); }

void Engine::set_sa_address(const Address& address) {
  if (std::exchange(core_->context.sa, address) != address) resend_to_sa();
}

const Address& Engine::sa_address() const noexcept { return core_->context.sa; }

void Engine::set_port_state(PortState state, std::uint8_t physical_state) noexcept {
  core_->context.port_state = state;
  core_->context.physical_state = physical_state;
}

void Engine::resend_to_sa() { core_->resend_to_sa(); }

void Engine::serve(Class mgmt_class, Handler handler) {
  core_->server.serve(mgmt_class, std::move(handler));
}

Instant Engine::poll(Instant now, Transport& transport) {
  core_->poll(now, transport);
  return next_deadline();
}

Instant Engine::next_deadline() const noexcept { return core_->next_deadline(); }

std::size_t Engine::pending() const noexcept { return core_->pending(); }

std::span<const Counter> Engine::counters() const noexcept { return core_->context.counters; }

}  // namespace ibpmd::mad
