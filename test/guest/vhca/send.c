// Turns send requests into packets. ib_core's own packer lays out the headers.
#include "vhca.h"

#define USE_OWN_QKEY 0x80000000
#define MANAGEMENT_LANE 15
#define PSN_MASK 0xffffff

static int create_ah(struct ib_ah* ah, struct rdma_ah_init_attr* init, struct ib_udata* udata) {
  to_vhca_ah(ah)->attr = *init->ah_attr;
  return 0;
}

static int query_ah(struct ib_ah* ah, struct rdma_ah_attr* attr) {
  *attr = to_vhca_ah(ah)->attr;
  attr->grh.sgid_attr = NULL;  // the caller would release it
  return 0;
}

static int destroy_ah(struct ib_ah* ah, u32 flags) { return 0; }

static void fill_header(struct vhca_qp* qp, const struct ib_ud_wr* wr, size_t payload_size,
                        struct ib_ud_header* header) {
  const struct rdma_ah_attr* path = &to_vhca_ah(wr->ah)->attr;
  const struct ib_global_route* route = rdma_ah_read_grh(path);
  bool global = rdma_ah_get_ah_flags(path) & IB_AH_GRH;
  u16 dlid = rdma_ah_get_dlid(path);
  u16 pkey_index = qp->ib.qp_type == IB_QPT_GSI ? wr->pkey_index : qp->pkey_index;

  ib_ud_header_init(payload_size, true, false, false, global, 0, false, false, header);
  header->lrh.virtual_lane = qp->ib.qp_type == IB_QPT_SMI ? MANAGEMENT_LANE : 0;
  header->lrh.service_level = rdma_ah_get_sl(path);
  header->lrh.destination_lid = cpu_to_be16(dlid);
  header->lrh.source_lid = vhca.port.lid;
  if (global) {
    header->grh.traffic_class = route->traffic_class;
    header->grh.flow_label = cpu_to_be32(route->flow_label);
    header->grh.hop_limit = route->hop_limit;
    header->grh.source_gid = vhca_gid();
    header->grh.destination_gid = route->dgid;
  }
  header->bth.solicited_event = !!(wr->wr.send_flags & IB_SEND_SOLICITED);
  header->bth.pkey = vhca.port.pkeys[pkey_index % CABLE_PKEYS];
  header->bth.destination_qpn = cpu_to_be32(wr->remote_qpn);
  header->bth.psn = cpu_to_be32(qp->psn++ & PSN_MASK);
  header->deth.qkey = cpu_to_be32(wr->remote_qkey & USE_OWN_QKEY ? qp->qkey : wr->remote_qkey);
  header->deth.source_qpn = cpu_to_be32(qp->ib.qp_num);
}

static struct sk_buff* build_packet(struct vhca_qp* qp, const struct ib_send_wr* wr,
                                    size_t payload_size) {
  struct sk_buff* packet =
      alloc_skb(VHCA_MAX_PACKET - VHCA_MAX_PAYLOAD + ALIGN(payload_size, 4), GFP_ATOMIC);
  struct ib_ud_header header;

  if (!packet) return ERR_PTR(-ENOMEM);
  fill_header(qp, ud_wr(wr), payload_size, &header);
  // The packer leaves reserved bits as it finds them.
  memset(packet->data, 0, VHCA_MAX_PACKET - VHCA_MAX_PAYLOAD);
  skb_put(packet, ib_ud_header_pack(&header, packet->data));
  for (int i = 0; i < wr->num_sge; i++) {
    const struct ib_sge* sge = &wr->sg_list[i];

    if (vhca_dma(qp, sge, 0, skb_put(packet, sge->length), sge->length, DMA_TO_DEVICE)) continue;
    dev_kfree_skb_any(packet);
    return ERR_PTR(-EFAULT);
  }
  skb_put_zero(packet, header.bth.pad_count + VHCA_ICRC_BYTES);
  return packet;
}

// The port loops back multicast and management datagrams, because it has other users too.
static void transmit(struct sk_buff* packet, const struct ib_ud_wr* wr) {
  const bool to_own_qp =
      rdma_ah_get_dlid(&to_vhca_ah(wr->ah)->attr) == be16_to_cpu(vhca.port.lid) &&
      wr->remote_qpn >= CABLE_FIRST_QPN;

  if (to_own_qp && vhca_receive(packet->data, packet->len))
    dev_consume_skb_any(packet);
  else
    vhca_cable_send(packet);
}

static int send_one(struct vhca_qp* qp, const struct ib_send_wr* wr) {
  struct ib_wc wc = {.wr_id = wr->wr_id, .opcode = IB_WC_SEND, .qp = &qp->ib};
  struct sk_buff* packet;
  size_t payload_size = 0;

  for (int i = 0; i < wr->num_sge; i++) payload_size += wr->sg_list[i].length;
  if (wr->opcode != IB_WR_SEND || payload_size > VHCA_MAX_PAYLOAD) return -EINVAL;
  if (qp->state == IB_QPS_ERR || qp->state == IB_QPS_SQE) {
    wc.status = IB_WC_WR_FLUSH_ERR;
    vhca_complete(qp->ib.send_cq, &wc);
    return 0;
  }
  if (qp->state != IB_QPS_RTS) return -EINVAL;

  packet = build_packet(qp, wr, payload_size);
  if (packet == ERR_PTR(-EFAULT)) {
    qp->state = IB_QPS_SQE;
    wc.status = IB_WC_LOC_PROT_ERR;
    vhca_complete(qp->ib.send_cq, &wc);
    return 0;
  }
  if (IS_ERR(packet)) return PTR_ERR(packet);
  if (qp->signal_all || (wr->send_flags & IB_SEND_SIGNALED)) vhca_complete(qp->ib.send_cq, &wc);
  transmit(packet, ud_wr(wr));
  return 0;
}

static int post_send(struct ib_qp* qp, const struct ib_send_wr* wr,
                     const struct ib_send_wr** bad_wr) {
  unsigned long flags;
  int error = 0;

  spin_lock_irqsave(&vhca.lock, flags);
  while (wr && !(error = send_one(to_vhca_qp(qp), wr))) wr = wr->next;
  spin_unlock_irqrestore(&vhca.lock, flags);
  *bad_wr = wr;
  return error;
}

const struct ib_device_ops vhca_send_ops = {
    .create_ah = create_ah,
    .create_user_ah = create_ah,
    .query_ah = query_ah,
    .destroy_ah = destroy_ah,
    .post_send = post_send,
    INIT_RDMA_OBJ_SIZE(ib_ah, vhca_ah, ib),
};
