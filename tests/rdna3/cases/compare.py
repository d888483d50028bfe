"""Comparisons."""

from math import inf, nan

from tests.rdna3.cases.values import (
    LANES,
    NUMBERED,
    ONES,
    QUIET_NAN,
    SIGNALLING_NAN,
)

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

# When each predicate holds: for less, equal, greater, unordered.
INTEGER_PREDICATES = {"lt": "<", "le": "<=", "eq": "=", "ge": ">=", "gt": ">", "ne": "<>"}
FLOAT_PREDICATES = {"lt": "<", "le": "<=", "eq": "=", "ge": ">=", "gt": ">", "lg": "<>", "o": "<=>", "u": "?"}
FLOAT_PREDICATES |= {"nlt": "=>?", "nle": ">?", "neq": "<>?", "nge": "<?", "ngt": "<=?", "nlg": "=?"}


def comparisons(kind, predicates, registers, less, greater, unordered=None):
    """Four lanes in each relation, for every predicate, into a mask and into EXEC."""
    left = [less, less, greater, greater if unordered is None else unordered] * 8
    right = [greater, less, less, less] * 8
    relations = "<=>" + (">" if unordered is None else "?")
    given = {"v1": left, "v2": left, "v3": right, "v4": right}  # A 64-bit value has the word twice.
    for name, holds in predicates.items():
        mask = sum(1 << lane for lane in LANES if relations[lane % 4] in holds)
        yield f"v_cmp_{name}_{kind} s4, {registers}", given, {"s4": mask}
        yield f"v_cmpx_{name}_{kind} {registers}", given, {"exec_lo": mask}


def scalar_comparisons(kind, predicates, less, greater):
    """Shifts SCC into s4 for each of less, equal and greater."""
    for name, holds in predicates.items():
        opcode = f"s_cmp_{'lg' if name == 'ne' else name}_{kind}"
        steps = [f"{opcode} {pair}; s_addc_u32 s4, s4, s4" for pair in ("s5, s6", "s5, s5", "s6, s5")]
        bits = sum(weight for relation, weight in zip("<=>", (4, 2, 1), strict=True) if relation in holds)
        yield ";".join(steps), {"s4": 0, "s5": less, "s6": greater}, {"s4": bits}


COMPARE += [
    *comparisons("i32", INTEGER_PREDICATES, "v1, v3", -1, 1),
    *comparisons("u32", INTEGER_PREDICATES, "v1, v3", 1, -1),
    *comparisons("i64", INTEGER_PREDICATES, "v[1:2], v[3:4]", -1, 1),
    *comparisons("u64", INTEGER_PREDICATES, "v[1:2], v[3:4]", 1, -1),
    *comparisons("u16", INTEGER_PREDICATES, "v1.l, v3.l", 0x70001, 0xFFFF),
    *comparisons("f32", FLOAT_PREDICATES, "v1, v3", -2.0, -1.0, nan),
    *scalar_comparisons("i32", INTEGER_PREDICATES, -1, 1),
    *scalar_comparisons("u32", INTEGER_PREDICATES, 1, -1),
]

SCALAR_FLOAT_COMPARE = list(scalar_comparisons("f32", FLOAT_PREDICATES, -2.0, -1.0))
