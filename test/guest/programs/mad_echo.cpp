// mad-echo serve | ask SERVER_LID: a vendor class with libibpmd-mad, so with our RMPP at both ends.
// A Set's modifier has its own length in the high half, and the answer's in the low half. Both
// carry a pattern. `ask` prints each pair of lengths that went intact.
#include <fmt/core.h>

#include <stdexcept>

#include "ibpmd/mad/client.hpp"

namespace ibpmd::mad {
namespace {

constexpr Class kEchoClass{0x30};
constexpr std::uint32_t kEchoOui = 0x001405;

Bytes pattern(std::size_t size) {
  Bytes bytes(size);
  for (std::size_t i = 0; i < size; ++i) bytes[i] = static_cast<std::uint8_t>(i % 251);
  return bytes;
}

Client open_client(const UmadConfig& config) {
  Result<Client> client = Client::open(config);
  if (!client) throw std::runtime_error{client.error().message};
  return std::move(*client);
}

[[noreturn]] void serve() {
  Client server = open_client({.services = {{kEchoClass, 1, kEchoOui}}});
  server.engine().serve(kEchoClass, [](const Request& request) {
    constexpr std::uint16_t kInvalidValue = 0x1c;
    if (request.payload != pattern(request.modifier >> 16)) return Answer{kInvalidValue, {}};
    return Answer{0, pattern(request.modifier & 0xffff)};
  });
  fmt::print("serving\n");
  std::fflush(stdout);
  for (;;) server.poll(Duration::max());
}

// One MAD, two, and more than a window, each way. No retry can hide a lost answer.
void ask(Lid server) {
  Client client = open_client({});
  for (const std::uint32_t asked : {216, 300, 60000}) {
    for (const std::uint32_t wanted : {216, 300, 60000}) {
      const Reply<Response> echo = client.call({.to = client.address_of(server),
                                                .mgmt_class = kEchoClass,
                                                .method = Method::kSet,
                                                .modifier = asked << 16 | wanted,
                                                .oui = kEchoOui,
                                                .payload = pattern(asked)},
                                               {.timeout = std::chrono::seconds{30}, .retries = 0});
      if (!echo) throw std::runtime_error{echo.error().message};
      if (echo->payload == pattern(wanted)) fmt::print("{} for {}\n", asked, wanted);
    }
  }
}

}  // namespace
}  // namespace ibpmd::mad

int main(int argc, char** argv) {
  try {
    const std::string_view what = argc > 1 ? argv[1] : "";
    if (what == "serve") ibpmd::mad::serve();
    if (what != "ask" || argc != 3) throw std::runtime_error{"usage: serve | ask SERVER_LID"};
    ibpmd::mad::ask(ibpmd::Lid{static_cast<std::uint16_t>(std::stoi(argv[2]))});
    return 0;
  } catch (const std::exception& error) {
    fmt::print(stderr, "mad-echo: {}\n", error.what());
    return 1;
  }
}
