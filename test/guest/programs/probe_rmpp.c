// The two ends of mad-echo's protocol, with RMPP left to the kernel. See mad_echo.cpp.
#include <endian.h>
#include <err.h>
#include <stdio.h>
#include <string.h>

#include "probe.h"

enum { kOneMad = 216, kRetries = 15 };

static struct frame transfer;

static uint8_t pattern_at(uint32_t index) { return (uint8_t)(index % 251); }

static struct umad_rmpp_packet* packet(void) { return umad_get_mad(&transfer); }

static uint8_t* data(void) { return (uint8_t*)packet() + kVendorDataOffset; }

static void send_pattern(int file, uint32_t agent, uint32_t size, int timeout_ms) {
  packet()->rmpp_hdr = (struct umad_rmpp_hdr){
      .rmpp_version = 1, .rmpp_rtime_flags = size > kOneMad ? UMAD_RMPP_FLAG_ACTIVE : 0};
  for (uint32_t i = 0; i < size; ++i) data()[i] = pattern_at(i);
  const int length = kVendorDataOffset + (int)size;
  if (umad_send(file, (int)agent, &transfer, length, timeout_ms, kRetries) != 0) err(1, "sending");
}

static uint32_t receive_pattern(int file, int patience_ms) {
  int length = kLongestMad;
  if (umad_recv(file, &transfer, &length, patience_ms) < 0) err(1, "receiving");
  if (umad_status(&transfer) != 0)
    errx(1, "a transfer failed: %s", strerror(umad_status(&transfer)));
  const uint32_t size = (uint32_t)length - kVendorDataOffset;
  for (uint32_t i = 0; i < size; ++i) {
    if (data()[i] != pattern_at(i)) errx(1, "byte %u of %u is wrong", i, size);
  }
  return size;
}

void serve_by_kernel_rmpp(void) {
  const int file = open_umad();
  // The ACKs of a long answer come as Gets.
  const uint32_t agent =
      add_agent(file, kVendorClass, 1, 1 << UMAD_METHOD_GET | 1 << UMAD_METHOD_SET);
  puts("serving");
  for (;;) {
    const uint32_t size = receive_pattern(file, -1);
    const uint32_t modifier = be32toh(packet()->mad_hdr.attr_mod);
    if (size != modifier >> 16) errx(1, "%u bytes came, not %u", size, modifier >> 16);
    packet()->mad_hdr.method = UMAD_METHOD_GET_RESP;
    send_pattern(file, agent, modifier & 0xffff, 0);
  }
}

void ask_by_kernel_rmpp(uint16_t server) {
  const uint32_t sizes[] = {kOneMad, 300, 60000};
  const int file = open_umad();
  const uint32_t agent = add_agent(file, kVendorClass, 1, 0);
  for (uint32_t i = 0; i < 9; ++i) {
    const uint32_t asked = sizes[i / 3];
    struct umad_hdr* mad = make_get(&transfer, kVendorClass, server, i + 1);
    mad->method = UMAD_METHOD_SET;
    mad->attr_mod = htobe32(asked << 16 | sizes[i % 3]);
    send_pattern(file, agent, asked, kPatienceMs);
    printf("%u for %u\n", asked, receive_pattern(file, 2 * kPatienceMs));
  }
}
