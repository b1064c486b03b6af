// Completion queues. A tasklet stands in for the adapter's interrupt.
#include <linux/version.h>

#include "vhca.h"

void vhca_complete(struct ib_cq* ib_cq, const struct ib_wc* wc) {
  struct vhca_cq* cq = to_vhca_cq(ib_cq);

  if (WARN_ONCE(cq->count == ib_cq->cqe, "completion queue overrun")) return;
  cq->ring[(cq->first + cq->count++) % ib_cq->cqe] = *wc;
  if (cq->armed) {
    cq->armed = false;
    tasklet_schedule(&cq->interrupt);
  }
}

void vhca_forget_completions(struct ib_cq* ib_cq, const struct ib_qp* qp) {
  struct vhca_cq* cq = to_vhca_cq(ib_cq);
  u32 kept = 0;

  for (u32 i = 0; i < cq->count; i++) {
    const struct ib_wc* wc = &cq->ring[(cq->first + i) % ib_cq->cqe];

    if (wc->qp != qp) cq->ring[(cq->first + kept++) % ib_cq->cqe] = *wc;
  }
  cq->count = kept;
}

static void interrupt_consumer(struct tasklet_struct* tasklet) {
  struct vhca_cq* cq = from_tasklet(cq, tasklet, interrupt);

  cq->ib.comp_handler(&cq->ib, cq->ib.cq_context);
}

static int create_cq(struct ib_cq* ib_cq, const struct ib_cq_init_attr* attr,
#if LINUX_VERSION_CODE >= KERNEL_VERSION(6, 11, 0)
                     struct uverbs_attr_bundle* attrs) {
#else
                     struct ib_udata* udata) {
#endif
  struct vhca_cq* cq = to_vhca_cq(ib_cq);

  if (!attr->cqe || attr->cqe > VHCA_MAX_CQE) return -EINVAL;
  cq->ring = kvmalloc_array(attr->cqe, sizeof(*cq->ring), GFP_KERNEL);
  if (!cq->ring) return -ENOMEM;
  ib_cq->cqe = attr->cqe;
  tasklet_setup(&cq->interrupt, interrupt_consumer);
  return 0;
}

static int destroy_cq(struct ib_cq* ib_cq, struct ib_udata* udata) {
  struct vhca_cq* cq = to_vhca_cq(ib_cq);

  tasklet_kill(&cq->interrupt);
  kvfree(cq->ring);
  return 0;
}

static int poll_cq(struct ib_cq* ib_cq, int wanted, struct ib_wc* wc) {
  struct vhca_cq* cq = to_vhca_cq(ib_cq);
  unsigned long flags;
  int polled = 0;

  spin_lock_irqsave(&vhca.lock, flags);
  for (; polled < wanted && cq->count; cq->count--) {
    wc[polled++] = cq->ring[cq->first];
    cq->first = (cq->first + 1) % ib_cq->cqe;
  }
  spin_unlock_irqrestore(&vhca.lock, flags);
  return polled;
}

static int req_notify_cq(struct ib_cq* ib_cq, enum ib_cq_notify_flags request) {
  struct vhca_cq* cq = to_vhca_cq(ib_cq);
  unsigned long flags;
  bool missed;

  spin_lock_irqsave(&vhca.lock, flags);
  cq->armed = true;
  missed = cq->count && (request & IB_CQ_REPORT_MISSED_EVENTS);
  spin_unlock_irqrestore(&vhca.lock, flags);
  return missed;
}

const struct ib_device_ops vhca_cq_ops = {
    .create_cq = create_cq,
    .destroy_cq = destroy_cq,
    .poll_cq = poll_cq,
    .req_notify_cq = req_notify_cq,
    INIT_RDMA_OBJ_SIZE(ib_cq, vhca_cq, ib),
};
