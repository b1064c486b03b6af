/* What Ethernet cannot say about a net_ib port.
 *
 * Call these from any thread of the primary process, but not from a burst loop: they take the
 * port's control lock. All return a negative errno on failure: -ENODEV for no such port, -ENOTSUP
 * for a port of another driver or in a secondary process, -EINVAL for a bad argument.
 *
 * Numbers are in host order. Structures keep their size: new fields take from `reserved`. */
#ifndef RTE_PMD_IB_H
#define RTE_PMD_IB_H

#include <stddef.h>
#include <stdint.h>

#include <rte_ether.h>

#ifdef __cplusplus
extern "C" {
#endif

#define RTE_PMD_IB_NAME_SIZE 64
#define RTE_PMD_IB_TEXT_SIZE 256
#define RTE_PMD_IB_CAUSES 4

enum rte_pmd_ib_state {
  RTE_PMD_IB_STATE_STOPPED,
  RTE_PMD_IB_STATE_RUNNING, /* The link may still be down: see `link_down_reason`. */
  RTE_PMD_IB_STATE_QUIESCING,
  RTE_PMD_IB_STATE_CLOSING,
  RTE_PMD_IB_STATE_REOPENING,
  RTE_PMD_IB_STATE_REJOINING,
  RTE_PMD_IB_STATE_WEDGED, /* A command to the adapter has not returned. */
  RTE_PMD_IB_STATE_FAILED, /* Recovery gave up. The port still watches for the device. */
};

enum rte_pmd_ib_path {
  RTE_PMD_IB_PATH_NONE, /* Not chosen until the port is started on an active link. */
  RTE_PMD_IB_PATH_DIRECT,
  RTE_PMD_IB_PATH_VERBS,
};

struct rte_pmd_ib_info {
  char device[RTE_PMD_IB_NAME_SIZE];
  uint64_t port_guid;
  uint8_t gid[16];
  uint32_t qpn; /* The first receive QP, which broadcasts name. 0 while there is none. */
  uint32_t qkey;
  uint16_t lid;
  uint16_t sm_lid;
  uint16_t pkey;
  uint16_t link_mtu;  /* The largest IP packet of the broadcast group. 0 until it is joined. */
  uint32_t lane_mbps; /* The data rate of one lane, after line coding. */
  uint8_t lanes;
  uint8_t port_number;
  uint8_t poller_on_service; /* 1 while a service lcore polls, 0 while rx_burst does. */
  uint8_t mad_on_service;    /* 1 while a service lcore manages, 0 while a control thread does. */
  enum rte_pmd_ib_state state;
  enum rte_pmd_ib_path path;
  uint64_t resets;
  char link_down_reason[RTE_PMD_IB_TEXT_SIZE];                /* Empty while the link is up. */
  char reset_causes[RTE_PMD_IB_CAUSES][RTE_PMD_IB_TEXT_SIZE]; /* Newest first; unused are empty. */
  uint16_t rx_qps;     /* These three are 0 while there are no QPs. */
  uint8_t compact_av;  /* 1 if a send without a GRH takes one 64-byte block. */
  uint8_t one_pointer; /* 1 if a receive WQE points to no scratch buffer. */
  uint32_t spare;
  uint64_t reserved[15];
};

struct rte_pmd_ib_ip {
  uint8_t version;   /* 4 or 6. */
  uint8_t bytes[16]; /* In network order. IPv4 uses the first four. */
};

struct rte_pmd_ib_neighbour {
  struct rte_pmd_ib_ip ip;
  uint8_t resolved; /* 0 while its address or path is being asked for. */
  struct rte_ether_addr mac;
  uint8_t gid[16];
  uint32_t qpn;
  uint16_t lid;
  uint16_t mtu; /* The largest IP packet that its path carries. */
  uint64_t reserved[2];
};

struct rte_pmd_ib_group {
  uint8_t mgid[16];
  uint16_t mlid;
  uint8_t joined; /* 0 while the join is pending or has been refused. */
  uint8_t send_only;
  uint32_t reserved[5];
};

struct rte_pmd_ib_address {
  struct rte_pmd_ib_ip ip;
  uint8_t configured; /* 1 if the driver answers for it, 0 if the application claimed it. */
  struct rte_ether_addr mac;
  uint64_t reserved[2];
};

int rte_pmd_ib_get_info(uint16_t port_id, struct rte_pmd_ib_info* info);

/* "running", "wedged" and so on, as telemetry shows them. */
const char* rte_pmd_ib_state_name(enum rte_pmd_ib_state state);

/* Each fills at most `room` entries and returns how many there are, which may be more. */
int rte_pmd_ib_get_neighbours(uint16_t port_id, struct rte_pmd_ib_neighbour* list, size_t room);
int rte_pmd_ib_get_groups(uint16_t port_id, struct rte_pmd_ib_group* list, size_t room);
int rte_pmd_ib_get_addresses(uint16_t port_id, struct rte_pmd_ib_address* list, size_t room);

/* As the device argument ip=, with the same text: "10.0.0.1/24". Removing gives -ENOENT for an
 * address that is not configured. */
int rte_pmd_ib_add_address(uint16_t port_id, const char* address);
int rte_pmd_ib_remove_address(uint16_t port_id, const char* address);

/* As the device argument group=: "239.1.2.3". They return at once, and the join follows. Leaving
 * gives -ENOENT for a group that was not asked for in one of these two ways. */
int rte_pmd_ib_join_group(uint16_t port_id, const char* group);
int rte_pmd_ib_leave_group(uint16_t port_id, const char* group);

struct rte_pmd_ib_mad_request {
  uint16_t lid;       /* 0 for the subnet administrator. */
  uint8_t mgmt_class; /* 0x03 (subnet administration) or 0x04 (performance management). */
  uint8_t method;
  uint16_t attribute;
  uint32_t modifier;
  uint32_t timeout_ms;     /* For all tries together. 0 for the default of 5 s. */
  uint64_t component_mask; /* Subnet administration only. */
  const void* data;        /* What follows the class's headers. */
  size_t length;
  uint64_t reserved[2]; /* Zero. */
};

struct rte_pmd_ib_mad_response {
  void* data;           /* In: where to put what follows the class's headers, reassembled. */
  size_t room;          /* In. */
  size_t length;        /* Out: the whole length, which may be more than `room`. */
  uint32_t record_size; /* Out: the distance between the records of an SA table. */
  uint16_t status;      /* Out: the MAD status, if the call fails with -EREMOTEIO or -ENOENT. */
  uint64_t reserved[2];
};

/* Sends a request through the port's MAD service, and waits for its one outcome. Fails with
 * -ETIMEDOUT, -ENETDOWN while the adapter is away, or -ECANCELED if it is reset or closed
 * meanwhile. libibpmd-mad serves the other classes, and does not make the caller wait. */
int rte_pmd_ib_send_mad(uint16_t port_id, const struct rte_pmd_ib_mad_request* request,
                        struct rte_pmd_ib_mad_response* response);

#ifdef __cplusplus
}
#endif

#endif
