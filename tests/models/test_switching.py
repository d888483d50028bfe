"""`register_transformers(model=...)` also switches the router, norms, rotary embedding and projections."""

import ast
import copy
import re
from collections import Counter
from pathlib import Path
from types import ModuleType

import kernels
import pytest
import torch
import transformers
from torch._dynamo.utils import counters

from tests.support.targets import Target

from .tiny import DECODERS, Pair, build, needs_kernels, our_ops


def switched(target, kind):
    pair = Pair(target, kind)
    pair.ours.set_attn_implementation("eager")
    pair.ours.set_experts_implementation("eager")
    target.lanewise.register_transformers(model=pair.ours)
    return pair


@pytest.mark.parametrize("kind", DECODERS)
def test_a_switched_model_matches_eager(native, kind):
    pair = switched(native, kind)
    pair.check_generation(pair.padding("00011111", "11111111"))
    pair.check(pair.tokens(2, 14), position_ids=pair.positions([7, 1, 6], [2, 12]), use_cache=False)


@pytest.mark.parametrize(("kind", "norms"), [("qwen3_moe", 9), ("gpt_oss", 5)])
@pytest.mark.parametrize("length", [1, 7])
@needs_kernels
def test_each_step_is_one_call_and_other_models_stay_stock(native, kind, norms, length):
    pair = switched(native, kind)
    tokens = pair.tokens(2, length)
    each_layer = dict.fromkeys(("flash_attn_func", "rotary", "moe_route", "moe_experts"), 2)
    # A layer has four projections and a router, and the model has its head.
    expected = each_layer | {"rms_norm": norms} | ({"dense_matmul": 11} if length == 1 else {})
    assert our_ops(lambda: pair.ours(tokens)) == expected
    assert our_ops(lambda: copy.deepcopy(pair.ours)(tokens)) == expected
    assert not our_ops(lambda: pair.eager(tokens))


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_a_packed_model_generates_on_every_target(target, kind):
    pair = switched(target, kind)
    pair.pack()
    pair.check_generation(pair.padding("0011111", "1111111"), 3, cache_implementation="static")


def test_training_gets_every_gradient(native):
    switched(native, "gpt_oss").check_gradients()


def test_autocast(native):
    switched(native, "qwen3_moe").check_autocast()


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_the_compiler_keeps_the_norms_and_gets_one_graph(cpu, kind):
    calls = switched(cpu, kind).compiled_decode_step()
    assert (calls.count("moe_route"), calls.count("rms_norm"), calls.count("rsqrt") > 0) == (2, 0, True)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_generate_replays_a_compiled_step_as_a_cuda_graph(kind):
    torch.compiler.reset()
    skips = counters["inductor"]["cudagraph_skips"]
    pair = switched(Target("gpu", "cuda"), kind)
    options = {"compile_config": transformers.CompileConfig(fullgraph=True), "disable_compile": False}
    pair.check_generation(pair.padding("0011111", "1111111"), 8, options, cache_implementation="static")
    assert hasattr(pair.ours, "_compiled_call") and counters["inductor"]["cudagraph_skips"] == skips


def test_a_forward_that_someone_else_replaced_is_kept(cpu):
    model = build("llama")
    model.model.norm.forward = torch.zeros_like
    cpu.lanewise.register_transformers(model=model)
    assert not model(torch.ones(1, 3, dtype=torch.long)).logits.any()


def test_only_a_transformers_model_is_taken(lanewise):
    for function in (lanewise.register_transformers, lanewise.unregister_transformers):
        with pytest.raises(RuntimeError, match="transformers: model is a Linear, but must be a transformers"):
            function(model=torch.nn.Linear(1, 1))


@pytest.fixture(scope="module")
def definitions():
    """The distinct norms and rotary functions of every model, cut out of their files, which import slowly."""
    found = {}
    for path in sorted((Path(transformers.__file__).parent / "models").glob("*/modeling_*.py")):
        blocks = [block.strip() for block in path.read_text().split("\n\n\n")]
        helpers = [b for b in blocks if "def rotate_half(" in b or "def _apply_rotary_emb(" in b]
        for block in blocks:
            is_rotary = block.startswith('@use_kernel_forward_from_hub("rotary_pos_emb")')
            if is_rotary or re.search(r"^class \w+RMSNorm\(nn.Module\):", block, re.MULTILINE):
                source = "\n".join([*helpers, block] if is_rotary else [block])
                name = ast.parse(source).body[-1].name
                found.setdefault(source.replace(name, ""), (name, source))
    return list(found.values())


def define(name, source):
    scope = ModuleType("definition")
    vars(scope).update(torch=torch, nn=torch.nn, F=torch.nn.functional)
    scope.use_kernel_forward_from_hub = kernels.use_kernel_forward_from_hub
    exec(compile(f"from __future__ import annotations\n{source}", name, "exec"), vars(scope))
    return getattr(scope, name)


def test_every_norm_is_matched_or_left_alone(cpu, definitions):
    x, fused = torch.randn(2, 3, 64) * torch.tensor([1e-3, 1, 300])[:, None], Counter()
    for name, source in definitions:
        try:
            norm = define(name, source)(64)
            for parameter in norm.parameters():
                parameter.normal_()
            expected = norm(x)
        except (AttributeError, NameError, TypeError):  # It needs a config or a second input.
            continue
        torch.testing.assert_close(cpu.lanewise.layers.RMSNorm.forward(norm, x), expected, msg=name)
        form = cpu.lanewise.transformers_support.norms.form_of_norm(norm)
        fused[form and form.weight_offset] += 1
    assert set(fused) == {0.0, 1.0, None}


@pytest.mark.parametrize("heads_first", [False, True])
def test_every_rotary_function_is_matched_or_left_alone(cpu, definitions, heads_first):
    q, k = (torch.randn(2, 5, heads, 32).transpose(1, 2) for heads in (4, 2))
    q, k = (q.contiguous(), k.contiguous()) if heads_first else (q, k)
    forms = set()
    for name, source in definitions:
        if "RMSNorm" not in name:
            function = define(name, source)
            forms.add(cpu.lanewise.transformers_support.rotary.channels_for_each_angle(type(function)))
            angles = torch.randn(2, 1, 5, 16 if "_apply_rotary_emb(" in source else 32)
            ours, expected = (
                cpu.lanewise.layers.Rotary.forward(function, q, k, *angles),
                function(q, k, *angles),
            )
            torch.testing.assert_close(ours, expected, check_stride=heads_first)
    assert forms == {1, 2, None}  # Some rotate neighbouring channels.


def test_a_switched_model_takes_the_fused_loss_and_keeps_its_head(cpu):
    pair = switched(cpu, "qwen3")
    tokens = pair.tokens(1, 6)
    before = our_ops(lambda: pair.ours(tokens))
    cpu.lanewise.fuse_loss_(pair.ours)
    fused, stock = (model(tokens, labels=tokens) for model in (pair.ours, pair.eager))
    assert fused.logits is None and fused.loss.item() == pytest.approx(stock.loss.item(), abs=1e-4)
    assert our_ops(lambda: pair.ours(tokens)) == before
