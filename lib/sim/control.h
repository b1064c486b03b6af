// What a test that runs under `ibpmd-sim exec` may ask of the simulator. The code under test never
// includes this. Every call is safe from any thread, and none hangs on a wedged adapter.
#pragma once

#include <stdint.h>

// What exists now.
#define IBPMD_SIM_RESOURCES(X) \
  X(contexts) X(pds) X(mrs) X(cqs) X(qps) X(attachments) X(umad_files) X(locked_bytes)

// Why a datagram went no further. The first four are counted at the sender.
#define IBPMD_SIM_DROPS(X)                                                             \
  X(dropped_link_down) /* A port on the way is not active. */                          \
  X(dropped_no_route)  /* The switches' tables, or their P_Key filters, refuse it. */  \
  X(dropped_too_long)  /* Longer than the MTU of a link on the way. */                 \
  X(dropped_loss)      /* The fault `loss`; counted at the host that has the fault. */ \
  X(dropped_no_qp)     /* No such QP is ready, or none is attached to the group. */    \
  X(dropped_bad_gid)   /* The GRH names another port, or a required GRH is missing. */ \
  X(dropped_bad_pkey)                                                                  \
  X(dropped_bad_qkey)                                                                  \
  X(dropped_no_buffer)     /* A dry receive queue: sysfs's out_of_buffer. */           \
  X(dropped_receive_error) /* It completed with an error, such as a short buffer. */   \
  X(dropped_adapter_down)  /* The receiving adapter has failed or stalled. */          \
  X(dropped_unresponsive)  /* The receiving process was stopped, or ended. */

// These only grow.
#define IBPMD_SIM_TOTALS(X)                                                                     \
  X(commands)      /* What `fail-command` counts: verbs commands, umad opens and ioctls. */     \
  X(hung_commands) /* Calls that met a wedged adapter. */                                       \
  X(sent)                                                                                       \
  X(received)                                                                                   \
  X(doorbells)      /* Exact when the device is stepped after each. */                          \
  X(wqe_bytes)      /* Send and receive work requests that the adapter fetched. */              \
  X(send_wqe_bytes) /* The part of that for sends, in whole 64-byte blocks. */                  \
  X(payload_bytes)  /* Fetched through pointers; inline data is in wqe_bytes. */                \
  X(mads_sent)                                                                                  \
  X(mads_received)                                                                              \
  X(mads_lost)  /* The fault `mad-loss`. */                                                     \
  X(violations) /* Bad keys, DMA to freed memory, malformed requests, real CQ overruns. Each is \
                   also explained on stderr. */                                                 \
  IBPMD_SIM_DROPS(X)

#define IBPMD_SIM_COUNTERS(X) IBPMD_SIM_RESOURCES(X) IBPMD_SIM_TOTALS(X)

struct ibpmd_sim_counters {
#define IBPMD_SIM_MEMBER(name) uint64_t name;
  IBPMD_SIM_COUNTERS(IBPMD_SIM_MEMBER)
#undef IBPMD_SIM_MEMBER
};

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

// After a pause this process's adapters move datagrams only in ibpmd_sim_step(). Commands, events
// and management datagrams go on as before. Pauses do not nest.
void ibpmd_sim_pause(void);
void ibpmd_sim_resume(void);

// Does all the work that waits in this process: executes posted sends, delivers them to its own
// QPs on any context or device, and takes in what other processes sent. Returns the number of work
// requests and arrivals handled. Once routes are known it makes no system call.
unsigned ibpmd_sim_step(void);

// Takes the words after `ibpmd-sim fault`, such as "h1 fatal" or "h1/mlx5_1 fail-command 3".
// Returns 0 once the fault is in effect, or a negative errno after a message on stderr.
int ibpmd_sim_fault(const char* words);

// The counters of a host ("h2"), of one device ("h2/mlx5_0"), or with NULL of this process alone,
// which leaves out OpenSM's files and has no mads_ counts. Returns 0 or a negative errno.
int ibpmd_sim_read_counters(const char* host, struct ibpmd_sim_counters* counters);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
