// pump SERIAL_PORT ADAPTER
// Carries messages between a virtio-serial port, where each follows its length, and /dev/vhca,
// until the host closes its end.
#include <arpa/inet.h>
#include <err.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <unistd.h>

struct frame {
  uint16_t length;
  uint8_t message[UINT16_MAX];
};

struct cable {
  int serial;
  int adapter;
};

static int open_or_exit(const char* path) {
  const int fd = open(path, O_RDWR);
  if (fd < 0) err(1, "%s", path);
  return fd;
}

static void* carry_outbound(void* argument) {
  const struct cable* cable = argument;
  static struct frame frame;
  for (;;) {
    ssize_t size = read(cable->adapter, frame.message, sizeof frame.message);
    if (size < 0) err(1, "reading from the adapter");
    frame.length = htons((uint16_t)size);
    size += (ssize_t)sizeof frame.length;
    if (write(cable->serial, &frame, (size_t)size) != size) err(1, "writing to the host");
  }
}

static void carry_inbound(const struct cable* cable) {
  static struct frame frame;
  FILE* serial = fdopen(cable->serial, "r");
  if (serial == NULL) err(1, "fdopen");
  while (fread(&frame.length, sizeof frame.length, 1, serial) == 1) {
    const size_t size = ntohs(frame.length);
    if (fread(frame.message, 1, size, serial) != size) return;
    if (write(cable->adapter, frame.message, size) < 0) warn("dropped %zu bytes", size);
  }
}

int main(int argc, char** argv) {
  if (argc != 3) errx(2, "usage: pump SERIAL_PORT ADAPTER");
  // It stands for hardware, so it goes before the programs that poll.
  if (sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){.sched_priority = 50}) != 0)
    err(1, "sched_setscheduler");
  static struct cable cable;
  cable.serial = open_or_exit(argv[1]);
  cable.adapter = open_or_exit(argv[2]);
  // A thread each way, so that a slow reader at one end cannot stop the other direction.
  pthread_t outbound;
  if (pthread_create(&outbound, NULL, carry_outbound, &cable)) errx(1, "cannot start a thread");
  carry_inbound(&cable);
  return 0;
}
