"""flash_attn_with_kvcache: lengths, pages, appending and splits."""

import math

import pytest
import torch

from tests.support import layouts
from tests.support.attention import random_qkv
from tests.support.bounds import assert_same
from tests.support.cache import Cache
from tests.support.calls import captured, good_call, peak_bytes

each_storage = pytest.mark.parametrize("page_size", [None, 16], ids=["dense", "paged"])
few_and_many = pytest.mark.parametrize("queries", [1, 20], ids=["few_rows", "many_rows"])


@each_storage
@few_and_many
@pytest.mark.parametrize("head_size", [64, 128, 256, 512])
def test_matches_float64(target, dtype, head_size, queries, page_size):
    cache = Cache(target, dtype, [1, 37, 129], 160, page_size, 1, head_size)
    cache.check(*cache.tokens(queries), causal=True)


@pytest.mark.kernels_ci
@each_storage
def test_every_option_together(target, dtype, page_size):
    cache = Cache(target, dtype, [0, 70, -1], 80, page_size, 2, 40)
    options = {"softmax_scale": 0.3, "window_size": (40, 1), "softcap": 5.0, "s_aux": target.randn(6)}
    cache.check(*cache.tokens(3, group=3), **options)


@pytest.mark.parametrize(("queries", "group"), [(2, 1), (3, 7), (4, 8), (5, 7), (8, 4), (8, 8)])
def test_speculative_queries_for_any_group(target, queries, group):
    cache = Cache(target, torch.bfloat16, [60, 125], 144, 48)
    cache.check(*cache.tokens(queries, group), causal=True)


@few_and_many
@pytest.mark.parametrize("page_size", [1, 7, 64, 100, 256])
def test_any_page_size(target, page_size, queries):
    cache = Cache(target, torch.float16, [255, 2], page_size * -(-280 // page_size), page_size, 1, 24)
    cache.check(*cache.tokens(queries), causal=True)


@pytest.mark.few_processors
@each_storage
def test_a_long_chunk_after_a_cache(target, page_size):
    cache = Cache(target, torch.bfloat16, [260, 3], 416, page_size, 1, 64)
    cache.check(*cache.tokens(140, group=1), causal=True)


@each_storage
@few_and_many
@pytest.mark.parametrize("splits", [0, 1, 3, 2**40])
def test_any_number_of_splits(target, splits, queries, page_size):
    cache = Cache(target, torch.bfloat16, [1100, 0, 70], 1104, page_size, 1, 32)
    q, sinks = cache.tokens(queries)[0], target.randn(2)
    first = cache.check(q, s_aux=sinks, given={"num_splits": splits})
    assert_same(cache.run(q, s_aux=sinks, num_splits=splits), first)


@each_storage
@few_and_many
def test_unused_slots_and_those_before_the_window_never_matter(target, queries, page_size):
    cache = Cache(target, torch.bfloat16, [1, 37, 229], 256, page_size, 1)
    q = cache.tokens(queries)[0]
    cache.sequences[:, 2, : 229 - queries - 50] = math.nan
    cache.k, cache.v = cache.stored()
    poisoned = cache.run(q, window_size=(50, 0))
    cache.k, cache.v = cache.stored().nan_to_num()
    assert_same(poisoned, cache.run(q, window_size=(50, 0)))


@each_storage
@few_and_many
@pytest.mark.parametrize("appends", [False, True], ids=["reading", "appending"])
def test_negative_lengths_are_padding_and_long_ones_are_clamped(target, appends, queries, page_size):
    lengths = [-1, -(2**31), 47, 48, 49, 2**31 - 1]
    cache = Cache(target, torch.bfloat16, lengths, 48, page_size, 1, 8)
    inputs = cache.tokens(queries)[: 3 if appends else 1]
    assert not cache.check(*inputs, causal=True)[0][:2].any()
    cache.lengths = target.tensor([-(2**32) + 5, -(2**63), 47, 48, 2**32 + 5, 2**63 - 1], torch.int64)
    cache.check(*inputs, causal=True)


@few_and_many
@pytest.mark.parametrize("bad", [-1, 15, 2**31 - 1, 2**32 + 1, -(2**63)])
def test_a_page_that_does_not_exist_reads_as_zeros_and_drops_writes(target, bad, queries):
    cache = Cache(target, torch.bfloat16, [40, 70], 96, 16, 1, 8)
    assert cache.pages == 15
    cache.table = cache.table.long()
    cache.table[0, 1] = cache.table[1, 4] = cache.table[0, 5] = bad
    cache.k, cache.v = map(layouts.embedded, cache.stored())
    cache.check(*cache.tokens(queries), causal=True)


def test_sequences_may_share_pages(target):
    cache = Cache(target, torch.bfloat16, [40, 33], 48, 16)
    cache.table[1, :2], cache.sequences[:, 1, :32] = cache.table[0, :2], cache.sequences[:, 0, :32]
    cache.k, cache.v = cache.stored()
    cache.check(*cache.tokens(2), causal=True)


@each_storage
@pytest.mark.parametrize("length", [-1, 0, 45])
@pytest.mark.parametrize("form", ["int", "scalar_tensor"])
def test_one_length_for_all(target, form, length, page_size):
    cache = Cache(target, torch.bfloat16, [length] * 2, 48, page_size, 1, 8)
    given = {"cache_seqlens": length if form == "int" else target.tensor(length)}
    q, k, v = cache.tokens(3)
    cache.check(q, given=given, causal=True)
    cache.check(q, k, v, given=given, causal=True)


@each_storage
def test_without_lengths_the_cache_is_full(target, page_size):
    cache = Cache(target, torch.bfloat16, [48, 48], 48, page_size)
    cache.check(cache.tokens(2)[0], given={"cache_seqlens": None}, causal=True)


@each_storage
@pytest.mark.parametrize(("queries", "appended"), [(0, 3), (3, 0), (1, 20), (5, 2)])
def test_queries_and_new_keys_need_not_be_as_many(target, queries, appended, page_size):
    cache = Cache(target, torch.bfloat16, [0, 15], 48, page_size, 1, 8)
    cache.check(cache.tokens(queries)[0], *cache.tokens(appended)[1:], causal=True)


@pytest.mark.parametrize(
    ("cache_shape", "table_shape"), [((2, 0), None), ((0, 16), (2, 3)), ((4, 16), (2, 0))], ids=str
)
def test_a_cache_with_no_room_gives_zeros(target, cache_shape, table_shape):
    q, k, v = random_qkv(target, torch.bfloat16, 2, 1, 1, 2, 1, 64)
    caches = target.randn(2, *cache_shape, 1, 64)
    table = table_shape and target.randint(0, 4, *table_shape)
    out = target.lanewise.flash_attn_with_kvcache(
        q, *caches, k, v, cache_seqlens=target.tensor([0, 5]), block_table=table
    )
    assert_same(out, torch.zeros_like(q))


def heads_first(tensor):
    return tensor.transpose(1, 2).contiguous().transpose(1, 2) if tensor.dim() == 4 else tensor


@each_storage
@pytest.mark.parametrize("layout", [*layouts.ALL, heads_first])
def test_a_cache_in_any_layout_is_appended_to(target, layout, page_size):
    cache = Cache(target, torch.bfloat16, [15, 30], 48, page_size, 2, 8)
    cache.k, cache.v, cache.lengths = layout(cache.k), layout(cache.v), layout(cache.lengths)
    cache.table = layouts.relaid(layout, cache.table)
    cache.check(*map(layout, cache.tokens(3)), causal=True)


def test_usual_caches_are_not_copied(native):
    cache = Cache(native, torch.bfloat16, [15, 30], 48, 16)
    inputs = native.randn(2, 1, 8, 64).split([4, 2, 2], dim=2)
    for caches in (map(heads_first, cache.stored()), torch.stack([cache.k, cache.v], 2).unbind(2)):
        cache.k, cache.v = caches
        assert layouts.copied_shapes(lambda: cache.run(*inputs)) == []
        cache.check(*inputs)


@each_storage
@few_and_many
def test_offsets_past_32_bits(target, queries, page_size):
    cache = Cache(target, torch.bfloat16, [15, 40], 64, page_size, 1, 8)
    if page_size:
        cache.table = torch.arange(3, cache.pages, device=target.device).view(2, -1)
    cache.k, cache.v = (layouts.far_apart(tensor, 0) for tensor in cache.stored())
    cache.check(*cache.tokens(queries))


def test_appending_counts_as_a_write_and_reading_does_not(native):
    cache = Cache(native, torch.bfloat16, [3], 16)
    q, k, v = cache.tokens(1)
    cache.k, cache.v = cache.k.clone(), cache.v.clone()
    cache.run(q)
    assert (cache.k._version, cache.v._version) == (0, 0)
    cache.run(q, k, v)
    assert cache.k._version > 0 and cache.v._version > 0


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_appends_in_the_caches_own_dtype(native, stored):
    cache = Cache(native, stored, [3, 9], 16)
    inputs = cache.tokens(2)
    with torch.autocast(native.device, dtype=torch.bfloat16):
        out, _ = cache.run(*(tensor.float() for tensor in inputs))
    written = cache.k.clone(), cache.v.clone()
    assert_same(out, cache.check(*inputs)[0].bfloat16())
    assert_same(written, (cache.k, cache.v))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_decoding_appends_to_the_callers_cache(native, backend):
    torch.compiler.reset()
    cache = Cache(native, torch.bfloat16, [14, 3], 32, 16)
    cache.k, cache.v = cache.k.clone(), cache.v.clone()
    attend = torch.compile(native.lanewise.flash_attn_with_kvcache, fullgraph=True, backend=backend)
    for stance in ("default", "fail_on_recompile", "fail_on_recompile"):
        (q, k, v), version = cache.tokens(1), cache.k._version
        with torch.compiler.set_stance(stance):
            results = attend(
                q,
                cache.k,
                cache.v,
                k,
                v,
                cache_seqlens=cache.lengths,
                block_table=cache.table,
                return_lse=True,
            )
        cache.assert_step(results, q, k, v)
        assert cache.k._version > version
        cache.lengths += 1


def test_compiled_appending_to_views_of_one_tensor_is_right_or_refused(native):
    torch.compiler.reset()
    cache = Cache(native, torch.bfloat16, [14, 3], 32)
    attend = torch.compile(native.lanewise.flash_attn_with_kvcache, fullgraph=True)
    q, k, v = cache.tokens(1)
    if torch.__version__ < "2.13":
        with pytest.raises(RuntimeError, match="views of one tensor"):
            attend(q, cache.k, cache.v, k, v, cache_seqlens=cache.lengths)
    else:
        results = attend(q, cache.k, cache.v, k, v, cache_seqlens=cache.lengths, return_lse=True)
        cache.assert_step(results, q, k, v)


def test_a_growing_int_length_compiles_once(cpu):
    torch.compiler.reset()
    call = good_call(cpu, "flash_attn_with_kvcache:append")
    compiled = torch.compile(call.function, fullgraph=True, dynamic=True, backend="aot_eager")
    for length, stance in ((77, "default"), (78, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            result = compiled(**{**call.arguments, "cache_seqlens": length})
        assert_same(result, call(cache_seqlens=length))


@each_storage
@pytest.mark.parametrize("queries", [1, 8])
def test_one_captured_graph_stays_right_as_lengths_grow(gpu, queries, page_size):
    cache = Cache(gpu, torch.bfloat16, [8000] * 3, 8192, page_size, 2, 128)
    inputs, sinks = cache.tokens(queries, group=8), gpu.randn(16)
    cache.lengths.fill_(-1)
    cache.run(*inputs, causal=True, s_aux=sinks)
    graph, results = captured(lambda: cache.run(*inputs, causal=True, s_aux=sinks))
    for lengths in ([0, -1, 1], [1, 0, 63], [64, 500, 1025], [4097, 8000, 7999]):
        for tensor, fresh in zip(inputs, cache.tokens(queries, group=8), strict=True):
            tensor.copy_(fresh)
        cache.lengths.copy_(gpu.tensor(lengths))
        graph.replay()
        cache.assert_step(results, *inputs, causal=True, s_aux=sinks)


@pytest.mark.parametrize("page_size", [None, 256], ids=["dense", "paged"])
@pytest.mark.parametrize("queries", [1, 8, 64])
def test_a_context_of_256k(gpu, queries, page_size):
    capacity = 1 << 18
    cache = Cache(gpu, torch.bfloat16, [capacity - queries, 1000], capacity, page_size, 1, 128)
    inputs = cache.tokens(queries, group=4)
    first = cache.check(*inputs, causal=True)
    assert peak_bytes(lambda: assert_same(cache.run(*inputs, causal=True), first)) < cache.k.nbytes / 2
