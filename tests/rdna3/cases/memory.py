"""Loads, stores and atomics."""

from tests.rdna3.cases.values import LANES, NUMBERED, WAIT


def loaded(opcode, offset, gives):
    """A load from the word 0x8281F0E0, into a register that held 0x11112222."""
    space = opcode.partition("_")[0]
    base = {"ds": "", "scratch": ", off", "global": ", s[0:1]"}[space]
    assembly = f"{space}_store_b32 v2, v3{base}; {opcode} v1, v2{base} offset:{offset}; s_waitcnt 0"
    return assembly, {"v1": 0x11112222, "v2": 8, "v3": 0x8281F0E0}, {"v1": gives}


def round_trip(store, load, **changes):
    """Stores from v1 to v4, which hold 1 to 4, and loads. v9 is address 0, where memory starts as zero."""
    zero = "v_mov_b32 v9, 0; ds_store_b32 v9, v9"
    return f"{zero}; {store}; {load}; s_waitcnt 0", {"v1": 1, "v2": 2, "v3": 3, "v4": 4}, changes


STORE_FOUR = "global_store_b128 v9, v[1:4], s[0:1]"
MEMORY = [
    round_trip(STORE_FOUR, "global_load_b96 v[1:3], v9, s[0:1] offset:4", v1=2, v2=3, v3=4),
    round_trip(STORE_FOUR, "s_load_b128 s[4:7], s[0:1], 4", s4=2, s5=3, s6=4, s7=0),
    round_trip(
        "global_store_b96 v9, v[2:4], s[0:1]", "global_load_b128 v[1:4], v9, s[0:1]", v1=2, v2=3, v3=4, v4=0
    ),
    round_trip(
        "global_store_b64 v9, v[3:4], s[0:1]", "global_load_b64 v[1:2], v9, s[0:1] offset:4", v1=4, v2=0
    ),
    round_trip("global_store_b8 v9, v3, s[0:1] offset:1", "global_load_b32 v1, v9, s[0:1]", v1=0x300),
    round_trip("global_store_b16 v9, v3, s[0:1] offset:2", "global_load_b32 v1, v9, s[0:1]", v1=0x30000),
    round_trip("ds_store_b128 v9, v[1:4]", "ds_load_b64 v[1:2], v9 offset:8", v1=3, v2=4),
    round_trip(
        "ds_store_2addr_b64 v9, v[1:2], v[3:4] offset0:1", "ds_load_b128 v[1:4], v9", v1=3, v2=4, v3=1, v4=2
    ),
    round_trip("ds_add_u32 v9, v3", "ds_load_b32 v1, v9", v1=96),
    loaded("global_load_u16", 2, gives=0x8281),
    loaded("global_load_u8", 3, gives=0x82),
    loaded("global_load_d16_b16", 2, gives=0x11118281),
    loaded("global_load_d16_hi_u8", 1, gives=0x00F02222),
    loaded("ds_load_u8", 1, gives=0xF0),
    loaded("ds_load_i16", 2, gives=0xFFFF8281),
    loaded("ds_load_u16_d16", 2, gives=0x11118281),
    loaded("ds_load_i8_d16_hi", 0, gives=0xFFE02222),
    loaded("scratch_load_i8", 3, gives=0xFFFFFF82),
    loaded("scratch_load_d16_u8", 1, gives=0x111100F0),
    loaded("scratch_load_d16_hi_b16", 0, gives=0xF0E02222),
    (
        f"ds_store_b16_d16_hi v2, v3; ds_store_b16 v2, v3 offset:2; ds_load_b32 v1, v2; {WAIT}",
        {"v2": 0, "v3": 0x11112222},
        {"v1": 0x22221111},
    ),
    (
        f"ds_store_2addr_stride64_b32 v1, v3, v4 offset1:1; ds_load_2addr_b32 v[1:2], v1 offset0:64; {WAIT}",
        {"v1": 4, "v3": 3, "v4": 4},
        {"v1": 4, "v2": 3},
    ),
    (
        f"ds_store_b32 v2, v2; ds_add_rtn_u32 v1, v2, v3; ds_load_b32 v4, v2; {WAIT}",
        {"v2": 0, "v3": 2},
        {"v1": [2 * lane for lane in LANES], "v4": 64},
    ),
    (
        f"ds_store_b32 v2, v2; ds_cmpstore_rtn_b32 v1, v2, v3, v2; {WAIT}",
        {"v2": 4, "v3": NUMBERED},
        {"v1": [4] + [100] * 31},
    ),
    (
        "global_store_b32 v2, v2, s[0:1] offset:-8;"
        "global_atomic_cmpswap_b32 v1, v4, v[3:4], s[0:1] glc; s_waitcnt 0",
        {"v2": 8, "v3": NUMBERED, "v4": 0},
        {"v1": 8},
    ),
]
