// Turns arbitrary bytes into traffic and mishaps. Seeded tests and the fuzzers both play these.
#pragma once

#include "fake_subnet.hpp"

namespace ibpmd::ipoib::test {

// One packet of any kind, valid or damaged, in both directions of a host that is up.
void play_packet(ByteView input);

// A series of events among two of our hosts and two Linux peers. Ends the program unless every
// frame is accounted for afterwards, and the subnet works again once it is left in peace.
void play_events(ByteView input);

}  // namespace ibpmd::ipoib::test
