"""Every card gets a kernel that it can launch, and a grid that keeps it busy."""

import ctypes
import itertools
from pathlib import Path

import pytest

from tools import compilers, config, target
from tools.errors import output_of

KIB = 1024
PACKED_K_MAJOR = (1, True)  # linear_plan's format, which is MXFP4, and is_k_major.


def structure(*names):
    return type("Ints", (ctypes.Structure,), {"_fields_": [(name, ctypes.c_int) for name in names]})


Card = structure("is_rdna3", "sm_count", "shared_bytes", "has_wgmma")
Choice = structure("is_built", "needs_wgmma", "is_decode", "threads", "shared_bytes", "splits", "blocks")

CARDS = {
    "thor_11.0": Card(sm_count=20, shared_bytes=227 * KIB),
    "spark_12.1": Card(sm_count=48, shared_bytes=99 * KIB),
    "geforce_12.0": Card(sm_count=170, shared_bytes=99 * KIB),
    "unknown_later": Card(sm_count=500, shared_bytes=99 * KIB),
    "hopper": Card(sm_count=132, shared_bytes=227 * KIB, has_wgmma=True),
    "gfx1100": Card(is_rdna3=True, sm_count=48, shared_bytes=64 * KIB),
    "gfx1103": Card(is_rdna3=True, sm_count=6, shared_bytes=64 * KIB),
    "gfx1152": Card(is_rdna3=True, sm_count=2, shared_bytes=64 * KIB),
    "gfx1151": Card(is_rdna3=True, sm_count=20, shared_bytes=64 * KIB),
}
each_card = pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)


@pytest.fixture(scope="module")
def plans(tmp_path_factory):
    path = tmp_path_factory.mktemp("choosers") / "plans.so"
    flags = ["-std=c++17", "-shared", "-fPIC", f"-I{config.ROOT / 'kernels-src'}", "-o", path]
    compiler = compilers.host_compiler(target.select("cpu"))
    output_of(*compiler.program, *flags, Path(__file__).with_name("plans.cpp"))
    library = ctypes.CDLL(str(path))
    for name in ("attention_forward_plan", "attention_backward_plan", "linear_plan", "w4a4_plan"):
        getattr(library, name).restype = Choice
    return library


def assert_launches(card, choice, case):
    assert choice.is_built, case
    assert card.has_wgmma or not choice.needs_wgmma, case
    assert 0 < choice.shared_bytes <= card.shared_bytes, case
    assert 0 < choice.threads <= 1024 and choice.splits > 0 and choice.blocks > 0, case


@each_card
def test_every_attention_shape_fits(plans, card):
    for case in itertools.product([1, 8], [1, 8, 9, 4096], [0, 1, 262144], range(8, 513, 8), [0, 1]):
        assert_launches(card, plans.attention_forward_plan(card, *case), case)
    for head_size in range(8, 257, 8):
        assert_launches(card, plans.attention_backward_plan(card, 4096, 2, head_size), head_size)


@each_card
def test_every_linear_shape_fits(plans, card):
    routings = [(1, 0), (1, 16), (4, 32), (8, 128)]
    sizes = [(33, 32), (5760, 2880), (4096, 3584), (14336, 4096), (4096, 28672)]
    layouts = itertools.product(range(3), [False, True])
    for layout, tokens, routing, size in itertools.product(layouts, [1, 8, 9, 64, 4096], routings, sizes):
        case = (*layout, tokens, *routing, *size)
        assert_launches(card, plans.linear_plan(card, *case), case)
    assert_launches(card, plans.w4a4_plan(card), "w4a4")


@each_card
def test_one_token_occupies_every_sm(plans, card):
    attention = plans.attention_forward_plan(card, 1, 1, 32768, 128, 0)
    matmul = plans.linear_plan(card, *PACKED_K_MAJOR, 1, 1, 0, 14336, 4096)
    for choice in (attention, matmul):
        assert choice.is_decode and not choice.needs_wgmma
        assert card.sm_count <= choice.blocks <= 16 * card.sm_count


def test_a_small_card_splits_the_keys_less(plans):
    thor, hopper = (
        plans.attention_forward_plan(CARDS[name], 1, 1, 32768, 128, 0) for name in ("thor_11.0", "hopper")
    )
    assert 1 < thor.splits < hopper.splits


@each_card
def test_the_backward_pass_splits_rows_only_to_fill_the_card(plans, card):
    few_keys, many_keys = (
        plans.attention_backward_plan(card, *case, 128) for case in ((4096, 2), (65536, 8))
    )
    assert few_keys.blocks >= 2 * card.sm_count
    assert few_keys.splits == 1 or few_keys.blocks <= 4 * card.sm_count
    assert many_keys.splits == 1


def test_hopper_uses_wgmma_for_prefill(plans):
    card = CARDS["hopper"]
    assert plans.attention_forward_plan(card, 1, 4096, 4096, 128, 0).needs_wgmma
    assert plans.attention_backward_plan(card, 4096, 2, 128).needs_wgmma
    assert plans.linear_plan(card, *PACKED_K_MAJOR, 512, 1, 0, 14336, 4096).needs_wgmma


@pytest.mark.parametrize("card", [CARDS["gfx1100"], CARDS["gfx1151"]], ids=["gfx1100", "gfx1151"])
def test_gemv_keeps_four_waves_on_each_simd_at_any_k(plans, card):
    for size_k in range(32, 32769, 32):
        choice = plans.linear_plan(card, *PACKED_K_MAJOR, 1, 1, 0, 4096, size_k)
        assert choice.blocks // card.sm_count * choice.threads // 32 >= 16, size_k
