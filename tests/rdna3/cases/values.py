"""Values that the cases share."""

import struct

LANES = range(32)
ONES = 0xFFFFFFFF
QUIET_NAN, SIGNALLING_NAN = 0x7FC00000, 0x7F800001
NUMBERED = [100 + lane for lane in LANES]
WAIT = "s_waitcnt lgkmcnt(0)"


def halves(low, high):
    return struct.unpack("<I", struct.pack("<2e", low, high))[0]


def brain_halves(low, high):
    return int.from_bytes(struct.pack("<f", low)[2:] + struct.pack("<f", high)[2:], "little")
