// The service's half of translation: frames that the fast path cannot send, and ARP and ND from
// the fabric.
#pragma once

#include <set>

#include "ibpmd/ipoib/control/claims.hpp"
#include "ibpmd/ipoib/wire/nd.hpp"

namespace ibpmd::ipoib {

class Translator {
 public:
  static constexpr std::size_t kMaxSnooped = 2048;

  Translator(Context& context, Groups& groups, Neighbours& neighbours, Claims& claims)
      : context_{context}, groups_{groups}, neighbours_{neighbours}, claims_{claims} {}

  void from_application(ByteView frame);
  void find_route(const Waiter& waiter, const std::uint8_t* head, std::uint32_t length);
  void from_fabric(ByteView datagram, Arrival arrival);
  void solicit(const Neighbours::Solicitation& solicitation);

 private:
  struct Header {
    Mac destination;
    Mac source;
  };

  // from_application.cpp
  [[nodiscard]] std::optional<Drop> send_frame(ByteView frame);
  [[nodiscard]] std::optional<Drop> send_arp(Header header, ByteView payload);
  [[nodiscard]] std::optional<Drop> send_nd(Header header, const IpPacket& packet);
  [[nodiscard]] std::optional<Drop> send_ip(Header header, const IpPacket& packet,
                                            const std::optional<Waiter>& waiter = {});
  [[nodiscard]] std::optional<Drop> send_to(Neighbour* named, const IpAddress& next_hop,
                                            const Datagram& datagram);
  // The neighbour that a MAC names. Else null, with `next_hop` changed if the MAC says who it is.
  [[nodiscard]] Neighbour* look_up(Mac mac, IpAddress& next_hop);
  [[nodiscard]] bool is_made_up(Mac mac, const IpAddress& sender) const;
  void note_answer(const Neighbour* asker, Family family, Mac answerer);
  void snoop(const IpAddress& group, Mac station, bool listening);

  // from_fabric.cpp
  void on_arp(ByteView payload, Lid slid);
  void on_nd(const NdMessage& message, Lid slid);
  void note_announcement(const IpAddress& address, const std::optional<LinkAddress>& from);
  [[nodiscard]] bool is_peer(const LinkAddress& address) const;
  [[nodiscard]] bool is_answered(const IpAddress& address) const;

  Context& context_;
  Groups& groups_;
  Neighbours& neighbours_;
  Claims& claims_;
  std::set<std::pair<IpAddress, Mac>> snooped_;  // A group, and a station that listens to it.
};

}  // namespace ibpmd::ipoib
