import math

import pytest
import torch

from tests.support import layouts
from tests.support.attention import check_varlen, packed_qkv, random_qkv
from tests.support.bounds import assert_same

# Query offsets, key offsets, head size.
PACKINGS = {
    "documents_64": ([0, 1, 3, 68, 200], [0, 1, 3, 68, 200], 64),
    "documents_128": ([0, 129, 130, 195], [0, 129, 130, 195], 128),
    "empty_sequences_64": ([0, 0, 9, 9, 12], [0, 7, 16, 20, 20], 64),
    "empty_sequences_256": ([0, 0, 9, 9, 12], [0, 7, 16, 20, 20], 256),
    "decode": ([0, 1, 2, 3], [0, 1, 38, 167], 128),
    "decode_split": ([0, 1, 2, 4], [0, 1500, 1503, 2100], 64),
    "decode_beside_prefill": ([0, 1, 141, 142], [0, 700, 900, 905], 64),
    "many_sequences": (list(range(0, 210, 3)), list(range(0, 350, 5)), 64),
}


@pytest.mark.few_processors
@pytest.mark.parametrize(("query_offsets", "key_offsets", "head_size"), PACKINGS.values(), ids=PACKINGS)
def test_matches_float64(target, dtype, query_offsets, key_offsets, head_size):
    qkv = packed_qkv(target, dtype, query_offsets[-1], key_offsets[-1], head_size)
    check_varlen(target, *qkv, query_offsets, key_offsets, causal=True)


@pytest.mark.kernels_ci
def test_every_option_together(target):
    qkv = packed_qkv(target, torch.float16, 68, 90)
    options = {"softmax_scale": 0.2, "window_size": (20, 4), "softcap": 4.0, "s_aux": target.randn(4)}
    check_varlen(target, *qkv, [0, 1, 3, 68], [0, 10, 12, 90], **options)


@pytest.mark.parametrize(
    ("queries", "query_offsets", "key_offsets"),
    [
        (9, [2, 3, 5], [3, 40, 41]),
        (400, [140, 141, 200], [3, 40, 130]),
        (4, [1, 2], [9, 1400]),
        (150, [7], [0]),
    ],
    ids=["few_rows", "many_rows", "split_keys", "no_sequences"],
)
def test_tokens_outside_every_sequence_are_padding(target, queries, query_offsets, key_offsets):
    q, k, v = packed_qkv(target, torch.bfloat16, queries, key_offsets[-1] + 70)
    for tensor, offsets in ((q, query_offsets), (k, key_offsets), (v, key_offsets)):
        tensor[: offsets[0]] = tensor[offsets[-1] :] = math.nan
    out, _ = check_varlen(target, q, k, v, query_offsets, key_offsets, s_aux=target.randn(4))
    assert not out[: query_offsets[0]].any() and not out[query_offsets[-1] :].any()


@pytest.mark.parametrize("queries", [1, 40])
def test_a_neighbouring_sequence_never_matters(target, queries):
    q, k, v = packed_qkv(target, torch.bfloat16, 3 * queries, 150)
    q[queries : 2 * queries] = k[37:80] = v[37:80] = math.nan
    check_varlen(target, q, k, v, [0, queries, 2 * queries, 3 * queries], [0, 37, 80, 150])


@pytest.mark.parametrize("hint", [0, 1, 2**40, "tensor"])
def test_no_result_depends_on_the_length_hints(target, hint):
    hint = target.tensor(1) if hint == "tensor" else hint
    qkv = packed_qkv(target, torch.bfloat16, 143, 1300)
    check_varlen(target, *qkv, [0, 1, 141, 143], [0, 1100, 1290, 1300], hints=(hint, hint), causal=True)


def run(target, qkv, query_offsets, key_offsets):
    return target.lanewise.flash_attn_varlen_func(*qkv, query_offsets, key_offsets, 64, 64, return_lse=True)


@pytest.mark.parametrize("queries", [4, 150])
def test_offsets_are_clamped_to_the_tensors(target, queries):
    qkv = [layouts.embedded(tensor) for tensor in packed_qkv(target, torch.bfloat16, queries, 100)]
    wild = ([-5, 2, 2**40 + 1], [-(2**40), 30, 2**32 + 50])
    clamped = ([0, 2, queries], [0, 30, 100])
    results = [run(target, qkv, *(target.tensor(x, torch.int64) for x in pair)) for pair in (wild, clamped)]
    assert_same(*results)


@pytest.mark.parametrize("queries", [4, 150])
def test_offsets_that_fall_stay_in_bounds(target, queries):
    qkv = [layouts.embedded(tensor) for tensor in packed_qkv(target, torch.bfloat16, queries, 100)]
    out, _ = run(target, qkv, target.tensor([0, 1, queries]), target.tensor([0, 90, 10]))
    assert out[0].isfinite().all() and not out[1:].any()
    for _ in range(4):
        offsets = target.randint(-20, queries + 20, 9), target.randint(-20, 120, 9)
        assert run(target, qkv, *offsets)[0].shape == qkv[0].shape


@pytest.mark.parametrize("layout", layouts.ALL)
def test_any_layout_and_index_dtype_gives_the_same_bits(target, layout):
    qkv = packed_qkv(target, torch.bfloat16, 50, 70)
    offsets = target.tensor([0, 3, 50]), target.tensor([0, 30, 70])
    relaid = run(target, [layout(x) for x in qkv], layout(offsets[0].long()), layout(offsets[1]))
    assert_same(relaid, run(target, qkv, *offsets))


@pytest.mark.parametrize(("queries", "keys"), [(0, 0), (0, 5), (5, 0)])
def test_no_tokens(target, queries, keys):
    out, lse = check_varlen(
        target, *packed_qkv(target, torch.bfloat16, queries, keys), [0, queries], [0, keys]
    )
    assert (out.shape, lse.shape) == ((queries, 4, 64), (4, queries))


def test_full_size(gpu, dtype):
    offsets = [0, *torch.randint(0, 8192, [19]).sort().values.tolist(), 8192]
    qkv = [tensor[0] for tensor in random_qkv(gpu, dtype, 1, 8192, 8192, 16, 2, 128)]
    check_varlen(gpu, *qkv, offsets, offsets, causal=True)
