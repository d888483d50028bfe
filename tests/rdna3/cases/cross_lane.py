"""Moves between lanes, and dual issue."""

from tests.rdna3.cases.values import LANES, NUMBERED, WAIT

ALL_ROWS = "row_mask:0xf bank_mask:0xf"


def dpp(control, pick, **given):
    """A move of the lane numbers plus 100 over 7s. `pick` gives the source lane, or None to keep the 7."""
    moved = [7 if pick(lane) is None else 100 + pick(lane) for lane in LANES]
    return f"v_mov_b32_dpp v1, v2 {control}", {"v1": 7, "v2": NUMBERED} | given, {"v1": moved}


CROSS_LANE = [
    dpp(f"quad_perm:[3,0,0,1] {ALL_ROWS}", lambda lane: lane // 4 * 4 + (3, 0, 0, 1)[lane % 4]),
    dpp(f"row_shr:3 {ALL_ROWS}", lambda lane: lane - 3 if lane % 16 >= 3 else None),
    dpp(f"row_shl:3 {ALL_ROWS}", lambda lane: lane + 3 if lane % 16 < 13 else None),
    dpp(f"row_shr:1 {ALL_ROWS} bound_ctrl:1", lambda lane: lane - 1 if lane % 16 else -100),
    dpp(f"row_ror:1 {ALL_ROWS}", lambda lane: lane - 1 if lane % 16 else lane + 15),
    dpp(f"row_mirror {ALL_ROWS}", lambda lane: lane // 16 * 16 + 15 - lane % 16),
    dpp(f"row_half_mirror {ALL_ROWS}", lambda lane: lane // 8 * 8 + 7 - lane % 8),
    dpp("row_share:5 row_mask:0x2 bank_mask:0x4", lambda lane: 21 if 24 <= lane < 28 else None),
    dpp(f"row_xmask:1 {ALL_ROWS}", lambda lane: lane ^ 1 if lane < 2 else None, exec_lo=0b111),
    dpp(f"row_xmask:1 {ALL_ROWS} fi:1", lambda lane: lane ^ 1 if lane < 3 else None, exec_lo=0b111),
    dpp("dpp8:[7,6,5,4,3,2,1,0]", lambda lane: lane ^ 7),
    (
        f"v_sub_nc_u32_dpp v1, v2, v2 row_xmask:8 {ALL_ROWS}",
        {"v2": NUMBERED},
        {"v1": ([8] * 8 + [-8] * 8) * 2},
    ),
    (
        "v_permlanex16_b32 v1, v2, s4, s5",
        {"v2": NUMBERED, "s4": 0x89ABCDEF, "s5": 0x01234567},
        {"v1": NUMBERED[::-1]},
    ),
    ("v_permlane16_b32 v1, v2, 0, 0", {"v2": NUMBERED}, {"v1": [100] * 16 + [116] * 16}),
    # The source lane is inactive: keep the old value, fetch it anyway (FI), or read zero (BOUND_CTRL).
    *(
        (
            f"v_permlanex16_b32 v1, v2, 0, 0 {controls}",
            {"v1": 7, "v2": NUMBERED, "exec_lo": 1},
            {"v1": [first] + [7] * 31},
        )
        for controls, first in [("", 7), ("op_sel:[1,0]", 116), ("op_sel:[0,1]", 0)]
    ),
    ("v_readfirstlane_b32 s4, v2", {"v2": NUMBERED, "exec_lo": 0x30}, {"s4": 104}),
    ("v_readlane_b32 s4, v2, 35", {"v2": NUMBERED, "exec_lo": 0}, {"s4": 103}),
    ("v_writelane_b32 v1, 9, 1", {"v1": 0, "exec_lo": 0}, {"v1": [0, 9] + [0] * 30}),
    ("s_mov_b32 m0, 2; v_movrels_b32 v1, v2", {"v4": 6}, {"v1": 6}),
    (
        f"ds_bpermute_b32 v1, v2, v3 offset:4; {WAIT}",
        {"v1": 7, "v2": [4 * (lane + 32) for lane in LANES], "v3": NUMBERED, "exec_lo": 0b111},
        {"v1": [101, 102, 0] + [7] * 29},
    ),
    (f"ds_permute_b32 v1, v2, v3; {WAIT}", {"v2": 8, "v3": NUMBERED}, {"v1": [0, 0, 131] + [0] * 29}),
    (f"ds_swizzle_b32 v1, v2 offset:0x401f; {WAIT}", {"v2": NUMBERED}, {"v1": NUMBERED[16:] + NUMBERED[:16]}),
    (
        f"ds_swizzle_b32 v1, v2 offset:0x801b; {WAIT}",
        {"v2": NUMBERED},
        {"v1": [100 + (i ^ 3) for i in LANES]},
    ),
    ("v_dual_mov_b32 v1, v2 :: v_dual_mov_b32 v2, v1", {"v1": 1, "v2": 2}, {"v1": 2, "v2": 1}),
    (
        "v_dual_fmac_f32 v1, v2, v3 :: v_dual_cndmask_b32 v2, v1, v4",
        {"v1": 1.0, "v2": 2.0, "v3": 3.0, "v4": 4.0, "vcc_lo": 1},
        {"v1": 7.0, "v2": [4.0] + [1.0] * 31},
    ),
]
