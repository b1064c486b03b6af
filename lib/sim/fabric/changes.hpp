// How a subnet differs from what was asked for, for `ibpmd-sim up` to tell.
#pragma once

#include "ibpmd/sim/fabric/text.hpp"

namespace ibpmd::sim {

class Changes {
 public:
  template <class... Arguments>
  void add(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
    if (++count_ <= kMostShown)
      shown_.push_back(cli::printable(fmt::format(format, std::forward<Arguments>(arguments)...)));
  }

  [[nodiscard]] Words lines() const {
    Words all = shown_;
    if (count_ > kMostShown) all.push_back(fmt::format("and {} more changes", count_ - kMostShown));
    return all;
  }

 private:
  static constexpr size_t kMostShown = 40;

  Words shown_;
  size_t count_ = 0;
};

}  // namespace ibpmd::sim
