#include "ibpmd/sim/control.h"

#include <cstdio>

#include "ibpmd/sim/preload/device_thread.hpp"
#include "ibpmd/sim/preload/host.hpp"

namespace ibpmd::sim {
namespace {

int explained(const Client::Answer& answer) {
  if (answer.result >= 0) return 0;
  dprintf(STDERR_FILENO, "ibpmd-sim: %s\n",
          answer.body.empty() ? "no subnet is up; run this under `ibpmd-sim exec`"
                              : answer.text().c_str());
  return answer.result;
}

// Blanks part the words, except between double quotes.
void append_words(std::vector<std::string>& words, std::string_view text) {
  bool quoted = false, in_word = false;
  for (const char c : text) {
    const bool is_blank = c == ' ' && !quoted;
    if (!is_blank && !in_word) words.emplace_back();
    in_word = !is_blank;
    quoted ^= c == '"';
    if (in_word && c != '"') words.back() += c;
  }
}

// Returns this process's own tallies, once it has heard all that the daemon has told it.
Tallies catch_up() {
  DeviceThread* device = DeviceThread::peek();
  if (!device) return {};
  const DeviceThread::Access adapter(*device);
  adapter->take_notices();
  return adapter->tallies();
}

}  // namespace
}  // namespace ibpmd::sim

using ibpmd::sim::DeviceThread;
using ibpmd::sim::InsideSimulator;

void ibpmd_sim_pause() {
  const InsideSimulator inside;
  DeviceThread::set_paused(true);
}

void ibpmd_sim_resume() {
  const InsideSimulator inside;
  DeviceThread::set_paused(false);
}

unsigned ibpmd_sim_step() {
  const InsideSimulator inside;
  DeviceThread* device = DeviceThread::peek();
  return device ? DeviceThread::Access(*device)->step() : 0;
}

int ibpmd_sim_fault(const char* words) {
  using namespace ibpmd::sim;
  const InsideSimulator inside;
  std::vector<std::string> command{"fault"};
  append_words(command, words);
  const int result = explained(Client().command(command));
  catch_up();
  return result;
}

int ibpmd_sim_read_counters(const char* host, ibpmd_sim_counters* counters) {
  using namespace ibpmd::sim;
  const InsideSimulator inside;
  Tallies tallies = catch_up();
  tallies[Tally::commands] = own_counts().commands;
  tallies[Tally::hung_commands] = own_counts().hung_commands;
  tallies[Tally::umad_files] = own_counts().umad_files;
  if (host) {
    const Client::Answer answer = Client().call(protocol::Op::kCounters, 0, text_bytes(host));
    if (answer.result < 0) return explained(answer);
    tallies = object_from<Tallies>(answer.body);
  }
  *counters = std::bit_cast<ibpmd_sim_counters>(tallies);
  return 0;
}
