// What the parts of kernel-probe share. Each prints lines of "question: answer".
#pragma once

#include <infiniband/umad.h>
#include <infiniband/umad_types.h>
#include <stdint.h>

enum {
  kPatienceMs = 30000,  // For what must come.
  kVendorClass = 0x30,
  kVendorOui = 0x001405,
  kVendorDataOffset = 40,
  kLongestMad = 1 << 17,
};

// What crosses a umad file: the kernel's header, and a MAD of any length.
struct frame {
  _Alignas(8) uint8_t bytes[sizeof(struct ib_user_mad) + kLongestMad];
};

// Prints "ok" for 0, or else the errno's name.
void report(const char* question, int error);
// Prints the line "waiting", and returns when standard input has a line.
void wait_for_the_test(void);

int open_umad(void);
uint32_t add_agent(int file, uint8_t mgmt_class, uint8_t rmpp_version, uint64_t methods);
// Makes `frame` a Get with this transaction ID, for the agent of that class at `lid`.
struct umad_hdr* make_get(struct frame* frame, uint8_t mgmt_class, uint16_t lid, uint32_t tid);

void probe_umad(uint16_t peer);
void probe_verbs(void);
void probe_removal(void);
void serve_by_kernel_rmpp(void);
void ask_by_kernel_rmpp(uint16_t server);
