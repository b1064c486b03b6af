// Any one packet, in either direction.
#include <sanitizer/lsan_interface.h>

#include "fake_subnet.cpp"
#include "frames.cpp"
#include "script.cpp"

// The first packet makes a host that lives until exit. Its tables are in pages of their own, where
// LeakSanitizer does not look for pointers.
extern "C" int LLVMFuzzerInitialize(int*, char***) {
  const __lsan::ScopedDisabler kept_on_purpose;
  ibpmd::ipoib::test::play_packet(ibpmd::Bytes(2));
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  ibpmd::ipoib::test::play_packet({data, size});
  return 0;
}
