#include "server.hpp"

#include <algorithm>

namespace ibpmd::mad {
namespace {

constexpr std::size_t kMaxExchanges = 256;
constexpr std::size_t kMaxExchangesPerPeer = 16;
constexpr Duration kLinger = std::chrono::seconds{10};
constexpr std::uint16_t kStatusInvalidValue = 0x001c;

}  // namespace

void Server::serve(Class mgmt_class, Engine::Handler handler) {
  if (handler) {
    handlers_[mgmt_class] = std::move(handler);
  } else {
    handlers_.erase(mgmt_class);
  }
}

void Server::on_mad(const Mad& mad, const Address& from) {
  const Class mgmt_class = mad.mgmt_class();
  if (!handlers_.contains(mgmt_class) || is_smp(mgmt_class)) {
    return context_.count(Count::kUnsolicited);
  }
  const bool is_report = mgmt_class == Class::kSa && Method{mad.method()} == Method::kReport;
  if (!is_unicast(from.lid) || (is_report && from.lid != context_.sa.lid)) {
    return context_.count(Count::kMisaddressed);
  }
  const Key key{from.lid, from.qpn, mgmt_class, mad.tid()};
  if (rmpp::is_active(mad)) return on_rmpp(key, mad, from);
  if (exchanges_.contains(key)) return context_.count(Count::kDuplicate);
  answer(key, mad, from, {mad.payload().begin(), mad.payload().end()});
}

void Server::on_rmpp(const Key& key, const Mad& mad, const Address& from) {
  if (const rmpp::Code code = rmpp::check(mad); code != rmpp::Code::kNormal) {
    context_.count(Count::kMalformed);
    context_.send(from, rmpp::refusal_for(mad, code));
    return close(key);
  }
  const rmpp::Header header = rmpp::header_of(mad);
  if (header.type == rmpp::Type::kData) return on_segment(key, mad, from);
  if (header.type == rmpp::Type::kAck && header.segment == 0) return;  // It invites the answer.
  const auto found = exchanges_.find(key);
  if (found == exchanges_.end()) return context_.count(Count::kUnsolicited);
  if (header.type != rmpp::Type::kAck) {
    context_.count(Count::kRmppAborted);
    return close(key);
  }
  auto& sender = found->second.sender;
  if (!sender) return context_.count(Count::kDuplicate);
  const rmpp::Progress progress = sender->on_ack(header);
  if (progress.done) return close(key);
  settle(key, progress);
}

void Server::on_segment(const Key& key, const Mad& mad, const Address& from) {
  if (!exchanges_.contains(key)) {
    if (!rmpp::header_of(mad).first) return context_.count(Count::kUnsolicited);
    Exchange* const fresh = open(key);
    if (fresh == nullptr) {
      context_.send(from, rmpp::refusal_for(mad, rmpp::Code::kNoResources));
      return;
    }
    fresh->receiver = std::make_unique<rmpp::Receiver>(context_, from, mad);
  }
  Exchange& exchange = exchanges_.at(key);
  if (!exchange.receiver) return context_.count(Count::kDuplicate);
  const rmpp::Progress progress = exchange.receiver->on_data(mad);
  if (progress.done) {
    exchange.received = true;
    answer(key, exchange.receiver->headers(), from, exchange.receiver->take_payload());
  }
  settle(key, progress);
}

void Server::answer(const Key& key, const Mad& headers, const Address& from, Bytes payload) {
  const Class mgmt_class = headers.mgmt_class();
  const Engine::Handler handler = handlers_.at(mgmt_class);  // A copy: it may replace itself.
  std::optional<Answer> answer = handler(to_request(headers, from, std::move(payload)));
  context_.count(Count::kServed);
  if (!answer || !expects_answer(Method{headers.method()})) return;

  Mad mad = headers;
  mad.set_method(answer_method(Method{headers.method()}));
  if (has_rmpp(mgmt_class)) {
    std::fill(&mad.bytes[kCommonHeaderSize], &mad.bytes[kRmppHeaderEnd], 0);
  }
  if (answer->payload.size() > payload_room(mgmt_class)) {
    // Never a part of the answer that passes for the whole.
    if (!has_rmpp(mgmt_class) || answer->payload.size() > context_.limits.max_message_size) {
      context_.count(Count::kOversized);
      answer = Answer{kStatusInvalidValue};
    } else if (Exchange* const exchange = open(key)) {
      mad.set_status(answer->status);
      exchange->answer = std::move(answer->payload);
      exchange->sender = std::make_unique<rmpp::Sender>(context_, from, mad, exchange->answer);
      exchange->sender->start();
      return settle(key, {});
    } else {
      answer = Answer{kStatusBusy};
    }
  }
  mad.set_status(answer->status);
  mad.set_payload(answer->payload);
  context_.send(from, mad);
}

Server::Exchange* Server::open(const Key& key) {
  if (const auto found = exchanges_.find(key); found != exchanges_.end()) return &found->second;
  if (exchanges_.size() == kMaxExchanges) {
    const auto idle =
        std::ranges::find_if(exchanges_, [](const auto& entry) { return entry.second.idle(); });
    if (idle != exchanges_.end()) close(Key{idle->first});
  }
  const auto with_peer = std::ranges::count_if(exchanges_, [&key](const auto& entry) {
    return std::get<Lid>(entry.first) == std::get<Lid>(key) && !entry.second.idle();
  });
  if (exchanges_.size() < kMaxExchanges && std::size_t(with_peer) < kMaxExchangesPerPeer) {
    return &exchanges_[key];
  }
  context_.count(Count::kNoRoom);
  return nullptr;
}

void Server::on_timers() {
  while (const auto key = timers_.take_expired(context_.now)) {
    Exchange& exchange = exchanges_.at(*key);
    if (exchange.idle()) {
      close(*key);
    } else {
      settle(*key, exchange.sender ? exchange.sender->on_timer() : exchange.receiver->on_timer());
    }
  }
}

// Closes an exchange that has failed, and sets the timer of any other.
void Server::settle(const Key& key, rmpp::Progress progress) {
  if (progress.failure != rmpp::Code::kNormal) return close(key);
  const Exchange& exchange = exchanges_.at(key);
  timers_.set(key, exchange.idle()   ? context_.now + kLinger
                   : exchange.sender ? exchange.sender->next_deadline()
                                     : exchange.receiver->next_deadline());
}

void Server::close(const Key& key) {
  timers_.cancel(key);
  exchanges_.erase(key);
}

}  // namespace ibpmd::mad
