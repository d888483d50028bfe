"""Instructions, their inputs, and the results that AMD's RDNA3 pseudocode gives for them.

A row is (assembly, registers before, registers that change). An int is a register's bits, a float is an f32,
and a list holds a value for each lane. No expected value here came from the interpreter.
"""

import struct
from math import inf, nan

LANES = range(32)
ONES = 0xFFFFFFFF
QUIET_NAN, SIGNALLING_NAN = 0x7FC00000, 0x7F800001


def halves(low, high):
    return struct.unpack("<I", struct.pack("<2e", low, high))[0]


def brain_halves(low, high):
    return int.from_bytes(struct.pack("<f", low)[2:] + struct.pack("<f", high)[2:], "little")


def vector(opcode, *sources, gives, modifiers=""):
    """`opcode v1, v2, ...` with the sources in v2 onwards."""
    given = {f"v{2 + i}": value for i, value in enumerate(sources)}
    return f"{opcode} v1, {', '.join(given)} {modifiers}".strip(), given, {"v1": gives}


def scalar(opcode, *sources, gives, scc=None):
    """`opcode s4, s5, ...`. SCC starts as the opposite of `scc`, or as 1 where it must not change."""
    given = {f"s{5 + i}": value for i, value in enumerate(sources)}
    after = 1 if scc is None else scc
    return f"{opcode} s4, {', '.join(given)}", given | {"scc": 1 - (scc or 0)}, {"s4": gives, "scc": after}


def dpp(control, pick, **given):
    """A move of the lane numbers plus 100 over 7s. `pick` gives the source lane, or None to keep the 7."""
    moved = [7 if pick(lane) is None else 100 + pick(lane) for lane in LANES]
    return f"v_mov_b32_dpp v1, v2 {control}", {"v1": 7, "v2": NUMBERED} | given, {"v1": moved}


NUMBERED = [100 + lane for lane in LANES]
ALL_ROWS = "row_mask:0xf bank_mask:0xf"

INTEGER = [
    vector("v_add_nc_u32", ONES, 2, gives=1),
    vector("v_add_nc_u32", ONES, 2, gives=ONES, modifiers="clamp"),
    vector("v_sub_nc_u32", 1, 2, gives=0, modifiers="clamp"),
    vector("v_add_nc_i32", 0x7FFFFFFF, 1, gives=0x7FFFFFFF, modifiers="clamp"),
    vector("v_subrev_nc_u32", 3, 10, gives=7),
    vector("v_xad_u32", 0b1100, 0b1010, 1, gives=7),
    vector("v_sad_u32", 3, 10, 1, gives=8),
    vector("v_lshl_add_u32", 3, 33, 1, gives=7),
    vector("v_add_lshl_u32", 3, 4, 2, gives=28),
    vector("v_mul_hi_u32", ONES, ONES, gives=0xFFFFFFFE),
    vector("v_mul_hi_i32", -2, 3, gives=-1),
    vector("v_mul_u32_u24", 0xFF000002, 0xFFFFFF, gives=0x1FFFFFE),
    vector("v_mul_i32_i24", 0x00FFFFFF, 5, gives=-5),
    vector("v_mul_hi_u32_u24", 0xFFFFFF, 0xFFFFFF, gives=0xFFFF),
    vector("v_mad_i32_i24", 0x800000, 2, 1, gives=-(2**24) + 1),
    vector("v_lshlrev_b32", 36, 1, gives=16),
    vector("v_ashrrev_i32", 4, -32, gives=-2),
    vector("v_bfe_u32", 0xABCD1234, 12, 8, gives=0xD1),
    vector("v_bfe_u32", ONES, 4, 32, gives=0),
    vector("v_bfe_i32", 0xABCD1234, 12, 8, gives=0xD1 - 256),
    vector("v_bfe_i32", 0x80000000, 28, 8, gives=-8),
    vector("v_bfi_b32", 0xFF00, 0x1234, 0xABCD, gives=0x12CD),
    vector("v_bfm_b32", 3, 4, gives=0x70),
    vector("v_bfrev_b32", 6, gives=0x60000000),
    vector("v_alignbit_b32", 0x11223344, 0x55667788, 36, gives=0x45566778),
    vector("v_alignbyte_b32", 0x11223344, 0x55667788, 7, gives=0x22334455),
    vector("v_perm_b32", 0x11223344, 0x55667788, 0x07040300, gives=0x11445588),
    vector("v_perm_b32", 0x80000000, 0x00008000, 0x0B0A0908, gives=0xFF0000FF),
    vector("v_perm_b32", 1, 1, 0x800E0D0C, gives=0xFFFFFF00),
    vector("v_clz_i32_u32", [0, 1] * 16, gives=[-1, 31] * 16),
    vector("v_ctz_i32_b32", [0, 8] * 16, gives=[-1, 3] * 16),
    vector("v_cls_i32", [0, -1, 0x40000000, 0xFFFF0000] * 8, gives=[-1, -1, 1, 16] * 8),
    vector("v_bcnt_u32_b32", 0xF0F, 2, gives=10),
    vector("v_mbcnt_lo_u32_b32", 0x55555555, 1, gives=[1 + (lane + 1) // 2 for lane in LANES]),
    vector("v_med3_i32", -5, 9, 2, gives=2),
    vector("v_min3_u32", -5, 9, 12, gives=9),
    vector("v_minmax_i32", 5, 9, 7, gives=7),
    vector("v_maxmin_i32", 5, 9, 11, gives=9),
    vector("v_cvt_pk_i16_i32", -70000, 70000, gives=0x7FFF8000),
    vector("v_dot4_u32_u8", 0x01FF0203, 0x04050607, 1, gives=4 + 255 * 5 + 12 + 21 + 1),
    vector("v_dot4_i32_iu8", 0xFF, 0xFE, 0, gives=-254, modifiers="neg_lo:[1,0,0]"),
    vector("v_dot4_i32_iu8", 0xFF, 0xFE, 0, gives=-510, modifiers="neg_lo:[0,1,0]"),
    vector("v_dot8_i32_iu4", 0x8000000F, 0x70000002, 3, gives=-56 - 2 + 3, modifiers="neg_lo:[1,1,0]"),
    ("v_add_co_u32 v1, s4, v2, v3", {"v2": [ONES, 1] * 16, "v3": 1}, {"v1": [0, 2] * 16, "s4": 0x55555555}),
    (
        "v_add_co_ci_u32 v1, vcc_lo, v2, v3, vcc_lo",
        {"v2": ONES, "v3": 0, "vcc_lo": 1},
        {"v1": [0] + [ONES] * 31},
    ),
    ("v_sub_co_ci_u32 v1, s4, v2, v3, s5", {"v2": 5, "v3": 5, "s5": 1}, {"v1": [ONES] + [0] * 31, "s4": 1}),
    ("v_mad_u64_u32 v[1:2], s4, v3, v3, v[3:4]", {"v3": ONES, "v4": 1}, {"v1": 0, "v2": 0, "s4": ONES}),
    ("v_mad_i64_i32 v[1:2], null, v3, 3, -1", {"v3": -2}, {"v1": -7, "v2": -1}),
    ("v_lshlrev_b64 v[1:2], 68, v[2:3]", {"v2": 0xF0000001, "v3": 1}, {"v1": 0x10, "v2": 0x1F}),
    ("v_ashrrev_i64 v[1:2], 32, s[4:5]", {"s4": 0, "s5": -3}, {"v1": -3, "v2": -1}),
    ("v_cndmask_b32 v1, -v2, |v3|, s4", {"v2": 1.0, "v3": -2.0, "s4": 1}, {"v1": [2.0] + [-1.0] * 31}),
    ("v_mov_b32 v1, 5", {"v1": 9, "exec_lo": 0b10}, {"v1": [9, 5] + [9] * 30}),
    ("v_mov_b32 v1, 0.15915494", {}, {"v1": 0x3E22F983}),
]

FLOAT = [
    ("v_add_f32 v1, -|v2|, 0.5", {"v2": -2.0}, {"v1": -1.5}),
    ("v_add_f32 v1, 1, v2", {"v2": 2}, {"v1": 3}),  # An integer constant is bits, and subnormals are kept.
    vector("v_mul_f32", [3.0, -1.0, 0.25, nan] * 8, 1.0, gives=[1.0, 0.0, 0.25, 0.0] * 8, modifiers="clamp"),
    vector("v_subrev_f32", 1.0, 4.0, gives=3.0),
    vector("v_fma_f32", 1 + 2**-23, 1 - 2**-23, -1.0, gives=-(2.0**-46)),
    ("v_fmac_f32 v1, v2, v3", {"v1": 1.0, "v2": 2.0, "v3": 3.0}, {"v1": 7.0}),
    ("v_fmamk_f32 v1, v2, 0x41200000, v3", {"v2": 2.0, "v3": 3.0}, {"v1": 23.0}),
    ("v_fmaak_f32 v1, v2, v3, 0x41200000", {"v2": 2.0, "v3": 3.0}, {"v1": 16.0}),
    vector("v_mul_dx9_zero_f32", 0.0, inf, gives=0.0),
    vector(
        "v_max_f32",
        [QUIET_NAN, 1.0, -0.0, 0.0] * 8,
        [2.0, QUIET_NAN, 0.0, -0.0] * 8,
        gives=[2.0, 1.0, 0, 0] * 8,
    ),
    vector("v_min_f32", [0.0, SIGNALLING_NAN] * 16, [-0.0, 1.0] * 16, gives=[-0.0, 0x7FC00001] * 16),
    vector("v_med3_f32", [QUIET_NAN, 4.0] * 16, 5.0, 3.0, gives=[3.0, 4.0] * 16),
    vector("v_rndne_f32", [0.5, 1.5, 2.5, -0.5] * 8, gives=[0.0, 2.0, 2.0, -0.0] * 8),
    vector("v_fract_f32", [-1.25, -(2.0**-30)] * 16, gives=[0.75, 0x3F7FFFFF] * 16),
    vector("v_exp_f32", [-inf, 3.0, -127.0, 128.0] * 8, gives=[0.0, 8.0, 0.0, inf] * 8),
    vector("v_log_f32", [0.0, 1, 8.0, inf] * 8, gives=[-inf, -inf, 3.0, inf] * 8),
    vector("v_rcp_f32", [-0.0, 4.0, 2.0**127, 0x007FFFFF] * 8, gives=[-inf, 0.25, 0.0, inf] * 8),
    vector("v_rsq_f32", [4.0, 0.0] * 16, gives=[0.5, inf] * 16),
    vector("v_sqrt_f32", [4.0, -0.0] * 16, gives=[2.0, -0.0] * 16),
    vector("v_ldexp_f32", 1.5, [-149, 200] * 16, gives=[2, inf] * 16),
    vector("v_frexp_mant_f32", [-12.0, inf, 0.0, 1] * 8, gives=[-0.75, inf, 0.0, 0.5] * 8),
    vector("v_frexp_exp_i32_f32", [-12.0, inf, 0.0, 1] * 8, gives=[4, 0, 0, -148] * 8),
    vector("v_cvt_i32_f32", [nan, 3e9, -3e9, -1.9] * 8, gives=[0, 2**31 - 1, -(2**31), -1] * 8),
    vector("v_cvt_u32_f32", [nan, 5e9, -1.0, 3e9] * 8, gives=[0, ONES, 0, 3_000_000_000] * 8),
    vector("v_cvt_f32_ubyte2", 0x01C80304, gives=200.0),
    vector("v_cvt_off_f32_i4", [8, 7] * 16, gives=[-0.5, 0.4375] * 16),
    vector("v_cvt_pk_rtz_f16_f32", 1e6, -2051.9, gives=halves(65504, -2050)),
    vector("v_dot2_f32_f16", halves(2, 3), halves(4, 5), 1.0, gives=24.0),
    vector("v_dot2_f32_f16", halves(2, 3), halves(4, 5), 1.0, gives=-6.0, modifiers="neg_hi:[1,0,0]"),
    vector("v_dot2_f32_bf16", brain_halves(2, -3), brain_halves(4, 5), 1.0, gives=-6.0),
    ("v_dot2acc_f32_f16 v1, v2, v2", {"v1": 1.0, "v2": halves(2, 3)}, {"v1": 14.0}),
]

HALVES = [
    ("v_add_f16 v1.h, v2.l, v2.h", {"v1": 0x1234, "v2": halves(1, 2)}, {"v1": 0x42001234}),
    ("v_mul_f16 v1.l, -v2.h, 4.0", {"v1": 0x12340000, "v2": halves(1, 2)}, {"v1": 0x1234C800}),
    (
        "v_add_f16 v1.l, s4, v2.l op_sel:[1,0,0]",
        {"v1": 0, "s4": halves(9, 2), "v2": halves(1, 0)},
        {"v1": 0x4200},
    ),
    # 2049 + 2^-24 lies just past a tie, which rounding through f32 would lose.
    ("v_fma_f16 v1.l, v2.l, v2.h, v3.l", {"v1": 0, "v2": halves(683, 3), "v3": 1}, {"v1": halves(2050, 0)}),
    ("v_cvt_f16_f32 v1.h, v2", {"v1": 1, "v2": 65520.0}, {"v1": 0x7C000001}),
    ("v_cvt_f32_f16 v1, v2.h", {"v2": 0x00010000}, {"v1": 2.0**-24}),
    ("v_mov_b16 v1.l, v2.h", {"v1": 0xAAAABBBB, "v2": 0x12345678}, {"v1": 0xAAAA1234}),
    ("v_lshrrev_b16 v1.h, 20, v2.l", {"v1": 0, "v2": 0xFFFF8000}, {"v1": 0x08000000}),
    ("v_mad_i32_i16 v1, v2.h, v2.l, 1", {"v2": 0xFFFE0003}, {"v1": -5}),
    ("v_pack_b32_f16 v1, v2.h, -v2.l", {"v2": halves(1, 2)}, {"v1": halves(2, -1)}),
    ("v_swap_b16 v1.l, v2.h", {"v1": 0x11112222, "v2": 0x33334444}, {"v1": 0x11113333, "v2": 0x22224444}),
    vector(
        "v_pk_add_f16",
        halves(1, 2),
        halves(10, 20),
        gives=halves(12, 21),
        modifiers="op_sel:[1,0] op_sel_hi:[0,1]",
    ),
    vector("v_pk_mul_f16", halves(1, 2), halves(3, 4), gives=halves(-3, 8), modifiers="neg_lo:[0,1]"),
    ("v_pk_fma_f16 v1, v2, v2, 2.0 op_sel_hi:[1,1,0]", {"v2": halves(3, 4)}, {"v1": halves(11, 18)}),
    (
        "v_pk_add_f16 v1, v2, 1.0",
        {"v2": halves(3, 4)},
        {"v1": halves(4, 4)},
    ),  # A constant fills the low half.
    vector("v_pk_add_u16", 0x0001FFFF, 0x00010001, gives=0x00020000),
    vector("v_pk_sub_u16", 0x00050001, 0x00010002, gives=0x00040000, modifiers="clamp"),
    vector("v_pk_max_i16", 0xFFFF0001, 0x00028000, gives=0x00020001),
    ("v_pk_lshlrev_b16 v1, 4, v2 op_sel_hi:[0,1]", {"v2": 0x1234F001}, {"v1": 0x23400010}),
    (
        "v_fma_mix_f32 v1, -v2, v3, |v2| op_sel:[1,0,0] op_sel_hi:[1,0,1]",
        {"v2": halves(-1, 2), "v3": 4.0},
        {"v1": -7.0},
    ),
    ("v_fma_mixlo_f16 v1, v2, v2, 1.0", {"v1": 0x12340000, "v2": 2.0}, {"v1": 0x12344500}),
    ("v_fma_mixhi_f16 v1, v2, v2, 1.0 op_sel_hi:[0,0,1]", {"v1": 0x1234, "v2": 2.0}, {"v1": 0x45001234}),
]

SPECIALS = [SIGNALLING_NAN, QUIET_NAN, -inf, -1.0, 0x80000001, -0.0, 0.0, 1, 1.0, inf] + [0.0] * 22
COMPARE = [
    ("v_cmp_lt_i32 vcc_lo, -1, v2", {"v2": [-2, 0] * 16}, {"vcc_lo": 0xAAAAAAAA}),
    ("v_cmp_lt_u32 s4, 1, v2", {"v2": -1, "exec_lo": 0xF0}, {"s4": 0xF0}),
    ("v_cmp_gt_i64 s4, v[2:3], -1", {"v2": 0, "v3": [0, -1] * 16}, {"s4": 0x55555555}),
    ("v_cmp_eq_u16 s4, v2.h, 7", {"v2": 0x00070008}, {"s4": ONES}),
    ("v_cmp_nlt_f32 s4, v2, 0", {"v2": [nan, -1.0] * 16}, {"s4": 0x55555555}),
    ("v_cmp_lg_f32 s4, v2, 0", {"v2": [nan, -1.0] * 16}, {"s4": 0xAAAAAAAA}),
    ("v_cmp_neq_f32 s4, v2, 0", {"v2": [nan, -0.0] * 16}, {"s4": 0x55555555}),
    ("v_cmpx_gt_u32 103, v2", {"v2": NUMBERED, "exec_lo": 0xFE}, {"exec_lo": 0b110}),
    ("v_cmp_class_f32 s4, v2, v3", {"v2": SPECIALS, "v3": [1 << lane for lane in LANES]}, {"s4": 0x3FF}),
    ("v_cmp_class_f32 s4, v2, v3", {"v2": SPECIALS, "v3": [~(1 << lane) for lane in LANES]}, {"s4": ~0x3FF}),
]

SCALAR = [
    scalar("s_add_u32", ONES, 2, gives=1, scc=1),
    scalar("s_add_i32", ONES, 2, gives=1, scc=0),
    scalar("s_sub_i32", -(2**31), 1, gives=2**31 - 1, scc=1),
    scalar("s_sub_u32", 1, 2, gives=-1, scc=1),
    scalar("s_addc_u32", 1, 2, gives=4, scc=0),
    scalar("s_subb_u32", 5, 2, gives=2, scc=0),
    scalar("s_mul_hi_i32", -1, 1, gives=-1),
    scalar("s_lshl2_add_u32", 0x40000001, 1, gives=5, scc=1),
    scalar("s_min_i32", -1, 1, gives=-1, scc=1),
    scalar("s_max_u32", 1, 2, gives=2, scc=0),
    scalar("s_abs_i32", -(2**31), gives=-(2**31), scc=1),
    scalar("s_and_not1_b32", 0b11, 0b11, gives=0, scc=0),
    scalar("s_or_not1_b32", 1, ONES, gives=1, scc=1),
    scalar("s_ashr_i32", -16, 34, gives=-4, scc=1),
    scalar("s_bfe_u32", 0xABCD, 0x80004, gives=0xBC, scc=1),
    scalar("s_bfe_i32", 0xABCD, 0x80004, gives=0xBC - 256, scc=1),
    scalar("s_bcnt1_i32_b32", 0xFF, gives=8, scc=1),
    scalar("s_ctz_i32_b32", 0, gives=-1),
    scalar("s_sext_i32_i8", 0x180, gives=-128),
    scalar("s_cselect_b32", 3, 4, gives=3),
    scalar("s_pack_hl_b32_b16", 0x11112222, 0x33334444, gives=0x44441111),
    ("s_movk_i32 s4, 0x8000", {}, {"s4": -32768}),
    ("s_addk_i32 s4, 0xffff", {"s4": 5, "scc": 1}, {"s4": 4, "scc": 0}),
    ("s_mulk_i32 s4, 0xfffe", {"s4": 5}, {"s4": -10}),
    ("s_cmpk_lt_i32 s4, 0xffff", {"s4": 5, "scc": 1}, {"scc": 0}),
    ("s_cmpk_lt_u32 s4, 0xffff", {"s4": 0x10000, "scc": 1}, {"scc": 0}),
    ("s_cmp_lg_u64 s[4:5], 0", {"s4": 0, "s5": 1}, {"scc": 1}),
    ("s_bitset1_b32 s4, 33", {"s4": 4}, {"s4": 6}),
    ("s_bitcmp0_b32 s4, 1", {"s4": 5}, {"scc": 1}),
    ("s_mov_b64 s[4:5], -2", {}, {"s4": -2, "s5": -1}),
    ("s_mov_b64 s[4:5], 0x80000000", {}, {"s4": 0x80000000, "s5": 0}),
    ("s_bfe_i64 s[4:5], s[6:7], 0x200000", {"s6": -3, "s7": 0}, {"s4": -3, "s5": -1, "scc": 1}),
    (
        "s_and_saveexec_b32 s4, s4",
        {"s4": 0b0110, "exec_lo": 0b0011},
        {"s4": 0b0011, "exec_lo": 0b0010, "scc": 1},
    ),
    (
        "s_and_not1_saveexec_b32 s4, s5",
        {"s5": 0b0110, "exec_lo": 0b0011},
        {"s4": 3, "exec_lo": 0b0100, "scc": 1},
    ),
    ("s_cbranch_scc1 1; s_mov_b32 s4, 1; s_mov_b32 s5, 2", {"scc": 1}, {"s5": 2}),
    ("s_cbranch_vccnz 1; s_mov_b32 s4, 1", {"vcc_lo": 0}, {"s4": 1}),
    (
        "s_getpc_b64 s[8:9]; s_add_u32 s8, s8, 16; s_addc_u32 s9, s9, 0; s_setpc_b64 s[8:9]; s_mov_b32 s4, 1",
        {},
        {},
    ),
]

SCALAR_FLOAT = [  # gfx1151 alone.
    scalar("s_sub_f32", 1.0, 4.0, gives=-3.0),
    scalar("s_cvt_u32_f32", -1.0, gives=0),
    scalar("s_cvt_f16_f32", 1.0, gives=0x3C00),
    scalar("s_cvt_hi_f32_f16", halves(1, 2), gives=2.0),
    ("s_fmac_f32 s4, s5, 4.0", {"s4": 1.0, "s5": 2.0}, {"s4": 9.0}),
    ("s_fmamk_f32 s4, s5, 0x41200000, s6", {"s5": 2.0, "s6": 3.0}, {"s4": 23.0}),
    ("s_cmp_nge_f32 s4, 0", {"s4": nan}, {"scc": 1}),
]

WAIT = "s_waitcnt lgkmcnt(0)"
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


def loaded(opcode, offset, gives):
    """A load from the word 0x8281F0E0, over 0x11112222, from LDS (v2) or scratch."""
    given = {"v1": 0x11112222, "v2": 8, "v3": 0x8281F0E0}
    store, off = ("ds_store_b32", "") if opcode.startswith("ds") else ("scratch_store_b32", ", off")
    return f"{store} v2, v3{off}; {opcode} v1, v2{off} offset:{offset}; s_waitcnt 0", given, {"v1": gives}


MEMORY = [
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

COMMON = INTEGER + FLOAT + HALVES + COMPARE + SCALAR + CROSS_LANE + MEMORY
CASES = {"gfx1100": COMMON, "gfx1151": COMMON + SCALAR_FLOAT}
