// What ib_umad and ib_core's MAD layer refuse, hold back and deliver.
#include <endian.h>
#include <err.h>
#include <errno.h>
#include <infiniband/umad_sa.h>
#include <infiniband/umad_sm.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

#include "probe.h"

enum {
  kSa = UMAD_CLASS_SUBN_ADM,
  kPerf = UMAD_CLASS_PERF_MGMT,
  kSmp = UMAD_CLASS_SUBN_LID_ROUTED,
  kDirected = UMAD_CLASS_SUBN_DIRECTED_ROUTE,
  kMadSize = 256,
  kSilentLid = 0x700,
  kForEverMs = 3600000,
  kGetBit = 1 << UMAD_METHOD_GET,
};

static struct frame out;
static struct frame in;
static uint16_t sm_lid;

int open_umad(void) {
  const int file = umad_open_port(NULL, 0);
  if (file < 0) errx(1, "cannot open a umad port: %s", strerror(-file));
  return file;
}

static struct umad_reg_attr registration(uint8_t mgmt_class, uint8_t rmpp_version,
                                         uint64_t methods) {
  return (struct umad_reg_attr){.mgmt_class = mgmt_class,
                                .mgmt_class_version = mgmt_class == kSa ? 2 : 1,
                                .method_mask = {methods},
                                .oui = mgmt_class == kVendorClass ? kVendorOui : 0,
                                .rmpp_version = rmpp_version};
}

static uint32_t must_register(int file, struct umad_reg_attr wanted) {
  uint32_t agent = 0;
  const int error = umad_register2(file, &wanted, &agent);
  if (error != 0) errx(1, "cannot register class %#x: %s", wanted.mgmt_class, strerror(error));
  return agent;
}

uint32_t add_agent(int file, uint8_t mgmt_class, uint8_t rmpp_version, uint64_t methods) {
  return must_register(file, registration(mgmt_class, rmpp_version, methods));
}

struct umad_hdr* make_get(struct frame* frame, uint8_t mgmt_class, uint16_t lid, uint32_t tid) {
  const bool smp = mgmt_class == kSmp || mgmt_class == kDirected;
  memset(frame, 0, sizeof(struct ib_user_mad) + kMadSize);
  umad_set_addr(frame, lid, smp ? 0 : 1, 0, smp ? 0 : (int)UMAD_QKEY);
  struct umad_hdr* mad = umad_get_mad(frame);
  *mad = (struct umad_hdr){
      .base_version = 1,
      .mgmt_class = mgmt_class,
      .class_version = mgmt_class == kSa ? 2 : 1,
      .method = UMAD_METHOD_GET,
      .tid = htobe64(tid),
      .attr_id = htobe16(smp ? (uint16_t)UMAD_SM_ATTR_NODE_INFO : UMAD_ATTR_CLASS_PORT_INFO)};
  if (mgmt_class == kVendorClass) {
    const uint32_t oui = htobe32(kVendorOui);
    memcpy((uint8_t*)mad + kVendorDataOffset - sizeof oui, &oui, sizeof oui);
  }
  return mad;
}

static int send_out(int file, uint32_t agent, int length, int timeout_ms) {
  return umad_send(file, (int)agent, &out, length, timeout_ms, 0) == 0 ? 0 : errno;
}

static void must_send(int file, uint32_t agent, int timeout_ms) {
  if (send_out(file, agent, kMadSize, timeout_ms) != 0) err(1, "sending");
}

static uint32_t tid_in(void) {
  return (uint32_t)be64toh(((struct umad_hdr*)umad_get_mad(&in))->tid);
}

static int must_receive(int file) {
  int length = kLongestMad;
  if (umad_recv(file, &in, &length, kPatienceMs) < 0) err(1, "receiving");
  return length;
}

static void report_next(const char* question, int file) {
  const int length = must_receive(file);
  const struct umad_hdr* mad = umad_get_mad(&in);
  const ib_mad_addr_t* from = umad_get_mad_addr(&in);
  printf("%s: %s, %d bytes, method %#x, status %#x, TID %u%s, QP %u\n", question,
         umad_status(&in) == 0 ? "a MAD" : strerrorname_np(umad_status(&in)), length, mad->method,
         be16toh(mad->status), tid_in(), be64toh(mad->tid) >> 32 != 0 ? " with an agent's" : "",
         be32toh(from->qpn));
}

static void try_registering(const char* question, struct umad_reg_attr wanted) {
  const int file = open_umad();
  uint32_t agent = 0;
  report(question, umad_register2(file, &wanted, &agent));
  umad_close_port(file);
}

static void probe_registration(void) {
  const uint8_t classes[] = {0, kSmp, 2, kSa, kPerf, 6, 7, 9, 0x10, 0x11, 0x12, 0x21, 0x30, 0x50};
  for (size_t i = 0; i < sizeof classes; ++i) {
    for (unsigned rmpp = 0; rmpp < 4; ++rmpp) {
      char question[80];
      struct umad_reg_attr wanted = registration(classes[i], rmpp & 1, 0);
      wanted.flags = rmpp & 2 ? UMAD_USER_RMPP : 0;
      snprintf(question, sizeof question, "register class %#x, RMPP version %u, flags %u",
               classes[i], wanted.rmpp_version, wanted.flags);
      try_registering(question, wanted);
    }
  }
  try_registering("register RMPP version 2", registration(kSa, 2, 0));
  try_registering("register a vendor class with no OUI", registration(kVendorClass + 1, 0, 0));
  struct umad_reg_attr wanted = registration(kPerf, 0, 0);
  wanted.mgmt_class_version = 0x83;
  try_registering("register class version 0x83", wanted);

  const int file = open_umad();
  add_agent(file, kVendorClass, 0, kGetBit);
  wanted = registration(kVendorClass, 0, kGetBit);
  try_registering("register a method that has an owner", wanted);
  ++wanted.oui;
  try_registering("register that method of another OUI", wanted);
  wanted = registration(kPerf, 0, 0);
  unsigned agents = 1;
  int error = 0;
  for (uint32_t agent = 0; (error = umad_register2(file, &wanted, &agent)) == 0;) ++agents;
  printf("agents of one file: %u, then %s\n", agents, strerrorname_np(error));
  umad_close_port(file);
}

static void probe_classes_of_an_agent(void) {
  const uint8_t classes[] = {kSa, kPerf, 9, kVendorClass};
  for (unsigned rmpp = 0; rmpp < 4; ++rmpp) {
    const int file = open_umad();
    struct umad_reg_attr wanted = registration(kSa, rmpp & 1, 0);
    wanted.flags = rmpp & 2 ? UMAD_USER_RMPP : 0;
    const uint32_t agent = must_register(file, wanted);
    for (size_t i = 0; i < sizeof classes; ++i) {
      for (int length = kMadSize; length <= kMadSize + 1; ++length) {
        char question[80];
        snprintf(question, sizeof question, "send %d bytes of class %#x, RMPP version %u, flags %u",
                 length, classes[i], wanted.rmpp_version, wanted.flags);
        make_get(&out, classes[i], kSilentLid, 1);
        report(question, send_out(file, agent, length, 0));
      }
    }
    umad_close_port(file);
  }
}

static void make_directed(uint8_t hops, uint8_t first_port, uint32_t tid) {
  struct umad_smp* smp = (struct umad_smp*)make_get(&out, kDirected, 0xffff, tid);
  smp->dr_slid = smp->dr_dlid = 0xffff;
  smp->hop_cnt = hops;
  smp->initial_path[1] = first_port;
}

static void probe_refusals(void) {
  const int file = open_umad();
  const uint32_t agent = add_agent(file, kPerf, 0, 0);
  const uint32_t smp_agent = add_agent(file, kDirected, 0, 0);
  make_get(&out, kPerf, kSilentLid, 1);
  report("send from an agent that is not there", send_out(file, 9, kMadSize, 0));
  report("send 35 bytes", send_out(file, agent, 35, 0));
  report("send 36 bytes", send_out(file, agent, 36, 0));
  must_send(file, agent, kForEverMs);
  report("send a pending TID again", send_out(file, agent, kMadSize, kForEverMs));
  report("send a pending TID from another agent",
         send_out(file, add_agent(file, kPerf, 0, 0), kMadSize, kForEverMs));
  make_get(&out, 9, kSilentLid, 1);
  report("send a pending TID in another class", send_out(file, agent, kMadSize, kForEverMs));

  make_get(&out, kPerf, 0, 2);
  report("send to LID 0", send_out(file, agent, kMadSize, 0));
  make_get(&out, kPerf, kSilentLid, 3);
  umad_get_mad_addr(&out)->grh_present = 1;
  umad_get_mad_addr(&out)->gid_index = 200;
  report("send from a GID that is not there", send_out(file, agent, kMadSize, 0));
  make_directed(1, 7, 4);
  report("send by a route that starts at another port", send_out(file, smp_agent, kMadSize, 0));
  make_directed(64, 1, 5);
  report("send by a route of 64 hops", send_out(file, smp_agent, kMadSize, 0));
  report("unregister an agent that is not there", umad_unregister(file, 9) == 0 ? 0 : errno);
  umad_close_port(file);
}

static void probe_answers(uint16_t peer) {
  const int file = open_umad();
  const uint32_t agent = add_agent(file, kSa, 0, 0);
  int length = kMadSize;
  report("read with nothing there", umad_recv(file, &in, &length, 0) < 0 ? errno : 0);
  make_get(&out, kSa, kSilentLid, 1);
  must_send(file, agent, 1);
  report_next("a request that times out", file);

  // The SA answers in order, so the second answer shows that the first will not come.
  make_get(&out, kSa, sm_lid, 2);
  must_send(file, agent, 0);
  make_get(&out, kSa, sm_lid, 3);
  must_send(file, agent, kPatienceMs);
  report_next("the first answer after a request with no timeout", file);

  make_get(&out, kPerf, peer, 4);
  must_send(file, agent, kPatienceMs);
  length = kMadSize - 1;
  report("read into too little room", umad_recv(file, &in, &length, kPatienceMs) < 0 ? errno : 0);
  report_next("an answer in another class than the agent's", file);

  umad_port_t self;
  if (umad_get_port(NULL, 0, &self) != 0) errx(1, "cannot read the port");
  const uint8_t unserved[] = {kSa, 9, kVendorClass};
  for (size_t i = 0; i < sizeof unserved; ++i) {
    char question[80];
    snprintf(question, sizeof question, "a Get of class %#x that nobody serves", unserved[i]);
    make_get(&out, unserved[i], (uint16_t)self.base_lid, 5);
    must_send(file, agent, kPatienceMs);
    report_next(question, file);
  }
  umad_release_port(&self);

  make_directed(1, 1, 6);
  must_send(file, add_agent(file, kSmp, 0, 0), kPatienceMs);
  report_next("a directed SMP", file);
  printf("its hop pointer: %u\n", ((struct umad_smp*)umad_get_mad(&in))->hop_ptr);
  umad_close_port(file);
}

static void probe_table(uint8_t rmpp_version) {
  const int file = open_umad();
  struct umad_hdr* mad = make_get(&out, kSa, sm_lid, 1);
  mad->method = UMAD_SA_METHOD_GET_TABLE;
  mad->attr_id = htobe16(UMAD_SA_ATTR_NODE_REC);
  must_send(file, add_agent(file, kSa, rmpp_version, 0), kPatienceMs);
  if (rmpp_version != 0) {
    int length = kMadSize;
    const int error = umad_recv(file, &in, &length, kPatienceMs) < 0 ? errno : 0;
    printf("read a table into one MAD's room: %s, %d bytes\n", strerrorname_np(error), length);
  }
  report_next(rmpp_version != 0 ? "a table, by the kernel's RMPP" : "a table, with no RMPP", file);
  umad_close_port(file);
}

// Whether a request waits in the kernel. A second agent's request follows it, and the peer answers
// in order, so that answer comes first only then.
static bool is_held_back(int file, uint32_t agent, uint32_t witness, uint8_t mgmt_class,
                         uint16_t lid) {
  static uint32_t tid = 1000;
  make_get(&out, mgmt_class, lid, ++tid);
  must_send(file, agent, kPatienceMs);
  make_get(&out, mgmt_class, lid, ++tid);
  must_send(file, witness, kPatienceMs);
  must_receive(file);
  if (tid_in() == tid) return true;
  must_receive(file);
  return false;
}

static void probe_backlog(uint8_t agent_class, uint8_t mgmt_class, uint16_t lid) {
  const uint32_t steps[] = {15, 16, 127, 128};
  const int file = open_umad();
  const uint32_t agent = add_agent(file, agent_class, 0, 0);
  const uint32_t witness = add_agent(file, agent_class, 0, 0);
  uint32_t unanswered = 0;
  bool held = false;
  for (size_t i = 0; i < sizeof steps / sizeof *steps && !held; ++i) {
    for (; unanswered < steps[i]; ++unanswered) {
      make_get(&out, mgmt_class, kSilentLid, unanswered);
      must_send(file, agent, kForEverMs);
    }
    held = is_held_back(file, agent, witness, mgmt_class, lid);
  }
  printf("a request of class %#x from an agent of class %#x: %s behind %u unanswered\n", mgmt_class,
         agent_class, held ? "waits" : "goes out", unanswered);
  umad_close_port(file);
}

void probe_umad(uint16_t peer) {
  umad_port_t port;
  if (umad_get_port(NULL, 0, &port) != 0) errx(1, "cannot read the port");
  sm_lid = (uint16_t)port.sm_lid;
  umad_release_port(&port);
  probe_registration();
  probe_classes_of_an_agent();
  probe_refusals();
  probe_answers(peer);
  probe_table(0);
  probe_table(1);
  probe_backlog(kSa, kSa, sm_lid);
  probe_backlog(kSa, kPerf, peer);
  probe_backlog(kPerf, kSa, sm_lid);
  probe_backlog(kSmp, kSmp, peer);
}
