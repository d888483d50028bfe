"""Every experts class in transformers is matched or refused by name."""

import copy
import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch
import transformers

from .tiny import DECODER, Pair

REFUSED = {"ErgoExperts", "MuseSparkExperts"}  # Each has a norm after every expert.
SIZES = {
    "hidden_size": 64,
    "moe_hidden_size": 64,
    "swiglu_limits": [3.0],
    "moe_latent_size": None,
    "mlp_bias": False,
}


def experts_classes(take_an_implementation=True):
    decorated = r"^@use_experts_implementation.*\nclass (\w+)"
    for path in sorted((Path(transformers.__file__).parent / "models").glob("*/modeling_*.py")):
        source = path.read_text()
        names = re.findall(decorated, source, re.MULTILINE) if "use_experts" in source else []
        if not take_an_implementation:
            names = [name for name in re.findall(r"\nclass (\w*Experts\w*)\(", source) if name not in names]
        for name in names:
            yield pytest.param(f"transformers.models.{path.parent.name}.{path.stem}", name, id=name)


class AnyConfig:
    """The model's own defaults, for its activation and limits, at sizes that are small and all different."""

    def __init__(self, module):
        kinds = [kind for name, kind in vars(module).items() if name.endswith("Config")]
        self._defaults = [kind for kind in kinds if ".models." in kind.__module__]
        self._experts_implementation = "eager"

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        if name in SIZES:
            return SIZES[name]
        if re.search(r"^(moe_)?(num|n)_\w*experts$", name):
            return 4
        if re.search(r"intermediate|ffn", name):
            return 96
        defaults = sorted(
            self._defaults, key=lambda kind: "Vision" in kind.__name__ or "Audio" in kind.__name__
        )
        for kind in defaults:
            if hasattr(kind, name):
                return getattr(kind, name)
        raise AttributeError(name)


def random_experts(module_name, name):
    module = importlib.import_module(module_name)
    kind = getattr(module, name)
    layer = {"layer_idx": 0} if "layer_idx" in inspect.signature(kind).parameters else {}
    experts = kind(AnyConfig(module), **layer)
    for parameter in experts.parameters():
        parameter.normal_(std=0.6)  # Large enough to reach every clamp.
    return experts


def routed_tokens(device="cpu"):
    ids = torch.rand(9, 4).argsort(1)[:, :2]
    return [tensor.to(device) for tensor in (torch.randn(9, 64), ids, torch.rand(9, 2))]


def assert_close(ours, eager, tolerance=1e-5):
    torch.testing.assert_close(ours.float(), eager, rtol=0, atol=tolerance * eager.abs().max().item())


def test_the_walk_finds_the_classes():
    names = {case.id for case in experts_classes()}
    assert len(names) > 50
    assert {"DeepseekV4Experts", "GptOssExperts", "Qwen3MoeExperts", "ZayaExperts"} <= names


@pytest.mark.parametrize(("module_name", "name"), list(experts_classes()))
def test_matched_or_refused(cpu, module_name, name):
    cpu.lanewise.register_transformers()
    experts, inputs = random_experts(module_name, name), routed_tokens()
    eager = experts(*inputs)
    experts.config._experts_implementation = "lanewise"
    if name in REFUSED:
        with pytest.raises(RuntimeError, match=f'"lanewise" does not support {name}, because it has a norm'):
            experts(*inputs)
    else:
        assert_close(experts(*inputs), eager)

    if cpu.lanewise.MXFP4Experts.why_unfit(experts):
        with pytest.raises(RuntimeError, match=f"{name} cannot be packed, because"):
            cpu.lanewise.MXFP4Experts.from_experts(experts)
    else:
        packed = cpu.lanewise.MXFP4Experts.from_experts(experts)
        experts.config._experts_implementation = "eager"
        assert_close(packed(*inputs), packed.to_dense()(*inputs))


def test_experts_that_take_no_implementation_are_left_to_transformers(cpu):
    settings = {"num_local_experts": 4, "intermediate_size_mlp": 64, "no_rope_layers": [1, 0]}
    pair = Pair(cpu, "llama4_text", DECODER | settings)
    pair.check(pair.tokens(2, 7))


@pytest.mark.parametrize(("module_name", "name"), list(experts_classes(take_an_implementation=False)))
def test_the_other_classes_are_refused_when_they_are_handed_to_us(cpu, module_name, name):
    kind = getattr(importlib.import_module(module_name), name)
    experts = kind.__new__(kind)  # Each is built its own way. These weights are the ones that we would take.
    torch.nn.Module.__init__(experts)
    experts.gate_up_proj, experts.down_proj = (torch.nn.Parameter(torch.ones(4, n, 64)) for n in (128, 64))
    with pytest.raises(RuntimeError, match=f"does not support {name}"):
        cpu.lanewise.layers.Experts.forward(experts, *routed_tokens())
    if not hasattr(kind, "_apply_gate"):  # One that has is probed, as those above are.
        with pytest.raises(RuntimeError, match=f"{name} cannot be packed"):
            cpu.lanewise.MXFP4Experts.from_experts(experts)


def deepseek_v4():
    return random_experts("transformers.models.deepseek_v4.modeling_deepseek_v4", "DeepseekV4Experts")


def test_deepseek_v4_clamps_in_sixteen_bits(native):
    native.lanewise.register_transformers()
    eager, (x, *routing) = deepseek_v4().half().float().to(native.device), routed_tokens(native.device)
    ours = copy.deepcopy(eager).half()
    ours.config._experts_implementation = "lanewise"
    assert_close(ours(x.half(), *routing), eager(x.half().float(), *routing), 3e-3)


def test_modules_that_share_compiled_code_keep_their_own_limits(cpu):
    cpu.lanewise.register_transformers()
    torch.compiler.reset()
    run = torch.compile(lambda experts, *inputs: experts(*inputs), fullgraph=True, backend="eager")
    first, second, inputs = deepseek_v4(), deepseek_v4(), routed_tokens()
    for experts, limit in ((first, 10.0), (second, 2.0), (first, 1.0)):
        experts.limit, experts.config._experts_implementation = limit, "eager"
        eager = experts(*inputs)
        experts.config._experts_implementation = "lanewise"
        assert_close(run(experts, *inputs), eager)
        assert_close(experts(*inputs), eager)


def test_another_activation_runs_between_our_matmuls(native):
    settings = {"num_local_experts": 4, "num_experts_per_tok": 2, "hidden_act": "gelu"}
    pair = Pair(native, "mixtral", DECODER | settings)
    pair.check(pair.tokens(2, 7))


def test_sizes_that_the_kernels_cannot_take_are_refused_by_name(cpu):
    pair = Pair(cpu, "mixtral", DECODER | {"intermediate_size": 12})
    with pytest.raises(RuntimeError, match=r"does not support MixtralExperts, because .* multiples of 8"):
        pair.ours(pair.tokens(1, 3))
