"""Attention over an e4m3 cache, against float64 on what the cache stands for."""

import math

import pytest
import torch

from tests.support import decoder, layouts
from tests.support.attention import assert_attends, attention, random_qkv
from tests.support.bounds import assert_same, assert_within
from tests.support.calls import good_call, peak_bytes
from tests.support.eight_bit import E4M3, check_fp8, quantized
from tests.support.fp8_cache import Fp8Cache, encoded, random_descales
from tests.support.targets import HALF_DTYPES

BF16 = torch.bfloat16
each_half = pytest.mark.parametrize("dtype", HALF_DTYPES.values(), ids=HALF_DTYPES)


def attend(target, q, k, v, *new, **options):
    return target.lanewise.flash_attn_with_kvcache(q, k, v, *new, **options)


# Sizes that 16 does not divide are copied 8 bytes at a time, and those that 8 does not are padded.
@pytest.mark.parametrize("head_size", [20, 64, 72, 128, 256, 264, 512])
@pytest.mark.parametrize(
    ("queries", "page_size", "dtype"), [(1, 5, BF16), (2, None, torch.float16), (35, None, BF16)], ids=str
)
def test_each_kernel(target, head_size, queries, page_size, dtype):
    cache = Fp8Cache(target, dtype, [133, 0], 170, page_size, 2 if head_size < 128 else 1, head_size)
    cache.check(*cache.tokens(queries), causal=True)


@pytest.mark.kernels_ci
def test_pages_padding_and_a_full_cache(target, dtype):
    if dtype == torch.float32 and target.runs_gpu_kernels:
        with pytest.raises(RuntimeError, match=r"q \(float32.*must be bfloat16 or float16 beside"):
            good_call(target, "flash_attn_with_kvcache:append_fp8", dtype=dtype)()
        return
    cache = Fp8Cache(target, dtype, [70, -1, 90], 96, 16)
    cache.table[0, 1] = -1
    cache.k, cache.v = cache.stored()
    cache.check(*cache.tokens(20), causal=True)


@pytest.mark.parametrize("splits", [1, 3])
def test_softmax_options(target, splits):
    cache = Fp8Cache(target, BF16, [300], 300, head_size=32)
    q, slopes = cache.tokens(3)[0], target.tensor([0.5, 0.1, 0.02, 0], torch.float32)
    cache.check(q, given={"num_splits": splits}, softcap=3.0, window_size=(200, 1), s_aux=target.randn(4))
    cache.check(q, given={"num_splits": splits}, softmax_scale=-0.2, alibi_slopes=slopes)


def test_rows_by_index_left_padding_and_rotary(target):
    """A descale belongs to the sequence, whichever row of the cache that names."""
    q, *new = random_qkv(target, BF16, 2, 3, 3, 4, 2, 32)
    descales, rows, starts = random_descales(target, 2, 2, 2), [2, 0], [5, 0]
    codes = encoded(target.randn(2, 3, 40, 2, 32), 0.05)
    angles = target.randn(40, 16, dtype=torch.float32)
    options = {"rotary_cos": angles.cos().to(BF16), "rotary_sin": angles.sin().to(BF16), "causal": True}
    options |= {"cache_batch_idx": target.tensor(rows), "cache_leftpad": target.tensor(starts)}
    rotated = torch.zeros(2, 3, 40, 4, 32, dtype=BF16, device=target.device)
    attend(target, q, *rotated, q, new[0].repeat(1, 1, 2, 1), cache_seqlens=30, **options)
    attend(target, q, *(wide := rotated[..., :2, :].clone()), *new, cache_seqlens=30, **options)

    options |= {"k_descale": descales[0], "v_descale": descales[1], "return_lse": True}
    results = attend(target, q, *codes, *new, cache_seqlens=30, **options)
    for i, (row, start) in enumerate(zip(rows, starts, strict=True)):
        factors = descales[:, i, None, :, None]
        assert_same(codes[:, row, 30:33], encoded(wide[:, row, 30:33], factors))
        k, v = (codes[:, row, start:33].double() * factors)[:, None]
        own = [each[i, None] for each in results]
        assert_attends(target, own, rotated[0, row, None, 30:33], k, v, causal=True)


@each_half
def test_appends_round_every_value_as_torch_does_and_saturate(target, dtype):
    new = torch.arange(-(2**15), 2**15).short().view(dtype).view(1, 256, 2, 128).to(target.device)
    codes, descale = (
        torch.zeros(2, *new.shape, device=target.device).to(E4M3),
        target.tensor([[0.3, 7]], torch.float32),
    )
    attend(target, torch.zeros_like(new[:, :1]), *codes, new, new, cache_seqlens=0, v_descale=descale)
    assert_same(tuple(codes.float()), (encoded(new, 1).float(), encoded(new, descale[..., None]).float()))


@each_half
def test_every_code_decodes_as_in_torch(target, dtype):
    """As a value, and as a key that a one-hot query picks out."""
    codes = torch.arange(256, dtype=torch.uint8, device=target.device).view(E4M3)
    v, q = codes.view(1, 1, 2, 128), torch.zeros(1, 1, 2, 128, dtype=dtype, device=target.device)
    assert_same(attend(target, q, torch.zeros_like(v), v), v.to(dtype))
    k = torch.where(codes.float().isnan(), 0, codes.float()).view(1, 1, 16, 16).to(E4M3)
    q = torch.eye(16, dtype=dtype, device=target.device)[None, :, None].expand(1, 16, 16, 16)
    lse = attend(target, q, k, k, softmax_scale=1.0, return_lse=True)[1]
    torch.testing.assert_close(lse[0], k[0, 0].float(), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(("queries", "head_size"), [(3, 64), (20, 64), (3, 512)])
def test_bf16_queries_outside_the_range_of_f16(target, queries, head_size):
    """Each KV head's descale undoes its queries' size. One far larger query must not cost the others bits."""
    cache = Fp8Cache(target, BF16, [70], 70, head_size=head_size)
    sizes = target.tensor([2.0**60, 2.0**-60], torch.float32)
    cache.descales[0] /= sizes
    cache.sequences[0] /= sizes[:, None]
    q = cache.tokens(queries)[0] * sizes.repeat_interleave(2)[:, None].to(BF16)
    q[0, 1, 3], q[0, 2, 2] = 2.0**-20, 0
    cache.check(q)


def test_descales_of_any_sign_and_a_nan_stays_in_its_head(target):
    q, k, v = random_qkv(target, BF16, 1, 2, 70, 4, 4, 16)
    k, v = encoded(k, 1), encoded(v, 1)
    k_descale, v_descale = target.tensor([[[-1.5, 0, math.nan, 1]], [[2, -3, 1, 0]]], torch.float32)
    out = attend(target, q, k, v, k_descale=k_descale, v_descale=v_descale, causal=True)
    decoded = k.double() * k_descale[..., None], v.double() * v_descale[..., None]
    assert_within(out, attention(q, *decoded, BF16, causal=True)[0])


@pytest.mark.parametrize("layout", [*layouts.ALL, layouts.past_32_bits(1)])
def test_layouts(target, layout):
    q, k, v = random_qkv(target, BF16, 2, 3, 40, 4, 2, 32)
    k, v, descale = encoded(k, 1), encoded(v, 1), random_descales(target, 1, 2).expand(2, 2)
    expected = attend(target, q, k, v, k_descale=descale.contiguous())
    assert_same(attend(target, q, layout(k), layout(v), k_descale=descale), expected)


def test_autocast_leaves_the_cache_as_it_is(native):
    call = good_call(native, "flash_attn_with_kvcache:append_fp8")
    with torch.autocast(native.device, BF16):
        result = call(**{name: call.arguments[name].float() for name in "qkv"})
    assert_same(result, call())


@pytest.mark.parametrize(
    ("head_size", "dtype"), [(64, BF16), (72, BF16), (128, torch.float16), (256, BF16), (512, BF16)], ids=str
)
def test_a_fused_step(target, head_size, dtype):
    """It must store the rounding of what a step in 16 bits does."""
    options = {"norm": True, "angles": (2, 32), "rotated": 32, "first": 2}
    wide = decoder.attention_arguments(target, dtype, 2, (4, 2), head_size, 135, (0, 9), **options)
    descales = random_descales(target, 2, 2, 2)
    cache = encoded(wide["cache"], descales[..., None, None])
    own = {
        "cache": cache,
        "place": decoder.place_of(cache, 2),
        "k_descale": descales[0],
        "v_descale": descales[1],
    }
    out = decoder.run(target, "step_attention", wide | own)
    decoder.run(target, "step_attention", wide)
    assert_same(cache.float(), encoded(wide["cache"], descales[..., None, None]).float())
    q, decoded = decoder.prepared_queries(target, wide), cache.double() * descales[..., None, None]
    for i, start in enumerate([0, 7]):
        k, v = decoded[:, i, None, :, start:135].transpose(2, 3)
        assert_within(
            out[i, None], attention(q[i, None], k, v, target.between_products(dtype), causal=True)[0]
        )


@pytest.mark.parametrize("head_size", [48, 128])
@pytest.mark.parametrize("scale", [0.05, 30.0], ids=["bounded", "unbounded"])
def test_fp8_attention_with_huge_scores(target, head_size, scale):
    """Scores up to millions: the plain kernel takes the first scale, and must leave the second."""
    codes, scales = quantized(random_qkv(target, BF16, 1, 70, 150, 2, 1, head_size))
    assert check_fp8(target, codes, [1.0, 1.0, scales[2]], softmax_scale=scale, causal=True).isfinite().all()


@pytest.mark.parametrize(("queries", "page_size"), [(1, None), (1, 16), (100, 256)])
def test_a_long_cache(gpu, queries, page_size):
    cache = Fp8Cache(gpu, BF16, [16000, 777], 16384, page_size, 2, 128)
    cache.check(*cache.tokens(queries, group=4), causal=True)


def test_nothing_is_copied(gpu, monkeypatch):
    monkeypatch.setenv("LANEWISE_GPU_PATH", "portable")
    q, k, v = (encoded(each, 1) for each in random_qkv(gpu, BF16, 1, 64, 2**17, 8, 8, 128))
    assert peak_bytes(lambda: gpu.lanewise.fp8_attention(q, k, v, 1.0, 1.0, 1.0)) < k.nbytes / 4
    assert peak_bytes(lambda: attend(gpu, q.to(BF16), k, v)) < k.nbytes / 4
