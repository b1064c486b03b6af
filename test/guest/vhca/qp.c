// Queue pairs: their states, receive buffers and multicast attachments.
#include "vhca.h"

struct attachment {
  struct list_head in_qp;
  union ib_gid mgid;
};

static int create_qp(struct ib_qp* ib_qp, struct ib_qp_init_attr* attr, struct ib_udata* udata) {
  struct vhca_qp* qp = to_vhca_qp(ib_qp);
  enum ib_qp_type type = attr->qp_type;
  unsigned long flags;

  if (type != IB_QPT_SMI && type != IB_QPT_GSI && type != IB_QPT_UD) return -EOPNOTSUPP;
  if (attr->create_flags || attr->srq) return -EOPNOTSUPP;
  if (attr->cap.max_recv_wr > VHCA_MAX_WR || attr->cap.max_recv_sge > VHCA_MAX_RECV_SGE)
    return -EINVAL;
  // A command carries only the addresses of its data, so nothing can be sent inline.
  if (attr->cap.max_inline_data) return -EINVAL;

  qp->capacity = attr->cap.max_recv_wr;
  qp->buffers = kvcalloc(qp->capacity, sizeof(*qp->buffers), GFP_KERNEL);
  if (!qp->buffers) return -ENOMEM;
  qp->signal_all = attr->sq_sig_type == IB_SIGNAL_ALL_WR;
  qp->is_user = udata;
  INIT_LIST_HEAD(&qp->groups);
  __skb_queue_head_init(&qp->early);

  spin_lock_irqsave(&vhca.lock, flags);
  ib_qp->qp_num = type == IB_QPT_UD ? vhca.next_qpn++ : type == IB_QPT_GSI;
  list_add_tail(&qp->in_hca, &vhca.qps);
  spin_unlock_irqrestore(&vhca.lock, flags);
  return 0;
}

static int destroy_qp(struct ib_qp* ib_qp, struct ib_udata* udata) {
  struct vhca_qp* qp = to_vhca_qp(ib_qp);
  unsigned long flags;

  spin_lock_irqsave(&vhca.lock, flags);
  list_del(&qp->in_hca);
  vhca_forget_completions(ib_qp->send_cq, ib_qp);
  vhca_forget_completions(ib_qp->recv_cq, ib_qp);
  spin_unlock_irqrestore(&vhca.lock, flags);
  __skb_queue_purge(&qp->early);
  kvfree(qp->buffers);
  return 0;
}

struct vhca_receive_buffer* vhca_take_buffer(struct vhca_qp* qp) {
  struct vhca_receive_buffer* buffer;

  if (!qp->count) return NULL;
  buffer = &qp->buffers[qp->first];
  qp->first = (qp->first + 1) % qp->capacity;
  qp->count--;
  return buffer;
}

static void flush_buffers(struct vhca_qp* qp) {
  struct ib_wc wc = {.status = IB_WC_WR_FLUSH_ERR, .opcode = IB_WC_RECV, .qp = &qp->ib};
  struct vhca_receive_buffer* buffer;

  while ((buffer = vhca_take_buffer(qp))) {
    wc.wr_id = buffer->wr_id;
    vhca_complete(qp->ib.recv_cq, &wc);
  }
}

static int apply_attributes(struct vhca_qp* qp, const struct ib_qp_attr* attr, int mask) {
  enum ib_qp_state next = mask & IB_QP_STATE ? attr->qp_state : qp->state;

  if (!ib_modify_qp_is_ok(qp->state, next, qp->ib.qp_type, mask)) return -EINVAL;
  if (mask & IB_QP_PKEY_INDEX) {
    if (attr->pkey_index >= CABLE_PKEYS) return -EINVAL;
    qp->pkey_index = attr->pkey_index;
  }
  if (mask & IB_QP_QKEY) qp->qkey = attr->qkey;
  if (mask & IB_QP_SQ_PSN) qp->psn = attr->sq_psn;

  qp->state = next;
  if (next == IB_QPS_ERR) flush_buffers(qp);
  if (next == IB_QPS_RESET) qp->count = 0;
  return 0;
}

static int modify_qp(struct ib_qp* qp, struct ib_qp_attr* attr, int mask, struct ib_udata* udata) {
  unsigned long flags;
  int error;

  spin_lock_irqsave(&vhca.lock, flags);
  error = apply_attributes(to_vhca_qp(qp), attr, mask);
  spin_unlock_irqrestore(&vhca.lock, flags);
  return error;
}

static int query_qp(struct ib_qp* ib_qp, struct ib_qp_attr* attr, int mask,
                    struct ib_qp_init_attr* init_attr) {
  const struct vhca_qp* qp = to_vhca_qp(ib_qp);

  attr->qp_state = qp->state;
  attr->qkey = qp->qkey;
  attr->pkey_index = qp->pkey_index;
  attr->port_num = VHCA_PORT;
  return 0;
}

static int add_buffer(struct vhca_qp* qp, const struct ib_recv_wr* wr) {
  struct vhca_receive_buffer* buffer;

  if (qp->state == IB_QPS_RESET || (u32)wr->num_sge > VHCA_MAX_RECV_SGE) return -EINVAL;
  if (qp->count == qp->capacity) return -ENOMEM;
  buffer = &qp->buffers[(qp->first + qp->count++) % qp->capacity];
  buffer->wr_id = wr->wr_id;
  buffer->num_sge = wr->num_sge;
  for (int i = 0; i < wr->num_sge; i++) buffer->sges[i] = wr->sg_list[i];
  if (qp->state == IB_QPS_ERR)
    flush_buffers(qp);
  else
    vhca_receive_early(qp);
  return 0;
}

static int post_recv(struct ib_qp* qp, const struct ib_recv_wr* wr,
                     const struct ib_recv_wr** bad_wr) {
  unsigned long flags;
  int error = 0;

  spin_lock_irqsave(&vhca.lock, flags);
  while (wr && !(error = add_buffer(to_vhca_qp(qp), wr))) wr = wr->next;
  spin_unlock_irqrestore(&vhca.lock, flags);
  *bad_wr = wr;
  return error;
}

static struct attachment* find_attachment(struct vhca_qp* qp, const union ib_gid* mgid) {
  struct attachment* attachment;

  list_for_each_entry (attachment, &qp->groups, in_qp)
    if (!memcmp(&attachment->mgid, mgid, sizeof(*mgid))) return attachment;
  return NULL;
}

bool vhca_is_attached(struct vhca_qp* qp, const union ib_gid* mgid) {
  return find_attachment(qp, mgid);
}

static int attach_mcast(struct ib_qp* qp, union ib_gid* mgid, u16 mlid) {
  struct attachment* attachment;
  unsigned long flags;

  attachment = kmalloc(sizeof(*attachment), GFP_KERNEL);
  if (!attachment) return -ENOMEM;
  attachment->mgid = *mgid;
  spin_lock_irqsave(&vhca.lock, flags);
  list_add(&attachment->in_qp, &to_vhca_qp(qp)->groups);
  spin_unlock_irqrestore(&vhca.lock, flags);
  return 0;
}

static int detach_mcast(struct ib_qp* qp, union ib_gid* mgid, u16 mlid) {
  struct attachment* attachment;
  unsigned long flags;

  spin_lock_irqsave(&vhca.lock, flags);
  attachment = find_attachment(to_vhca_qp(qp), mgid);
  if (attachment) list_del(&attachment->in_qp);
  spin_unlock_irqrestore(&vhca.lock, flags);
  if (!attachment) return -EINVAL;
  kfree(attachment);
  return 0;
}

const struct ib_device_ops vhca_qp_ops = {
    .create_qp = create_qp,
    .destroy_qp = destroy_qp,
    .modify_qp = modify_qp,
    .query_qp = query_qp,
    .post_recv = post_recv,
    .attach_mcast = attach_mcast,
    .detach_mcast = detach_mcast,
    INIT_RDMA_OBJ_SIZE(ib_qp, vhca_qp, ib),
};
