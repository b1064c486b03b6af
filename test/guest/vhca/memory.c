// Memory regions, and the adapter's DMA. ib_core pins the pages and charges them to the process.
// The adapter keeps to those pages, whatever the process maps at that address later.
#include <rdma/ib_umem.h>

#include "vhca.h"

#ifndef HAVE_ib_umem_get_va
#define ib_umem_get_va ib_umem_get
#endif

struct vhca_mr {
  struct ib_mr ib;
  struct ib_umem* umem;
  u64 address;
  bool writable;
  struct page* pages[];
};

static DEFINE_XARRAY_FLAGS(regions, XA_FLAGS_ALLOC1);
static u32 next_key;

static struct ib_mr* reg_user_mr(struct ib_pd* pd, u64 start, u64 length, u64 address, int access,
#ifdef HAVE_ib_dmah
                                 struct ib_dmah* dmah,
#endif
                                 struct ib_udata* udata) {
  struct ib_umem* umem = ib_umem_get_va(pd->device, start, length, access);
  struct sg_page_iter page;
  struct vhca_mr* mr;
  size_t count = 0;

  if (IS_ERR(umem)) return ERR_CAST(umem);
  mr = kvzalloc(struct_size(mr, pages, ib_umem_num_pages(umem)), GFP_KERNEL);
  if (!mr) goto release;
  for_each_sgtable_page (&umem->sgt_append.sgt, &page, 0)
    mr->pages[count++] = sg_page_iter_page(&page);
  mr->umem = umem;
  mr->address = address;
  mr->writable = access & IB_ACCESS_LOCAL_WRITE;
  // Keys are not reused, so a stale one always fails.
  if (xa_alloc_cyclic(&regions, &mr->ib.lkey, mr, xa_limit_31b, &next_key, GFP_KERNEL) >= 0)
    return &mr->ib;
  kvfree(mr);
release:
  ib_umem_release(umem);
  return ERR_PTR(-ENOMEM);
}

static int dereg_mr(struct ib_mr* ib_mr, struct ib_udata* udata) {
  struct vhca_mr* mr = xa_erase(&regions, ib_mr->lkey);

  // Waits for DMA that is under way.
  spin_lock_irq(&vhca.lock);
  spin_unlock_irq(&vhca.lock);
  ib_umem_release(mr->umem);
  kvfree(mr);
  return 0;
}

// Nothing calls it, but without it ib_core silently keeps kernel consumers away from the device.
static struct ib_mr* get_dma_mr(struct ib_pd* pd, int access) { return ERR_PTR(-EOPNOTSUPP); }

static void move(void* memory, u8* data, size_t size, enum dma_data_direction direction) {
  if (direction == DMA_FROM_DEVICE)
    memcpy(memory, data, size);
  else
    memcpy(data, memory, size);
}

bool vhca_dma(const struct vhca_qp* qp, const struct ib_sge* sge, size_t offset, u8* data,
              size_t size, enum dma_data_direction direction) {
  const struct vhca_mr* mr;

  // The adapter has no DMA device, so a kernel consumer's "DMA address" is a pointer.
  if (!qp->is_user) {
    move((u8*)(uintptr_t)sge->addr + offset, data, size, direction);
    return true;
  }
  mr = xa_load(&regions, sge->lkey);
  if (!mr || mr->ib.pd != qp->ib.pd || (direction == DMA_FROM_DEVICE && !mr->writable))
    return false;
  if (sge->length > mr->umem->length || sge->addr - mr->address > mr->umem->length - sge->length)
    return false;
  offset += sge->addr - mr->address + ib_umem_offset(mr->umem);
  while (size) {
    const size_t part = min_t(size_t, size, PAGE_SIZE - offset_in_page(offset));

    move(page_address(mr->pages[offset / PAGE_SIZE]) + offset_in_page(offset), data, part,
         direction);
    offset += part;
    data += part;
    size -= part;
  }
  return true;
}

const struct ib_device_ops vhca_memory_ops = {
    .get_dma_mr = get_dma_mr,
    .reg_user_mr = reg_user_mr,
    .dereg_mr = dereg_mr,
};
