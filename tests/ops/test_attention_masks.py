"""attn_mask and doc_ids, in the forward pass."""

import math

import pytest
import torch

from tests.support import layouts
from tests.support.attention import attention, check_attention, kept, random_qkv
from tests.support.bounds import assert_same, assert_within
from tests.support.calls import peak_bytes
from tests.support.masks import additive, documents, hiding_only_together, random_keep

# batch, queries, keys, query heads, KV heads. A KV head has few rows up to 32, and many beyond.
REGIMES = {"few_rows": (2, 3, 200, 4, 2), "split_keys": (1, 1, 1200, 2, 1), "many_rows": (1, 70, 200, 2, 1)}
each_regime = pytest.mark.parametrize("shape", REGIMES.values(), ids=REGIMES)


def keep_for(target, q, k):
    return random_keep(target, q.shape[0], q.shape[2], q.shape[1], k.shape[1])


@each_regime
@pytest.mark.parametrize("head_size", [64, 128, 256, 512])
def test_matches_float64(target, dtype, shape, head_size):
    q, k, v = random_qkv(target, dtype, *shape, head_size)
    keep = keep_for(target, q, k)
    check_attention(target, q, k, v, attn_mask=keep)
    check_attention(target, q, k, v, attn_mask=additive(keep, dtype), causal=True, softcap=4.0)


@pytest.mark.few_processors
@pytest.mark.parametrize("head_size", [56, 128])
def test_whole_tiles_beside_empty_and_mixed_ones(target, head_size):
    q, k, v = random_qkv(target, torch.bfloat16, 1, 270, 400, 1, 1, head_size)
    keep = random_keep(target, 270, 400)
    keep[:128, :128] = keep[128:, 256:] = False
    keep[:128, 128:384] = keep[128:, :128] = True
    keep[200, 100] = False
    keep[77, 5] = True
    check_attention(target, q, k, v, attn_mask=keep)
    bias = additive(keep, torch.float32, std=0.0)
    bias[33, 300] = 9
    check_attention(target, q, k, v, attn_mask=bias)


@pytest.mark.few_processors
@pytest.mark.parametrize("queries", [2, 40])
def test_a_few_keys_after_long_runs_of_empty_tiles(target, queries):
    q, k, v = random_qkv(target, torch.bfloat16, 1, queries, 8400, 1, 1, 8)
    keep = torch.zeros(queries, 8400, dtype=torch.bool, device=target.device)
    keep[:, 2040:2050] = keep[1:, 4095:4097] = keep[-1, -1] = True
    assert_unseen_keys_never_matter(target, q, k, v, attn_mask=keep)


@pytest.mark.kernels_ci
@pytest.mark.parametrize("tokens", [5, 67])
@pytest.mark.parametrize("mask_type", [torch.bool, torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_every_option_together(target, mask_type, tokens):
    q, k, v = random_qkv(target, torch.float16, 2, tokens, tokens, 6, 2, 40)
    keep = keep_for(target, q, k)
    options = {
        "attn_mask": keep if mask_type == torch.bool else additive(keep, mask_type),
        "doc_ids": target.randint(0, 2, 2, tokens),
        "s_aux": target.randn(6),
    }
    check_attention(target, q, k, v, softmax_scale=-0.3, window_size=(40, 3), softcap=5.0, **options)


@pytest.mark.parametrize("queries", [3, 35])
@pytest.mark.parametrize(
    "dims", ["", "k", "qk", "q1", "h1k", "hqk", "b11k", "b1qk", "1hqk", "bh11"], ids=repr
)
def test_any_shape_that_broadcasts(target, dims, queries):
    q, k, v = random_qkv(target, torch.bfloat16, 2, queries, 70, 4, 2, 8)
    shape = [{"b": 2, "h": 4, "q": queries, "k": 70, "1": 1}[letter] for letter in dims]
    mask = target.randn(*shape).masked_fill(target.randn(*shape) > 0.5, -math.inf)
    results = check_attention(target, q, k, v, attn_mask=mask, s_aux=(sinks := target.randn(4)))
    expanded = mask.expand(2, 4, queries, 70)
    assert_same(target.lanewise.flash_attn_func(q, k, v, attn_mask=expanded, s_aux=sinks), results[0])


@pytest.mark.parametrize("tokens", [7, 70])
@pytest.mark.parametrize("layout", layouts.ALL)
def test_any_layout_and_index_dtype_gives_the_same_bits(target, layout, tokens):
    q, k, v = random_qkv(target, torch.bfloat16, 2, tokens, tokens, 2, 1, 8)
    keep, ids = keep_for(target, q, k), target.randint(0, 2, 2, tokens)
    bias = additive(keep, q.dtype)
    for mask, relaid in ((keep, layout(keep)), (bias, layout(bias))):
        assert_same(
            target.lanewise.flash_attn_func(q, k, v, attn_mask=relaid, doc_ids=layout(ids.long())),
            target.lanewise.flash_attn_func(q, k, v, attn_mask=mask, doc_ids=ids),
        )


@pytest.mark.parametrize("queries", [3, 40])
@pytest.mark.parametrize("dim", [0, 1, 2], ids=["batch", "head", "query"])
def test_mask_offsets_past_32_bits(target, dim, queries):
    q, k, v = random_qkv(target, torch.bfloat16, 2, queries, 70, 2, 1, 8)
    check_attention(target, q, k, v, attn_mask=layouts.far_apart(keep_for(target, q, k), dim))


def test_a_mask_is_never_expanded(native):
    q, k, v = random_qkv(native, torch.bfloat16, 2, 9, 70, 4, 2, 64)
    mask = native.randn(9, 70)

    def copies(mask):
        return layouts.copied_shapes(lambda: native.lanewise.flash_attn_func(q, k, v, attn_mask=mask))

    assert copies(mask[0]) == copies(layouts.odd_row_stride(mask).expand(2, 4, 9, 70)) == []
    assert copies(layouts.reversed_dimensions(mask).expand(2, 4, 9, 70)) == [[1, 1, 9, 70]]


@pytest.mark.parametrize("kind", ["bool", "additive"])
def test_rows_that_are_wholly_masked_give_zero_and_leave_the_others(target, kind):
    q, k, v = random_qkv(target, torch.bfloat16, 1, 70, 70, 2, 1, 64)
    keep = torch.ones(70, 70, dtype=torch.bool, device=target.device)
    keep[[3, 69]] = False
    for rows in (slice(None), slice(2, 5)):
        for mask in (keep[rows], torch.zeros_like(keep[rows])):
            given = mask if kind == "bool" else additive(mask, q.dtype, std=0.0)
            out, lse = check_attention(target, q[:, rows], k, v, attn_mask=given)
            assert not out[:, ~mask[:, 0]].any() and lse[..., ~mask[:, 0]].isneginf().all()


@each_regime
def test_large_finite_values_do_not_hide_a_key(target, shape):
    q, k, v = random_qkv(target, torch.bfloat16, *shape, 64)
    mask = torch.full([k.shape[1]], -math.inf, device=target.device)
    mask[64:192] = -1e4
    assert check_attention(target, q, k, v, attn_mask=mask)[0].any()
    # The most negative value of a dtype swallows any score, so the keys that hold it count equally.
    expected, _ = attention(0 * q, k, v, q.dtype, attn_mask=mask.isfinite())
    for mask_type in (torch.float32, torch.bfloat16):
        mask[64:192] = torch.finfo(mask_type).min
        out, lse = target.lanewise.flash_attn_func(q, k, v, attn_mask=mask.to(mask_type), return_lse=True)
        assert_within(out, expected)
        assert (lse == torch.finfo(mask_type).min).all()


@each_regime
def test_the_most_negative_value_beside_ordinary_ones_weighs_nothing(target, dtype, shape):
    q, k, v = random_qkv(target, dtype, *shape, 64)
    mask = torch.zeros(k.shape[1], dtype=dtype, device=target.device)
    mask[:130] = mask[-7:] = torch.finfo(dtype).min
    check_attention(target, q, k, v, attn_mask=mask)


def assert_unseen_keys_never_matter(target, q, k, v, **options):
    keep = kept(q, k, **options).unflatten(1, (k.shape[2], -1))
    unseen = ~keep.any(3).any(2).mT
    assert unseen.any()
    k[unseen] = v[unseen] = 0
    expected = check_attention(target, q, k, v, **options)
    for poison in (math.nan, math.inf):
        k[unseen] = v[unseen] = poison
        assert_same(target.lanewise.flash_attn_func(q, k, v, return_lse=True, **options), expected)


@each_regime
@pytest.mark.parametrize("kind", ["bool", "additive"])
def test_masked_keys_never_matter(target, shape, kind):
    q, k, v = random_qkv(target, torch.bfloat16, *shape, 64)
    keep = keep_for(target, q, k)
    keep[..., 5::7] = keep[:, :2, :, 64:130] = False
    assert_unseen_keys_never_matter(
        target, q, k, v, attn_mask=keep if kind == "bool" else additive(keep, q.dtype)
    )


@each_regime
def test_keys_that_a_padding_mask_or_the_window_hides_never_matter(target, shape):
    q, k, v = random_qkv(target, torch.bfloat16, *shape, 64)
    keep = torch.ones(k.shape[1], dtype=torch.bool, device=target.device)
    keep[-9:-3] = False
    for mask in (keep, keep.repeat(q.shape[1], 1)):
        assert_unseen_keys_never_matter(target, q, k, v, attn_mask=mask, window_size=(100, 0))


@each_regime
def test_keys_that_only_the_mask_and_causality_together_hide_never_matter(target, shape):
    q, k, v = random_qkv(target, torch.bfloat16, *shape, 128)
    keep = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool, device=target.device)
    keep[-1, -1] = keep[-2:, -2] = False
    assert_unseen_keys_never_matter(target, q, k, v, attn_mask=keep, causal=True)


@pytest.mark.parametrize("tokens", [14, 150])
def test_keys_that_only_mask_window_and_documents_together_hide_never_matter(target, tokens):
    qkv = random_qkv(target, torch.bfloat16, 1, tokens, tokens, 2, 1, 64)
    assert_unseen_keys_never_matter(target, *qkv, **hiding_only_together(target, tokens))


DOCUMENTS = {
    "few_rows": [[(0, 1), (1, 2), (2, 9)], [(5, 12)]],
    "uneven": [[(0, 1), (1, 2), (2, 65), (3, 132)]],
    "on_tile_edges": [[(0, 128), (1, 32), (2, 32), (3, 64)]],
    "one_document": [[(7, 260)]],
    "returning_after_a_gap": [[(0, 2), (1, 2), (0, 1)]],
    "returning_after_whole_tiles": [[(4, 70), (9, 200), (4, 30)]],
    "padding_at_either_end": [[(1, 70), (2, 50), (0, 30)], [(9, 3), (1, 100), (2, 47)]],
    "padding_at_both_ends": [[(0, 20), (1, 90), (0, 20)]],
    "a_gap_in_one_sequence_of_three": [[(0, 90), (1, 50)], [(0, 9), (1, 130), (0, 1)], [(0, 1), (1, 139)]],
    "falling_and_negative": [[(3, 40), (-1, 50), (-(2**31), 9), (2**31 - 1, 31)], [(0, 65), (-1, 65)]],
}


@pytest.mark.parametrize("causal", [False, True], ids=["both_ways", "causal"])
@pytest.mark.parametrize("rows", DOCUMENTS.values(), ids=DOCUMENTS)
def test_documents(target, rows, causal):
    ids = documents(target, *rows)
    qkv = random_qkv(target, torch.bfloat16, *ids.shape, ids.shape[1], 2, 1, 64)
    check_attention(target, *qkv, doc_ids=ids, causal=causal)


@pytest.mark.parametrize("last_id", [3, 1], ids=["unbroken", "returning"])
def test_documents_of_a_sequence_that_several_blocks_map(target, last_id):
    ids = documents(target, [(0, 1), (1, 1023), (2, 70), (last_id, 6)])
    qkv = random_qkv(target, torch.bfloat16, 1, 1100, 1100, 1, 1, 8)
    check_attention(target, *qkv, doc_ids=ids, window_size=(80, 3))


@pytest.mark.parametrize("lengths", [(3, 4, 2), (64, 70, 20)], ids=["few_rows", "many_rows"])
def test_ids_that_differ_only_in_their_high_32_bits(target, lengths):
    ids = documents(target, list(zip((1, 2**32 + 1, 2**62 + 1), lengths, strict=True)), dtype=torch.int64)
    check_attention(
        target, *random_qkv(target, torch.float16, *ids.shape, sum(lengths), 1, 1, 128), doc_ids=ids
    )


@pytest.mark.parametrize("shape", [(0, 5, 5), (2, 0, 0), (2, 5, 0)])
def test_empty_inputs(target, shape):
    q, k, v = random_qkv(target, torch.bfloat16, *shape, 2, 1, 64)
    options = {"attn_mask": target.randn(*shape[1:])}
    if shape[1] == shape[2]:
        options["doc_ids"] = target.randint(0, 2, *shape[:2])
    assert_same(target.lanewise.flash_attn_func(q, k, v, **options), torch.zeros_like(q))


def test_full_size(gpu, dtype):
    q, k, v = random_qkv(gpu, dtype, 1, 4096, 4096, 8, 2, 128)
    ids = gpu.randint(0, 9, 1, 4096).sort().values
    mask = additive(kept(q, k, doc_ids=ids, causal=True)[0, 0], dtype, std=0.0)
    for options in ({"doc_ids": ids, "causal": True}, {"attn_mask": mask}):
        first = check_attention(gpu, q, k, v, **options)
        assert_same(gpu.lanewise.flash_attn_func(q, k, v, return_lse=True, **options), first)


def test_a_padding_mask_over_256k_keys_takes_little_memory(gpu):
    tokens, kept_keys = 1 << 18, 300
    q, k, v = random_qkv(gpu, torch.bfloat16, 1, tokens, tokens, 2, 1, 64)
    keep = torch.arange(tokens, device=gpu.device) >= tokens - kept_keys
    results = []
    peak = peak_bytes(lambda: results.append(gpu.lanewise.flash_attn_func(q, k, v, attn_mask=keep)))
    assert peak < 1.25 * q.nbytes
    expected, _ = attention(q[:, ::999], k[:, -kept_keys:], v[:, -kept_keys:], q.dtype)
    assert_within(results[0][:, ::999], expected)
