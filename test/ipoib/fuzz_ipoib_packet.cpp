// Any one packet, in either direction.
#include "fake_subnet.cpp"
#include "frames.cpp"
#include "script.cpp"

// The host outlives an input, and its FastPath keeps a Config in pages of its own, where
// LeakSanitizer does not look for pointers. The other target frees its hosts, and checks those too.
extern "C" const char* __lsan_default_suppressions() { return "leak:ipoib::Config::Config"; }

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  ibpmd::ipoib::test::play_packet({data, size});
  return 0;
}
