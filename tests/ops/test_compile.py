"""The ops under torch.compile, opcheck and the meta device."""

import pytest
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support import calls, layouts
from tests.support.bounds import assert_same
from tests.support.calls import Call, good_call, with_gradients
from tests.support.moe import GPT_OSS, Layer
from tests.support.weights import random_mxfp4

each_op = pytest.mark.parametrize("name", calls.ALL)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class OurOps(TorchDispatchMode):
    """Records the calls that reach this package's ops."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "lanewise" in op.namespace:
            self.calls.append((op, pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, args)))
        return op(*args, **(kwargs or {}))


@each_op
def test_opcheck_with_transposed_inputs(native, name):
    with OurOps() as seen:
        with_gradients(good_call(native, name).relaid(layouts.reversed_dimensions), name)
    trained = set(calls.GRADIENTS.get(name, ())) - {"x", "weights"} if "expert" in name else ()
    assert len(seen.calls) == 1 + (name in calls.GRADIENTS) + len(trained)  # An op for each of the experts'.
    # The schema check compares inputs with allclose, which has no float8. test_execution.py compares them.
    checks = ["test_faketensor"] + ["test_schema"] * ("fp8" not in name)
    for op, arguments in seen.calls:
        torch.library.opcheck(op, arguments, test_utils=checks)


@pytest.mark.parametrize("name", [name for name in calls.ALL if name not in calls.DECODER])
def test_one_dynamic_graph_equals_eager(native, name):
    function = good_call(native, name).function
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in ((7, "default"), (37, "fail_on_recompile")):
        call = good_call(native, name, tokens)
        with torch.compiler.set_stance(stance):
            result = with_gradients(Call(compiled, call.arguments), name)
        assert_same(result, with_gradients(call, name))


def test_a_decoder_block_under_inductor_and_autocast(native):
    lanewise, projection = native.lanewise, random_mxfp4(native, 192, 64)
    experts = Layer.random(native, torch.bfloat16, "mxfp4", 1, 2, 8, 64, 32, torch.float32, **GPT_OSS)
    arguments = {name: getattr(experts, name) for name in ("gate_up", "down", "gate_up_bias", "down_bias")}

    def block(x):
        with torch.autocast(native.device, dtype=torch.bfloat16):
            q, k, v = lanewise.mxfp4_matmul(x.detach(), projection).view(1, -1, 6, 32).chunk(3, dim=2)
            logits = lanewise.flash_attn_func(q, k, v, causal=True)[0, :, 0, :8]
            return lanewise.moe_experts(x, *lanewise.moe_route(logits, 2), **arguments, **GPT_OSS)

    inputs = {"x": native.randn(19, 64, dtype=torch.bfloat16)}
    results = [
        with_gradients(Call(f, inputs), "expert_matmul:mxfp4")
        for f in (torch.compile(block, fullgraph=True), block)
    ]
    assert_same(*results)


@each_op
def test_the_meta_device_gives_shapes_and_dtypes(native, name):
    call = good_call(native, name)
    real, meta = (
        [leaf for leaf in pytree.tree_leaves(each()) if not isinstance(leaf, str)]
        for each in (call, call.mapped(lambda tensor: tensor.to("meta")))
    )
    assert [(x.shape, x.stride(), x.dtype) for x in meta] == [(x.shape, x.stride(), x.dtype) for x in real]
