"""quantize_ and dequantize_ on whole models."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from tests.support.bounds import assert_same


class Scaled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def toy_model():
    def linear(k=32):
        return nn.Linear(k, 32)

    mlp = nn.ModuleDict({"gate": linear(), "gate_proj": linear(), "router": linear(), "odd": linear(48)})
    model = nn.ModuleDict({"embed": nn.Embedding(32, 32), "mlp": mlp, "proj": linear(), "lm_head": linear()})
    shared = linear()
    model.update({"tied": linear(), "first": shared, "second": shared, "scaled": Scaled(32, 32)})
    model.update({"encoder": nn.TransformerEncoderLayer(32, 2, 32)})
    model.tied.weight = model.embed.weight
    return model


def test_what_is_left_alone(lanewise):
    model = toy_model()
    before = copy.deepcopy(model.state_dict())
    assert lanewise.quantize_(model) == ["mlp.gate_proj", "proj"]
    untouched = [key for key in before if key not in ("mlp.gate_proj.weight", "proj.weight")]
    assert_same([model.state_dict()[key] for key in untouched], [before[key] for key in untouched])
    assert lanewise.quantize_(model) == []


@pytest.mark.parametrize(
    ("skip", "swapped"),
    [(["mlp.*"], ["proj"]), ("proj", ["mlp.gate_proj"]), (("mlp",), ["proj"]), (["*proj"], [])],
)
def test_skip_takes_globs_and_covers_what_lies_under_them(lanewise, skip, swapped):
    assert lanewise.quantize_(toy_model(), skip=skip) == swapped


def test_a_lone_layer_cannot_be_swapped_in_place(lanewise):
    with pytest.raises(RuntimeError, match=r"quantize_: .*from_linear"):
        lanewise.quantize_(nn.Linear(32, 32))
    with pytest.raises(RuntimeError, match=r"dequantize_: .*to_dense"):
        lanewise.dequantize_(lanewise.MXFP4Linear(32, 32))


def test_a_model_on_meta_takes_a_packed_checkpoint(lanewise):
    def build():
        model = nn.Sequential(nn.Linear(64, 32), nn.Linear(32, 8))
        assert lanewise.quantize_(model) == ["0", "1"]
        return model

    model, x = build(), torch.randn(3, 64)
    with torch.device("meta"):
        empty = build()
    empty.load_state_dict(model.state_dict(), assign=True)
    assert_same(empty(x), model(x))


def small_moe(model_type, **fields):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(
        model_type,
        vocab_size=96,
        hidden_size=64,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=32,
        num_experts_per_tok=2,
        initializer_range=0.2,
        **fields,
    )
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()


MODELS = {"gpt_oss": {"num_local_experts": 4}, "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 96}}


@pytest.mark.parametrize("model_type", MODELS)
def test_a_packed_moe_model_equals_the_stock_one_on_the_same_values(lanewise, model_type):
    model = small_moe(model_type, **MODELS[model_type])
    layout = {name: type(module) for name, module in model.named_modules()}
    shapes = {key: (value.shape, value.dtype) for key, value in model.state_dict().items()}
    names = [f"model.layers.0.self_attn.{name}_proj" for name in "qkvo"] + ["model.layers.0.mlp.experts"]
    assert lanewise.quantize_(model) == names
    assert model.config._is_quantized
    tokens = torch.randint(0, 96, (2, 9))
    with torch.no_grad():
        packed_logits = model(tokens).logits
        assert lanewise.dequantize_(model) == names
        torch.testing.assert_close(packed_logits, model(tokens).logits, rtol=1e-4, atol=1e-4)
    assert layout == {name: type(module) for name, module in model.named_modules()}
    assert shapes == {key: (value.shape, value.dtype) for key, value in model.state_dict().items()}
    assert not hasattr(model.config, "_is_quantized")


def clamped_after_the_activation(gate_up):
    gate, up = gate_up.chunk(2, dim=-1)
    return nn.functional.silu(gate).clamp(max=7.0) * up.clamp(-7.0, 7.0)


def test_experts_keep_an_activation_that_moe_experts_lacks(lanewise):
    gelu = small_moe("qwen3_moe", **MODELS["qwen3_moe"], hidden_act="gelu")
    nearly = small_moe("qwen3_moe", **MODELS["qwen3_moe"])
    vars(nearly.model.layers[0].mlp.experts).update(limit=7.0, _apply_gate=clamped_after_the_activation)
    inputs = 10 * torch.randn(5, 64), torch.rand(5, 4).argsort()[:, :2], torch.rand(5, 2)
    for model in (gelu, nearly):
        assert "model.layers.0.mlp.experts" in lanewise.quantize_(model)
        experts = model.model.layers[0].mlp.experts
        model.config._experts_implementation = "batched_mm"  # Eager's code does not call _apply_gate.
        torch.testing.assert_close(experts(*inputs), experts.to_dense()(*inputs), rtol=1e-4, atol=1e-3)


def test_an_mxfp4_state_dict_in_another_format_names_the_way_back(lanewise):
    old, new = (nn.Sequential(nn.Linear(64, 8)) for _ in range(2))
    lanewise.quantize_(old, format="mxfp4")
    lanewise.quantize_(new)
    with pytest.raises(RuntimeError, match='is in nvfp4; pack the model with format="mxfp4"'):
        new.load_state_dict(old.state_dict())


def test_each_module_that_is_left_has_its_reason(lanewise, capsys):
    model = toy_model()
    model.update({name: nn.Linear(32, 32) for name in ("pruned", "patched", "wide")})
    prune.identity(model.pruned, "weight")
    model.patched.forward = lambda x: x
    model.wide.double()
    model.table = nn.Embedding(32, 32)
    causes = {
        "embed": "tied",
        "table": "embedding",
        "mlp.gate": "router",
        "mlp.router": "router",
        "mlp.odd": "multiple of 32",
        "proj": "skip",
        "lm_head": "output head",
        "tied": "tied",
        "first": "tied",
        "scaled": "Scaled",
        "encoder.self_attn": "MultiheadAttention",
        "encoder.self_attn.out_proj": "NonDynamicallyQuantizableLinear",
        "encoder.linear1": "TransformerEncoderLayer",
        "encoder.linear2": "TransformerEncoderLayer",
        "pruned": "weight_orig",
        "patched": "forward",
        "wide": "float64",
    }
    reasons = lanewise.transformers_support.packing.packable.why_left_dense(model, ["proj"])
    assert reasons.keys() == causes.keys() and all(causes[name] in reasons[name] for name in causes)
    assert lanewise.quantize_(model, skip=["proj", "*.typo"]) == ["mlp.gate_proj"]
    said = capsys.readouterr().err
    assert "left mlp.gate, mlp.router dense" in said and "'*.typo' matches no module" in said


class Reader(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.layer, self.read = nn.Linear(64, 32), read

    def forward(self, x):
        return self.read(self.layer, x)


READS = {
    "dtype": lambda layer, x: layer(x.double().to(layer.weight.dtype)),
    "to": lambda layer, x: layer(x.double().to(layer.weight)),
    "shape": lambda layer, x: layer(x) / layer.weight.shape[1],
    "linear": lambda layer, x: nn.functional.linear(x, layer.weight),
    "slices": lambda layer, x: x @ torch.cat(layer.weight.chunk(2)[::-1]).T[:, 3:],
    "getattr": lambda layer, x: x * getattr(layer, "weight", None).data.float().norm(dim=0),
    "new": lambda layer, x: x + layer.weight.new_full((64,), 0.5),
}


@pytest.mark.parametrize("read", READS)
def test_code_that_reads_a_weight_gets_the_dense_one(native, read):
    model = Reader(READS[read]).to(native.device, torch.bfloat16)
    assert native.lanewise.quantize_(model) == ["layer"]
    dense, x = copy.deepcopy(model), native.randn(3, 64, dtype=torch.bfloat16).requires_grad_()
    native.lanewise.dequantize_(dense)
    results = [(out, *torch.autograd.grad(out.sum(), x)) for out in (model(x), dense(x))]
    torch.testing.assert_close(*results, rtol=2**-6, atol=2**-7)
    with torch.inference_mode():
        assert_same(model(x), results[0][0])


@pytest.mark.parametrize("read", ["dtype", "slices"])
def test_reading_a_weight_compiles_and_its_dtype_costs_nothing(cpu, read):
    model, x = Reader(READS[read]).requires_grad_(False), torch.randn(3, 64)
    cpu.lanewise.quantize_(model)
    torch.compiler.reset()
    for call in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
        assert_same(call(x), model(x))
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            call(x)
        assert any("dequantize" in event.name for event in profile.events()) == (read != "dtype")


def test_a_layer_whose_dtype_is_taken_from_parameters_stays_dense(lanewise):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.tower = nn.Linear(32, 32), nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))

        def forward(self, x):
            x = self.stem(x.to(next(self.parameters()).dtype))
            return self.tower(x.to(next(weight.dtype for weight in self.tower.parameters())))

    model, x = Model(), torch.randn(3, 32)
    assert lanewise.quantize_(model) == ["tower.1"]
    assert_same(model(x.double()), model.tower(model.stem(x)))


def test_hooks_and_attributes_stay_with_a_layer(lanewise):
    model, x = nn.Sequential(nn.Linear(32, 32)), torch.randn(3, 32)
    model[0].gain = 3
    model[0].register_buffer("offset", torch.ones(32), persistent=False)
    handle = model[0].register_forward_hook(lambda layer, _, out: layer.gain * out + layer.offset)
    for swap in (lanewise.quantize_, lanewise.dequantize_):
        assert swap(model) == ["0"]
        assert_same(model(x), 3 * model[0].forward(x) + 1)
    handle.remove()
    assert_same(model(x), model[0].forward(x))


def test_dequantize_refuses_a_dtype_before_it_changes_anything(lanewise):
    model = nn.Sequential(lanewise.MXFP4Linear(32, 32))
    with pytest.raises(RuntimeError, match=r"dequantize_: dtype is torch\.int8"):
        lanewise.dequantize_(model, dtype=torch.int8)
    assert model[0].is_mxfp4


def test_each_dense_weight_is_freed_without_the_collector(lanewise):
    model = small_moe("qwen3_moe", **MODELS["qwen3_moe"])
    weights = [weakref.ref(weight) for name, weight in model.named_parameters() if "_proj" in name]
    gc.disable()
    try:
        lanewise.quantize_(model)
        assert len(weights) == 6 and not any(weight() is not None for weight in weights)
    finally:
        gc.enable()
