#include "exception_ring.hpp"

namespace ibpmd::driver {
namespace {

unsigned cells_in(const ExceptionRing::Record& record, unsigned cell) {
  return (offsetof(ExceptionRing::Record, bytes) + record.length + cell - 1) / cell;
}

}  // namespace

bool ExceptionRing::push(const Record& record) noexcept {
  return rte_ring_sp_enqueue_bulk_elem(ring_.get(), &record, kCell, cells_in(record, kCell),
                                       nullptr) != 0;
}

bool ExceptionRing::pop(Record& record) noexcept {
  if (rte_ring_sc_dequeue_bulk_elem(ring_.get(), &record, kCell, 1, nullptr) == 0) return false;
  // The producer published the whole record at once.
  rte_ring_sc_dequeue_bulk_elem(ring_.get(), reinterpret_cast<std::uint8_t*>(&record) + kCell,
                                kCell, cells_in(record, kCell) - 1, nullptr);
  return true;
}

}  // namespace ibpmd::driver
