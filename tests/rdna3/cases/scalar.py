"""Scalar arithmetic and branches."""

from math import nan

from tests.rdna3.cases.values import ONES, halves


def scalar(opcode, *sources, gives, scc=None):
    """`opcode s4, s5, ...`. SCC starts as the opposite of `scc`, or as 1 where it must not change."""
    given = {f"s{5 + i}": value for i, value in enumerate(sources)}
    after = 1 if scc is None else scc
    return f"{opcode} s4, {', '.join(given)}", given | {"scc": 1 - (scc or 0)}, {"s4": gives, "scc": after}


SCALAR = [
    scalar("s_and_b32", 0b1100, 0b0011, gives=0, scc=0),
    scalar("s_or_b32", 0b1100, 0b1010, gives=0b1110, scc=1),
    scalar("s_xor_b32", 0b1100, 0b1010, gives=0b0110, scc=1),
    scalar("s_nor_b32", 0b1100, 0b1010, gives=~0b1110, scc=1),
    scalar("s_not_b32", ONES, gives=0, scc=0),
    scalar("s_lshl_b32", 2, 63, gives=0, scc=0),
    scalar("s_lshr_b32", ONES, 60, gives=15, scc=1),
    scalar("s_lshl3_add_u32", 2, 1, gives=17, scc=0),
    scalar("s_mul_i32", -3, 5, gives=-15),
    scalar("s_mul_hi_u32", ONES, 2, gives=1),
    scalar("s_max_i32", 1, -1, gives=1, scc=1),
    scalar("s_min_u32", -1, 1, gives=1, scc=0),
    ("s_lshl_b64 s[4:5], s[6:7], 33", {"s6": 1, "s7": 0}, {"s4": 0, "s5": 2, "scc": 1}),
    ("s_cmp_eq_u64 s[4:5], 0", {"s4": 0, "s5": 1, "scc": 1}, {"scc": 0}),
    ("s_cmpk_eq_i32 s4, 0xffff", {"s4": -1}, {"scc": 1}),
    ("s_bitcmp1_b32 s4, 34", {"s4": 4}, {"scc": 1}),
    ("s_or_saveexec_b32 s4, s5", {"s5": 4, "exec_lo": 1}, {"s4": 1, "exec_lo": 5, "scc": 1}),
    ("s_cbranch_execz 1; s_mov_b32 s4, 1; s_cbranch_execnz 1; s_mov_b32 s5, 2", {"exec_lo": 0}, {"s5": 2}),
    ("s_cbranch_vccz 1; s_mov_b32 s4, 1; s_cbranch_scc0 1; s_mov_b32 s5, 2", {"vcc_lo": 0}, {}),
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
    scalar("s_add_f32", 1.0, 4.0, gives=5.0),
    scalar("s_mul_f32", -2.0, 4.0, gives=-8.0),
    scalar("s_cvt_f32_u32", ONES, gives=2.0**32),
    scalar("s_sub_f32", 1.0, 4.0, gives=-3.0),
    scalar("s_cvt_u32_f32", -1.0, gives=0),
    scalar("s_cvt_f16_f32", 1.0, gives=0x3C00),
    scalar("s_cvt_hi_f32_f16", halves(1, 2), gives=2.0),
    ("s_fmac_f32 s4, s5, 4.0", {"s4": 1.0, "s5": 2.0}, {"s4": 9.0}),
    ("s_fmamk_f32 s4, s5, 0x41200000, s6", {"s5": 2.0, "s6": 3.0}, {"s4": 23.0}),
    ("s_cmp_nge_f32 s4, 0", {"s4": nan}, {"scc": 1}),
]
