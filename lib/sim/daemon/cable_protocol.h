// What crosses the cable between a simulated port and the Linux guest's adapter, which includes
// this file too. On the stream each message follows its length: two bytes, big-endian. A message is
// a packet, from LRH to ICRC, or a cable_port_report.
#pragma once

#include <linux/types.h>

// The guest numbers its queue pairs from here, above those of the port's other users.
#define CABLE_FIRST_QPN 0xf00248
#define CABLE_PKEYS 128

// No packet starts like this: the low bits are the link's version, which is 0.
#define CABLE_PORT_REPORT 0xff

// Sent to the guest first of all, and again whenever the port may have changed.
struct cable_port_report {
  __u8 kind;   // CABLE_PORT_REPORT
  __u8 state;  // As in PortInfo, like mtu.
  __u8 mtu;
  __u8 sm_sl;
  __be16 lid;
  __be16 sm_lid;
  __be64 gid_prefix;
  __be64 guid;
  __be64 reregistrations;  // How often the subnet manager has asked for client reregistration.
  __be16 pkeys[CABLE_PKEYS];
};
