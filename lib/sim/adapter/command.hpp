// Splits one write() to the uverbs device into its core part and its driver part.
#pragma once

#include <rdma/ib_user_verbs.h>

#include <cerrno>

#include "ibpmd/sim/common/bits.hpp"
#include "ibpmd/sim/common/system.hpp"

namespace ibpmd::sim {

// A classic command counts 4-byte words, header included, starts with the address of its response,
// and leaves the size of the core part implied. An extended one counts 8-byte words, headers
// excluded, and has the address and both sizes in a second header.
class Command {
 public:
  explicit Command(ByteView bytes) : body_(bytes) {
    header_ = take<ib_uverbs_cmd_hdr>();
    if (extended()) extension_ = take<ib_uverbs_ex_cmd_hdr>();
    require(extended() ? (header_.in_words + extension_.provider_in_words) * 8U == body_.size()
                       : header_.in_words * 4U == bytes.size(),
            EINVAL);
  }

  [[nodiscard]] uint32_t id() const { return header_.command; }
  [[nodiscard]] bool extended() const { return id() & IB_USER_VERBS_CMD_FLAG_EXTENDED; }

  template <class Core>
  [[nodiscard]] Core request() const {
    return object_from<Core>(body_.first(core_size(sizeof(Core))));
  }

  // `Core` is the classic request.
  template <class Core>
  [[nodiscard]] ByteView driver_part() const {
    return body_.subspan(core_size(sizeof(Core)));
  }

  template <class Core>
  void reply(const Core& core, ByteView driver = {}) const {
    const size_t core_room = extended() ? header_.out_words * 8U : sizeof core;
    const size_t size =
        extended() ? core_room + extension_.provider_out_words * 8U : header_.out_words * 4U;
    require(size >= core_room, ENOSPC);
    auto* out = reinterpret_cast<uint8_t*>(extended() ? extension_.response : request<__u64>());
    std::memset(out, 0, size);
    std::memcpy(out, &core, std::min(sizeof core, core_room));
    std::copy_n(driver.begin(), std::min(driver.size(), size - core_room), out + core_room);
  }

  // For the commands whose extended response starts with the classic one.
  template <class Extended>
  void reply_either(Extended response, ByteView driver = {}) const {
    response.response_length = sizeof response;
    extended() ? reply(response, driver) : reply(response.base, driver);
  }

 private:
  template <class T>
  T take() {
    require(body_.size() >= sizeof(T), EINVAL);
    const T value = object_from<T>(body_);
    body_ = body_.subspan(sizeof(T));
    return value;
  }

  [[nodiscard]] size_t core_size(size_t implied) const {
    if (extended()) return header_.in_words * 8U;
    require(body_.size() >= implied, ENOSPC);
    return implied;
  }

  ByteView body_;
  ib_uverbs_cmd_hdr header_{};
  ib_uverbs_ex_cmd_hdr extension_{};
};

}  // namespace ibpmd::sim
