// /dev/vhca is the cable: one message of cable_protocol.h for each read or write.
#include <linux/miscdevice.h>
#include <linux/module.h>

#include "vhca.h"

#define MAX_OUTBOUND_PACKETS 4096

static struct sk_buff_head outbound;
static DECLARE_WAIT_QUEUE_HEAD(outbound_ready);

void vhca_cable_send(struct sk_buff* packet) {
  if (skb_queue_len(&outbound) >= MAX_OUTBOUND_PACKETS) {
    pr_warn_ratelimited("vhca: cable full, packet lost\n");
    dev_kfree_skb_any(packet);
    return;
  }
  skb_queue_tail(&outbound, packet);
  wake_up_interruptible(&outbound_ready);
}

static ssize_t read_packet(struct file* file, char __user* buffer, size_t size, loff_t* offset) {
  struct sk_buff* packet;
  ssize_t result;

  if (size < VHCA_MAX_PACKET) return -EINVAL;
  if (wait_event_interruptible(outbound_ready, (packet = skb_dequeue(&outbound))))
    return -ERESTARTSYS;
  result = packet->len;
  if (copy_to_user(buffer, packet->data, packet->len)) result = -EFAULT;
  consume_skb(packet);
  return result;
}

static void take_packet(const u8* packet, size_t size) {
  // The _bh pair runs the completion tasklet before the next packet.
  local_bh_disable();
  spin_lock_irq(&vhca.lock);
  vhca_receive(packet, size);
  spin_unlock_irq(&vhca.lock);
  local_bh_enable();
}

static ssize_t write_message(struct file* file, const char __user* buffer, size_t size,
                             loff_t* offset) {
  int error = 0;
  u8* message;

  if (!size || size > VHCA_MAX_PACKET) return -EMSGSIZE;
  message = memdup_user(buffer, size);
  if (IS_ERR(message)) return PTR_ERR(message);
  if (message[0] != CABLE_PORT_REPORT)
    take_packet(message, size);
  else if (size == sizeof(struct cable_port_report))
    error = vhca_update_port((const void*)message);
  else
    error = -EMSGSIZE;
  kfree(message);
  return error ?: size;
}

static const struct file_operations cable_operations = {
    .owner = THIS_MODULE,
    .read = read_packet,
    .write = write_message,
};

int vhca_cable_register(const struct attribute_group** controls) {
  static struct miscdevice cable = {
      .minor = MISC_DYNAMIC_MINOR, .name = "vhca", .fops = &cable_operations};

  skb_queue_head_init(&outbound);
  cable.groups = controls;
  return misc_register(&cable);
}
