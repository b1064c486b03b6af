// Any one packet, in either direction.
#include "fake_subnet.cpp"
#include "frames.cpp"
#include "script.cpp"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  ibpmd::ipoib::test::play_packet({data, size});
  return 0;
}
