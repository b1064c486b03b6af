// The shared driver brings DPDK's shared libraries with it. In a program that already has another
// DPDK, their constructors panic, or register with the wrong EAL. They run before any of ours, and
// loading cannot be undone, so this ends the program first, with the reason.
//
// Only the resolver of an indirect function runs that early, while the loader relocates the driver.
// Little is initialised then, so it calls nothing unless the program is lost anyway.
#include <link.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// The shared EAL hides this. A program with a static DPDK exports it, as libdpdk.pc asks.
extern int eal_plugins_init(void) __attribute__((weak));

static bool names_eal(const char* path) {
  static const char name[] = "librte_eal.so.";
  for (; *path != '\0'; ++path) {
    size_t same = 0;
    while (name[same] != '\0' && path[same] == name[same]) ++same;
    if (name[same] == '\0') return true;
  }
  return false;
}

static unsigned shared_eals(void) {
  unsigned count = 0;
  for (const struct link_map* map = _r_debug.r_map; map != NULL; map = map->l_next) {
    count += names_eal(map->l_name);
  }
  return count;
}

static void refuse(const char* message) {
  const ssize_t written = write(STDERR_FILENO, message, strlen(message));
  (void)written;
  _exit(EXIT_FAILURE);
}

static void nothing(void) {}

__attribute__((used)) static void (*refuse_second_dpdk(void))(void) {
  if (eal_plugins_init != NULL) {
    refuse(
        "net_ib: this program has a static DPDK, so it cannot load librte_net_ib.so; link the "
        "driver into it with `pkg-config --static --libs ibpmd`\n");
  }
  if (shared_eals() > 1) {
    refuse("net_ib: it was built for DPDK " IBPMD_DPDK_VERSION
           ", and this program has another release; build ibpmd against that one\n");
  }
  return nothing;
}

__attribute__((visibility("hidden"), ifunc("refuse_second_dpdk"))) void ibpmd_check_dpdk(void);

// The loader resolves only a function that something refers to.
__attribute__((constructor)) static void refer_to_check(void) { ibpmd_check_dpdk(); }
