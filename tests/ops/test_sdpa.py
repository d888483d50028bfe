"""scaled_dot_product_attention, against torch's own in float64."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa

from tests.support import layouts
from tests.support.attention_gradients import relative_error
from tests.support.bounds import assert_same

GQA = {"enable_gqa": True}
# The shapes of query, key and value, and options.
CASES = {
    "plain": ((2, 3, 9, 16), (2, 3, 20, 16), (2, 3, 20, 16), {"scale": 0.3}),
    "gqa": ((2, 6, 9, 16), (2, 2, 20, 16), (2, 2, 20, 16), GQA),
    "other_groups_for_values": ((2, 6, 9, 16), (2, 2, 20, 16), (2, 3, 20, 16), GQA),
    "gqa_and_a_shared_batch": ((2, 6, 9, 16), (1, 2, 20, 16), (2, 20, 16), GQA),
    "one_kv_head": ((2, 3, 9, 16), (2, 1, 20, 16), (2, 1, 20, 16), {}),
    "one_query_head": ((1, 1, 9, 16), (2, 3, 20, 16), (2, 1, 20, 16), {}),
    "no_heads": ((9, 16), (20, 16), (20, 16), {}),
    "no_batch": ((3, 9, 16), (3, 20, 16), (20, 16), {}),
    "two_batch_dimensions": ((2, 3, 2, 9, 16), (2, 1, 2, 20, 16), (3, 2, 20, 16), {}),
    "narrower_values": ((1, 2, 9, 192), (1, 2, 20, 192), (1, 2, 20, 128), {}),
    "wider_values": ((1, 2, 9, 11), (1, 2, 20, 11), (1, 2, 20, 42), {}),
    "more_queries_than_keys": ((1, 2, 40, 16), (1, 2, 7, 16), (1, 2, 7, 16), {}),
}


def random_inputs(target, *shapes):
    return [target.randn(*shape, dtype=torch.float16).requires_grad_() for shape in shapes]


def assert_follows_torch(target, inputs, mask=None, *, exact_mask=None, backward=True, **options):
    out = target.lanewise.scaled_dot_product_attention(*inputs, mask, **options)
    if exact_mask is not None:
        mask, options["is_causal"] = exact_mask, False
    wide = [x.detach().double().requires_grad_() for x in inputs]
    with sdpa_kernel(SDPBackend.MATH):
        exact = torch_sdpa(
            *wide, mask if mask is None or mask.dtype == torch.bool else mask.double(), **options
        )
    actual, expected = [out], [exact]
    if backward:
        grad = target.randn(*out.shape, dtype=out.dtype)
        actual += torch.autograd.grad(out, inputs, grad)
        expected += torch.autograd.grad(exact, wide, grad.double())
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, torch.float16)
        assert relative_error(ours, theirs) < 2e-3


@pytest.mark.parametrize("is_causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("case", CASES)
def test_shapes(native, case, is_causal):
    *shapes, options = CASES[case]
    assert_follows_torch(native, random_inputs(native, *shapes), is_causal=is_causal, **options)


def test_head_size_512_forward(target):
    assert_follows_torch(target, random_inputs(target, *[(1, 1, 40, 512)] * 3), backward=False)


@pytest.mark.parametrize("is_bool", [False, True], ids=["additive", "bool"])
@pytest.mark.parametrize(
    ("case", "shape"),
    [
        *(("plain", shape) for shape in [(9, 20), (2, 1, 1, 20), (3, 9, 20), (9, 1)]),
        *(("two_batch_dimensions", shape) for shape in [(9, 20), (3, 1, 9, 20), (2, 1, 2, 1, 20)]),
        ("no_batch", (3, 9, 20)),
        ("no_heads", (9, 20)),
    ],
    ids=str,
)
def test_masks_alone_and_with_is_causal(native, case, shape, is_bool):
    inputs, values = random_inputs(native, *CASES[case][:3]), native.randn(*shape, dtype=torch.float32)
    mask, earlier = values > -0.5 if is_bool else values, values.new_ones(9, 20).tril().bool()
    assert_follows_torch(native, inputs, mask)
    both = mask & earlier if is_bool else mask.where(earlier, -torch.inf)
    assert_follows_torch(native, inputs, mask, is_causal=True, exact_mask=both)


@pytest.mark.parametrize(("name", "diagonal"), [("causal_upper_left", 0), ("causal_lower_right", 11)])
def test_torch_causal_biases(native, name, diagonal):
    from torch.nn.attention import bias

    keep = torch.ones(9, 20, dtype=torch.bool, device=native.device).tril(diagonal)
    inputs = random_inputs(native, *CASES["plain"][:3])
    assert_follows_torch(native, inputs, getattr(bias, name)(9, 20), exact_mask=keep)


def test_dropout_is_flash_attn_funcs(native):
    inputs = random_inputs(native, *CASES["plain"][:3])
    torch.manual_seed(1)
    out = native.lanewise.scaled_dot_product_attention(*inputs, None, 0.5)
    torch.manual_seed(1)
    assert_same(
        out.transpose(1, 2), native.lanewise.flash_attn_func(*(x.transpose(1, 2) for x in inputs), 0.5)
    )


@pytest.mark.parametrize("empty", range(5), ids=["batch", "heads", "queries", "keys", "value_channels"])
@pytest.mark.parametrize("is_causal", [False, True], ids=["full", "causal"])
def test_empty_inputs(native, empty, is_causal):
    batch, heads, queries, keys, size = (0 if index == empty else 2 for index in range(5))
    inputs = random_inputs(
        native, (batch, heads, queries, 8), (batch, heads, keys, 8), (batch, heads, keys, size)
    )
    out = native.lanewise.scaled_dot_product_attention(*inputs, is_causal=is_causal)
    assert_same(out, out.new_zeros(batch, heads, queries, size))


def test_the_result_is_laid_out_as_the_query(native):
    attend, projected = (
        native.lanewise.scaled_dot_product_attention,
        native.randn(2, 9, 3, 16).transpose(1, 2),
    )
    assert attend(projected, projected, projected).stride() == projected.stride()
    assert layouts.copied_shapes(lambda: attend(projected, projected, projected)) == []
    assert attend(projected.contiguous(), projected, projected).is_contiguous()


@pytest.mark.parametrize("case", ["gqa", "no_batch"])
def test_compiled(cpu, case):
    *shapes, options = CASES[case]
    attend, inputs = cpu.lanewise.scaled_dot_product_attention, random_inputs(cpu, *shapes)
    arguments = *inputs, cpu.randn(9, 20) > -1, 0.0, True
    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same(compiled(*arguments, **options), attend(*arguments, **options))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query": None}, "query is a NoneType"),
        ({"query": (16,)}, r"query is \[16\], but must be"),
        ({"key": (2, 6, 20, 8)}, "key is .* query's 16 channels"),
        ({"value": (2, 6, 19, 16)}, "value is .* key's 20 tokens"),
        ({"key": (2, 2, 20, 16), "value": (2, 2, 20, 16)}, "query is .* must broadcast; with enable_gqa"),
        ({"key": (2, 4, 20, 16), **GQA}, "query is .* divide query's"),
        ({"key": (3, 6, 20, 16)}, "query is .* must broadcast"),
        ({"attn_mask": (9, 21), "is_causal": True}, r"attn_mask is \[9, 21\].* \[2, 6, 9, 20\]"),
        ({"scale": ()}, "scale is a tensor"),
    ],
)
def test_refusals(cpu, change, message):
    shapes = {"query": (2, 6, 9, 16), "key": (2, 6, 20, 16), "value": (2, 6, 20, 16), **change}
    arguments = {name: cpu.randn(*x) if isinstance(x, tuple) else x for name, x in shapes.items()}
    with pytest.raises(RuntimeError, match=f"scaled_dot_product_attention: {message}"):
        cpu.lanewise.scaled_dot_product_attention(**arguments)
