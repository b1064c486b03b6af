"""Splits captured packets into fields that cover every byte, the reserved ones too.

It is also cheap enough to poll a running capture with, which tshark is not.
"""

import struct
from collections import namedtuple
from ipaddress import ip_address

Packet = namedtuple("Packet", "time fields")

# Names and sizes in bytes.
LRH = "VL:1 SL-LNH:1 DLID:2 PktLen:2 SLID:2"
GRH = "GRH.Flow:4 GRH.PayLen:2 GRH.NxtHdr:1 GRH.HopLmt:1 GRH.SGID:16 GRH.DGID:16"
TRANSPORT = "OpCode:1 SE-Pad:1 BTH.P_Key:2 DestQP:4 PSN:4 DETH.Q_Key:4 SrcQP:4"
LINK_ADDRESS = "Flags:1 QPN:3 GID:16"
ARP = f"Type:4 HTYPE:2 PTYPE:2 HLEN:1 PLEN:1 OPER:2 {LINK_ADDRESS} SPA:4 THA:20 TPA:4"
ND = ("Type:4 IP.Flow:4 IP.Length:2 IP.Next:1 IP.Hops:1 IP.Source:16 IP.Destination:16 ND.Type:1 "
      f"ND.Code:1 Checksum:2 ND.Flags:4 Target:16 Option:2 Option.Padding:2 {LINK_ADDRESS}")
SA = ("BaseVersion:1 Class:1 ClassVersion:1 Method:1 Status:4 TID:8 Attribute:4 Modifier:4 "
      "RMPP:12 SM_Key:8 AttributeOffset:4 ComponentMask:8")
JOIN = (f"{SA} MGID:16 PortGID:16 Q_Key:4 MLID:2 MTU:1 TClass:1 P_Key:2 Rate:1 PacketLifeTime:1 "
        "SL-Flow-Hops:4 Scope-JoinState:1 Rest:151")
PATH = (f"{SA} ServiceID:8 DGID:16 SGID:16 PR.DLID:2 PR.SLID:2 Flow-Hops:4 TClass:1 "
        "Reversible-NumbPath:1 P_Key:2 QoS-SL:2 MTU:1 Rate:1 PacketLifeTime:1 Rest:143")


def packed(address):
    return ip_address(address).packed.hex()


def _records(path):
    """Times and packets, without their CRCs. A capture is pcap, with an ERF header on each."""
    data, offset = path.read_bytes(), 24
    while offset + 16 <= len(data):
        seconds, microseconds, size = struct.unpack_from("<III", data, offset)
        packet = data[offset + 32 : offset + 16 + size - 6]
        offset += 16 + size
        if offset <= len(data):
            yield seconds + microseconds / 1e6, packet


def _dissect(packet, payload_layout):
    layout = f"{LRH} {GRH if packet[1] & 1 else ''} {TRANSPORT} {payload_layout}"
    fields, offset = {}, 0
    for name, size in (field.split(":") for field in layout.split()):
        fields[name] = packet[offset : offset + int(size)].hex()
        offset += int(size)
    return fields if offset == len(packet) else {}


def find(path, layout, wanted):
    """The Packets of the layout's length that have the wanted fields. Values are hexadecimal."""
    packets = (Packet(time, _dissect(packet, layout)) for time, packet in _records(path))
    return [packet for packet in packets if wanted.items() <= packet.fields.items()]
