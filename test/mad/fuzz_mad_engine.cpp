// Transactions, the header parsers, and both ends of RMPP.
#include "two_engines.hpp"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  ibpmd::mad::test::TwoEngines{{data, size}, true}.run();
  return 0;
}
