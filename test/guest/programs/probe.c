// kernel-probe asks Linux's ib_umad and ib_uverbs, or the simulator in their place, what they do at
// the edges. It uses nothing of ibpmd. It asks only what ib_core decides, never an adapter's
// driver.
#include "probe.h"

#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void report(const char* question, int error) {
  printf("%s: %s\n", question, error == 0 ? "ok" : strerrorname_np(abs(error)));
}

void wait_for_the_test(void) {
  puts("waiting");
  if (getchar() == EOF) errx(1, "the test has gone");
}

int main(int argc, char** argv) {
  const char* what = argc > 1 ? argv[1] : "";
  const uint16_t lid = argc > 2 ? (uint16_t)strtoul(argv[2], NULL, 0) : 0;
  setlinebuf(stdout);
  if (strcmp(what, "umad") == 0) {
    probe_umad(lid);
  } else if (strcmp(what, "verbs") == 0) {
    probe_verbs();
  } else if (strcmp(what, "removal") == 0) {
    probe_removal();
  } else if (strcmp(what, "serve") == 0) {
    serve_by_kernel_rmpp();
  } else if (strcmp(what, "ask") == 0) {
    ask_by_kernel_rmpp(lid);
  } else {
    errx(2, "usage: kernel-probe umad PEER_LID | verbs | removal | serve | ask SERVER_LID");
  }
  return 0;
}
