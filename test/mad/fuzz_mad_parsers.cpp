#include "attribute_checks.hpp"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  ibpmd::mad::test::check_all_attributes({data, size});
  return 0;
}
