// What ib_uverbs and ib_core refuse, and what is left of a device after its removal.
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "probe.h"

enum { kPort = 1, kMlid = 0xc100, kMebibyte = 1 << 20 };

static const union ibv_gid kGroup = {{0xff, 0x12, 0x7e, 0x57}};

struct objects {
  struct ibv_context* context;
  struct ibv_pd* pd;
  struct ibv_cq* cq;
  struct ibv_qp* qp;
};

static void* made(void* object, const char* what) {
  if (object == NULL) err(1, "%s", what);
  return object;
}

static struct objects make_objects(void) {
  struct ibv_device** list = made(ibv_get_device_list(NULL), "listing devices");
  struct objects all = {.context = made(ibv_open_device(made(list[0], "no device")), "opening")};
  ibv_free_device_list(list);
  all.pd = made(ibv_alloc_pd(all.context), "a PD");
  all.cq = made(ibv_create_cq(all.context, 8, NULL, NULL, 0), "a CQ");
  struct ibv_qp_init_attr shape = {
      .send_cq = all.cq, .recv_cq = all.cq, .cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_UD};
  all.qp = made(ibv_create_qp(all.pd, &shape), "a QP");
  return all;
}

static uint8_t* map(size_t size, int protection) {
  void* memory = mmap(NULL, size, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) err(1, "mmap");
  return memory;
}

static int try_region(struct ibv_pd* pd, void* start, size_t size, unsigned access) {
  struct ibv_mr* region = ibv_reg_mr_iova2(pd, start, size, (uintptr_t)start, access);
  return region == NULL ? errno : ibv_dereg_mr(region);
}

static void set_memlock(rlim_t bytes) {
  struct rlimit limit;
  getrlimit(RLIMIT_MEMLOCK, &limit);
  limit.rlim_cur = bytes;
  if (setrlimit(RLIMIT_MEMLOCK, &limit) != 0) err(1, "setrlimit");
}

static void probe_regions(struct ibv_pd* pd) {
  const size_t page = (size_t)getpagesize();
  uint8_t* memory = map(2 * page, PROT_READ | PROT_WRITE);
  uint8_t* read_only = map(page, PROT_READ);
  uint8_t* forbidden = map(page, PROT_NONE);
  munmap(memory + page, page);
  report("register no bytes", try_region(pd, memory, 0, 0));
  report("register past the mapping", try_region(pd, memory, page + 1, 0));
  report("register past the address space", try_region(pd, memory, SIZE_MAX, 0));
  report("register read-only memory", try_region(pd, read_only, page, 0));
  report("register it for writing", try_region(pd, read_only, page, IBV_ACCESS_LOCAL_WRITE));
  report("register memory with no access", try_region(pd, forbidden, page, 0));
  report("register for remote writes only", try_region(pd, memory, page, IBV_ACCESS_REMOTE_WRITE));
  report("register for remote atomics only",
         try_region(pd, memory, page, IBV_ACCESS_REMOTE_ATOMIC));
  report("register with relaxed ordering",
         try_region(pd, memory, page, IBV_ACCESS_RELAXED_ORDERING));
  report("register with an unknown optional flag", try_region(pd, memory, page, 1U << 25));
  report("register with an unknown flag", try_region(pd, memory, page, 1U << 15));
  report("register at another offset in the page",
         ibv_reg_mr_iova2(pd, memory, 8, 1, 0) == NULL ? errno : 0);
}

// The limits leave room for rings, which some adapters pin too.
static void probe_locked_memory(struct ibv_pd* pd) {
  uint8_t* memory = map(kMebibyte, PROT_READ | PROT_WRITE);
  set_memlock(0);
  report("register with a limit of 0", try_region(pd, memory, 1, 0));
  set_memlock(kMebibyte / 2);
  report("register past the limit", try_region(pd, memory, kMebibyte, 0));
  report("register past the limit and the mapping", try_region(pd, NULL, kMebibyte, 0));
  set_memlock(kMebibyte * 3 / 2);
  struct ibv_mr* first = made(ibv_reg_mr(pd, memory, kMebibyte, 0), "a region");
  report("register the same memory twice", try_region(pd, memory, kMebibyte, 0));
  ibv_dereg_mr(first);
  report("register it after the first has gone", try_region(pd, memory, kMebibyte, 0));
}

static int modify(struct ibv_qp* qp, struct ibv_qp_attr attributes, int mask) {
  return ibv_modify_qp(qp, &attributes, IBV_QP_STATE | mask);
}

static void probe_queue_pair(struct ibv_qp* qp) {
  const int init = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY;
  const struct ibv_qp_attr good = {.qp_state = IBV_QPS_INIT, .port_num = kPort};
  struct ibv_qp_attr bad = good;
  report("enter INIT with no Q_Key", modify(qp, good, init & ~IBV_QP_QKEY));
  bad.port_num = 9;
  report("enter INIT on a port that is not there", modify(qp, bad, init));
  bad = good;
  bad.qkey = 0x80000001;
  report("enter INIT with a controlled Q_Key", modify(qp, bad, init));
  bad = good;
  bad.qp_state = IBV_QPS_RTS;
  report("go from RESET to RTS", modify(qp, bad, IBV_QP_SQ_PSN));
  report("enter INIT", modify(qp, good, init));

  const union ibv_gid unicast = {{0xfe, 0x80}};
  report("attach to a unicast GID", ibv_attach_mcast(qp, &unicast, kMlid));
  report("attach to a unicast LID", ibv_attach_mcast(qp, &kGroup, 1));
  report("attach to the permissive LID", ibv_attach_mcast(qp, &kGroup, 0xffff));
  report("detach before attaching", ibv_detach_mcast(qp, &kGroup, kMlid));
  report("attach", ibv_attach_mcast(qp, &kGroup, kMlid));
  report("attach again", ibv_attach_mcast(qp, &kGroup, kMlid));
  report("detach from another MLID", ibv_detach_mcast(qp, &kGroup, kMlid + 1));
  report("destroy an attached QP", ibv_destroy_qp(qp));
  report("detach", ibv_detach_mcast(qp, &kGroup, kMlid));
  report("detach again", ibv_detach_mcast(qp, &kGroup, kMlid));
}

static int query_port(struct ibv_context* context, uint8_t port) {
  struct ibv_port_attr attributes;
  return ibv_query_port(context, port, &attributes);
}

void probe_verbs(void) {
  const struct objects all = make_objects();
  printf("fork needs preparing: %s\n",
         ibv_is_fork_initialized() == IBV_FORK_UNNEEDED ? "no" : "yes");
  report("query port 0", query_port(all.context, 0));
  report("query port 9", query_port(all.context, 9));
  report("create a CQ on a vector that is not there",
         ibv_create_cq(all.context, 8, NULL, NULL, 4096) == NULL ? errno : 0);
  probe_regions(all.pd);
  probe_queue_pair(all.qp);
  probe_locked_memory(all.pd);
  report("destroy a CQ that has a QP", ibv_destroy_cq(all.cq));
  report("free a PD that has a QP", ibv_dealloc_pd(all.pd));
  report("destroy the QP", ibv_destroy_qp(all.qp));
  report("destroy the CQ", ibv_destroy_cq(all.cq));
  report("free the PD", ibv_dealloc_pd(all.pd));
  report("close the device", ibv_close_device(all.context));
}

static void report_poll(const char* question, int file) {
  struct pollfd watched = {.fd = file, .events = POLLIN};
  poll(&watched, 1, 0);
  printf("%s:%s%s%s\n", question, watched.revents & POLLIN ? " POLLIN" : "",
         watched.revents & POLLERR ? " POLLERR" : "", watched.revents & POLLHUP ? " POLLHUP" : "");
}

void probe_removal(void) {
  static struct frame frame;
  const struct objects all = make_objects();
  struct ibv_comp_channel* channel = made(ibv_create_comp_channel(all.context), "a channel");
  struct ibv_mr* region = made(ibv_reg_mr(all.pd, &frame, 1, 0), "a region");
  if (ibv_attach_mcast(all.qp, &kGroup, kMlid) != 0) errx(1, "cannot attach");
  fcntl(all.context->async_fd, F_SETFL, O_NONBLOCK);
  fcntl(channel->fd, F_SETFL, O_NONBLOCK);
  const int umad = open_umad();
  const uint32_t agent = add_agent(umad, UMAD_CLASS_PERF_MGMT, 0, 0);
  make_get(&frame, UMAD_CLASS_PERF_MGMT, 0x700, 1);
  if (umad_send(umad, (int)agent, &frame, 256, 3600000, 0) != 0) err(1, "sending");
  wait_for_the_test();

  poll(&(struct pollfd){.fd = all.context->async_fd, .events = POLLIN}, 1, kPatienceMs);
  report_poll("poll the events", all.context->async_fd);
  struct ibv_async_event event;
  for (unsigned count = 1; ibv_get_async_event(all.context, &event) == 0; ++count) {
    printf("event %u: %s\n", count, ibv_event_type_str(event.event_type));
    ibv_ack_async_event(&event);
  }
  report("read past the last event", errno);
  report_poll("poll the events again", all.context->async_fd);
  report_poll("poll a completion channel", channel->fd);
  uint64_t completion = 0;
  report("read a completion channel",
         read(channel->fd, &completion, sizeof completion) < 0 ? errno : 0);

  int length = 256;
  __be16 pkey = 0;
  union ibv_gid gid;
  report_poll("poll umad", umad);
  report("write to umad", umad_send(umad, (int)agent, &frame, length, 0, 0) < 0 ? errno : 0);
  report("read from umad", umad_recv(umad, &frame, &length, 0) < 0 ? errno : 0);
  struct umad_reg_attr wanted = {.mgmt_class = UMAD_CLASS_PERF_MGMT, .mgmt_class_version = 1};
  uint32_t second = 0;
  report("register an agent", umad_register2(umad, &wanted, &second));
  report("unregister an agent", umad_unregister(umad, (int)agent) < 0 ? errno : 0);
  report("close umad", umad_close_port(umad));

  report("query the port", query_port(all.context, kPort));
  printf("query a GID: %s\n", ibv_query_gid(all.context, kPort, 0, &gid) == 0 ? "ok" : "fails");
  printf("query a P_Key: %s\n", ibv_query_pkey(all.context, kPort, 0, &pkey) == 0 ? "ok" : "fails");
  report("allocate a PD", ibv_alloc_pd(all.context) == NULL ? errno : 0);
  report("detach", ibv_detach_mcast(all.qp, &kGroup, kMlid));
  report("destroy the QP", ibv_destroy_qp(all.qp));
  report("destroy the CQ", ibv_destroy_cq(all.cq));
  report("deregister", ibv_dereg_mr(region));
  report("free the PD", ibv_dealloc_pd(all.pd));
  report("close the device", ibv_close_device(all.context));
  int devices = 0;
  ibv_free_device_list(made(ibv_get_device_list(&devices), "listing devices"));
  printf("devices: %d\n", devices);
}
