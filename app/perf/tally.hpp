// Loss, reordering and duplicates, from sequence numbers.
#pragma once

#include <algorithm>
#include <bitset>
#include <vector>

#include "common/json.hpp"
#include "common/workers.hpp"

namespace ibpmd::perf {

struct Counts {
  std::uint64_t received = 0;  // Intact, each once.
  std::uint64_t expected = 0;  // As far as the highest numbers show: a lost tail is not in it.
  std::uint64_t reordered = 0;
  std::uint64_t duplicated = 0;
  std::uint64_t corrupt = 0;

  [[nodiscard]] std::uint64_t arrived() const { return received + corrupt; }
  [[nodiscard]] std::uint64_t lost_of(std::uint64_t sent) const {
    return sent - std::min(sent, arrived());
  }

  [[nodiscard]] app::Json describe(std::uint64_t sent) const {
    return app::Json::object({{"received", received},
                              {"lost", lost_of(sent)},
                              {"loss_percent", sent == 0 ? 0.0 : 100.0 * lost_of(sent) / sent},
                              {"reordered", reordered},
                              {"duplicated", duplicated},
                              {"corrupt", corrupt}});
  }
};

// One queue's. Its thread writes, and any other may call add_to().
class Tally {
 public:
  // A packet later than this counts as reordered, even if it is a duplicate.
  static constexpr std::uint64_t kWindow = 1024;

  // False for a duplicate.
  bool count(std::uint16_t flow_number, std::uint64_t sequence) {
    if (flow_number >= flows_.size()) flows_.resize(flow_number + 1);
    Flow& flow = flows_[flow_number];
    if (sequence >= flow.next) {
      const std::uint64_t gap = sequence - flow.next;
      for (std::uint64_t i = 0; i < std::min(gap, kWindow); ++i) {
        flow.seen[(flow.next + i) % kWindow] = false;
      }
      expected_ += gap + 1;
      flow.next = sequence + 1;
    } else if (flow.next - sequence <= kWindow && flow.seen[sequence % kWindow]) {
      duplicated_ += 1;
      return false;
    } else {
      reordered_ += 1;
    }
    if (flow.next - sequence <= kWindow) flow.seen[sequence % kWindow] = true;
    received_ += 1;
    return true;
  }

  void count_corrupt() { corrupt_ += 1; }

  void add_to(Counts& total) const {
    total.received += received_.get();
    total.expected += expected_.get();
    total.reordered += reordered_.get();
    total.duplicated += duplicated_.get();
    total.corrupt += corrupt_.get();
  }

 private:
  struct Flow {
    std::uint64_t next = 0;
    std::bitset<kWindow> seen;
  };

  std::vector<Flow> flows_;
  app::Counter received_, expected_, reordered_, duplicated_, corrupt_;
};

}  // namespace ibpmd::perf
