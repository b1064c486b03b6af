#include <random>

#include "attribute_checks.hpp"
#include "fixture.hpp"
#include "libibmad_fields.hpp"
#include "two_engines.hpp"

namespace ibpmd::mad::test {
namespace {

Bytes random_bytes(unsigned seed, std::size_t size) {
  std::mt19937 random{seed};
  Bytes bytes(size);
  for (std::uint8_t& byte : bytes) byte = static_cast<std::uint8_t>(random());
  return bytes;
}

TEST(Properties, AnyBytesDecodeSafelyAndPrintAsPlainText) {
  for (unsigned seed = 0; seed < 520; ++seed) {
    ASSERT_NO_THROW(check_all_attributes(random_bytes(seed, seed / 2))) << "seed " << seed;
  }
}

// On a subnet most fields are zero, and two of them could change places unseen.
template <class Attribute>
void expect_as_libibmad(unsigned seed) {
  Bytes bytes = random_bytes(seed, kMadSize);
  const std::vector<Field> ours = describe(*decode<Attribute>(bytes));
  const TheirFields theirs = their_fields<Attribute>();
  ASSERT_EQ(ours.size(), theirs.size());
  for (std::size_t i = 0; i < ours.size(); ++i) {
    if (theirs[i] == IB_NO_FIELD) continue;
    std::array<std::uint64_t, 8> value{};
    mad_decode_field(bytes.data(), theirs[i], value.data());
    // libibmad reads the neighbouring counter for this one. OpenSM's header has it at byte 20.
    if (theirs[i] == IB_PC_QP1_DROP_F) value[0] = load_be<std::uint16_t>(&bytes[20]);
    if (ours[i].number) {
      EXPECT_EQ(*ours[i].number, value[0]) << ours[i].name;
    } else if (ours[i].name.ends_with("gid")) {
      EXPECT_EQ(ours[i].text, to_string(load<Gid>(value.data()))) << ours[i].name;
    }
  }
}

TEST(Properties, RandomBytesDecodeAsInLibibmad) {
  for (unsigned seed = 0; seed < 32; ++seed) {
    for (const auto check :
         {expect_as_libibmad<NodeInfo>, expect_as_libibmad<SwitchInfo>,
          expect_as_libibmad<PortInfo>, expect_as_libibmad<SmInfo>,
          expect_as_libibmad<ClassPortInfo>, expect_as_libibmad<ServiceRecord>,
          expect_as_libibmad<PortCounters>, expect_as_libibmad<PortCountersExtended>}) {
      check(seed);
    }
  }
}

TEST(Properties, LossRepeatsAndReorderingChangeNoMessageAndEachRequestEndsOnce) {
  unsigned long_answers = 0;
  for (unsigned seed = 0; seed < 150; ++seed) {
    ASSERT_NO_THROW(long_answers += TwoEngines(random_bytes(seed, 2000), false).run()) << seed;
  }
  EXPECT_GT(long_answers, 500U) << "the scripts must reach the end of many transfers";
}

TEST(Properties, CorruptMadsHangNothingAndEachRequestEndsOnce) {
  for (unsigned seed = 1000; seed < 1150; ++seed) {
    ASSERT_NO_THROW(TwoEngines(random_bytes(seed, 2000), true).run()) << "seed " << seed;
  }
}

TEST(Properties, LongMessagesCrossBothWaysWithAFifthOfAllMadsLost) {
  for (unsigned seed = 0; seed < 20; ++seed) {
    std::mt19937 random{seed};
    std::array<Engine, 2> engines{Engine{1}, Engine{2}};
    std::array<FakeTransport, 2> wires;
    engines[1].serve(Class{0x40}, [](const Request& request) {
      return Answer{0, request.payload};
    });
    std::optional<Reply<Response>> echo;
    const Bytes message = pattern(217 + random() % 80000);
    engines[0].submit(
        {.to = Address{Lid{5}}, .mgmt_class = Class{0x40}, .oui = 1, .payload = message},
        [&echo](Reply<Response> reply) { echo = std::move(reply); });
    for (Instant now; !echo; now += 10ms) {
      for (const int side : {0, 1}) {
        engines.at(side).poll(now, wires.at(side));
        for (const Datagram& mad : std::exchange(wires.at(side).sent, {})) {
          if (random() % 5 != 0) wires.at(1 - side).incoming.push_back(mad);
        }
      }
    }
    ASSERT_TRUE(*echo) << "seed " << seed << ": " << echo->error().message;
    EXPECT_EQ((*echo)->payload, message) << "seed " << seed;
  }
}

}  // namespace
}  // namespace ibpmd::mad::test
