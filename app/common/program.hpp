// What both programs do first and last: --help, signals, EAL, and the exit status.
#pragma once

#include <functional>
#include <string>

#include "common/options.hpp"

namespace ibpmd::app {

// Answers --help and --version. Otherwise runs `body`, and turns what it throws into a message.
int run_program(int argc, char** argv, const std::string& name, const std::string& help,
                const std::function<int(const CommandLine&)>& body);

// Ctrl-C, or a request to end. The first can be forgotten; the second cannot.
[[nodiscard]] bool interrupted();
[[nodiscard]] bool terminated();
void forget_interrupt();

// Sleeps until `done`, asking it often. False at the deadline, or when interrupted.
bool wait_until(const std::function<bool()>& done, Instant deadline);
// False when interrupted.
bool sleep_until(Instant deadline);

// One for each process. Ports and pools must end before it does.
class Eal {
 public:
  explicit Eal(const Words& arguments);
  Eal(const Eal&) = delete;
  Eal& operator=(const Eal&) = delete;
  ~Eal();

 private:
  Words arguments_;  // EAL keeps pointers into them.
};

}  // namespace ibpmd::app
