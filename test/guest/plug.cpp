// plug HOST DESCRIPTOR COMMAND...: becomes COMMAND, with a cable to HOST's port on DESCRIPTOR.
#include <err.h>
#include <fcntl.h>
#include <unistd.h>

#include "ibpmd/sim/common/client.hpp"

int main(int argc, char** argv) {
  namespace sim = ibpmd::sim;
  if (argc < 4) errx(2, "usage: plug HOST DESCRIPTOR COMMAND...");
  const auto answer = sim::Client().call(sim::protocol::Op::kCable, 0, sim::text_bytes(argv[1]));
  if (answer.result == -EIO)
    errx(1, "no subnet is up in %s; start one with `ibpmd-sim up`", sim::sim_directory().c_str());
  if (answer.fds.empty())
    errx(1, "%s", answer.body.empty() ? std::strerror(-answer.result) : answer.text().c_str());
  const int cable = std::stoi(argv[2]);
  if (dup2(answer.fds[0].get(), cable) < 0 || fcntl(cable, F_SETFD, 0) < 0) err(1, "%s", argv[2]);
  execvp(argv[3], argv + 3);
  err(1, "cannot run %s", argv[3]);
}
