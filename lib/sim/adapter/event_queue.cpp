#include "ibpmd/sim/adapter/event_queue.hpp"

#include <sys/socket.h>

#include <cerrno>

namespace ibpmd::sim {

void EventQueue::push(uint64_t element, uint32_t type, uint32_t* read_count) {
  if (shut_) return;
  events_.push_back({{element, type, 0}, read_count});
  update_readiness();
}

void EventQueue::take_back(const uint32_t* read_count) {
  std::erase_if(events_, [&](const Event& event) { return event.read_count == read_count; });
  update_readiness();
}

size_t EventQueue::read(ByteSpan buffer) {
  require(!shut_ || !events_.empty(), EIO);
  if (events_.empty()) return 0;
  const size_t size = kind_ == Kind::kAsync ? sizeof(ib_uverbs_async_event_desc)
                                            : sizeof(ib_uverbs_comp_event_desc);
  require(buffer.size() >= size, EINVAL);
  const Event event = events_.front();
  events_.pop_front();
  std::memcpy(buffer.data(), &event.description, size);
  if (event.read_count) ++*event.read_count;
  update_readiness();
  return size;
}

void EventQueue::shut() {
  shut_ = true;
  update_readiness();
}

void EventQueue::update_readiness() {
  char token = '!';
  if (std::exchange(readable_, !events_.empty()) == events_.empty())
    readable_ ? send(pipe_.far.get(), &token, 1, MSG_NOSIGNAL)
              : recv(pipe_.near.get(), &token, 1, MSG_DONTWAIT);
  if (!shut_ || readable_ || !pipe_.far) return;
  shutdown(pipe_.far.get(), SHUT_WR);  // In case a forked child holds a copy.
  pipe_.far = {};
}

}  // namespace ibpmd::sim
