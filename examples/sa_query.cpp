// Lists the subnet's nodes and the path to each, with the MAD library alone: no DPDK.
//
//   c++ -std=c++20 sa_query.cpp $(pkg-config --cflags --libs ibpmd-mad) -o sa_query
//   ./sa_query [DEVICE]
#include <cstdio>
#include <ibpmd/ib/text.hpp>
#include <ibpmd/mad/client.hpp>
#include <ibpmd/mad/sa.hpp>

using namespace ibpmd;

static int fail(const std::string& message) {
  std::fprintf(stderr, "sa_query: %s\n", message.c_str());
  return 1;
}

int main(int argc, char** argv) {
  if (argc > 2) return fail("usage: sa_query [DEVICE]");
  auto client = mad::Client::open({.device = argc > 1 ? argv[1] : ""});
  if (!client) return fail(client.error().message);

  // One query, and wait for it.
  const auto nodes = client->call(mad::sa::table<mad::NodeRecord>());
  if (!nodes) return fail(nodes.error().message);

  // Many at once. The engine paces them, and runs each callback exactly once.
  const Gid from = client->port().gid;
  for (const mad::NodeRecord& node : *nodes) {
    const Gid to = Gid::from(from.prefix(), node.info.port_guid);
    client->engine().submit(mad::sa::path(from, to, kDefaultPKey), [&node, to](const auto& path) {
      // A node chooses its own name; describe() makes it safe for a terminal.
      const std::string name = mad::describe(mad::NodeDescription{node.description})[0].text;
      std::printf("%-28s %-24s ", to_string(to).c_str(), name.c_str());
      if (path) {
        std::printf("LID %u, SL %u, MTU %u\n", raw(path->dlid), path->sl, bytes_in(path->mtu));
      } else {
        std::printf("%s\n", path.error().message.c_str());
      }
    });
  }
  client->run();
}
